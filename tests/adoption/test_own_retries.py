"""`self.retry`, `autoretry_for` and Celery's other signals keep their meaning."""

import pytest
from celery import chain
from celery.exceptions import MaxRetriesExceededError

from harness import wait_for
from harness.fixtures import open_project
from tests.apps import letter_of, letters, waiting, write

SOURCE = """
    from datetime import timedelta

    use_backend()
    install(app, store_url=STORE, policy=FAST, dependencies=[
        Dependency("api", breaker=None),
        Dependency("side"),
        Dependency("slow"),
        Dependency("broke", breaker=None, budget=Budget(ratio=0, floor=0)),
    ])
    record("budget_changed")
    resilient = lambda **options: app.task(
        **{"base": ResilientTask, "bind": True, "dependency": "api", **options}
    )

    def ran(self, **fields):
        note("ran", task_id=self.request.id, retries=self.request.retries, **fields)
        return self.request.retries

    @resilient(default_retry_delay=0.3)
    def later(self, how):
        if ran(self):
            return "done"
        if how == "countdown":
            raise self.retry(countdown=0.3)
        if how == "eta":
            raise self.retry(eta=app.now() + timedelta(seconds=0.3))
        if how == "no throw":
            self.retry(throw=False)
        if how == "unbound":
            raise Task.retry(self)
        try:
            self.retry()
        except Exception:
            return "swallowed"

    @resilient(dependency="slow")
    def much_later(self):
        raise self.retry(countdown=3600)

    @resilient(dependency="broke")
    def unfunded(self):
        ran(self)
        raise self.retry(countdown=0)

    @resilient(max_retries=2, default_retry_delay=0)
    def gives_up(self, how, password=""):
        ran(self)
        if how == "exc":
            raise self.retry(exc=ConnectionResetError("again"))
        try:
            raise self.retry(max_retries=1 if how == "limit" else None)
        except MaxRetriesExceededError:
            if how == "caught":
                return "gave up"
            raise

    @resilient()
    def translates(self):
        ran(self)
        try:
            raise self.retry(countdown=0)
        except MaxRetriesExceededError as error:
            raise TransientError("still_not_ready") from error

    @resilient(autoretry_for=(OSError, KeyError), dont_autoretry_for=(TimeoutError,),
               retry_kwargs={"max_retries": 2, "countdown": 0})
    def automatic(self, error):
        ran(self)
        raise {"reset": ConnectionResetError, "key": KeyError, "timeout": TimeoutError}[error]

    @resilient(autoretry_for=(KeyError,), retry_backoff=1, retry_jitter=False, max_retries=1)
    def backs_off(self):
        ran(self)
        raise KeyError

    @resilient()
    def changes(self, items, note=None):
        request = self.request
        if ran(self, items=list(items), note=note) == 0:
            items.pop()
            raise self.retry(countdown=0)
        if request.retries == 1:
            raise self.retry(kwargs={"note": "new"}, countdown=0, queue="side", headers={"h": 1})
        return request.delivery_info["routing_key"], request.headers["h"]

    @resilient()
    def unsendable(self):
        raise self.retry(args=[object()])

    @resilient(base=MutatingTask, idempotency_key="{how}")
    def pay(self, how):
        if not ran(self):
            cause = TransientError("refused", applied=False) if how == "refused" else OSError()
            raise self.retry(exc=cause, countdown=0)

    @resilient(base=MutatingTask, idempotency_key="{order[id]}", provider_dedupes="1h",
               autoretry_for=(KeyError,), default_retry_delay=0)
    def pay_deduplicated(self, order):
        if ran(self, key=self.attempt.key, cents=order.pop("cents")) < 2:
            raise KeyError

    @resilient(base=MutatingTask, idempotency_key="{order}", provider_dedupes="1h")
    def pay_other(self, order, cents, new_cents):
        if not ran(self):
            raise self.retry(args=[order, new_cents, new_cents], countdown=0)

    @resilient(throws=(LookupError,))
    def signal_celery(self, how):
        if note("signalled", task_id=self.request.id) > 1:
            return "again"
        raise {"ignore": Ignore(), "requeue": Reject(requeue=True), "reject": Reject(),
               "throws": LookupError()}[how]

    @resilient()
    def double(self, number):
        if not self.request.retries:
            raise ConnectionResetError
        return number * 2

    @resilient()
    def replaced(self, number):
        raise self.replace(double.s(number + 1))
"""


@pytest.fixture(scope="module")
def shop(request):
    with open_project(request) as project:
        write(project, SOURCE)
        project.worker()
        yield project


def runs(shop, result):
    return shop.ledger.read("ran", task_id=result.id)


@pytest.mark.parametrize("how", ["countdown", "eta", "no throw", "unbound", "swallowed"])
def test_a_retry_runs_once_more_after_its_delay(shop, how):
    result = shop.module.later.delay(how)
    assert result.get(timeout=30) == "done"
    first, second = runs(shop, result)
    assert second["time"] - first["time"] >= 0.29
    wait_for(lambda: not waiting(shop, "api"))
    assert len(runs(shop, result)) == 2


