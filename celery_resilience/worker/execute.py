"""What the pool runs for a resilient task, in place of Celery's tracer alone."""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from typing import Any

from billiard import einfo
from celery import current_app
from celery.app import trace
from celery.exceptions import Reject

from celery_resilience.errors import cause_chain
from celery_resilience.tasks import current
from celery_resilience.tasks.job import Delivery, Job
from celery_resilience.tasks.run import Run
from celery_resilience.worker.aftermath import LivesOn
from celery_resilience.worker.time_limits import time_guard

# For each failure, billiard copies every frame's table of code positions. One copy will do.
_copy_of = lru_cache(maxsize=1024)(lambda code, filename: einfo._Code(code))
einfo._Frame.Code = staticmethod(lambda code: _copy_of(code, code.co_filename))


class Ending(IntEnum):
    SUCCEEDED = 0
    #: The outcome is stored, and Celery's own report of the failure comes with it.
    FAILED = 1
    #: The outcome is stored.
    SETTLED = 2
    HAND_BACK = 3


def find_task(name: str) -> tuple[Any, Callable[..., Any]]:
    """The task, and the tracer that Celery would have given the pool."""
    if trace._localized and name in trace._localized[0]:
        return trace._localized[0][name], trace.fast_trace_task
    return current_app.tasks[name], trace.trace_task_ret


def execute(
    name: str,
    request: dict[str, Any],
    body: tuple[Any, str | None, str | None],
    delivery: tuple[Any, ...],
    pool: str,
    wants_report: bool,
) -> tuple[int, Any, float | None, bool]:
    """Returns the Ending, Celery's report, the run time, and whether to wake the scheduler."""
    task, tracer = find_task(name)
    plan = task.plan
    plan.in_worker = True
    run = Run(plan, Job(name, request["id"], Delivery._make(delivery), request))
    if pool and (limit := run.job.delivery.time_limit):
        run.time_guard = time_guard(pool, limit)
    failed, report, runtime = True, None, None
    outer = current.begin(run)
    try:
        if run.screen():
            failed, report, runtime = tracer(name, request["id"], request, *body)
            _settle_leftovers(run, error_of(report) if failed else None)
    except LivesOn:
        pass
    except Exception as error:
        _settle_leftovers(run, error)
    finally:
        current.end(run, outer)

    if failed:
        _break_cycles(error_of(report), run.settler.error)
    ending = Ending.FAILED if failed else Ending.SUCCEEDED
    if run.hand_back:
        ending, report = Ending.HAND_BACK, None
    elif failed and not _is_needed(report, wants_report):
        ending, report = Ending.SETTLED, None  # pickling a traceback costs more than the job
    return int(ending), report, runtime, run.settler.freed_waiters


def error_of(report: Any) -> Any:
    error = getattr(report, "exception", None)
    return error.exc if isinstance(error, einfo.ExceptionWithTraceback) else error


def _break_cycles(*errors: BaseException | None) -> None:
    """Each traceback holds frames that refer to its error, and so would wait for the collector."""
    for error in errors:
        for each in cause_chain(error) if isinstance(error, BaseException) else ():
            each.__traceback__ = None


def _is_needed(report: Any, wants_report: bool) -> bool:
    return report is not None and (wants_report or isinstance(error_of(report), Reject))


def _settle_leftovers(run: Run, error: Exception | None) -> None:
    """Celery's own work can fail before the body, or after it has succeeded."""
    if error is not None and (run.returned or not run.settled):
        run.fail_outside_body(error)
    elif not run.settled:
        run.end_without_call()
