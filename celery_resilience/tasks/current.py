"""Which job a piece of code belongs to, on whichever thread or event loop it runs."""

from collections.abc import Coroutine, Generator
from contextvars import ContextVar, Token, copy_context
from types import coroutine
from typing import Any

from celery.utils.threads import get_ident

from celery_resilience.errors import ProgrammerError
from celery_resilience.tasks.run import Run

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)
#: The run whose body this code is a part of, even if it goes on during a later job.
body_of: ContextVar[Run | None] = ContextVar("body_of", default=None)
#: True within `task(...)`, which is no job.
called_directly = ContextVar("called_directly", default=False)
# An event loop that outlives its jobs may keep the context of the first, so the thread counts too.
_by_thread: dict[object, Run] = {}


def begin(run: Run) -> Token[Run | None]:
    if body_of.get() or called_directly.get():  # a time limit can strike before they are reset
        body_of.set(None)
        called_directly.set(False)
    _by_thread[get_ident()] = run
    return current_run.set(run)


def end(run: Run, outer: Token[Run | None]) -> None:
    run.over = True
    _by_thread.pop(get_ident(), None)
    current_run.reset(outer)


def live_run() -> Run | None:
    run = body_of.get() or _by_thread.get(get_ident()) or current_run.get()
    return None if run is None or run.over else run


@coroutine
def in_own_context(body: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await `body` apart from the context that all coroutines of an `asyncio.Runner` share."""
    context = copy_context()
    resume: Any = body.send
    value = None
    while True:
        try:
            awaited = context.run(resume, value)
        except StopIteration as returned:
            return returned.value
        try:
            resume, value = body.send, (yield awaited)
        except BaseException as error:
            resume, value = body.throw, error


def run_of(task: Any) -> Run | None:
    """The run that `task` is in. A direct or eager call is in none, even inside another job."""
    run = live_run()
    if run is None and _may_be_a_job(task):
        text = (
            "this thread is not the job's, or the job has ended: "
            "start its work with contextvars.copy_context().run, and wait for it"
        )
        raise ProgrammerError("wrong_thread", text)
    return run if run and run.plan.task is task and not task.request.is_eager else None


def refuse_unguarded_body(task: Any) -> None:
    """For a call of `run` that no job has admitted. It must not be a job's body all the same."""
    run = run_of(task)
    if run and body_of.get() is not run and not called_directly.get():
        text = "run was called while the job's body was running, or outside the task's __call__"
        raise ProgrammerError("unguarded_call", text)


def _may_be_a_job(task: Any) -> bool:
    in_worker = task._plan is not None and task._plan.in_worker
    if not in_worker or called_directly.get():
        return False
    return body_of.get() is not None or task.app.current_worker_task is None
