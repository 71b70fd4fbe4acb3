"""Pushes messages over one connection that stays checked out of kombu's pool."""

import os
from typing import Any

import redis

from celery_resilience.transport.link import pack


class Publisher:
    """Saves the cost of redis-py's client and pool, which is most of a publish."""

    def __init__(self, pool: redis.ConnectionPool) -> None:
        self._pool = pool
        self._pid = os.getpid()
        self._idle: list[Any] = [pool.get_connection()]

    def serves(self, pool: redis.ConnectionPool | None) -> bool:
        return pool is self._pool and self._pid == os.getpid()

    def push(self, key: str, item: str) -> bool:
        """LPUSH, or say False if another thread is using the connection."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return False
        try:
            _refresh(connection)
            connection.send_packed_command([pack((b"LPUSH", key, item))])
            connection.read_response()
        except BaseException:
            connection.disconnect()  # An unread reply would be taken for the next one.
            raise
        finally:
            self._idle.append(connection)
        return True


def _refresh(connection: Any) -> None:
    """Replace a closed connection before writing, when that cannot cause a duplicate."""
    try:
        is_usable = connection._sock and not connection.can_read()
    except redis.ConnectionError:
        is_usable = False
    if not is_usable:
        connection.disconnect()
        connection.connect()
    connection.re_auth()
