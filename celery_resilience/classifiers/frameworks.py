"""Celery and its parts, validation libraries and retry wrappers."""

from typing import Any

from celery_resilience.classifiers import verdicts
from celery_resilience.classifiers.verdicts import Table, Wrapped
from celery_resilience.errors import TIME_LIMIT, WORKER_LOST, Failure, Kind

OUT_OF_TIME = Failure(Kind.TRANSIENT, TIME_LIMIT)
# It may be a provider's reply that failed to validate, after the effect.
_INVALID = Failure(Kind.DOMAIN, "validation_error")


def _tenacity(exc: Any) -> Failure | Wrapped:
    last = exc.last_attempt.exception()
    return verdicts.RETRIES_EXHAUSTED if last is None else Wrapped([last])


TABLE: Table = {
    "billiard.SoftTimeLimitExceeded": OUT_OF_TIME,
    "billiard.TimeLimitExceeded": OUT_OF_TIME,
    "billiard.WorkerLostError": Failure(Kind.TRANSIENT, WORKER_LOST),
    # How an exception from a pool process arrives in the main one.
    "billiard.ExceptionWithTraceback": lambda exc: Wrapped([exc.exc]),
    "celery.TimeoutError": verdicts.TIMEOUT,
    "celery_resilience.StoreUnavailable": Failure(Kind.TRANSIENT, "store_unavailable"),
    "gevent.Timeout": verdicts.TIMEOUT,
    "kombu.BatchPublishError": Failure(Kind.TRANSIENT, "broker_unavailable"),
    "kombu.OperationalError": Failure(Kind.TRANSIENT, "broker_unavailable"),
    "django.core.exceptions.ValidationError": _INVALID,
    "pydantic.ValidationError": _INVALID,
    "pydantic_core.ValidationError": _INVALID,
    "tenacity.RetryError": _tenacity,
}
