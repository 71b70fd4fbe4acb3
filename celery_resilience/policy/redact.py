"""Masks a job's secrets: in its arguments, and wherever their values turn up in text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, quote_plus

from celery_resilience.policy.scrub import MASK, is_secret, normalize, scrub

__all__ = ["MASK", "Redactor", "scrub"]

_MAX_DEPTH = 20
#: A shorter value says nothing, and would be found all over any text.
_MIN_SECRET_LENGTH = 3
#: A value shorter than this is only masked where it stands as a whole word.
_DISTINCT_LENGTH = 8
#: With more secret values than this, any text is masked whole.
_MAX_SECRETS = 10_000
#: Celery cuts the `argsrepr` and `kwargsrepr` that it writes itself at about this length.
_REPR_LENGTH = 1024
_COLLECTIONS = (list, tuple, set, frozenset)
_ELIDED = ("{...}", "[...]", "(...)", "(...,)")

_Hidden = Callable[[Any], bool]


class Redactor:
    """`parameters` names the positional arguments. `headers` are those of the job's message."""

    def __init__(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        parameters: Sequence[str] = (),
        sensitive: Iterable[str] = (),
        headers: Mapping[str, Any] | None = None,
    ) -> None:
        self._sensitive = frozenset(map(normalize, sensitive))
        self._secrets: set[str] = set()
        self._seen: dict[int, tuple[Any, Any]] = {}
        headers, kwargs = headers or {}, kwargs or {}

        hidden = _hidden_by(headers.get("argsrepr"), args)
        # A foreign producer can send anything in place of a list and a mapping.
        args = args if isinstance(args, list | tuple) else [args]
        names = [*parameters, *[""] * (len(args) - len(parameters))]
        self.args: list[Any] = [
            self._named(name, value, hidden, 0) for name, value in zip(names, args, strict=False)
        ]
        hidden = _hidden_by(headers.get("kwargsrepr"), kwargs)
        self._seen = {}
        self.kwargs: dict[str, Any] = self._copy(kwargs, hidden, 0)
        self._longest_first = sorted(self._secrets, key=len, reverse=True)

    def text(self, text: str) -> str:
        """`text` without credentials, and without the values of the masked arguments."""
        return scrub(self._without_values(text), self._sensitive)

    def data(self, value: Any) -> Any:
        """A masked copy of other data about the job, such as its result or its headers."""
        self._seen = {}
        return self._copy(value, None, 0)

    def _without_values(self, text: str) -> str:
        if len(self._longest_first) > _MAX_SECRETS:
            return MASK
        for secret in self._longest_first:
            if secret in text:
                distinct = len(secret) >= _DISTINCT_LENGTH
                text = text.replace(secret, MASK) if distinct else _word(secret).sub(MASK, text)
        return text

    def _named(self, name: Any, value: Any, hidden: _Hidden | None, depth: int) -> Any:
        if isinstance(name, str) and value is not None and is_secret(name, self._sensitive):
            return self._mask(value) if hidden else MASK
        return self._copy(value, hidden, depth)

    def _copy(self, value: Any, hidden: _Hidden | None, depth: int) -> Any:
        """With `hidden`, `value` is part of the arguments, and its secrets are remembered."""
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (Mapping, *_COLLECTIONS)):
            if depth > _MAX_DEPTH:
                return self._mask(value) if hidden else MASK
            if id(value) not in self._seen:  # pickle can deliver shared parts, and cycles
                self._seen[id(value)] = value, MASK
                self._seen[id(value)] = value, self._copy_items(value, hidden, depth + 1)
            return self._seen[id(value)][1]
        if hidden and hidden(value):
            return self._mask(value)
        if isinstance(value, int | float):
            return MASK if not hidden and str(value) in self._secrets else value
        text = value if isinstance(value, str) else _repr(value)
        clean = scrub(text, self._sensitive) if hidden else self.text(text)
        return value if clean == text else clean

    def _copy_items(self, value: Any, hidden: _Hidden | None, depth: int) -> Any:
        if isinstance(value, Mapping):
            return {name: self._named(name, item, hidden, depth) for name, item in value.items()}
        if len(value) == 2 and isinstance(value, list | tuple):  # as in a list of HTTP headers
            name, item = value
            if isinstance(name, str) and len(name) < 40 and is_secret(name, self._sensitive):
                return [self._copy(name, hidden, depth), self._named(name, item, hidden, depth)]
        return [self._copy(item, hidden, depth) for item in value]

    def _mask(self, value: Any) -> str:
        for leaf, _ in _leaves(value):
            text = _as_text(leaf)
            if len(text) >= _MIN_SECRET_LENGTH:
                self._secrets.update(_spellings(text))
        return MASK


def _spellings(text: str) -> set[str]:
    if text.isascii() and text.isalnum():
        return {text}
    raw = text.encode(errors="backslashreplace")
    escaped = (repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1], text.replace("'", r"\'"))
    last_word = text.rpartition(" ")[2]  # as in "Token 4f1c..."
    parts = [last_word] if len(last_word) >= _DISTINCT_LENGTH else []
    return {text, *escaped, *parts, quote(raw), quote(raw, safe=""), quote_plus(raw)}


def _hidden_by(shown: Any, value: Any) -> _Hidden:
    """Which values a producer has kept out of `shown`, its `argsrepr` or `kwargsrepr`."""
    if not isinstance(shown, str) or _is_celerys_own(shown, value):
        return lambda leaf: False
    shown = shown[: 16 * _REPR_LENGTH]
    return lambda leaf: not _shows(shown, leaf)


def _is_celerys_own(shown: str, value: Any) -> bool:
    """Celery writes the header for every message, and leaves out only what is deep or far in."""
    is_cut = _REPR_LENGTH - 24 <= len(shown) <= _REPR_LENGTH + 64 and "..." in shown[-64:]
    for leaf, depth in _leaves(value):
        if _shows(shown, leaf) or (depth > 3 and any(mark in shown for mark in _ELIDED)):
            continue
        return is_cut and MASK not in shown
    return True


def _shows(shown: str, leaf: Any) -> bool:
    text = _as_text(leaf)
    if isinstance(leaf, str) and f"'{text}'" in shown:
        return True
    for form in (_repr(leaf), text, text.replace("'", r"\'")):
        at = shown.find(form)
        while at >= 0:
            end = at + len(form)
            if not (shown[at - 1 : at].isalnum() or shown[end : end + 1].isalnum()):
                return True
            at = shown.find(form, end + 1)
    return False


def _leaves(value: Any) -> Iterator[tuple[Any, int]]:
    """The plain values in `value`, in order, each with its depth."""
    stack, seen = [(value, 0)], set()
    while stack:
        item, depth = stack.pop()
        if not isinstance(item, (Mapping, *_COLLECTIONS)):
            if item is not None and not isinstance(item, bool):
                yield item, depth
        elif id(item) not in seen:
            seen.add(id(item))
            parts = item.values() if isinstance(item, Mapping) else item
            stack += [(part, depth + 1) for part in parts][::-1]


def _word(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])")


def _as_text(leaf: Any) -> str:
    return leaf.decode(errors="replace") if isinstance(leaf, bytes) else _repr(leaf, str)


def _repr(value: Any, render: Callable[[Any], str] = repr) -> str:
    try:
        return render(value)
    except Exception:
        return f"<{type(value).__qualname__}>"
