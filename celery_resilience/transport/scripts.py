"""The transport's Lua. It is sent whole with EVAL, so an emptied script cache changes nothing."""

from importlib.resources import files


def _load(*names: str) -> bytes:
    folder = files(__package__) / "lua"
    lines = (
        line.strip()
        for name in names
        for line in (folder / f"{name}.lua").read_bytes().splitlines()
    )
    return b"\n".join(line for line in lines if line and not line.startswith(b"--"))


BEAT = _load("keys", "put_back", "beat")
SETTLE = _load("keys", "put_back", "settle")
TAKE = _load("take")
BIND = _load("bind")
