"""Time robust, binary and count fits beside loops over other libraries, and plain JAX."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax import Array
from sklearn.linear_model import LogisticRegression

import jaxmap as jm
from benchmarks.races import Race, Rival, loop, main

FLAT = jm.Gaussian(scale=np.inf)
# The plain loops stop once no coefficient of the batch moves by this much.
PLAIN_STEP, PLAIN_LIMIT = 1e-4, 50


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


def genes(tiny: bool) -> Race:
    count, rng = 50 if tiny else 20_000, np.random.default_rng(0)
    X = np.c_[np.ones(12), np.arange(12) % 2, rng.normal(size=12)]
    coef = rng.normal([5, 0, 0], [1.2, 0.5, 0.2], (count, 3))
    offset, alpha = rng.normal(0, 0.3, 12), rng.uniform(0.02, 0.5, count)
    y = rng.poisson(rng.gamma(1 / alpha[:, None], alpha[:, None] * np.exp(coef @ X.T + offset)))
    X_, y_, offset_, alpha_ = (jnp.asarray(a, jnp.float32) for a in (X, y, offset, alpha))

    def weigh(linear: Array, y: Array, _: Array, alpha: Array) -> tuple[Array, Array]:
        mean = jnp.exp(linear + offset_)
        weights = mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
        return weights, (y - mean) / (1 + alpha * mean) / weights

    def theirs(k: int) -> np.ndarray:
        return sm.GLM(y[k], X, sm.families.NegativeBinomial(alpha=alpha[k]), offset).fit().params

    plain = jax.jit(lambda y, a: plain_newton(weigh, X_, jnp.log(y + 0.25) - offset_, y, y + 1, a))
    model: dict[str, Any] = {"likelihood": jm.NegativeBinomial(alpha_), "offset": offset_}
    return Race(
        f"negative binomial, {count:,} × 12 × 3",
        lambda: jm.fit(X_, y_, FLAT, **model).coef,
        [loop("statsmodels", theirs, 300, count), Rival("plain JAX", partial(plain, y_, alpha_))],
    )


def _pixels(unknown: bool, tiny: bool) -> Race:
    count, rng, t = 50 if tiny else 100_000, np.random.default_rng(0), np.linspace(0, 8, 200)
    waves = [wave(2 * np.pi * k * t) for k in (1, 2) for wave in (np.sin, np.cos)]
    X = np.c_[np.ones(200), t - 4, np.transpose(waves)]
    y = rng.normal(size=(count, 6)) @ X.T + rng.normal(0, 0.3, (count, 200))
    y += (rng.random(y.shape) < 0.1) * rng.uniform(1, 10, y.shape)
    seen = rng.random(y.shape) < 0.7
    X_, y_, seen_ = (jnp.asarray(a, jnp.float32) for a in (X, y, seen))

    def weigh(linear: Array, y: Array, seen: Array) -> tuple[Array, Array]:
        sizes = jnp.abs(y - linear)
        noise = jnp.nanmedian(jnp.where(seen > 0, sizes, jnp.nan)) / 0.6745 if unknown else 0.3
        return seen * jnp.minimum(1, 1.345 * noise / sizes), y - linear

    def theirs(k: int) -> np.ndarray:
        return sm.RLM(y[k, seen[k]], X[seen[k]]).fit().params

    # Sorting makes the plain loop slow enough to time on a part.
    part = count // 10 if unknown else count
    plain = partial(jax.jit(lambda y, w: plain_newton(weigh, X_, y, y, w)), y_[:part], seen_[:part])
    model: dict[str, Any] = {"sample_weight": seen_, "likelihood": jm.Huber()}
    model["noise_scale"] = jm.UnknownNoise() if unknown else 0.3
    return Race(
        f"Huber, σ {'unknown' if unknown else 'given'}, {count:,} × 200 × 6 with gaps",
        lambda: jm.fit(X_, y_, FLAT, **model).coef,
        [
            *[loop("statsmodels", theirs, 200, count)] * unknown,
            Rival("plain JAX", plain, part / count),
        ],
    )


def pixels(tiny: bool) -> Race:
    return _pixels(True, tiny)


def pixels_of_known_noise(tiny: bool) -> Race:
    return _pixels(False, tiny)


def trials(tiny: bool) -> Race:
    count, rng, strength = 8 if tiny else 4096, np.random.default_rng(0), 5.0
    X = rng.standard_normal((count, 200, 50), np.float32)
    coef = rng.normal(size=(count, 50, 1)) * (np.arange(50) < 5)[:, None]
    y = (rng.logistic(size=(count, 200)) < (X @ coef)[..., 0]).astype(np.float32)
    X_, y_ = jnp.asarray(X), jnp.asarray(y)
    lasso = partial(LogisticRegression, alpha=strength, l1_ratio=1, fit_intercept=False)
    models = {
        f"scikit-learn, {name}": lasso(solver=name) for name in ("newton-cd", "newton-cd-gram")
    }
    if find_spec("skglm"):
        from skglm import SparseLogisticRegression

        models["skglm"] = SparseLogisticRegression(strength / 200, fit_intercept=False)
    if find_spec("glum"):
        from glum import GeneralizedLinearRegressor

        models["glum"] = GeneralizedLinearRegressor(
            family="binomial", alpha=strength / 200, l1_ratio=1, fit_intercept=False
        )

    def theirs(model: Any, k: int) -> np.ndarray:
        return model.fit(np.float64(X[k]), np.float64(y[k])).coef_

    return Race(
        f"logistic lasso, {count:,} × 200 × 50",
        lambda: jm.fit(X_, y_, jm.Laplace(scale=1 / strength), likelihood=jm.Bernoulli()).coef,
        [loop(name, partial(theirs, model), 128, count) for name, model in models.items()],
    )


if __name__ == "__main__":
    main("likelihoods", __doc__, genes, pixels, pixels_of_known_noise, trials)
