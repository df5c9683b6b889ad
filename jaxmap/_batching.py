"""Spread a one-dataset pipeline over a broadcast batch, a tile at a time.

A pipeline is a list of stages, each with its own group of arguments. Batch axes become nested
loops, ordered so that those along which the early stages vary are outermost, and each stage runs
in the outermost loop that it can. So shared work is done once, and no argument is broadcast.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmap._control import alike, any_in_tile, fori_loop, select
from jaxmap._sharding import leading_spread, on_each_device

# A CPU tile should be large enough to share among threads, yet stay in the cache.
# An accelerator's should fill the card, yet keep every operand well under the 2 GiB at which
# library calls fail.
_CPU_TILE_BYTES = 3 * 2**20
_ACCELERATOR_TILE_BYTES = 2**29
# cuBLAS is reported to fail on more than 524,280 right-hand sides.
_LARGEST_TILE = 2**18
# Tiles are whole vector registers of datasets when they can be, which is worth overfilling the
# cache by this factor.
_LANES = 16
_OVERFILL = 4
# Serial work gains nothing from a larger tile, and one straggler would pay for all of it.
_SERIAL_TILE = 8


class Stage(NamedTuple):
    """`run(the previous stage's output, one dataset's part of arguments)`.

    Outputs are closed over and never passed through JAX, so they may hold any Python value.
    """

    run: Callable[[Any, Any], Any]
    arguments: Any  # a pytree whose leaves all have the batch's rank
    floats: int  # about how many it keeps busy for each dataset
    serial: bool = False  # whether a CPU spends most of it on one dataset at a time


class Tiling(NamedTuple):
    """How to cut up a batch: by the user's `chunk_size`, or else to suit the device."""

    chunk_size: int | None
    on_cpu: bool
    mesh_axes: tuple[str, ...] | None = None  # those of the leading batch axis, where known


def tiling_for(arguments: Any, chunk_size: int | None) -> Tiling:
    """The tiling for a call with these arguments."""
    return Tiling(chunk_size, jax.default_backend() == "cpu", leading_spread(arguments))


class _Level(NamedTuple):
    """One loop, over adjacent batch axes along which the same arguments vary."""

    axes: tuple[int, ...]
    size: int
    first_stage: int
    tile: int = 0


def batch_shape(tree: Any, rank: int) -> tuple[int, ...]:
    """The shape to which the first `rank` axes of all leaves broadcast."""
    return np.broadcast_shapes(*(leaf.shape[:rank] for leaf in jax.tree.leaves(tree)))


def count(tree: Any, rank: int) -> int:
    """How many different datasets these arguments describe."""
    return math.prod(batch_shape(tree, rank))


def absorbing_vmap(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Hand an enclosing `vmap` to `function` as one more batch axis, to be tiled and shared.

    The function must close over no array, and cannot be differentiated.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], tree: Any) -> tuple[Any, Any]:
        result = wrapped(jax.tree.map(lambda b, leaf: leaf if b else leaf[None], *batched, tree))
        return (
            jax.tree.map(lambda leaf: leaf if len(leaf) == size else leaf[0], result),
            jax.tree.map(lambda leaf: len(leaf) == size, result),
        )

    return wrapped


def vmap_batch_axes(function: Callable[[Any], Any], rank: int) -> Callable[[Any], Any]:
    """Map over `rank` leading axes at once, sharing a leaf wherever it has length 1."""
    if rank == 0:
        return function
    inner = vmap_batch_axes(function, rank - 1)
    return lambda tree: _map_tile(inner, tree, batch_shape(tree, 1)[0])


def map_stages(
    stages: Sequence[Stage], rank: int, tiling: Tiling, *, checkpoint: bool = False
) -> Any:
    """Run the pipeline on every dataset of a batch with `rank` axes.

    With `checkpoint`, reverse-mode differentiation recomputes each tile and stores none.
    """
    return _run(stages, rank, tiling, jax.checkpoint if checkpoint else lambda f: f, None)


def remap_stages(stages: Sequence[Stage], tiling: Tiling, pending: Array, previous: Any) -> Any:
    """Replace the `pending` datasets of `previous`, gathered into fresh tiles of their own."""
    return _run(stages, pending.ndim, tiling, lambda f: f, (pending, previous))


