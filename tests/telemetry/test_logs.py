"""What a real worker logs."""

import subprocess
import sys

import pytest
from celery import chord

from celery_resilience import Err, Ok, outcome, public_error
from celery_resilience.deadletters.api import DeadLetters
from harness import wait_for
from harness.fixtures import open_project
from tests.apps import letter_of, pause, waiting, write
from tests.telemetry.shop import SOURCE, assert_no_canary, fail_chord, finish, records, send_secrets

OURS = "celery_resilience.jobs"


@pytest.fixture(scope="module")
def shop(request):
    with open_project(request) as project:
        write(project, SOURCE)
        project.worker(concurrency=1, loglevel="DEBUG")
        yield project


def reports(project, result):
    """What is logged about a job at INFO and above, apart from its arrival and its success."""
    return [
        (record["level"], record["fields"].get("decision", record["logger"]))
        for record in records(project, finish(project, result))
        if record["level"] != "DEBUG"
        and not any(word in record["text"] for word in ("] received", "] succeeded in"))
    ]


RETRIED = ("WARNING", "retried")


@pytest.mark.parametrize(
    ("task", "args", "expected"),
    [
        ("fail", ["bug"], [("ERROR", "dead_lettered")]),
        ("fail", ["domain"], [("INFO", "dead_lettered")]),
        ("fail", ["reject"], [("INFO", "dead_lettered")]),
        ("fail", ["transient"], [RETRIED, RETRIED, ("WARNING", "dead_lettered")]),
        ("fail", ["unserializable"], [("ERROR", "dead_lettered")]),
        ("fail", ["expected"], [("INFO", "celery.app.trace")]),
        ("fail", ["fine"], []),
        ("hang", [], [("WARNING", "dead_lettered")]),
        ("flaky", [1], [RETRIED]),
        ("poll", [], [("INFO", "retried")]),
        ("degrade", [], [("WARNING", "degraded")]),
        ("plain", ["bug"], [("ERROR", "celery.app.trace")]),
    ],
)
def test_each_decision_is_logged_once_at_its_level(shop, task, args, expected):
    assert reports(shop, getattr(shop.module, task).delay(*args)) == expected


def test_a_letters_record_has_its_fields_and_its_traceback(shop):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"x-correlation-id": "order-7", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    result = finish(shop, shop.module.fail.apply_async(["bug"], headers=headers))
    letter = letter_of(shop, result)
    (record,) = records(shop, result, OURS)
    assert record["fields"] == {
        "decision": "dead_lettered",
        "task": shop.module.fail.name,
        "task_id": result.id,
        "why": "bug",
        "kind": "programmer",
        "code": "type_error",
        "dependency": "api",
        "partition": None,
        "attempt": 1,
        "correlation_id": "order-7",
        "trace_id": trace,
        "delay": None,
        "letter": letter.id,
        "group": letter.group,
        "uncertain": False,
        "causes": ["TypeError: it failed", "OSError: the cause of it failed"],
    }
    first, *traceback = record["text"].split("\n")
    for part in (letter.id, "code=type_error", "correlation_id=order-7", trace, "OSError"):
        assert part in first
    assert any(line.endswith("in act") for line in traceback)


def test_a_plain_task_keeps_celerys_traceback(shop):
    result = finish(shop, shop.module.plain.delay("bug"))
    (record,) = records(shop, result, "celery.app.trace")
    assert "\nTraceback (most recent call last)" in record["text"]


def test_a_held_chord_member_and_a_duplicate_are_logged_once(shop):
    member = shop.module.member.s("bug")
    result = member.freeze()
    chord([member], shop.module.relay.si()).delay()
    assert reports(shop, result) == [("ERROR", "dead_lettered")]
    finish(shop, shop.module.charge.delay("order-1", "fine"))
    assert reports(shop, shop.module.charge.delay("order-1", "fine")) == [("INFO", "deduplicated")]


def test_waiting_and_success_show_only_at_debug(shop):
    pause(shop, "api")
    try:
        wait_for(lambda: shop.module.fail.delay("fine") and waiting(shop, "api"))
        result = shop.module.fail.delay("fine")
        wait_for(lambda: records(shop, result, OURS))
    finally:
        pause(shop, "api", paused=False)
    assert reports(shop, result) == []
    told = [(r["fields"]["decision"], r["fields"]["why"]) for r in records(shop, result, OURS)]
    assert (told[0], told[-1]) == (("waiting", "pause"), ("succeeded", None))


