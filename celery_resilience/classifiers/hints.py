"""How long a server asks us to wait, in the forms that servers send."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from celery_resilience.units import to_seconds

_IN_MILLISECONDS = (
    "retry-after-ms",
    "x-ms-retry-after-ms",
    "x-amz-retry-after",
    "grpc-retry-pushback-ms",
)
_QUOTA_RESETS = (
    "x-ratelimit-reset-after",
    "ratelimit-reset",
    "x-ratelimit-reset",
    "x-rate-limit-reset",
)
_QUOTA_LEFT = ("ratelimit-remaining", "x-ratelimit-remaining", "x-rate-limit-remaining")
_SPENT_POLICY = re.compile(r";\s*r=0\s*;\s*t=(\d+)")
_MAX_LENGTH = 200
# Nobody asks for a wait of 31 years: from here on, a number is a Unix time.
_UNIX_SECONDS = 1e9
_UNIX_MILLISECONDS = 1e12


def read_headers(headers: Any) -> dict[str, str]:
    """Any library's headers, by lower-case name. Repeats are joined, as HTTP specifies."""
    joined: dict[str, str] = {}
    for name, value in headers.items() if headers else ():
        name, value = str(name).lower(), str(value).strip()[:_MAX_LENGTH]
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def quota_spent(headers: Mapping[str, str]) -> bool:
    return any(headers.get(name) == "0" for name in _QUOTA_LEFT)


def wait_hint(headers: Mapping[str, str], *, throttled: bool = False) -> float | None:
    """Seconds to wait. Quota headers come with every reply, so they count only if `throttled`."""
    for name in _IN_MILLISECONDS:
        wait = seconds(f"{headers[name]}ms") if name in headers else None
        if wait is not None and wait < _UNIX_SECONDS:
            return wait
    for name in ("retry-after", *(_QUOTA_RESETS if throttled else ())):
        if name in headers and (wait := _wait(headers[name], headers.get("date", ""))) is not None:
            return wait
    resets = _SPENT_POLICY.findall(headers.get("ratelimit", "")) if throttled else []
    return _wait(",".join(resets), "")


def seconds(value: Any) -> float | None:
    """A duration in seconds, or None if it is junk."""
    try:
        return to_seconds(value)
    except (ValueError, OverflowError):
        return None


def _wait(text: str, server_date: str) -> float | None:
    waits = [wait for part in text.split(",") if (wait := seconds(part.strip(' "'))) is not None]
    if not waits:
        until = _timestamp(text.strip('"'))
    elif (longest := max(waits)) < _UNIX_SECONDS:
        return longest
    else:
        until = longest / 1000 if longest >= _UNIX_MILLISECONDS else longest
    if until is None:
        return None
    # Against the server's own clock, so that skew does not count.
    wait = until - (_timestamp(server_date) or time.time())
    return max(wait, 0.0) if wait < _UNIX_SECONDS else None


def _timestamp(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
