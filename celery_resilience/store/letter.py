"""The record of a dead job."""

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from celery_resilience.errors import Kind, Reason
from celery_resilience.policy.fingerprint import digest
from celery_resilience.policy.history import FailedRun

# Text that most records contain. Compressing against it saves a fifth of a letter's memory.
# Stored records cannot be read without it, so it must never change.
_DICTIONARY = (
    rb"\nDuring handling of the above exception, another exception occurred:\n"
    rb"\nThe above exception was the direct cause of the following exception:\n"
    rb'"transient","reason":"exhausted" "domain","reason":"permanent" TimeoutError ConnectionError '
    rb"/celery_resilience/tasks/ /usr/local/lib/python3.11/site-packages/requests/ http_ response "
    rb'{"version":1,"id":"","task":"","task_id":"","correlation_id":"","dependency":null,'
    rb'"partition":"","kind":"programmer","reason":"bug","code":"","causes":["Error: "],'
    rb'"traceback":"Traceback (most recent call last):\n  File \"/.py\", line 1, in \n    raise '
    rb"\n    result = func(*args, **kwargs)\n    return self.\n           ^^^^^^^^^^^^^^^^^^^^^^^"
    rb'\n","place":"","attempts":1,"runs":[{"at":1,"kind":"","code":"","error":"",'
    rb'"worker":"celery@","duration":0.0}],"release":null,"has_canvas":false,"chord":null,'
    rb'"parameters":["_id"],"sensitive":[],"uncertain":false}'
)


class Letter(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int = 1
    id: str
    task: str
    task_id: str
    correlation_id: str
    dependency: str | None
    partition: str
    kind: Kind
    reason: Reason
    code: str
    #: The exception, then each of its causes.
    causes: tuple[str, ...]
    traceback: str
    place: str
    attempts: int
    runs: tuple[FailedRun, ...]
    release: str | None
    #: Whether a chain, a callback or a chord follows the job.
    has_canvas: bool
    chord: Literal["failed", "held"] | None
    #: The task's positional parameters and `sensitive` option, for masking without the task.
    parameters: tuple[str, ...]
    sensitive: tuple[str, ...]
    #: An effect of the job is possibly applied.
    uncertain: bool = False

    # Only on the letter that a hook or signal gets. The store keeps the whole message instead.
    args: Sequence[Any] = Field(default=(), exclude=True, repr=False)
    kwargs: Mapping[str, Any] = Field(default={}, exclude=True, repr=False)

    @property
    def group(self) -> str:
        """Shared by the letters that failed in the same way at the same place."""
        return _group(*self._shared)[0]

    @property
    def _shared(self) -> tuple[str | None, ...]:
        return self.task, self.dependency, self.kind, self.reason, self.code, self.place

    def to_store(self) -> tuple[dict[str, Any], bytes]:
        """What `letters.put` takes in Lua: the fields that it indexes, and the record."""
        group, shared = _group(*self._shared)
        fields = {
            "id": self.id,
            "group": group,
            "shared": shared,
            "partition": self.partition,
            "names": sorted({self.task_id, self.correlation_id} - {""}),
            "has_canvas": self.has_canvas,
            "chord": self.chord or "",
        }
        packer = zlib.compressobj(zdict=_DICTIONARY)
        return fields, packer.compress(self.model_dump_json().encode()) + packer.flush()


def unpack_record(record: bytes) -> Any:
    """The fields that `Letter.to_store` packed."""
    return json.loads(zlib.decompressobj(zdict=_DICTIONARY).decompress(record))


@lru_cache(maxsize=256)
def _group(*shared: str | None) -> tuple[str, str]:
    return digest(shared)[:12], json.dumps(shared)
