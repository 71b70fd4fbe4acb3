"""Loopback peers that misbehave on cue."""

import http.client
import json
import socket
import ssl
import struct
import threading
from contextlib import ExitStack, suppress
from functools import cache

HOST = "127.0.0.1"
#: A timeout for peers that never answer. Load can delay it, but cannot change the outcome.
BRIEF = 0.1
PATIENT = 30


@cache
def untrusted_tls():
    import trustme

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert(HOST).configure_cert(context)
    return context


def hang(conn):
    while conn.recv(65536):
        pass


def drop(conn):
    pass


def reset(conn):
    conn.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def untrusted(conn):
    with untrusted_tls().wrap_socket(conn, server_side=True) as secured:
        hang(secured)


def send(data, then=drop):
    def step(conn):
        conn.sendall(data)
        then(conn)

    return step


def reply(status, body=b"", headers=None):
    fields = {"Connection": "close", **(headers or {})}
    if not isinstance(body, bytes):
        body = json.dumps(body).encode()
        fields["Content-Type"] = "application/json"
    fields["Content-Length"] = len(body)
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return send(f"HTTP/1.1 {status} Status\r\n{head}\r\n".encode() + body)


class Loopback(ExitStack):
    """Each method opens a peer that lasts until the test ends."""

    def closed_port(self):
        bound = self.enter_context(socket.socket())
        bound.bind((HOST, 0))
        return bound.getsockname()[1]

    def full_port(self):
        """Connecting times out, because the listener's backlog is full."""
        listener = self.enter_context(socket.create_server((HOST, 0), backlog=0))
        self.enter_context(socket.create_connection(listener.getsockname()))
        return listener.getsockname()[1]

    def tcp(self, handle):
        listener = self.enter_context(socket.create_server((HOST, 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)

        def converse(conn):
            with conn, suppress(OSError):
                conn.settimeout(PATIENT)
                handle(conn)

        def accept():
            with suppress(OSError):
                while True:
                    conn, _ = listener.accept()
                    threading.Thread(target=converse, args=[conn], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return listener.getsockname()[1]

    def http(self, *steps):
        """The URL of a server that meets each request with the next step. The last one repeats."""
        remaining = list(steps)

        def handle(conn):
            with conn.makefile("rb") as stream:
                stream.readline()
                headers = http.client.parse_headers(stream)
                stream.read(int(headers.get("Content-Length", 0)))
            (remaining.pop(0) if len(remaining) > 1 else remaining[0])(conn)

        return f"http://{HOST}:{self.tcp(handle)}"

    def https(self, handle):
        return f"https://{HOST}:{self.tcp(handle)}"

    def refusing(self):
        return f"http://{HOST}:{self.closed_port()}"
