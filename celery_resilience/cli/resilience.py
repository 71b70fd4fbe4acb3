"""The `resilience` command group."""

import click

from celery_resilience.cli.resilience_pause import pause, resume
from celery_resilience.cli.resilience_status import status
from celery_resilience.cli.resilience_workers import health, worker, workers
from celery_resilience.cli.terminal import AppGroup


@click.group(cls=AppGroup, commands=[worker, workers, health, status, pause, resume])
def resilience() -> None:
    """Run and operate bulkheads."""
