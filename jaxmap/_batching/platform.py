"""Put off a choice until the platform is known, which is when a program is lowered.

`lax.platform_dependent` traces every branch, and `jax.export` refuses a branch that calls a kernel.
The primitive here traces only the route that is taken.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxmap._batching.control import alike


class Platform(NamedTuple):
    """What a program is being lowered for."""

    name: str  # "cpu", "cuda" or "other"
    exporting: bool = False


_deferred = Primitive("jaxmap_deferred")
_deferred.multiple_results = True


def once_platform_is_known(function: Callable[[Platform, Any], Any], tree: Any, shapes: Any) -> Any:
    """`function(platform, tree)`, whose result has these shapes and dtypes.

    The function must close over no array. The caller brings the rules for `vmap` and derivatives,
    and keeps the call on one device.
    """
    leaves, structure = jax.tree.flatten(alike(tree))
    results, result_structure = jax.tree.flatten(shapes)

    def flat(platform: Platform, *leaves: Any) -> list[Any]:
        with jax.enable_x64(x64):
            return jax.tree.leaves(function(platform, jax.tree.unflatten(structure, leaves)))

    x64 = jax.config.jax_enable_x64
    values = _deferred.bind(*leaves, function=flat, results=tuple(results))
    return jax.tree.unflatten(result_structure, values)


@_deferred.def_abstract_eval
def _types(first: Any, *_: Any, function: Any, results: tuple) -> list[Any]:
    sharding = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in results
    ]


@_deferred.def_impl
def _run_now(*leaves: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_deferred.bind, **parameters))(*leaves)


def _lower(name: str, context: Any, *leaves: Any, function: Any, results: tuple) -> Any:
    platform = Platform(name, context.module_context.lowering_parameters.for_export)
    return mlir.lower_fun(partial(function, platform))(context, *leaves)


mlir.register_lowering(_deferred, partial(_lower, "other"))
for _name in ("cpu", "cuda"):
    mlir.register_lowering(_deferred, partial(_lower, _name), platform=_name)
