"""The negative log posterior, its analytic gradient, and the check of one against the other."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.call import Call, Goal
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.rows import finite_rows
from jaxmap._eager.program import program
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model import combinations
from jaxmap._model.arrays import is_single
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import FEATURES, STATIC, array
from jaxmap._model.likelihoods.base import Likelihood, Observed
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.priors.base import Prior
from jaxmap._model.shapes import aligned
from jaxmap._pytree import pytree


@pytree
@dataclass(frozen=True, eq=False)
class _Evaluating(Goal):
    """A function of the objective at a given point."""

    measure: Callable[[Call], Array] = field(metadata=STATIC)  # of one dataset
    coef: Any = array(FEATURES)
    intercept: Any = array()
    is_single: bool = field(default=False, metadata=STATIC)

    feature: ClassVar = combinations.OBJECTIVE

    def answer(self, call: Call) -> Array:
        call = call.warning_of_lost_data()
        return _over_batch(call.toward(replace(self, is_single=is_single(self.coef))))

    @property
    def point(self) -> Array:
        """The coefficients in their own floats, to which a prior must round its bounds too."""
        return self.coef.astype(jnp.float32) if self.is_single else self.coef


@program()
def _over_batch(call: Call) -> Array:
    call = aligned(call)
    return vmap_batch_axes(call.goal.measure, call.data.y.ndim - 1)(call)


def _rows(one: Call) -> tuple[Likelihood, Array, Observed, Array]:
    """The likelihood, X, what was observed, and the predictor, with no NaN in absent rows."""
    data, point = one.data, one.goal
    weights = jnp.ones_like(data.y) if data.sample_weight is None else data.sample_weight
    # Cleaning X without looking at the weights keeps a shared X shared.
    X, finite = finite_rows(data.X)
    predictor = dot(X, point.coef) + point.intercept + (0 if data.offset is None else data.offset)
    parts = jnp.where(finite, data.y, jnp.nan), predictor, weights
    y, predictor, weights = (jnp.where(weights == 0, 0, part) for part in parts)
    likelihood = one.model.likelihood or GaussianNoise()
    y = jnp.where(weights == 0, likelihood._stand_in, y)
    return likelihood, X, Observed(y, weights, one.model.noise.scale), predictor


def _value(one: Call) -> Array:
    likelihood, _, rows, predictor = _rows(one)
    of_prior = one.model.prior.neg_log_density(one.goal.point).astype(predictor.dtype)
    return likelihood._neg_log_density(rows, predictor) + of_prior


def _gradient(one: Call) -> Array:
    likelihood, X, rows, predictor = _rows(one)
    of_prior = one.model.prior._gradient(one.goal.point)[0].astype(X.dtype)
    return of_prior + row_dot(likelihood._gradient(rows, predictor), X)


def _gradient_distance(one: Call) -> Array:
    (likelihood, X, rows, predictor), coef = _rows(one), one.goal.coef
    automatic = jax.grad(lambda w: _value(one.toward(replace(one.goal, coef=w))))(coef)
    # The predictor's terms are among the formula's, and unlike its value outlast a perfect fit.
    terms = dot(jnp.abs(X), jnp.abs(coef)) + float(not likelihood._has_noise)
    row_sizes = jnp.abs(likelihood._gradient(rows, predictor))
    row_sizes += likelihood._curvature(rows, predictor) * terms
    size = row_dot(row_sizes, jnp.abs(X)) + one.model.prior._gradient(coef)[1]
    return jnp.max(ratio(jnp.abs(automatic - _gradient(one)), size))


@entry_point
def neg_log_posterior(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike | None = None,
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
    return Call.of(_Evaluating, measure=_value, **locals()).read().answer()


@entry_point
def neg_log_posterior_grad(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike | None = None,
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
    return Call.of(_Evaluating, measure=_gradient, **locals()).read().answer()


@entry_point
def check_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    intercept: ArrayLike = 0.0,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """For each dataset, the distance of autodiff's gradient from `neg_log_posterior_grad`.

    It is relative to the summed sizes of the formula's terms, so it is near the rounding error of
    the dtype everywhere, even at the optimum, where those terms cancel.
    """
    return Call.of(_Evaluating, measure=_gradient_distance, **locals()).read().answer()
