"""Erases letters, and fails the chords that they held open."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from celery.app.task import Context

from celery_resilience.deadletters.errors import DeadLetterError
from celery_resilience.deadletters.operation import Operation, Report, Skip
from celery_resilience.deadletters.payload import load_payload
from celery_resilience.deadletters.rows import Row, batches, read_rows
from celery_resilience.deadletters.stored import read_message
from celery_resilience.errors import DomainError


@dataclass
class DiscardReport(Report):
    discarded: int = 0
    failed_chords: int = 0

    @property
    def ok(self) -> bool:
        return not self.skipped


def discard(operation: Operation, positions: Iterable[str], *, dry_run: bool) -> DiscardReport:
    report = DiscardReport()
    for rows in batches(operation.rows(positions, report)):
        free = []
        for row in rows:
            if why := operation.busy(row) or (Skip.UNCERTAIN if row.doubts else None):
                report.skip(why, row.id)
            else:
                free.append(row)
        held = [row.position for row in free if row.chord == "held"]
        report.failed_chords += len(held)
        if dry_run:
            report.discarded += len(free)
            continue
        # The chord first: if that fails, the letter is still there to try again.
        for row in read_rows(operation.store, held, "message"):
            _fail_chord(operation.runtime.app, row)
        for row, is_gone in zip(free, erase(operation, free)[0], strict=True):
            if is_gone:
                report.discarded += 1
            else:
                report.skip(Skip.CHANGED, row.id)
    return report


def erase(operation: Operation, rows: Sequence[Row]) -> tuple[list[int], int]:
    """Returns whether each letter is gone, and how many this call removed."""
    letters = [row.seen for row in rows]
    arguments = {"operation": operation.audit, "letters": letters, "key_ttl": operation.key_ttl}
    verdicts, removed = operation.store.call("letters/discard", arguments)
    return verdicts, removed


def _fail_chord(app: Any, row: Row) -> None:
    message = read_message(row)
    try:
        payload = load_payload(app, message)
        canvas = payload if isinstance(payload, Mapping) else payload[2]
        replies = {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
        request = Context({**message.headers, **replies, **canvas, "delivery_info": {}})
        error = DomainError("discarded", f"its dead letter {row.id} was discarded")
        app.backend.mark_as_failure(request.id, error, request=request)
    except Exception as error:
        raise DeadLetterError(
            f"letter {row.id} stays, since its chord could not be failed: {error}"
        ) from error
