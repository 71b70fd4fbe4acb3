"""Waiting on a condition instead of sleeping."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    condition: Callable[[], T | None],
    timeout: float = 30,
    message: str | Callable[[], str] = "",
) -> T:
    """Poll until `condition()` is truthy and return that value, or raise TimeoutError.

    A callable `message` is evaluated at the timeout, so it can describe the final state.
    """
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = message() if callable(message) else message
            raise TimeoutError(f"gave up after {timeout:g} s: {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value
