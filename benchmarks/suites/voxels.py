"""A general linear model and one t test for every voxel, beside nilearn."""

from functools import partial

import numpy as np
from jax import Array
from scipy.signal import lfilter

import jaxmap as jm
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, matches, ours

ROWS, COLUMNS = 300, 20
CONTRAST = np.eye(COLUMNS)[0]
# Estimates of ρ differ. nilearn rounds its own to a hundredth, and that alone moves t by 0.15.
TOLERANCES = {"ols": 1e-3, "ar1": 0.2}


def t_statistic(X: np.ndarray, y: np.ndarray, model: str) -> float:
    """By least squares, after whitening with the residuals' autocorrelation under "ar1"."""
    table = np.c_[X, y].astype(np.float64)
    if model == "ar1":
        residual = y - X @ np.linalg.lstsq(table[:, :-1], y)[0]
        rho = residual[1:] @ residual[:-1] / (residual @ residual)
        table = np.vstack([np.sqrt(1 - rho**2) * table[0], table[1:] - rho * table[:-1]])
    X, y = table[:, :-1], table[:, -1]
    coef, (misfit,), *_ = np.linalg.lstsq(X, y)
    variance = CONTRAST @ np.linalg.solve(X.T @ X, CONTRAST) * misfit / (ROWS - COLUMNS)
    return CONTRAST @ coef / np.sqrt(variance)


def t_tests(model: str, tiny: bool) -> Job:
    """The design has a column of ones, and the signals are near 1,000 with autocorrelated noise."""
    rng, voxels = np.random.default_rng(0), 100 if tiny else 100_000
    X = np.c_[lfilter([1], [1, -0.8], rng.normal(size=(ROWS, COLUMNS - 1)), axis=0), np.ones(ROWS)]
    noise = lfilter([10], [1, -0.3], rng.standard_normal((voxels, ROWS), np.float32))
    y = 1000 + 0.5 * rng.normal(size=(voxels, COLUMNS)) @ X.T + noise
    X, y = X.astype(np.float32), y.astype(np.float32)

    def with_jaxmap(X: Array, y: Array) -> tuple[Array, Array]:
        rho = "estimate" if model == "ar1" else None
        belief = jm.posterior(X, y, FLAT, noise_scale=jm.UnknownNoise(), autocorrelation=rho)
        test = belief.t_test(CONTRAST)
        return test.statistic, test.p_value

    def with_nilearn(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from nilearn.glm import compute_contrast
        from nilearn.glm.first_level import run_glm

        test = compute_contrast(*run_glm(y.T, X, noise_model=model), CONTRAST, stat_type="t")
        return test.stat(), test.p_value()

    def statistic(test: tuple) -> np.ndarray:
        return np.asarray(test[0])

    nilearn = Solver(
        "nilearn",
        with_nilearn,
        needs="nilearn.glm.first_level",
        convert={"y": np.asfortranarray},
        read=statistic,
    )
    fit = Solver("jaxmap", partial(jm.fit, prior=FLAT), "`fit`", on_device=True, baseline=True)
    return Job(
        f"{voxels:,} × {ROWS} × {COLUMNS}",
        each={"y": y},
        shared={"X": X},
        ours=ours(with_jaxmap, statistic),
        peers=[nilearn, fit],
        check=matches(lambda k: t_statistic(X, y[k], model), TOLERANCES[model], floor=1),
    )


JOBS = {"white": partial(t_tests, "ols"), "autocorrelated": partial(t_tests, "ar1")}
