import os
import socket

import pytest

from .loopback import HOST, Loopback


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No name is really looked up, and no SDK finds a proxy, an account or a metadata service."""
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host not in (HOST, HOST.encode()):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "getfqdn", lambda name="": "test")
    for name in list(os.environ):
        if name.startswith(("AWS_", "OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture
def net():
    with Loopback() as loopback:
        yield loopback
