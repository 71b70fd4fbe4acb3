"""A scenario is a function marked `@scenario`. Its docstring is its heading."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.contenders import Contender
from benchmarks.report import Samples

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    runs: int = 3
    #: Multiplies every count of jobs, and every time spent watching.
    size: float = 1
    #: Parts of names. If there are any, drains leave out the other contenders.
    only: tuple[str, ...] = ()

    def jobs(self, usual: int) -> int:
        return max(round(usual * self.size), 50)

    def seconds(self, usual: float) -> float:
        return max(usual * self.size, 1)

    def includes(self, contender: Contender) -> bool:
        return not self.only or any(part.lower() in contender.name.lower() for part in self.only)

    def interleave(
        self, cases: Iterable[T], measure: Callable[[T], dict[str, float]]
    ) -> dict[T, Samples]:
        """Measure each case in turn, `runs` times over, so that all meet the same noise."""
        results = {case: Samples() for case in cases}
        for _ in range(self.runs):
            for case, samples in results.items():
                samples.add(measure(case))
        return results


Scenario = Callable[[Options], None]
SCENARIOS: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    SCENARIOS[function.__name__.replace("_", "-")] = function
    return function
