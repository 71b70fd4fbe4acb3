"""One run of a resilient task in a worker: admit, call the body, settle."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, NamedTuple

from celery import exceptions as celery

from celery_resilience.classifiers import classify
from celery_resilience.errors import (
    DomainError,
    Failure,
    Kind,
    ProgrammerError,
    Reason,
    StoreUnavailable,
    TransientError,
)
from celery_resilience.policy.decide import DeadLetter, Decision, FallBack, Situation, Wait
from celery_resilience.policy.describe import own_traceback
from celery_resilience.tasks.admit import Admission, Effect, Interrupt
from celery_resilience.tasks.effects import key_effect, never_started
from celery_resilience.tasks.fallback import LastGood, NothingToServe
from celery_resilience.tasks.job import Job
from celery_resilience.tasks.plan import Plan
from celery_resilience.tasks.settle import Settler

current_run: ContextVar["Run | None"] = ContextVar("current_run", default=None)
_NO_ANSWER = object()


class RequestedRetry(NamedTuple):
    signal: celery.Retry
    #: The signal itself may hold only a copy, made fit for pickle.
    cause: BaseException | None
    delay: float


class Run:
    #: Applies the time limit where the pool does not.
    time_guard: AbstractContextManager[Any] = nullcontext()
    #: The task's `__call__` has been entered, so that a further call is the body's own.
    called = False
    #: A call of the task's `run` would be the job's body, and not a call that the body makes.
    awaits_body = False
    #: The job's outcome is stored, or it has none to store.
    settled = False
    #: The job has a result, which Celery has yet to store and pass on.
    returned = False
    #: The store is down, so the message has to go back to the broker.
    hand_back = False
    key: Effect | None = None
    requested_retry: RequestedRetry | None = None
    #: What `self.retry` raised because there are no retries left.
    last_straw: BaseException | None = None

    _verdict: BaseException | None = None
    _body_started: float | None = None
    _fingerprint = ""
    _duplicate = False
    _degrading = False

    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.job = plan, job
        self.started = time.monotonic()
        self.settler = Settler(plan, job)
        self.admission = Admission(self.settler)
        self.step_names: set[str] = set()

    def screen(self) -> bool:
        """False if the job has been sent to wait, so that Celery need not trace it."""
        try:
            self.admission.screen()
        except Interrupt as stop:
            if isinstance(stop.decision, Wait):
                self._store(stop.decision)
                return False
            self._verdict = stop
        return True

    def call(self, call_task: Callable[[], Any]) -> Any:
        """Run the task's `__call__`. Whatever this raises tells Celery what the job's state is."""
        self.called = True
        try:
            if self._verdict:
                raise self._verdict
            result = self._call(call_task)
            if self.requested_retry:
                raise self.requested_retry.signal
        except Interrupt as stop:
            decision = self._interrupted(stop)
        except Exception as error:
            decision = self._failed(error)
        else:
            self._succeed()
            return result
        if isinstance(decision, FallBack):
            return self._fall_back(decision, call_task)
        raise self._conclude(decision)

    def call_body(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run the task's `run`, with the arguments as any base class has rewritten them."""
        if (answer := self._answer_without_body(args, kwargs)) is not _NO_ANSWER:
            return answer
        try:
            result = body(*args, **kwargs)
        except BaseException as error:
            self._body_raised(error)
            raise
        return self._body_returned(result)

    async def await_body(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`call_body` for a coroutine function, which a base class runs on an event loop."""
        if (answer := self._answer_without_body(args, kwargs)) is not _NO_ANSWER:
            return await answer if isawaitable(answer) else answer
        try:
            result = await body(*args, **kwargs)
        except BaseException as error:
            self._body_raised(error)
            raise
        return self._body_returned(result)

    def _answer_without_body(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A fallback's result, or a finished key's. With neither, the body is cleared to run."""
        plan = self.plan
        if self._degrading and plan.fallback:
            self.awaits_body = False
            if isinstance(plan.fallback, LastGood):
                return plan.fallback.serve(self)
            return plan.fallback(*args, **kwargs)
        if self._body_started is None:
            if plan.partition:
                self.settler.enter_partition(plan.partition.text(args, kwargs))
            if plan.key:
                plan.check_call(*args, **kwargs)  # a wrong call must not leave doubt
                self.key = key_effect(plan, args, kwargs, self.fingerprint)
            stored = self.admission.enter(self.key)
            if stored is not None:
                self._duplicate = True
                return plan.runtime.results.decode(stored)
            self._body_started = time.monotonic()
        elif self.key and self.key.guarded:
            self._refuse_second_call(self.key)

        self._end_key("unknown")
        self.awaits_body = False
        return _NO_ANSWER

    def _body_raised(self, error: BaseException) -> None:
        self.awaits_body = True
        if self.key and (self.rules_out_effect(error) or never_started(error)):
            self._end_key("not_applied")

    def _body_returned(self, result: Any) -> Any:
        plan, self.awaits_body = self.plan, True
        if self.key and not self.requested_retry:
            self.settler.key_result = plan.runtime.results.encode(result)
            self._end_key("done")
        if isinstance(plan.fallback, LastGood):
            plan.fallback.remember(self, result)
        return result

    def before_start(self, hook: Callable[[], object]) -> None:
        """Run the task's hook of that name. If it fails, `call` settles that."""
        if self._verdict is None:
            self.called = True  # so that a base class's hook, called by this one, just runs
            try:
                hook()
            except Exception as error:
                self._verdict = error
            finally:
                self.called = False

    @property
    def fingerprint(self) -> str:
        """Of the arguments as they were sent, which the body may since have changed."""
        if not self._fingerprint:
            assert self.plan.parameters is not None
            touched = self._body_started is not None
            sent = self.job.decode()[:2] if touched else (self.job.args, self.job.kwargs)
            self._fingerprint = self.plan.parameters.fingerprint(*sent)
        return self._fingerprint

    def fail_outside_body(self, error: Exception) -> None:
        """For a failure of Celery's own, as in storing the result or sending the next step."""
        if self.returned:
            self.settler.outcome = self.settler.key_ending = None
            self.admission.doubts.clear()
        self._body_started, self._degrading, self.returned = None, True, False
        decision = self._judge(error, classify(error, self.plan.classifiers))
        assert not isinstance(decision, FallBack)
        self._store(decision)

    def end_without_call(self) -> None:
        self._end("done")

    def rules_out_effect(self, error: BaseException) -> bool:
        """Whether the code itself says that nothing was applied."""
        if isinstance(error, celery.Retry) and error.exc is not None:
            error = error.exc
        if isinstance(error, TransientError) and error.applied is False:
            return True
        return isinstance(error, (DomainError, self.plan.task.throws or ()))

    def _call(self, call_task: Callable[[], Any]) -> Any:
        self.awaits_body = True
        try:
            with self.time_guard:
                return call_task()
        finally:
            self.awaits_body = False

    def _refuse_second_call(self, key: Effect) -> None:
        """A base class may call `run` again, as a retry of its own."""
        ending = self.settler.key_ending
        repeatable = time.time() < self.admission.doubts.get(key.id, 0)
        if ending and ending["status"] != "not_applied" and not repeatable:
            raise key.in_doubt()

    def _end_key(self, status: str) -> None:
        if self.key:
            self.settler.key_ending = self.key.ending(status)

    def _doubt_key(self) -> None:
        """The job has failed, so a body that returned may have been rolled back by a base class."""
        ending = self.settler.key_ending
        if self.key and ending:
            status = "not_applied" if ending["status"] == "not_applied" else "unknown"
            self._end_key(status)
            self.admission.note_ending(self.key, status)

    def _succeed(self) -> None:
        self.settler.outcome = None if self._body_started is None else "answer"
        with self._or_hand_back():
            self.settler.succeed(tracked=self.admission.tracked, duplicate=self._duplicate)
        self._stop_if_handed_back()
        self.returned = True

    def _interrupted(self, stop: Interrupt) -> Decision:
        self._doubt_key()
        if stop.decision is None:
            self._give_back()
            raise celery.Ignore from None
        if stop.error:
            self.settler.error = stop.error
            self.settler.failure = Failure(stop.error.kind, stop.error.code)
        return stop.decision

    def _failed(self, error: Exception) -> Decision:
        self._doubt_key()
        if isinstance(error, celery.Retry) and not self.requested_retry:
            when = error.when if isinstance(error.when, int | float) else 0
            self.requested_retry = RequestedRetry(error, error.exc, when)
        if self.requested_retry:
            return self._retry_as_asked(*self.requested_retry)
        if isinstance(error, celery.Reject) and not error.requeue:
            self.settler.note_failure(error, Failure(Kind.DOMAIN, "rejected"), None)
            return DeadLetter(Reason.PERMANENT)
        expected = isinstance(error, self.plan.task.throws or ())
        if expected or isinstance(error, celery.Ignore | celery.Reject):
            self.settler.outcome = "answer" if expected else None
            self._end("release" if isinstance(error, celery.Reject) else "done")
            self._stop_if_handed_back()
            raise error
        if isinstance(error, MemoryError):
            error = _harmless(error)

        failure = classify(error, self.plan.classifiers)
        if isinstance(error, celery.MaxRetriesExceededError):
            self._body_started, failure = None, Failure(Kind.TRANSIENT, "max_retries_exceeded")
        unretried = isinstance(error, tuple(getattr(self.plan.task, "dont_autoretry_for", ())))
        unretried |= self.last_straw is not None  # ours must not follow the task's own retries
        final = error is self.last_straw or (unretried and failure.kind is Kind.TRANSIENT)
        return self._judge(error, failure, final=final)

    def _retry_as_asked(
        self, signal: celery.Retry, cause: BaseException | None, delay: float
    ) -> Decision:
        if cause is None:
            self._body_started = None  # polling says nothing about the dependency
            return self._judge(
                signal, Failure(Kind.TRANSIENT, "retry_requested"), requested_delay=delay
            )
        return self._judge(cause, classify(cause, self.plan.classifiers), requested_delay=delay)

    def _judge(
        self,
        error: BaseException,
        failure: Failure,
        *,
        requested_delay: float | None = None,
        final: bool = False,
    ) -> Decision:
        admission, started = self.admission, self._body_started
        unhealthy = failure.kind is Kind.TRANSIENT and not failure.contention
        situation = Situation(
            probe=admission.probe and unhealthy and started is not None,
            repeatable_until=min(admission.doubts.values(), default=None),
            has_fallback=self.plan.fallback is not None and not self._degrading,
            requested_delay=requested_delay,
            final=final,
        )
        duration = None if started is None else time.monotonic() - started
        return self.settler.judge(error, failure, situation, duration)

    def _fall_back(self, decision: FallBack, call_task: Callable[[], Any]) -> Any:
        self._degrading, otherwise = True, decision.otherwise
        try:
            result = self._call(call_task)
        except NothingToServe:
            pass
        except Exception as error:
            failure = classify(error, self.plan.classifiers)
            self.settler.note_failure(_harmless(error), failure, None)
            if failure.kind is not Kind.TRANSIENT:
                bug = failure.kind is Kind.PROGRAMMER
                otherwise = DeadLetter(Reason.BUG if bug else Reason.PERMANENT)
        else:
            why = otherwise.why if isinstance(otherwise, Wait) else otherwise.reason
            with self._or_hand_back():
                self.settler.degrade(why, tracked=self.admission.tracked or bool(self.settler.pins))
            self._stop_if_handed_back()
            self.returned = True
            return result
        raise self._conclude(otherwise)

    def _conclude(self, decision: Decision) -> Any:
        """Carry out the decision. Returns the exception that tells Celery about it."""
        error = self.settler.error
        if error is not None:  # Celery copies and formats each frame, at a cost
            error.__traceback__ = own_traceback(error)
        if not self._store(decision) or error is None:
            return celery.Ignore()
        if not isinstance(decision, DeadLetter):
            if self.requested_retry:
                return self.requested_retry.signal
            return celery.Retry(exc=error, when=round(decision.delay, 3))  # type: ignore[union-attr]
        if self.plan.hold_chord and self.job.in_chord:
            return celery.Ignore()
        if isinstance(error, celery.Retry):
            return TransientError("uncertain", "self.retry could have repeated an effect")
        return error

    def _store(self, decision: Decision) -> bool:
        assert not isinstance(decision, FallBack)
        with self._or_hand_back():
            return self.settler.carry_out(decision, may_degrade=not self._degrading)
        return False

    def _end(self, how: str) -> None:
        with self._or_hand_back():
            if self.admission.tracked:
                self.settler.end(how)

    def _or_hand_back(self) -> "_Settling":
        return _Settling(self)

    def _give_back(self) -> None:
        self.settled = self.hand_back = True
        if self.admission.tracked:
            self.settler.release_later()

    def _stop_if_handed_back(self) -> None:
        if self.hand_back:
            raise celery.Ignore from None


class _Settling:
    """Around each write of an outcome: if the store is down, the message is handed back."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, StoreUnavailable):
            self._run._give_back()
            return True
        self._run.settled = error is None
        return False


def _harmless(error: Exception) -> Exception:
    """Celery exits the whole worker when it sees a MemoryError."""
    if not isinstance(error, MemoryError):
        return error
    harmless = ProgrammerError("memory_error", "the task ran out of memory")
    harmless.__cause__ = error
    return harmless.with_traceback(error.__traceback__)
