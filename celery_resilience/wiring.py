"""`install`: hooks the plugin into an app."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from celery.utils.imports import symbol_by_name

from celery_resilience import telemetry
from celery_resilience.errors import ConfigurationError
from celery_resilience.policy.retry import Budget, RetryPolicy
from celery_resilience.routing import ResilientAMQP
from celery_resilience.runtime import Runtime
from celery_resilience.settings import Classifier, Dependency, Settings
from celery_resilience.tasks.declaration import installed_runtimes
from celery_resilience.units import Duration
from celery_resilience.worker.steps import ConsumerStep, WorkerStep


class InstallOptions(TypedDict, total=False):
    dependencies: Sequence[Dependency]
    store_url: str | None
    store_options: dict[str, Any]
    namespace: str | None
    budget: Budget | None
    policy: RetryPolicy | None
    classifiers: Sequence[Classifier]
    key_ttl: Duration
    unregistered_grace: Duration
    capture_all: bool
    redis_transport: bool
    release: str | None


def install(app: Any, **options: Unpack[InstallOptions]) -> None:
    """Wire `app` for resilient tasks. Nothing connects yet.

    Options win over those in `app.conf.resilience`, which is read on first use.
    """
    if hasattr(app, "resilience"):
        raise ConfigurationError("install(app) was called twice: give all options in one call")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "dependencies" in given:
        given["dependencies"] = Settings(dependencies=given["dependencies"]).dependencies
    Settings(**given)

    app.resilience = Runtime(app, given)
    installed_runtimes.add(app.resilience)
    base = symbol_by_name(app.amqp_cls)
    if not issubclass(ResilientAMQP, base):
        app.amqp_cls = type("AMQP", (ResilientAMQP, base), {})
    else:
        app.amqp_cls = ResilientAMQP
    vars(app).pop("amqp", None)
    app.steps["worker"].add(WorkerStep)
    app.steps["consumer"].add(ConsumerStep)
    telemetry.connect()
