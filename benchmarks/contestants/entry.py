"""What the benchmark needs to know about one way of solving a problem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from benchmarks.timing import Call
from benchmarks.workloads import Layout, Prior, Problem

TOLERANCES = tuple(float(f"{m}e-{e}") for e in range(1, 11) for m in (3, 1))


@dataclass(frozen=True)
class Entry:
    peer: str  # its name on the command line and in the table
    module: str  # skipped unless this is installed
    prior: Prior
    method: str  # "{}" stands for the setting
    # Converts the inputs to the library's own types, untimed, and returns the call to time.
    prepare: Callable[[Problem, Any], Call]
    settings: Sequence[Any] = (None,)  # cheapest first: the first that passes is timed
    layouts: Sequence[Layout] = get_args(Layout)
    collect: Callable[[Any], np.ndarray] = np.asarray  # its result as coefficients, untimed
    looped: bool = False  # a Python loop of small calls, fastest with one BLAS thread
    on_device: bool = False  # uses the accelerator when there is one
    small_sample: bool = False  # too slow to search its settings on the whole scored sample
