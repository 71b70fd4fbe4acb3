"""The call of a task's `run` in a job: it is admitted first, and its key is ended after."""

import time
from collections.abc import Callable, Mapping, Sequence
from inspect import isawaitable
from threading import Lock
from typing import Any

from celery_resilience.errors import ProgrammerError
from celery_resilience.tasks.admit import Admission, Effect
from celery_resilience.tasks.effects import key_effect, never_started, rules_out_effect
from celery_resilience.tasks.fallback import LastGood
from celery_resilience.tasks.settle import Settler

_NO_ANSWER = object()


class Body:
    #: The task's `__call__` is under way, and is expected to call `run`.
    is_awaited = False
    #: The fallback stands in for the body, or has already been tried.
    degrading = False
    duplicate = False
    key: Effect | None = None
    #: What stood in for the key before the body was reached.
    early_key: Effect | None = None
    #: On the monotonic clock. None while the dependency has not been called.
    started: float | None = None
    _earlier_call_counts = False
    _fingerprint = ""

    def __init__(self, settler: Settler, admission: Admission) -> None:
        self._settler, self._admission = settler, admission
        self._plan, self._job = settler.plan, settler.job
        self.step_names: set[str] = set()
        self._turn = Lock()

    def take_turn(self) -> "Lock | None":
        """A lock to release if a call of `run` is the body, and not made by it or beside it."""
        turn = self._turn
        return turn if self.is_awaited and turn.acquire(blocking=False) else None

    def give_way_to_fallback(self) -> None:
        """The body may still be running, in a thread that a time limit could not stop."""
        self.degrading, self._turn = True, Lock()

    @property
    def fingerprint(self) -> str:
        """Of the arguments as they were sent, which the body may since have changed."""
        if not self._fingerprint:
            assert self._plan.parameters is not None
            job, touched = self._job, self.started is not None
            sent = job.decode()[:2] if touched else (job.args, job.kwargs)
            self._fingerprint = self._plan.parameters.fingerprint(*sent)
        return self._fingerprint

    def call(self, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments are as any base class has rewritten them."""
        if (answer := self._answer_in_its_place(args, kwargs)) is not _NO_ANSWER:
            return answer
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            self._raised(error)
            raise
        return self._returned(result)

    async def call_async(
        self, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`call` for a coroutine function, which a base class runs on an event loop."""
        if (answer := self._answer_in_its_place(args, kwargs)) is not _NO_ANSWER:
            return await answer if isawaitable(answer) else answer
        try:
            result = await run(*args, **kwargs)
        except BaseException as error:
            self._raised(error)
            raise
        return self._returned(result)

    def note_job_failed(self) -> None:
        """A body that returned is not done after all: a base class may have rolled it back."""
        ending = self._settler.key_ending
        if self.key and ending:
            status = "not_applied" if ending["status"] == "not_applied" else "unknown"
            self._end_key(status)
            self._admission.note_ending(self.key, status)

    def _answer_in_its_place(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A fallback's result, or a finished key's. With neither, the body is cleared to run."""
        plan = self._plan
        if self.degrading and plan.fallback:
            if isinstance(plan.fallback, LastGood):
                return plan.fallback.serve(plan, self.fingerprint)
            return plan.fallback(*args, **kwargs)
        if self.started is None:
            self._settler.located = True
            if plan.partition:
                self._settler.enter_partition(plan.partition.text(args, kwargs))
            if plan.key:
                plan.check_call(*args, **kwargs)  # a wrong call must not leave doubt
                self.key = key_effect(plan, args, kwargs, self.fingerprint)
                if self.early_key and self.early_key.id != self.key.id:
                    text = "attempt.key or a step was used before a base class changed the key"
                    raise ProgrammerError("early_key", text)
            stored = self._admission.enter(self.key)
            if stored is not None:
                self.duplicate = True
                return plan.runtime.results.decode(stored)
            self.started = time.monotonic()
        elif self.key:
            self._check_second_call(self.key, plan.key_id(args, kwargs))

        self._end_key("unknown")
        return _NO_ANSWER

    def _check_second_call(self, key: Effect, wanted: str) -> None:
        """A base class may call `run` again, as a retry of its own."""
        if wanted != key.id:
            text = "run was called again with another idempotency key: send a job for each"
            raise ProgrammerError("second_key", text)
        if not key.guarded:
            return
        ending = self._settler.key_ending
        self._earlier_call_counts |= bool(ending and ending["status"] != "not_applied")
        repeatable = key.window and time.time() < self._admission.doubts.get(key.id, 0)
        if (self._earlier_call_counts or key.prior_doubt) and not repeatable:
            raise key.in_doubt()

    def _raised(self, error: BaseException) -> None:
        if not self.key or self._earlier_call_counts:
            return
        if rules_out_effect(self._plan.task, error) or never_started(error):
            self._end_key("not_applied")

    def _returned(self, result: Any) -> Any:
        plan = self._plan
        if self.key:
            self._settler.key_result = plan.runtime.results.encode(result)
            self._end_key("done")
        if isinstance(plan.fallback, LastGood):
            plan.fallback.remember(plan, self.fingerprint, result)
        return result

    def _end_key(self, status: str) -> None:
        if self.key:
            self._settler.key_ending = self.key.ending(status)
