"""Gaussian noise whose variance is integrated out."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxmap._linalg.elementwise import square_root
from jaxmap._model.distributions import log_gamma_ratio
from jaxmap._model.fields import NOT_NEGATIVE, POSITIVE, array
from jaxmap._runtime.control import when
from jaxmap._runtime.pytree import pytree


@pytree
@dataclass(frozen=True, eq=False)
class UnknownNoise:
    """As `noise_scale`, a prior on the noise: σ² is scaled inverse χ².

    The coefficients' prior is then in units of σ, so their mean is that of `fit` at noise 1. The
    default is the density `1 / σ²`, which with a flat prior gives the statistics of least squares.

    Attributes:
        scale: `(...)`, the noise to expect.
        dof: `(...)`, how many rows that expectation is worth, from 0 to inf.
    """

    scale: Any = array(default=1.0, name="noise_scale.scale", rule=POSITIVE)
    dof: Any = array(default=0.0, name="noise_scale.dof", rule=NOT_NEGATIVE)

    def _is_valid(self) -> Array:
        return (self.scale > 0) & jnp.isfinite(self.scale) & (self.dof >= 0)

    def _scale_after(self, energy: Array, freedom: Array) -> Array:
        """The posterior's, from the rows' sum of squares and their degrees of freedom."""
        certain = jnp.isposinf(self.dof)
        dof = jnp.where(certain, 1, self.dof)
        total = jnp.where(dof + freedom > 0, dof + freedom, 1)
        variance = dof / total * self.scale**2 + jnp.where(freedom > 0, energy, 0) / total
        scale = jnp.where(dof + freedom > 0, square_root(variance), jnp.inf)
        return jnp.where(certain, self.scale, scale)

    def _misfits(self, energies: Array, freedom: Array) -> Array:
        """For several positive energies, minus twice `_log_evidence`, less that of the last."""
        certain = jnp.isposinf(self.dof)
        dof = jnp.where(certain, 0, self.dof)
        logs = jnp.log((dof * self.scale**2 + energies) / (dof * self.scale**2 + energies[-1]))
        return jnp.where(certain, (energies - energies[-1]) / self.scale**2, (dof + freedom) * logs)

    def _log_evidence(self, energy: Array, freedom: Array) -> Array:
        """The log of the prior mean of `σ^-freedom · exp(-energy / 2σ²)`."""
        proper, certain = self.dof > 0, jnp.isposinf(self.dof)

        def student(improper: Array) -> Array:
            shape, half = jnp.where(proper & ~certain, self.dof, 2) / 2, freedom / 2
            misfit = energy / self.scale / self.scale / 2
            value = log_gamma_ratio(shape, half) - (shape + half) * jnp.log1p(misfit / shape)
            value = jnp.where(certain, -misfit, value) - freedom * jnp.log(self.scale)
            return jnp.where(proper, value, improper)

        finite = (energy > 0) & (freedom > 0)
        half, squares = (jnp.where(finite, x / 2, 1) for x in (freedom, energy))
        improper = jnp.where(finite, gammaln(half) - half * jnp.log(squares), jnp.inf)
        return when(proper.any(), student, improper)
