"""redis-py against a real server, and pymongo against a mock one."""

import struct

import pytest
import redis

from harness import RedisServer, wait_for

from .cases import Cases, check, domain, programmer, transient
from .loopback import BRIEF, HOST, PATIENT, drop, hang, untrusted

redis_case, mongo_case = Cases(), Cases()


@pytest.fixture(scope="module")
def server():
    with RedisServer(password="dummy") as running:
        yield running


@pytest.fixture
def net(net, server):
    net.server = server
    net.client = net.enter_context(server.client())
    net.callback(net.client.flushall)
    return net


def ping(url, **options):
    redis.Redis.from_url(url, **options).ping()


def configure(net, name, value):
    net.callback(net.client.config_set, name, net.client.config_get(name)[name])
    net.client.config_set(name, value)


@redis_case("redis", "Connection refused", transient("connect_failed"))
def refused(library, net):
    ping(f"redis://{HOST}:{net.closed_port()}")


@redis_case("redis", "Untrusted certificate", programmer("bad_certificate"))
def certificate(library, net):
    ping(f"rediss://{HOST}:{net.tcp(untrusted)}")


@redis_case("redis", "No reply", transient("timeout"))
def no_reply(library, net):
    ping(f"redis://{HOST}:{net.tcp(hang)}", socket_timeout=BRIEF)


@redis_case("redis", "Connection closed", transient("connection_lost"))
def closed(library, net):
    ping(f"redis://{HOST}:{net.tcp(lambda conn: conn.recv(65536))}")


@redis_case("redis", "Wrong password", programmer("bad_credentials"))
def wrong_password(library, net):
    ping(f"redis://:wrong@{HOST}:{net.server.port}")


@redis_case("redis", "Write to a replica", transient("read_only_error"))
def replica(library, net):
    net.client.replicaof(HOST, net.closed_port())
    net.callback(net.client.replicaof, "NO", "ONE")
    net.client.set("key", 1)


@redis_case("redis", "Memory full", transient("out_of_memory_error"))
def memory_full(library, net):
    configure(net, "maxmemory", 1)
    net.client.set("key", 1)


@redis_case("redis", "Too few replicas", transient("redis_noreplicas"))
def few_replicas(library, net):
    configure(net, "min-replicas-to-write", 1)
    net.client.set("key", 1)


@redis_case("redis", "Too few replicas, in a pipeline", transient("redis_noreplicas"))
def few_replicas_in_pipeline(library, net):
    configure(net, "min-replicas-to-write", 1)
    net.client.pipeline().set("key", 1).execute()


@redis_case("redis", "Watched key changed", transient("watch_error", contention=True))
def watched(library, net):
    with net.client.pipeline() as pipeline:
        pipeline.watch("key")
        net.client.set("key", 1)
        pipeline.multi()
        pipeline.set("key", 2).execute()


@redis_case("redis", "Lock is taken", transient("lock_taken", contention=True))
def lock_taken(library, net):
    with net.client.lock("lock"), net.client.lock("lock", blocking=False):
        pass


@redis_case("redis", "Wrong type", programmer("response_error"))
def wrong_type(library, net):
    net.client.set("key", 1)
    net.client.lpush("key", 1)


@redis_case.each()
def test_redis(case, library, net):
    check(case, library, net)


def mongo_server(net, on_insert):
    """`on_insert` is the document to answer with, or what to do with the connection."""
    import bson

    hello = {"ok": 1, "ismaster": True, "minWireVersion": 0, "maxWireVersion": 21}

    def handle(conn):
        with conn.makefile("rb") as stream:
            while header := stream.read(16):
                length, request_id, _, opcode = struct.unpack("<iiii", header)
                is_insert = b"insert" in stream.read(length - 16)
                if is_insert and callable(on_insert):
                    on_insert(conn)
                    return
                # OP_MSG answers OP_MSG, and OP_REPLY answers the OP_QUERY of a handshake.
                opcode, start = (2013, bytes(5)) if opcode == 2013 else (1, bytes(16) + b"\1\0\0\0")
                body = start + bson.encode(on_insert if is_insert else hello)
                conn.sendall(struct.pack("<iiii", 16 + len(body), 0, request_id, opcode) + body)

    return net.tcp(handle)


def orders(net, port, **options):
    import pymongo

    options = {"serverSelectionTimeoutMS": PATIENT * 1000, "directConnection": True, **options}
    return net.enter_context(pymongo.MongoClient(HOST, port, **options)).shop.orders


@mongo_case("pymongo", "Connection refused", transient("connect_failed"))
def mongo_refused(library, net):
    orders(net, net.closed_port(), serverSelectionTimeoutMS=10).insert_one({})


@mongo_case("pymongo", "Untrusted certificate", programmer("bad_certificate"))
def mongo_certificate(library, net):
    collection = orders(net, net.tcp(untrusted), tls=True, serverSelectionTimeoutMS=10)
    client = collection.database.client
    wait_for(
        lambda: any(s.error for s in client.topology_description.server_descriptions().values())
    )
    collection.insert_one({})


@mongo_case("pymongo", "No reply", transient("timeout"))
def mongo_silent(library, net):
    orders(net, mongo_server(net, hang), socketTimeoutMS=BRIEF * 1000).insert_one({})


def command_error(code, *labels):
    return {"ok": 0, "code": code, "errmsg": "No.", "errorLabels": list(labels)}


def write_error(code):
    return {"ok": 1, "n": 0, "writeErrors": [{"index": 0, "code": code, "errmsg": "No."}]}


SLOW_REPLICAS = {"code": 64, "errmsg": "No.", "errInfo": {"wtimeout": True}}
for event, answer, expected in [
    ("Closed after the request", drop, transient("connection_lost")),
    ("Not the primary", command_error(10107), transient("not_primary_error")),
    (
        "Write conflict",
        command_error(112, "TransientTransactionError"),
        transient("mongo_112", contention=True),
    ),
    ("Time limit", command_error(50), transient("mongo_50")),
    ("Write concern timeout", {"ok": 1, "writeConcernError": SLOW_REPLICAS}, transient("mongo_64")),
    ("Duplicate key", write_error(11000), domain("mongo_11000")),
    ("Not authorized", command_error(13), programmer("mongo_13")),
]:
    mongo_case("pymongo", event, expected)(
        lambda library, net, answer=answer: orders(net, mongo_server(net, answer)).insert_one({})
    )


@mongo_case("pymongo", "Duplicate key in a bulk write", domain("mongo_11000"))
def mongo_bulk(library, net):
    orders(net, mongo_server(net, write_error(11000))).insert_many([{}, {}])


@mongo_case.each()
def test_mongo(case, library, net):
    check(case, library, net)
