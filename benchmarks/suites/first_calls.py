"""Small jobs, in which a fresh process spends nearly all its time compiling."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxmap as jm
from benchmarks.fits import FAMILIES, fit, fit_job, flags_one_in, gradient_job
from benchmarks.harness import Job, Verdict, coefficients, ours
from benchmarks.peers.jax_programs import batched, solve
from benchmarks.scoring import meets_promise
from benchmarks.workloads import WORKLOADS, Prior, Problem

DEGENERATE_EVERY = 200


def plain(title: str, problem: Problem, jit: bool = False) -> Job:
    call = partial(fit, problem.prior)
    return fit_job(title, problem, ours=ours(jax.jit(call) if jit else call))


def degenerate(title: str, problem: Problem) -> Job:
    problem.X[::DEGENERATE_EVERY, :, 1] = problem.X[::DEGENERATE_EVERY, :, 0]
    problem = replace(problem, scale=np.float32(np.inf))
    return fit_job(title, problem, check=flags_one_in(DEGENERATE_EVERY, problem))


def posterior(title: str, problem: Problem) -> Job:
    mean = ours(
        lambda X, y, scale: jm.posterior(X, y, jm.Gaussian(), noise_scale=1.0).mean, np.array
    )
    return fit_job(title, problem, ours=mean)


def tuning(title: str, problem: Problem, jit: bool = False) -> Job:
    """The fit is checked at the scale that was chosen. The tuning suite checks the choice."""
    family, power = FAMILIES[problem.prior], 1 if problem.prior == "gaussian" else 2

    def tune(X: Array, y: Array, scale: Array) -> jm.Tuned:
        return jm.tune(X, y, family())

    def read(tuned: Any) -> np.ndarray:
        noise = np.asarray(tuned.noise_scale)[:, None]
        return np.c_[np.asarray(tuned.prior.scale)[:, :1] / noise**power, coefficients(tuned.fit)]

    def check(answer: np.ndarray) -> Verdict:
        return meets_promise(replace(problem, scale=answer[:, :1]))(answer[:, 1:])

    return fit_job(title, problem, ours=ours(jax.jit(tune) if jit else tune, read), check=check)


def textbook(title: str, problem: Problem) -> Job:
    """Plain JAX's wait is the unit for ours."""
    job = gradient_job(title, problem, in_X=True, solve=partial(batched, solve))
    return replace(job, ours=replace(job.ours, name="jax"))


def small(job: Callable[..., Job], prior: Prior, tiny: bool, **options: bool) -> Job:
    workload = replace(WORKLOADS["lasso-small"], datasets=1000).sized(tiny)
    problem = replace(workload.generate(), prior=prior, scale=np.float32(1))
    return job(str(workload), problem, **options)


JOBS = {
    "textbook-gradient": partial(small, textbook, "gaussian"),
    **{f"fit-{prior}": partial(small, plain, prior) for prior in FAMILIES},
    "fit-degenerate": partial(small, degenerate, "gaussian"),
    **{f"jit-fit-{prior}": partial(small, plain, prior, jit=True) for prior in FAMILIES},
    **{f"jit-grad-{prior}": partial(small, gradient_job, prior, in_X=True) for prior in FAMILIES},
    "posterior": partial(small, posterior, "gaussian"),
    **{f"tune-{prior}": partial(small, tuning, prior) for prior in FAMILIES},
    "jit-tune-laplace": partial(small, tuning, "laplace", jit=True),
}
