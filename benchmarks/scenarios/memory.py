"""A worker's resident memory."""

from benchmarks.contenders import CELERY, RESILIENT, Contender
from benchmarks.report import note, table, verdict
from benchmarks.rig import open_rig
from benchmarks.suite import Options, scenario

PROCESSES = {"main": "Main", "child": "Largest child"}
STAGES = 10
FLAT_MIB = 2


@scenario
def memory(options: Options) -> None:
    """Worker memory"""
    jobs = options.jobs(2000)

    def measure(contender: Contender) -> dict[str, float]:
        with open_rig(contender) as rig:
            rig.fill(range(jobs))
            rig.start_worker()
            rig.finish(jobs)
            return rig.resident_mib()

    ours, celery = options.interleave([RESILIENT, CELERY], measure).values()
    rows = []
    for part, name in PROCESSES.items():
        extra = ours.median(part) - celery.median(part)
        target = verdict("within 20 MiB", extra <= 20)
        rows.append([name, ours.spread(part, 1), celery.spread(part, 1), f"{extra:+.1f}", target])
    note(f"Resident MiB after {jobs:,} jobs.")
    table(["Process", RESILIENT.name, CELERY.name, "Difference", "Target"], rows)


@scenario
def soak(options: Options) -> None:
    """Worker memory over a long run"""
    step = options.jobs(500_000 // STAGES)
    sizes = {}
    with open_rig(RESILIENT) as rig:
        for done in range(step, step * STAGES + 1, step):
            rig.fill(range(done - step, done))
            if not sizes:
                rig.start_worker()
            rig.wait_for(done)
            sizes[done] = rig.resident_mib()
        rig.finish(step * STAGES)
    shown = [step, step * STAGES // 2, step * STAGES]
    rows = []
    for part, name in PROCESSES.items():
        growth = max(size[part] for size in sizes.values()) - sizes[step][part]
        target = verdict(f"under {FLAT_MIB} MiB", growth < FLAT_MIB)
        rows.append([name, *(f"{sizes[n][part]:.1f}" for n in shown), f"{growth:+.1f}", target])
    note(f"One run, in resident MiB. Growth is from the first to the highest of {STAGES} readings.")
    table(["Process", *(f"After {n:,}" for n in shown), "Growth", "Target"], rows)
