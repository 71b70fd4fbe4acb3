"""The pace of a replay, on a made-up clock."""

import random

import pytest

from celery_resilience.deadletters.pacing import Failures, Pace


def send(pace, steps):
    """How many are sent at each time, by a sender that takes all that it may."""
    now, sent = 0.0, []
    for step in steps:
        now += step
        count = pace.allowance(now)
        pace.spend(count)
        sent.append((now, count))
    return sent


@pytest.mark.parametrize("rate", [0.5, 7, 100, 5000])
def test_no_second_has_much_more_than_the_rate_even_after_a_stall(rate):
    draw = random.Random(rate)
    sent = send(Pace(rate, 0), [draw.choice([0.001, 0.02, 0.02, 0.02, 3]) for _ in range(500)])
    for start, _ in sent:
        assert sum(n for at, n in sent if start <= at < start + 1) <= 1.1 * rate + 1


@pytest.mark.parametrize("rate", [0.5, 7, 100, 5000])
def test_a_steady_sender_gets_the_rate(rate):
    sent = send(Pace(rate, 0), [0.02] * 5000)
    assert sum(count for _, count in sent) == pytest.approx(100 * rate, rel=0.01, abs=1)


def test_the_ramp_doubles_up_to_the_rate():
    pace = Pace(100, 0)
    pace.start_ramp(0)
    sent = send(pace, [1 / 64] * 6 * 64)
    seconds = [sum(n for at, n in sent if s < at <= s + 1) for s in range(6)]
    assert seconds == pytest.approx([15, 29, 58, 97, 100, 100], abs=2)


def test_only_recent_outcomes_count_and_a_few_are_not_enough():
    failures = Failures(0.2)
    for _ in range(5):
        failures.add(True)
    assert failures.too_many() is None
    assert failures.too_many(at_least=1) == "5 of 5"
    for failed in [False] * 1000 + [True] * 20:
        failures.add(failed)
    assert failures.too_many() is None
    failures.add(True)
    assert failures.too_many() == "21 of 100"
