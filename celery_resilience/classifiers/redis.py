"""redis-py. It resends commands, and a pipeline can fail halfway: `applied` is unknown."""

import re
from dataclasses import replace

from celery_resilience.classifiers import verdicts
from celery_resilience.classifiers.stdlib import socket_failure
from celery_resilience.classifiers.verdicts import Table, named
from celery_resilience.errors import Failure, Kind

# Replies that have no class of their own. A pipeline puts its own words in front.
_PASSING_REPLY = re.compile(r"(?:^|caused error: \W*)(BUSY|MISCONF|NOREPLICAS|UNBLOCKED) ")
_BAD_CREDENTIALS = replace(verdicts.BAD_CREDENTIALS, applied=None)
_UNAVAILABLE = named(Kind.TRANSIENT)


def _reply(exc: BaseException) -> Failure | None:
    word = _PASSING_REPLY.search(str(exc))
    return Failure(Kind.TRANSIENT, f"redis_{word[1].lower()}") if word else None


def _lock(exc: BaseException) -> Failure | None:
    taken = "Unable to acquire" in str(exc)  # Its other uses report misuse of the lock.
    return Failure(Kind.TRANSIENT, "lock_taken", contention=True) if taken else None


TABLE: Table = {
    "redis.ConnectionError": lambda exc: socket_failure(exc, verdicts.CONNECTION_LOST),
    "redis.TimeoutError": verdicts.TIMEOUT,
    "redis.AuthenticationError": _BAD_CREDENTIALS,
    "redis.AuthorizationError": _BAD_CREDENTIALS,
    "redis.MaxConnectionsError": replace(verdicts.POOL_EXHAUSTED, applied=None),
    "redis.InvalidResponse": verdicts.BAD_RESPONSE,
    "redis.ResponseError": _reply,
    "redis.AskError": _UNAVAILABLE,
    "redis.BusyLoadingError": _UNAVAILABLE,
    "redis.ClusterError": _UNAVAILABLE,
    "redis.OutOfMemoryError": _UNAVAILABLE,
    "redis.ReadOnlyError": _UNAVAILABLE,
    "redis.RedisClusterUnreachableError": _UNAVAILABLE,
    "redis.SlotNotCoveredError": _UNAVAILABLE,
    "redis.TryAgainError": _UNAVAILABLE,
    "redis.LockError": _lock,
    "redis.LockNotOwnedError": named(Kind.TRANSIENT, contention=True),
    "redis.WatchError": named(Kind.TRANSIENT, contention=True),
}
