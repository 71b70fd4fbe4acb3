"""A real PostgreSQL server on loopback."""

import os
import pwd
import subprocess
from pathlib import Path

from harness import Process, free_port, release_port

from .loopback import HOST

PASSWORD = "dummy"


def find_postgres():
    return max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None)


class PostgresServer(Process):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.cwd = self.directory
        postgres, data = find_postgres(), self.directory / "data"
        as_user = []
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self.directory, user.pw_uid, user.pw_gid)
            ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}"]
            as_user = ["setpriv", *ids, "--clear-groups"]
        secret = self.directory / "password"
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        options = ["--username=shop", "--auth=password", "--locale=C", "-EUTF8", "--no-sync"]
        subprocess.run(
            [*as_user, postgres.with_name("initdb"), *options, f"--pwfile={secret}", data],
            cwd=self.directory,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        settings = ["--unix_socket_directories=", "--fsync=off", "--deadlock_timeout=20ms"]
        address = ["-h", HOST, "-p", str(self.port)]
        self.command = [*as_user, str(postgres), "-D", str(data), *address, *settings]

    def ready(self):
        return "ready to accept connections" in self.logs()

    def close(self):
        if self.alive:
            self.stop()  # Killing it would leave its shared memory behind.
        super().close()
        release_port(self.port)
