"""A plain Celery app on the transport, and what its tests share."""

import json
from contextlib import contextmanager

import kombu

from celery_resilience.transport import Connection
from harness import wait_for

POOLS = ("prefork", "threads", "gevent", "solo")

SOURCE = """
    import json, os, time
    from pathlib import Path
    from celery import Celery, signals
    from celery.exceptions import Reject
    from harness import Ledger

    app = Celery(os.environ["NAMESPACE"], broker=os.environ["BROKER_URL"])
    app.conf.update(task_acks_late=True, **json.loads(os.environ.get("CONF", "{}")))
    app.conf.broker_transport_options = json.loads(os.environ.get("OPTIONS", "{}"))
    if not os.environ.get("PLAIN"):
        from celery_resilience.transport import Connection
        app.amqp.Connection = Connection
    ledger = Ledger()

    @signals.task_received.connect
    def received(request, **_):
        request.message.batch_ack = request.task.acks_late
        ledger.write("received", name=request.args[0])

    def run(task, name, gate, spin):
        facts = dict(name=name, worker=task.request.hostname)
        ledger.write("start", redelivered=task.request.delivery_info["redelivered"], **facts)
        while gate and not (Path(os.environ["LEDGER"]).parent / gate).exists():
            if not spin:
                time.sleep(0.02)
        ledger.write("end", **facts)
        return name

    @app.task(bind=True)
    def job(self, name, gate=None, spin=False):
        return run(self, name, gate, spin)

    @app.task(bind=True, acks_late=False)
    def early(self, name, gate=None):
        return run(self, name, gate, False)

    @app.task(bind=True)
    def again(self, name, how):
        run(self, name, None, False)
        if how == "reject" and not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)
        if how == "retry" and not self.request.retries:
            raise self.retry(countdown=0)
"""


def env(*, url=None, conf=None, plain=False, **options):
    settings = {"OPTIONS": json.dumps(options), "CONF": json.dumps(conf or {})}
    return settings | ({"BROKER_URL": url} if url else {}) | ({"PLAIN": "1"} if plain else {})


def open_gate(project, gate="gate"):
    (project.ledger.path.parent / gate).touch()


def names(entries):
    return [entry["name"] for entry in entries]


def held(client, prefix=""):
    """How many messages all owners hold."""
    return sum(client.hlen(key) for key in client.keys(f"{prefix}_resilience.held.*"))


def wait_until_settled(client, prefix=""):
    def settled():
        with client.pipeline() as snapshot:
            snapshot.keys(f"{prefix}_resilience.held.*").exists(f"{prefix}celery")
            return not any(snapshot.execute())

    wait_for(settled, message="every message to be acknowledged")


def let_leases_age(client, seconds):
    """Wait until the clock by which leases run out has advanced."""

    def now():
        return float(wait_for(lambda: client.hget("_resilience.clock", "watched")))

    until = now() + seconds
    wait_for(lambda: now() >= until, message="the lease clock to advance")


def publish(url, bodies, queue="q", **options):
    """Publish with kombu's own transport."""
    with kombu.Connection(url) as connection:
        for body in bodies:
            connection.Producer().publish(body, routing_key=queue, **options)


class Inbox(list):
    """The messages that an in-process consumer has received."""

    def fill(self, count):
        while len(self) < count:
            self.connection.drain_events(timeout=20)
        return self

    @property
    def payloads(self):
        return [message.payload for message in self]


@contextmanager
def consuming(url, queues=("q",), prefetch=0, no_ack=False, **options):
    inbox = Inbox()
    with Connection(url, transport_options=options) as inbox.connection:
        inbox.consumer = inbox.connection.Consumer(
            [kombu.Queue(name) for name in queues],
            on_message=inbox.append,
            prefetch_count=prefetch,
            no_ack=no_ack,
        )
        inbox.consumer.consume()
        yield inbox
