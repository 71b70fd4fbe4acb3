"""The store on one server: over TLS, on a socket, under a prefix, on Valkey, and shared."""

import shutil
import ssl
import tempfile
import traceback

import pytest
from celery import Celery

from celery_resilience import ConfigurationError, DeadLetters, StoreUnavailable, install
from harness import RedisServer, wait_for
from harness.fixtures import require
from tests.apps import pause, waiting
from tests.stores.shop import leave_state, open_shop, tour, use_state

PASSWORD = "p@ss/w:rd;%#? 1"


@pytest.fixture(scope="module")
def secure():
    with RedisServer(tls=True, password=PASSWORD) as server:
        yield server


def test_tls_in_the_brokers_url(tmp_path, secure):
    with open_shop(tmp_path, secure.url) as shop:
        tour(shop)


def test_tls_in_broker_use_ssl(tmp_path, secure):
    tls = {"ssl_cert_reqs": int(ssl.CERT_REQUIRED), "ssl_ca_certs": str(secure.certificate)}
    url = secure.url.partition("?")[0].replace("rediss://", "redis://")
    with open_shop(tmp_path, url, conf={"broker_use_ssl": tls}) as shop:
        tour(shop)


def test_tls_to_a_separate_store(tmp_path, redis_server, secure):
    with open_shop(tmp_path, redis_server.url, store_url=secure.url) as shop:
        tour(shop)
    assert not redis_server.client().keys("resilience:*")


def letters_at(store_url):
    app = Celery("shop", set_as_current=False)
    install(app, store_url=store_url)
    return DeadLetters(app).count()


@pytest.mark.parametrize("query", ["", "?ssl_cert_reqs=required", "?ssl_cert_reqs=CERT_REQUIRED"])
def test_an_unknown_certificate_is_refused(secure, query):
    with pytest.raises(StoreUnavailable, match="certificate verify failed") as caught:
        letters_at(secure.url.partition("?")[0] + query)
    assert "w%3Ard" not in str(caught.value) and "w:rd" not in str(caught.value)


@pytest.mark.parametrize("spelling", ["none", "CERT_NONE"])
def test_the_certificate_check_can_be_turned_off(secure, spelling):
    assert letters_at(f"{secure.url.partition('?')[0]}?ssl_cert_reqs={spelling}") == 0


def test_a_broker_that_checks_no_certificate_still_serves_as_the_store(secure):
    app = Celery("shop", broker=secure.url.partition("?")[0], set_as_current=False)
    install(app)
    assert DeadLetters(app).count() == 0


def test_a_wrong_password_is_named(secure):
    with pytest.raises(StoreUnavailable, match="password"):
        letters_at(secure.url.replace("p%40ss", "other"))


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1:1/0",
        "redis://127.0.0.1:1/zero",
        "rediss://127.0.0.1:1?ssl_cert_reqs=yes",
    ],
)
def test_a_url_that_cannot_be_read_is_explained_and_not_quoted(url):
    with pytest.raises(ConfigurationError, match="cannot read the store's URL") as caught:
        letters_at(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_unix_socket(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has to be short
        path = f"{short}/redis.sock"
        url = f"redis+socket://{path}?virtual_host=2"
        with RedisServer(config={"unixsocket": path}) as server, open_shop(tmp_path, url) as shop:
            tour(shop)
            assert list(server.client().info("keyspace")) == ["db2"]


def test_every_key_starts_with_the_global_keyprefix(tmp_path, redis_server):
    conf = {"broker_transport_options": {"global_keyprefix": "eu:"}}
    with open_shop(tmp_path, redis_server.url, conf=conf) as shop:
        name = leave_state(shop)
        assert {key[:3] for key in redis_server.client().scan_iter()} == {b"eu:"}
        use_state(shop, name)


def test_valkey_as_broker_and_store(tmp_path):
    require(shutil.which("valkey-server"), "valkey-server")
    with RedisServer(binary="valkey-server") as server, open_shop(tmp_path, server.url) as shop:
        tour(shop)
        assert server.client().info("server")["server_name"] == "valkey"


def test_two_apps_on_one_redis_never_see_each_others_state(tmp_path, redis_server):
    """Their tasks and dependencies have the same names, and one namespace begins the other."""
    with (
        open_shop(tmp_path / "a", redis_server.url, namespace="shop", queue="a") as one,
        open_shop(tmp_path / "b", redis_server.url, namespace="shop:eu", queue="b") as other,
    ):
        name = leave_state(one)
        pause(one, "api")
        one.module.flaky.delay("held")
        wait_for(lambda: waiting(one, "api") == 1)

        assert DeadLetters(other.app).count() == 0 and waiting(other, "api") == 0
        other.module.charge.delay(name)
        other.ledger.wait("charged", name=name)
        tour(other)
        assert waiting(one, "api") == 1

        pause(one, "api", paused=False)
        one.ledger.wait("done", name="held")
        use_state(one, name)
        assert not other.ledger.count(name="held")
