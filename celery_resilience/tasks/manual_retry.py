"""`self.retry`, with Celery's meaning, for a job that waits in the store."""

import time
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from celery import exceptions as celery
from celery.utils.saferepr import saferepr
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization

from celery_resilience.store.envelope import Envelope
from celery_resilience.tasks.run import RequestedRetry, Run


def request_retry(
    run: Run,
    args: Any,
    kwargs: Any,
    exc: BaseException | None,
    eta: datetime | str | None,
    countdown: float | None,
    max_retries: int | None,
    options: dict[str, Any],
) -> celery.Retry:
    """Note that the task wants a retry, which is stored when its body has ended."""
    task = run.plan.task
    limit = task.max_retries if max_retries is None else max_retries
    if limit is not None and run.job.attempt > limit:
        # Celery's own text would quote the arguments.
        run.last_straw = exc or task.MaxRetriesExceededError(
            f"Can't retry {task.name}[{run.job.task_id}]",
            task_args=run.job.args,
            task_kwargs=run.job.kwargs,
        )
        raise run.last_straw
    if countdown is None:
        countdown = _timestamp(task, eta) - time.time() if eta else task.default_retry_delay

    envelope = _with_options(run, run.job.envelope, options)
    if args is not None or kwargs is not None:
        envelope = _with_arguments(run, envelope, args, kwargs, options)
        # With other arguments the provider would see another key.
        run.admission.doubts = dict.fromkeys(run.admission.doubts, 0)
    run.job.envelope = envelope
    signal = celery.Retry(exc=exc, when=countdown)
    run.requested_retry = RequestedRetry(signal, exc, float(countdown))
    return signal


def _timestamp(task: Any, moment: datetime | str) -> float:
    return float(maybe_make_aware(maybe_iso8601(moment), task.app.timezone).timestamp())


def _with_options(run: Run, envelope: Envelope, options: dict[str, Any]) -> Envelope:
    task = run.plan.task
    headers = {**envelope.headers, **(options.get("headers") or {})}
    if isinstance(nested := headers.get("headers"), dict):  # Sentry's copy hides the others
        headers["headers"] = {**nested, **(options.get("headers") or {})}
    if "time_limit" in options or "soft_time_limit" in options:
        headers["timelimit"] = [options.get("time_limit"), options.get("soft_time_limit")]
    if "expires" in options:
        expires = options["expires"]
        if isinstance(expires, int | float):
            expires = task.app.now() + timedelta(seconds=expires)
        headers["expires"] = expires.isoformat() if isinstance(expires, datetime) else expires
        run.job.delivery = run.job.delivery._replace(expires=expires and _timestamp(task, expires))
    envelope = replace(envelope, headers=headers)
    if "priority" in options:
        envelope.properties = {**envelope.properties, "priority": options["priority"]}
    if queue := options.get("queue"):
        envelope.exchange, envelope.routing_key = "", getattr(queue, "name", queue)
    elif exchange := options.get("exchange"):
        envelope.exchange = getattr(exchange, "name", exchange)
        envelope.routing_key = options.get("routing_key", envelope.routing_key)
    return envelope


def _with_arguments(
    run: Run, envelope: Envelope, args: Any, kwargs: Any, options: dict[str, Any]
) -> Envelope:
    assert run.plan.parameters is not None
    positional = run.plan.parameters.positional
    sent_args, sent_kwargs, canvas = run.job.decode()
    # What is given replaces what was sent for the same parameter, however that was spelt.
    if kwargs is None:
        kwargs = {k: v for k, v in sent_kwargs.items() if k not in positional[: len(args)]}
    elif args is None:
        kwargs, args = dict(kwargs), list(sent_args)
        for index, name in enumerate(positional[: len(args)]):
            args[index] = kwargs.pop(name, args[index])

    is_protocol_1 = isinstance(canvas, dict) and "task" in canvas
    payload = (
        {**canvas, "args": args, "kwargs": kwargs} if is_protocol_1 else (args, kwargs, canvas)
    )
    serializer = serialization.registry.type_to_name[envelope.content_type]
    body = serialization.dumps(payload, serializer)[2]
    headers = dict(envelope.headers)
    for name, sent, given in (("argsrepr", sent_args, args), ("kwargsrepr", sent_kwargs, kwargs)):
        # A text that the producer has masked stays as it is.
        unmasked = headers.get(name) in (saferepr(sent), saferepr(tuple(sent)))
        headers[name] = options.get(name) or (saferepr(given) if unmasked else headers.get(name))
    return replace(envelope, body=body.encode() if isinstance(body, str) else body, headers=headers)
