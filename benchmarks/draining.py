"""Times a worker that empties a full queue."""

from benchmarks.contenders import Contender
from benchmarks.report import note, table, verdict
from benchmarks.rig import Rig, open_rig
from benchmarks.suite import Options
from harness import RabbitServer


def drain(rig: Rig, jobs: int, *, added_latency: float = 0) -> dict[str, float]:
    """Jobs a second, and microseconds of CPU a job.

    Start-up is left out: the clock runs from the first ledger entry to the last.
    """
    runs_per_job = rig.contender.workload.runs_per_job
    backlog = rig.contender.workload.backlog
    rig.fill(range(jobs * backlog))
    rig.start_worker(added_latency)
    rig.wait_for(1)
    cpu_before, runs_before = rig.cpu_seconds(), rig.runs()
    rig.wait_for(jobs * runs_per_job)
    cpu_after, runs_after = rig.cpu_seconds(), rig.runs()
    if backlog > 1:
        # Jobs run a little out of order, so the last timed ones may still be on their way.
        rig.wait_for(jobs, lambda: len({n for n, _ in rig.entries() if n < jobs}))
    rig.finish(jobs)
    times = sorted(time for _, time in rig.entries())[: jobs * runs_per_job]
    sampled_jobs = (runs_after - runs_before) / runs_per_job or float("nan")
    cpu = {part: (cpu_after[part] - cpu_before[part]) / sampled_jobs * 1e6 for part in cpu_after}
    rate = (len(times) - 1) / runs_per_job / (times[-1] - times[0])
    return {"rate": rate, "cpu": sum(cpu.values()), **cpu}


def compare(
    options: Options,
    usual_jobs: int,
    ours: Contender,
    rivals: dict[Contender, float | None],
    *,
    added_latency: float = 0,
    rabbit: RabbitServer | None = None,
    **workload: object,
) -> None:
    """Print one table. `rivals` maps each to the ratio that ours should reach, if there is one."""
    jobs = options.jobs(usual_jobs)

    def measure(contender: Contender) -> dict[str, float]:
        with open_rig(contender.but(**workload), rabbit) as rig:
            return drain(rig, jobs, added_latency=added_latency)

    results = options.interleave(filter(options.includes, [ours, *rivals]), measure)
    rows = []
    for contender, samples in results.items():
        ratio = target = ""
        if contender in rivals and ours in results:
            times = results[ours].median("rate") / samples.median("rate")
            ratio = f"{times:.2f}x"
            if goal := rivals[contender]:
                target = verdict(f"{goal:g}x", times >= goal)
        cpu = [samples.show(part) for part in ("main", "children", "redis", "cpu")]
        rows.append([contender.name, samples.spread("rate"), ratio, target, *cpu])
    note(f"{jobs:,} jobs. CPU is in µs a job.")
    cpu_columns = ["Main CPU", "Children", "Redis", "All"]
    table(["Contender", "Jobs/s", "Ours is", "Target", *cpu_columns], rows)
