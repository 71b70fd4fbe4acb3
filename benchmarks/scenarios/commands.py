"""What an operator waits for."""

import subprocess
import time

from benchmarks.contenders import CELERY, RESILIENT, ROOT
from benchmarks.report import note, table
from benchmarks.rig import open_rig
from benchmarks.suite import Options, scenario
from harness.process import child_env
from harness.worker import CELERY as CELERY_COMMAND

LETTERS = 50


@scenario
def cli(options: Options) -> None:
    """Commands, from start to exit"""
    commands = {
        "`celery --version`": ["--version"],
        "`celery report`, plain app": ["-A", CELERY.module, "report"],
        "`celery dlq list`": ["-A", RESILIENT.module, "dlq", "list"],
        "`celery resilience status`": ["-A", RESILIENT.module, "resilience", "status"],
    }
    with open_rig(RESILIENT.but(outcome="bug")) as rig:
        rig.fill(range(LETTERS))
        rig.start_worker()
        rig.finish(LETTERS)

        def measure(name: str) -> dict[str, float]:
            command, env = [*CELERY_COMMAND, *commands[name]], child_env(rig.env)
            start = time.perf_counter()
            done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{name} failed:\n{done.stderr}")
            return {"ms": (time.perf_counter() - start) * 1000}

        results = options.interleave(commands, measure)
    bare = results["`celery --version`"].median("ms")
    note(f"With one worker running, and {LETTERS} letters.")
    table(
        ["Command", "ms", "Over the bare command"],
        [[name, s.spread("ms"), f"{s.median('ms') - bare:+.0f}"] for name, s in results.items()],
    )


@scenario
def letters(options: Options) -> None:
    """Working through dead letters"""
    # It imports the library, which no later producer may inherit. So this scenario is the last.
    from benchmarks.letters import SIZES, run

    # With under 10,000 letters, its filters match nothing.
    run([max(options.jobs(size), 10_000 * n) for n, size in enumerate(SIZES, 1)])
