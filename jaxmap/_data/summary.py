"""Weighted means, and sums of products about them, in pairs of floats.

Solving from sums of products squares the condition number, and a running sum stalls once it dwarfs
its terms. Twice the digits make up for both, and such sums are matrix products, which are quick.
All arrays have the same number of batch axes, and those that do not involve y keep length 1 along
the axes on which only y varies. Zeros throughout stand for no rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import square_root
from jaxmap._linalg.pairs import Pair, half_digits, outer, rounded
from jaxmap._linalg.products import power_of_two, roundoff

# The grids in `_slice` are set for sums of at most this many terms.
BLOCK_ROWS = 256
# Room for the rounding of a norm, and for what rounding to a grid adds to it.
_NORM_MARGIN = 1.01
# With up to this many columns, a matrix product is slower than plain sums.
_NARROW = 8


class Means(NamedTuple):
    """The means of the columns of X, or of y, as `anchor + offset`, and the columns' sizes."""

    anchor: Array
    offset: Pair
    size: Array  # a power of two near the norm about the mean, or 0 for a constant column
    valid: Array

    @property
    def unit(self) -> Array:
        """The divisor of each column in the sums of products, so that none can overflow."""
        return jnp.where(self.size > 0, self.size, 1)


class Sums(NamedTuple):
    """The sufficient statistics of some rows for a linear model."""

    total: Pair  # (..., 1), the sum of the weights
    x: Means
    y: Means
    xx: Pair  # (..., p, p)
    xy: Pair  # (..., p, 1)
    yy: Pair  # (..., 1, 1)
    error: Array  # (..., 1), as `rounding`, from the arithmetic that the rows have been through
    x_rounding: Array  # (..., 1), the relative error that X's entries came with
    rows: Pair  # (..., 1); NaN if the rows were not counted
    log_weights: Pair  # (..., 1)

    @property
    def rounding(self) -> Array:
        """The error of a sum of products, relative to the norms of its two columns.

        Roundings usually cancel and leave much less. This covers repeated rows, where they do not.
        """
        return jnp.maximum(self.error, _error_of_a_block(self.error))


def _error_of_a_block(like: Array) -> float:
    return roundoff(like) * 2.0 ** -half_digits(like)


def _size(values: Array) -> Array:
    magnitude = jnp.abs(lax.stop_gradient(values))
    return jnp.where(magnitude > 0, power_of_two(magnitude), 0)


class _Slices(NamedTuple):
    """Columns of norm under 2, shaped `(..., columns, rows)`, as `first + second + third`.

    The first two are whole multiples of grids so coarse that, by Cauchy-Schwarz, no partial sum of
    their products rounds (Ozaki's splitting).
    """

    first: Array
    second: Array
    third: Array
    size: Array


def _slice(values: Pair) -> _Slices:
    high = lax.stop_gradient(values.high)
    peak = power_of_two(jnp.abs(high).max(-1, keepdims=True))
    size = peak * _size(_NORM_MARGIN * jnp.linalg.norm(high / peak, axis=-1, keepdims=True))
    values = values.scaled(1 / jnp.where(size > 0, size, 1))
    grid = 2.0 ** (1 - half_digits(high))
    finer = grid / 2 * math.sqrt(BLOCK_ROWS) * 2.0 ** -half_digits(high)
    first = jnp.round(values.high / grid) * grid
    second = jnp.round((values.high - first) / finer) * finer
    return _Slices(first, second, (values.high - first - second) + values.low, size[..., 0])


def _sums_of_products(left: _Slices, right: _Slices) -> Pair:
    def product(a: Array, b: Array) -> Array:
        if a.shape[-2] <= _NARROW and a.shape[:-2] == b.shape[:-2]:
            return jnp.sum(a[..., :, None, :] * b[..., None, :, :], -1)
        return jnp.einsum("...in,...jn->...ij", a, b, precision=lax.Precision.HIGHEST)

    def both_ways(ours: Array, theirs: Array) -> tuple[Array, Array]:
        one_way = product(left.first, theirs)
        return one_way, one_way.mT if left is right else product(ours, right.first)

    small = sum(both_ways(left.third, right.third))
    small += product(left.second + left.third, right.second + right.third)
    middle = Pair.sum_of(*both_ways(left.second, right.second))
    return Pair.sum_of(product(left.first, right.first), small) + middle