def test_an_unknown_task_is_warned_of_once_however_many_jobs_wait(shop):
    results = [shop.app.send_task("gone") for _ in range(3)]
    told = [report for result in results for report in reports(shop, result)]
    assert sorted(told) == [("ERROR", "dead_lettered")] * 3 + [("WARNING", "waiting")]


def changes(project, name):
    found = [record["fields"] for record in records(project, logger="celery_resilience.state")]
    return [fields["state"] for fields in found if fields["name"] == name]


def test_each_change_of_a_breaker_is_logged_once(shop):
    shop.provider.fail("/fragile", 503)
    results = [shop.module.fragile.delay() for _ in range(6)]
    wait_for(lambda: changes(shop, "fragile"))
    shop.provider.heal("/fragile")
    for result in results:
        finish(shop, result)
    wait_for(lambda: "closed" in changes(shop, "fragile"))
    *outage, last = changes(shop, "fragile")  # a probe may fail before the provider heals
    assert outage == ["open", "half_open"] * max(len(outage) // 2, 1) and last == "closed"


def test_an_empty_budget_is_logged_once_and_not_for_each_job(shop):
    for result in [shop.module.stingy.delay() for _ in range(7)]:
        finish(shop, result)
    states = changes(shop, "stingy")
    assert states and states == (["empty", "available"] * 2)[: len(states)]


def test_the_correlation_id_follows_retries_children_and_replay(shop):
    shop.module.family.apply_async([2], headers={"x-correlation-id": "checkout-9"})
    unnamed = shop.module.family.delay(1)
    for correlation_id, depths in (("checkout-9", [2, 2, 1, 1, 0]), (unnamed.id, [1, 1, 0])):
        runs = shop.ledger.wait("family", correlation_id=correlation_id, count=len(depths))
        assert [run["depth"] for run in runs] == depths

    def decisions():
        found = [record["fields"] for record in records(shop, logger=OURS)]
        return [fields for fields in found if fields["correlation_id"] == "checkout-9"]

    (dead,) = wait_for(lambda: [fields for fields in decisions() if fields["letter"]])
    shop.ledger.write("fixed", correlation_id="checkout-9")
    DeadLetters(shop.app).replay(dead["letter"])
    wait_for(lambda: decisions()[-1]["decision"] == "succeeded")
    assert decisions()[-1]["task_id"] == dead["task_id"]


@pytest.mark.parametrize(
    "how", ["bug", "domain", "transient", "expected", "reject", "fine", "unserializable"]
)
def test_no_secret_reaches_any_record(shop, how):
    result = finish(shop, send_secrets(shop, how))
    assert records(shop, result, OURS if how != "expected" else "celery.app.trace")
    assert_no_canary("".join(record["everything"] for record in records(shop)))
    assert_no_canary(shop.processes[0].logs())


@pytest.mark.parametrize("last", ["fail", "plain"])
def test_a_failed_chord_does_not_quote_its_members_secrets(shop, last):
    before = len(records(shop, logger="celery.backends"))
    finish(shop, fail_chord(shop, getattr(shop.module, last).si("fine").set(countdown=0.3)))
    (record,) = records(shop, logger="celery.backends")[before:]
    assert "because its member" in record["text"]
    assert_no_canary(shop.processes[0].logs())


def test_arguments_that_hold_no_secret_stay_in_celerys_records(shop):
    result = finish(shop, shop.module.fail.delay("fine", "order 77"))
    (received,) = records(shop, result, "celery.worker.strategy")
    assert "order 77" in received["everything"]


@pytest.mark.parametrize("how", ["bug", "transient", "expected", "fine"])
def test_a_jobs_text_cannot_forge_a_line_or_steer_a_terminal(shop, how):
    text = "x\n[2030-01-01 00:00:00,000: ERROR/MainProcess] forged\r\x1b[2J\u2028\u202e%s"
    finish(shop, shop.module.fail.apply_async([how, text], headers={"x-correlation-id": text}))
    log = shop.processes[0].logs()
    assert "forged" in log
    assert not any(part in log for part in ("\n[2030", "\x1b", "\u2028", "\u202e", "Logging error"))


@pytest.mark.parametrize(
    ("how", "reason"), [("bug", "bug"), ("domain", "permanent"), ("transient", "exhausted")]
)
def test_the_hook_gets_each_letter_once(shop, how, reason):
    result = finish(shop, shop.module.hooked.delay(how))
    (call,) = shop.ledger.read("hook", task_id=result.id)
    assert (call["reason"], call["args"]) == (reason, [how])


def test_the_hook_does_not_run_for_a_success(shop):
    assert not shop.ledger.count("hook", task_id=finish(shop, shop.module.hooked.delay("fine")).id)


@pytest.mark.parametrize("how", ["bug", "crash"])
def test_a_hook_that_raises_loses_no_letter_and_no_secret(shop, how):
    result = finish(shop, shop.module.hooked.delay(how, password="a canary"))
    letter = letter_of(shop, result)
    assert shop.ledger.count("hook", task_id=result.id) == 1
    (broke,) = [
        r for r in records(shop, logger="celery_resilience.tasks") if letter.id in r["text"]
    ]
    assert "the hook broke on ***" in broke["text"]
    assert result.failed()
    assert_no_canary(shop.processes[0].logs())
    assert "Task handler raised error" not in shop.processes[0].logs()


@pytest.mark.parametrize(
    ("how", "status", "code"),
    [
        ("domain", 402, "card_declined"),
        ("transient", 503, "connection_lost"),
        ("rule", 422, "zero_division_error"),
        ("expected", 422, "key_error"),
        ("unpicklable", 402, "http_402"),
    ],
)
def test_an_expected_failure_is_an_err(shop, how, status, code):
    result = shop.module.fail.delay(how)
    ending = outcome(shop.app.AsyncResult(result.id), timeout=30)
    assert isinstance(ending, Err)
    error = ending.error
    assert (error.status, error.code, error.correlation_id) == (status, code, result.id)


def test_a_success_is_ok_and_a_bug_is_raised(shop):
    assert outcome(shop.module.fail.delay("fine", "receipt"), timeout=30) == Ok("receipt")
    result = shop.module.fail.apply_async(["bug"], headers={"x-correlation-id": "cart-3"})
    with pytest.raises(TypeError, match="it failed") as raised:
        outcome(result, timeout=30)
    error = public_error(raised.value)
    assert (error.status, error.code, error.correlation_id) == (500, "internal_error", "cart-3")
    with pytest.raises(KeyError):  # only another task expects it
        outcome(shop.module.plain.delay("expected"), timeout=30)


def test_a_typed_error_brings_its_correlation_id_through_get(shop):
    result = shop.module.fail.apply_async(["domain"], headers={"x-correlation-id": "cart-4"})
    assert public_error(result.get(timeout=30, propagate=False)).correlation_id == "cart-4"


def test_a_failed_step_is_the_outcome_of_its_chain(shop):
    for how, code in (("rule", "zero_division_error"), ("unpicklable", "http_402")):
        steps = shop.module.fail.si(how) | shop.module.fail.si("fine")
        assert outcome(steps.delay(), timeout=30).error.code == code


def test_nobody_is_told_to_repeat_what_may_have_happened(shop):
    for how in ("transient", "crash"):
        error = outcome(shop.module.charge.delay(f"order-{how}", how), timeout=30).error
        assert (error.status, error.code, error.retry_after) == (409, "uncertain", None)
    error = outcome(shop.module.hang.delay(), timeout=30).error
    assert (error.status, error.code) == (503, "time_limit")


def test_a_key_conflict_is_an_err(shop):
    finish(shop, shop.module.charge.delay("order-3", "fine"))
    error = outcome(shop.module.charge.delay("order-3", "other"), timeout=30).error
    assert (error.status, error.code) == (409, "key_conflict")


def test_install_imports_no_consumer_and_listens_to_no_success():
    script = """if True:
        import sys, celery, celery_resilience
        celery_resilience.install(celery.Celery("shop"))
        from celery_resilience.signals import job_succeeded
        print({"celery.worker.consumer", "sentry_sdk"} & {*sys.modules}, job_succeeded.receivers)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() []\n"
