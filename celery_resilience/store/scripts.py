"""Assembles a Lua script from its file and the libraries that it includes."""

import re
from functools import cache
from hashlib import sha1
from importlib.resources import files

_LUA = files(__package__) / "lua"
_INCLUDE = re.compile(r"^-- include: (.+)$", re.MULTILINE)
_COMMENT = re.compile(r"^ *--.*\n", re.MULTILINE)
_DEFINITION = re.compile(
    r"^(?:local )?function ([\w.]+)\(.*?^end\n|^local ([A-Z_]+) = \{(?:[^\n]*\}|\n.*?^\})\n",
    re.MULTILINE | re.DOTALL,
)


@cache
def load(name: str) -> tuple[str, str]:
    """The digest and source of the script `name`, which defines `main`."""
    parts: dict[str, str] = {}

    def add(path: str) -> None:
        if path not in parts:
            text = (_LUA / f"{path}.lua").read_text(encoding="utf-8")
            for library in " ".join(_INCLUDE.findall(text)).split():
                add(f"lib/{library}")
            parts[path] = text

    add("lib/prelude")
    add(name)
    source = _without_unused("\n".join([*parts.values(), "return {main() or false, changes}"]))
    return sha1(source.encode(), usedforsecurity=False).hexdigest(), source


def _without_unused(source: str) -> str:
    """Redis builds each function and table of a script on every call, which can cost the most."""
    source, before = _COMMENT.sub("", source), None

    def keep_if_used(definition: re.Match[str]) -> str:
        name = re.escape(definition[1] or definition[2])
        return definition[0] if len(re.findall(rf"{name}\b", source)) > 1 else ""

    while source != before:
        before = source
        source = _DEFINITION.sub(keep_if_used, source)
    return source
