"""The negative log posterior, its analytic gradient, and the check of one against the other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.arguments import align, collect, known_noise
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.rows import finite_rows
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.priors.base import Family, Prior

_Dataset = dict[str, Array]
_Measure = Callable[[_Dataset, GaussianNoise, Prior], Array]


def _rows(data: _Dataset) -> tuple[Array, Array, Array, Array]:
    """X, y, the predictor and the weights, with no NaN in absent rows."""
    weights = data.get("sample_weight", jnp.ones_like(data["y"]))
    # Cleaning X without looking at the weights keeps a shared X shared.
    X, finite = finite_rows(data["X"])
    parts = jnp.where(finite, data["y"], jnp.nan), dot(X, data["coef"]) + data["intercept"], weights
    y, predictor, weights = (jnp.where(weights == 0, 0, part) for part in parts)
    return X, y, predictor, weights


def _value(data: _Dataset, noise: GaussianNoise, prior: Prior) -> Array:
    return noise.neg_log_density(*_rows(data)[1:]) + prior.neg_log_density(data["coef"])


def _gradient(data: _Dataset, noise: GaussianNoise, prior: Prior) -> Array:
    X, y, predictor, weights = _rows(data)
    return prior._gradient(data["coef"])[0] + row_dot(noise.gradient(y, predictor, weights), X)


def _gradient_distance(data: _Dataset, noise: GaussianNoise, prior: Prior) -> Array:
    (X, y, predictor, weights), coef = _rows(data), data["coef"]
    automatic = jax.grad(lambda w: _value({**data, "coef": w}, noise, prior))(coef)
    # y and Xw are terms of the formula, and unlike their difference outlast a perfect fit.
    row_sizes = noise.curvature(weights * (jnp.abs(y - predictor) + dot(jnp.abs(X), jnp.abs(coef))))
    size = row_dot(row_sizes, jnp.abs(X)) + prior._gradient(coef)[1]
    return jnp.max(ratio(jnp.abs(automatic - _gradient(data, noise, prior)), size))


@partial(jax.jit, static_argnums=(0, 1))
def _over_batch(function: _Measure, family: Family, arguments: dict[str, Any]) -> Array:
    def one(data: _Dataset) -> Array:
        return function(data, GaussianNoise(data["noise_scale"]), family.build(data))

    arrays, batch = align(arguments)
    return vmap_batch_axes(one, len(batch))(arrays)


def _evaluate(function: _Measure, prior: Prior, **data: Any) -> Array:
    known_noise(data["noise_scale"], "Give its value, such as a posterior's noise_scale.")
    return _over_batch(function, Family.of(prior), collect(prior, **data)[0])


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
