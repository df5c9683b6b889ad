"""The threads that run kernels on the host.

A `ThreadPoolExecutor` would not do: it refuses work once the main thread has ended, and in a forked
child it waits for threads that are gone.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any

THREADS = len(getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0))

_Jobs = SimpleQueue[tuple[Callable[[], None], Future[None]]]


def settle(job: Callable[[], Any], outcome: Future) -> None:
    """Run a function, and give the future its result or its error."""
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)


def _serve(jobs: _Jobs) -> None:
    while True:
        settle(*jobs.get())  # no name keeps a finished job's arrays alive


@cache
def _jobs_of(_process: int) -> _Jobs:
    jobs = _Jobs()
    for _ in range(THREADS):
        threading.Thread(target=_serve, name="jaxmap", args=(jobs,), daemon=True).start()
    return jobs


def submit(job: Callable[[], None]) -> Future[None]:
    """Run a function on one of this process's threads."""
    outcome = Future[None]()
    _jobs_of(os.getpid()).put((job, outcome))
    return outcome
