"""The benchmark runs, and notices jobs that did not. Its timings are never asserted."""

import subprocess
import sys

import pytest

from benchmarks.contenders import RESILIENT, ROOT
from benchmarks.draining import drain
from benchmarks.rig import open_rig


def test_a_drain_counts_its_jobs():
    with open_rig(RESILIENT) as rig:
        drain(rig, 50)
        assert sorted(number for number, _ in rig.entries()) == list(range(50))

        rig.fill(range(1))  # a repeat must not pass for the job that never came
        with pytest.raises(RuntimeError, match="2 jobs did not run 1 times"):
            rig.finish(51)


def test_the_command_prints_a_row_for_each_contender():
    command = [sys.executable, "-m", "benchmarks", "mutating", "--runs=1", "--size=0.01"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "50 jobs." in output
    assert "| MutatingTask " in output
    assert "| Celery, lock and breaker " in output
