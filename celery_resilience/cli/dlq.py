"""The `dlq` command group."""

import click


@click.group()
def dlq() -> None:
    """Inspect and replay dead letters."""
