"""What each kind of job costs Redis, and how far that takes one server."""

import time
from dataclasses import dataclass

from benchmarks.contenders import MUTATING, RESILIENT, Contender
from benchmarks.report import note, table
from benchmarks.rig import open_rig
from benchmarks.suite import Options, scenario

DAY = 24 * 3600
GIB = 2**30
#: What one store may use: Redis runs commands on one core, and needs room for peaks.
CORE_SHARE, STORE_GIB = 0.5, 64
OUTAGE_SECONDS, LETTER_SHARE = 600, 0.001

KINDS = {
    "Job": RESILIENT,
    "Job with a key": MUTATING,
    "Job parked by an open breaker": RESILIENT.but(outcome="outage"),
    "Job that becomes a letter": RESILIENT.but(outcome="bug"),
}


@dataclass(frozen=True)
class Cost:
    """For one job, from its publish on, in seconds and bytes."""

    cpu_in_bulk: float
    cpu_alone: float
    queued_bytes: float
    kept_bytes: float


@scenario
def sizing(options: Options) -> None:
    """Redis CPU and memory, as broker and store"""
    jobs = options.jobs(1500)
    costs = {kind: _measure(contender, jobs) for kind, contender in KINDS.items()}
    note(
        f"One run of {jobs:,} jobs each way, with persistence off. CPU includes the publish."
        " Jobs that arrive one by one, 2 ms apart, cannot share a round trip."
    )
    table(
        ["Kind", "µs, from a full queue", "µs, one by one", "Bytes while queued", "Bytes kept"],
        [
            [kind, *(f"{round(value):,}" for value in figures)]
            for kind, c in costs.items()
            for figures in [(c.cpu_in_bulk * 1e6, c.cpu_alone * 1e6, c.queued_bytes, c.kept_bytes)]
        ],
    )
    _extrapolate(*costs.values())


def _measure(contender: Contender, jobs: int) -> Cost:
    with open_rig(contender) as rig:
        start = rig.redis_cpu_seconds()
        rig.send(range(jobs))
        queued = rig.redis.memory_usage(contender.workload.queue_names[0], samples=0)
        rig.start_worker()
        rig.finish(jobs)
        in_bulk = rig.redis_cpu_seconds() - start

        # Redis now holds its scripts, so what it gains from here is the jobs'.
        time.sleep(0.5)
        warm, start = rig.redis_bytes(), rig.redis_cpu_seconds()
        rig.send(range(jobs, 2 * jobs), lambda: 0.002)
        rig.finish(2 * jobs)
        alone = rig.redis_cpu_seconds() - start
        time.sleep(0.5)
        kept = max(rig.redis_bytes() - warm, 0)
    return Cost(in_bulk / jobs, alone / jobs, queued / jobs, kept / jobs)


def _extrapolate(job: Cost, keyed: Cost, parked: Cost, letter: Cost) -> None:
    note(
        "**An extrapolation, not a measurement.** It multiplies the costs above, for an even load"
        " and small arguments. Cores range from a full queue to one by one. Keys last a day."
        f" Letters are a day's worth at {LETTER_SHARE:.1%} of jobs."
    )
    rows = []
    for daily in (10**6, 10**7, 10**8, 10**9):
        rate = daily / DAY
        cores = [f"{rate * c.cpu_in_bulk:.3f} to {rate * c.cpu_alone:.3f}" for c in (job, keyed)]
        stored = (
            daily * keyed.kept_bytes,
            rate * OUTAGE_SECONDS * parked.kept_bytes,
            daily * LETTER_SHARE * letter.kept_bytes,
        )
        rows.append([f"{daily:,}", f"{rate:,.0f}", *cores, *(f"{b / GIB:,.2f}" for b in stored)])
    header = ["Jobs a day", "A second", "Cores, no keys", "Cores, all keyed", "GiB of keys"]
    table([*header, f"GiB for a {OUTAGE_SECONDS // 60} min outage", "GiB of letters"], rows)

    def by_cpu(cost: Cost) -> str:
        low, high = sorted(CORE_SHARE * DAY / cpu for cpu in (cost.cpu_alone, cost.cpu_in_bulk))
        return f"{low / 1e6:,.0f} to {high / 1e6:,.0f} million"

    note(
        f"Given {CORE_SHARE:.0%} of a core and {STORE_GIB} GiB, one store runs out of CPU at"
        f" {by_cpu(job)} jobs a day without keys, or {by_cpu(keyed)} with them. It runs out of"
        f" memory at {STORE_GIB * GIB / keyed.kept_bytes / 1e6:,.0f} million keys. A namespace"
        " lives on one Redis node, so past that, split the app into namespaces."
    )
