"""A logged subprocess in its own process group, which cannot outlive this process."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from harness.waiting import wait_for

# `read` returns when our end of the pipe closes, which the OS does even if we are SIGKILLed.
_WATCHDOG = 'read _; kill -s KILL -- "-$1"'

# These beat an app's own settings, so a developer's shell could point a run at a real broker.
CELERY_OVERRIDES = (
    "CELERY_BROKER_URL",
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_RESULT_BACKEND",
)


def child_env(extra: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in CELERY_OVERRIDES}
    return {**inherited, "PYTHONUNBUFFERED": "1", **extra}


class Process:
    """Entering the context starts it; leaving kills it and removes its `directory`."""

    def __init__(
        self,
        command: Sequence[str] = (),
        *,
        cwd: Path | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.command = list(command)
        self.env = dict(env or {})
        self._scratch = tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True)
        self.directory = Path(self._scratch.name)
        self.cwd = cwd
        self._log = self.directory / "output.log"
        self._log.touch()
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self, *, wait: bool = True) -> Self:
        self.kill()
        with self._log.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                cwd=self.cwd,
                env=child_env(self.env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "watchdog", str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if wait:
            self.wait_until_ready()
        return self

    def ready(self) -> bool:
        return self.alive

    def wait_until_ready(self, timeout: float = 90) -> None:
        self._wait_while_alive(self.ready, timeout, "become ready")

    def wait_for_log(self, text: str, timeout: float = 30) -> None:
        self._wait_while_alive(lambda: text in self.logs(), timeout, f"log {text!r}")

    def _wait_while_alive(self, condition: Callable[[], bool], timeout: float, goal: str) -> None:
        def failure() -> str:
            return f"{' '.join(self.command)} did not {goal}:\n{self.logs()}"

        def met() -> bool:
            was_alive = self.alive
            if condition():
                return True
            if not was_alive:
                raise RuntimeError(f"exit code {self.returncode}: {failure()}")
            return False

        wait_for(met, timeout, failure)

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def returncode(self) -> int | None:
        return self._popen.poll()

    @property
    def alive(self) -> bool:
        return self._watchdog is not None and self.returncode is None

    def logs(self) -> str:
        """Stdout and stderr of every run so far."""
        return self._log.read_text(errors="replace")

    def children(self, *, recursive: bool = False) -> list[int]:
        """The ids of its child processes."""
        with suppress(psutil.NoSuchProcess):
            if self.alive:
                return [child.pid for child in psutil.Process(self.pid).children(recursive)]
        return []

    def signal(self, sig: int) -> None:
        """Signal the main process only."""
        self._popen.send_signal(sig)

    def signal_group(self, sig: int) -> None:
        """Signal the whole process group, as a terminal's Ctrl-C does."""
        # macOS answers EPERM for a group of zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, sig)

    def freeze(self) -> None:
        self.signal_group(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal_group(signal.SIGCONT)

    def wait(self, timeout: float = 30) -> int:
        """Wait for it to exit by itself, and return the exit code."""
        return self._popen.wait(timeout)

    def stop(self, timeout: float = 30) -> int:
        """Shut down with SIGTERM and return the exit code. Kills and raises if that hangs."""
        try:
            self.signal(signal.SIGTERM)
            return self.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL the whole group, and any descendant that has left it."""
        if self._watchdog is None:
            return
        descendants = self.children(recursive=True)
        self.signal_group(signal.SIGKILL)
        for pid in descendants:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._popen.wait()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._watchdog = None

    def restart(self) -> None:
        """A clean stop, then a start. For a crash, use `kill()` and `start()`."""
        self.stop()
        self.start()

    def close(self) -> None:
        self.kill()
        self._scratch.cleanup()
