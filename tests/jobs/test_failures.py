"""What becomes of a job whose body fails."""

import pytest

from celery_resilience import DomainError, TransientError
from harness import wait_for
from harness.fixtures import BROKERS, open_project
from tests.apps import letter_of, letters, write

SOURCE = """
    use_backend()
    install(app, store_url=STORE, policy=FAST, release="r42",
            dependencies=[Dependency("api", breaker=None)])
    for name in ("job_retried", "job_succeeded", "job_dead_lettered"):
        record(name)

    class Declined(DomainError):
        def __init__(self, card):
            super().__init__("card_declined", f"card {card}")

    @app.task(base=ResilientTask, bind=True, dependency="api")
    def fetch(self, path):
        note("fetch", path=path, number=self.attempt.number, retries=self.request.retries)
        return post(path)

    @app.task(base=ResilientTask, dependency="api", max_retries=2)
    def fetch_thrice(path):
        return post(path)

    @app.task(base=ResilientTask, dependency="api", policy=RetryPolicy(base=0.01, deadline=1))
    def fetch_briefly(path):
        return post(path)

    @app.task(base=ResilientTask, on_dead_letter=lambda letter: note("hook", args=letter.args))
    def decline(card):
        try:
            raise OSError("the bank said no")
        except OSError as error:
            raise Declined(card) from error

    @app.task(base=ResilientTask, throws=(KeyError,))
    def look_up(kind):
        errors = {"expected": KeyError("x"), "bug": TypeError("x"), "memory": MemoryError(),
                  "reject": Reject("no"), "ignore": Ignore()}
        note("look_up", kind=kind)
        raise errors[kind]

    @app.task(base=ResilientTask)
    def unserializable():
        return object()
"""


@pytest.fixture(scope="module", params=BROKERS)
def shop(request):
    with open_project(request, request.param) as project:
        write(project, SOURCE)
        project.worker()
        yield project


def test_a_transient_failure_is_retried_until_it_passes(shop):
    shop.provider.fail("/flaky", 503, times=3)
    result = shop.module.fetch.delay("/flaky")
    assert result.get(timeout=30)
    runs = shop.ledger.read("fetch", path="/flaky")
    assert [(run["number"], run["retries"]) for run in runs] == [(1, 0), (2, 1), (3, 2), (4, 3)]
    shop.ledger.wait("job_succeeded", task_id=result.id)
    assert len(shop.ledger.wait("job_retried", task_id=result.id, count=3)) == 3
    assert not letters(shop, result.id)


def test_retry_after_is_a_floor_under_the_delay(shop):
    shop.provider.fail("/busy", 429, times=1, retry_after=1)
    shop.module.fetch.delay("/busy").get(timeout=30)
    first, second = shop.provider.calls("/busy")
    assert second.time - first.time >= 1


def test_a_job_that_runs_out_of_attempts_keeps_them_all_in_its_letter(shop):
    shop.provider.fail("/down", 503)
    result = shop.module.fetch_thrice.delay("/down")
    letter = letter_of(shop, result)
    assert (letter.kind, letter.reason, letter.code) == ("transient", "exhausted", "http_503")
    assert (letter.dependency, letter.release, letter.attempts) == ("api", "r42", 3)
    assert [run.code for run in letter.runs] == ["http_503"] * 3
    assert len(shop.provider.calls("/down")) == 3
    wait_for(lambda: result.state == "FAILURE")


def test_a_wait_past_the_deadline_is_a_letter_at_once(shop):
    shop.provider.fail("/later", 503, retry_after=3600)
    assert letter_of(shop, shop.module.fetch_briefly.delay("/later")).reason == "deadline"


def test_a_domain_error_is_a_letter_and_survives_the_result_backend(shop):
    result = shop.module.decline.delay("4242")
    with pytest.raises(DomainError) as raised:
        result.get(timeout=30)
    assert type(raised.value) is shop.module.Declined
    assert (raised.value.code, raised.value.message) == ("card_declined", "card 4242")
    assert str(raised.value.__cause__) == "OSError: the bank said no"

    letter = letter_of(shop, result)
    assert (letter.kind, letter.reason, letter.attempts) == ("domain", "permanent", 1)
    assert letter.causes == ("Declined: card_declined: card 4242", "OSError: the bank said no")
    assert "raise Declined(card) from error" in letter.traceback
    assert letter.place == f"{shop.name}.decline"
    assert shop.ledger.count("hook", args=["4242"]) == 1


@pytest.mark.parametrize(
    ("kind", "reason"), [("bug", "bug"), ("memory", "bug"), ("reject", "permanent")]
)
def test_other_final_failures_are_letters_and_the_worker_goes_on(shop, kind, reason):
    result = shop.module.look_up.delay(kind)
    assert letter_of(shop, result).reason == reason
    wait_for(lambda: result.state == "FAILURE")
    assert shop.module.fetch.delay("/ok").get(timeout=30)
    assert shop.ledger.count("look_up", kind=kind) == 1


def test_expected_answers_leave_no_letter(shop):
    ignored, expected = map(shop.module.look_up.delay, ["ignore", "expected"])
    with pytest.raises(KeyError):
        expected.get(timeout=30)
    shop.ledger.wait("look_up", kind="ignore")
    assert shop.module.fetch.delay("/ok").get(timeout=30)
    assert not letters(shop, expected.id) and not letters(shop, ignored.id)


def test_a_result_that_cannot_be_serialized_is_a_letter(shop):
    letter = letter_of(shop, shop.module.unserializable.delay())
    assert letter.reason == "bug"
    assert "EncodeError" in letter.causes[0]


def test_a_transient_error_keeps_its_hints_through_a_backend(shop):
    backend = shop.app.backend
    stored = backend.prepare_exception(TransientError("busy", retry_after="2s", applied=False))
    error = backend.exception_to_python(backend.decode(backend.encode(stored)))
    assert (error.code, error.retry_after, error.applied) == ("busy", 2, False)
