"""A t statistic under rearrangements of the residuals of the model that lacks its contrast.

With an orthonormal basis of the design whose last column is the contrast's own part, and residuals
of length 1, t needs only the residuals' products with the rearranged basis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.problem import Options, blank
from jaxmap._data.rows import by_row, present_rows, shifted
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.products import apply, dot, roundoff, row_dot
from jaxmap._model.row_groups import NO_LABEL, group_places
from jaxmap._model.status import Status, status_of
from jaxmap._posterior.noise import INPUT_ROUNDINGS
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import alike
from jaxmap._runtime.sharding import on_each_device
from jaxmap._runtime.stages import batch_shape, map_stages
from jaxmap._solvers.cascade import map_widely
from jaxmap._statistics.rearrangements import Draws
from jaxmap.core.derivatives import inverse_root

# Draws are made, and multiplied, this many at a time.
TILE = 128
# Shares of the residuals that differ by under this many roundings are a tie.
_TIE_ROUNDINGS = 64
# Under this share of its square, a column of ones has no part in a direction.
_FAINT_SHARE = 1e-8
# With fewer rows than this for each other column, residuals share a sign too often for flips.
_ROWS_PER_COLUMN = 6
# Up to this many columns, XLA fuses their squares' sum with what follows if it is written out.
_MOST_UNROLLED = 32


class Levels(NamedTuple):
    """A level for each block that rows move within, as orthonormal columns that share no row."""

    places: Array
    entries: Array  # zeros where the blocks flip instead

    def along(self, values: Array) -> Array:
        """Each block's product with some columns, in its place."""
        return jnp.zeros_like(values).at[self.places].add(by_row(self.entries, values))

    def removed(self, values: Array) -> Array:
        """What the levels leave of some columns."""
        return values - by_row(self.entries, self.along(values)[self.places])


class Basis(NamedTuple):
    """One design."""

    columns: Array
    present: Array
    dof: Array
    flips: Array  # whether the contrast tests a level, which no permutation would move
    stuck: Array  # whether the blocks' levels leave nothing of it
    is_crowded: Array  # whether it flips, and the other columns leave too few residuals for that
    status: Array
    levels: Levels | None = None


class Residuals(NamedTuple):
    """One dataset. `threshold` is the least signed square of t that counts as large as its own."""

    values: Array
    statistic: Array
    threshold: Array
    status: Array


def _basis(options: Options, _: None, design: tuple) -> tuple[Basis, Array]:
    X, weights, contrast, blocks = design
    X, weights, valid = present_rows(X, weights)
    present, centres = weights > 0, options.fit_intercept and len(contrast) == X.shape[1]
    X = shifted(X, weights, centres)[0]
    if options.fit_intercept:
        X, contrast = (
            jnp.c_[jnp.ones_like(weights), X],
            jnp.roll(jnp.pad(contrast, (0, centres * 1)), 1),
        )
    valid &= jnp.isfinite(contrast).all()
    contrast = jnp.where(valid, contrast, 0)
    pivot, others = (
        lax.argmax(jnp.abs(contrast), 0, np.int32),
        jnp.arange(len(contrast) - 1, dtype=np.int32),
    )
    others += (others >= pivot).astype(np.int32)
    own = ratio(X[:, pivot], contrast[pivot]) * jnp.abs(jnp.sign(contrast[pivot]))
    columns = by_row(
        square_root(weights), jnp.c_[X[:, others] - own[:, None] * contrast[others][None], own]
    )
    least = max((INPUT_ROUNDINGS * roundoff(options.dtype)) ** 2, 1000 * roundoff(X))
    columns, kept = _orthonormal(columns, least * jnp.sum(columns * columns, 0))
    ones = row_dot(square_root(ratio(weights, weights.sum())), columns) ** 2
    flips = (ones.sum() > 1 - _FAINT_SHARE - least) & (ones[-1] > _FAINT_SHARE + least)
    dof, stuck, levels = present.sum(dtype=X.dtype), jnp.zeros_like(flips), None
    if blocks is not None:
        valid &= jnp.all((blocks != NO_LABEL) | ~present)
        places = group_places(blocks)
        totals = jnp.zeros_like(weights).at[places].add(weights)
        count = jnp.sum(totals > 0, dtype=X.dtype)
        # Otherwise a covariate would carry the blocks' own levels into the residuals.
        is_used = ~flips & (count > 1)
        levels = Levels(places, jnp.where(is_used, square_root(ratio(weights, totals[places])), 0))
        was_kept, floors = kept[-1], jnp.full_like(ones, least + _FAINT_SHARE**1.5)
        columns, kept = _orthonormal(levels.removed(columns), floors)
        dof, stuck = dof - jnp.where(is_used, count, 0), was_kept & ~kept[-1]
    dof -= kept.sum(dtype=X.dtype)
    status = status_of(kept[-1] & (dof > 0), valid)
    is_crowded = flips & ((kept.sum() - 1) * _ROWS_PER_COLUMN > present.sum())
    return Basis(columns, present, dof, flips, stuck, is_crowded, status, levels), weights


