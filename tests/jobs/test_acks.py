"""On RabbitMQ, acknowledgements wait a moment for each other. None is held for long, or lost."""

import pytest

from harness import wait_for
from tests.apps import write

SOURCE = """
    install(app, store_url=STORE)

    @app.task(base=ResilientTask)
    def job(number, blocks=False):
        note("run", number=number)
        if blocks:
            until("never")
"""
pytestmark = pytest.mark.parametrize("broker", ["rabbitmq", "quorum"], indirect=True)


def test_one_does_not_wait_for_a_long_job_behind_it(project):
    app = write(project, SOURCE)
    for number in range(5):
        app.job.delay(number, blocks=number > 0)
    worker = project.worker(concurrency=1)
    # Four fit in the prefetch, so the fifth comes only once the first is acknowledged.
    wait_for(lambda: worker.logs().count("] received") == 5)
    assert project.ledger.count("run") <= 2


def test_a_warm_shutdown_under_load_repeats_no_job(project):
    app, ledger = write(project, SOURCE), project.ledger
    for number in range(1500):
        app.job.delay(number)
    worker = project.worker(wait=False)
    ledger.wait("run", count=50)
    worker.stop()
    worker.start()
    wait_for(lambda: len({run["number"] for run in ledger.read("run")}) == 1500, 60)
    worker.stop()
    assert ledger.count("run") == 1500
