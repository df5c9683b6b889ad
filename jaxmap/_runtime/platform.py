"""Put off a function until the platform is known, which is when a program is lowered.

`lax.platform_dependent` traces every branch, and `jax.export` refuses a branch that calls a kernel.
The primitive here traces only the route that is taken, and lets it use float64 whatever the user's
setting. A transformation of it is the same primitive, holding the transformed function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmap._runtime import interpreter
from jaxmap._runtime.control import alike


class Platform(NamedTuple):
    """What a program is being lowered for."""

    name: str  # "cpu", "cuda" or "other"
    exporting: bool = False
    interpreted: bool = False  # on a CPU, by `interpreter`
    is_differentiated: bool = False

    @property
    def has_float64(self) -> bool:
        """Whether it may be used on float32 data. An export keeps to the types that it is given."""
        return self.name != "other" and not self.exporting


_deferred = Primitive("jaxmap_deferred")
_deferred.multiple_results = True


def once_platform_is_known(function: Callable[[Platform, Any], Any], tree: Any, shapes: Any) -> Any:
    """`function(platform, tree)`, whose result has these shapes and dtypes.

    The function must close over no array, and the caller keeps the call on one device.
    """
    leaves, structure = jax.tree.flatten(alike(tree))
    results, result_structure = jax.tree.flatten(shapes)

    def flat(platform: Platform, *leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(platform, jax.tree.unflatten(structure, leaves)))

    return jax.tree.unflatten(result_structure, _bind(flat, leaves, results))


def _bind(function: Callable, leaves: Sequence, results: Sequence) -> list[Any]:
    shapes = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in results)
    return _deferred.bind(*leaves, function=function, results=shapes)


@_deferred.def_abstract_eval
def _types(*types: Any, function: Callable, results: tuple) -> list[Any]:
    first = next((x for x in types if not x.sharding.mesh.empty), types[0])
    sharding = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in results
    ]


@_deferred.def_impl
def _run_now(*leaves: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_deferred.bind, **parameters))(*leaves)


def _lower(name: str, context: Any, *leaves: Any, function: Callable, results: tuple) -> Any:
    platform = Platform(name, context.module_context.lowering_parameters.for_export)
    given = jax.config.jax_enable_x64 or any(x.dtype == "f8" for x in context.avals_in)
    with jax.enable_x64(given or platform.has_float64):
        return mlir.lower_fun(partial(function, platform))(context, *leaves)


def _traced_for_the_host(equation: Any) -> Any:
    function = partial(equation.params["function"], Platform("cpu", interpreted=True))
    types = [ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    with jax.enable_x64(True):
        return jax.make_jaxpr(function)(*types)


def _restricted(
    function: Callable, point: Sequence, moving: list[int], kept: list[int]
) -> Callable:
    """The `kept` results of `function(*point)`, as a function of the `moving` arguments."""

    def of_moving(*moved: Any) -> list[Any]:
        values = function(
            *(dict(enumerate(point)) | dict(zip(moving, moved, strict=True))).values()
        )
        return [values[k] for k in kept]

    return of_moving


def _jvp(primals: Sequence, tangents: Sequence, *, function: Callable, results: tuple) -> tuple:
    moving = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    kept = [k for k, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.floating)]

    def linear(platform: Platform, *leaves: Any) -> list[Any]:
        point, changes = leaves[: -len(moving)], leaves[-len(moving) :]
        smooth = _restricted(
            partial(function, platform._replace(is_differentiated=True)), point, moving, kept
        )
        return jax.jvp(smooth, tuple(point[k] for k in moving), changes)[1]

    values = _bind(function, primals, results)
    found = _bind(linear, [*primals, *(tangents[k] for k in moving)], [results[k] for k in kept])
    zeros = dict(enumerate(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values))
    return values, list((zeros | dict(zip(kept, found, strict=True))).values())


def _transpose(cotangents: Sequence, *arguments: Any, function: Callable, results: tuple) -> list:
    types = {k: x.aval for k, x in enumerate(arguments) if ad.is_undefined_primal(x)}
    kept = [k for k, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    count = len(arguments)

    def transposed(platform: Platform, *leaves: Any) -> Sequence:
        zeros = alike({k: jnp.zeros(x.shape, x.dtype) for k, x in types.items()}, leaves)
        known = iter(leaves)
        point = [zeros[k] if k in zeros else next(known) for k in range(count)]
        linear = _restricted(partial(function, platform), point, list(zeros), kept)
        return jax.vjp(linear, *zeros.values())[1](list(known))

    given = [x for k, x in enumerate(arguments) if k not in types] + [cotangents[k] for k in kept]
    found = iter(_bind(transposed, given, list(types.values())) if kept else ())
    return [next(found, None) if k in types else None for k in range(count)]


def _vmap(axis: Any, leaves: Sequence, axes: tuple, *, function: Callable, results: tuple) -> tuple:
    if all(place is None for place in axes):
        return _bind(function, leaves, results), [None] * len(results)

    if names := axis.explicit_mesh_axis:  # each device maps over its own part

        def locally(*leaves: Any) -> list[Any]:
            return jax.vmap(lambda *one: _bind(function, one, results), tuple(axes))(*leaves)

        mesh = next(m for x in leaves if not (m := jax.typeof(x).sharding.mesh).empty)
        specs = tuple(jax.P() if k is None else jax.P(*[None] * k, names) for k in axes)
        options: dict = {"out_specs": jax.P(names), "axis_names": set(names), "check_vma": False}
        found = jax.shard_map(locally, mesh=mesh, in_specs=specs, **options)(*leaves)
        return found, [0] * len(results)

    def mapped(platform: Platform, *leaves: Any) -> list[Any]:
        return jax.vmap(partial(function, platform), tuple(axes))(*leaves)

    shapes = [ShapeDtypeStruct((axis.size, *x.shape), x.dtype) for x in results]
    return _bind(mapped, leaves, shapes), [0] * len(results)


ad.primitive_jvps[_deferred], ad.primitive_transposes[_deferred] = _jvp, _transpose
batching.fancy_primitive_batchers[_deferred] = _vmap
interpreter.CALLS[_deferred.name] = _traced_for_the_host
mlir.register_lowering(_deferred, partial(_lower, "other"))
for _name in ("cpu", "cuda"):
    mlir.register_lowering(_deferred, partial(_lower, _name), platform=_name)
