"""Jobs that kill their process, their worker, or run past their time limit."""

import os
import signal

import pytest

from harness import wait_for
from harness.fixtures import all_brokers, open_project
from tests.apps import letter_of, letters, write

SOURCE = """
    use_backend()
    install(app, store_url=STORE, policy=FAST,
            dependencies=[Dependency("slow", timeout="300ms", breaker=None)])

    @app.task(base=ResilientTask)
    def die(how, times=99):
        if note("die", how=how) <= times:
            if how.startswith("exit"):
                sys.exit(3)
            if how == "worker":
                until("neighbour")
                os.killpg(0, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    @app.task(base=ResilientTask)
    def neighbour():
        note("neighbour")
        time.sleep(1)
        return "fine"

    @app.task(base=ResilientTask, time_limit=0.3)
    def hang(times):
        if note("hang", times=times) <= times:
            time.sleep(60)
        return "answered"

    @app.task(base=ResilientTask, time_limit=0.3, max_retries=0, fallback=lambda: "degraded")
    def hang_with_fallback():
        time.sleep(60)

    @app.task(base=ResilientTask, bind=True, dependency="slow")
    def dawdle(self):
        ledger.write("dawdle", time_left=self.attempt.time_left)
        try:
            for _ in range(6000):
                time.sleep(0.01)
        except Exception as error:
            raise RuntimeError("an SDK's own error") from error

    @app.task(base=ResilientTask, soft_time_limit=3.2, time_limit=3.6, max_retries=0)
    def ignore_the_soft_limit():
        began = time.monotonic()
        try:
            time.sleep(60)
        except Exception:
            ledger.write("soft limit", after=time.monotonic() - began)
            time.sleep(60)

    @app.task
    def errback(request, exc, traceback):
        note("errback", task_id=request.id, error=type(exc).__name__)
"""


@pytest.fixture(scope="module", params=["redis", "quorum"])
def shop(request):
    with open_project(request, request.param) as project:
        write(project, SOURCE)
        project.worker()
        yield project


@pytest.mark.parametrize("how", ["kill", "exit"])
def test_a_job_that_kills_its_process_is_a_letter_after_three_runs(shop, how):
    result = shop.module.die.apply_async([how], link_error=shop.module.errback.s())
    letter = letter_of(shop, result)
    assert (letter.reason, letter.attempts) == ("crashed", 3)
    shop.ledger.wait("errback", task_id=result.id, error="WorkerLostError")
    assert shop.ledger.count("die", how=how) == 3
    assert result.state == "FAILURE"


def test_a_job_whose_process_dies_once_runs_again(shop):
    assert shop.module.die.delay("once", 1).get(timeout=30) == "survived"


def test_a_hard_time_limit_is_a_transient_failure(shop):
    assert shop.module.hang.delay(1).get(timeout=30) == "answered"


def test_three_timeouts_exhaust_a_job_and_its_errback_fires_once(shop):
    result = shop.module.hang.apply_async([99], link_error=shop.module.errback.s())
    letter = letter_of(shop, result)
    assert (letter.reason, letter.code, letter.attempts) == ("exhausted", "time_limit", 3)
    shop.ledger.wait("errback", task_id=result.id)
    assert shop.module.hang.delay(0).get(timeout=30)
    assert shop.ledger.count("errback", task_id=result.id) == 1


def test_a_long_limit_whose_timers_are_set_late_still_acts(shop):
    letter = letter_of(shop, shop.module.ignore_the_soft_limit.delay())
    assert letter.causes[0].startswith("TimeLimitExceeded")
    assert shop.ledger.read("soft limit")[0]["after"] > 2.5


def test_a_job_that_is_killed_for_the_last_time_gets_its_fallback(shop):
    assert shop.module.hang_with_fallback.delay().get(timeout=30) == "degraded"


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_each_pool_enforces_the_soft_limit_and_survives_an_exit(project, ledger, pool):
    app = write(project, SOURCE)
    worker = project.worker(pool=pool)
    letter = letter_of(project, app.dawdle.delay())
    assert (letter.reason, letter.code, letter.attempts) == ("exhausted", "time_limit", 3)
    assert all(0 < run["time_left"] <= 0.3 for run in ledger.read("dawdle"))
    assert ("Time limits on the" in worker.logs()) == (pool != "prefork")

    assert letter_of(project, app.die.delay("exit")).reason == "crashed"
    if pool == "gevent":
        assert letter_of(project, app.hang.delay(99)).code == "time_limit"
    assert app.hang.delay(0).get(timeout=30) == "answered"


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_a_job_that_kills_the_whole_worker_does_not_condemn_its_neighbour(project, ledger):
    app = write(project, SOURCE)
    poison, neighbour = app.die.delay("worker"), app.neighbour.delay()
    worker = project.worker(wait=False)

    def supervise():
        if not worker.alive:
            worker.start(wait=False)
        return letters(project) and neighbour.ready()

    wait_for(supervise, timeout=110)
    assert letter_of(project, poison).reason == "crashed"
    assert letter_of(project, poison).attempts == ledger.count("die", how="worker") == 4
    assert neighbour.get() == "fine"
    assert len(letters(project)) == 1


@all_brokers
def test_a_cold_shutdown_hands_running_jobs_on(project, ledger):
    app = write(
        project,
        """
        install(app, store_url=STORE)

        @app.task(base=ResilientTask, idempotency_key="{order}")
        def work(order):
            if note("started") == 1:
                until("never")
        """,
    )
    worker = project.worker()
    app.work.delay(1)
    ledger.wait("started")
    worker.signal(signal.SIGQUIT)
    worker.wait()
    project.worker()
    ledger.wait("started", count=2)
    assert not letters(project)


def test_a_warm_shutdown_sees_out_a_job_that_has_just_been_sent_to_the_pool(project, ledger):
    app = write(
        project,
        """
        from celery.signals import task_received

        install(app)
        task_received.connect(lambda **_: note("received"), weak=False)

        @app.task(base=ResilientTask)
        def work():
            note("work")
        """,
    )
    worker = project.worker(concurrency=1)
    app.work.delay()
    (first,) = ledger.wait("work")
    wait_for(lambda: project.app.control.inspect(timeout=10, limit=1).active() == {worker.name: []})
    os.kill(first["pid"], signal.SIGSTOP)
    app.work.delay()
    ledger.wait("received", count=2)
    assert project.app.control.ping(timeout=10, limit=1)  # by now the job is in the pipe
    worker.signal(signal.SIGTERM)
    wait_for(lambda: not project.app.control.ping(timeout=1, limit=1))
    os.kill(first["pid"], signal.SIGCONT)
    assert worker.wait(20) == 0
    assert (ledger.count("work"), project.depth()) == (2, 0)
