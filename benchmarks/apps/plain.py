"""Plain Celery. A guarded job gets the usual hand-made Redis lock, and pybreaker."""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.apps.celery_common import app, declare, send, workload

__all__ = ["app", "send"]


def with_lock_and_breaker(perform: Callable[..., None]) -> Callable[..., None]:
    import pybreaker
    import redis

    store = redis.Redis.from_url(os.environ["STORE_URL"])
    breaker = pybreaker.CircuitBreaker()

    def guarded(number: int, is_retry: bool) -> None:
        if store.set(f"job:{number}", "running", nx=True, ex=300):
            breaker.call(perform, number, is_retry)
            store.set(f"job:{number}", "done", ex=24 * 3600)

    return guarded


perform = with_lock_and_breaker(workload.perform) if workload.guarded else workload.perform


def job(self: Any, number: int, tenant: int, payload: str) -> None:
    perform(number, workload.outcome == "fail_once" and self.request.retries > 0)


options: dict[str, Any] = {"acks_late": workload.late_acks}
if workload.outcome == "fail_once":
    options |= {"autoretry_for": (ConnectionError,), "default_retry_delay": workload.retry_after}
for queue in workload.queue_names:
    declare(job, queue=queue, **options)
