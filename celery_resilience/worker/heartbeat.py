"""Renews the leases of this worker's runs, so that they keep their keys and slots.

It also keeps the worker listed in the store's registry.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.worker import state

from celery_resilience.errors import StoreUnavailable
from celery_resilience.runtime import Runtime
from celery_resilience.store.client import Store
from celery_resilience.worker.shares import Shares

INTERVAL = 0.5
LISTING_INTERVAL = 3.0


def active_requests() -> list[Any]:
    """Safe on any thread: copying the set is atomic, where walking it would race."""
    return [request for reference in state.active_requests.data.copy() if (request := reference())]


class Heartbeat:
    def __init__(self, runtime: Runtime, worker_id: str, shares: Shares) -> None:
        self._runtime, self._worker_id, self._shares = runtime, worker_id, shares
        self._own_store = runtime.new_store()
        self._stopped = False
        #: On the monotonic clock: the latest try, and the latest that the store answered.
        self.tried_at = time.monotonic()
        self.answered_at: float | None = None
        self.describe_worker: Callable[[], dict[str, Any]] | None = None
        self._listed: dict[str, Any] | None = None
        self._listed_at = 0.0

    def pulse(self, is_last: bool) -> bool:
        """One beat, on the heartbeat's own thread and connection. False once it should end."""
        if not (self._stopped or is_last):
            self.beat(self._own_store)
        return not self._stopped

    def stop(self) -> None:
        self._stopped = True
        if self._listed and not self._runtime.link.outage:
            self.beat(self._runtime.store)  # takes the worker off the list

    def beat(self, store: Store) -> None:
        tokens = [token for r in active_requests() if (token := getattr(r, "token", None))]
        worker = self.describe_worker() if self.describe_worker and not self._stopped else None
        arguments: dict[str, Any] = {
            "tokens": tokens,
            "worker": self._worker_id,
            "circuits": self._shares.circuits,
        }
        if due := worker != self._listed or self.tried_at - self._listed_at > LISTING_INTERVAL:
            arguments["unlist"] = self._listed and json.dumps(self._listed)
            arguments["list"] = worker and json.dumps(worker)
        with suppress(StoreUnavailable):  # the scheduler reports it
            held, pauses, places = store.call("heartbeat", arguments)
            self._runtime.link.set_held(held)
            self._shares.update(places, pauses)
            self.answered_at = time.monotonic()
            if due:
                self._listed, self._listed_at = worker, self.answered_at
        self.tried_at = time.monotonic()
