"""One progress bar at a time, for a stream or a long call."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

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
