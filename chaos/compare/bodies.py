"""What the jobs do, on every queue alike."""

import os
import signal
import time

from harness import Ledger

#: How many jobs a worker runs at once.
SLOTS = 4
TIME_LIMIT = 2

ledger = Ledger()


def work(name: str, seconds: float = 0) -> None:
    ledger.write("start", name=name)
    time.sleep(seconds)


def poison(name: str) -> None:
    work(name)
    os.kill(os.getpid(), signal.SIGKILL)


def hang_once(name: str) -> None:
    """Its first run is stuck as in a C library, where no exception reaches it."""
    work(name)
    if ledger.count("start", name=name) == 1:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        time.sleep(600)
