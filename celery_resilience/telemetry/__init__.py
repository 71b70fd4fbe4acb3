"""Listeners on the lifecycle signals. They report and never decide."""


def connect() -> None:
    """Called by each `install`."""
