"""Costs that must not grow with the backlog, or with the number of tenants."""

import time

from benchmarks.contenders import RESILIENT
from benchmarks.draining import compare
from benchmarks.report import note, table, verdict
from benchmarks.rig import Rig, open_rig
from benchmarks.scenarios.memory import FLAT_MIB
from benchmarks.suite import Options, scenario

#: What counts as unchanged, given the noise between runs.
UNCHANGED = 0.9


@scenario
def partitions(options: Options) -> None:
    """10,000 partitions against 10"""
    many = RESILIENT.but("10,000 partitions", partitions=10_000)
    compare(options, 10_000, many, {RESILIENT.but("10 partitions", partitions=10): UNCHANGED})


@scenario
def backlog(options: Options) -> None:
    """The same jobs at the head of a queue ten times as long"""
    long = RESILIENT.but("Ten times the backlog", backlog=10)
    compare(options, 10_000, long, {RESILIENT.but("The usual backlog"): UNCHANGED})


@scenario
def open_breaker(options: Options) -> None:
    """Jobs that wait on an open breaker"""
    few, many, seconds = options.jobs(1000), options.jobs(100_000), options.seconds(5)
    with open_rig(RESILIENT.but(outcome="outage")) as rig:
        rig.fill(range(few))
        rig.start_worker()
        rig.finish(few)
        before = _watch(rig, seconds)
        rig.fill(range(few, many))
        rig.finish(many)
        after = _watch(rig, seconds)
        calls = rig.runs()
    limits = {name: value + FLAT_MIB for name, value in before.items() if "MiB" in name}
    limits["Redis commands/s"] = before["Redis commands/s"] * 1.25
    rows = []
    for name in before:
        limit = limits.get(name)
        target = verdict(f"at most {limit:.1f}", after[name] <= limit) if limit else ""
        rows.append([name, f"{before[name]:.1f}", f"{after[name]:.1f}", target])
    note(
        f"One run, watched for {seconds:g} s at each size. Commands include those inside scripts."
        f" The failing provider was called {calls} times."
    )
    table(["Figure", f"{few:,} waiting", f"{many:,} waiting", "Target"], rows)


def _watch(rig: Rig, seconds: float) -> dict[str, float]:
    def commands() -> int:
        return rig.redis.info("stats")["total_commands_processed"]

    time.sleep(1)  # for the last acknowledgements and counts
    cpu, start = rig.redis_cpu_seconds(), commands()
    time.sleep(seconds)
    count, cpu = commands() - start - 1, rig.redis_cpu_seconds() - cpu
    resident = rig.resident_mib()
    return {
        "Main process, MiB": resident["main"],
        "Largest child, MiB": resident["child"],
        "Redis commands/s": count / seconds,
        "Redis CPU, % of a core": cpu / seconds * 100,
    }
