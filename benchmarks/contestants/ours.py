"""jaxmap, at its default settings."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxmap as jm
from benchmarks.contestants.entry import Entry
from benchmarks.timing import Call
from benchmarks.workloads import Prior, Problem


def fit(prior: Prior, X: Any, y: Any, scale: Any, weight: Any = None, **options: Any) -> jm.Fit:
    family = jm.Gaussian if prior == "gaussian" else jm.Laplace
    return jm.fit(X, y, family(scale=scale), sample_weight=weight, **options)


def prepare(problem: Problem, _: None = None) -> Call:
    arrays = problem.convert(jnp.asarray).arrays
    return lambda: fit(problem.prior, *arrays)


def _coef(result: jm.Fit) -> np.ndarray:
    return np.asarray(result.coef)


ENTRIES = (
    Entry("jaxmap", "jaxmap", "gaussian", "fit", prepare, collect=_coef, on_device=True),
    Entry("jaxmap", "jaxmap", "laplace", "fit", prepare, collect=_coef, on_device=True),
)
