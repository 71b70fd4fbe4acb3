"""The shop's jobs. None of them has a line of retry logic."""

from typing import Any

import httpx

from celery_resilience import DomainError, MutatingTask, ResilientTask
from worker_example import provider
from worker_example.app import app

SYMBOLS = {"USD": "$", "EUR": "€"}  # The demo's bug: the shop also sells in GBP.


def check_out(order_id: str, cents: int, currency: str = "USD") -> None:
    steps = charge.si(order_id, cents, currency) | send_receipt.si(order_id, cents, currency)
    steps.delay()


@app.task(
    base=MutatingTask,
    bind=True,
    dependency="payments",
    idempotency_key="{order_id}",
    provider_dedupes="24h",
)
def charge(self: MutatingTask, order_id: str, cents: int, currency: str) -> int:
    body = {"order": order_id, "cents": cents, "currency": currency}
    try:
        return provider.post("/charges", body, self.attempt)
    except httpx.HTTPStatusError as error:
        if error.response.status_code == 402:
            raise DomainError("card_declined", "The card was declined.") from error
        raise


@app.task(base=ResilientTask, bind=True, dependency="mail", idempotency_key="{order_id}")
def send_receipt(self: ResilientTask, order_id: str, cents: int, currency: str) -> None:
    text = f"Thank you for your payment of {SYMBOLS[currency]}{cents / 100:.2f}."
    provider.post("/mail", {"order": order_id, "text": text}, self.attempt)


@app.task(base=ResilientTask, bind=True, dependency="webhooks", partition="{tenant}")
def deliver_webhook(self: ResilientTask, tenant: str, event: dict[str, Any]) -> None:
    provider.post(f"/hooks/{tenant}", event, self.attempt)
