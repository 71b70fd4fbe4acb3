"""What is out there: the workers and pauses in the store, and the queues in the broker."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kombu.exceptions import OperationalError

from celery_resilience.store.client import Store
from celery_resilience.tasks.backlog import queue_depth

BROKER_TIMEOUT = 4.0


@dataclass(frozen=True)
class Worker:
    name: str
    #: Empty while it is starting, reconnecting or stopping.
    queues: list[str]
    pool: str
    concurrency: int
    soft_time_limit: float | None
    time_limit: float | None
    #: Seconds ago.
    last_seen: float


@dataclass(frozen=True)
class Overview:
    #: On the store's clock.
    now: float
    #: Every circuit that has counts, waiting jobs or a pause.
    circuits: set[str]
    #: Circuit, then partition ("" for all of it): for how many seconds.
    pauses: dict[str, dict[str, float]]
    workers: list[Worker]

    def workers_of(self, queue: str) -> list[Worker]:
        return [worker for worker in self.workers if queue in worker.queues]


class BrokerUnavailable(Exception):
    """The broker cannot be reached, or refuses to work."""


def read_overview(store: Store) -> Overview:
    now, counted, waiting, paused, listed = store.call("status_overview", {})
    pauses: dict[str, dict[str, float]] = {}
    for lane, since in _pairs(paused):
        circuit, _, partition = lane.decode().partition("|")
        pauses.setdefault(circuit, {})[partition] = (now - float(since)) / 1000
    workers = {}
    for text, seen in _pairs(listed):  # oldest first, so a worker's latest word stands
        said = json.loads(text) | {"last_seen": (now - float(seen)) / 1000}
        workers[said["name"], said["pid"]] = Worker(
            **{field: said[field] for field in Worker.__annotations__}
        )
    circuits = {*(name.decode() for name in (*counted, *waiting)), *pauses}
    return Overview(now / 1000, circuits, pauses, [workers[key] for key in sorted(workers)])


def read_depths(app: Any, queues: Iterable[str]) -> dict[str, int]:
    """The jobs that are ready in each queue."""
    with open_broker(app) as connection:
        return {name: queue_depth(connection, app.amqp.queues[name].name) for name in queues}


@contextmanager
def open_broker(app: Any) -> Iterator[Any]:
    """A connection that tries each address once, and never waits long."""
    timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
    connection = app.connection_for_read(transport_options=dict.fromkeys(timeouts, BROKER_TIMEOUT))
    try:
        with connection:
            others = max(len(connection.alt) - 1, 0)
            yield connection.ensure_connection(
                max_retries=others, interval_start=0, interval_step=0
            )
    except (OperationalError, *connection.connection_errors, *connection.channel_errors) as error:
        text = f"cannot use the broker at {connection.as_uri()}: {error}"
        raise BrokerUnavailable(text) from error


def _pairs(flat: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    return zip(flat[::2], flat[1::2], strict=True)
