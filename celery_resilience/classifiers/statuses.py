"""What an HTTP status means, whichever library received it."""

from dataclasses import replace
from http import HTTPStatus
from typing import Any

from celery_resilience.classifiers.hints import quota_spent, read_headers, wait_hint
from celery_resilience.classifiers.verdicts import dig, to_code
from celery_resilience.errors import Failure, Kind

_TRANSIENT = {408, 425, 429, 499}
_CREDENTIALS_REFUSED = {401, 403, 407}
# Final answers, unless the server says when to come back. GitHub throttles with a 403.
_TRANSIENT_WITH_HINT = {403, 409, 413, 423}
# Gateways send these when they stop waiting for an origin that may be at work.
_ABANDONED = {408, 499}


def http_status(exc: BaseException) -> int | None:
    """The HTTP status that `exc` reports, or None if it is not about an HTTP response."""
    response = getattr(exc, "response", None)
    for status in (
        getattr(response, "status_code", None),
        dig(response, "ResponseMetadata", "HTTPStatusCode"),
        *(getattr(exc, name, None) for name in ("status_code", "http_status", "status")),
    ):
        if isinstance(status, int) and 100 <= status <= 999:
            return int(status)
    code = getattr(exc, "code", None)
    return int(code) if isinstance(code, HTTPStatus) else None


def from_status(status: int, raw_headers: Any = None, *, resent: object = False) -> Failure:
    """`resent` is true if a redirect or a retry came first: that request may have been applied."""
    headers = read_headers(raw_headers)
    throttled = status == 429 or (status == 403 and quota_spent(headers))
    wait = wait_hint(headers, throttled=throttled)
    invited_back = "true" in (headers.get("x-should-retry"), headers.get("stripe-should-retry"))
    invited_back |= status in _TRANSIENT_WITH_HINT and wait is not None
    if status >= 500 or status in _TRANSIENT or throttled or invited_back:
        kind = Kind.TRANSIENT
    elif status < 400 or status in _CREDENTIALS_REFUSED:
        kind = Kind.PROGRAMMER
    else:
        kind = Kind.DOMAIN
    refused = 400 <= status < 500 and status not in _ABANDONED and not resent
    return Failure(kind, f"http_{status}", wait, False if refused else None)


def from_sdk(
    failure: Failure, code: object = None, kind: Kind | None = None, *, contention: bool = False
) -> Failure:
    """Refine `failure` with the provider's own code, for an SDK that retries by itself."""
    kind = Kind.TRANSIENT if contention else kind or failure.kind
    return replace(
        failure,
        kind=kind,
        code=to_code(code, failure.code),
        applied=None if kind is Kind.TRANSIENT else failure.applied,
        contention=contention or failure.contention,
    )
