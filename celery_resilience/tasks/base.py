"""The task base classes."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, TypeVar

from celery import Task

from celery_resilience.policy.retry import RetryPolicy
from celery_resilience.settings import Classifier, Dependency
from celery_resilience.store.letter import Letter
from celery_resilience.tasks.attempt import Attempt, run_of
from celery_resilience.tasks.backlog import continues_work
from celery_resilience.tasks.declaration import check_in_app
from celery_resilience.tasks.effects import call_as_step, repeated_step, run_step
from celery_resilience.tasks.manual_retry import request_retry
from celery_resilience.tasks.plan import Plan
from celery_resilience.tasks.run import current_run
from celery_resilience.units import Duration, to_seconds

T = TypeVar("T")
_CALLABLE_OPTIONS = ("idempotency_key", "partition", "fallback", "on_dead_letter")
# A message is acknowledged once its outcome is stored, and a lost job is ours to run again.
_FORCED = {
    "acks_late": True,
    "acks_on_failure": True,
    "acks_on_timeout": True,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
}


class ResilientTask(Task):
    """A task whose body is safe to repeat. It also works as a mixin, on either side."""

    dependency: ClassVar[str | Dependency | None] = None
    policy: ClassVar[RetryPolicy | None] = None
    idempotency_key: ClassVar[str | Callable[..., Any] | None] = None
    provider_dedupes: ClassVar[Duration | None] = None
    partition: ClassVar[str | Callable[..., Any] | None] = None
    fallback: ClassVar[Callable[..., Any] | None] = None
    hold_chord: ClassVar[bool] = False
    sensitive: ClassVar[Sequence[str]] = ()
    on_dead_letter: ClassVar[Callable[[Letter], object] | None] = None
    classifiers: ClassVar[Sequence[Classifier]] = ()

    guards_body: ClassVar[bool] = False
    _plan: Plan | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _CALLABLE_OPTIONS:
            if inspect.isfunction(option := inspect.getattr_static(cls, name)):
                setattr(cls, name, staticmethod(option))
        # Wrapping each class, and not overriding, puts us around the user's other base classes.
        for name, wrap in _WRAPPERS.items():
            method = inspect.getattr_static(cls, name)
            if method is not inspect.getattr_static(Task, name) and not hasattr(method, "_guards"):
                wrapper = wrap(method)
                wrapper._guards = True  # type: ignore[attr-defined]
                setattr(cls, name, wrapper)

    @classmethod
    def bind(cls, app: Any) -> Any:
        if _is_resilient(cls.name) and cls.run is not Task.run:
            # Before Celery fills in the app's defaults, which would look like the task's own.
            check_in_app(cls, app)
            for name, value in _FORCED.items():
                setattr(cls, name, value)
        return super().bind(app)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    @property
    def plan(self) -> Plan:
        """The effective settings."""
        if self._plan is None:
            self._plan = Plan.of(self)
        return self._plan

    @property
    def attempt(self) -> Attempt:
        return Attempt(self)

    def step(
        self, name: str, fn: Callable[[], T], *, provider_dedupes: Duration | None = None
    ) -> T:
        """Run one guarded effect. Once it has finished, later runs get its stored result."""
        window = None if provider_dedupes is None else to_seconds(provider_dedupes)
        effect = self.attempt.step_effect(name, window)
        if run := run_of(self):
            return run_step(run, effect, name, fn)
        if self.request.args is not None:
            used = self.request._resilience_steps = self.request.get("_resilience_steps") or set()
            if name in used:
                raise repeated_step(name)
            used.add(name)
        return call_as_step(effect, fn)

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
        run = run_of(self) if _is_resilient(self.name) else None
        if run is None or run.settled:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        signal = request_retry(run, args, kwargs, exc, eta, countdown, max_retries, options)
        if throw:
            raise signal
        return signal

    def apply_async(self, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        backlog = self.plan.backlog if _is_resilient(self.name) else None
        if backlog and not (self.app.conf.task_always_eager or continues_work(self.app, options)):
            backlog.admit(options.get("producer"))
        return super().apply_async(args, kwargs, *rest, **options)

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        plan_of(self)  # a worker must not start with a task that its app is not set up for
        return super().start_strategy(app, consumer, **kwargs)

    # Celery gives Django's two methods only to tasks that have no base class of their own.
    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        _on_commit(partial(self.apply_async, *args, **kwargs))


def plan_of(task: Any) -> Plan | None:
    """None for a plain task."""
    return task.plan if isinstance(task, ResilientTask) and _is_resilient(task.name) else None


def _is_resilient(name: str | None) -> bool:
    # An app-wide `task_cls` is also the base of Celery's own tasks, which stay as they are.
    return not (name or "").startswith("celery.")


def _on_commit(send: Callable[[], object]) -> None:
    from django.db import transaction

    transaction.on_commit(send)


def _around_call(method: Any) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = current_run.get()
        if run is None or run.called or run.plan.task is not self:
            return method(self, *args, **kwargs)
        return run.call(lambda: method(self, *args, **kwargs))

    return __call__


def _around_run(method: Any) -> Callable[..., Any]:
    is_static = isinstance(method, staticmethod)
    function = getattr(method, "__func__", method)

    @wraps(function)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        body, current = method.__get__(self, type(self)), current_run.get()
        if current is None or current.plan.task is not self or not current.awaits_body:
            return body(*args, **kwargs)
        return current.call_body(body, args, kwargs)

    if is_static:
        signature = inspect.signature(function)
        task = inspect.Parameter("_task", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [task, *signature.parameters.values()]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run


def _around_before_start(method: Any) -> Callable[..., Any]:
    def before_start(self: Any, *args: Any, **kwargs: Any) -> None:
        hook, run = method.__get__(self, type(self)), current_run.get()
        if run is None or run.called or run.plan.task is not self:
            hook(*args, **kwargs)
        else:
            run.before_start(partial(hook, *args, **kwargs))

    return before_start


_WRAPPERS = {"__call__": _around_call, "run": _around_run, "before_start": _around_before_start}


class MutatingTask(ResilientTask):
    """A task whose body has an effect that must not repeat. It needs an `idempotency_key`."""

    guards_body = True
