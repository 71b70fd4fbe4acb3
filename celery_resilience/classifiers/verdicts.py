"""What a library's table is made of, and the verdicts that several libraries share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from celery_resilience.errors import TIME_LIMIT, WORKER_LOST, Failure, Kind

MAX_CODE_LENGTH = 64


@dataclass(frozen=True, slots=True)
class Wrapped:
    """The verdict is that of the errors inside."""

    errors: Sequence[object]
    #: Whether they are all that happened. If not, they cannot show that nothing was applied.
    whole_story: bool = False
    #: The verdict when there is no error inside, or none that is recognised.
    otherwise: Failure | None = None


#: A reader's None passes the exception on to the entry for its next base class.
Reader = Callable[[Any], Failure | Wrapped | None]
#: Keyed by "package.Class" or "package.module.Class", so that no library is imported.
Table = Mapping[str, Failure | Reader]

CONNECT_FAILED = Failure(Kind.TRANSIENT, "connect_failed", applied=False)
CONNECT_TIMEOUT = Failure(Kind.TRANSIENT, "connect_timeout", applied=False)
DNS_FAILED = Failure(Kind.TRANSIENT, "dns_failed", applied=False)
POOL_EXHAUSTED = Failure(Kind.TRANSIENT, "pool_exhausted", applied=False)
BAD_CERTIFICATE = Failure(Kind.PROGRAMMER, "bad_certificate", applied=False)
BAD_CREDENTIALS = Failure(Kind.PROGRAMMER, "bad_credentials", applied=False)
INVALID_REQUEST = Failure(Kind.PROGRAMMER, "invalid_request", applied=False)
TIMEOUT = Failure(Kind.TRANSIENT, "timeout")
CONNECTION_LOST = Failure(Kind.TRANSIENT, "connection_lost")
BAD_RESPONSE = Failure(Kind.TRANSIENT, "bad_response")
RETRIES_EXHAUSTED = Failure(Kind.TRANSIENT, "retries_exhausted")

_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*|[0-9]+")


def to_code(name: object, default: str) -> str:
    """Make a short snake_case code of a class name, or of a code that a server sent."""
    words = _WORD.findall(name[: 4 * MAX_CODE_LENGTH]) if isinstance(name, str) else []
    code = "_".join(words).lower()[:MAX_CODE_LENGTH].rstrip("_")
    if code in (TIME_LIMIT, WORKER_LOST):  # The runtime acts on these two.
        return f"{code}_error"
    return code if code[:1].isalpha() else default


def class_code(exc: BaseException) -> str:
    return to_code(type(exc).__name__, "error")


def named(kind: Kind, *, contention: bool = False) -> Reader:
    """A reader that takes the code from the exception's class."""
    return lambda exc: Failure(kind, class_code(exc), contention=contention)


def dig(data: object, *keys: str) -> Any:
    """Look into a server's JSON, which may have any shape."""
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data
