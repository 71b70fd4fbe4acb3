"""The private names of kombu, Celery and redis-py that the transport relies on."""

import inspect
import weakref

import kombu
import pytest
import redis
from billiard.pool import ApplyResult
from celery.concurrency import prefork
from celery.worker import state
from celery.worker.request import Request, create_request_cls
from kombu.asynchronous import Hub
from kombu.transport import redis as kombu_redis
from kombu.transport import virtual

Channel = kombu_redis.Channel


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (Channel._put, "self queue message kwargs"),
        (Channel._queue_bind, "self exchange routing_key pattern queue"),
        (Channel._create_client, "self asynchronous"),
        (Channel._get_pool, "self asynchronous"),
        (kombu_redis.SentinelChannel._get_pool, "self asynchronous"),
        (Channel._q_for_pri, "self queue pri"),
        (Channel._get_message_priority, "self message reverse"),
        (kombu.Connection._info, "self resolve"),
        (kombu.Connection.__eqhash__, "self"),
        (kombu_redis.MultiChannelPoller.get, "self callback timeout"),
        (kombu_redis.MultiChannelPoller.handle_event, "self fileno event"),
        (prefork._run_ready_callbacks, "hub"),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_a_channels_state(redis_server):
    with kombu.Connection(redis_server.url) as connection:
        channel, cycle = connection.default_channel, connection.transport.cycle
        fanout = kombu.Queue("all", kombu.Exchange("all", "fanout"))
        connection.Consumer([kombu.Queue("q", expires=5), fanout]).consume()
        assert channel._active_queues == ["q", "all"]
        assert "all" in channel._fanout_queues
        assert channel._expires == {"q": 5000}
        assert channel._pool is channel.pool
        assert channel._q_for_pri("q", 3) == "q" + channel._q_for_pri("", 3)
        assert (channel._closing, channel._in_listen) == (False, False)
        assert channel.qos._delivered == {}
        assert cycle._channels == {channel}

        hub = Hub()
        connection.register_with_event_loop(hub)
        (tick,) = hub.on_tick
        tick()
        assert channel._in_listen
        assert len(cycle._fd_to_chan) == 2
        assert cycle._fd_to_chan.keys() == hub.readers.keys()
        callback = hub.call_soon(list)
        assert hub._ready == {callback}
        hub.close()


def test_batches_reach_put_by_keyword():
    assert "_publish_batch=self" in inspect.getsource(kombu_redis.PublishBatch.publish)


def test_a_virtual_message_adds_only_its_raw_envelope():
    payload = {"properties": {"delivery_tag": "tag"}}
    assert vars(virtual.Message(payload)).keys() - vars(kombu.Message()).keys() == {"_raw"}


def test_a_request_shows_how_far_it_got():
    assert (Request._apply_result, Request._already_cancelled) == (None, False)
    assert "self._apply_result = maybe(ref, result)" in inspect.getsource(create_request_cls)
    assert "self._already_cancelled = True" in inspect.getsource(Request._announce_cancelled)
    assert "ApplyResult(" in inspect.getsource(prefork.AsynPool.apply_async)
    assert ApplyResult.__weakref__


def test_the_workers_sets_expose_their_references():
    for requests in (state.reserved_requests, state.scheduled_requests, state.active_requests):
        assert isinstance(requests, weakref.WeakSet)
        assert isinstance(requests.data, set)


def test_a_redis_connection_exposes_its_socket(redis_server):
    connection = redis.ConnectionPool.from_url(redis_server.url).make_connection()
    assert connection._sock is None
    connection.connect()
    assert connection._sock.fileno() > 0
    connection.disconnect()
    assert connection._sock is None
