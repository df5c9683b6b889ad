"""Count, robust and binary fits, beside edgeR, glmnet, other libraries and plain JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax import Array
from scipy.optimize import least_squares, minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxmap as jm
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, matches, ours, r_solver

TOLERANCE = 1e-2
# The plain loops stop once no coefficient of the batch moves by this much.
PLAIN_STEP, PLAIN_LIMIT = 1e-4, 50
HUBER_THRESHOLD, PIXEL_NOISE = 1.345, 0.3
IN_FLOAT64 = dict.fromkeys(("X", "y"), np.float64)
EDGER = "glmFit(y, X, dispersion = alpha, offset = offset, prior.count = 0)$coefficients"
GLMNET = """
    t(sapply(seq_len(nrow(y)), function(k) as.vector(
        glmnet(X[k, , ], y[k, ], "binomial", lambda = {} / ncol(y),
               intercept = FALSE, standardize = FALSE)$beta)))
"""


def plain_newton(weigh: Callable, X: Array, start: Array, *data: Array) -> Array:
    """`weigh(predictor, *data)` gives one dataset's weights and working residuals."""

    def solve(weights: Array, target: Array) -> Array:
        return jnp.linalg.solve(X.T @ (weights[:, None] * X), X.T @ (weights * target))

    def one(start: Array, *data: Array) -> Array:
        def step(state: tuple) -> tuple:
            change = solve(*weigh(X @ state[0], *data))
            return state[0] + change, jnp.abs(change).max(), state[2] + 1

        first = solve(data[1], start), jnp.inf, 0
        return jax.lax.while_loop(
            lambda s: (s[1] > PLAIN_STEP) & (s[2] < PLAIN_LIMIT), step, first
        )[0]

    return jax.vmap(one)(start, *data)


def genes(tiny: bool) -> Job:
    count, rng = 16 if tiny else 20_000, np.random.default_rng(0)
    X = np.c_[np.ones(12), np.arange(12) % 2, rng.normal(size=12)]
    coef = rng.normal([5, 0, 0], [1.2, 0.5, 0.2], (count, 3))
    offset, alpha = rng.normal(0, 0.3, 12), rng.uniform(0.02, 0.5, count)
    y = rng.poisson(rng.gamma(1 / alpha[:, None], alpha[:, None] * np.exp(coef @ X.T + offset)))

    def with_jaxmap(X: Array, y: Array, offset: Array, alpha: Array) -> jm.Fit:
        return jm.fit(X, y, FLAT, likelihood=jm.NegativeBinomial(alpha), offset=offset)

    def glm(X: np.ndarray, y: np.ndarray, offset: np.ndarray, alpha: float) -> np.ndarray:
        return sm.GLM(y, X, sm.families.NegativeBinomial(alpha=alpha), offset).fit().params

    @jax.jit
    def plain(X: Array, y: Array, offset: Array, alpha: Array) -> Array:
        def weigh(linear: Array, y: Array, _: Array, alpha: Array) -> tuple[Array, Array]:
            mean = jnp.exp(linear + offset)
            weights = mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
            return weights, (y - mean) / (1 + alpha * mean) / weights

        return plain_newton(weigh, X, jnp.log(y + 0.25) - offset, y, y + 1, alpha)

    return Job(
        f"negative binomial, {count:,} × 12 × 3",
        each={"y": np.float32(y), "alpha": np.float32(alpha)},
        shared={"X": np.float32(X), "offset": np.float32(offset)},
        ours=ours(with_jaxmap),
        peers=[
            r_solver("edgeR", EDGER, "glmFit"),
            Solver("jax", plain, "Newton's method", on_device=True),
        ],
        check=matches(lambda k: glm(X, y[k], offset, alpha[k]), TOLERANCE),
    )


