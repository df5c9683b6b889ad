"""A scale for each group of features: what its two searches share.

With each group's columns Z_g scaled to mean square 1 a row, the weighted residual has covariance
`σ² (I + Σ τ_g Z_g Z_gᵀ)`. So τ_g is the group's ratio of signal to noise, whatever its units.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._data.problem import Options, Problem
from jaxmap._linalg.elementwise import reciprocal
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._tuning import directions
from jaxmap._tuning.directions import Directions


class Bands(NamedTuple):
    """A design, split into groups."""

    design: Directions
    labels: np.ndarray
    units: Array  # the factor on each group's columns, or 0 if it has nothing to say

    @property
    def columns(self) -> Array:
        """Z, with the intercept and the flat columns projected out."""
        return self.design.penalised * self.units[self.labels][None]

    @property
    def largest_tau(self) -> Array:
        """The τ beyond which rounding would hide the noise."""
        return ACCEPTED_ERROR / roundoff(self.units) / jnp.maximum(self.design.rows, 1)

    def kernels(self, left: Array, right: Array) -> Array:
        """`left_g right_gᵀ` for each group."""
        members = (self.labels == g for g in range(len(self.units)))
        return jnp.stack([dot(left[:, own], right[:, own].T) for own in members])

    def scales(self, tau: Array, noise: Array, penalty: Penalty) -> Array:
        """Each feature's scale. One that is flat, pinned or in an empty group keeps its own."""
        given = jnp.broadcast_to(penalty.scales[0], len(self.labels))
        factor = (noise / self.design.gain * jnp.sqrt(tau) * self.units)[self.labels]
        return jnp.where(
            jnp.isposinf(given) | (self.units == 0)[self.labels], given, given * factor
        )


def mixed(tau: Array, kernels: Array) -> Array:
    """`Σ τ_g kernels_g`."""
    return jnp.tensordot(tau, kernels, 1, precision="highest")


def stages(groups: tuple[int, ...], problem: Problem, options: Options) -> list[Stage]:
    """The stages that take a problem to `Bands`."""
    labels, scale = np.array(groups), problem.penalty.scales[0]
    scale = jnp.broadcast_to(scale, (*scale.shape[:-1], len(labels)))

    def split(design: Directions, _: None) -> Bands:
        squares = jnp.sum(design.penalised**2, 0)
        # A column that the flat ones explain is left with nothing but rounding.
        squares = jnp.where(squares > design.singular_errors.max() ** 2, squares, 0)
        sums = jnp.zeros(labels.max() + 1, squares.dtype).at[labels].add(squares)
        return Bands(design, labels, jnp.sqrt(design.freedom * reciprocal(sums)))

    problem = problem._replace(penalty=problem.penalty._replace(gaussian_scale=scale))
    return [*directions.stages(problem, options), Stage(split, None, 0)]
