"""Turn sums into p + 2 rows with the same likelihood, and bound what their rounding does to a fit.

The first p rows are a square root of the sums, the next holds the means, and the last what no
column explains of y.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.summary import Sums
from jaxmap._linalg.elementwise import length, square_root
from jaxmap._linalg.pairs import Pair, outer
from jaxmap._linalg.products import roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, is_within
from jaxmap._model.results import Fit
from jaxmap._model.status import is_valid
from jaxmap._runtime.program import program

# A pivot under this share of its possible error is raised to that, which the bound then notices.
_SMALLEST_PIVOT = 1 / 16


class EquivalentRows(NamedTuple):
    """A dataset to fit without an intercept, and the relative error of the sums behind it."""

    X: Array  # (..., p + 2, p)
    y: Array  # (..., p + 2); NaN if the input was invalid
    rounding: Array  # (..., 1)


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _factorise(sums: Sums) -> tuple[Array, Array, Pair]:
    """Return R and z with `RᵀR = xx` and `Rᵀz = xy`, and `yy - zᵀz`, by pivoted Cholesky.

    Row k is the one whose pivot is in column k. Only the finished rows are rounded to one float.
    """
    squares = lax.stop_gradient(_diagonal(sums.xx.high))
    squares = jnp.where(squares > 0, squares, 1)
    index = lax.broadcasted_iota(jnp.int32, squares.shape, squares.ndim - 1)

    def pick(values: Pair, chosen: Array, axis: int) -> Pair:
        return jax.tree.map(lambda part: part.sum(axis), values.where(chosen))

    def eliminate(_: int, state: tuple) -> tuple:
        xx, xy, root, side, yy, waiting = state
        left = jnp.where(waiting, lax.stop_gradient(_diagonal(xx.high)) / squares, -jnp.inf)
        chosen = index == lax.argmax(left, left.ndim - 1, jnp.int32)[..., None]
        row = pick(xx, chosen[..., None], -2).where(waiting)
        pivot, target = pick(row, chosen, -1)[..., None], pick(xy, chosen, -1)[..., None]
        # No entry of a semidefinite matrix exceeds its largest pivot, so any excess is rounding.
        square = jnp.where(chosen, squares, 0).sum(-1, keepdims=True)
        others = jnp.where(chosen, 0, jnp.abs(row.high) * jnp.sqrt(square / squares))
        floor = _SMALLEST_PIVOT * sums.rounding * square
        floor = jnp.maximum(floor, others.max(-1, keepdims=True) / 2)
        pivot = pivot.where(pivot.high > floor, lax.stop_gradient(floor))
        multipliers, length = row / pivot, jnp.sqrt(pivot.high)
        finished = jnp.where(chosen, length, row.high / length)
        return (
            xx - outer(multipliers, row),
            xy - multipliers * target,
            jnp.where(chosen[..., None], finished[..., None, :], root),
            jnp.where(chosen, target.high / length, side),
            yy - target / pivot * target,
            waiting & ~chosen,
        )

    xx, xy = sums.xx, sums.xy[..., 0]
    root, side = jnp.zeros_like(xx.high), jnp.zeros_like(xy.high)
    first = xx, xy, root, side, sums.yy[..., 0], jnp.ones_like(squares, bool)
    return lax.fori_loop(0, squares.shape[-1], eliminate, first)[2:5]


@program()
def equivalent_rows(sums: Sums, fit_intercept: bool) -> EquivalentRows:
    """Turn sums into rows. The row of means is zero if an intercept would fit it exactly."""
    x, y, total = sums.x, sums.y, sums.total.high
    root, side, rest = _factorise(sums)
    # A constant column has no row, and no stand-in for one.
    root = jnp.where((x.size > 0)[..., None], root, 0) * x.unit[..., None, :]
    unexplained = square_root(jnp.maximum(rest.high, 0))
    counted = (total > 0) & ~jnp.asarray(fit_intercept)
    reach = jnp.where(counted, jnp.sqrt(jnp.where(counted, total, 1)), 0)
    x_means, y_mean = (reach * (columns.anchor + columns.offset.high) for columns in (x, y))
    x_means = x_means[..., None, :]
    design = jnp.concatenate([root, x_means, jnp.zeros_like(x_means)], -2)
    response = jnp.concatenate([side * y.unit, y_mean, unexplained * y.unit], -1)
    response = jnp.where((x.valid & y.valid)[..., None], response, jnp.nan)
    # With weights so small, the second float of their sum has underflowed.
    faint = (total > 0) & (total * roundoff(total) ** 2 < jnp.finfo(total.dtype).tiny)
    return EquivalentRows(design, response, jnp.where(faint, 1, sums.rounding))


def is_steady(rows: EquivalentRows, coef: Array, standard_errors: Array) -> Array:
    """Whether rounding in the sums and the rows leaves these coefficients within the promise.

    The standard errors are at σ = 1: the roots of the diagonal of the active Hessian's inverse.
    """
    X, y = lax.broadcast_to_rank(rows.X, coef.ndim + 1), lax.broadcast_to_rank(rows.y, coef.ndim)
    lengths, y_length, p = length(X, -2), length(y, -1), coef.shape[-1]
    size = length(lengths * coef, -1)
    gain = length(jnp.where(lengths > 0, lengths * standard_errors, 0), -1)
    residual = (y - jnp.einsum("...np,...p->...n", X, coef, precision="highest"))[..., : p + 1]
    # An error e in the gradient, for columns of length 1, moves the answer by at most gain² ‖e‖.
    of_sums = lax.broadcast_to_rank(rows.rounding[..., 0], size.ndim) * (y_length + size)
    error = gain**2 * (of_sums + roundoff(coef) * length(residual, -1))
    error += gain * roundoff(coef) * (y_length + size)
    return is_within(error, ACCEPTED_ERROR * jnp.maximum(size, NEAR_ZERO * y_length))


def intercept(sums: Sums, result: Fit) -> Array:
    """The best intercept for a fit of the equivalent rows."""
    # The NaN of an invalid dataset must not reach the gradient of a shared X.
    valid = is_valid(result.status)
    coef = jnp.where(valid[..., None], result.coef, 0)

    def unexplained(x_mean: Array, y_mean: Array) -> Array:
        x_mean, y_mean = (lax.broadcast_to_rank(mean, coef.ndim) for mean in (x_mean, y_mean))
        return y_mean[..., 0] - jnp.sum(x_mean * coef, -1)

    x, y = sums.x, sums.y
    level = unexplained(x.anchor, y.anchor) + unexplained(x.offset.high, y.offset.high)
    return jnp.where(valid, level, jnp.nan)
