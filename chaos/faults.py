"""The faults, and the seeded order in which they strike."""

import os
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from random import Random

from chaos.rig import Rig
from harness import Worker

Fault = Callable[[Random], None]
#: Longer than the 20 s for which a silent worker keeps its jobs.
LONG_FREEZE = 23
PATHS = ("/mail", "/charge", "/refund", "/hook")
BRISK_GAP = 4
SHUTDOWN_LIMIT = 60
#: What a request contains, for the replies that are worth losing.
STORE_REQUESTS = (b'"next":', b'"effect":', b'"published":', b"LPUSH", b"RPOP", b".j\r\n", b"EXEC")


class Faults:
    """Several tracks of faults run at once, so that the faults overlap."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._free = list(rig.workers)
        self._lock = threading.Lock()
        self._abandoned = threading.Event()
        self.struck: Counter[str] = Counter()
        self.timeline: list[str] = []
        #: What workers did that no fault asked of them.
        self.misbehaviour: list[str] = []

    def strike(self, seed: int, keep_going: Callable[[], bool]) -> None:
        """Inflict every fault at least once, go on while `keep_going()`, and then heal."""
        servers = [self.restart_redis, self.fill_redis]
        # Each with the mean gap between its faults, in seconds.
        tracks: list[tuple[Sequence[Fault], float]] = [
            ([self.kill_worker, self.warm_restart, self.cold_restart], 10),
            ([self.freeze_worker], 25),
            ([self.kill_child], 4),
            ([*servers, self.restart_rabbitmq] if self._rig.rabbit else servers, 18),
            ([self.drop_connections, self.drop_replies], 8),
            ([self.provider_outage, self.provider_drops_replies], 15),
        ]
        with ThreadPoolExecutor(len(tracks)) as pool:
            running = [
                pool.submit(self._follow, *track, Random(f"{seed} {number}"), keep_going)
                for number, track in enumerate(tracks)
            ]
            try:
                for track in as_completed(running):
                    track.result()
            finally:
                self._abandoned.set()  # after an error or Ctrl-C, the other tracks end too
        for path in PATHS:
            self._rig.provider.heal(path)
        for worker in self._rig.workers:
            self._revive(worker)

    def _follow(
        self, track: Sequence[Fault], gap: float, random: Random, more: Callable[[], bool]
    ) -> None:
        """The first round is brisk, so that a short run sees every fault."""
        first = True
        while first or more():
            for fault in random.sample(track, len(track)):
                resume = time.monotonic() + random.uniform(0.5, 1.5) * (BRISK_GAP if first else gap)
                while time.monotonic() < resume:
                    if self._abandoned.wait(0.05) or not (first or more()):
                        return
                self.timeline.append(f"{time.strftime('%X')} {fault.__name__}")
                fault(random)
                self.struck[fault.__name__] += 1
            first = False

    @contextmanager
    def _victim(self, random: Random) -> Iterator[Worker]:
        """A worker that no other track is using."""
        with self._lock:
            worker = self._free.pop(int(random.random() * len(self._free)))
        try:
            self._revive(worker)
            self.timeline.append(f"{time.strftime('%X')}   on {worker.name}")
            yield worker
        finally:
            self._free.append(worker)

    def _revive(self, worker: Worker) -> None:
        if not worker.alive:
            self.misbehaviour.append(f"{worker.name} exited by itself ({worker.returncode})")
            _start(worker)

    def shut_down(self, worker: Worker, how: signal.Signals) -> None:
        worker.signal(how)
        try:
            worker.wait(SHUTDOWN_LIMIT)
        except subprocess.TimeoutExpired:
            self.misbehaviour.append(f"{worker.name} ignored {how.name} for {SHUTDOWN_LIMIT} s")

    def _restart(self, random: Random, how: signal.Signals) -> None:
        with self._victim(random) as worker:
            self.shut_down(worker, how)
            _start(worker)

    def kill_worker(self, random: Random) -> None:
        self._restart(random, signal.SIGKILL)

    def warm_restart(self, random: Random) -> None:
        self._restart(random, signal.SIGTERM)

    def cold_restart(self, random: Random) -> None:
        self._restart(random, signal.SIGQUIT)

    def kill_child(self, random: Random) -> None:
        with self._victim(random) as worker, suppress(ProcessLookupError):
            children, choice = worker.children(), random.random()
            if children:
                os.kill(children[int(choice * len(children))], signal.SIGKILL)

    def freeze_worker(self, random: Random) -> None:
        seconds = random.uniform(1, 8) if self.struck["freeze_worker"] % 3 else LONG_FREEZE
        with self._victim(random) as worker:
            worker.freeze()
            time.sleep(seconds)
            worker.thaw()

    def restart_redis(self, random: Random) -> None:
        self._rig.redis.kill()
        time.sleep(random.uniform(0, 2))
        self._rig.redis.start()

    def restart_rabbitmq(self, random: Random) -> None:
        assert self._rig.rabbit
        if random.random() < 0.5:
            self._rig.rabbit.stop(SHUTDOWN_LIMIT)
        self._rig.rabbit.start()  # which kills one that is still running

    def fill_redis(self, random: Random) -> None:
        """At its limit it refuses some writes; well above it, all of them."""
        with self._rig.redis.client() as client:
            client.config_set("maxmemory-policy", "noeviction")
            for share in (1, 0.5):
                client.config_set("maxmemory", int(client.info("memory")["used_memory"] * share))
                time.sleep(random.uniform(0.5, 1.5))
            client.config_set("maxmemory", 0)

    def drop_connections(self, random: Random) -> None:
        for proxy in self._rig.proxies:
            proxy.drop_connections()

    def drop_replies(self, random: Random) -> None:
        store, *broker = self._rig.proxies
        for request in random.sample(STORE_REQUESTS, len(STORE_REQUESTS)):
            store.drop_next_reply(request)
            time.sleep(0.1)
        for proxy in broker:
            proxy.drop_next_reply(b"x-resilience")  # the confirm of a job that has waited
            proxy.drop_next_reply(b"argsrepr")

    def provider_outage(self, random: Random) -> None:
        paths = random.sample(PATHS, 3)
        for path in paths:
            self._rig.provider.fail(path, 503)
        time.sleep(random.uniform(1, 4))
        for path in paths:
            self._rig.provider.heal(path)

    def provider_drops_replies(self, random: Random) -> None:
        for path in PATHS:
            self._rig.provider.drop(path, times=random.randint(1, 4), after_applying=True)


def _start(worker: Worker) -> None:
    with suppress(RuntimeError, TimeoutError):  # the next fault, or the roll call, tells
        worker.start()
