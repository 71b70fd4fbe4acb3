"""Turns an exception into a `Failure`."""

from collections.abc import Callable, Sequence

from celery_resilience.errors import Failure, Kind, ResilienceError, TransientError

Classifier = Callable[[BaseException], Failure | None]


def classify(exc: BaseException, rules: Sequence[Classifier] = ()) -> Failure:
    """Say what `exc` means. The first of `rules` that answers wins over the built-in ones."""
    for rule in rules:
        if failure := rule(exc):
            return failure
    if isinstance(exc, TransientError):
        return Failure(exc.kind, exc.code, exc.retry_after, exc.applied)
    if isinstance(exc, ResilienceError):
        return Failure(exc.kind, exc.code)
    if isinstance(exc, ConnectionError | TimeoutError):
        return Failure(Kind.TRANSIENT, "connection")
    return Failure(Kind.PROGRAMMER, type(exc).__name__)
