"""Base classes and hooks that reach a guarded effect by an unusual way. None may repeat it."""

import pytest

from harness import wait_for
from tests.apps import letter_of, letters

SOURCE = """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor
    from contextvars import copy_context

    use_backend()
    install(app, store_url=STORE, policy=FAST)
    threads, runner = ThreadPoolExecutor(), asyncio.Runner()

    def keyed(base, **options):
        return app.task(name=base.__name__, base=base, idempotency_key="{order}", **options)

    def pay_and_lose_the_reply(order):
        note("paid", order=order)
        raise TimeoutError

    class BareThread(MutatingTask):
        def __call__(self, order):
            return threads.submit(super().__call__, order).result()

    keyed(BareThread)(pay_and_lose_the_reply)

    class SharedLoop(MutatingTask):
        def __call__(self, order):
            return runner.run(self.run(order))

    @keyed(SharedLoop, bind=True)
    async def on_shared_loop(self, order):
        note("paid", order=order)
        return [self.attempt.key, await asyncio.to_thread(lambda: self.attempt.key)]

    gate = asyncio.Event()

    class LeavesItPending(SharedLoop):
        def __call__(self, order):
            if order == "next":
                return super().__call__(order)
            runner.run(self.start(order))
            raise KeyError

        async def start(self, order):
            self.pending = runner.get_loop().create_task(self.run(order), context=runner._context)
            await asyncio.sleep(0)

    @keyed(LeavesItPending, bind=True)
    async def resumes_in_the_next_job(self, order):
        if order == "next":
            gate.set()
            await self.pending
            return self.step("pay", lambda: note("paid", order=order))
        await gate.wait()
        try:
            self.step("pay", lambda: note("paid", order=order))
        except ProgrammerError as error:
            note("refused", order=order, code=error.code)

    class Impatient(ResilientTask):
        def __call__(self, order):
            future = threads.submit(copy_context().run, self.run, order)
            until("paid", order=order)
            return future.result(timeout=0.5)

    def from_cache(order):
        return "degraded"

    @keyed(Impatient, fallback=from_cache, max_retries=0)
    def hangs(order):
        note("paid", order=order)
        until("finish", order=order)

    class GivesUp(MutatingTask):
        def __call__(self, order):
            def start_late():
                until("start", order=order)
                try:
                    self.run(order)
                except ProgrammerError as error:
                    note("refused", order=order, code=error.code)

            threads.submit(copy_context().run, start_late)
            raise KeyError

    keyed(GivesUp)(pay_and_lose_the_reply)

    class Overlaps(MutatingTask):
        def __call__(self, order):
            threads.submit(copy_context().run, self.run, order)
            until("paid", order=order)
            return self.run(order)

    @keyed(Overlaps)
    def slow(order):
        note("paid", order=order)
        until("finish", order=order)

    class EachItem(MutatingTask):
        def __call__(self, order):
            return [self.run(f"{order} {item}") for item in (1, 2)]

    @keyed(EachItem, provider_dedupes="1h")
    def pay(order):
        note("paid", order=order)

    class Patient(MutatingTask):
        def __call__(self, order):
            try:
                return self.run(order)
            except TransientError as error:
                time.sleep(error.retry_after)
                return self.run(order)

    @keyed(Patient, provider_dedupes="2s")
    def busy_on_the_retry(order):
        if note("call", order=order) == 2:
            raise TransientError("busy", retry_after=2, applied=False)
        pay_and_lose_the_reply(order)

    class EarlyStep(ResilientTask):
        def before_start(self, task_id, args, kwargs):
            (order,) = args
            note("key", order=order, key=self.attempt.key)
            if "lost" in order and self.attempt.number == 1:
                self.step("pay", lambda: pay_and_lose_the_reply(order))
            self.step("pay", lambda: note("paid", order=order))

    class EarlyStepOfTenant(EarlyStep):
        def __call__(self, order):
            return super().__call__(f"acme/{order}")

    class LateHooks(ResilientTask):
        def on_failure(self, exc, task_id, args, kwargs, einfo):
            self.retry(countdown=self.request.kwargs["countdown"], throw=False)

        def on_success(self, retval, task_id, args, kwargs):
            try:
                self.step("too late", print)
            except ProgrammerError as error:
                note("refused", order=args[0], code=error.code)

    @app.task(name="LateHooks", base=LateHooks, bind=True)
    def changes_its_arguments(self, order, items, countdown):
        self.step("pay", lambda: note("paid", order=order))
        if items:
            raise KeyError(items.pop())

    def attempt_key(self, order):
        return self.attempt.key

    keyed(EarlyStep, bind=True)(attempt_key)
    keyed(EarlyStepOfTenant, bind=True)(attempt_key)
    provider_key = keyed(MutatingTask, bind=True)(attempt_key)

    @app.task(base=ResilientTask)
    def fan_out(orders):
        return list(threads.map(provider_key, orders))
"""


