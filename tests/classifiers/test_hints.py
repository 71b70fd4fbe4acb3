import math
import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_resilience.classifiers.statuses import from_status
from celery_resilience.errors import Kind

NOW = {"Date": "Wed, 21 Oct 2026 07:28:00 GMT"}
NOW_UNIX = 1792567680


@pytest.mark.parametrize(
    ("name", "value", "wait"),
    [
        ("Retry-After", "120", 120),
        ("retry-after", " 0.5 ", 0.5),
        ("Retry-After", "0", 0),
        ("Retry-After", '"30"', 30),
        ("Retry-After", "1m30s", 90),
        ("Retry-After", "5, 10", 10),
        ("Retry-After", "Wed, 21 Oct 2026 07:29:00 GMT", 60),
        ("Retry-After", "Wednesday, 21-Oct-26 07:29:00 GMT", 60),
        ("Retry-After", "Wed Oct 21 07:29:00 2026", 60),
        ("Retry-After", "Wed, 21 Oct 2026 09:29:00 +0200", 60),
        ("Retry-After", "2026-10-21T07:29:00Z", 60),
        ("Retry-After", "Wed, 21 Oct 2026 07:00:00 GMT", 0),
        ("Retry-After", NOW_UNIX + 60, 60),
        ("retry-after-ms", "250", 0.25),
        ("x-ms-retry-after-ms", "250", 0.25),
        ("x-amz-retry-after", "250", 0.25),
        ("RateLimit-Reset", "15", 15),
        ("RateLimit", '"burst";r=0;t=15, "day";r=900;t=80000', 15),
        ("X-RateLimit-Reset-After", "1.5", 1.5),
        ("X-RateLimit-Reset", NOW_UNIX + 60, 60),
        ("X-Rate-Limit-Reset", (NOW_UNIX + 60) * 1000, 60),
    ],
)
def test_forms(name, value, wait):
    assert from_status(429, {**NOW, name: value}).retry_after == wait


@pytest.mark.parametrize("name", ["Retry-After", "retry-after-ms", "X-RateLimit-Reset"])
@pytest.mark.parametrize(
    "junk", ["", "soon", "-1", "nan", "inf", "1e999", "9" * 400, "Wed, 99 Oct 2026 07:29:00 GMT"]
)
def test_junk_is_ignored(name, junk):
    assert from_status(429, {name: junk}).retry_after is None


def test_junk_in_one_header_does_not_hide_another():
    assert from_status(429, {"retry-after-ms": "soon", "Retry-After": "3"}).retry_after == 3


def test_without_the_servers_clock_a_date_is_read_against_ours():
    headers = {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}
    assert 3400 < from_status(503, headers).retry_after <= 3600


def test_quota_headers_count_only_when_throttled():
    headers = {"X-RateLimit-Remaining": "4999", "X-RateLimit-Reset": "3600"}
    assert from_status(503, headers).retry_after is None
    assert from_status(403, headers).kind is Kind.PROGRAMMER


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(100, 999),
    st.dictionaries(
        st.sampled_from(
            ["retry-after", "retry-after-ms", "x-ratelimit-reset", "ratelimit", "date"]
        ),
        st.text() | st.text("0123456789.,:-+ smhTZ") | st.floats() | st.datetimes(),
    ),
)
def test_any_response_gives_a_usable_verdict(status, headers):
    failure = from_status(status, headers)
    assert failure.retry_after is None or 0 <= failure.retry_after < math.inf
    assert failure.applied is None or 400 <= status < 500
