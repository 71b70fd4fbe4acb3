"""Makes `AsyncResult.get` dependable in tests.

Celery subscribes to a result and reads it on two connections. Redis may serve the read, the
worker's publish and the subscription in that order, and `get` then waits for a stored result.
"""

import time
from typing import Any

from celery.backends.redis import ResultConsumer

_QUIET = 0.5
_drain_events = ResultConsumer.drain_events


def read_results_when_quiet() -> None:
    ResultConsumer.drain_events = _drain_or_read


def _drain_or_read(consumer: Any, timeout: float | None = None) -> None:
    started = time.monotonic()
    _drain_events(consumer, timeout)
    if time.monotonic() - started > _QUIET and (keys := list(consumer.subscribed_to)):
        for stored in filter(None, consumer.backend.client.mget(keys)):
            consumer.on_state_change(consumer.backend.decode_result(stored), None)
