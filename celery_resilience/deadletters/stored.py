"""A letter as it stands in the store: its record, its message and what has been done to it."""

import json
from typing import Any, NamedTuple, Self

from pydantic import Field, SkipValidation

from celery_resilience.deadletters.errors import DeadLetterError
from celery_resilience.deadletters.payload import read_arguments
from celery_resilience.deadletters.rows import Doubt, Row, time_of
from celery_resilience.store.envelope import Envelope
from celery_resilience.store.letter import Letter, unpack_record

FORMAT = Letter.model_fields["version"].default


class Event(NamedTuple):
    at: float
    #: "replay", "edit", "applied" or "not_applied".
    action: str
    by: str
    #: How the job had last failed by then.
    code: str


class StoredLetter(Letter):
    """Nothing here is masked. `args` and `kwargs` are empty unless the body is JSON."""

    failed_at: float
    #: When the replay that has had no outcome yet was sent.
    replaying_since: float | None
    doubts: SkipValidation[tuple[Doubt, ...]]
    events: SkipValidation[tuple[Event, ...]]
    #: Whether `args` and `kwargs` could be read without running anything.
    readable: bool
    message: SkipValidation[Envelope] = Field(exclude=True, repr=False)

    @classmethod
    def from_row(cls, row: Row) -> Self:
        record = read_record(row)
        message = read_message(row)
        arguments = read_arguments(message)
        return cls(
            **{**record, "uncertain": bool(row.doubts)},
            failed_at=time_of(row.position),
            replaying_since=row.sending.at if row.sending else None,
            doubts=row.doubts,
            events=read_events(row),
            readable=arguments is not None,
            args=arguments[0] if arguments else (),
            kwargs=arguments[1] if arguments else {},
            message=message,
        )


def read_record(row: Row) -> dict[str, Any]:
    record: dict[str, Any] = unpack_record(row.record)
    if record["version"] != FORMAT:
        raise DeadLetterError(
            f"letter {row.id} is stored in format {record['version']}: upgrade to read it"
        )
    return record


def read_message(row: Row) -> Envelope:
    try:
        return Envelope.decode(row.message)
    except Exception:  # a header of junk, which must not hide the letter or its neighbours
        return Envelope(row.message, None, None, {}, {}, "", "")


def read_events(row: Row) -> tuple[Event, ...]:
    entries = map(json.loads, row.events.splitlines())
    return tuple(Event(at / 1000, *rest) for at, *rest in entries)
