"""The negative log posterior, and its gradient written out. Under Gaussian noise they are

‖√W (y - X w - b)‖² / 2σ² - log p(w) + constants,        -XᵀW (y - X w - b) / σ² - ∇ log p(w).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.rows import finite_rows
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.likelihoods.base import Likelihood, Observed
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.model import Data, Model


class Point(NamedTuple):
    """One dataset, its model, and where to evaluate its objective."""

    data: Data
    model: Model
    coef: Array
    intercept: Array
    is_single: bool  # whether the coefficients came in float32

    @property
    def as_given(self) -> Array:
        """The coefficients in their own floats, to which a prior must round its bounds too."""
        return self.coef.astype(jnp.float32) if self.is_single else self.coef


def _rows(at: Point) -> tuple[Likelihood, Array, Observed, Array]:
    """Return the likelihood, X, what was observed, and the predictor, all free of absent rows."""
    data = at.data
    weights = jnp.ones_like(data.y) if data.sample_weight is None else data.sample_weight
    # Cleaning X without looking at the weights keeps a shared X shared.
    X, finite = finite_rows(data.X)
    predictor = dot(X, at.coef) + at.intercept + (0 if data.offset is None else data.offset)
    parts = jnp.where(finite, data.y, jnp.nan), predictor, weights
    y, predictor, weights = (jnp.where(weights == 0, 0, part) for part in parts)
    likelihood = at.model.likelihood or GaussianNoise()
    y = jnp.where(weights == 0, likelihood._stand_in, y)
    return likelihood, X, Observed(y, weights, at.model.noise.scale), predictor


def value(at: Point) -> Array:
    """Return `-log p(y | X, w) - log p(w)`."""
    likelihood, _, rows, predictor = _rows(at)
    of_prior = at.model.prior.neg_log_density(at.as_given).astype(predictor.dtype)
    return likelihood._neg_log_density(rows, predictor) + of_prior


def gradient(at: Point) -> Array:
    """Return the gradient in w, without autodiff."""
    likelihood, X, rows, predictor = _rows(at)
    of_prior = at.model.prior._gradient(at.as_given)[0].astype(X.dtype)
    return of_prior + row_dot(likelihood._gradient(rows, predictor), X)


def gradient_distance(at: Point) -> Array:
    """Return how far autodiff's gradient is from `gradient`, over the sizes of its terms."""
    (likelihood, X, rows, predictor), coef = _rows(at), at.coef
    automatic = jax.grad(lambda w: value(at._replace(coef=w)))(coef)
    # The predictor's terms are among the formula's, and unlike its value outlast a perfect fit.
    terms = dot(jnp.abs(X), jnp.abs(coef)) + float(not likelihood._has_noise)
    row_sizes = jnp.abs(likelihood._gradient(rows, predictor))
    row_sizes += likelihood._curvature(rows, predictor) * terms
    size = row_dot(row_sizes, jnp.abs(X)) + at.model.prior._gradient(coef)[1]
    return jnp.max(ratio(jnp.abs(automatic - gradient(at)), size))
