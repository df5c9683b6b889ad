"""Summarise every window of consecutive rows, in JAX operations.

Rows are cut into blocks as long as the window, so each window is the tail of one block and the head
of the next (van Herk). Heads and tails only ever gain rows: nothing is subtracted, so nothing
drifts, and a row that has left the window leaves no trace.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Chunking, Stage
from jaxmap._batching.control import alike
from jaxmap._batching.stages import map_stages
from jaxmap._data.problem import Aligned
from jaxmap._data.summary import Sums, emptied, merge, of_block
from jaxmap._streaming.summary import RowSummary

# Pairs of floats, for the rows, heads, tails and windows of a block, and the fits' own work.
_COPIES = 16


def _running(rows: Sums) -> Sums:
    """The sums of each row and all before it."""

    def step(before: Sums, row: Sums) -> tuple[Sums, Sums]:
        return (merge(before, row),) * 2

    return lax.scan(step, alike(emptied(jax.tree.map(lambda x: x[0], rows)), rows), rows)[1]


def _of_block(min_rows: int, X: Array, y: Array, weights: Array) -> tuple[RowSummary, Array]:
    """The windows that end in a block, and their rows, from `(2, window)` rows that end with it."""
    absent = jnp.isnan(X).any(-1) | jnp.isnan(y) | jnp.isnan(weights) | (weights == 0)

    def outwards(x: Array) -> Array:
        """Both blocks from their boundary on. A block's first row is in no tail."""
        return jnp.stack([jnp.concatenate([jnp.zeros_like(x[0, :1]), x[0, :0:-1]]), x[1]], 1)

    X, y, weights, present = (outwards(x)[:, :, None] for x in (X, y, weights, ~absent))
    parts = _running(of_block(X, y, weights, present)), jnp.cumsum(present[..., 0], 0, jnp.int32)
    tails = jax.tree.map(lambda x: x[::-1, 0], parts)
    heads = jax.tree.map(lambda x: x[:, 1], parts)
    sums, count = merge(tails[0], heads[0]), tails[1] + heads[1]
    enough = sums.y._replace(valid=sums.y.valid & (count >= min_rows))
    return RowSummary(sums._replace(y=enough)), count


def map_windows(
    read: Callable[[RowSummary, dict[str, Array]], Any],
    aligned: Aligned,
    window: int,
    min_rows: int,
    chunking: Chunking,
) -> tuple[Any, Array]:
    """`read(a batch of windows, the dataset's other arrays)` for each row, and its window's rows.

    A row with NaN is absent, and a window with fewer than `min_rows` is invalid.
    """
    model, rank = dict(aligned.arrays), len(aligned.batch)
    X, y = model.pop("X"), model.pop("y")
    n, p = X.shape[-2:]
    weights = model.pop("sample_weight", jnp.ones((1,) * rank + (n,), X.dtype))
    window = max(min(window, n), 1)
    blocks = max(-(-n // window), 1)

    def paired(rows: Array) -> Array:
        ends = [(0, 0)] * rows.ndim
        ends[rank] = (window, blocks * window - n)
        rows = jnp.pad(rows, ends).reshape(
            *rows.shape[:rank], blocks + 1, window, *rows.shape[rank + 1 :]
        )
        return jnp.stack(
            [lax.slice_in_dim(rows, k, k + blocks, axis=rank) for k in (0, 1)], rank + 1
        )

    def run(_: None, block: tuple[list[Array], dict[str, Array]]) -> tuple[Any, Array]:
        summary, count = _of_block(min_rows, *block[0])
        return read(summary, block[1]), count

    def joined(x: Array) -> Array:
        x = x.reshape(*x.shape[:rank], blocks * window, *x.shape[rank + 2 :])
        return lax.slice_in_dim(x, 0, n, axis=rank)

    model = {name: jnp.expand_dims(x, rank) for name, x in model.items()}
    stage = Stage(run, ([*map(paired, (X, y, weights))], model), _COPIES * window * (p + 2) ** 2)
    return jax.tree.map(joined, map_stages([stage], rank + 1, chunking))
