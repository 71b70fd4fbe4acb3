"""The `resilience` command group."""

import click


@click.group()
def resilience() -> None:
    """Run and operate bulkheads."""
