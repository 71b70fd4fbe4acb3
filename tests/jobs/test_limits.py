"""Fleet-wide slots, rates and backlogs, and tenants."""

import pytest
from celery import chain

from celery_resilience import BulkheadFull
from harness import wait_for
from harness.fixtures import all_brokers, open_project
from tests.apps import pause, store_keys, waiting, write

SOURCE = """
    use_backend()
    install(app, store_url=STORE, policy=FAST, dependencies=[
        Dependency("slots", max_in_flight=2),
        Dependency("paced", rate="20/s"),
        Dependency("small", max_backlog=5),
        Dependency("hooks", concurrency=4, breaker=Breaker(open_for=0.5)),
        Dependency("turns", max_in_flight=1),
    ])
    record("breaker_changed")

    def declare(name, **options):
        def call(path, body=None):
            return post(path, body)
        return app.task(call, name=name, base=ResilientTask, dependency=name, **options)

    slots, paced, small = map(declare, ["slots", "paced", "small"])
    hooks, turns = (declare(name, partition="{path}") for name in ["hooks", "turns"])

    @app.task
    def first_step():
        return "/chained"
"""


@pytest.fixture(scope="module")
def shop(request):
    with open_project(request) as project:
        write(project, SOURCE)
        project.worker(), project.worker()
        yield project


def test_max_in_flight_holds_over_all_workers(shop):
    shop.provider.delay("/slots", 0.03)
    results = [shop.module.slots.delay("/slots") for _ in range(40)]
    assert all(result.get(timeout=30) for result in results)
    assert shop.provider.peak_concurrency("/slots") == 2


def test_a_rate_holds_over_all_workers(shop):
    store = shop.app.resilience.store.redis
    seconds, microseconds = store.time()
    results = [shop.module.paced.delay("/paced") for _ in range(40)]
    assert all(result.get(timeout=30) for result in results)
    elapsed = [call.time - seconds - microseconds / 1e6 for call in shop.provider.calls("/paced")]
    assert all(count <= 20 * (time + 0.1) + 1 for count, time in enumerate(sorted(elapsed), 1))


def test_the_slots_of_a_dead_worker_are_freed(project):
    app = write(project, SOURCE)
    worker = project.worker()
    project.provider.hang("/slots", times=2)
    results = [app.slots.delay("/slots") for _ in range(4)]
    wait_for(lambda: project.provider.in_flight("/slots") == 2)
    project.worker()
    worker.kill()
    assert all(result.get(timeout=40) for result in results)


@all_brokers
def test_max_backlog_counts_queued_and_waiting_jobs_and_spares_a_canvas(project):
    app = write(project, SOURCE)
    pause(project, "small")
    results = [app.small.delay("/small") for _ in range(5)]
    with pytest.raises(BulkheadFull):
        app.small.delay("/refused")
    project.worker()
    wait_for(lambda: waiting(project, "small") == 5)
    with pytest.raises(BulkheadFull):
        app.small.delay("/refused")
    results.append(chain(app.first_step.s(), app.small.s()).delay())
    wait_for(lambda: waiting(project, "small") == 6)

    pause(project, "small", paused=False)
    assert all(result.get(timeout=30) for result in results)
    assert app.small.delay("/small").get(timeout=30)
    assert not project.provider.calls("/refused")


def test_a_hung_tenant_leaves_room_for_the_others(shop):
    shop.provider.hang("/hung")
    hung = [shop.module.hooks.delay("/hung") for _ in range(30)]
    assert all(shop.module.hooks.delay("/healthy").get(timeout=20) for _ in range(5))
    wait_for(lambda: shop.provider.in_flight("/hung") == 2)
    assert shop.provider.peak_concurrency("/hung") == 2
    shop.provider.heal("/hung")
    assert all(result.get(timeout=30) for result in hung)


def test_a_failing_tenant_opens_only_its_own_breaker(shop):
    shop.provider.fail("/broken", 503)
    broken = [shop.module.hooks.delay("/broken") for _ in range(10)]
    shop.ledger.wait("breaker_changed", name="hooks", state="open")
    assert shop.module.hooks.delay("/fine").get(timeout=20)
    assert {key for key in store_keys(shop) if key.startswith("breaker:hooks")} == {
        "breaker:hooks|/broken"
    }
    shop.provider.heal("/broken")
    assert all(result.get(timeout=30) for result in broken)


def test_one_partition_can_be_paused(shop):
    pause(shop, "hooks", "/resting")
    resting = shop.module.hooks.delay("/resting")
    wait_for(lambda: waiting(shop, "hooks") == 1)
    assert shop.module.hooks.delay("/awake").get(timeout=20)
    assert not shop.provider.calls("/resting")
    pause(shop, "hooks", "/resting", paused=False)
    assert resting.get(timeout=20)


def test_waiting_partitions_take_turns_and_leave_nothing_behind(shop):
    pause(shop, "turns")
    paths = ["/big"] * 20 + ["/little"] * 3
    results = [shop.module.turns.delay(path) for path in paths]
    wait_for(lambda: waiting(shop, "turns") == len(paths))
    pause(shop, "turns", paused=False)
    assert all(result.get(timeout=30) for result in results)
    order = [call.path for call in shop.provider.calls() if call.path in paths]
    assert order[:8].count("/little") == 3
    wait_for(lambda: not any("/big" in key or "/little" in key for key in store_keys(shop)))
