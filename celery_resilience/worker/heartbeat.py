"""Renews the leases of this worker's runs, so that they keep their keys and slots."""

import time
from contextlib import suppress

from celery.worker import state

from celery_resilience.errors import StoreUnavailable
from celery_resilience.runtime import Runtime
from celery_resilience.store.client import Store

INTERVAL = 0.5


class Heartbeat:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._stopped = False
        #: On the monotonic clock: the latest try, and the latest that the store answered.
        self.tried_at = time.monotonic()
        self.answered_at: float | None = None

    def run(self) -> None:
        store = self._runtime.new_store()
        while not self._stopped:
            self.beat(store)
            time.sleep(INTERVAL)

    def stop(self) -> None:
        self._stopped = True

    def beat(self, store: Store) -> None:
        # Copying the set is atomic; walking it would race with the worker's own thread.
        active = (reference() for reference in state.active_requests.data.copy())
        tokens = [token for request in active if (token := getattr(request, "token", None))]
        with suppress(StoreUnavailable):  # the scheduler reports it
            self._runtime.link.set_held(store.call("heartbeat", {"tokens": tokens}))
            self.answered_at = time.monotonic()
        self.tried_at = time.monotonic()
