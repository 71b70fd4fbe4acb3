"""What the broker and the workers can tell about a queue."""

from contextlib import suppress
from typing import Any

from celery_resilience.deadletters.errors import DeadLetterError

#: How long workers get to say which queues they consume.
ANSWER_TIMEOUT = 5.0


class _Answered(Exception):
    pass


class Queues:
    """Remembers each answer, for the length of one command."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._empty: dict[str, bool] = {}
        self._consumed: set[str] = set()

    def is_empty(self, queue: str) -> bool:
        """False if the broker cannot say."""
        if queue not in self._empty:
            self._empty[queue] = False
            with suppress(Exception), self._connect() as connection:
                self._empty[queue] = _describe(connection, queue)[0] == 0
        return self._empty[queue]

    def is_consumed(self, queue: str) -> bool:
        """True also where workers cannot be asked."""
        if queue not in self._consumed:
            with self._connect() as connection:
                if connection.transport.driver_type == "amqp":
                    if _describe(connection, queue)[1]:
                        self._consumed.add(queue)
                elif self._app.conf.worker_enable_remote_control:
                    self._ask_workers(connection, queue)
                else:
                    self._consumed.add(queue)
        return queue in self._consumed

    def _ask_workers(self, connection: Any, wanted: str) -> None:
        def on_reply(reply: dict[str, Any]) -> None:
            for queues in reply.values():
                if isinstance(queues, list):
                    self._consumed.update(queue["name"] for queue in queues)
            if wanted in self._consumed:
                raise _Answered

        with suppress(_Answered):
            self._app.control.broadcast(
                "active_queues",
                connection=connection,
                reply=True,
                timeout=ANSWER_TIMEOUT,
                callback=on_reply,
            )

    def _connect(self) -> Any:
        connection = self._app.connection_for_write()
        try:
            connection.connect()
        except Exception as error:
            connection.release()
            raise DeadLetterError(f"cannot use the broker: {error}") from error
        return connection


def _describe(connection: Any, queue: str) -> tuple[int, int]:
    """How many messages and consumers a queue has."""
    try:
        _, messages, consumers = connection.default_channel.queue_declare(queue, passive=True)
    except connection.channel_errors:
        return 0, 0
    return messages, consumers
