"""Cholesky's method as an elimination that yields the inverse root, and skips dependent columns.

It calls no library, so a batch of small matrices is quick. Nothing here is differentiable.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmap._linalg.products import dot, row_dot
from jaxmap._runtime.control import alike, fori_loop

# A larger matrix is eliminated in blocks, so that most of the work is in products.
LARGEST_BLOCK = 32


@custom_vmap
def _in_lanes(matrices: Array, noises: Array) -> tuple[Array, Array]:
    """Eliminate with the batch on the last axis, where it fills the vector units.

    Rows below the pivot hold what is left of A, and rows above it the growing inverse root, so
    each step is one rank-one update.
    """
    p = matrices.shape[-1]
    index, noise = lax.iota(jnp.int32, p)[:, None], noises.reshape(-1, p).T

    def pivot_on(k: Array, work: Array) -> tuple[Array, Array]:
        row, column = (lax.dynamic_index_in_dim(work, k, axis, False) for axis in (0, 1))
        pivot, own = lax.dynamic_index_in_dim(row, k), (index == k).astype(row.dtype)
        direction = jnp.where(index < k, column, own)
        kept = pivot > jnp.sum(noise * direction * direction, 0, keepdims=True)
        # A column that is skipped only clears its row, the pivot too.
        multipliers = jnp.where(
            (index > k) | (index == k) & ~kept, row / jnp.where(kept, pivot, 1), 0
        )
        return jnp.where(kept, column, 0) + own, multipliers

    # Carrying the next pivot's vectors keeps their arithmetic out of the large update's kernel.
    def eliminate(k: Array, state: tuple) -> tuple:
        work, (column, multipliers) = state
        work -= column[:, None] * multipliers[None]
        return work, pivot_on(k + 1, work)

    work = jnp.moveaxis(matrices.reshape(-1, p, p), 0, -1)
    work, _ = fori_loop(p, eliminate, (work, pivot_on(jnp.int32(0), work)))
    rows, columns = index[:, None], index[None]
    pivots = jnp.where(rows == columns, work, 0).sum(0)
    upper = jnp.where(rows < columns, work, (rows == columns).astype(work.dtype))
    upper *= lax.rsqrt(jnp.where(pivots > 0, pivots, 1))[None]
    return jnp.moveaxis(upper, -1, 0).reshape(matrices.shape), (pivots > 0).T.reshape(noises.shape)


@_in_lanes.def_vmap
def _(size: int, batched: list[bool], *arrays: Array) -> tuple[tuple, tuple]:
    whole = (x if b else lax.broadcast(x, (size,)) for x, b in zip(arrays, batched, strict=True))
    return _in_lanes(*whole), (True, True)


def _in_blocks(matrix: Array, noise: Array) -> tuple[Array, Array]:
    p = len(matrix)
    blocks = math.ceil(p / LARGEST_BLOCK)
    width = math.ceil(p / blocks)
    matrix, noise = (jnp.pad(x, (0, blocks * width - p)) for x in (matrix, noise))

    def eliminate(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (work, kept), start = state, block * width
        place = lax.iota(jnp.int32, len(work))[:, None] - start
        panel = lax.dynamic_slice_in_dim(work, start, width, 1)
        own = (place == lax.iota(jnp.int32, width)[None]).astype(work.dtype)
        directions = jnp.where(place < 0, panel, own)
        corner = lax.dynamic_slice_in_dim(panel, start, width)
        turn, flags = _in_lanes(corner, row_dot(noise, directions * directions))
        panel = dot(jnp.where(place < width, directions, panel), turn)
        below = jnp.where((place >= width) & flags[None], panel, 0)
        work = lax.dynamic_update_slice_in_dim(work, jnp.zeros_like(panel.T), start, 0)
        work -= dot(panel, below.T)
        work = lax.dynamic_update_slice_in_dim(work, jnp.where(place < width, panel, 0), start, 1)
        return work, lax.dynamic_update_slice_in_dim(kept, flags, start, 0)

    upper, kept = fori_loop(blocks, eliminate, (matrix, jnp.zeros(len(matrix), bool)))
    return upper[:p, :p], kept[:p]


def eliminate(matrix: Array, noise: Array) -> tuple[Array, Array]:
    """Return the upper triangle U that makes `Uᵀ matrix U` the identity, and which columns it kept.

    The matrix has a diagonal of about 1, or less. A column u is skipped unless its pivot, `uᵀ
    matrix u` with a last entry of 1, is above `noise · u²`. U then holds u itself, which is nearly
    a null vector, and no later column has a part in it.
    """
    given = alike(jax.lax.stop_gradient((matrix, noise)))
    return (_in_lanes if len(matrix) <= LARGEST_BLOCK else _in_blocks)(*given)


def log_product(pivots: Array) -> Array:
    """The sum of the logarithms of the pivots that are not 0."""
    return jnp.log(jnp.where(pivots > 0, pivots, 1)).sum(-1)
