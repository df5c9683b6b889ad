"""The negative log posterior, its analytic gradient, and the check of one against the other."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._arguments import PRIOR_ARRAYS, align, collect
from jaxmap._batching import vmap_batch_axes
from jaxmap._linalg.products import dot, row_dot
from jaxmap._priors import Prior

_Dataset = dict[str, Array]


def _residual(data: _Dataset) -> tuple[Array, Array, Array]:
    """The design with no NaN in absent rows, the residual, and the row weights."""
    X, y = data["X"], data["y"]
    weights = data.get("sample_weight", jnp.ones_like(y))
    absent = weights == 0
    # Cleaning X without looking at the weights keeps a shared X shared.
    finite = jnp.isfinite(X).all(1)
    X = jnp.where(finite[:, None], X, 0)
    residual = jnp.where(finite, y, jnp.nan) - dot(X, data["coef"]) - data["intercept"]
    return X, jnp.where(absent, 0, residual), jnp.where(absent, 0, weights)


def _value(data: _Dataset, prior: Prior) -> Array:
    _, residual, weights = _residual(data)
    noise, absent = data["noise_scale"], weights == 0
    log_variance = 2 * jnp.log(noise) - jnp.log(jnp.where(absent, 1, weights))
    terms = weights * (residual / noise) ** 2 + log_variance + math.log(2 * math.pi)
    return jnp.where(absent, 0, terms).sum() / 2 + prior.neg_log_density(data["coef"])


def _gradient(data: _Dataset, prior: Prior) -> Array:
    X, residual, weights = _residual(data)
    noise = data["noise_scale"]
    return prior._form().gradient(data["coef"])[0] - row_dot(weights * residual / noise, X) / noise


def _gradient_distance(data: _Dataset, prior: Prior) -> Array:
    X, residual, weights = _residual(data)
    coef, noise = data["coef"], data["noise_scale"]
    automatic = jax.grad(lambda w: _value({**data, "coef": w}, prior))(coef)
    # y and Xw are terms of the formula, and unlike their difference outlast a perfect fit.
    row_sizes = jnp.where(weights == 0, 0, jnp.abs(residual) + dot(jnp.abs(X), jnp.abs(coef)))
    size = row_dot(weights * row_sizes / noise, jnp.abs(X)) / noise
    size += prior._form().gradient(coef)[1]
    return jnp.max(jnp.abs(automatic - _gradient(data, prior)) / jnp.where(size == 0, 1, size))


@partial(jax.jit, static_argnums=0)
def _over_batch(
    function: Callable[[_Dataset, Prior], Array], arguments: dict[str, Any], blank_prior: Any
) -> Array:
    def one(data: _Dataset) -> Array:
        return function(
            data, replace(blank_prior, **{k: data[k] for k in PRIOR_ARRAYS if k in data})
        )

    arrays, batch = align(arguments)
    return vmap_batch_axes(one, len(batch))(arrays)


def _evaluate(function: Callable[[_Dataset, Prior], Array], prior: Prior, **data: Any) -> Array:
    arguments = collect(prior, **data)
    blank = {name: None for name in PRIOR_ARRAYS if name in arguments}
    return _over_batch(function, arguments, replace(prior, **blank))  # type: ignore[type-var]


def neg_log_posterior(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
) -> Array:
    """`-log p(y | X, coef) - log p(coef)` for each dataset, with every normalising constant.

    `coef` is `(..., p)` and `intercept` is `(...)`; the other arguments are those of `fit`. Flat
    and pinned coefficients add no constant, a singular matrix counts by its pseudo-determinant,
    and off the prior's support the value is inf.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(_value, prior, coef=coef, X=X, y=y, **model)


def neg_log_posterior_grad(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
) -> Array:
    """The gradient of `neg_log_posterior` in `coef`, `(..., p)`, written out without autodiff.

    It is `-XᵀW(y - X coef - intercept) / σ²`, plus `Σ⁻¹(coef - loc)` for a Gaussian factor and
    `sign(coef - loc) / scale` for a Laplace factor, which is 0 at the kink.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(_gradient, prior, coef=coef, X=X, y=y, **model)


def check_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
) -> Array:
    """For each dataset, the distance of autodiff's gradient from `neg_log_posterior_grad`.

    It is relative to the summed sizes of the formula's terms, so it is near the rounding error of
    the dtype everywhere, even at the optimum, where those terms cancel.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(_gradient_distance, prior, coef=coef, X=X, y=y, **model)
