"""A backlog on the broker does not keep a recovered dependency's breaker open."""

from harness import wait_for
from tests.apps import waiting, write

SOURCE = """
    install(app, policy=FAST, dependencies=[
        Dependency("api", breaker=Breaker(consecutive=2, open_for="1s", probes=1))
    ])
    record("breaker_changed")

    @app.task(base=ResilientTask, dependency="api")
    def early():
        post("/early")

    @app.task(base=MutatingTask, dependency="api", idempotency_key="{number}")
    def late(number):
        post("/late")
"""


def test_another_job_probes_if_the_chosen_one_is_slow_to_arrive(project, ledger):
    app = write(project, SOURCE)
    project.provider.fail("/early")
    first = project.worker(queues="backlog")
    for _ in range(8):
        app.early.apply_async(queue="backlog")
    ledger.wait("breaker_changed", state="open")
    wait_for(lambda: waiting(project, "api") >= 6)
    first.stop()  # so that every probe which is picked stays on the broker

    project.worker(queues="api")
    numbers = iter(range(10_000))
    wait_for(lambda: app.late.delay(next(numbers)) and project.provider.calls("/late"), 15)
    ledger.wait("breaker_changed", state="closed")
