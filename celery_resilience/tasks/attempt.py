"""`self.attempt`: what a body may know about the attempt that it is in."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar
from uuid import uuid4

from celery_resilience.errors import ProgrammerError
from celery_resilience.policy.fingerprint import digest
from celery_resilience.tasks.admit import Effect
from celery_resilience.tasks.body import Body
from celery_resilience.tasks.effects import (
    call_as_step,
    current_step,
    key_effect,
    run_step,
    step_effect,
)
from celery_resilience.tasks.job import correlation_id
from celery_resilience.tasks.run import Run, current_run

T = TypeVar("T")


@dataclass
class _DirectCall:
    """Stands in for the run in a direct or eager call, which has no store behind it."""

    task: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    step_names: set[str] = field(default_factory=set)

    @cached_property
    def id(self) -> str:
        return str(self.task.request.id or uuid4().hex)

    @cached_property
    def fingerprint(self) -> str:
        return str(self.task.plan.parameters.fingerprint(self.args, self.kwargs))

    @cached_property
    def key(self) -> Effect | None:
        plan = self.task.plan
        return key_effect(plan, self.args, self.kwargs, self.fingerprint) if plan.key else None


_direct_call: ContextVar[_DirectCall | None] = ContextVar("direct_call", default=None)


@contextmanager
def direct_call(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
    if _in_stray_thread(task) and task.plan.key:
        raise _wrong_thread()  # the job's body would run without its key
    token = _direct_call.set(_DirectCall(task, args, kwargs))
    try:
        yield
    finally:
        _direct_call.reset(token)


def run_of(task: Any) -> Run | None:
    """The run that `task` is in. A direct or eager call is in none, even inside another job."""
    run = current_run.get()
    if run is None and _in_stray_thread(task):
        raise _wrong_thread()
    return run if run and run.plan.task is task and not task.request.is_eager else None


def _in_stray_thread(task: Any) -> bool:
    """Whether this is a thread in a worker that a job has started without passing on its run."""
    in_worker = task._plan is not None and task._plan.in_worker
    return in_worker and current_run.get() is None and task.app.current_task is None


def _wrong_thread() -> ProgrammerError:
    text = "this thread is not the job's: start its work with contextvars.copy_context().run"
    return ProgrammerError("wrong_thread", text)


class Attempt:
    def __init__(self, task: Any) -> None:
        self._task = task
        self._run = run_of(task)
        self._call: Body | _DirectCall = self._run.body if self._run else self._direct_call()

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
        if effect := current_step.get() or self._call.key:
            return effect.provider_key(namespace)
        return digest([namespace, self._job_id(), self._call.fingerprint])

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

    def run_step(self, name: str, fn: Callable[[], T], window: float | None) -> T:
        call = self._call
        scope = call.key.id if call.key else self._job_id()
        effect = step_effect(scope, call.fingerprint, name, window)
        if name in call.step_names:
            text = f"step {name!r} was used twice in one attempt: give each a name of its own"
            raise ProgrammerError("repeated_step", text)
        call.step_names.add(name)
        if self._run:
            return run_step(self._task.plan, self._run.admission, effect, fn)
        return call_as_step(effect, fn)

    def _direct_call(self) -> _DirectCall:
        call, request = _direct_call.get(), self._task.request
        if call and call.task is self._task:
            return call
        return _DirectCall(self._task, request.args or (), request.kwargs or {})

    def _job_id(self) -> str:
        return self._run.job.call_id if self._run else self._direct_call().id
