"""What the parts of one worker's main process share."""

import logging
from collections.abc import Callable
from itertools import count
from secrets import token_hex
from typing import Any

from celery.worker import state

from celery_resilience.runtime import runtime_of
from celery_resilience.tasks.job import Delivery
from celery_resilience.worker.acks import Acks
from celery_resilience.worker.heartbeat import Heartbeat
from celery_resilience.worker.scheduler import Scheduler
from celery_resilience.worker.shares import Shares
from celery_resilience.worker.time_limits import pool_kind

logger = logging.getLogger(__name__)


class Host:
    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.runtime = runtime_of(worker.app)
        self.pool = pool_kind(worker.pool_cls)
        self.scheduler = Scheduler(self.runtime)
        self.shares = Shares()
        #: Set where the transport does not batch them, and the pool lets us.
        self.acks: Acks | None = None
        self._id = token_hex(6)
        self.heartbeat = Heartbeat(self.runtime, self._id, self.shares)
        self._runs = count()

    def new_token(self) -> str:
        return f"{self._id}:{next(self._runs)}"

    def route_of(self, message: Any) -> tuple[str, str]:
        """Back to the one queue that it came from, even if its exchange feeds several."""
        info = message.delivery_info or {}
        exchange, routing_key = info.get("exchange") or "", info.get("routing_key") or ""
        if not exchange and routing_key:
            return "", routing_key
        name = info.get("queue") or self._queue_of_consumer(info.get("consumer_tag"))
        queue = self.runtime.app.amqp.queues.get(name)
        # A broadcast queue goes away with its worker.
        return ("", name) if queue and not queue.auto_delete else (exchange, routing_key)

    def delivery_of(self, message: Any) -> Delivery:
        """For a message that never became a request."""
        return Delivery(
            self.new_token(),
            message.body,
            message.content_type,
            message.content_encoding,
            message.headers if isinstance(message.headers, dict) else {},
            message.properties,
            self.route_of(message),
            decompressed=not message.errors,
            by_exchange=bool((message.delivery_info or {}).get("exchange")),
        )

    def vital(self, loop: Callable[..., Any], name: str) -> Callable[..., Any]:
        """`loop`, made to take the worker down with it: without it, jobs would wait for ever."""

        def run(*args: Any) -> Any:
            try:
                return loop(*args)
            except BaseException:
                logger.critical("The %s has died, so this worker exits", name, exc_info=True)
                state.should_stop = 1

        return run

    def _queue_of_consumer(self, tag: str | None) -> str:
        consumer = self.worker.consumer.task_consumer
        tags = consumer._active_tags if consumer else {}
        return next((queue for queue, active in tags.items() if active == tag), "")
