"""Threads that the operating system schedules, whatever pool the worker uses."""

import _thread
import sys
import threading
from collections.abc import Callable


def is_green() -> bool:
    """Whether gevent has replaced threads with greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def start_os_thread(target: Callable[[], object], name: str) -> None:
    """Run `target` on a daemon thread that a busy greenlet cannot starve.

    Under gevent a socket belongs to the thread that made it, so `target` must open its own.
    """
    if is_green():
        start = sys.modules["gevent.monkey"].get_original(_thread.__name__, "start_new_thread")
        start(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()
