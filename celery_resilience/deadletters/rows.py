"""Letters as the store returns them, with their records and messages still packed."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from celery_resilience.store.client import Store

T = TypeVar("T")
#: Letters in one call to the store, so that no call keeps Redis for long.
BATCH = 100
#: A message in one call may be any size, but a batch stops growing here.
BATCH_BYTES = 2 * 1024 * 1024
TIME_DIGITS = 13


def time_of(position: str) -> float:
    return int(position[:TIME_DIGITS]) / 1000


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def as_dict(flat: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


@dataclass(frozen=True, slots=True)
class Doubt:
    """An effect that is possibly applied."""

    effect: str
    #: None for the whole body of a MutatingTask.
    step: str | None
    since: float
    #: The end of its `provider_dedupes` window; `since` if it has none.
    repeatable_until: float
    #: The run that started it is still alive.
    running: bool


class Sending(NamedTuple):
    """A replay that has had no outcome yet."""

    id: str
    at: float
    queue: str
    #: The store has seen the job in the last minutes.
    traced: bool


class Row(NamedTuple):
    id: str
    group: str
    position: str
    #: The store's time when it was read.
    now: float
    run: str
    chord: str | None
    sending: Sending | None
    #: The store holds a copy of the job, which it is going to send.
    waiting: bool
    doubts: tuple[Doubt, ...]
    message: bytes
    record: bytes
    events: bytes
    #: For each: its id, the job's fingerprint, and its record.
    effects: list[Any]

    @property
    def seen(self) -> tuple[str, str, str]:
        """For a script to tell whether the letter has changed since."""
        return self.id, self.run, self.sending.id if self.sending else ""


def read_rows(store: Store, positions: Iterable[str], *parts: str) -> Iterator[Row]:
    """The letters that still exist. `parts` are any of "record", "message" and "effects"."""
    for _, row in read_each(store, positions, *parts):
        if row:
            yield row


def read_each(
    store: Store, positions: Iterable[str], *parts: str
) -> Iterator[tuple[str, Row | None]]:
    wanted = dict.fromkeys(parts, True)
    for batch in batches(positions):
        while batch:
            ids = [position[TIME_DIGITS:] for position in batch]
            now, replies = store.call("letters/read", {"ids": ids, "parts": wanted})
            for position, reply in zip(batch, replies, strict=False):
                yield position, _row(now / 1000, *reply) if reply else None
            batch = batch[len(replies) :]


def _row(now: float, index: bytes, run: bytes, chord: bytes | None, *rest: Any) -> Row:
    replay, sent_at, queue, waiting, traced, doubts, message, details, effects = rest
    group, position, *_ = json.loads(index.decode())
    record, events = details or (b"", b"")
    return Row(
        position[TIME_DIGITS:],
        group,
        position,
        now,
        run.decode(),
        chord.decode() if chord else None,
        replay and Sending(replay.decode(), float(sent_at) / 1000, queue.decode(), bool(traced)),
        bool(waiting),
        tuple(sorted((_doubt(*doubt) for doubt in doubts), key=lambda d: d.since))
        if doubts
        else (),
        message,
        record,
        events or b"",
        effects,
    )


def _doubt(effect: bytes, since: bytes, until: int, running: int, step: bytes | None) -> Doubt:
    name = None if step is None else step.decode()
    return Doubt(effect.decode(), name, float(since) / 1000, until / 1000, bool(running))
