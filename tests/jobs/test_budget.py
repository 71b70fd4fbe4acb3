"""Retries stay under their budgets across the fleet, and an empty budget only makes jobs wait."""

import pytest

from harness import wait_for
from tests.apps import letters, waiting, write

SOURCE = """
    install(app, policy=RetryPolicy(base="10ms", cap="20ms", max_attempts=None),
            budget=Budget({overall}),
            dependencies=[Dependency(name, breaker=None, budget=Budget({each})) for name in "ab"])
    record("budget_changed")

    def fail(self):
        ledger.write("retry" if self.attempt.number > 1 else "first")
        if not os.path.exists("healed"):
            raise TransientError("down")
        ledger.write("done")

    a = app.task(fail, name="a", base=ResilientTask, bind=True, dependency="a", shared=False)
    b = app.task(fail, name="b", base=ResilientTask, bind=True, dependency="b", shared=False)
"""
TIGHT, LOOSE = "ratio=0.2, floor=10, window=2", "floor=100_000"


@pytest.mark.parametrize("scope", ["dependency", "global"])
def test_300_failing_jobs_on_two_workers_stay_within_the_budget(project, ledger, scope):
    budgets = {"each": TIGHT, "overall": LOOSE}
    if scope == "global":
        budgets = {"each": LOOSE, "overall": TIGHT}
    app = write(project, SOURCE.format(**budgets))
    project.worker(), project.worker()
    for number in range(300):
        (app.b if scope == "global" and number % 2 else app.a).delay()

    firsts = ledger.wait("first", count=300)
    ledger.wait("retry", count=90)
    wait_for(lambda: ledger.read("retry")[-1]["time"] > firsts[-1]["time"] + 4)
    retries = ledger.read("retry")
    # Each window allows a fifth of its first attempts and 20 more.
    windows = (retries[-1]["time"] - firsts[0]["time"]) // 2 + 1
    assert len(retries) <= 0.2 * 300 + 20 * windows
    assert not letters(project)
    wait_for(lambda: waiting(project, "a") + waiting(project, "b") == 300)
    assert ledger.count("budget_changed", state="empty", name="a") == 1


def test_the_default_budget_lets_every_job_through_in_the_end(project, ledger):
    app = write(project, SOURCE.format(each="", overall="floor=50"))
    project.worker()
    for _ in range(30):
        app.a.delay()
    ledger.wait("budget_changed", state="empty")
    assert ledger.count("retry") <= 0.2 * 30 + 10 * 10
    (project.directory / "healed").touch()
    ledger.wait("done", count=30)
    ledger.wait("budget_changed", state="available")
    assert not letters(project)
