"""Which messages are one job, which calls are one key, and what a job keeps while it waits."""

from datetime import datetime

import pytest
from celery import Celery, Task

from celery_resilience import (
    Dependency,
    DomainError,
    MutatingTask,
    ResilientTask,
    RetryPolicy,
    TransientError,
    install,
    signals,
)
from celery_resilience.testing.sandbox import Sandbox


@pytest.fixture
def app():
    with Celery("shop", broker="redis://localhost", set_as_current=False) as app:
        hasty = Dependency("hasty", policy=RetryPolicy(deadline=10))
        install(app, dependencies=[Dependency("api"), Dependency("steady", breaker=None), hasty])
        yield app


def task(app, base=ResilientTask, **options):
    return app.task(base=base, bind=True, shared=False, **options)


@pytest.mark.parametrize("headers", ["request", "message"])
def test_children_that_get_their_parents_headers_are_jobs_of_their_own(app, headers):
    paid = []

    @task(app, dependency="steady")
    def child(self, number):
        self.step("pay", lambda: paid.append(number))
        if self.attempt.number == 1:
            raise TransientError("flaky")
        paid.append(f"done {number}")

    @task(app)
    def parent(self):
        history = {"x-resilience": f'{{"version":1,"job":"a1","task_id":"{self.request.id}"}}'}
        for number in range(3):
            child.apply_async(
                [number], headers=self.request.headers if headers == "request" else history
            )

    with Sandbox(app) as sandbox:
        parent.apply_async(countdown=1, headers={"tenant": "acme"})
        sandbox.run()
    assert sorted(map(str, paid)) == ["0", "1", "2", "done 0", "done 1", "done 2"]


def test_one_call_sent_for_two_times_runs_twice_and_shares_its_steps(app):
    runs, effects = [], []

    @task(app)
    def remind(self):
        runs.append(self.step("send", lambda: effects.append(1)))

    with Sandbox(app) as sandbox:
        for countdown in (10, 1000):
            remind.apply_async(task_id="reminder", countdown=countdown)
        sandbox.run()
    assert (len(runs), len(effects)) == (2, 1)


@pytest.mark.parametrize(
    ("key", "calls"),
    [
        ("{a}:{b:%Y-%m-%d}", [(1, datetime(2030, 1, 1, 9)), (1, datetime(2030, 1, 1, 10))]),
        (lambda a, b: (a, b), [("shop", 7), ("shop", "7")]),
    ],
)
def test_calls_that_spell_one_key_have_one_effect(app, key, calls):
    effects = []

    @task(app, MutatingTask, idempotency_key=key)
    def pay(self, a, b):
        effects.append(b)

    with Sandbox(app) as sandbox:
        for call in calls:
            pay.delay(*call)
        sandbox.run()
    assert len(effects) == 1


def test_a_key_outlives_a_duplicate_that_waits_on_a_countdown(app):
    effects = []

    @task(app, MutatingTask, idempotency_key="{order}")
    def charge(self, order):
        effects.append(order)

    with Sandbox(app) as sandbox:
        charge.apply_async([1], countdown=25 * 3600)
        charge.delay(1)
        sandbox.run("24h")
        assert not sandbox.duplicates
        sandbox.run()
        assert (effects, len(sandbox.duplicates)) == ([1], 1)


def test_a_job_with_a_step_in_doubt_gets_no_fallback(app):
    def time_out():
        raise TransientError("timeout", retry_after=5)

    @task(app, dependency="api", fallback=lambda: "degraded")
    def pay(self):
        self.step("charge", time_out, provider_dedupes="24h")

    with Sandbox(app) as sandbox:
        pay.delay()
        sandbox.run(1)
        sandbox.open_breaker("api")
        sandbox.run(10)
        assert (sandbox.degraded, sandbox.waiting("api")) == ([], 1)


def test_a_letter_of_a_job_that_never_ran_has_its_partition(app):
    @task(app, dependency="hasty", partition="{tenant}")
    def deliver(self, tenant): ...

    with Sandbox(app) as sandbox:
        sandbox.open_breaker("hasty", "acme")
        deliver.delay("acme")
        sandbox.run(15)
        assert [(each.reason, each.partition) for each in sandbox.letters] == [("deadline", "acme")]


def test_a_key_that_is_freed_wakes_one_duplicate_and_not_all(app):
    waits = []

    def count_wait(**_):
        waits.append(1)

    @task(app, MutatingTask, dependency="steady", idempotency_key="{order}")
    def charge(self, order):
        if self.attempt.number == 1:
            raise TransientError("busy", applied=False, retry_after=0.01)
        raise DomainError("declined")

    signals.job_waiting.connect(count_wait)
    with Sandbox(app) as sandbox:
        for _ in range(30):
            charge.delay(1)
        sandbox.run()
        assert len(sandbox.letters) == 30
    assert len(waits) < 90


def test_a_base_classs_own_retry_does_not_clear_the_doubt_of_its_first_call(app):
    errors = [DomainError("declined"), TransientError("timeout")]

    class TriesAgain(Task):
        def __call__(self, *args):
            try:
                return super().__call__(*args)
            except TransientError:
                return super().__call__(*args)

    class Base(TriesAgain, MutatingTask): ...

    @task(app, Base, idempotency_key="{order}", provider_dedupes="1h")
    def charge(self, order):
        raise errors.pop()

    with Sandbox(app) as sandbox:
        charge.delay(1)
        sandbox.run()
        assert [(each.reason, each.uncertain) for each in sandbox.letters] == [("permanent", True)]
