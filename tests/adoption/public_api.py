"""The public API as a typed app uses it. mypy checks this file; nothing runs it.

Each `type: ignore` marks a mistake that has to be caught: mypy reports one that is not needed.
"""

from datetime import timedelta
from typing import Any, assert_type

from celery import Celery

from celery_resilience import (
    Attempt,
    Breaker,
    Budget,
    DeadLetters,
    Dependency,
    DomainError,
    Failure,
    Kind,
    Letter,
    MutatingTask,
    ResilientTask,
    RetryPolicy,
    TransientError,
    classify,
    install,
    last_good,
    signals,
)
from celery_resilience.testing import Sandbox

app = Celery("shop")
payments = Dependency(
    "payments",
    concurrency=4,
    timeout="20s",
    policy=RetryPolicy(max_attempts=None, base="200ms", cap=timedelta(minutes=5), deadline=60),
    budget=Budget(ratio=0.1, window="10s"),
    breaker=Breaker(open_for="1m"),
    rate="50/s",
    criticality="critical",
)
install(app, dependencies=[payments, Dependency("mail", breaker=None)], key_ttl="48h")

install(app, dependecies=[])  # type: ignore[call-arg]
Dependency("mail", concurency=2)  # type: ignore[call-arg]
Dependency("mail", criticality="high")  # type: ignore[arg-type]
RetryPolicy(5)  # type: ignore[call-arg]
TransientError("timeout", applied=True)  # type: ignore[arg-type]


def mark_failed(letter: Letter) -> None:
    assert_type(letter.kind, Kind)
    assert_type(letter.uncertain, bool)


class Charge(MutatingTask):
    dependency = payments
    idempotency_key = "{order_id}"
    provider_dedupes = timedelta(hours=24)
    sensitive = ("card",)
    on_dead_letter = mark_failed

    def run(self, order_id: int, card: str) -> None:
        assert_type(self.attempt, Attempt)
        assert_type(self.attempt.number, int)
        assert_type(self.attempt.key, str)
        assert_type(self.attempt.time_left, float | None)
        assert_type(self.attempt.correlation_id, str)
        raise DomainError("card_declined", "The card was declined.")


class Quote(ResilientTask):
    policy = RetryPolicy.INTERACTIVE
    fallback = last_good("1h")

    def run(self) -> None:
        assert_type(self.step("reserve", lambda: 7, provider_dedupes="1h"), int)
        raise TransientError("busy", retry_after="2s", applied=False)


class Wrong(ResilientTask):
    policy = "interactive"  # type: ignore[assignment]


def on_retry(event: signals.JobEvent, **_: Any) -> None:
    assert_type(event.failure, Failure | None)


def operate() -> None:
    assert_type(classify(OSError()), Failure)
    letters = DeadLetters(app)
    assert_type(letters.replay(reason="bug", rate="50/s").succeeded, int)
    letters.replay(raeson="bug")  # type: ignore[call-arg]
    for letter in letters.list(dependency="payments", since="2h"):
        mark_failed(letter)


def test_with_the_sandbox(resilience: Sandbox) -> None:
    resilience.run("30s")
    assert_type(resilience.waiting("mail"), int)
    assert_type(resilience.retries, list[signals.JobEvent])
