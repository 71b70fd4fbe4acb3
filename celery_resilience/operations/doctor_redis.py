"""Checks that Redis keeps what it is given."""

from collections.abc import Iterator
from typing import Any

from redis import RedisCluster
from redis.exceptions import ResponseError

from celery_resilience.operations.findings import Finding
from celery_resilience.store.client import Store

NEARLY_FULL = 0.9


def check_store(store: Store) -> Iterator[Finding]:
    return _check(
        _server_of(store), f"The store ({store.address})", "waiting jobs, letters and keys"
    )


def check_broker(connection: Any, store: Store) -> Iterator[Finding]:
    if connection.transport.driver_type == "redis":
        client = connection.default_channel.client
        run_id = _info(client).get("run_id")
        if run_id != _info(_server_of(store)).get("run_id"):
            yield from _check(client, f"The broker ({connection.as_uri()})", "queued jobs")


def _check(client: Any, who: str, contents: str) -> Iterator[Finding]:
    # INFO says nearly everything, and hosts that hide CONFIG still allow it.
    info = _info(client)
    policy, limit = info.get("maxmemory_policy"), info.get("maxmemory")
    if policy is None or "aof_enabled" not in info:
        yield Finding(
            "warning",
            "redis_unchecked",
            f"{who} hides its eviction or persistence settings.",
            "Check with its host that maxmemory-policy is noeviction, and that it is persistent.",
        )
    if policy not in (None, "noeviction"):
        yield Finding(
            "warning" if limit == 0 else "error",
            "redis_eviction",
            f"{who} has maxmemory-policy {policy}, so when full it can delete {contents}.",
            "Set maxmemory-policy to noeviction, and keep caches in another Redis.",
        )
    elif limit and info.get("used_memory", 0) >= NEARLY_FULL * limit:
        yield Finding(
            "error",
            "redis_full",
            f"{who} uses {info['used_memory'] / limit:.0%} of its maxmemory.",
            "Raise maxmemory, or discard dead letters that are no longer needed.",
        )
    if info.get("aof_enabled") == 0:
        yield _without_append_only(client, who, contents)


def _without_append_only(client: Any, who: str, contents: str) -> Finding:
    fix = "Set appendonly to yes."
    try:
        schedule = client.config_get("save").get("save")
    except ResponseError:
        schedule = None
    if schedule == "":
        problem = f"{who} has no persistence, so a restart loses all {contents}."
        return Finding("error", "redis_persistence", problem, fix)
    keeps = "has only snapshots" if schedule else "has no append-only file and hides its snapshots"
    problem = f"{who} {keeps}, so a crash can lose recent {contents}."
    return Finding("warning", "redis_persistence", problem, fix)


def _server_of(store: Store) -> Any:
    client = store.redis
    if not isinstance(store.redis, RedisCluster):
        return client
    return client.get_redis_connection(client.get_node_from_key(store.prefix))


def _info(client: Any) -> dict[str, Any]:
    try:
        return dict(client.info())
    except ResponseError:
        return {}
