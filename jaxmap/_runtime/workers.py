"""The threads that run kernels on the host, and the progress bar that a long job shows.

A `ThreadPoolExecutor` would not do: it refuses work once the main thread has ended, and in a forked
child it waits for threads that are gone.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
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


_SHOWING = threading.Lock()


@contextmanager
def progress_bar(
    total: int | None, first: int = 0, shown: bool | None = None, delay: float = 1.0
) -> Iterator[Callable[[int], object]]:
    """A function to call with the number of datasets that are done.

    By default the bar is shown after `delay` seconds, on a terminal, if tqdm is installed and no
    other bar is shown.
    """
    is_only = _SHOWING.acquire(blocking=False)
    try:
        if shown or (shown is None and is_only and sys.stderr.isatty() and find_spec("tqdm")):
            from tqdm.auto import tqdm

            with tqdm(
                total=total, initial=first, unit=" datasets", unit_scale=True, delay=delay
            ) as bar:
                yield lambda done: bar.update(done - bar.n)
        else:
            yield lambda _: None
    finally:
        if is_only:
            _SHOWING.release()
