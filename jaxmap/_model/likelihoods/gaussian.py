"""Gaussian noise, of variance `scale² / weight` in each row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.elementwise import LOG_ROOT_2PI


class GaussianNoise(NamedTuple):
    """One dataset's likelihood, as a function of its predictor `X coef + intercept`."""

    scale: Array

    def is_valid(self) -> Array:
        """Whether this describes a distribution."""
        return (self.scale > 0) & jnp.isfinite(self.scale)

    def neg_log_density(self, y: Array, predictor: Array, weights: Array) -> Array:
        """`-log p(y)` with every constant, over the rows that have weight."""
        absent = weights == 0
        log_spread = jnp.log(self.scale) - jnp.log(jnp.where(absent, 1, weights)) / 2
        terms = weights * ((y - predictor) / self.scale) ** 2 / 2 + log_spread + LOG_ROOT_2PI
        return jnp.where(absent, 0, terms).sum()

    def gradient(self, y: Array, predictor: Array, weights: Array | float) -> Array:
        """That of `neg_log_density` in each row's predictor."""
        return self.curvature(weights * (predictor - y))

    def curvature(self, weights: Array) -> Array:
        """The second derivative in each row's predictor, which is linear in the weights."""
        return weights / self.scale / self.scale
