"""A worker dies, freezes or loses a reply at each point of a mutation. No effect is repeated."""

import os
import signal

import pytest

from celery_resilience import DeadLetters
from harness import Proxy, wait_for
from harness.fixtures import open_project
from tests.apps import letter_of, letters, write

SOURCE = """
    from celery.signals import task_postrun

    use_backend()
    install(app, store_url=STORE, policy=FAST, dependencies=[Dependency("psp", breaker=None)])

    def reach(point, order):
        if order.startswith(point + "/") and note("reached", order=order) == 1:
            if "/child/" in order:
                os.kill(os.getpid(), signal.SIGKILL)
            until("go on", order=order)

    class Watched(MutatingTask):
        dependency, idempotency_key = "psp", "{order}"

        def before_start(self, task_id, args, kwargs):
            reach("before_claim", *args)

        def run(self, order):
            reach("after_claim", order)
            charge = post(f"/{order}", None, self.attempt.key)
            reach("after_effect", order)
            return charge

    class Backend:
        def __getattr__(self, name):
            return getattr(app.backend, name)

        def mark_as_done(self, task_id, result, request, *rest):
            reach("after_record", *request.args)
            app.backend.mark_as_done(task_id, result, request, *rest)

    task_postrun.connect(lambda args, **_: reach("before_ack", *args), weak=False)

    class Plain(Watched):
        name, _backend = "plain", Backend()

    class Deduped(Watched):
        name, _backend, provider_dedupes = "deduped", Backend(), "1h"

    plain, deduped = app.register_task(Plain()), app.register_task(Deduped())
"""
POINTS = ["before_claim", "after_claim", "after_effect", "after_record", "before_ack"]
IN_DOUBT = ["after_claim", "after_effect"]


def submit(project, kind, order):
    return project.app.send_task(kind, [order])


def check_ending(project, kind, order, result):
    point = order.split("/")[0]
    if kind == "plain" and point in IN_DOUBT:
        letter = letter_of(project, result)
        assert (letter.reason, letter.uncertain) == ("uncertain", True)
        assert len(project.provider.calls(f"/{order}")) == (point == "after_effect")
    else:
        assert result.get(timeout=40)
        assert not letters(project, result.id)
        assert len(project.provider.effects(f"/{order}")) == 1
        repeats = kind == "deduped" and point == "after_effect"
        assert len(project.provider.calls(f"/{order}")) == 1 + repeats


@pytest.mark.parametrize("victim", ["child", "worker"])
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_kill_at_each_point_repeats_no_effect(request, broker, victim):
    with open_project(request, broker) as project:
        project.provider.dedupe = True
        write(project, SOURCE)
        worker = project.worker(concurrency=10 if victim == "worker" else 2)
        jobs = [(kind, f"{p}/{victim}/{kind}") for kind in ("plain", "deduped") for p in POINTS]
        results = [submit(project, *job) for job in jobs]
        project.ledger.wait("reached", count=len(jobs))
        if victim == "worker":
            project.worker()
            worker.kill()
        for job, result in zip(jobs, results, strict=True):
            check_ending(project, *job, result)
        # Those whose result was stored before the kill have come back too.
        project.ledger.wait(
            "reached", order=f"before_ack/{victim}/plain", count=1 + (victim == "worker")
        )
        assert len(project.provider.calls(f"/before_ack/{victim}/plain")) == 1


def test_a_long_body_keeps_its_key_and_a_late_owner_finishes_it(project):
    write(project, SOURCE)
    first = project.worker(concurrency=1, args=["--prefetch-multiplier=1"])
    order = "after_effect/late"
    original = submit(project, "plain", order)
    project.ledger.wait("reached", order=order)
    project.worker()
    duplicate = submit(project, "plain", order)

    store = project.app.resilience.store
    runs = store.prefix + "runs"
    ((token, claimed_at),) = store.redis.zrange(runs, 0, -1, withscores=True)
    wait_for(lambda: store.redis.zscore(runs, token) > claimed_at + 1000)
    assert not letters(project) and not duplicate.ready()

    first.freeze()
    assert letter_of(project, duplicate, timeout=60).reason == "uncertain"
    project.ledger.write("go on", order=order)
    first.thaw()
    wait_for(lambda: original.state == "SUCCESS")
    wait_for(lambda: not letters(project))
    assert len(project.provider.calls(f"/{order}")) == 1


def test_a_store_whose_clock_steps_back_opens_no_window(project):
    write(project, SOURCE)
    worker = project.worker()
    order = "after_effect/clock"
    result = submit(project, "plain", order)
    (reached,) = project.ledger.wait("reached", order=order)
    store = project.app.resilience.store
    (effect,) = store.redis.keys(store.prefix + "effect:*")
    store.redis.hincrby(effect, "doubt", 600_000)  # as if claimed on a node whose clock is ahead
    os.kill(reached["pid"], signal.SIGKILL)

    letter = letter_of(project, result)
    assert letter.reason == "uncertain"
    assert not DeadLetters(project.app).replay(letter.id).sent
    worker.stop()
    assert len(project.provider.calls(f"/{order}")) == 1


def test_a_late_owner_cannot_overwrite_its_successor(project):
    write(project, SOURCE)
    first = project.worker(concurrency=1, args=["--prefetch-multiplier=1"])
    order = "after_effect/superseded"
    original = submit(project, "deduped", order)
    project.ledger.wait("reached", order=order)
    first.freeze()
    store = project.app.resilience.store
    store.redis.delete(store.prefix + "runs")  # as when its lease has run out
    project.worker()
    successors = submit(project, "deduped", order).get(timeout=30)

    project.ledger.write("go on", order=order)
    first.thaw()
    assert original.get(timeout=30) != successors  # this provider does not dedupe
    assert submit(project, "deduped", order).get(timeout=30) == successors


@pytest.mark.parametrize("request_text", [b'"guarded":true', b'"status":"done"'])
def test_a_lost_reply_neither_loses_nor_doubles_a_claim(project, request_text):
    with Proxy(project.redis.url) as proxy:
        project.env.update(STORE_URL=proxy.url, BACKEND_URL=project.redis.url)
        write(project, SOURCE)
        project.worker()
        submit(project, "plain", "warm/up").get(timeout=30)
        proxy.drop_next_reply(request_text)
        first = submit(project, "plain", "lost/reply").get(timeout=30)
        assert proxy.dropped_replies == 1
        assert submit(project, "plain", "lost/reply").get(timeout=30) == first
        assert len(project.provider.calls("/lost/reply")) == 1
        assert not letters(project)
