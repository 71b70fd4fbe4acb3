"""The `resilience` command group."""

import click

from celery_resilience.cli.resilience_checks import doctor, lint
from celery_resilience.cli.resilience_metrics import metrics
from celery_resilience.cli.resilience_pause import pause, resume
from celery_resilience.cli.resilience_plan import plan
from celery_resilience.cli.resilience_status import status
from celery_resilience.cli.resilience_workers import health, worker, workers
from celery_resilience.cli.terminal import AppGroup

_COMMANDS = [worker, workers, status, pause, resume, plan, doctor, health, metrics, lint]


@click.group(cls=AppGroup, commands=_COMMANDS)
def resilience() -> None:
    """Run and operate bulkheads."""