def _run(
    stages: Sequence[Stage],
    rank: int,
    tiling: Tiling,
    wrap: Callable[[Any], Any],
    redo: tuple[Array, Any] | None,
) -> Any:
    def run_locally(tree: Any) -> Any:
        return _run_locally(stages, rank, tiling, wrap, *tree)

    tree = ([stage.arguments for stage in stages], redo)
    return on_each_device(run_locally, tree, batch_shape(tree, rank), tiling.mesh_axes)


def _run_locally(
    stages: Sequence[Stage],
    rank: int,
    tiling: Tiling,
    wrap: Callable[[Any], Any],
    groups: list[Any],
    redo: tuple[Array, Any] | None,
) -> Any:
    batch = batch_shape(groups, rank)
    itemsize = jax.tree.leaves(groups)[0].dtype.itemsize
    levels = _choose_tiles(_find_levels(groups, batch), stages, tiling, itemsize)
    order = [axis for level in levels for axis in level.axes]
    order += [axis for axis in range(rank) if axis not in order]

    def to_levels(leaf: Array) -> Array:
        sizes = [math.prod(leaf.shape[axis] for axis in level.axes) for level in levels]
        return jnp.moveaxis(leaf, order, range(rank)).reshape((*sizes, *leaf.shape[rank:]))

    def from_levels(leaf: Array) -> Array:
        leaf = leaf.reshape((*(batch[axis] for axis in order), *leaf.shape[len(levels) :]))
        return jnp.moveaxis(leaf, range(rank), order)

    def descend(depth: int, done: int, state: Any, groups: Sequence[Any], redo: Any) -> Any:
        ready = levels[depth].first_stage if depth < len(levels) else len(stages)
        corner = (0,) * (len(levels) - depth)
        for stage, group in zip(stages[done:ready], groups, strict=False):
            state = stage.run(state, jax.tree.map(lambda leaf: leaf[corner], group))
        if depth == len(levels):
            return state if redo is None else select(redo[0], state, redo[1])

        def inner(arguments: Any) -> Any:
            return descend(depth + 1, ready, state, *arguments)

        if redo is None:
            return _loop(inner, (groups[ready - done :], None), levels[depth], wrap)
        return _loop_over_pending(inner, groups[ready - done :], levels[depth], *redo)

    groups, redo = jax.tree.map(to_levels, (list(groups), redo))
    if redo is None:
        result = descend(0, 0, None, groups, None)
    else:
        pending = redo[0]
        # Unlike `when`, this selects nothing afterwards, so the result is updated in place.
        result = lax.cond(
            any_in_tile(pending.any()),
            lambda old: descend(0, 0, None, groups, (pending, old)),
            lambda old: old,
            redo[1],
        )
    return jax.tree.map(from_levels, result)


def _find_levels(groups: Sequence[Any], batch: tuple[int, ...]) -> list[_Level]:
    def varies(tree: Any, axis: int) -> list[bool]:
        return [leaf.shape[axis] != 1 for leaf in jax.tree.leaves(tree)]

    def first_stage(axis: int) -> int:
        return next(k for k, group in enumerate(groups) if any(varies(group, axis)))

    levels: list[_Level] = []
    for axis in sorted((a for a, size in enumerate(batch) if size != 1), key=first_stage):
        level = _Level((axis,), batch[axis], first_stage(axis))
        if levels and varies(groups, axis) == varies(groups, levels[-1].axes[0]):
            outer = levels.pop()
            level = level._replace(axes=(*outer.axes, axis), size=outer.size * level.size)
        levels.append(level)
    return levels


