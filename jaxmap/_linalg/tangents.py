"""Give a value the derivatives of another expression, which is smooth where the first is not."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxmap._linalg.products import row_dot

T = TypeVar("T")


def with_rule(
    function: Callable[..., T], tangent: Callable[[T, tuple, tuple], T]
) -> Callable[..., T]:
    """Give `function` the derivative `tangent(result, arguments, their tangents)`, to any order.

    The checkpoint, met here and again in the rule, does the job of `control.keeping_its_rule`.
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
    """Return `value` with the derivatives of `smooth`, which is computed only if wanted."""
    return _first(lax.stop_gradient(value), smooth)


def tangent_of(smooth: Array) -> Array:
    """Return zeros with the derivatives of `smooth`."""
    return with_derivative(jnp.zeros_like(smooth), smooth)


@jax.custom_jvp
def at_a_minimum(point: Array) -> Array:
    """Return the point, for a function that it minimises.

    That function's first derivative does not feel the point move, so only later ones follow it.
    """
    return point


at_a_minimum.defjvp(
    lambda primals, _: (primals[0], zero_from_primal(primals[0], symbolic_zeros=True)),
    symbolic_zeros=True,
)


def _zero_gram(rows: Array, unit: Array) -> Array:
    return jnp.where(True, 0, jnp.outer(rows[0], unit))


def _change_of_gram(_: Array, primals: tuple, tangents: tuple) -> Array:
    rows, unit = primals
    half = unit[:, None] * row_dot(rows, tangents[0] * unit[None] + rows * tangents[1][None])
    return half + half.T


_gram_tangent = with_rule(_zero_gram, _change_of_gram)


def gram_tangent(rows: Array, unit: Array | float = 1.0) -> Array:
    """Return zeros with the derivatives of `ZᵀZ`, for `Z = rows · unit`.

    That takes one product where autodiff takes two, and neither writes Z out nor squares the rows.
    """
    return _gram_tangent(rows, jnp.zeros_like(rows[0]) + unit)


def over_scale(x: Array, scale: Array) -> Array:
    """Return `x / scale`, or 0 for a scale of 0 or inf. The derivative never squares the scale."""
    ordinary = (scale > 0) & jnp.isfinite(scale)
    scale = jnp.where(ordinary, scale, 1)
    size = lax.stop_gradient(scale)
    return jnp.where(ordinary, x / size / (1 + tangent_of(scale) / size), 0)
