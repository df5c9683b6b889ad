"""Small jobs, whose time in a fresh process is nearly all tracing and compiling."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import expit

import jaxmap as jm
from benchmarks.fits import FAMILIES, fit, fit_job, flags_one_in, gradient_job
from benchmarks.harness import Job, Verdict, coefficients, ours
from benchmarks.harness.job import Arrays
from benchmarks.peers.jax_programs import batched, solve
from benchmarks.scoring import meets_promise
from benchmarks.suites import voxels
from benchmarks.workloads import WORKLOADS, Prior, Problem

SHAPE = (530, 121, 8)
DEGENERATE_EVERY = 200


def smaller(each: Arrays, shared: Arrays) -> tuple[Arrays, Arrays]:
    """One dataset and two rows fewer."""
    rows = {name: x[:-2] if name == "X" else x for name, x in shared.items()}
    return {name: x[:-1, :-2].copy() for name, x in each.items()}, rows


def plain(title: str, problem: Problem, jit: bool = False) -> Job:
    call = partial(fit, problem.prior)
    return fit_job(title, problem, ours=ours(jax.jit(call) if jit else call))


def degenerate(title: str, problem: Problem) -> Job:
    problem.X[::DEGENERATE_EVERY, :, 1] = problem.X[::DEGENERATE_EVERY, :, 0]
    problem = replace(problem, scale=np.float32(np.inf))
    return fit_job(title, problem, check=flags_one_in(DEGENERATE_EVERY, problem))


def correlated(ask: Callable[..., Array], title: str, problem: Problem) -> Job:
    """The prior is given as a covariance matrix, which is the identity."""
    prior = jm.Gaussian(cov=np.eye(problem.X.shape[-1], dtype=np.float32))
    return fit_job(title, problem, ours=ours(lambda X, y, scale: ask(X, y, prior), np.array))


def logistic_tuning(tiny: bool) -> Job:
    """The fit at the chosen scale is checked by its optimality conditions."""
    rng, (datasets, n, p) = np.random.default_rng(0), (4 if tiny else SHAPE[0], *SHAPE[1:])
    X = rng.standard_normal((datasets, n, p), np.float32)
    y = np.float32(rng.logistic(size=(datasets, n)) < X[..., 0])

    def tune(X: Array, y: Array) -> jm.Tuned:
        return jm.tune(X, y, jm.Laplace(), likelihood=jm.Bernoulli())

    def read(tuned: Any) -> np.ndarray:
        return np.c_[np.asarray(tuned.prior.scale)[:, :1], coefficients(tuned.fit)]

    def check(answer: np.ndarray) -> Verdict:
        scale, coef = answer[:, :1], answer[:, 1:]
        pull = scale * np.einsum("bn,bnp->bp", y - expit(np.einsum("bnp,bp->bn", X, coef)), X)
        error = np.where(coef == 0, np.abs(pull) - 1, np.abs(pull - np.sign(coef))).max()
        return Verdict(bool(error < 0.05), f"error {error:.0e}")

    title = f"{datasets} × {n} × {p}"
    return Job(title, each={"X": X, "y": y}, ours=ours(tune, read), check=check, resize=smaller)


def tests(model: str, tiny: bool) -> Job:
    return replace(voxels.tests(model, tiny, SHAPE), peers=(), resize=smaller)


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
    datasets, n, p = SHAPE
    workload = replace(WORKLOADS["lasso-small"], datasets=datasets, n=n, p=p).sized(tiny)
    problem = replace(workload.generate(), prior=prior, scale=np.float32(1))
    return replace(job(str(workload), problem, **options), resize=smaller)


JOBS = {
    "textbook-gradient": partial(small, textbook, "gaussian"),
    **{f"fit-{prior}": partial(small, plain, prior) for prior in FAMILIES},
    "fit-degenerate": partial(small, degenerate, "gaussian"),
    **{f"jit-fit-{prior}": partial(small, plain, prior, jit=True) for prior in FAMILIES},
    **{f"jit-grad-{prior}": partial(small, gradient_job, prior, in_X=True) for prior in FAMILIES},
    "tests": partial(tests, "ols"),
    "tests-autocorrelated": partial(tests, "ar1"),
    "cov-fit": partial(small, partial(correlated, lambda *call: jm.fit(*call).coef), "gaussian"),
    "cov-posterior": partial(
        small, partial(correlated, lambda *call: jm.posterior(*call).mean), "gaussian"
    ),
    **{f"tune-{prior}": partial(small, tuning, prior) for prior in FAMILIES},
    "tune-logistic": logistic_tuning,
    "jit-tune-laplace": partial(small, tuning, "laplace", jit=True),
}
