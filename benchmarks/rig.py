"""One contender's run: its own Redis, ledger, producer and worker."""

import json
import multiprocessing
import os
import time
import uuid
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import import_module
from typing import Any, TypeVar

import psutil

from benchmarks.contenders import Contender, celery_worker
from benchmarks.workload import ENTRY
from harness import Process, Proxy, RabbitServer, RedisServer

T = TypeVar("T")
STALL_SECONDS = 60
MIB = 2**20


class Rig:
    """Made by `open_rig`."""

    worker: Process

    def __init__(self, contender: Contender, cleanup: ExitStack) -> None:
        self.contender = contender
        self._cleanup = cleanup
        self.server = cleanup.enter_context(RedisServer())
        self.redis = cleanup.enter_context(self.server.client())
        self._ledger = self.server.directory / "ledger"
        self._ledger.touch()
        self.env = {
            "WORKLOAD": json.dumps(asdict(contender.workload)),
            "LEDGER": str(self._ledger),
            "BROKER_URL": self.server.url,
            "STORE_URL": self.server.url,
        }

    def produce(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(app_module, *arguments)` in a process of its own."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as producer:
            job = (self.contender.module, self.env, function, arguments)
            return producer.submit(_call_with_app, *job).result()

    def fill(self, numbers: range) -> None:
        """Queue these jobs. Celery's are copies of a real message, which is ten times faster."""
        workload = self.contender.workload
        if self.contender.worker is not celery_worker or self.env["BROKER_URL"] != self.server.url:
            return self.produce(_send_all, numbers)
        if not hasattr(self, "_templates"):
            self.produce(_send_all, range(workload.queues))
            self._templates = [_copier(self.redis.rpop(name)) for name in workload.queue_names]
        with self.redis.pipeline(transaction=False) as pipeline:
            for start in range(0, len(numbers), 1000):
                batch = numbers[start : start + 1000]
                for index, name in enumerate(workload.queue_names):
                    own = (n for n in batch if n % workload.queues == index)
                    if messages := [self._templates[index](workload.arguments(n)) for n in own]:
                        pipeline.lpush(name, *messages)
                pipeline.execute()

    def start_worker(self, added_latency: float = 0) -> None:
        env = self.env
        if added_latency:
            proxy = self._cleanup.enter_context(Proxy(self.server.url, latency=added_latency))
            env = env | {"BROKER_URL": proxy.url, "STORE_URL": proxy.url}
        self.worker = self.contender.worker(self.contender, env)
        self._cleanup.callback(self.worker.close)
        self.worker.start(wait=False)

    def runs(self) -> int:
        return self._ledger.stat().st_size // ENTRY.size

    def entries(self) -> list[tuple[int, float]]:
        return list(ENTRY.iter_unpack(self._ledger.read_bytes()[: self.runs() * ENTRY.size]))

    def wait_for(self, goal: int, progress: Callable[[], int] | None = None) -> None:
        """Wait until the ledger's length, or another count, reaches `goal`."""
        seen, changed_at = 0, time.monotonic()
        while (count := (progress or self.runs)()) < goal:
            if count != seen:
                seen, changed_at = count, time.monotonic()
            if not self.worker.alive or time.monotonic() - changed_at > STALL_SECONDS:
                log = self.worker.logs()[-4000:]
                raise RuntimeError(f"{self.contender.name} stopped at {count} of {goal}:\n{log}")
            time.sleep(0.05 if progress else 0.01)

    def verify(self, jobs: int) -> None:
        """Every job ran as often as its workload says."""
        expected = self.contender.workload.runs_per_job
        counts = Counter(number for number, _ in self.entries())
        if wrong := sum(counts[number] != expected for number in range(jobs)):
            raise RuntimeError(f"{self.contender.name}: {wrong} jobs did not run {expected} times")

    def _processes(self) -> list[psutil.Process]:
        main = psutil.Process(self.worker.pid)
        return [main, *main.children(recursive=True)]

    def cpu_seconds(self) -> dict[str, float]:
        main, *children = (sum(process.cpu_times()[:2]) for process in self._processes())
        return {"main": main, "children": sum(children), "redis": self.redis_cpu_seconds()}

    def redis_cpu_seconds(self) -> float:
        used = self.redis.info("cpu")
        return used["used_cpu_user"] + used["used_cpu_sys"]

    def redis_bytes(self) -> int:
        memory = self.redis.info("memory")
        return memory["used_memory"] - memory["mem_clients_normal"]

    def resident_mib(self) -> dict[str, float]:
        main, *children = (process.memory_info().rss / MIB for process in self._processes())
        return {"main": main, "child": max(children)}


@contextmanager
def open_rig(contender: Contender, rabbit: RabbitServer | None = None) -> Iterator[Rig]:
    with ExitStack() as cleanup:
        rig = Rig(contender, cleanup)
        if rabbit:
            rig.env["BROKER_URL"] = cleanup.enter_context(rabbit.vhost())
        yield rig


def _call_with_app(
    module: str, env: dict[str, str], function: Callable[..., T], arguments: tuple[Any, ...]
) -> T:
    os.environ.update(env)
    return function(import_module(module), *arguments)


def _send_all(module: Any, numbers: range) -> None:
    for number in numbers:
        module.send(number)


def _copier(raw: bytes) -> Callable[[tuple[Any, ...]], str]:
    """Makes copies of a Celery message, each with its own arguments and ids."""
    text, message = raw.decode(), json.loads(raw)
    _, *rest = json.loads(b64decode(message["body"]))
    ids = message["headers"]["id"], message["properties"]["delivery_tag"]
    before, after = text.split(message["body"])

    def copy(arguments: tuple[Any, ...]) -> str:
        body = b64encode(json.dumps([arguments, *rest]).encode()).decode()
        head, tail = before, after
        for old in ids:
            new = str(uuid.uuid4())
            head, tail = head.replace(old, new), tail.replace(old, new)
        return head + body + tail

    return copy
