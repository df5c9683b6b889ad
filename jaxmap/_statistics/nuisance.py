"""A parameter of the noise that is estimated by the evidence, and what its doubt does to a test.

The log evidence is found at a few nodes, and is a polynomial between them. Its maximum is the
estimate. Over the parameter's posterior a contrast's variance is uncertain, and the test takes the
degrees of freedom for which χ² makes the logarithm of a variance as uncertain as that. For a
balanced design those are exact, and with many rows they are Satterthwaite's.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import apply, dot, roundoff

# The points of the grid on which the posterior is summed, and those that stand for it afterwards.
GRID, POINTS = 97, 3
_DERIVATIVES, _NEWTON_STEPS = 5, 3


class Nuisance(NamedTuple):
    """Three values of the parameter, with weights, that have its posterior's first four moments."""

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

    def maximum(self, values: Array) -> tuple[Array, Array]:
        """Where the polynomial is largest, and its curvature there. In a tie, that nearest 0."""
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
        return jnp.clip(grid[best] + move, self.low, self.high), derivative(2, move)

    def quadrature(
        self, log_density: Array, top: Array, curvature: Array, is_even: Array | bool
    ) -> tuple[Array, Array]:
        """Three points and their weights (Hong 1998), for a density with this maximum."""
        grid, step = self.grid(top.dtype), (self.high - self.low) / (GRID - 1)
        logs = self.on_grid(log_density)
        weights = jnp.exp(logs - lax.stop_gradient(logs.max()))
        weights *= jnp.asarray(np.r_[0.5, np.ones(GRID - 2), 0.5], top.dtype)
        weights *= jnp.where(is_even, 1 + jnp.sign(grid), 1)
        weights /= weights.sum()
        mean = dot(weights, grid)
        variance = jnp.maximum(dot(weights, (grid - mean) ** 2), (step / 10) ** 2)
        skew, kurtosis = (dot(weights, (grid - mean) ** k) / variance ** (k / 2) for k in (3, 4))
        # A density that the grid cannot resolve is nearly Gaussian.
        sharp = curvature * step**2 < -1
        mean, variance = (
            jnp.where(sharp, top, mean),
            jnp.where(sharp, -1 / jnp.minimum(curvature, -1), variance),
        )
        skew = jnp.where(sharp, 0, skew)
        kurtosis = jnp.where(sharp, 3, jnp.maximum(kurtosis, 1 + skew**2))
        reach = jnp.sqrt(kurtosis - 0.75 * skew**2)
        below, above = skew / 2 - reach, skew / 2 + reach
        outer = 1 / (2 * reach * -below), 1 / (2 * reach * above)
        points = mean + jnp.sqrt(variance) * jnp.stack([below, 0 * below, above])
        weights = jnp.stack([outer[0], jnp.maximum(1 - sum(outer), 0), outer[1]])
        return jnp.clip(points, self.low, self.high), weights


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