def _orthonormal(columns: Array, least: Array) -> tuple[Array, Array]:
    """Return the columns made orthonormal in turn, and those of which over `least` was left."""
    columns = dot(columns, inverse_root(row_dot(columns, columns), least)[0])
    # The second pass restores the digits that the first loses.
    root, pivots = inverse_root(gram := row_dot(columns, columns), 1e-2 * jnp.diag(gram))
    return dot(columns, root), pivots > 0


def _residuals(options: Options, side: int, design: tuple[Basis, Array], y: Array) -> Residuals:
    basis, weights = design
    valid = jnp.all(jnp.isfinite(y) | ~basis.present)
    y = square_root(weights) * jnp.where(valid & basis.present, y, 0)
    rest, others = y, basis.columns[:, :-1]
    for _ in range(2):
        rest = rest if basis.levels is None else basis.levels.removed(rest)
        rest -= apply(others, row_dot(rest, others))
    size, rounding = length(rest, 0), INPUT_ROUNDINGS * roundoff(options.dtype) * length(y, 0)
    status = jnp.maximum(basis.status, status_of(size > rounding, valid))
    rest = jnp.where(status == Status.CONVERGED.value, ratio(rest, size), 0)
    along = dot(rest, basis.columns[:, -1])
    left = jnp.maximum(length(rest - along * basis.columns[:, -1], 0), ratio(rounding, size))
    # Far from 0, values that tie on paper differ by more of their own rounding.
    ties = _TIE_ROUNDINGS + INPUT_ROUNDINGS * ratio(jnp.abs(y).max(), size)
    lowered = (side * along if side else jnp.abs(along)) - ties * roundoff(options.dtype)
    threshold = _signed_square(options.dtype, basis.dof, lowered, 1.0)
    return Residuals(rest, ratio(along, left) * square_root(basis.dof), threshold, status)


def _signed_square(dtype: Any, dof: Array, along: Array, left: Array | float) -> Array:
    """`t |t|`, from the contrast's part of the residuals and what the other columns have left."""
    return dof * along * jnp.abs(along) / jnp.maximum(left - along * along, roundoff(dtype))


