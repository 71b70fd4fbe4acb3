"""Redis on several nodes: a Sentinel group and a Cluster."""

from contextlib import ExitStack
from typing import Any, Self

import redis

from harness.ports import HOST, free_port, release_port
from harness.redis_server import RedisServer
from harness.waiting import wait_for

_SLOTS = 16_384


class _Group:
    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def _start(self) -> None:
        raise NotImplementedError


def _ask(server: RedisServer, *command: object) -> Any:
    with server.client(decode_responses=True, protocol=2) as client:
        return client.execute_command(*command)


class SentinelGroup(_Group):
    """A master, its replica and their sentinels. Celery takes `url` and `transport_options`."""

    master_name = "main"

    def __init__(self, *, sentinels: int = 1) -> None:
        super().__init__()
        self._size = sentinels

    def _start(self) -> None:
        enter = self._cleanup.enter_context
        self.master = enter(RedisServer(config={"repl-diskless-sync-delay": 0}))
        self.replica = enter(RedisServer(config={"replicaof": f"{HOST} {self.master.port}"}))
        # A sentinel that misses the replica at its first look waits ten seconds for the next.
        self._wait_for_replication()
        self.sentinels = [enter(self._sentinel()) for _ in range(self._size)]
        wait_for(lambda: all(map(self._knows_everyone, self.sentinels)), 60, "sentinels to meet")

    def _sentinel(self) -> RedisServer:
        name, majority = self.master_name, self._size // 2 + 1
        config = {
            "sentinel monitor": f"{name} {HOST} {self.master.port} {majority}",
            "sentinel down-after-milliseconds": f"{name} 2000",
            "sentinel failover-timeout": f"{name} 5000",
        }
        sentinel = RedisServer(config=config)
        sentinel.command.append("--sentinel")
        return sentinel

    def _knows_everyone(self, sentinel: RedisServer) -> bool:
        replicas = _ask(sentinel, "SENTINEL SLAVES", self.master_name)
        peers = _ask(sentinel, "SENTINEL SENTINELS", self.master_name)
        linked = any(replica["master-link-status"] == "ok" for replica in replicas)
        return linked and len(peers) == self._size - 1

    def _wait_for_replication(self) -> None:
        written = _ask(self.master, "INFO", "replication")["master_repl_offset"]

        def caught_up() -> bool:
            info = _ask(self.replica, "INFO", "replication")
            return bool(info["master_link_status"] == "up" and info["slave_repl_offset"] >= written)

        wait_for(caught_up, message="the replica to catch up")

    @property
    def url(self) -> str:
        return ";".join(f"sentinel://{HOST}:{sentinel.port}/0" for sentinel in self.sentinels)

    @property
    def transport_options(self) -> dict[str, str]:
        return {"master_name": self.master_name}

    def client(self, **options: Any) -> redis.Redis:
        """A client of whichever node is the master now."""
        return self.master.client(**options)

    def failover(self) -> None:
        """SIGKILL the master once the replica has its writes so far, and wait for the promotion."""
        self._wait_for_replication()
        self.master.kill()

        def promoted(sentinel: RedisServer) -> bool:
            port = _ask(sentinel, "SENTINEL MASTER", self.master_name)["port"]
            return bool(port == self.replica.port)

        wait_for(lambda: all(map(promoted, self.sentinels)), 60, "the replica's promotion")
        self.master, self.replica = self.replica, self.master


class RedisCluster(_Group):
    """Three masters that share the slots. `url` is the first one's."""

    def _start(self) -> None:
        self.nodes: list[RedisServer] = []
        for index in range(3):
            bus_port = free_port()
            self._cleanup.callback(release_port, bus_port)
            node = RedisServer(config={"cluster-enabled": "yes", "cluster-port": bus_port})
            self._cleanup.enter_context(node)
            first, end = _SLOTS * index // 3, _SLOTS * (index + 1) // 3
            _ask(node, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for peer in self.nodes:
                _ask(peer, "CLUSTER", "MEET", HOST, node.port, bus_port)
            self.nodes.append(node)
        self.url = self.nodes[0].url
        wait_for(
            lambda: all(_ask(node, "CLUSTER INFO")["cluster_state"] == "ok" for node in self.nodes),
            message="the cluster to form",
        )

    def client(self, **options: Any) -> redis.RedisCluster:
        return redis.RedisCluster.from_url(self.url, **options)
