"""What an exception's chain and traceback tell about the call that raised it."""

from collections.abc import Callable, Iterator, Mapping
from traceback import walk_tb
from types import FrameType
from typing import Any


def chain(exc: BaseException) -> Iterator[BaseException]:
    """`exc`, then its causes and contexts, suppressed or not. Causes come first."""
    seen = set()
    pending: list[BaseException | None] = [exc]
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += (link.__context__, link.__cause__)


def raised_in(exc: BaseException, *functions: str) -> bool:
    """Whether `exc` passed through one of `functions`, each given as "package.function"."""
    return any(_function(frame) in functions for frame, _ in walk_tb(exc.__traceback__))


def was_resent(exc: BaseException) -> bool:
    """Whether a redirect or a retry came before the request that failed.

    A refused POST and a POST that went through and redirected to a refusing host raise the same
    exception. Only the frames of the loop that sent them differ.
    """
    for link in chain(exc):
        for frame, _ in walk_tb(link.__traceback__):
            if sent_before := _RESENDING_LOOPS.get(_function(frame)):
                try:
                    if sent_before(frame.f_locals):
                        return True
                except (LookupError, AttributeError):  # Cleared, or changed in another version.
                    return True
    return False


def reached_server(retries: Any) -> bool:
    """Whether any earlier try of a urllib3 `Retry` got past connecting."""
    return not all(_never_connected(earlier.error) for earlier in getattr(retries, "history", ()))


def _never_connected(error: Any) -> bool:
    name = type(error).__name__
    if name == "SSLError" and isinstance(cause := error.args[0], BaseException):
        return raised_in(cause, "ssl.do_handshake")
    return name in ("NewConnectionError", "NameResolutionError", "ConnectTimeoutError")


def _urllib3_resent(local: Mapping[str, Any]) -> bool:
    # Serves the frames of both the pool and the pool manager, whose variables differ.
    return not local or local.get("response") is not None or reached_server(local.get("retries"))


def _function(frame: FrameType) -> str:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return f"{package}.{frame.f_code.co_name}"


_RESENDING_LOOPS: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "aiohttp._request": lambda local: local["history"],
    "google.retry_target": lambda local: len(local["error_list"]) > 1,
    # The earlier messages of a request stream were applied.
    "grpc.__call__": lambda local: "request" not in local,
    "grpc.with_call": lambda local: "request" not in local,
    "httpx._build_redirect_request": lambda local: True,
    "httpx2._build_redirect_request": lambda local: True,
    "httpx._send_handling_redirects": lambda local: local["history"],
    "httpx2._send_handling_redirects": lambda local: local["history"],
    "requests.resolve_redirects": lambda local: True,
    "tenacity.iter": lambda local: local["retry_state"].attempt_number > 1,
    "urllib.http_error_302": lambda local: True,
    "urllib3.urlopen": _urllib3_resent,
}
