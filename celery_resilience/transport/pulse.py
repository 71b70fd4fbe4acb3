"""An OS thread that repeats something, and has ended before the interpreter does."""

import _thread
import atexit
import os
import sys
from collections.abc import Callable

from celery_resilience.threads import is_green, start_os_thread


class Pulse:
    """Calls `beat(is_last)` until it says False, or for a last time when the process exits.

    A daemon thread that wakes inside gevent's hub while the interpreter ends crashes the process.
    So this one sleeps outside the hub, and is waited for.
    """

    def __init__(self, beat: Callable[[bool], bool], interval: float, patience: float) -> None:
        self._beat, self._interval, self._patience = beat, interval, patience
        self._pid = os.getpid()
        self._exiting, self._ended = _held_os_lock(), _held_os_lock()
        atexit.register(self._join)
        start_os_thread(self._run, "celery-resilience-lease")

    def _run(self) -> None:
        try:
            while self._beat(False):
                if self._exiting.acquire(timeout=self._interval):
                    self._beat(True)
                    return
            atexit.unregister(self._join)
        finally:
            self._ended.release()

    def _join(self) -> None:
        if self._pid == os.getpid():
            self._exiting.release()
            self._ended.acquire(timeout=self._patience)


def _held_os_lock() -> _thread.LockType:
    allocate = _thread.allocate_lock
    if is_green():
        allocate = sys.modules["gevent.monkey"].get_original("_thread", "allocate_lock")
    lock = allocate()
    lock.acquire()
    return lock
