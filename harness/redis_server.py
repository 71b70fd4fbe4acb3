"""One Redis (or Valkey) server on a loopback port of its own."""

import subprocess
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.ports import HOST, free_port, release_port
from harness.process import Process


class RedisServer(Process):
    """`config` holds further redis.conf lines, such as `{"maxmemory": "8mb"}`."""

    def __init__(
        self,
        *,
        persistence: bool = False,
        password: str | None = None,
        tls: bool = False,
        config: Mapping[str, object] | None = None,
        binary: str = "redis-server",
    ) -> None:
        super().__init__()
        self.port = free_port()
        self.password = password
        self.certificate = self.directory / "cert.pem" if tls else None
        settings: dict[str, object] = {
            "bind": HOST,
            "port": self.port,
            "dir": f'"{self.directory}"',
            "save": '""',
        }
        if persistence:
            settings |= {"appendonly": "yes", "appendfsync": "always"}
        if password:
            settings["requirepass"] = '"{}"'.format(
                "".join(f"\\x{b:02x}" for b in password.encode())
            )
        if tls:
            settings |= self._tls_settings()
        settings |= config or {}
        config_file = self.directory / "redis.conf"
        config_file.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        self.command = [binary, str(config_file)]

    def _tls_settings(self) -> dict[str, object]:
        key = self.directory / "key.pem"
        request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={HOST}"
        names = f"-addext subjectAltName=IP:{HOST},DNS:localhost"
        files = ["-keyout", str(key), "-out", str(self.certificate)]
        subprocess.run(
            ["openssl", *request.split(), *names.split(), *files], check=True, capture_output=True
        )
        return {
            "port": 0,
            "tls-port": self.port,
            "tls-cert-file": f'"{self.certificate}"',
            "tls-key-file": f'"{key}"',
            "tls-auth-clients": "no",
        }

    @property
    def url(self) -> str:
        """A URL that both Celery and redis-py accept."""
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        address = f"{login}{HOST}:{self.port}/0"
        if self.certificate:
            return f"rediss://{address}?ssl_cert_reqs=required&ssl_ca_certs={self.certificate}"
        return f"redis://{address}"

    def client(self, **options: Any) -> redis.Redis:
        return redis.Redis.from_url(self.url, **options)

    def ready(self) -> bool:
        try:
            with self.client(retry=Retry(NoBackoff(), 0)) as client:
                return bool(client.ping())
        except (redis.ConnectionError, redis.TimeoutError):
            return False

    def close(self) -> None:
        super().close()
        release_port(self.port)
