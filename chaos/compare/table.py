"""Measures each cell in a process of its own, and prints the table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

from rich.console import Console
from rich.table import Table

from chaos.compare import scenarios
from chaos.compare.stage import Stage, open_stage

Scenario = Callable[[Stage], str]

QUEUES = {
    "celery_resilience": "chaos.compare.on_resilience",
    "Hardened Celery": "chaos.compare.on_celery",
    "Dramatiq": "chaos.compare.on_dramatiq",
}
#: The cells of a round mostly wait, so they run at once.
ROUNDS: list[list[Scenario]] = [
    [scenarios.worker_killed, scenarios.worker_frozen],
    [scenarios.poison_job],
    [scenarios.outage],
    [scenarios.junk_message, scenarios.hard_timeout, scenarios.duplicates],
    [scenarios.delayed_backlog],
    [scenarios.hung_tenant],
]
#: These keep the processor busy, so their cells take turns.
BUSY = {scenarios.delayed_backlog}


def measure(scenario: Scenario, module: str) -> str:
    with open_stage(module) as stage:
        return scenario(stage)


def pick(names: Sequence[str]) -> list[list[Scenario]]:
    """The rounds, with only the named rows if any are named."""
    rounds = ([row for row in rows if not names or row.__name__ in names] for rows in ROUNDS)
    return [rows for rows in rounds if rows]


def row_names() -> list[str]:
    return [row.__name__ for row in chain.from_iterable(ROUNDS)]


def compare(names: Sequence[str] = ()) -> None:
    console, table = Console(), Table("On Redis, 4 jobs at once", *QUEUES, show_lines=True)
    console.print()
    for rows in pick(names):
        console.print(f"Measuring {', '.join(row.__name__ for row in rows)}", highlight=False)
        at_once = 1 if BUSY & set(rows) else len(rows) * len(QUEUES)
        with ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
            cells = [[pool.submit(measure, row, each) for each in QUEUES.values()] for row in rows]
            for row, results in zip(rows, cells, strict=True):
                table.add_row(row.__doc__, *(result.result() for result in results))
    console.print(table)
