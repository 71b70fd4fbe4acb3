"""Keeps an outage of the broker or the result backend from ending a job's canvas.

After the body, Celery sends the next step, stores the result and completes the chord. If any of
that fails, it reports FAILURE, calls the errbacks and fails the chord, although we run the job
again. The two methods that do so are wrapped here, and differ only inside a resilient run.
"""

import sys
from collections.abc import Callable
from copy import copy
from functools import wraps
from traceback import walk_tb
from typing import Any

from celery.app.trace import TraceInfo
from celery.backends.redis import RedisBackend
from celery.exceptions import ChordError, Reject
from redis import RedisError

from celery_resilience.classifiers import classify
from celery_resilience.errors import Kind
from celery_resilience.tasks.current import current_run
from celery_resilience.tasks.run import Run

_TAKE_CLAIM = """
if redis.call('GET', KEYS[1]) == 'done' then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""


class LivesOn(Reject):
    """Leaves Celery's tracer, which lets nothing but a Reject through without reporting it."""


def _run_of(request: Any) -> Run | None:
    run = current_run.get()
    return run if run and run.job.task_id == request.id and not request.is_eager else None


def _unless_job_lives_on(handle_failure: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(handle_failure)
    def wrapper(info: Any, task: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if run := _run_of(request):
            if run.returned or not run.settled:
                run.fail_outside_body(info.retval)
            if run.settler.parked or run.hand_back:
                raise LivesOn
        try:
            return handle_failure(info, task, request, *args, **kwargs)
        except Exception as error:
            if not (run and backend_is_away(error)):
                raise
            run.fail_to_report(error)
            raise LivesOn from None

    return wrapper


def backend_is_away(error: Exception) -> bool:
    """Whether an outage stopped the report of a failure before any errback was called."""
    callers = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
    in_time = "mark_as_failure" in callers and "_call_task_errbacks" not in callers
    return in_time and classify(error).kind is Kind.TRANSIENT


class _ChordPart:
    """One member's report to a Redis backend. The last one sends the chord's body."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.outage: BaseException | None = None
        self._has_failed = False
        self._already_handled = sys.exception()
        client = copy(backend.client)
        client.auto_close_connection_pool, client.delete = False, self._delete
        self.backend = object.__new__(type(backend))
        vars(self.backend).update(
            vars(backend),
            client=client,
            chord_error_from_stack=self._fail_chord,
            _chord_part_return_script=self._record,
            _chord_claim_extend_script=backend._chord_claim_extend_script,
            _chord_cleanup_script=self._clean_up,
        )

    def _record(self, keys: list[bytes], args: list[Any], client: Any) -> list[Any]:
        """A claim on sending the body may be an earlier run's, which died or lost the reply."""
        ready, added, size, claimed = self._backend._chord_part_return_script(keys, args, client)
        if size and ready == int(size) + int(added or 0) and not claimed:
            *_, seconds, token = args
            claimed = client.eval(_TAKE_CLAIM, 1, keys[-1], token, seconds)
        return [ready, added, size, claimed]

    def _fail_chord(self, callback: Any, report: ChordError) -> Any:
        if (error := sys.exception()) and _is_outage(error):
            self.outage = error
            return None
        answer = self._backend.chord_error_from_stack(callback, report)
        self._has_failed = True
        return answer

    def _clean_up(self, **arguments: Any) -> Any:
        """Celery closes the chord in a `finally`, so also when a shutdown has stopped the send."""
        if self.outage or sys.exception() is not self._already_handled:
            return True
        try:
            return self._backend._chord_cleanup_script(**arguments)
        except RedisError:
            return False  # the body is sent, and the chord's data expires

    def _delete(self, *keys: bytes) -> Any:
        return self._has_failed and self._backend.client.delete(*keys)


def _is_outage(error: BaseException) -> bool:
    """As opposed to a member's own failure, which a join raises again."""
    *_, (origin, _) = walk_tb(error.__traceback__)
    is_members = origin.f_globals["__name__"] == "celery.result" or isinstance(error, ChordError)
    return not is_members and classify(error).kind is Kind.TRANSIENT


def _with_chord_left_open(on_chord_part_return: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(on_chord_part_return)
    def wrapper(backend: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        run = _run_of(request)
        if not (run and run.returned):
            return on_chord_part_return(backend, request, *args, **kwargs)
        part = _ChordPart(backend)
        answer = on_chord_part_return(part.backend, request, *args, **kwargs)
        if part.outage:
            raise part.outage
        return answer

    return wrapper


TraceInfo.handle_failure = _unless_job_lives_on(TraceInfo.handle_failure)
RedisBackend.on_chord_part_return = _with_chord_left_open(RedisBackend.on_chord_part_return)
