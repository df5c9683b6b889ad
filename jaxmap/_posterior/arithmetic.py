"""Lengths, roots and running sums that stay accurate, and have finite derivatives at zero."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.products import exact_difference, power_of_two

T = TypeVar("T")

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def with_rule(
    function: Callable[..., T], tangent: Callable[[T, tuple, tuple], T]
) -> Callable[..., T]:
    """`function`, whose derivative is `tangent(result, arguments, their tangents)` to any order.

    The checkpoint, met here and again in the rule, does the job of `_control.keeping_its_rule`.
    """
    ruled = jax.custom_jvp(function)
    guarded = jax.checkpoint(ruled, prevent_cse=False)

    @ruled.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[T, T]:
        result = guarded(*primals)
        return result, tangent(result, primals, tangents)

    return guarded


# XLA folds this choice away. Until then it has `vmap` batch the value like its derivatives.
_first = with_rule(lambda a, b: jnp.where(True, a, b), lambda _, __, tangents: tangents[1])


def with_derivative(value: Array, smooth: Array) -> Array:
    """`value`, with the derivatives of `smooth`, which is computed only if those are wanted."""
    return _first(lax.stop_gradient(value), smooth)


def motion_of(smooth: Array) -> Array:
    """Zeros, with the derivatives of `smooth`."""
    return with_derivative(jnp.zeros_like(smooth), smooth)


def square_root(x: Array) -> Array:
    """`√x`, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, for a top that is 0 wherever the bottom is."""
    return top / jnp.where(bottom == 0, 1, bottom)


def over_scale(x: Array, scale: Array) -> Array:
    """`x / scale`, but 0 for a scale of 0 or inf. Its derivative never squares the scale."""
    ordinary = (scale > 0) & jnp.isfinite(scale)
    scale = jnp.where(ordinary, scale, 1)
    size = lax.stop_gradient(scale)
    return jnp.where(ordinary, x / size / (1 + motion_of(scale) / size), 0)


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
