"""`resilience worker` and `resilience workers`."""

import os
import signal
import time

import psutil
import pytest

from celery_resilience.operations.bulkheads import bulkheads_of
from celery_resilience.operations.supervisor import ECHO, Child
from harness import free_port, wait_for
from tests.apps import write
from tests.operations.commands import get, report, run

QUICK = ("--without-mingle", "--without-gossip")
SOURCE = """
    app.conf.task_default_queue = "reports"
    app.conf.worker_concurrency = 1
    install(app, dependencies=[Dependency("payments", queue="pay", concurrency=3)])

    @app.task(base=ResilientTask, dependency="payments")
    def charge(wait=False):
        monkey = sys.modules.get("gevent.monkey")
        note("started", green=bool(monkey and monkey.is_module_patched("socket")))
        if wait:
            until("go")
        note("finished")
"""


@pytest.fixture
def shop(project):
    write(project, SOURCE)
    return project


def consumers(project, count):
    def listed():
        workers = [w for w in report(project, "status")["workers"] if w["queues"]]
        return len(workers) == count and workers

    return wait_for(listed, 60)


def start_workers(project, *options):
    supervisor = project.spawn("resilience", "workers", *QUICK, *options)
    for queue in ("pay", "reports"):
        supervisor.wait_for_log(f"Worker {queue} is ready.", 60)
    return supervisor


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(is_gone, processes)))


def test_worker_runs_one_bulkhead_under_a_name_of_its_own(shop, ledger):
    green = shop.spawn("resilience", "worker", "payments", "-P", "gevent", *QUICK)
    shop.module.charge.delay()
    assert ledger.wait("started", timeout=60)[0]["green"]
    shop.spawn("resilience", "worker", "pay", "-P", "threads", "-c", "7", *QUICK)

    workers = consumers(shop, 2)

    assert {(w["pool"], w["concurrency"], *w["queues"]) for w in workers} == {
        ("gevent", 3, "pay"),
        ("threads", 7, "pay"),
    }
    assert workers[0]["name"] != workers[1]["name"]
    assert green.stop() == 0
    assert [w["pool"] for w in report(shop, "status")["workers"] if w["queues"]] == ["threads"]


def test_a_misspelt_name_gets_a_suggestion(shop):
    done = shop.cli("resilience", "worker", "paymnts")
    assert done.returncode == 2
    assert "did you mean 'payments'?" in done.stderr


def test_every_declared_or_routed_queue_gets_a_worker(project):
    write(
        project,
        """
        from kombu import Queue
        from kombu.common import Broadcast

        app.conf.task_queues = [Queue("celery"), Broadcast("news")]
        app.conf.task_routes = {"x.*": {"queue": "routed"}}
        install(app, dependencies=[Dependency("a", queue="both", concurrency=2),
                                   Dependency("b", queue="both", concurrency=3), Dependency("c")])
        """,
    )
    assert [(bulkhead.queue, bulkhead.concurrency) for bulkhead in bulkheads_of(project.app)] == [
        ("both", 5),
        *((queue, None) for queue in ("c", "celery", "news", "routed")),
    ]


def test_workers_are_restarted_and_ctrl_c_lets_jobs_finish(shop, ledger):
    port = free_port()
    supervisor = start_workers(shop, "--health-port", str(port))
    workers = consumers(shop, 2)
    assert [(w["queues"], w["concurrency"]) for w in workers] == [(["pay"], 3), (["reports"], 1)]
    assert get(port, "/ready")[0] == 200

    victim = next(p for p in family(supervisor) if "--queues=pay" in p.cmdline() and p.children())
    pool = victim.children()
    victim.kill()
    supervisor.wait_for_log("Worker pay ended with signal 9. Restarting it in 500ms.")
    assert get(port, "/live")[0] == 200
    all_gone(pool)
    shop.module.charge.delay(wait=True)
    ledger.wait("started", timeout=60)

    everyone = family(supervisor)
    supervisor.signal_group(signal.SIGINT)
    wait_for(lambda: "pay: it is shutting down" in get(port, "/ready")[1])
    supervisor.signal(signal.SIGTERM)  # an init system may repeat it
    ledger.write("go")

    assert supervisor.wait() == 0
    assert (ledger.count("started"), ledger.count("finished")) == (1, 1)
    assert "Cold shutdown" not in supervisor.logs()
    all_gone(everyone)


def test_a_second_ctrl_c_interrupts_the_jobs(shop, ledger):
    supervisor = start_workers(shop)
    shop.module.charge.delay(wait=True)
    ledger.wait("started")
    everyone = family(supervisor)

    supervisor.signal(signal.SIGTERM)
    supervisor.wait_for_log("Stopping")
    time.sleep(ECHO)
    supervisor.signal_group(signal.SIGINT)

    assert supervisor.wait() == 1
    assert ledger.count("finished") == 0
    all_gone(everyone)


def test_workers_stop_when_their_supervisor_is_killed(shop):
    supervisor = start_workers(shop)
    everyone = family(supervisor)
    os.kill(supervisor.pid, signal.SIGKILL)
    all_gone(everyone)
    assert supervisor.logs().count("Warm shutdown") == 2


def test_a_worker_that_cannot_start_ends_them_all(shop):
    done = shop.cli("resilience", "workers", "--include", "no_such_module")
    assert done.returncode == 1
    assert "no_such_module" in done.stderr
    assert "could not start (exit code 1)" in done.stderr.splitlines()[-1]
    assert "Restarting" not in done.stderr


def test_a_configuration_error_is_one_line_and_starts_nothing(project):
    write(project, 'install(app, store_url="postgres://db")')
    done = run(project, "workers")
    assert done.exit_code == 1
    assert done.stderr.startswith("Error: store_url must start with")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--beat", "each periodic task"),
        ("-Q pay", "its own queue"),
        ("-n one@host", "a name of its own"),
        ("--pidfile one.pid", "put %n in its name"),
        ("--concurency 2", "--concurrency"),
        ("payments", "unexpected argument 'payments'"),
    ],
)
def test_options_that_cannot_work_are_refused(shop, options, complaint):
    done = run(shop, "workers", *options.split())
    assert done.exit_code == 2
    assert complaint in done.stderr


def test_restarts_back_off_until_a_worker_has_been_steady(monkeypatch):
    child = Child("pay", [])
    monkeypatch.setattr(time, "monotonic", lambda: 1)
    assert [child.back_off() for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    monkeypatch.setattr(time, "monotonic", lambda: 61)
    assert child.back_off() == 0.5
