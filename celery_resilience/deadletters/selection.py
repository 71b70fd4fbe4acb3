"""A set of letters, fixed when it is made, and walked in order with flat memory."""

import heapq
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from celery_resilience.deadletters.errors import BadRequest, NoSuchLetter
from celery_resilience.deadletters.filters import (
    Cause,
    clean,
    matching_groups,
    to_timestamp,
    typed_text,
)
from celery_resilience.deadletters.rows import TIME_DIGITS, as_dict, batches
from celery_resilience.store.client import Store

_PAGE = 500
#: Positions held at once, over all the indexes that are being merged.
_READ_AHEAD = 2000
_LAST_TIME = 10**TIME_DIGITS - 1


class _Found(NamedTuple):
    position: str
    group: str
    partition: str
    uncertain: bool


class Selection:
    """A letter that fails later, for the first time or again, is not part of it."""

    def __init__(self, store: Store, ids: Sequence[str], filters: Mapping[str, Any]) -> None:
        self.store = store
        self.ids = [typed_text(name, "id") for name in ids]
        self.filters = clean(filters)
        now, groups = _read_groups(store)
        self.now = now / 1000
        self.groups = matching_groups(groups, self.filters)
        #: In milliseconds; `before` is the first that is left out.
        self.since = self._milliseconds("since", 0)
        until = self._milliseconds("until", _LAST_TIME)
        if self.since > until:
            raise BadRequest("since is later than until, so nothing can match")
        self.before = min(until, now) + 1
        found = (letter for name in self.ids for letter in _find(store, name))
        self._named = sorted({letter.position for letter in found if self._passes(letter)})

    def __str__(self) -> str:
        terms = [
            f"{name}={','.join(value) if isinstance(value, list) else value}"
            for name, value in self.filters.items()
        ]
        ids = [*self.ids[:10], "..."] if len(self.ids) > 10 else self.ids
        return " ".join([*ids, *terms]) or "all"

    def count(self) -> int:
        return len(self._named) if self.ids else sum(tally[0] for _, tally in self.tallies(0))

    def tallies(self, bars: int) -> Iterator[tuple[str, list[Any]]]:
        """For each index: its group, and what letters/tally.lua says of it."""
        span = {"since": self.since, "before": self.before, "bars": bars}
        for batch in batches(self._indexes(), 50 if bars else _PAGE):
            indexes = [names for _, names in batch]
            tallies = self.store.call("letters/tally", {"indexes": indexes, **span})
            yield from zip((group for group, _ in batch), tallies, strict=True)

    def positions(self, *, newest_first: bool = False) -> Iterator[str]:
        if self.ids:
            return iter(self._named[::-1] if newest_first else self._named)
        indexes = [names[0] for _, names in self._indexes()]
        size = max(min(_READ_AHEAD // max(len(indexes), 1), _PAGE), 4)
        edges = [f"({time:0{TIME_DIGITS}}" for time in (self.since, self.before)]
        start, end = reversed(edges) if newest_first else edges

        def read(names: list[str], start: str) -> Any:
            ranges = [(name, start, end) for name in names]
            arguments = {"ranges": ranges, "count": size, "newest_first": newest_first}
            return self.store.call("letters/page", arguments)

        def walk(index: str, page: list[bytes]) -> Iterator[str]:
            yield from map(bytes.decode, page)
            while len(page) == size:
                (page,) = read([index], f"({page[-1].decode()}")
                yield from map(bytes.decode, page)

        walks = [
            walk(index, page)
            for batch in batches(indexes, _PAGE)
            for index, page in zip(batch, read(batch, start), strict=True)
        ]
        return iter(heapq.merge(*walks, reverse=newest_first))

    def _indexes(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """Each group with the name of an index to walk, and of that index's uncertain part."""
        mark = "!" if "uncertain" in self.filters else ""
        partitions = self.filters.get("partition")
        for group in self.groups:
            for lane in [""] if partitions is None else [f"|{name}" for name in partitions]:
                yield group, (f"{group}{mark}{lane}", f"{group}!{lane}")

    def _passes(self, letter: _Found) -> bool:
        return (
            letter.group in self.groups
            and self.since <= int(letter.position[:TIME_DIGITS]) < self.before
            and letter.partition in self.filters.get("partition", [letter.partition])
            and (letter.uncertain or "uncertain" not in self.filters)
        )

    def _milliseconds(self, name: str, default: int) -> int:
        if name not in self.filters:
            return default
        return min(max(round(to_timestamp(self.filters[name], self.now) * 1000), 0), _LAST_TIME)


def _read_groups(store: Store) -> tuple[int, dict[str, Cause]]:
    groups: dict[str, Cause] = {}
    times: list[int] = []
    cursor = b"0"
    while not times or cursor != b"0":
        now, cursor, page = store.call("letters/groups", {"cursor": cursor.decode()})
        times.append(now)
        groups.update((group, Cause(*json.loads(text))) for group, text in as_dict(page).items())
    return times[0], groups


def _find(store: Store, name: str) -> list[_Found]:
    """The letters with that task id or correlation id, or the one with any id that starts so."""
    if found := list(_starting_with(store, f"n{name}\0", _PAGE)):
        return found
    by_id = {
        letter.position[TIME_DIGITS:]: letter
        for prefix in (f"i{name.lower()}", f"n{name}")
        for letter in islice(_starting_with(store, prefix, 6), 6)
    }
    if name.lower() in by_id:  # the id of another copy of the call may start with it
        return [by_id[name.lower()]]
    if len(by_id) > 1:
        raise BadRequest(f"{name!r} could be {' or '.join(sorted(by_id)[:3])}: give more of the id")
    if not by_id:
        raise NoSuchLetter(f"no dead letter has the id, task id or correlation id {name!r}")
    return list(by_id.values())


def _starting_with(store: Store, prefix: str, size: int) -> Iterator[_Found]:
    after = None
    while page := store.call("letters/find", {"prefix": prefix, "after": after, "count": size}):
        for _, index, uncertain in page:
            group, position, partition, *_ = json.loads(index)
            yield _Found(position, group, partition, bool(uncertain))
        if len(page) < size:
            return
        after = page[-1][0].decode()
