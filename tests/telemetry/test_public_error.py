"""What an end user is told."""

import sqlite3

import httpx
import pytest
from celery import Celery, group
from celery.exceptions import TaskRevokedError

from celery_resilience import (
    BulkheadFull,
    DomainError,
    Ok,
    ProgrammerError,
    ResilientTask,
    TransientError,
    install,
    outcome,
    public_error,
)

INSIDE = "SELECT secret FROM cards at db7.internal"


class NotYours(DomainError):
    http_status = 403


def http(status, **headers):
    response = httpx.Response(status, headers=headers, request=httpx.Request("GET", "http://db7"))
    return httpx.HTTPStatusError(INSIDE, request=response.request, response=response)


@pytest.mark.parametrize(
    ("error", "status", "code", "retry_after"),
    [
        (DomainError("bad_request", INSIDE), 400, "bad_request", None),
        (DomainError("unauthenticated", INSIDE), 401, "unauthenticated", None),
        (DomainError("card_declined", INSIDE), 402, "card_declined", None),
        (NotYours("other_tenant", INSIDE), 403, "other_tenant", None),
        (DomainError("order_not_found", INSIDE), 404, "order_not_found", None),
        (DomainError("already_shipped", INSIDE), 409, "already_shipped", None),
        (DomainError("too_heavy", INSIDE), 422, "too_heavy", None),
        (DomainError(INSIDE), 422, "domain_error", None),
        (http(404), 404, "http_404", None),
        (http(429, **{"Retry-After": "7"}), 429, "http_429", 7),
        (http(502), 503, "http_502", 30),
        (http(401), 500, "internal_error", None),
        (TransientError("busy", INSIDE, retry_after="1500ms"), 503, "busy", 2),
        (BulkheadFull("bulkhead_full", INSIDE, retry_after=1), 503, "bulkhead_full", 1),
        (ConnectionRefusedError(INSIDE), 503, "connect_failed", 30),
        (TaskRevokedError(INSIDE), 409, "cancelled", None),
        (ProgrammerError("no_tax_table", INSIDE), 500, "no_tax_table", None),
        (KeyError(INSIDE), 500, "internal_error", None),
        (sqlite3.ProgrammingError(INSIDE), 500, "internal_error", None),
    ],
)
def test_a_failure_has_a_status_a_code_and_none_of_its_text(error, status, code, retry_after):
    public = public_error(error, correlation_id="request-1")
    assert (public.status, public.code, public.retry_after) == (status, code, retry_after)
    assert public.headers == ({"Retry-After": str(retry_after)} if retry_after else {})
    assert public.as_dict() == {
        "code": code,
        "message": public.message,
        "correlation_id": "request-1",
    }
    assert not any(word in repr(public) for word in ("SELECT", "secret", "db7"))


def test_the_app_can_word_a_message():
    messages = {"too_heavy": "Split the parcel."}
    assert public_error(DomainError("too_heavy"), messages=messages).message == "Split the parcel."


def test_a_correlation_id_that_could_forge_a_header_is_left_out():
    assert public_error(KeyError(), correlation_id="a\r\nSet-Cookie: b").correlation_id is None


def test_outcome_works_on_an_eager_result_with_no_services():
    app = Celery("eager", set_as_current=False)
    install(app)

    @app.task(base=ResilientTask, shared=False)
    def divide(by):
        if by < 0:
            raise DomainError("negative")
        return 6 // by

    assert outcome(divide.apply([2])) == Ok(3)
    assert outcome(divide.apply([-1])).error.code == "negative"
    with pytest.raises(ZeroDivisionError):
        outcome(divide.apply([0]))
    with pytest.raises(TypeError, match="one job"):
        outcome(group([divide.s(1)], app=app).apply())
