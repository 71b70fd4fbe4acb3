"""Puts a job's run around a task class's own methods, whatever the order of its base classes."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from threading import Lock
from typing import Any

from celery import Task

from celery_resilience.tasks.attempt import direct_call
from celery_resilience.tasks.current import (
    body_of,
    called_directly,
    current_run,
    in_own_context,
    live_run,
)
from celery_resilience.tasks.run import Run

#: Gives a task the wrapped method, bound to it.
Lookup = Callable[[Any], Callable[..., Any]]


def wrap_methods(cls: Any) -> None:
    for name, wrap in _WRAPPERS.items():
        method = inspect.getattr_static(cls, name)
        if method is inspect.getattr_static(Task, name) or _is_wrapper(method):
            continue
        # An inherited method is looked up anew, since a subclass may mix in a class before it.
        lookup = partial(_bind, method) if name in vars(cls) else partial(_inherited, cls, name)
        wrapper: Any = wrap(lookup, method)
        wrapper._wrapper = wrapper
        setattr(cls, name, wrapper)
        if name == "__call__":
            cls._outermost_call = wrapper  # others, such as Sentry, wrap it again


def _is_wrapper(method: Any) -> bool:
    return getattr(method, "_wrapper", None) is method  # `functools.wraps` copies attributes


def _bind(method: Any, task: Any) -> Any:
    return method.__get__(task, type(task))


def _inherited(cls: Any, name: str, task: Any) -> Any:
    return getattr(super(cls, task), name)


def _own_run(task: Any) -> Run | None:
    run = live_run()
    return run if run is not None and run.plan.task is task else None


class _InBody:
    """Marks the context as the body's, and ends its turn."""

    def __init__(self, run: Run, turn: "Lock") -> None:
        self._run, self._turn = run, turn

    def __enter__(self) -> None:
        self._outer = current_run.set(self._run), body_of.set(self._run)

    def __exit__(self, *exc_info: object) -> None:
        current_run.reset(self._outer[0])
        body_of.reset(self._outer[1])
        self._turn.release()

    async def awaiting(self, call: Callable[[], Awaitable[Any]]) -> Any:
        with self:
            return await call()


def _around_call(lookup: Lookup, method: Any) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = _own_run(self)
        if run and not run.called:
            return run.call(lambda: lookup(self)(*args, **kwargs))
        if type(self)._outermost_call is not __call__:  # a subclass has passed the call on
            return lookup(self)(*args, **kwargs)
        outer = called_directly.set(True)
        try:
            return lookup(self)(*args, **kwargs)
        finally:
            called_directly.reset(outer)

    return __call__


def _around_before_start(lookup: Lookup, method: Any) -> Callable[..., Any]:
    def before_start(self: Any, *args: Any, **kwargs: Any) -> None:
        run = _own_run(self)
        if run is None or run.called:
            lookup(self)(*args, **kwargs)
        else:
            run.before_start(partial(lookup(self), *args, **kwargs))

    return before_start


def _around_run(lookup: Lookup, method: Any) -> Callable[..., Any]:
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (current := _own_run(self)) and (turn := current.body.take_turn()):
            with _InBody(current, turn):
                return current.body.call(lookup(self), args, kwargs)
        with direct_call(self, args, kwargs):
            return lookup(self)(*args, **kwargs)

    async def run_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (current := _own_run(self)) and (turn := current.body.take_turn()):
            call = partial(current.body.call_async, lookup(self), args, kwargs)
            return await in_own_context(_InBody(current, turn).awaiting(call))
        with direct_call(self, args, kwargs):
            return await lookup(self)(*args, **kwargs)

    function = getattr(method, "__func__", method)
    wrapper: Any = wraps(function)(run_async if inspect.iscoroutinefunction(function) else run)
    if isinstance(method, staticmethod):
        signature = inspect.signature(function)
        task = inspect.Parameter("_task", inspect.Parameter.POSITIONAL_ONLY)
        wrapper.__signature__ = signature.replace(parameters=[task, *signature.parameters.values()])
    return wrapper  # type: ignore[no-any-return]


_WRAPPERS = {"__call__": _around_call, "run": _around_run, "before_start": _around_before_start}