def _choose_tiles(
    levels: list[_Level], stages: Sequence[Stage], tiling: Tiling, itemsize: int
) -> list[_Level]:
    """Fill a tile from the innermost loop outward; outside a real loop, go one by one."""
    budget = (_CPU_TILE_BYTES if tiling.on_cpu else _ACCELERATOR_TILE_BYTES) // itemsize
    room = tiling.chunk_size or _LARGEST_TILE
    tiled: list[_Level] = []
    floats, serial, end = 0, False, len(stages)
    for level in reversed(levels):
        floats += sum(stage.floats for stage in stages[level.first_stage : end])
        serial |= any(stage.serial for stage in stages[level.first_stage : end])
        end = level.first_stage
        # Each tile reads all the shared work, so it should be at least as large to repay that.
        shared = sum(stage.floats for stage in stages[:end])
        tile = room if tiling.chunk_size else min(room, max(budget, shared) // max(floats, 1))
        if tiling.on_cpu and not tiling.chunk_size:
            if serial:
                tile = min(tile, _SERIAL_TILE)
            elif tile >= _LANES // _OVERFILL:
                tile = min(room, max(tile, _LANES))
        tile = min(tile, level.size) if tiling.chunk_size else _equal_tile(level.size, tile)
        tiled.insert(0, level._replace(tile=tile))
        room = max(room // max(tile, 1), 1) if tile == level.size else 1
        floats *= tile
        room = min(room, max(_SERIAL_TILE // tile, 1)) if serial and tiling.on_cpu else room
    return tiled


def _equal_tile(size: int, largest: int) -> int:
    """A tile of up to about `largest`, chosen so that the last one overlaps little."""
    tile = math.ceil(size / max(math.ceil(size / max(largest, 1)), 1))
    return min(tile + (-tile % _LANES if tile > _LANES else 0), size)


def _map_tile(function: Callable[[Any], Any], tree: Any, size: int) -> Any:
    """`vmap` over a leading axis of this size, sharing the leaves on which it has length 1."""
    leaves, structure = jax.tree.flatten(tree)
    axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
    leaves = [leaf[0] if len(leaf) == 1 else leaf for leaf in leaves]
    if size == 1:
        return jax.tree.map(
            lambda leaf: leaf[None], function(jax.tree.unflatten(structure, leaves))
        )
    return jax.vmap(lambda *flat: function(jax.tree.unflatten(structure, flat)), axes)(*leaves)


def _loop(
    function: Callable[[Any], Any], tree: Any, level: _Level, wrap: Callable[[Any], Any]
) -> Any:
    """Map in tiles. The last overlaps the one before, so one program serves all with no padding."""
    if level.tile == level.size:
        return _map_tile(function, tree, level.size)

    # Under jit the tile is traced once, though it is called for its shapes and for its values.
    solve_tile = jax.jit(lambda tile: _map_tile(function, tile, level.tile), inline=True)

    def tile_at(start: Array | int) -> Any:
        return jax.tree.map(
            lambda x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, level.tile), tree
        )

    def step(index: Array, result: Any) -> Any:
        start = jnp.minimum(index * level.tile, level.size - level.tile)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            result,
            wrap(lambda start: solve_tile(tile_at(start)))(start),
        )

    shapes = solve_tile.eval_shape(tile_at(0))
    blank = jax.tree.map(lambda x: jnp.zeros((level.size, *x.shape[1:]), x.dtype), shapes)
    return fori_loop(math.ceil(level.size / level.tile), step, alike(blank, tree))


def _loop_over_pending(
    function: Callable[[Any], Any], groups: Any, level: _Level, pending: Array, previous: Any
) -> Any:
    if level.tile == level.size:
        return _map_tile(function, (groups, (pending, previous)), level.size)
    wanted = pending.reshape(level.size, -1).any(1)
    waiting = jnp.sum(wanted, dtype=jnp.int32)
    queue = jnp.nonzero(wanted, size=level.size)[0]

    def step(index: Array, result: Any) -> Any:
        # The last tile is filled by repeating its last dataset.
        places = jnp.minimum(
            index * level.tile + jnp.arange(level.tile, dtype=jnp.int32), waiting - 1
        )
        members = queue[places]
        tile = jax.tree.map(lambda x: x if len(x) == 1 else x[members], (groups, (pending, result)))
        solved = _map_tile(function, tile, level.tile)
        return jax.tree.map(lambda whole, part: whole.at[members].set(part), result, solved)

    return fori_loop((waiting + level.tile - 1) // level.tile, step, previous)
