"""The job of fitting a `Problem`, which several suites vary."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxmap as jm
from benchmarks.harness import Job, matches, ours
from benchmarks.harness.checks import Check
from benchmarks.scoring import meets_promise, reference
from benchmarks.workloads import Prior, Problem

FLAT = jm.Gaussian(scale=np.inf)
FAMILIES: dict[Prior, type[jm.Gaussian | jm.Laplace]] = {
    "gaussian": jm.Gaussian,
    "laplace": jm.Laplace,
}


def fit(
    prior: Prior,
    X: ArrayLike,
    y: ArrayLike,
    scale: ArrayLike,
    weight: ArrayLike | None = None,
    **options: Any,
) -> jm.Fit:
    return jm.fit(X, y, FAMILIES[prior](scale=scale), sample_weight=weight, **options)


def fit_job(title: str, problem: Problem, **changes: Any) -> Job:
    """jaxmap at its defaults, held to the accuracy promise, unless `changes` say otherwise."""
    each, shared = problem.split()
    solver = ours(partial(fit, problem.prior))
    job = Job(title, each=each, shared=shared, ours=solver, check=meets_promise(problem))
    return replace(job, **changes)


def gradient_job(title: str, problem: Problem, in_X: bool, solve: Callable | None = None) -> Job:
    """The gradient of the coefficients' squared norm, where each dataset has its own X."""
    coef = solve or (lambda X, y, scale: fit(problem.prior, X, y, scale).coef)
    slopes = jax.grad(lambda *data: jnp.sum(coef(*data) ** 2), (1, 2, 0) if in_X else (1, 2))
    solver = ours(jax.jit(lambda X, y, scale: slopes(X, y, scale)), lambda in_each: in_each[0])

    def in_y(k: int) -> np.ndarray:
        exact = reference(problem.take(np.array([k]))).coef[0]
        X, active = problem.X[k][:, exact != 0].astype(np.float64), exact[exact != 0]
        ridge = np.eye(len(active)) / problem.scale**2 if problem.prior == "gaussian" else 0
        return 2 * X @ np.linalg.solve(X.T @ X + ridge, active)

    return fit_job(title, problem, ours=solver, check=matches(in_y))


def flags_one_in(period: int, problem: Problem) -> Check:
    """Check that every `period`-th dataset is flagged, and that the others are right."""

    def exact(k: int) -> np.ndarray:
        if k % period == 0:
            return np.full(problem.X.shape[-1], np.nan)
        return reference(problem.take(np.array([k]))).coef

    return matches(exact)
