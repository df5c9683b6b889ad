"""Keep a sharded batch where it lies: each device runs the whole solver on its own datasets.

Left to the partitioner, every loop over a sharded batch would synchronise the devices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxmap._batching.control import alike

# For each batch axis, the mesh axes that it is spread over.
Spread = tuple[tuple[str, ...], ...]


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def leading_spread(arrays: Any) -> tuple[str, ...] | None:
    """The mesh axes that the leading axis of a concrete argument is spread over, if any is."""
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            sharding = array.sharding
            if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]:
                return _names(sharding.spec[0])
    return None


def _spread(
    leaves: list[jax.Array],
    batch: tuple[int, ...],
    mesh: AbstractMesh,
    hint: tuple[str, ...] | None,
) -> Spread:
    """Explicit axes stand in the arrays' types. Of automatic axes a trace knows only the mesh, so
    without a hint the leading batch axis is spread over all that divide it."""
    specs = [jax.typeof(leaf).sharding.spec for leaf in leaves]
    spread = [max((_names(spec[axis]) for spec in specs), key=len) for axis in range(len(batch))]
    if batch and not any(spread):
        for name in hint or mesh.auto_axes:
            devices = math.prod(mesh.shape[axis] for axis in (*spread[0], name))
            if name in mesh.auto_axes and batch[0] % devices == 0:
                spread[0] += (name,)
    return tuple(spread)


def on_each_device(
    function: Callable[[Any], Any], tree: Any, batch: tuple[int, ...], hint: tuple[str, ...] | None
) -> Any:
    """`function(tree)`, run on each device's part of the batch and sharded like it."""
    leaves = jax.tree.leaves(tree)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in leaves]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.are_all_axes_manual:
        return function(alike(tree))
    spread = _spread(leaves, batch, mesh, hint)
    if not any(spread) and not mesh.explicit_axes:
        return function(alike(tree))

    def spec_of(shape: tuple[int, ...]) -> PartitionSpec:
        return PartitionSpec(
            *(s if s and size != 1 else None for s, size in zip(spread, shape, strict=False))
        )

    def placed(leaf: jax.Array) -> jax.Array:
        names = (
            tuple(n for n in _names(s) if n in mesh.explicit_axes) for s in spec_of(leaf.shape)
        )
        return jax.sharding.reshard(
            leaf, NamedSharding(mesh, PartitionSpec(*(n or None for n in names)))
        )

    if mesh.explicit_axes:
        tree = jax.tree.map(placed, tree)
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(jax.tree.map(lambda leaf: spec_of(leaf.shape), tree),),
        out_specs=spec_of(batch),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(tree)