def of_block(X: Array, y: Array, weights: Array | None, fresh: Array) -> Sums:
    """The sums of the `fresh` ones of up to `BLOCK_ROWS` rows."""
    masses = fresh.astype(X.dtype) if weights is None else jnp.where(fresh, weights, 0)
    masses = jnp.broadcast_to(masses, jnp.broadcast_shapes(masses.shape, X.shape[:-1]))
    masses = masses[..., None, :]
    present = (masses > 0) & jnp.isfinite(masses)
    weights_valid = jnp.all(present | (masses == 0), (-1, -2))
    masses = jnp.where(present, masses, 0)
    # A rounded root only changes its row's weight a little, alike in every sum.
    roots = masses if weights is None else square_root(masses)
    shares = lax.stop_gradient(masses)
    heaviest = lax.broadcasted_iota(jnp.int32, masses.shape, masses.ndim - 1)
    heaviest = heaviest == lax.argmax(shares, masses.ndim - 1, jnp.int32)[..., None]
    shares /= jnp.where(present.any(-1, keepdims=True), shares.sum(-1, keepdims=True), 1)

    def centred(values: Array) -> tuple[Array, _Slices, Array]:
        finite = jnp.isfinite(values)
        valid = weights_valid & jnp.all(finite | ~present, (-1, -2))
        values = jnp.where(finite & present, values, 0)
        # Starting from a row's own value makes a constant column exactly zero.
        still = lax.stop_gradient(values)
        anchor = jnp.where(heaviest, still, 0).sum(-1, keepdims=True)
        anchor += jnp.sum(shares * (still - anchor), -1, keepdims=True)
        about = Pair.sum_of(values, -anchor)
        about = about.scaled(roots) if weights is None else about * Pair.of(roots)
        return anchor[..., 0], _slice(about), valid

    ones = _slice(Pair.of(roots))
    mass = _sums_of_products(ones, ones)[..., 0]
    divisor = mass.where(mass.high > 0, 1)

    def located(values: Array) -> tuple[Means, tuple[_Slices, Pair, Pair]]:
        anchor, slices, valid = centred(values)
        sums = _sums_of_products(slices, ones)[..., 0]
        means = sums / divisor
        columns = Means(anchor, means, slices.size, valid)
        offset = means.scaled(columns.unit / jnp.where(ones.size > 0, ones.size, 1))
        return columns._replace(offset=offset), (slices, sums, means)

    def about_the_means(left: tuple, right: tuple) -> Pair:
        return _sums_of_products(left[0], right[0]) - outer(left[1], right[2])

    has_rows = present.any(-1).astype(X.dtype)
    (x_columns, xs), (y_column, ys) = located(X.mT), located(y[..., None, :])
    return Sums(
        mass.scaled(ones.size).scaled(ones.size),
        x_columns,
        y_column,
        about_the_means(xs, xs),
        about_the_means(xs, ys),
        about_the_means(ys, ys),
        has_rows * _error_of_a_block(X),
        has_rows * roundoff(X),
        Pair.of(present.sum(-1, dtype=X.dtype)),
        Pair.of(jnp.log(jnp.where(present, masses, 1)).sum(-1)),
    )


class _Joined(NamedTuple):
    columns: Means
    factors: tuple[Array, Array]  # from each part's units to the new ones
    jump: Pair  # the weighted distance between the parts' means, in the new units


def _join(a: Means, b: Means, share: Pair, reach: Array) -> _Joined:
    distance = Pair.sum_of(b.anchor, -a.anchor) + (b.offset - a.offset)
    offset = a.offset + distance * share
    # An anchor that follows the mean keeps the offset's error relative to the column's norm.
    anchor = lax.stop_gradient(a.anchor + offset.high)
    offset -= Pair.sum_of(anchor, -a.anchor)
    jump = distance * Pair.of(reach)
    size = jnp.maximum(jnp.maximum(a.size, b.size), _size(jump.high))
    columns = Means(anchor, offset, size, a.valid & b.valid)
    factors = (a.unit / columns.unit, b.unit / columns.unit)
    return _Joined(columns, factors, jump.scaled(1 / columns.unit))


def merge(a: Sums, b: Sums) -> Sums:
    """The sums of both sets of rows, by the update of Chan, Golub and LeVeque."""
    total = a.total + b.total
    share = b.total / total.where(total.high > 0, 1)
    reach = square_root(a.total.high * share.high)
    x, y = _join(a.x, b.x, share, reach), _join(a.y, b.y, share, reach)

    def combined(left: _Joined, right: _Joined, *parts: Pair) -> Pair:
        first, second = (
            part.scaled(left.factors[k][..., :, None]).scaled(right.factors[k][..., None, :])
            for k, part in enumerate(parts)
        )
        return first + (second + outer(left.jump, right.jump))

    return Sums(
        total,
        x.columns,
        y.columns,
        combined(x, x, a.xx, b.xx),
        combined(x, y, a.xy, b.xy),
        combined(y, y, a.yy, b.yy),
        jnp.maximum(a.error, b.error) + roundoff(a.error) ** 2,
        jnp.maximum(a.x_rounding, b.x_rounding),
        a.rows + b.rows,
        a.log_weights + b.log_weights,
    )


