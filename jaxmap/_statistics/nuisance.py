"""A parameter of the noise that is estimated by its evidence, a polynomial through some nodes."""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import apply, dot, roundoff

GRID = 97  # points, among which the maximum is first sought
_DERIVATIVES, _NEWTON_STEPS = 5, 3
# A log density that rises more slowly than this at an edge has under half a unit left to gain.
_LEVEL_SLOPE = 1.0


class Nuisance(NamedTuple):
    """What one dataset says of the parameter: its coordinate, and the rest at each node."""

    estimate: Array
    evidence: Array  # its logarithm, less a constant
    misfits: Array  # minus twice y's part in that, less the last; so the dof times log σ²
    shifts: Array  # the coefficients and the intercept, less some constants


class ThreePoints(NamedTuple):
    """All that format 2 kept of the parameter: values that have its posterior's first moments."""

    coordinates: Array
    weights: Array
    log_variances: Array  # of the noise at each
    shifts: Array  # of the coefficients and the intercept at each, from those at the estimate


class Nodes(NamedTuple):
    """Chebyshev's nodes over a span of the parameter's coordinate."""

    low: float
    high: float
    number: int

    @staticmethod
    def over(span: tuple[float, float], dtype: Any) -> "Nodes":
        """Enough for an estimate to four digits, or for float64 data to six."""
        return Nodes(*span, 32 if np.dtype(dtype).itemsize == 4 else 44)

    def coordinates(self, dtype: Any) -> Array:
        """The nodes themselves."""
        return jnp.asarray(_tables(self)[0], dtype)

    def grid(self, dtype: Any) -> Array:
        """Even steps from one end of the span to the other."""
        return jnp.asarray(np.linspace(self.low, self.high, GRID), dtype)

    def on_grid(self, values: Array) -> Array:
        """The polynomial with these values at the nodes, along a last axis."""
        return jnp.inner(
            values, jnp.asarray(_tables(self)[2][:, 0], values.dtype), precision="highest"
        )

    def interpolation(self, coordinates: Array) -> Array:
        """The weight of each node, along a new last axis, in the polynomial at these points."""
        nodes, signs = (
            lax.broadcast_to_rank(jnp.asarray(x, coordinates.dtype), coordinates.ndim + 1)
            for x in _tables(self)[:2]
        )
        gaps = coordinates[..., None] - nodes
        terms = signs / jnp.where(gaps == 0, roundoff(gaps), gaps)
        return terms / terms.sum(-1, keepdims=True)

    @property
    def last_two(self) -> tuple[float, float]:
        """The last node, and its distance from the one before."""
        before, last = _tables(self)[0][-2:].tolist()
        return last, last - before

    def maximum(self, values: Array) -> Array:
        """Where the polynomial is largest. In a tie, that nearest 0."""
        grid, step = self.grid(values.dtype), (self.high - self.low) / (GRID - 1)
        faint = roundoff(values) ** 0.5 * 10
        best = jnp.argmax(self.on_grid(values) - faint * (jnp.abs(grid) - grid / 10))
        terms = list(apply(jnp.asarray(_tables(self)[2], values.dtype)[best], values))

        def derivative(order: int, move: Array) -> Array:
            return sum(x * move**k / math.factorial(k) for k, x in enumerate(terms[order:]))  # type: ignore[return-value]

        move, concave = 0 * terms[0], terms[2] < -faint
        for _ in range(_NEWTON_STEPS):
            curvature = jnp.where(concave, jnp.minimum(derivative(2, move), terms[2] / 4), -1)
            move = jnp.clip(
                move - jnp.where(concave, derivative(1, move) / curvature, 0), -step, step
            )
        return jnp.clip(grid[best] + move, self.low, self.high)

    def inside(self, values: Array, top: Array, is_even: Array | bool) -> Array:
        """The maximum; or on an edge where the log density has levelled off, the density's mean."""
        grid, heights = self.grid(values.dtype), self.on_grid(values)
        rise = jnp.where(top > 0, heights[-1] - heights[-2], heights[0] - heights[1])
        mean = dot(jax.nn.softmax(heights), jnp.where(is_even, jnp.abs(grid), grid))
        is_level = rise < _LEVEL_SLOPE * (grid[1] - grid[0])
        return jnp.where(is_level & ((top <= self.low) | (top >= self.high)), mean, top)


@cache
def _tables(nodes: Nodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes, their barycentric weights, and each one's part in each derivative on the grid."""
    angles = np.pi * (np.arange(nodes.number) + 0.5) / nodes.number
    half, places = (nodes.high - nodes.low) / 2, -np.cos(angles)
    series = np.linalg.inv(chebyshev.chebvander(places, nodes.number - 1))
    derivatives = (chebyshev.chebder(series, k, 1 / half) for k in range(_DERIVATIVES))
    on_grid = np.stack([chebyshev.chebval(np.linspace(-1, 1, GRID), x).T for x in derivatives], 1)
    return (
        nodes.low + half * (places + 1),
        np.sin(angles) * (-1) ** np.arange(nodes.number),
        on_grid,
    )


def variance_over(weights: Array, values: Array) -> Array:
    """The variance of values along their last axis, under weights that sum to 1."""
    return jnp.sum(weights * (values - jnp.sum(weights * values, -1, keepdims=True)) ** 2, -1)


def _second_term(inverse: Array) -> Array:
    """The c for which `2/ν + c/ν²` is the variance of `log χ²` at ν, to 3%, from `1/ν`."""
    return 2 + 2 * inverse / (inverse + 1.5)


def lowered_dof(dof: Array, doubt: Array) -> Array:
    """The degrees of freedom of a variance whose logarithm has this much more variance."""
    own = inverse = ratio(1.0, dof)
    whole = own * (2 + _second_term(own) * own) + doubt
    for _ in range(3):
        inverse = whole / (1 + square_root(1 + _second_term(inverse) * whole))
    return jnp.where((dof > 0) & (inverse > own), ratio(1.0, inverse), dof)
