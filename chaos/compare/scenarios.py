"""The rows of the table. Each inflicts one fault, and says in a few words what it measured."""

import time
from collections import Counter
from collections.abc import Callable

from chaos.compare.stage import Stage
from harness import Process

LIMIT = 60
SHORT_LIMIT = 20
NEVER = f"not within {LIMIT} s"


def seconds(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1}f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _time_to_restart(stage: Stage, fault: Callable[[Process], None]) -> str:
    stage.send("work", "long", 600)
    stage.ledger.wait("start", name="long")
    victim = stage.workers.pop()
    stage.add_worker()
    time.sleep(1)
    struck = time.time()
    fault(victim)
    if not stage.until(lambda: stage.starts("long")[1:], LIMIT):
        return NEVER
    return seconds(stage.starts("long")[1] - struck)


def worker_killed(stage: Stage) -> str:
    """Worker killed: its job restarts elsewhere after"""
    return _time_to_restart(stage, Process.kill)


def worker_frozen(stage: Stage) -> str:
    """Worker frozen: its job restarts elsewhere after"""
    return _time_to_restart(stage, Process.freeze)


def _fate(stage: Stage) -> str:
    if stage.dead:
        fate = "kept as a dead letter"
    else:
        fate = "dropped" if stage.drained(3) else "still unsettled"
    return f"{fate}; {count(stage.exits, 'worker exit')}"


def poison_job(stage: Stage) -> str:
    """Poison job that kills its process, watched for 20 s"""
    stage.send("poison", "poison")
    stage.until(lambda: stage.dead, SHORT_LIMIT)
    return f"{count(len(stage.starts('poison')), 'run')}; {_fate(stage)}"


def junk_message(stage: Stage) -> str:
    """Junk message on the queue"""
    stage.queue.junk(stage.redis)
    stage.until(lambda: stage.dead, 5)
    stage.send("work", "next")
    goes_on = stage.until(lambda: stage.starts("next"), SHORT_LIMIT)
    return f"{_fate(stage)}; the next job {'ran' if goes_on else 'did not run'}"


def hard_timeout(stage: Stage) -> str:
    """Hard timeout of 2 s on a job that hangs once, watched for 20 s"""
    stage.send("hang_once", "hung")
    if not stage.until(lambda: stage.starts("hung")[1:], SHORT_LIMIT):
        return f"not run again; {_fate(stage)}"
    first, second = stage.starts("hung")
    return f"run again after {seconds(second - first)}"


def outage(stage: Stage) -> str:
    """Outage of 30 s while 500 jobs arrive"""
    jobs, length, provider = 500, 30, stage.provider
    provider.fail()
    began = time.time()
    for number in range(jobs):
        stage.send("post", "/", str(number))
        time.sleep(max(began + (number + 1) * length / jobs - time.time(), 0))
    provider.heal()
    healed, calls = time.time(), len(provider.calls())
    drained = stage.drained(LIMIT)
    missing = jobs - len({call.body for call in provider.effects()}) - stage.dead
    summary = f"{calls:,} calls while it was down; "
    if not drained:
        return summary + f"{missing} jobs still waiting {LIMIT} s later"
    summary += f"{missing} jobs lost, {stage.dead} dead"
    if effects := provider.effects():
        summary += f"; the last done {seconds(effects[-1].time - healed)} after it"
        for closed in stage.ledger.read("breaker", state="closed")[-1:]:
            summary += f" ({seconds(effects[-1].time - closed['time'])} after the breaker closed)"
    return summary


def duplicates(stage: Stage) -> str:
    """Duplicates: 100 charges sent twice, and 10 of the provider's answers lost"""
    names = [f"charge{number}" for number in range(100)]
    for name in names[::10]:
        stage.provider.drop(f"/{name}", times=1)
    for name in names:
        stage.send("charge", name)
        stage.send("charge", name)
        time.sleep(0.02)
    unfinished = "" if stage.drained(LIMIT) else f"; not finished within {LIMIT} s"
    charged = Counter(call.body for call in stage.provider.effects())
    twice, never = sum(times > 1 for times in charged.values()), len(names) - len(charged)
    return f"{twice} charged twice, {never} never; {count(stage.dead, 'dead letter')}{unfinished}"


def delayed_backlog(stage: Stage) -> str:
    """Delayed backlog of 20,000 countdowns, and a ready job sent right behind it"""
    jobs, before, due = 20_000, stage.memory, time.time() + 20
    for number in range(jobs):
        stage.send("work", f"delayed{number}", countdown=max(due - time.time(), 1))
    sent = time.time()
    stage.send("work", "ready")
    ran = stage.until(lambda: stage.starts("ready"), LIMIT, poll=0.5)
    wait = seconds(stage.starts("ready")[0] - sent) if ran else f"over {LIMIT} s"
    time.sleep(max(due - 1 - time.time(), 0))
    growth = (stage.memory - before) / 2**20
    stage.drained(LIMIT)
    runs = Counter(e["name"] for e in stage.ledger.read("start") if e["name"].startswith("delayed"))
    summary = f"memory {growth:+.0f} MiB; {count(runs.total() - len(runs), 'duplicate')}; "
    summary += f"the ready job waited {wait}"
    return summary + (f"; {jobs - len(runs):,} not run in {LIMIT} s" if len(runs) < jobs else "")


def hung_tenant(stage: Stage) -> str:
    """Hung tenant with 6 jobs (15 s timeout): a healthy tenant's job waits"""
    stage.provider.hang("/hung")
    for _ in range(6):
        stage.send("hook", "hung")
    stage.until(lambda: stage.provider.calls("/hung"), LIMIT)
    time.sleep(1)
    sent = time.time()
    stage.send("hook", "healthy")
    if not stage.until(lambda: stage.provider.calls("/healthy"), LIMIT):
        return f"over {LIMIT} s"
    return seconds(stage.provider.calls("/healthy")[0].time - sent)
