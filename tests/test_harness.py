"""The other tests are only as good as the faults and the books of the harness."""

from harness.fixtures import all_brokers

SOURCE = """
    import os
    from celery import Celery, shared_task
    from harness import Ledger

    app = Celery("demo", broker=os.environ["BROKER_URL"], backend=os.environ["STORE_URL"])
    ledger = Ledger()

    @app.task
    def greet(name):
        ledger.write("greeted", name=name)
        return f"hello {name}"

    @shared_task
    def shared():
        return "shared"
"""


@all_brokers
def test_a_project_runs_its_tasks_on_a_real_worker(project, ledger, broker):
    project.write(SOURCE)
    result = project.module.greet.delay("Ada")
    worker = project.worker(concurrency=1)
    assert result.get(timeout=30) == "hello Ada"
    assert [entry["pid"] for entry in ledger.wait("greeted", name="Ada")] == worker.children()
    assert project.module.shared.delay().get(timeout=30) == "shared"
    assert project.depth() == 0


def test_pytest_celery_setup_works_without_docker(celery_setup):
    assert celery_setup.ready(ping=True)
