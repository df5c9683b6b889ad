"""Lengths, roots and running sums that stay accurate, and have finite derivatives at zero."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.products import exact_difference, power_of_two

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


@jax.custom_jvp
def with_derivative(value: Array, smooth: Array) -> Array:
    """`value`, with the derivatives of `smooth`, which is computed only if those are wanted."""
    return value


@with_derivative.defjvp
def _with_derivative_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return with_derivative(*primals), tangents[1]


def motion_of(smooth: Array) -> Array:
    """Zeros, with the derivatives of `smooth`."""
    return with_derivative(jnp.zeros_like(smooth), smooth)


def square_root(x: Array) -> Array:
    """`√x`, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, for a top that is 0 wherever the bottom is."""
    return top / jnp.where(bottom == 0, 1, bottom)


def length(x: Array, axis: int) -> Array:
    """The 2-norm, without overflow, and with derivative 0 at 0."""
    peak = power_of_two(jnp.max(jnp.abs(lax.stop_gradient(x)), axis, keepdims=True))
    return peak.squeeze(axis) * square_root(jnp.sum((x / peak) ** 2, axis))


class Total(NamedTuple):
    """A running sum that keeps what each addition rounds away, so that it never drifts."""

    rounded: Array
    lost: Array

    @classmethod
    def of(cls, value: Array) -> "Total":
        """A sum of one term."""
        return cls(value, jnp.zeros_like(value))

    @property
    def value(self) -> Array:
        """The sum, as one float."""
        return self.rounded + self.lost

    def plus(self, term: Array) -> "Total":
        """The sum with one more term."""
        return Total(*exact_difference(self.rounded, -(self.lost + term)))

    def minus(self, other: "Total") -> Array:
        """The difference, accurate even where the two nearly cancel."""
        return (self.rounded - other.rounded) + (self.lost - other.lost)
