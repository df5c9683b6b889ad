"""Keep a sharded batch where it lies: each device runs the whole solver on its own datasets.

Left to the partitioner, every loop over a sharded batch would synchronise the devices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxmap._runtime.chunks import Chunking
from jaxmap._runtime.control import alike

# For each batch axis, the mesh axes that it is spread over.
Spread = tuple[tuple[str, ...], ...]


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def _leading_spread(arrays: Any) -> tuple[str, ...] | None:
    """The mesh axes that the leading axis of a concrete argument is spread over, if any is."""
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            sharding = array.sharding
            if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]:
                return _names(sharding.spec[0])
    return None


def chunking_for(arguments: Any, chunk_size: int | None) -> Chunking:
    """The chunking for a call with these arguments."""
    return Chunking(chunk_size, jax.default_backend() == "cpu", _leading_spread(arguments))


def row_spread(X: Any) -> tuple[str, ...]:
    """The mesh axes that the rows of X are spread over, as far as its type or its place shows."""
    if not isinstance(X, jax.Array) or X.ndim < 2:
        return ()
    sharding = jax.typeof(X).sharding if isinstance(X, jax.core.Tracer) else X.sharding
    spec = sharding.spec if isinstance(sharding, NamedSharding) else ()
    return _names(spec[X.ndim - 2]) if len(spec) >= X.ndim - 1 else ()


def across_rows(function: Callable[..., Any], axes: tuple[str, ...], like: jax.Array) -> Callable:
    """Let XLA partition a function over these axes, so that each device sums its own rows."""
    mesh = jax.typeof(like).sharding.mesh
    if not (explicit := tuple(name for name in axes if name in mesh.explicit_axes)):
        return function

    def partitioned(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=explicit, out_sharding=batch)(*arguments)

    batch = PartitionSpec(*jax.typeof(like).sharding.spec[:-2])
    return partitioned


def _spread(
    leaves: list[jax.Array], batch: tuple[int, ...], mesh: AbstractMesh, chunking: Chunking
) -> Spread:
    """Explicit axes stand in the arrays' types. Of automatic axes a trace knows only the mesh, so
    without a hint the leading batch axis is spread over all that divide it."""
    specs = [jax.typeof(leaf).sharding.spec for leaf in leaves]
    spread = [max((_names(spec[axis]) for spec in specs), key=len) for axis in range(len(batch))]
    if batch and not any(spread):
        for name in chunking.mesh_axes or mesh.auto_axes:
            devices = math.prod(mesh.shape[axis] for axis in (*spread[0], name))
            if name in mesh.auto_axes and name not in chunking.row_axes and batch[0] % devices == 0:
                spread[0] += (name,)
    return tuple(spread)


def on_each_device(
    function: Callable[[Any], Any], tree: Any, batch: tuple[int, ...], chunking: Chunking
) -> Any:
    """`function(tree)`, run on each device's part of the batch and sharded like it."""
    leaves = jax.tree.leaves(tree)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in leaves]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.are_all_axes_manual:
        return function(alike(tree))
    spread = _spread(leaves, batch, mesh, chunking)
    if not any(spread):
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

    taken = {*mesh.manual_axes, *chunking.row_axes}
    if mesh.explicit_axes:
        tree = jax.tree.map(placed, tree)
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(jax.tree.map(lambda leaf: spec_of(leaf.shape), tree),),
        out_specs=spec_of(batch),
        # The default leaves out any axis that an enclosing `vmap` has taken.
        axis_names=set(mesh.axis_names) - taken if taken else set(),
        check_vma=False,
    )(tree)
