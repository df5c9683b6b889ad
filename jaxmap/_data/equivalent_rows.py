"""Turn sums into p + 2 rows with the same likelihood, and test an answer against their rounding.

The first p rows are a square root of the sums, the next holds the means, and the last what no
column explains of y. `fit` answers for these rows as they are, and cannot know how they were
rounded. So they are fitted again, disturbed by as much as they may be wrong.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.summary import Sums
from jaxmap._linalg import roots
from jaxmap._linalg.pairs import Pair, outer
from jaxmap._linalg.products import norm, power_of_two, roundoff
from jaxmap._model.accuracy import promised_gap
from jaxmap._model.results import Fit
from jaxmap._model.status import Status, is_valid

# A Gaussian answer may move this much under the disturbance: well inside the promise of 1e-2.
_ACCEPTED_CHANGE = 3e-3
# Under this share of ‖y‖, an answer counts as near zero.
_NEAR_ZERO = 0.01
# A pivot under this share of its possible error is raised to that. The bias must be small beside
# the disturbance, or the two could cancel.
_SMALLEST_PIVOT = 1 / 16
# A curvature that is lost in rounding may be far smaller than its stand-in. Its row shrinks by this
# factor, which takes float32 down to the rounding of the data themselves.
_LOST_ROW_FACTOR = 2.0**-4


class Rows(NamedTuple):
    """A dataset to fit without an intercept, and how far to believe it."""

    X: Array  # (..., p + 2, p)
    y: Array  # (..., p + 2); NaN if the input was invalid
    lost: Array  # (..., p), rows whose pivot was lost in rounding, and has a stand-in
    rounding: Array  # (..., 1)


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _factorise(scatter: Sums) -> tuple[Array, Array, Array]:
    """R and z with `RᵀR = xx` and `Rᵀz = xy`, by Cholesky's method with the largest pivot first.

    Row k is the one whose pivot is in column k. Only the finished rows are rounded to one float.
    """
    squares = lax.stop_gradient(_diagonal(scatter.xx.high))
    squares = jnp.where(squares > 0, squares, 1)
    index = lax.broadcasted_iota(jnp.int32, squares.shape, squares.ndim - 1)

    def pick(values: Pair, chosen: Array, axis: int) -> Pair:
        return jax.tree.map(lambda part: part.sum(axis), values.where(chosen))

    def eliminate(_: int, state: tuple) -> tuple:
        xx, xy, root, side, lost, waiting = state
        left = jnp.where(waiting, lax.stop_gradient(_diagonal(xx.high)) / squares, -jnp.inf)
        chosen = index == lax.argmax(left, left.ndim - 1, jnp.int32)[..., None]
        row = pick(xx, chosen[..., None], -2).where(waiting)
        pivot, target = pick(row, chosen, -1)[..., None], pick(xy, chosen, -1)[..., None]
        # No entry of a semidefinite matrix exceeds its largest pivot, so any excess is rounding.
        square = jnp.where(chosen, squares, 0).sum(-1, keepdims=True)
        others = jnp.where(chosen, 0, jnp.abs(row.high) * jnp.sqrt(square / squares))
        floor = _SMALLEST_PIVOT * scatter.rounding * square
        floor = jnp.maximum(floor, others.max(-1, keepdims=True) / 2)
        resolved = pivot.high > floor
        pivot = pivot.where(resolved, lax.stop_gradient(floor))
        multipliers, length = row / pivot, jnp.sqrt(pivot.high)
        finished = jnp.where(chosen, length, row.high / length)
        return (
            xx - outer(multipliers, row),
            xy - multipliers * target,
            jnp.where(chosen[..., None], finished[..., None, :], root),
            jnp.where(chosen, target.high / length, side),
            lost | (chosen & ~resolved),
            waiting & ~chosen,
        )

    xx, xy, none = scatter.xx, scatter.xy[..., 0], jnp.zeros_like(squares, bool)
    first = (xx, xy, jnp.zeros_like(xx.high), jnp.zeros_like(xy.high), none, ~none)
    return lax.fori_loop(0, squares.shape[-1], eliminate, first)[2:5]


@jax.jit
def equivalent_rows(scatter: Sums, fit_intercept: bool) -> Rows:
    """With an intercept the row of means is zero, since the intercept fits it exactly."""
    x, y, total = scatter.x, scatter.y, scatter.total.high
    root, side, lost = _factorise(scatter)
    # A constant column has no row, and no stand-in for one.
    varies = x.size > 0
    root = jnp.where(varies[..., None], root, 0) * x.unit[..., None, :]
    explained = jnp.sum(side * side, -1, keepdims=True)
    unexplained = jnp.sqrt(jnp.maximum(lax.stop_gradient(scatter.yy.high[..., 0] - explained), 0))
    counted = (total > 0) & ~jnp.asarray(fit_intercept)
    reach = jnp.where(counted, jnp.sqrt(jnp.where(counted, total, 1)), 0)
    x_means, y_mean = (reach * (columns.anchor + columns.offset.high) for columns in (x, y))
    x_means = x_means[..., None, :]
    design = jnp.concatenate([root, x_means, jnp.zeros_like(x_means)], -2)
    response = jnp.concatenate([side * y.unit, y_mean, unexplained * y.unit], -1)
    response = jnp.where((x.valid & y.valid)[..., None], response, jnp.nan)
    # With weights so small, the second float of their sum has underflowed.
    faint = (total > 0) & (total * roundoff(total) ** 2 < jnp.finfo(total.dtype).tiny)
    return Rows(design, response, lost & varies, jnp.where(faint, 1, scatter.rounding))


class _UnitRows(NamedTuple):
    """Rows in units that keep their squares in range, with the batch rank of an answer."""

    X: Array
    y: Array
    x_unit: Array
    y_unit: Array

    def scale(self, coef: Array) -> Array:
        return coef * self.x_unit / self.y_unit

    def predict(self, scaled: Array) -> Array:
        return jnp.einsum("...np,...p->...n", self.X, scaled, precision=lax.Precision.HIGHEST)


def _scaled(rows: Rows, coef: Array) -> _UnitRows:
    X, y = lax.broadcast_to_rank(rows.X, coef.ndim + 1), lax.broadcast_to_rank(rows.y, coef.ndim)
    x_unit = power_of_two(jnp.abs(X).max(-2))
    y_unit = power_of_two(jnp.abs(y).max(-1, keepdims=True))
    return _UnitRows(X / x_unit[..., None, :], y / y_unit, x_unit, y_unit)


def _extended(values: Array, fill: float) -> Array:
    """A value for each of the first p rows, and `fill` for the last two."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 2)], constant_values=fill)


