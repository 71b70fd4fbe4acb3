"""`self.attempt`: what a body may know about the attempt that it is in."""

import time
from typing import Any
from uuid import uuid4

from celery_resilience.errors import ProgrammerError
from celery_resilience.policy.fingerprint import digest
from celery_resilience.tasks.admit import Effect
from celery_resilience.tasks.effects import current_step, key_effect, step_effect
from celery_resilience.tasks.job import correlation_id
from celery_resilience.tasks.run import Run, current_run


def run_of(task: Any) -> Run | None:
    """The run that `task` is in. A direct or eager call is in none, even inside another job."""
    run = current_run.get()
    if run is None:
        if task.plan.in_worker and task.request.args is None:
            raise ProgrammerError(
                "wrong_thread",
                "this thread is not the job's: start its work with contextvars.copy_context().run",
            )
        return None
    return run if run.plan.task is task and not task.request.is_eager else None


class Attempt:
    def __init__(self, task: Any) -> None:
        self._task = task
        self._run = run_of(task)

    @property
    def number(self) -> int:
        """From 1. Waiting, a crash and a failed probe do not raise it."""
        return self._run.job.attempt if self._run else int(self._task.request.retries) + 1

    @property
    def key(self) -> str:
        """For the provider: 32 hex digits, the same on every retry and replay.

        Inside a step it is the step's own. For a task with no `idempotency_key` it is the job's.
        """
        namespace = self._task.plan.runtime.namespace
        if effect := current_step.get() or self._key_effect():
            return effect.provider_key(namespace)
        return digest([namespace, self._job_id(), self._fingerprint()])

    @property
    def time_left(self) -> float | None:
        """Seconds until the time limit, or None if there is none. Keep inner timeouts below it."""
        if self._run is None:
            soft, hard = self._task.plan.time_limits()
            return soft or hard  # type: ignore[no-any-return]
        limit = self._run.job.delivery.time_limit
        # Never zero, which many clients take to mean no timeout at all.
        return limit and max(limit - (time.monotonic() - self._run.started), 0.001)

    @property
    def correlation_id(self) -> str:
        return self._run.job.correlation_id if self._run else correlation_id(self._task.request)

    def step_effect(self, name: str, window: float | None) -> Effect:
        key = self._key_effect()
        return step_effect(key.id if key else self._job_id(), self._fingerprint(), name, window)

    def _key_effect(self) -> Effect | None:
        plan, request = self._task.plan, self._task.request
        if self._run or not plan.key or request.args is None:
            return self._run.key if self._run else None
        return key_effect(plan, request.args, request.kwargs or {}, self._fingerprint())

    def _job_id(self) -> str:
        if self._run:
            return self._run.job.id
        request = self._task.request
        return str(request.id or vars(request).setdefault("_resilience_id", uuid4().hex))

    def _fingerprint(self) -> str:
        if self._run:
            return self._run.fingerprint
        request = self._task.request
        return str(self._task.plan.parameters.fingerprint(request.args or (), request.kwargs or {}))
