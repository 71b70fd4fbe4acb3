"""A job fails for good while the result backend is away. Celery hears of it when that is back."""

import pytest
from celery import chord

from celery_resilience import DeadLetters
from harness import Proxy, wait_for
from tests.apps import letters, waiting, write

SOURCE = """
    use_backend()
    install(app, store_url=STORE, policy=FAST)

    def hook(letter):
        note("hook")

    @app.task(name="member", base=ResilientTask, on_dead_letter=hook, throws=(LookupError,))
    def member(how):
        runs = note("member")
        until("fail")
        if how == "replayed":
            raise DomainError("declined") if runs == 1 else TransientError("busy", retry_after=600)
        if how == "crashed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise DomainError("declined") if how == "permanent" else LookupError

    @app.task
    def body(values):
        note("body")

    @app.task
    def errback(request, error, traceback):
        note("errback", code=getattr(error, "code", None))
"""


@pytest.mark.parametrize(
    ("how", "code", "runs"),
    [("permanent", "declined", 1), ("crashed", "worker_lost", 3), ("expected", None, None)],
)
def test_its_chord_fails_and_its_errback_is_called_once(project, how, code, runs):
    app, ledger = write(project, SOURCE), project.ledger
    with Proxy(project.redis.url) as backend:
        worker = project.worker(concurrency=1, env={"BACKEND_URL": backend.url})
        result = chord([app.member.s(how).on_error(app.errback.s())], app.body.s()).delay()
        ledger.wait("member")
        backend.refuse()
        backend.drop_connections()
        ledger.write("fail")
        if runs:
            worker.wait_for_log("is reported later")
            # It has come back at least once in vain.
            wait_for(lambda: worker.logs().count("] received") > runs + 1)
        else:
            ledger.wait("member", count=2)
        assert not ledger.count("errback")
        backend.restore()

        ledger.wait("errback")
        wait_for(lambda: result.state == "FAILURE")
        worker.stop()
    assert [entry["code"] for entry in ledger.read("errback")] == [code]
    assert [letter.reason for letter in letters(project)] == ([how] if runs else [])
    assert not waiting(project, "member") and not ledger.count("body")
    if runs:
        assert (ledger.count("member"), ledger.count("hook")) == (runs, 1)


def test_a_replay_that_has_overtaken_the_report_carries_on(project):
    app, ledger = write(project, SOURCE), project.ledger
    with Proxy(project.redis.url) as backend:
        worker = project.worker(concurrency=1, env={"BACKEND_URL": backend.url})
        app.member.s("replayed").on_error(app.errback.s()).delay()
        ledger.wait("member")
        backend.refuse()
        backend.drop_connections()
        ledger.write("fail")
        worker.wait_for_log("is reported later")
        worker.stop()

    project.worker(queues="other")  # it releases the report, to a queue that nobody consumes
    wait_for(lambda: project.depth() == 1 and not waiting(project, "member"))
    wait_for(lambda: DeadLetters(project.app).replay(all=True, queue="other", wait=False).sent)
    wait_for(lambda: waiting(project, "member"))
    worker = project.worker(concurrency=1, queues="celery")
    app.body.delay([])  # behind the report
    ledger.wait("body")
    assert waiting(project, "member") == 1 and not ledger.count("errback")