def prepared(options: Options, side: int, design: tuple, y: Array) -> tuple[Basis, Residuals]:
    """For aligned arrays. `design` has X, the weights, the contrast and the blocks."""
    (n, p), rank = design[0].shape[-2:], y.ndim - 1
    number, flag, status = blank(y.dtype), blank(bool), blank(np.int32)

    def of_design(tree: tuple, options: Options) -> list[Stage]:
        return [Stage(lambda *given: _basis(options, *given)[0], tree, 4 * n * p)]

    def of_rows(tree: tuple, options: Options) -> list[Stage]:
        first = Stage(partial(_basis, options), tree[0], 4 * n * p)
        return [first, Stage(partial(_residuals, options, side), tree[1], 4 * n)]

    shapes = Basis(
        blank(y.dtype, n, p + options.fit_intercept),
        blank(bool, n),
        number,
        flag,
        flag,
        flag,
        status,
    )
    if design[3] is not None:
        shapes = shapes._replace(levels=Levels(blank(np.int32, n), blank(y.dtype, n)))
    basis = map_widely(of_design, options, lax.stop_gradient(design), rank, shapes)
    # The residuals are orthogonal to a column of ones, in any order.
    if options.fit_intercept and design[1] is None and design[2].shape[-1] == p:
        basis = basis._replace(columns=basis.columns[..., 1:])
    rest = Residuals(blank(y.dtype, n), number, number, status)
    if design[1] is None:  # and with equal weights, they stay so to the blocks' levels
        basis = basis._replace(present=None, levels=None)  # type: ignore[arg-type]
    return basis, map_widely(of_rows, options, (design, y), rank, rest)


def tally(
    options: Options,
    side: int,
    count: int,
    draw: Callable,
    draws: tuple[Any, Array],
    basis: Basis,
    own: Residuals,
) -> tuple[Array, Array]:
    """Return how many draws reach each dataset's threshold, and the batch's largest in each draw.

    `draws` has a source, whose leaves have no batch axes, and whole tiles of numbers for
    `draw(source, numbers)`. Those from `count` up reach no threshold.
    """
    rank, (n, m) = own.status.ndim, basis.columns.shape[-2:]

    def rearranged(draws: Draws, _: None, basis: Basis) -> tuple:
        orders = draws.orders if basis.present is None else draws.among(basis.present)
        columns = basis.columns.T
        flipped = columns[:, None] * draws.signs[None].astype(columns.dtype)
        columns = jnp.where(basis.flips, flipped, columns[:, orders]).reshape(-1, n)
        return columns, basis.dof, basis.levels and (basis.levels, basis.levels.entries[orders.T])

    def scores(design: tuple, values: Array) -> Array:
        products = lax.optimization_barrier(apply(design[0], values)).reshape(m, TILE)
        others = products[:-1] ** 2
        explained = sum(others) if m <= _MOST_UNROLLED else others.sum(0)
        if design[2] is not None:
            levels, entries = design[2]
            explained += jnp.sum(levels._replace(entries=values).along(entries) ** 2, 0)
        along = side * products[-1] if side else jnp.abs(products[-1])
        return _signed_square(values.dtype, design[1], along, 1 - explained)

    def locally(tree: tuple) -> tuple[Array, Array]:
        basis, own, (source, numbers) = tree
        takes_part = (own.status == Status.CONVERGED.value)[..., None]

        def step(reached: Array, numbers: Array) -> tuple[Array, Array]:
            stages = [
                Stage(partial(rearranged, draw(source, numbers)), basis, TILE * m * n),
                Stage(scores, own.values, n + TILE * (m + 2 * n * (basis.levels is not None))),
            ]
            found = map_stages(stages, rank, options.chunking)
            counted = lax.broadcast_to_rank(numbers < count, rank + 1)
            reached += jnp.sum(counted & (found >= own.threshold[..., None]), -1, np.int32)
            return reached, jnp.where(takes_part, found, -jnp.inf).max(
                range(rank), initial=-jnp.inf
            )

        none = alike(jnp.zeros_like(own.status), tree)
        reached, largest = lax.scan(step, none, numbers.reshape(-1, TILE))
        return reached, lax.broadcast_to_rank(largest.ravel(), rank + 1)

    def with_source(tree: tuple) -> tuple[Array, Array]:
        return locally((*tree[:2], jax.tree.map(lambda x: x[(0,) * rank], tree[2])))

    tree = basis, own, jax.tree.map(lambda x: x[(None,) * rank], draws)
    reached, largest = on_each_device(with_source, tree, batch_shape(own, rank), options.chunking)
    return reached, largest.max(range(rank))
