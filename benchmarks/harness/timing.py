"""Wall-clock timing on a machine that other work may disturb."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

Call = Callable[[], Any]

# BLAS and OpenMP threads spin for about this long after a call, taking cores from the next one.
SETTLE_SECONDS = 0.15
BURST_SECONDS = 0.3
MOST_REPEATS = 200


@dataclass(frozen=True)
class Timed:
    """A result and its time. A solver that returns one is taken at its word."""

    result: Any
    seconds: float
    first_seconds: float | None = None  # where `seconds` is of a later, warm call


def timed(call: Call) -> Timed:
    """Time one call, until its JAX arrays are ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - start)


def shortest(call: Call, least: int = 1, patience: float = 6.0) -> float:
    """The shortest time in a burst of calls, since disturbance only ever adds time.

    The burst goes on for up to `patience` more seconds, until it has the `least` number of calls.
    """
    time.sleep(SETTLE_SECONDS)
    end, times = time.perf_counter() + BURST_SECONDS, [timed(call).seconds]
    while len(times) < MOST_REPEATS and time.perf_counter() < end + patience * (len(times) < least):
        times.append(timed(call).seconds)
    return min(times)
