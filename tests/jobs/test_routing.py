"""Each dependency's tasks go to its queue, and no queue is stranded."""

import pytest

from celery_resilience.transport import Transport
from harness import RabbitServer, wait_for
from harness.fixtures import all_brokers
from tests.apps import letters, pause, waiting, write

SOURCE = """
    from kombu import Exchange, Queue

    install(app, store_url=STORE, policy=FAST, redis_transport="KOMBU" not in os.environ,
            dependencies=[Dependency("mail"), Dependency("payments", queue="psp")])
    app.conf.task_routes = {"routed": {"queue": "elsewhere"}, "urgent": {"priority": 0}}
    if "FANOUT" in os.environ:
        news = Exchange("news", "topic")
        app.conf.task_queues = [Queue(name, news, routing_key="#") for name in ("left", "right")]

    def declare(name, **options):
        def run(self, fails=0, retry_after=None):
            queue = self.request.delivery_info["routing_key"]
            ledger.write(name, queue=queue, number=self.attempt.number)
            if self.attempt.number <= fails:
                raise TransientError("flaky", retry_after=retry_after)
        return app.task(run, name=name, base=ResilientTask, bind=True, shared=False, **options)

    mail, routed, urgent = (declare(n, dependency="mail") for n in ("mail", "routed", "urgent"))
    pay, loose = declare("pay", dependency="payments"), declare("loose")
"""


@all_brokers
def test_a_worker_with_no_queues_named_consumes_them_all(project, ledger):
    app = write(project, SOURCE)
    worker = project.worker()
    for task in (app.mail, app.routed, app.urgent, app.pay, app.loose):
        task.delay(1)
    app.mail.apply_async([1], queue="psp")
    retries = {(run["event"], run["queue"]) for run in ledger.wait(number=2, count=6)}
    assert retries == {
        *[("mail", "mail"), ("urgent", "mail"), ("pay", "psp"), ("loose", "celery")],
        *[("routed", "elsewhere"), ("mail", "psp")],
    }
    assert worker.logs().count("A route overrides the dependency of") == 1
    assert "overrides the dependency of routed" in worker.logs()


def test_a_worker_releases_the_jobs_of_a_dependency_that_it_does_not_know(project, ledger):
    app = write(project, SOURCE)
    pause(project, "payments")
    old = project.worker()
    app.pay.delay()
    wait_for(lambda: waiting(project, "payments"))
    old.stop()
    pause(project, "payments", paused=False)
    write(project, SOURCE.replace('"payments"', '"billing"'))
    project.worker()
    ledger.wait("pay")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_a_retry_goes_only_to_the_queue_that_it_came_from(project, ledger):
    project.env["FANOUT"] = "1"
    app = write(project, SOURCE)
    project.worker(queues="left,right").stop()
    project.worker(queues="left")
    app.loose.apply_async([2], queue="left", routing_key="any")
    ledger.wait("loose", number=3)
    assert project.depth("right") == 1


def test_kombus_own_transport_can_be_kept(project, ledger):
    assert isinstance(write(project, SOURCE).app.connection().transport, Transport)
    project.env["KOMBU"] = "1"
    app = write(project, SOURCE)
    assert not isinstance(app.app.connection().transport, Transport)
    project.worker()
    app.mail.delay(1)
    ledger.wait("mail", number=2)


@pytest.mark.parametrize("broker", ["rabbitmq", "quorum"], indirect=True)
def test_a_queue_that_was_deleted_is_declared_before_its_jobs_are_released(project, ledger):
    app = write(project, SOURCE)
    pause(project, "mail")
    first = project.worker()
    app.mail.delay()
    wait_for(lambda: waiting(project, "mail"))
    first.stop()
    with project.app.connection() as connection:
        assert connection.transport_options["confirm_publish"]
        connection.default_channel.queue_delete("mail")
    project.worker(queues="celery")
    pause(project, "mail", paused=False)
    wait_for(lambda: not waiting(project, "mail"))
    project.worker(queues="mail")
    ledger.wait("mail")


def test_waits_outlast_rabbitmqs_consumer_timeout_and_a_restart(project, ledger, rabbit_server):
    with RabbitServer(consumer_timeout=2) as rabbit:
        project.env["BROKER_URL"] = rabbit.url
        app = write(project, SOURCE)
        worker = project.worker()
        app.mail.apply_async(countdown=5)
        app.pay.delay(1, 5)
        ledger.wait("mail")
        ledger.wait("pay", number=2)
        assert "PRECONDITION" not in worker.logs()

        pause(project, "mail")
        wait_for(lambda: app.urgent.delay() and waiting(project, "mail"))
        app.routed.delay()
        wait_for(lambda: not rabbit.depth("elsewhere"))
        rabbit.stop()
        pause(project, "mail", paused=False)
        worker.wait_for_log("did not take a waiting job")
        rabbit.start()
        ledger.wait("routed", timeout=60)
        assert worker.alive and not letters(project)
