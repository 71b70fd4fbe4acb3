"""Redis restarts, fails over, fills up, or loses replies."""

import pytest
import redis
from transport_app import (
    SOURCE,
    consuming,
    env,
    held,
    let_leases_age,
    names,
    open_gate,
    publish,
    wait_until_settled,
)

from harness import Proxy, RedisServer, SentinelGroup, free_port, wait_for


@pytest.fixture(autouse=True)
def app(project):
    project.write(SOURCE)


def start_one_and_prefetch_one(project, ledger):
    project.module.job.delay("running", "gate")
    project.module.job.delay("prefetched")
    ledger.wait("start")
    ledger.wait("received", count=2)


def assert_each_ran_once(project, ledger, client):
    open_gate(project)
    ledger.wait("end", count=2)
    wait_until_settled(client)
    assert names(ledger.read("start")) == ["running", "prefetched"]
    assert client.keys("_resilience.evicted.*") == []


def test_a_restart_does_not_make_a_live_worker_look_dead(project, ledger):
    with RedisServer(persistence=True) as server, Proxy(server.url) as proxy:
        project.env["BROKER_URL"] = server.url
        project.worker(concurrency=1, env=env(url=proxy.url, lease_grace=0.2))
        start_one_and_prefetch_one(project, ledger)
        proxy.blackhole()
        server.kill()
        server.start()
        # Another worker is back first, and sees no subscription for longer than the grace.
        with consuming(server.url, ["elsewhere"]):
            let_leases_age(server.client(), 1.5)
            proxy.drop_connections()
            proxy.restore()
            assert_each_ran_once(project, ledger, server.client())


def test_an_outage_longer_than_the_lease_counts_against_nobody(redis_server):
    client = redis_server.client()
    publish(redis_server.url, ["held"])
    with Proxy(redis_server.url) as proxy, consuming(proxy.url, lease_timeout=3) as inbox:
        inbox.fill(1)
        proxy.blackhole()
        client.hincrbyfloat("_resilience.clock", "real", -3600)  # Nobody came for an hour.
        with consuming(redis_server.url, ["elsewhere"]):
            wait_for(lambda: client.zcard("_resilience.owners") == 2)
            proxy.restore()
            assert (held(client), client.llen("q")) == (1, 0)


def test_a_sentinel_failover(project, ledger):
    with SentinelGroup() as group:
        project.env |= env(url=group.url, **group.transport_options)
        project.worker(concurrency=1)
        start_one_and_prefetch_one(project, ledger)
        group.failover()
        assert_each_ran_once(project, ledger, group.client())
        project.module.job.delay("afterwards")
        ledger.wait("end", name="afterwards")


def test_a_server_that_turns_replica_causes_a_reconnect(project, ledger):
    client = project.redis.client()
    worker = project.worker(concurrency=1)
    start_one_and_prefetch_one(project, ledger)
    client.replicaof("127.0.0.1", free_port())
    open_gate(project)
    wait_for(lambda: worker.logs().count("read only replica") >= 5)
    client.replicaof("NO", "ONE")
    project.module.job.delay("afterwards")
    ledger.wait("end", name="afterwards")
    wait_until_settled(client)
    assert ledger.count("start", name="running") == 1
    assert ledger.count("end", name="prefetched") >= 1


def test_a_lost_reply_to_a_take_strands_nothing(project, ledger):
    with Proxy(project.redis.url) as proxy:
        project.worker(env=env(url=proxy.url))
        project.module.job.delay("first")
        ledger.wait("end")
        wait_until_settled(project.redis.client())
        proxy.drop_next_reply(b"RPOP")
        project.module.job.delay("lost on its way")
        ledger.wait("end", count=2, timeout=15)  # Short of the lease's timeout.
        assert proxy.dropped_replies == 1
        assert ledger.count("start", name="lost on its way", redelivered=False) == 1


def test_a_take_that_is_never_answered_times_out(redis_server):
    publish(redis_server.url, [1])
    with Proxy(redis_server.url) as proxy, consuming(proxy.url, socket_timeout=2) as inbox:
        inbox.fill(1)
        proxy.blackhole()
        with pytest.raises(redis.ConnectionError, match="No reply from Redis"):
            inbox.fill(2)
        proxy.restore()


def test_a_full_redis_can_be_drained(project, ledger):
    client = project.redis.client()
    project.module.again.delay("rejected", "reject")
    project.module.job.delay("killed", "gate")
    for number in range(50):
        project.module.job.delay(number)
    client.delete(*client.keys("_kombu.binding*"))
    client.config_set("maxmemory", 1)
    with pytest.raises(redis.OutOfMemoryError):
        client.lpush("celery", "more")

    worker = project.worker(gossip=True, env=env(lease_grace=0.4))
    ledger.wait("end", count=52)
    assert worker.logs().count("Connected to") == 1
    assert client.scard("_kombu.binding.celery") == 1
    worker.kill()
    with consuming(project.redis.url, ["celery"]) as inbox:
        while "killed" not in [payload[0][0] for payload in inbox.payloads]:
            inbox.fill(len(inbox) + 1)


def test_an_emptied_script_cache_changes_nothing(redis_server):
    publish(redis_server.url, [1, 2])
    with consuming(redis_server.url, prefetch=1) as inbox:
        inbox.fill(1)
        redis_server.client().script_flush()
        inbox[0].requeue()
        assert inbox.fill(2).payloads == [1, 2]


def test_an_emptied_database_does_not_stop_a_consumer(redis_server):
    publish(redis_server.url, [1])
    with consuming(redis_server.url) as inbox:
        inbox.fill(1)
        redis_server.client().flushall()
        publish(redis_server.url, [2])
        assert inbox.fill(2).payloads == [1, 2]


def test_an_ack_lands_after_redis_closed_an_idle_connection(redis_server):
    client = redis_server.client()
    publish(redis_server.url, [1, 2])
    with consuming(redis_server.url) as inbox:
        inbox.fill(2)[0].ack()
        client.client_kill_filter(_type="normal")
        inbox[1].ack()
        assert held(client) == 0


@pytest.mark.parametrize("denied", ["-info", "-client", "-hello", "resetchannels", "-pubsub"])
def test_a_restricted_user_still_takes_and_recovers(redis_server, denied):
    client = redis_server.client()
    rules = ["on", ">secret", "~*", "&*", "+@all", denied]
    client.execute_command("ACL", "SETUSER", "worker", *rules)
    url = redis_server.url.replace("//", "//worker:secret@")
    with Proxy(url) as proxy, consuming(proxy.url, lease_timeout=1) as silent:
        with pytest.raises(TimeoutError):
            silent.connection.drain_events(timeout=0.1)
        publish(redis_server.url, ["job"])
        silent.fill(1)
        proxy.blackhole()
        with consuming(url) as heir:
            assert heir.fill(1).payloads == ["job"]
        proxy.restore()
