"""The shop on celery_resilience. Only the waits are shortened, to fit a run."""

import os
from typing import Any
from urllib.error import HTTPError

from celery_resilience import (
    Breaker,
    Budget,
    Dependency,
    DomainError,
    MutatingTask,
    ResilientTask,
    RetryPolicy,
    install,
)
from chaos.client import post
from chaos.shop.common import new_app, pay

BREAKER = Breaker(open_for="1s")

app = new_app()
install(
    app,
    store_url=os.environ["STORE_URL"],
    policy=RetryPolicy(cap="2s"),
    budget=Budget(floor=300),
    dependencies=[
        Dependency("mail", breaker=BREAKER, budget=Budget(floor=100)),
        Dependency("payments", breaker=BREAKER, budget=Budget(floor=100)),
        Dependency("hooks", breaker=BREAKER, max_in_flight=6, per_partition=2),
    ],
)
MAIL = {"base": ResilientTask, "dependency": "mail"}
PAYMENT = {"dependency": "payments", "idempotency_key": "{name}", "hold_chord": True}


@app.task(name="send", **MAIL)
def send(name: str, path: str = "/mail") -> None:
    post(path, name)


@app.task(name="part", hold_chord=True, ignore_result=False, **MAIL)
def part(name: str) -> str:
    post("/mail", name)
    return name


@app.task(name="join", **MAIL)
def join(parts: list[str]) -> None:
    post("/mail", "+".join(parts))


@app.task(name="hook", base=ResilientTask, dependency="hooks", partition="{tenant}")
def hook(name: str, tenant: int) -> None:
    post("/hook", name)


@app.task(name="charge", base=MutatingTask, **PAYMENT)
def charge(name: str, path: str = "/charge") -> None:
    try:
        pay(path, name)
    except HTTPError as error:
        if error.code == 402:
            raise DomainError("card_declined") from error
        raise


@app.task(name="refund", base=MutatingTask, bind=True, provider_dedupes="1h", **PAYMENT)
def refund(self: Any, name: str) -> None:
    pay("/refund", name, self.attempt.key)


@app.task(name="order", base=ResilientTask, bind=True, **PAYMENT)
def order(self: Any, name: str) -> None:
    self.step(
        "reserve",
        lambda: pay("/refund", f"{name}.reserve", self.attempt.key),
        provider_dedupes="1h",
    )
    self.step("charge", lambda: pay("/charge", name))