def fit_for_float32(sums: Sums) -> Sums:
    """Float64 sums whose high parts float32 holds, so that `jit` can round each leaf by itself.

    That costs them their last digits, and `normalised` must come before any arithmetic.
    """
    if sums.error.dtype == jnp.float32:
        return sums

    def anchored(means: Means) -> Means:
        anchor = lax.stop_gradient(rounded(means.anchor, jnp.float32))
        return means._replace(anchor=anchor, offset=means.offset + Pair.of(means.anchor - anchor))

    def split(pair: Pair) -> Pair:
        high = rounded(pair.high, jnp.float32)
        return Pair(high, (pair.high - high) + pair.low)

    error = sums.error + roundoff(sums.error) * roundoff(jnp.float32)
    return _map_pairs(split, sums._replace(x=anchored(sums.x), y=anchored(sums.y), error=error))


def normalised(sums: Sums) -> Sums:
    """The sums with the nearest float in each high part, as arithmetic on pairs needs."""
    return _map_pairs(lambda pair: Pair.sum_of(*pair), sums)


def _map_pairs(function: Callable[[Pair], Pair], sums: Sums) -> Sums:
    def is_pair(node: object) -> bool:
        return isinstance(node, Pair)

    return jax.tree.map(lambda x: function(x) if is_pair(x) else x, sums, is_leaf=is_pair)


def decayed(sums: Sums, kept: Array) -> Sums:
    """The sums with each row's weight, and what it counts for, multiplied by `(..., 1)`."""
    total, rows = (x * Pair.of(kept) for x in (sums.total, sums.rows))
    xx, xy, yy = (x * Pair.of(kept[..., None]) for x in (sums.xx, sums.xy, sums.yy))
    return sums._replace(total=total, rows=rows, xx=xx, xy=xy, yy=yy)


def emptied(sums: Sums, keep: Array | bool = False) -> Sums:
    """The sums of no rows, except where `keep`, along the first batch axis, says otherwise."""

    def clear(leaf: Array) -> Array:
        kept = jnp.expand_dims(keep, range(jnp.ndim(keep), leaf.ndim))
        return jnp.where(kept, leaf, jnp.full_like(leaf, leaf.dtype == bool))

    return jax.tree.map(clear, sums)


def pool(sums: Sums) -> Sums:
    """Merge along the first batch axis, which every leaf must span, in pairs and pairs of pairs."""
    count = len(sums.error)
    if count == 0:
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), sums)
        return emptied(blank)

    def step(merged: Sums, stride: Array) -> tuple[Sums, None]:
        partners = jnp.arange(count, dtype=jnp.int32) + stride
        others = jax.tree.map(lambda leaf: leaf[partners % count], merged)
        return merge(merged, emptied(others, partners < count)), None

    if count > 1:
        strides = 2 ** jnp.arange((count - 1).bit_length(), dtype=jnp.int32)
        sums = lax.scan(step, sums, strides)[0]
    return jax.tree.map(lambda leaf: leaf[0], sums)


def of_rows(most_blocks: int, X: Array, y: Array, weights: Array | None) -> Sums:
    """The sums of any number of rows, taking up to `most_blocks` blocks side by side."""
    n, axis = y.shape[-1], y.ndim - 1
    if n <= BLOCK_ROWS:
        fresh = jnp.full((1,) * axis + (max(n, 1),), n > 0)
        if n == 0:
            X, y, weights = jax.tree.map(
                lambda a: jnp.zeros((*a.shape[:axis], 1, *a.shape[axis + 1 :]), a.dtype),
                (X, y, weights),
            )
        return of_block(X, y, weights, fresh)
    blocks = max(min(most_blocks, n // BLOCK_ROWS), 1)
    rows = blocks * BLOCK_ROWS

    def in_blocks(array: Array) -> Array:
        shape = (*array.shape[:axis], blocks, BLOCK_ROWS, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    @jax.jit
    def chunk(first: Array) -> Sums:
        # The last chunk overlaps the one before, and leaves out the rows that it repeats.
        start = jnp.minimum(first, n - rows)
        fresh = lax.broadcast_to_rank(jnp.arange(rows, dtype=first.dtype) >= first - start, y.ndim)
        parts = jax.tree.map(
            lambda array: lax.dynamic_slice_in_dim(array, start, rows, axis), (X, y, weights)
        )
        return of_block(*jax.tree.map(in_blocks, (*parts, fresh)))

    @jax.checkpoint
    def step(merged: Sums, first: Array) -> tuple[Sums, None]:
        return merge(merged, chunk(first)), None

    firsts = jnp.arange(0, n, rows)
    return pool(lax.scan(step, emptied(chunk(firsts[0])), firsts)[0])