def pixels(noise: float | None, tiny: bool) -> Job:
    count, rng, t = 16 if tiny else 100_000, np.random.default_rng(0), np.linspace(0, 8, 200)
    waves = [wave(2 * np.pi * k * t) for k in (1, 2) for wave in (np.sin, np.cos)]
    X = np.c_[np.ones(200), t - 4, np.transpose(waves)]
    y = rng.normal(size=(count, 6)) @ X.T + rng.normal(0, PIXEL_NOISE, (count, 200))
    y += (rng.random(y.shape) < 0.1) * rng.uniform(1, 10, y.shape)
    seen = rng.random(y.shape) < 0.7

    def with_jaxmap(X: Array, y: Array, seen: Array) -> jm.Fit:
        return jm.fit(X, y, FLAT, likelihood=jm.Huber(), noise_scale=noise, sample_weight=seen)

    def rlm(X: np.ndarray, y: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return sm.RLM(y[seen > 0], X[seen > 0]).fit().params

    def exact(k: int) -> np.ndarray:
        start, rows, values = rlm(X, y[k], seen[k]), X[seen[k]], y[k, seen[k]]
        if noise is None:
            return start
        loss = {"loss": "huber", "f_scale": HUBER_THRESHOLD * noise}
        return least_squares(lambda coef: rows @ coef - values, start, **loss).x

    def weigh(linear: Array, y: Array, seen: Array) -> tuple[Array, Array]:
        sizes = jnp.abs(y - linear)
        scale = noise or jnp.nanmedian(jnp.where(seen > 0, sizes, jnp.nan)) / 0.6745
        return seen * jnp.minimum(1, HUBER_THRESHOLD * scale / sizes), y - linear

    plain = jax.jit(lambda X, y, seen: plain_newton(weigh, X, y, y, seen))
    return Job(
        f"Huber, σ {'given' if noise else 'unknown'}, {count:,} × 200 × 6 with gaps",
        each={"y": np.float32(y), "seen": np.float32(seen)},
        shared={"X": np.float32(X)},
        ours=ours(with_jaxmap),
        peers=[
            Solver("jax", plain, "reweighting", sample=None if noise else 10_000, on_device=True)
        ],
        check=matches(exact, TOLERANCE),
    )


def trials(tiny: bool) -> Job:
    count, rng, strength = 4 if tiny else 4096, np.random.default_rng(0), 5.0
    X = rng.standard_normal((count, 200, 50), np.float32)
    coef = rng.normal(size=(count, 50, 1)) * (np.arange(50) < 5)[:, None]
    y = (rng.logistic(size=(count, 200)) < (X @ coef)[..., 0]).astype(np.float32)

    def sklearn(X: np.ndarray, y: np.ndarray, solver: str) -> np.ndarray:
        model = LogisticRegression(alpha=strength, l1_ratio=1, fit_intercept=False, solver=solver)
        return model.fit(X, y).coef_

    def skglm(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from skglm import SparseLogisticRegression

        return SparseLogisticRegression(strength / 200, fit_intercept=False).fit(X, y).coef_

    def glum(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from glum import GeneralizedLinearRegressor

        penalty = {"alpha": strength / 200, "l1_ratio": 1, "fit_intercept": False}
        return GeneralizedLinearRegressor(family="binomial", **penalty).fit(X, y).coef_

    def exact(k: int) -> np.ndarray:
        """The coefficients' positive and negative parts have a smooth loss, within bounds."""
        both = np.c_[X[k], -X[k]].astype(np.float64)

        def loss(parts: np.ndarray) -> tuple[float, np.ndarray]:
            linear = both @ parts
            value = np.logaddexp(0, linear).sum() - y[k] @ linear + strength * parts.sum()
            return value, (expit(linear) - y[k]) @ both + strength

        parts = minimize(loss, np.zeros(100), jac=True, bounds=[(0, None)] * 100, tol=1e-12).x
        return parts[:50] - parts[50:]

    prior = jm.Laplace(scale=1 / strength)
    looped = partial(Solver, convert=IN_FLOAT64, loop=True)
    solvers = ("newton-cd", "newton-cd-gram")  # these need scikit-learn 1.10
    return Job(
        f"logistic lasso, {count:,} × 200 × 50",
        each={"X": X, "y": y},
        ours=ours(lambda X, y: jm.fit(X, y, prior, likelihood=jm.Bernoulli())),
        peers=[
            *(looped("sklearn", partial(sklearn, solver=name), name) for name in solvers),
            r_solver("glmnet", GLMNET.format(strength), sample=64),
            looped("skglm", skglm, needs="skglm"),
            looped("glum", glum, needs="glum"),
        ],
        check=matches(exact, TOLERANCE),
    )


JOBS = {
    "genes": genes,
    "pixels": partial(pixels, None),
    "pixels-of-known-noise": partial(pixels, PIXEL_NOISE),
    "trials": trials,
}
