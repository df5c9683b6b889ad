"""Counts that vary more than Poisson's, with the log link."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.products import roundoff
from jaxmap._model.distributions import stirling_remainder
from jaxmap._model.fields import FINITE_SIZE, Rule, array
from jaxmap._model.likelihoods.base import Calibration, Observed
from jaxmap._model.likelihoods.poisson import Poisson
from jaxmap._runtime.pytree import pytree

_SERIES_TERMS = 6


def _bounded_mean(predictor: Array) -> tuple[Array, Array]:
    """The mean, held far from overflow, and what that took off the predictor."""
    most = math.log(jnp.finfo(predictor.dtype).max) * 3 / 4
    return jnp.exp(jnp.minimum(predictor, most)), jnp.maximum(predictor - most, 0)


def _log1p_over(x: Array) -> Array:
    """`log(1 + x) / x`, with right derivatives at 0."""
    near = jnp.abs(x) < roundoff(x) ** (1 / _SERIES_TERMS)
    small, large = jnp.where(near, x, 0), jnp.where(near, 1, x)
    series = sum((-small) ** k / (k + 1) for k in range(_SERIES_TERMS))
    return jnp.where(near, series, jnp.log1p(large) / large)


@pytree
@dataclass(frozen=True, eq=False)
class NegativeBinomial(Poisson):
    """Counts with mean `μ = exp(predictor)` and variance `μ + dispersion · μ²`.

    Attributes:
        dispersion: `(...)`, from 0 up. At 0 this is `Poisson`.
        dof: `(...)`, the degrees of freedom that it is known with, as `pool_dispersion` finds them.
            Tests take those. None is for a dispersion that is known exactly.
    """

    dispersion: Any = array(rule=FINITE_SIZE)
    dof: Any = array(default=None, rule=Rule(lambda x: x > 0, "positive"))

    def _is_valid(self) -> Array:
        valid = (self.dispersion >= 0) & jnp.isfinite(self.dispersion)
        return valid if self.dof is None else valid & (self.dof > 0)

    def _calibration(self, rows: Observed, predictor: Array, freedom: Array | None) -> Calibration:
        found = super()._calibration(rows, predictor, freedom)
        return found if self.dof is None else found._replace(dof=self.dof)

    def _loss(self, rows: Observed, predictor: Array) -> Array:
        # With q = (1 + αμ) / (1 + αy), it is log(q) / α + y log(q y / μ). Each logarithm has one
        # form for an argument near 1, and one for the rest.
        (mean, beyond), y, alpha = _bounded_mean(predictor), rows.y, self.dispersion
        excess = (mean - y) / (1 + alpha * y)
        near = alpha * excess > -0.5
        log_q = jnp.log1p(alpha * mean) - jnp.log1p(alpha * y)
        first = jnp.where(near, excess * _log1p_over(jnp.where(near, alpha * excess, 0)), 0)
        first += jnp.where(near, beyond, log_q) / jnp.where(near & (beyond == 0), 1, alpha)
        counted = jnp.where(y > 0, y, 1)
        share = (mean - y) / (1 + alpha * mean) / counted
        second = jnp.where(
            share > -0.5,
            -jnp.log1p(jnp.where(share > -0.5, share, 0)),
            log_q + jnp.log(counted) - predictor,
        )
        return rows.weights * (first + y * second)

    def _least(self, rows: Observed) -> Array:
        alpha, extra = self.dispersion, self.dispersion * rows.y
        remainders = stirling_remainder(alpha) - stirling_remainder(alpha / (1 + extra))
        return super()._least(rows) + rows.weights * (jnp.log1p(extra) / 2 + remainders)

    def _gradient(self, rows: Observed, predictor: Array) -> Array:
        mean = _bounded_mean(predictor)[0]
        return rows.weights * (mean - rows.y) / (1 + self.dispersion * mean)

    def _curvature(self, rows: Observed, predictor: Array) -> Array:
        mean = _bounded_mean(predictor)[0]
        share = 1 / (1 + self.dispersion * mean)
        return rows.weights * (mean * share) * ((1 + self.dispersion * rows.y) * share)

    def _variance(self, mean: Array, noise: Array) -> Array:
        return mean * (1 + self.dispersion * mean)