def _shrinkage(rows: Rows) -> Array:
    return _extended(jnp.where(rows.lost, _LOST_ROW_FACTOR, 1).astype(rows.X.dtype), 1)


def _push(rows: Rows, scaled: _UnitRows, coef: Array) -> Array:
    """The size of a change in y that moves the gradient at `coef` as much as rounding may have.

    An error in column j's gradient is made through row j. The weakest directions have rows of their
    own, so they cannot be missed.
    """
    X, y, p = scaled.X, scaled.y, coef.shape[-1]
    point, u = scaled.scale(coef), roundoff(coef)
    squared = scaled._replace(X=X * X)
    residual = y - scaled.predict(point)
    lengths = norm(X[..., :p, :], -2)
    size = jnp.hypot(norm(y[..., :p], -1), y[..., -1]) + norm(lengths * point, -1)
    of_sums = lax.broadcast_to_rank(rows.rounding, coef.ndim) * lengths * size[..., None]
    of_rows = jnp.einsum("...np,...n->...p", X * X, residual**2, precision=lax.Precision.HIGHEST)
    pivots = _diagonal(X[..., :p, :])
    through_pivots = (of_sums + u * jnp.sqrt(of_rows)) / jnp.where(pivots > 0, pivots, jnp.inf)
    return _extended(through_pivots, 0) + u * (jnp.sqrt(squared.predict(point**2)) + jnp.abs(y))


@jax.jit
def disturbed(rows: Rows, coef: Array, moved: Array) -> tuple[Array, Array]:
    """X and y, made about as wrong again as they may be already.

    Pushes of arbitrary sign can cancel. So, as in Hager's condition estimate, each row is pushed
    the way that it went when the last disturbance took `coef` to `moved`.
    """
    rows, coef, moved = lax.stop_gradient((rows, coef, moved))
    scaled, shrinkage = _scaled(rows, coef), _shrinkage(rows)
    went = scaled.predict(scaled.scale(moved - coef))
    signs = jnp.sign(
        jnp.where(went == 0, lax.broadcast_to_rank(roots.probe(went), went.ndim), went)
    )
    y = (scaled.y + signs * _push(rows, scaled, coef)) * scaled.y_unit
    return rows.X * shrinkage[..., None], y / lax.broadcast_to_rank(shrinkage, y.ndim)


@partial(jax.jit, static_argnums=(0, 1))
def verdict(
    sparse: bool, fit_intercept: bool, scatter: Sums, rows: Rows, loc: Array, *fits: Fit
) -> Fit:
    """The first fit with its intercept, and no longer `CONVERGED` if the second is far from it."""
    first, second = fits
    coef, other = lax.stop_gradient((first.coef, second.coef))
    scaled = _scaled(rows, coef)
    change = scaled.scale(other - coef)
    if sparse:
        # By convexity, the change in the gradient times that in the point bounds the excess.
        released = lax.broadcast_to_rank(1 - _shrinkage(rows) ** 2, coef.ndim)
        force = _push(rows, scaled, coef) + released * jnp.abs(scaled.predict(scaled.scale(coef)))
        excess = jnp.sum(force * jnp.abs(scaled.predict(change)), -1)
        loc = jnp.broadcast_to(jnp.asarray(loc, coef.dtype), coef.shape)
        baseline = norm(scaled.y - scaled.predict(scaled.scale(loc)), -1) ** 2 / 2
        steady = excess <= promised_gap(coef) * baseline
    else:
        lengths = norm(scaled.X, -2)
        size = jnp.maximum(norm(lengths * scaled.scale(coef), -1), _NEAR_ZERO * norm(scaled.y, -1))
        steady = norm(lengths * change, -1) <= _ACCEPTED_CHANGE * size
    doubt = jnp.where(steady & second.converged, first.status, Status.ILL_CONDITIONED.value)
    doubt = jnp.where(second.status == Status.MAX_STEPS.value, second.status, doubt)
    status = jnp.where(first.converged, doubt, first.status)
    intercept = _intercept(scatter, first) if fit_intercept else first.intercept
    return Fit(first.coef, intercept, status, first.num_steps, first.optimality)


def _intercept(scatter: Sums, result: Fit) -> Array:
    # The NaN of an invalid dataset must not reach the gradient of a shared X.
    valid = is_valid(result.status)
    coef = jnp.where(valid[..., None], result.coef, 0)

    def unexplained(x_mean: Array, y_mean: Array) -> Array:
        x_mean, y_mean = (lax.broadcast_to_rank(mean, coef.ndim) for mean in (x_mean, y_mean))
        return y_mean[..., 0] - jnp.sum(x_mean * coef, -1)

    x, y = scatter.x, scatter.y
    level = unexplained(x.anchor, y.anchor) + unexplained(x.offset.high, y.offset.high)
    return jnp.where(valid, level, jnp.nan)
