"""Roots, ratios and lengths whose values and derivatives are sound at 0 and inf."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.products import power_of_two

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def square_root(x: Array) -> Array:
    """`√x`, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def ratio(top: Array | float, bottom: Array) -> Array:
    """`top / bottom`, for a top that is 0 wherever the bottom is."""
    return top / jnp.where(bottom == 0, 1, bottom)


def length(x: Array, axis: int) -> Array:
    """The 2-norm, without overflow, and with derivative 0 at 0."""
    peak = power_of_two(jnp.max(jnp.abs(lax.stop_gradient(x)), axis, keepdims=True))
    return peak.squeeze(axis) * square_root(jnp.sum((x / peak) ** 2, axis))


def reciprocal(scale: Array) -> Array:
    """`1 / scale`, but 0 for a pinned coefficient, with finite derivatives at 0 and inf."""
    ordinary = (scale != 0) & ~jnp.isposinf(scale)
    return jnp.where(ordinary, 1 / jnp.where(ordinary, scale, 1), 0)


def times(value: Array, factor: Array) -> Array:
    """`value · factor`, or NaN unless the factor is positive and finite.

    Neither a flat prior nor one dataset's bad value reaches the derivative of the other operand.
    """
    allowed, finite = (factor > 0) & jnp.isfinite(factor), jnp.isfinite(value)
    product = jnp.where(finite, value, 0) * jnp.where(allowed, factor, 1)
    return jnp.where(allowed, jnp.where(finite, product, value), jnp.nan)


def over(value: Array, factor: Array) -> Array:
    """`value / factor`, with the guards of `times`."""
    allowed = (factor > 0) & jnp.isfinite(factor)
    return times(value, jnp.where(allowed, 1 / jnp.where(allowed, factor, 1), jnp.nan))
