"""Pins each private name of Celery that the worker's parts use, so that an upgrade fails here."""

import inspect
import weakref

from billiard import einfo
from celery import Celery
from celery.app import trace
from celery.backends.redis import RedisBackend
from celery.concurrency.asynpool import AsynPool
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.request import Request, create_request_cls
from kombu import Consumer as KombuConsumer
from kombu.message import Message


def test_a_request_keeps_its_parts_where_we_read_them():
    app = Celery(set_as_current=False)
    headers = {"id": "1", "task": "t", "eta": "2030-01-01T00:00:00Z", "expires": "2031-01-01"}
    message = Message(
        b'[[], {}, {"chain": [1]}]',
        content_type="application/json",
        content_encoding="utf-8",
        headers=headers,
        delivery_info={"redelivered": True},
    )
    request = Request(message, app=app, task=app.Task)
    assert request._message is message and request._task is app.Task
    assert (request._type, request._body) == ("t", message.body)
    assert (request._content_type, request._content_encoding) == ("application/json", "utf-8")
    assert (request._eta.year, request._expires.year) == (2030, 2031)
    assert request._delivery_info["redelivered"] and request._request_dict["id"] == "1"
    assert request._context.chain == [1]
    assert request._eventer is request._apply_result is None
    assert request._already_cancelled is request._already_revoked is False
    assert "exited" in str(request._worker_lost_info(SystemExit(1)).exception)
    assert "_announce_revoked(" in inspect.getsource(Request.revoked)
    assert list(inspect.signature(request._announce_revoked).parameters) == [
        "reason",
        "terminated",
        "signum",
        "expired",
    ]
    assert "return meta" in inspect.getsource(request._success_was_stored)


def test_celery_overrides_just_two_methods_of_a_request_class():
    class Pool:
        apply_async = None

    app = Celery(set_as_current=False)
    derived = create_request_cls(Request, app.Task, Pool, "host", None, app=app)
    assert derived.__module__ == Request.__module__
    assert {name for name in vars(derived) if name[0] != "_"} == {
        "execute_using_pool",
        "on_success",
    }


def test_the_consumer_reaches_its_hooks_through_the_instance():
    source = inspect.getsource(Consumer.create_task_handler)
    for hook in ("on_unknown_message", "on_unknown_task", "on_invalid_task", "on_decode_error"):
        assert f"self.{hook}" in source
    assert "self.strategies" in source


def test_the_fast_tracer_finds_its_tasks_in_localized():
    assert "_localized[:] = [\n        app._tasks," in inspect.getsource(
        trace.setup_worker_optimizations
    )
    assert "request.update(" in inspect.getsource(trace.fast_trace_task)


def test_active_requests_and_consumer_tags():
    assert isinstance(state.active_requests, weakref.WeakSet)
    assert isinstance(state.active_requests.data, set)
    assert KombuConsumer(None)._active_tags == {}


def test_billiard_copies_code_through_the_hook_that_we_cache():
    assert "self.f_code = self.Code(frame.f_code)" in inspect.getsource(einfo._Frame)
    assert einfo._Code(do_nothing.__code__).co_name == "do_nothing"


def do_nothing():
    pass


def test_the_prefork_pool_dispatches_as_our_tuning_assumes():
    source = inspect.getsource(AsynPool)
    for line in (
        "hub.on_tick.add(self.on_poll_start)",
        "hub.consolidate_callback = schedule_writes",
        "all_inqueues = self._all_inqueues",
        "active_writes = self._active_writes",
        "busy_workers = self._busy_workers",
        "job._payload = memoryview(header), memoryview(body), body_size",
        "job._write_to = proc",
        "self.on_timeout_set = on_timeout_set",
        "if not job._accepted:",
        "def on_job_process_down(self, job, pid_gone):",
        "while Hw < 4:",
        "while Bw < body_size:",
    ):
        assert line in source


def test_what_follows_a_body_goes_through_the_names_that_we_wrap():
    assert "FAILURE: self.handle_failure" in inspect.getsource(trace.TraceInfo.handle_error_state)
    assert "self._call_task_errbacks(" in inspect.getsource(RedisBackend.mark_as_failure)
    source = inspect.getsource(RedisBackend)
    for name in (
        "_chord_part_return_script",
        "_chord_claim_extend_script",
        "_chord_cleanup_script",
    ):
        assert f"def {name}(" in source
