"""A file of JSON lines through which tasks in any process tell a test what they did."""

import json
import os
import time
from pathlib import Path
from typing import Any

from harness.waiting import wait_for

Entry = dict[str, Any]


class Ledger:
    """With no path, it opens the one named by the LEDGER environment variable."""

    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or os.environ["LEDGER"])
        self.path.touch()

    def write(self, event: str = "", **fields: Any) -> None:
        """Append `event` and `fields`, with the writer's `pid` and the `time`."""
        entry = {"event": event, "pid": os.getpid(), "time": time.time(), **fields}
        # One unbuffered O_APPEND write: lines never interleave, and they survive a SIGKILL.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=repr).encode() + b"\n")

    def read(self, event: str | None = None, **fields: Any) -> list[Entry]:
        """The entries that have this event and these field values, oldest first."""
        wanted = fields if event is None else {"event": event, **fields}
        *lines, _unfinished = self.path.read_bytes().split(b"\n")
        return [entry for entry in map(json.loads, lines) if wanted.items() <= entry.items()]

    def count(self, event: str | None = None, **fields: Any) -> int:
        return len(self.read(event, **fields))

    def wait(
        self, event: str | None = None, *, count: int = 1, timeout: float = 30, **fields: Any
    ) -> list[Entry]:
        """Wait for at least `count` matching entries, and return all that match."""
        wait_for(
            lambda: self.count(event, **fields) >= count,
            timeout,
            lambda: f"wanted {count} of {event!r} {fields}, found {self.count(event, **fields)}",
        )
        return self.read(event, **fields)

    def clear(self) -> None:
        self.path.write_bytes(b"")
