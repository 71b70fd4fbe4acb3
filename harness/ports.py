"""Loopback ports that no other test process will be given."""

import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes a restarting server's port.
_PORTS = range(16_500, 25_000)
_reservations: dict[int, socket.socket] = {}


def free_port() -> int:
    """Reserve a TCP port until `release_port` or the end of this process."""
    # SystemRandom, because tests seed the global generator.
    for port in random.SystemRandom().sample(_PORTS, 200):
        # The UDP port of the same number is the lock between processes.
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            lock.close()
        else:
            _reservations[port] = lock
            return port
    raise RuntimeError(f"no free loopback port in {_PORTS}")


def release_port(port: int) -> None:
    if lock := _reservations.pop(port, None):
        lock.close()
