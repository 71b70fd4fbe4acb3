"""While the store is down, a worker keeps to its last known share of each fleet-wide limit."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from celery_resilience.tasks.plan import Plan


class Shares:
    def __init__(self) -> None:
        #: The limited circuits whose jobs this worker takes.
        self.circuits: list[str] = []
        self._places: dict[str, Sequence[int]] = {}
        self._paused: set[bytes] = set()
        self._next_turn: dict[str, float] = {}

    def update(self, places: Sequence[Sequence[int]], paused_lanes: Iterable[bytes]) -> None:
        """For each circuit: this worker's rank, and how many workers share the circuit."""
        self._places = dict(zip(self.circuits, places, strict=False))
        self._paused = set(paused_lanes)

    def admit(self, plan: Plan, request: Any, running: Iterable[Any]) -> bool:
        """Whether `request` may start beside the `running` requests of its circuit."""
        gate, others = plan.gate, list(running)
        if plan.circuit not in self._places:
            return False
        rank, workers = self._places[plan.circuit]

        def share(limit: int) -> int:
            return limit // workers + (rank < limit % workers)

        if "max_in_flight" in gate and len(others) >= share(gate["max_in_flight"]):
            return False
        if plan.partition:
            partition = request.partition()
            if partition is None or f"{plan.circuit}|{partition}".encode() in self._paused:
                return False
            if sum(o.partition() == partition for o in others) >= share(gate["per_partition"]):
                return False
        if "interval" in gate:
            now = time.monotonic()
            if now < self._next_turn.get(plan.circuit, 0):
                return False
            self._next_turn[plan.circuit] = now + workers * gate["interval"] / 1000
        return True
