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
from jaxmap._model.likelihoods.base import Likelihood, Observed
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.priors.base import Family, Prior

_Dataset = dict[str, Array]
_Measure = Callable[[_Dataset, Likelihood, Prior], Array]


def _rows(data: _Dataset) -> tuple[Array, Observed, Array]:
    """X, what was observed, and the predictor, with no NaN in absent rows."""
    weights = data.get("sample_weight", jnp.ones_like(data["y"]))
    # Cleaning X without looking at the weights keeps a shared X shared.
    X, finite = finite_rows(data["X"])
    predictor = dot(X, data["coef"]) + data["intercept"] + data.get("offset", 0.0)
    parts = jnp.where(finite, data["y"], jnp.nan), predictor, weights
    y, predictor, weights = (jnp.where(weights == 0, 0, part) for part in parts)
    return X, Observed(y, weights, data["noise_scale"]), predictor


def _value(data: _Dataset, likelihood: Likelihood, prior: Prior) -> Array:
    return likelihood._neg_log_density(*_rows(data)[1:]) + prior.neg_log_density(data["coef"])


def _gradient(data: _Dataset, likelihood: Likelihood, prior: Prior) -> Array:
    X, rows, predictor = _rows(data)
    return prior._gradient(data["coef"])[0] + row_dot(likelihood._gradient(rows, predictor), X)


def _gradient_distance(data: _Dataset, likelihood: Likelihood, prior: Prior) -> Array:
    (X, rows, predictor), coef = _rows(data), data["coef"]
    automatic = jax.grad(lambda w: _value({**data, "coef": w}, likelihood, prior))(coef)
    # The predictor's terms are among the formula's, and unlike its value outlast a perfect fit.
    terms = dot(jnp.abs(X), jnp.abs(coef)) + float(not likelihood._has_noise)
    row_sizes = jnp.abs(likelihood._gradient(rows, predictor))
    row_sizes += likelihood._curvature(rows, predictor) * terms
    size = row_dot(row_sizes, jnp.abs(X)) + prior._gradient(coef)[1]
    return jnp.max(ratio(jnp.abs(automatic - _gradient(data, likelihood, prior)), size))


@partial(jax.jit, static_argnums=(0, 1))
def _over_batch(function: _Measure, family: Family, arguments: dict[str, Any]) -> Array:
    def one(data: _Dataset) -> Array:
        return function(data, family.build_likelihood(data) or GaussianNoise(), family.build(data))

    arrays, batch = align(arguments)
    return vmap_batch_axes(one, len(batch))(arrays)


def _evaluate(function: _Measure, prior: Prior, **data: Any) -> Array:
    known_noise(data["noise_scale"], "Give its value, such as a result's noise_scale.")
    return _over_batch(function, Family.of(prior, data["likelihood"]), collect(prior, **data)[0])


def neg_log_posterior(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """`-log p(y | X, coef) - log p(coef)` for each dataset, with every normalising constant.

    `coef` is `(..., p)` and `intercept` is `(...)`; the other arguments are those of `fit`. Flat
    and pinned coefficients add no constant, a singular matrix counts by its pseudo-determinant,
    and off the prior's support the value is inf.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(
        _value, prior, coef=coef, X=X, y=y, likelihood=likelihood, offset=offset, **model
    )


def neg_log_posterior_grad(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """The gradient of `neg_log_posterior` in `coef`, `(..., p)`, written out without autodiff.

    It is `-XᵀW(y - X coef - intercept) / σ²`, plus `Σ⁻¹(coef - loc)` for a Gaussian factor and
    `sign(coef - loc) / scale` for a Laplace factor, which is 0 at the kink. Under a likelihood the
    first term is `Xᵀ` times the derivative of each row's loss in its predictor.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(
        _gradient, prior, coef=coef, X=X, y=y, likelihood=likelihood, offset=offset, **model
    )


def check_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """For each dataset, the distance of autodiff's gradient from `neg_log_posterior_grad`.

    It is relative to the summed sizes of the formula's terms, so it is near the rounding error of
    the dtype everywhere, even at the optimum, where those terms cancel.
    """
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "intercept": intercept}
    return _evaluate(
        _gradient_distance,
        prior,
        coef=coef,
        X=X,
        y=y,
        likelihood=likelihood,
        offset=offset,
        **model,
    )
