"""A short way to write the commonest rule."""

from dataclasses import replace
from typing import Literal

from celery_resilience.classifiers.dispatch import Classifier, classify
from celery_resilience.classifiers.statuses import http_status
from celery_resilience.errors import ConfigurationError, Failure, Kind


def treat_as(
    kind: Kind | str,
    *matches: int | str | type[BaseException],
    applied: Literal[False] | None = None,
) -> Classifier:
    """A rule that gives `kind` to these HTTP statuses, failure codes and exception classes.

    The rest of the built-in verdict stays. Give `applied=False` only if they always mean that
    the call had no effect.
    """
    if kind not in tuple(Kind):
        raise ConfigurationError(f"{kind!r} is not a kind: use one of {', '.join(Kind)}")
    statuses = {m for m in matches if isinstance(m, int) and 100 <= m <= 999}
    codes = {m for m in matches if isinstance(m, str) and m[:1].isalpha()}
    classes = tuple(m for m in matches if isinstance(m, type) and issubclass(m, BaseException))
    wrong = [m for m in matches if m not in (*statuses, *codes, *classes)]
    if wrong or not matches:
        raise ConfigurationError(
            'treat_as takes HTTP statuses (404), codes ("card_declined") and exception classes, '
            f"each as an argument of its own, but got {repr(wrong[0]) if wrong else 'nothing'}"
        )

    def rule(exc: BaseException) -> Failure | None:
        failure = classify(exc)
        if isinstance(exc, classes) or failure.code in codes or http_status(exc) in statuses:
            known = False if applied is False else failure.applied
            return replace(failure, kind=Kind(kind), applied=known)
        return None

    return rule
