"""One app for every kind of store, and a tour of what it keeps there."""

from contextlib import contextmanager
from secrets import token_hex

from celery_resilience import DeadLetters
from harness import Project, wait_for
from tests.apps import write

SOURCE = """
    app.conf.update({conf!r})
    install(app, policy=FAST, dependencies=[Dependency("api", queue={queue!r}, max_in_flight=4)],
            **{options!r})

    @app.task(name="flaky", base=ResilientTask, bind=True, dependency="api")
    def flaky(self, name):
        if self.attempt.number < 3:
            raise TransientError("flaky")
        ledger.write("done", name=name)

    @app.task(name="charge", base=MutatingTask, dependency="api", idempotency_key="{{name}}")
    def charge(name):
        ledger.write("charged", name=name)

    @app.task(name="broken", base=ResilientTask, dependency="api")
    def broken(name):
        if not ledger.count("repaired", name=name):
            raise KeyError(name)
        ledger.write("done", name=name)

    record("job_deduplicated")
"""


@contextmanager
def open_shop(directory, broker_url, *, conf=None, queue="api", **options):
    directory.mkdir(exist_ok=True)
    with Project(directory, broker_url=broker_url) as project:
        write(project, SOURCE.format(conf=conf or {}, queue=queue, options=options))
        project.worker(concurrency=1)
        yield project


def leave_state(shop):
    """A retry that succeeds, a finished key and a letter. Returns their name."""
    app, name = shop.module, token_hex(4)
    app.flaky.delay(f"flaky {name}")
    app.charge.delay(name)
    broken = app.broken.delay(name)
    shop.ledger.wait("done", name=f"flaky {name}", timeout=60)
    shop.ledger.wait("charged", name=name)
    wait_for(lambda: broken.id in {letter.task_id for letter in DeadLetters(shop.app).list()})
    return name


def use_state(shop, name):
    """The key stops a duplicate, and the letter is replayed."""
    duplicate = shop.module.charge.delay(name)
    shop.ledger.wait("job_deduplicated", task_id=duplicate.id, timeout=60)
    assert shop.ledger.count("charged", name=name) == 1

    shop.ledger.write("repaired", name=name)
    letters = DeadLetters(shop.app)
    assert letters.replay(all=True).succeeded == 1
    assert shop.ledger.count("done", name=name) == 1 and letters.count() == 0


def tour(shop):
    use_state(shop, leave_state(shop))