def send(shop, task, *args, **kwargs):
    return shop.app.send_task(task, args, kwargs)


def paid(shop, order):
    return shop.ledger.count("paid", order=order)


def test_a_base_class_cannot_pass_the_call_on_in_a_bare_thread(shop):
    assert letter_of(shop, send(shop, "BareThread", "bare")).code == "wrong_thread"
    assert paid(shop, "bare") == 0


def test_a_job_may_call_another_task_directly_in_a_bare_thread(shop):
    key = shop.module.provider_key.delay("fan").get(timeout=30)
    assert shop.module.fan_out.delay(["fan"]).get(timeout=30) == [key]


def test_each_job_on_a_shared_event_loop_has_its_own_key(shop):
    orders = ("loop a", "loop b", "loop b")
    first, second, duplicate = (send(shop, "SharedLoop", each).get(timeout=30) for each in orders)
    assert first[0] == first[1] != second[0] == second[1]
    assert duplicate == second
    assert paid(shop, "loop b") == 1


def test_a_coroutine_left_on_a_shared_loop_is_not_taken_for_the_next_job(shop):
    letter_of(shop, send(shop, "LeavesItPending", "left"))
    send(shop, "LeavesItPending", "next").get(timeout=30)
    assert [entry["code"] for entry in shop.ledger.read("refused", order="left")] == [
        "wrong_thread"
    ]
    assert (paid(shop, "left"), paid(shop, "next")) == (0, 1)


def test_a_fallback_answers_while_the_body_hangs_in_its_thread(shop):
    assert send(shop, "Impatient", "hung").get(timeout=30) == "degraded"
    shop.ledger.write("finish", order="hung")
    assert paid(shop, "hung") == 1


def test_a_body_does_not_start_after_its_job_has_ended(shop):
    letter_of(shop, send(shop, "GivesUp", "late"))
    shop.ledger.write("start", order="late")
    (refusal,) = shop.ledger.wait("refused", order="late")
    assert refusal["code"] in ("wrong_thread", "unguarded_call")
    assert paid(shop, "late") == 0


def test_a_second_call_is_refused_while_the_first_runs(shop):
    letter = letter_of(shop, send(shop, "Overlaps", "overlap"))
    shop.ledger.write("finish", order="overlap")
    assert (letter.code, letter.uncertain) == ("unguarded_call", True)
    assert paid(shop, "overlap") == 1


def test_a_second_call_cannot_borrow_the_key_of_the_first(shop):
    assert letter_of(shop, send(shop, "EachItem", "item")).code == "second_key"
    assert (paid(shop, "item 1"), paid(shop, "item 2")) == (1, 0)


def test_a_second_call_keeps_to_the_window_of_an_earlier_run(shop):
    assert letter_of(shop, send(shop, "Patient", "window")).reason == "uncertain"
    assert paid(shop, "window") == 1


def test_a_step_before_the_body_belongs_to_the_key(shop):
    keys = {send(shop, "EarlyStep", "early").get(timeout=30) for _ in range(2)}
    assert keys == {entry["key"] for entry in shop.ledger.read("key", order="early")}
    assert len(keys) == paid(shop, "early") == 1


def test_a_key_that_changes_after_a_step_has_used_it_is_a_bug(shop):
    assert letter_of(shop, send(shop, "EarlyStepOfTenant", "tenant")).code == "early_key"


def test_a_step_in_doubt_before_the_body_holds_a_duplicate(shop):
    for _ in range(2):
        letter = letter_of(shop, send(shop, "EarlyStep", "lost"))
        assert (letter.reason, letter.uncertain) == ("uncertain", True)
    assert paid(shop, "lost") == 1


@pytest.mark.parametrize("countdown", [0, 0.2])
def test_a_retry_from_on_failure_keeps_its_steps_and_closes_its_letter(shop, countdown):
    order = f"hook {countdown}"
    result = send(shop, "LateHooks", order, ["item"], countdown=countdown)
    (refusal,) = shop.ledger.wait("refused", order=order)
    assert refusal["code"] == "late_step"
    assert paid(shop, order) == 1
    wait_for(lambda: not letters(shop, result.id))
