"""Tunes Celery's prefork pool in place. What it does with each job stays the same."""

import heapq
import select
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from celery.concurrency.asynpool import SCHED_STRATEGY_FAIR

_SWEEP_INTERVAL = 1.0


def tune(pool: Any, hub: Any) -> None:
    """Call as the worker registers with `hub`, which it does again on each reconnect."""
    if pool._pool is None:  # a cold shutdown has ended it during the reconnect
        return
    hub.call_repeatedly(_SWEEP_INTERVAL, _drop_cancelled_timers, hub.timer)
    # Celery often looks for a dead process an instant too soon, and then not for 5 s.
    hub.call_repeatedly(_SWEEP_INTERVAL, pool.maintain_pool)
    hub.call_soon(_replace_tick, pool._pool, hub)  # once the pool has registered too
    _keep_partial_reads(pool._pool._result_handler)
    _watch_dying_processes_again(pool._pool._pool)
    pool.flush = partial(_flush_unsent_jobs, pool._pool)


def _flush_unsent_jobs(processes: Any) -> None:
    """Celery also forgets a job that a process has just been sent, and then stops 30 s late."""
    sent = [job for job in processes._cache.values() if job._write_to and not job._accepted]
    for job in sent:
        job._accepted = True
    try:
        processes.flush()
    finally:
        for job in sent:
            job._accepted = job._time_accepted is not None


def _watch_dying_processes_again(processes: list[Any]) -> None:
    """Celery stops watching a process that is dying, and exits if it reconnects before the end."""
    for process in processes:
        if vars(process).get("_sentinel_poll", 0) is None:
            del process._sentinel_poll


def _keep_partial_reads(results: Any) -> None:
    """A reconnect drops the reader of a half-read result, and its process is never heard again."""
    if "_recv_message" in vars(results):
        return
    begin = results._recv_message
    readers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def resume_or_begin(add_reader: Any, fd: int, callback: Any) -> Any:
        process = results.fileno_to_outq[fd]
        reader = readers.get(process)
        if reader is None or not reader.gi_suspended:
            reader = readers[process] = begin(add_reader, fd, callback)
        return reader

    results._recv_message = resume_or_begin


def _replace_tick(processes: Any, hub: Any) -> None:
    if (tick := getattr(processes, "on_poll_start", None)) in hub.on_tick:
        hub.on_tick.remove(tick)
        hub.on_tick.add(_dispatcher(processes, hub))


def _dispatcher(processes: Any, hub: Any) -> Any:
    """Writes jobs to idle processes at once, where Celery first asks the loop if it may."""
    outbound, pipes = processes.outbound_buffer, processes._all_inqueues
    busy, writing = processes._busy_workers, processes._active_writes
    fair = processes.sched_strategy == SCHED_STRATEGY_FAIR

    def dispatch() -> None:
        if outbound and (idle := [*(pipes - writing - busy if fair else pipes - writing)]):
            _in_one_write(outbound[0])
            hub.consolidate_callback(idle[: len(outbound)])

    return dispatch


def _in_one_write(job: Any) -> None:
    """Two writes wake the process twice. A pipe takes one of this size whole or not at all."""
    header, body, size = job._payload
    if 0 < size <= select.PIPE_BUF - len(header):
        job._payload = (memoryview(b"".join((header, body))), body, 0)


def _drop_cancelled_timers(timer: Any) -> None:
    """kombu keeps a cancelled timer until it is due: for a job's time limit, minutes."""
    live = [scheduled for scheduled in timer._queue if not scheduled.entry.canceled]
    if len(live) < len(timer._queue):
        heapq.heapify(live)
        timer._queue[:] = live
