"""Wall-clock timing on a machine that other work may disturb."""

import time
from collections.abc import Callable
from typing import Any

import jax

Call = Callable[[], Any]

# BLAS and OpenMP threads spin for about this long after a call, taking cores from the next one.
SETTLE_SECONDS = 0.15
BURST_SECONDS = 0.3
MOST_REPEATS = 200


def timed(call: Call) -> tuple[float, Any]:
    """The seconds that one call takes to finish, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def burst(call: Call) -> list[float]:
    """Let other threads go quiet, then time a warm call once or, if it is short, many times."""
    time.sleep(SETTLE_SECONDS)
    times = [timed(call)[0]]
    while sum(times) < BURST_SECONDS and len(times) < MOST_REPEATS:
        times.append(timed(call)[0])
    return times


def best_times(*calls: Call, rounds: int = 3) -> list[float]:
    """Each call's shortest warm time, taking turns so that a slow spell hits all of them.

    Disturbance only ever adds time, which makes the minimum the steadiest statistic.
    """
    for call in calls:
        timed(call)
    turns = [[min(burst(call)) for call in calls] for _ in range(rounds)]
    return [min(times) for times in zip(*turns, strict=True)]
