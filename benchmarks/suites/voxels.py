"""A general linear model with a t and an F test for every voxel, beside nilearn and limma."""

from functools import partial

import numpy as np
from jax import Array
from scipy.signal import lfilter

import jaxmap as jm
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, Verdict, matches, ours, r_solver
from benchmarks.reml import generalised, with_autocorrelation

# The t test is of the first column, and the F test of this many.
TESTED = 3
TOLERANCE = 1e-3
# nilearn takes ρ from the residuals and rounds it to a hundredth, which alone moves t by 0.15.
NILEARN_TOLERANCE = 0.2
# limma's ordinary statistics, since the job has no pooling.
LIMMA = f"""
    fit <- lmFit(y, X)
    tested <- 1:{TESTED}
    b <- fit$coefficients[, tested] / fit$sigma
    t <- b[, 1] / fit$stdev.unscaled[, 1]
    f <- rowMeans(b %*% solve(fit$cov.coefficients[tested, tested]) * b)
    dof <- fit$df.residual
    p <- cbind(2 * pt(-abs(t), dof), pf(f, length(tested), dof, lower.tail = FALSE))
    cbind(t, f)
"""


def statistics(X: np.ndarray, y: np.ndarray, model: str) -> tuple[float, float]:
    """t and F by generalised least squares. ρ is REML's, or under "lag" that of the residuals."""
    if model == "ar1":
        found = with_autocorrelation(X, y, np.ones(len(y)))
    else:
        residual, rows = y - X @ np.linalg.lstsq(np.float64(X), y)[0], np.arange(len(y))
        rho = residual[1:] @ residual[:-1] / (residual @ residual) * (model == "lag")
        found = generalised(X, y, rho ** np.abs(rows[:, None] - rows))
    coef, cov = found.coef[:TESTED], found.cov[:TESTED, :TESTED]
    return coef[0] / np.sqrt(cov[0, 0]), coef @ np.linalg.solve(cov, coef) / TESTED


def tests(
    model: str, tiny: bool, shape: tuple[int, int, int] = (100_000, 300, 20), absent: float = 0
) -> Job:
    """The design has a column of ones, and the signals are near 1,000 with autocorrelated noise."""
    rng, (voxels, n, p) = np.random.default_rng(0), (100 if tiny else shape[0], *shape[1:])
    X = np.c_[lfilter([1], [1, -0.8], rng.normal(size=(n, p - 1)), axis=0), np.ones(n)]
    noise = lfilter([10], [1, -0.3], rng.standard_normal((voxels, n), np.float32))
    y = 1000 + 0.5 * rng.normal(size=(voxels, p)) @ X.T + noise
    X, y, contrasts = X.astype(np.float32), y.astype(np.float32), np.eye(TESTED, p)
    seen = rng.random(y.shape, np.float32) >= absent

    def with_jaxmap(X: Array, y: Array, sample_weight: Array | None = None) -> tuple[Array, ...]:
        rho = "estimate" if model == "ar1" else None
        belief = jm.posterior(X, y, FLAT, autocorrelation=rho, sample_weight=sample_weight)
        t, f = belief.t_test(contrasts[0]), belief.f_test(contrasts)
        return t.statistic, f.statistic, t.p_value, f.p_value

    def with_nilearn(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        from nilearn.glm import compute_contrast
        from nilearn.glm.first_level import run_glm

        fitted = run_glm(y.T, X, noise_model=model)
        t = compute_contrast(*fitted, contrasts[0], stat_type="t")
        f = compute_contrast(*fitted, contrasts, stat_type="F")
        return t.stat(), f.stat(), t.p_value(), f.p_value()

    def read(found: tuple) -> np.ndarray:
        return np.stack(found[:2], -1)

    def reference(model: str, k: int) -> tuple[float, float]:
        return statistics(X[seen[k]], y[k, seen[k]], model)

    exact = matches(partial(reference, model), TOLERANCE, floor=1, sample=8)
    rough = matches(partial(reference, "lag"), NILEARN_TOLERANCE, floor=1, sample=8)

    def check(answer: np.ndarray) -> Verdict:
        found = exact(answer)
        if found.right or model != "ar1":
            return found
        return rough(answer)._replace(note="by the residuals' ρ")

    peers = [Solver("jaxmap", partial(jm.fit, prior=FLAT), "`fit`", on_device=True, baseline=True)]
    if not absent:  # nilearn takes no gaps, and limma then loops over the voxels
        needs, by_time = "nilearn.glm.first_level", {"y": np.asfortranarray}
        peers.append(Solver("nilearn", with_nilearn, needs=needs, convert=by_time, read=read))
        peers += [r_solver("limma", LIMMA, "lmFit")] * (model == "ols")
    return Job(
        f"{voxels:,} × {n} × {p}",
        each={"y": y} | ({"sample_weight": seen} if absent else {}),
        shared={"X": X},
        ours=ours(with_jaxmap, read),
        peers=peers,
        check=check,
    )


JOBS = {
    "white": partial(tests, "ols"),
    "masked": partial(tests, "ols", absent=0.1),
    "autocorrelated": partial(tests, "ar1"),
}
