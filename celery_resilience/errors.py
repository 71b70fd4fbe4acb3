"""The failure taxonomy, and the errors that users raise and catch."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Literal

from celery_resilience.units import Duration, to_seconds


class Kind(StrEnum):
    DOMAIN = "domain"
    TRANSIENT = "transient"
    PROGRAMMER = "programmer"


class Reason(StrEnum):
    """Why a job became a dead letter."""

    PERMANENT = "permanent"
    BUG = "bug"
    EXHAUSTED = "exhausted"
    DEADLINE = "deadline"
    EXPIRED = "expired"
    CRASHED = "crashed"
    UNCERTAIN = "uncertain"
    KEY_CONFLICT = "key_conflict"
    UNREGISTERED = "unregistered"
    UNDECODABLE = "undecodable"


# Codes of the failures that the runtime itself treats specially.
TIME_LIMIT = "time_limit"
WORKER_LOST = "worker_lost"


@dataclass(frozen=True, slots=True)
class Failure:
    """What an exception means for its job."""

    kind: Kind
    code: str
    retry_after: float | None = None
    #: False when the call certainly had no effect, None when that is unknown.
    applied: Literal[False] | None = None
    #: A lost race, such as a deadlock: worth a retry, but the dependency is healthy.
    contention: bool = False


class ResilienceError(Exception):
    """An error with a stable code.

    Result backends rebuild an exception as `cls(*args)`, so `args` holds all of its state.
    """

    kind: ClassVar[Kind]

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else str(self.code)


class DomainError(ResilienceError):
    """A final answer, such as a declined card. Nothing was applied and a retry cannot help."""

    kind = Kind.DOMAIN


class ProgrammerError(ResilienceError):
    """A bug or bad configuration. The job can be replayed once that is fixed."""

    kind = Kind.PROGRAMMER


class TransientError(ResilienceError):
    """A failure that may pass. Give `applied=False` only if the call certainly had no effect."""

    kind = Kind.TRANSIENT

    def __init__(
        self,
        code: str,
        message: str = "",
        retry_after: Duration | None = None,
        applied: Literal[False] | None = None,
    ) -> None:
        super().__init__(code, message)
        self.retry_after = None if retry_after is None else to_seconds(retry_after)
        self.applied = applied
        self.args = (code, message, self.retry_after, applied)


class BulkheadFull(TransientError):
    """Raised to a producer when a dependency's backlog has reached `max_backlog`."""


class ConfigurationError(ValueError):
    """A setting or task option is wrong. The message says what to change."""


class StoreUnavailable(Exception):
    """The store cannot be reached, or refuses to work."""
