"""Dramatiq, with its default middleware."""

import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.workload import Workload

workload = Workload.from_environment()
dramatiq.set_broker(RedisBroker(url=os.environ["BROKER_URL"]))


def job(number: int, tenant: int, payload: str) -> None:
    workload.perform(number)


actors = [dramatiq.actor(job, actor_name=name, queue_name=name) for name in workload.queue_names]


def send(number: int) -> None:
    actors[number % len(actors)].send(*workload.arguments(number))
