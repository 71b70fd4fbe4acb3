"""Direct calls, `.apply()` and eager mode need no Redis, and never sleep."""

import asyncio
import time

import pytest
from celery import Task, chain

from celery_resilience import (
    Dependency,
    MutatingTask,
    ProgrammerError,
    ResilientTask,
    TransientError,
    install,
)

WAYS = {
    "direct": lambda task, *args: task(*args),
    "run": lambda task, *args: task.run(*args),
    "apply": lambda task, *args: task.apply(args).get(),
    "eager": lambda task, *args: task.delay(*args).get(),
}


@pytest.fixture(autouse=True)
def _installed(app, monkeypatch):
    install(app, dependencies=[Dependency("api", max_backlog=1, rate="1/h", timeout=20)])
    app.conf.task_always_eager = True
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it slept"))


@pytest.fixture(params=WAYS)
def call(request):
    return WAYS[request.param]


def test_the_body_runs_each_time_with_a_stable_key(app, call):
    @app.task(base=MutatingTask, bind=True, dependency="api", idempotency_key="{order}")
    def charge(self, order):
        keys.append(self.attempt.key)
        return self.attempt.number, self.attempt.time_left

    keys = []
    assert [call(charge, order) for order in (1, 1, 2)] == [(1, 20)] * 3
    assert keys[0] == keys[1] != keys[2]


def test_a_failure_is_raised_and_not_retried(app, call):
    @app.task(base=ResilientTask, dependency="api")
    def fetch():
        runs.append(1)
        raise TransientError("down")

    runs = []
    with pytest.raises(TransientError):
        call(fetch)
    assert runs == [1]


def test_steps_run_each_under_a_key_of_its_own(app, call):
    @app.task(base=ResilientTask, bind=True)
    def ship(self, *names):
        return [self.step(name, lambda: self.attempt.key) for name in names]

    assert len({*call(ship, "a", "b"), *call(ship, "a", "b")}) == 4
    with pytest.raises(ProgrammerError, match="used twice"):
        call(ship, "a", "a")


def test_a_base_class_that_calls_run_gives_each_call_its_own_key(app, call):
    class InContext(Task):
        def __call__(self, *args):
            return self.run(*args)

    @app.task(base=type("Base", (InContext, MutatingTask), {}), bind=True, idempotency_key="{n}")
    def charge(self, n):
        return self.attempt.key

    assert call(charge, 1) == call(charge, 1) != call(charge, 2)


def test_coroutines_that_overlap_keep_their_own_keys(app):
    @app.task(base=MutatingTask, bind=True, idempotency_key="{order}")
    async def charge(self, order):
        await asyncio.sleep(0)
        return self.attempt.key

    async def together():
        return await asyncio.gather(charge(1), charge(2))

    assert asyncio.run(together()) == [asyncio.run(charge(1)), asyncio.run(charge(2))]


def test_a_tasks_own_retries_run_at_once_in_eager_mode(app):
    @app.task(base=ResilientTask, bind=True, autoretry_for=(KeyError,))
    def count(self, start):
        if self.attempt.number == 1:
            raise self.retry(countdown=3600)
        if self.attempt.number == 2:
            raise KeyError
        return start + self.attempt.number

    assert chain(count.s(0), count.s()).delay().get() == 6
