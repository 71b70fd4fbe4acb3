"""Logging while the store is down, in eager mode, and under the app's own logging set-up."""

import logging

from celery import Celery

from celery_resilience import ResilientTask, install
from harness import Proxy, wait_for
from tests.apps import write
from tests.telemetry.shop import SOURCE, assert_no_canary, finish, records, send_secrets

ONLY_CELERY = """
    from logging.config import dictConfig
    from celery.signals import setup_logging

    @setup_logging.connect
    def only_celery(**_):
        dictConfig({"version": 1, "handlers": {"keep": {"()": Keep}},
                    "loggers": {"celery": {"handlers": ["keep"], "level": "INFO"}}})
"""


def test_an_outage_of_the_store_is_logged_once_and_not_for_each_job(project):
    with Proxy(project.redis.url) as proxy:
        project.env.update(STORE_URL=proxy.url, BACKEND_URL=project.redis.url)
        shop = write(project, SOURCE)
        project.worker(pool="threads", loglevel="WARNING")
        before = len(records(project))
        proxy.refuse()
        keyed = [shop.charge.delay(order, "fine") for order in range(5)]
        wait_for(lambda: records(project, logger="celery_resilience.state"))
        assert shop.fail.delay("fine").get(timeout=30)
        proxy.restore()
        for result in keyed:
            finish(project, result)
        told = [(r["level"], r["fields"].get("state")) for r in records(project)[before:]]
        assert told == [("ERROR", "down"), ("WARNING", "up")]


def test_celerys_masked_report_stays_if_our_logger_is_left_out(project):
    write(project, SOURCE + ONLY_CELERY)
    project.worker(pool="solo")
    result = finish(project, send_secrets(project, "bug"))
    (record,) = records(project, result, "celery.app.trace")
    assert "raised unexpected" in record["text"] and "in leak" in record["text"]
    assert_no_canary("".join(record["everything"] for record in records(project)))


def test_an_eager_failure_keeps_celerys_report_without_the_secret(caplog):
    app = Celery("eager", set_as_current=False)
    install(app)

    @app.task(base=ResilientTask, shared=False)
    def sign_in(user, password):
        raise TypeError(f"{user} gave {password}")

    secret = "a " + "canary"
    with caplog.at_level(logging.INFO):
        assert sign_in.apply(("ada", secret)).failed()
    assert "ada gave ***" in caplog.text
    assert_no_canary(caplog.text + repr([vars(record) for record in caplog.records]))
