"""Assembles a Lua script from its file and the libraries that it includes."""

import re
from functools import cache
from hashlib import sha1
from importlib.resources import files

_LUA = files(__package__) / "lua"
_INCLUDE = re.compile(r"^-- include: (.+)$", re.MULTILINE)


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
    source = "\n".join([*parts.values(), "return {main() or false, changes}"])
    return sha1(source.encode(), usedforsecurity=False).hexdigest(), source