def test_a_retry_waits_in_the_store(shop):
    result = shop.module.much_later.delay()
    wait_for(lambda: result.state == "RETRY")
    assert waiting(shop, "slow") == 1
    assert shop.depth("slow") == 0


def test_a_retry_needs_budget(shop):
    result = shop.module.unfunded.delay()
    shop.ledger.wait("budget_changed", name="broke", state="empty")
    assert len(runs(shop, result)) == waiting(shop, "broke") == 1


@pytest.mark.parametrize(
    ("how", "error", "count"),
    [
        ("exc", ConnectionResetError, 3),
        ("bare", MaxRetriesExceededError, 3),
        ("limit", MaxRetriesExceededError, 2),
    ],
)
def test_running_out_of_retries_raises_as_in_celery_and_leaves_a_letter(shop, how, error, count):
    result = shop.module.gives_up.delay(how, password="hunter2")
    with pytest.raises(error):
        result.get(timeout=30)
    letter = letter_of(shop, result)
    assert (letter.reason, letter.attempts) == ("exhausted", count)
    assert [run["retries"] for run in runs(shop, result)] == list(range(count))
    assert "hunter2" not in letter.model_dump_json()


def test_max_retries_exceeded_can_be_caught(shop):
    result = shop.module.gives_up.delay("caught")
    assert result.get(timeout=30) == "gave up"
    assert not letters(shop, result.id)


def test_our_retries_do_not_follow_the_tasks_own(shop):
    result = shop.module.translates.delay()
    assert letter_of(shop, result).reason == "exhausted"
    assert len(runs(shop, result)) == 4


def test_retries_are_counted_in_protocol_1_too(shop):
    body = {"task": shop.module.gives_up.name, "id": "protocol-1", "args": ["exc"], "kwargs": {}}
    with shop.app.producer_or_acquire() as producer:
        producer.publish(body, routing_key="api", serializer="json")
    assert letter_of(shop, shop.app.AsyncResult("protocol-1")).attempts == 3


@pytest.mark.parametrize(("error", "count"), [("reset", 3), ("key", 3), ("timeout", 1)])
def test_autoretry_decides_how_often_a_job_runs(shop, error, count):
    result = shop.module.automatic.delay(error)
    assert letter_of(shop, result).reason == "exhausted"
    assert len(runs(shop, result)) == count


def test_autoretry_keeps_its_backoff(shop):
    result = shop.module.backs_off.delay()
    letter_of(shop, result)
    first, second = runs(shop, result)
    assert second["time"] - first["time"] >= 0.99


def test_a_retry_takes_changed_arguments_and_options(shop):
    result = shop.module.changes.delay([1, 2])
    assert result.get(timeout=30) == ["side", 1]
    seen = [(run["items"], run["note"]) for run in runs(shop, result)]
    assert seen == [([1, 2], None), ([1], None), ([1], "new")]


def test_a_retry_that_cannot_be_serialized_is_a_bug(shop):
    letter = letter_of(shop, shop.module.unsendable.delay())
    assert letter.reason == "bug"
    assert "EncodeError" in letter.causes[0]


def test_a_retry_cannot_repeat_an_effect_that_is_in_doubt(shop):
    result = shop.module.pay.delay("unknown")
    assert letter_of(shop, result).reason == "uncertain"
    assert len(runs(shop, result)) == 1


def test_a_retry_repeats_an_effect_that_was_refused(shop):
    result = shop.module.pay.delay("refused")
    result.get(timeout=30)
    assert len(runs(shop, result)) == 2


def test_autoretry_sends_a_provider_the_same_key_and_arguments(shop):
    result = shop.module.pay_deduplicated.delay({"id": 1, "cents": 5})
    result.get(timeout=30)
    assert len(runs(shop, result)) == 3
    assert len({(run["key"], run["cents"]) for run in runs(shop, result)}) == 1


def test_an_effect_in_doubt_is_retried_only_with_the_same_arguments(shop):
    shop.module.pay_other.delay("same", 5, 5).get(timeout=30)
    result = shop.module.pay_other.delay("other", 5, 6)
    assert letter_of(shop, result).reason == "uncertain"
    assert len(runs(shop, result)) == 1


def test_ignore_reject_and_throws(shop):
    hows = ["ignore", "throws", "reject", "requeue"]
    ignored, expected, rejected, requeued = map(shop.module.signal_celery.delay, hows)
    assert requeued.get(timeout=30) == "again"
    with pytest.raises(LookupError):
        expected.get(timeout=30)
    assert letter_of(shop, rejected).code == "rejected"
    assert shop.ledger.wait("signalled", task_id=ignored.id) and ignored.state == "PENDING"
    assert not any(letters(shop, result.id) for result in (ignored, expected, requeued))


def test_a_replacement_is_retried_and_continues_the_chain(shop):
    steps = chain(shop.module.replaced.s(1), shop.module.double.s())
    assert steps.delay().get(timeout=30) == 8
