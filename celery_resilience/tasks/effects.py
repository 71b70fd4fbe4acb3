"""Names a job's guarded effects, and runs its steps."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, TypeVar

from celery_resilience.classifiers import classify
from celery_resilience.errors import ProgrammerError
from celery_resilience.policy.describe import clip
from celery_resilience.policy.fingerprint import digest
from celery_resilience.tasks.admit import Effect
from celery_resilience.tasks.plan import Plan

if TYPE_CHECKING:
    from celery_resilience.tasks.run import Run

T = TypeVar("T")
current_step: ContextVar[Effect | None] = ContextVar("current_step", default=None)


def key_effect(
    plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any], fingerprint: str
) -> Effect:
    assert plan.key is not None
    return Effect(
        id=digest([plan.name, plan.key.key(args, kwargs)]),
        fingerprint=fingerprint,
        label="the effect under its idempotency key",
        guarded=plan.guarded,
        window=plan.provider_dedupes,
    )


def step_effect(scope: str, fingerprint: str, name: str, window: float | None) -> Effect:
    """`scope` is the id of the task's key, or of the job if it has none."""
    label, shown = f"step {name!r}", clip(str(name), 200)
    return Effect(digest([scope, name]), fingerprint, label, True, window, True, shown)


def run_step(run: "Run", step: Effect, name: str, call: Callable[[], T]) -> T:
    if name in run.step_names:
        raise repeated_step(name)
    run.step_names.add(name)
    results = run.plan.runtime.results
    stored = run.admission.claim_step(step)
    if stored is not None:
        return results.decode(stored)  # type: ignore[no-any-return]
    try:
        result = call_as_step(step, call)
    except Exception as error:
        # A step is one call, so that what is known about the call holds for the whole effect.
        refused = classify(error, run.plan.classifiers).applied is False
        cleared = refused or run.rules_out_effect(error)
        run.admission.end_step(step, "not_applied" if cleared else "unknown")
        raise
    run.admission.end_step(step, "done", results.encode(result))
    return result


def call_as_step(step: Effect, call: Callable[[], T]) -> T:
    token = current_step.set(step)
    try:
        return call()
    finally:
        current_step.reset(token)


def repeated_step(name: str) -> ProgrammerError:
    text = f"step {name!r} was used twice in one attempt: give each effect a name of its own"
    return ProgrammerError("repeated_step", text)


def never_started(error: BaseException) -> bool:
    """Whether `pydantic=True` refused the arguments, so that the body did not begin."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    callers = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames]
    own = [caller for caller in callers if not str(caller[0]).startswith("celery_resilience.")]
    return own[:2] == [("celery.app.base", "wrapper"), ("celery.app.base", "validate_argument")]
