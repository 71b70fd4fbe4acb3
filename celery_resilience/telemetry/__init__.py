"""Listeners on the lifecycle signals. They report and never decide."""


def connect() -> None:
    """Called by each `install`."""
    from celery_resilience.telemetry import celery_logs, logs, sentry, verdict

    # In this order, so that a Sentry event has neither its own log line nor the note in it.
    sentry.connect()
    logs.connect()
    celery_logs.connect()
    verdict.connect()
