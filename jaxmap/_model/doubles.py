"""Work on float64 host arrays as they were given, even with `jax_enable_x64` off.

The result has JAX's float32, and remembers the float64 one beside its pytree. Its methods use that,
since a prediction at a timestamp is a small difference between an intercept and a product.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array

from jaxmap._eager.program import is_top_level, program
from jaxmap._linalg.digits import narrowed
from jaxmap._linalg.pairs import Pair
from jaxmap._model.arrays import is_concrete

P = ParamSpec("P")
T = TypeVar("T")

_REMEMBERED = ("_labels", "_causes")


def _can_widen(arguments: Any) -> bool:
    """Whether JAX would round float64 now, and need not. A transformation keeps its own types."""
    is_off = not jax.config.jax_enable_x64 and jax.default_backend() != "tpu"
    return is_off and is_top_level() and is_concrete(arguments)


def are_doubles(X: Any, y: Any) -> bool:
    """Whether these data, which may still be in a store, are to be fitted by `in_doubles`."""
    dtypes = (x.dtype for x in (X, y) if hasattr(x, "dtype") and not isinstance(x, Array))
    # Float32 cannot hold every long integer, such as a timestamp.
    return any(x.itemsize > (4 if x.kind == "f" else 2) for x in dtypes) and _can_widen((X, y))


def in_doubles(compute: Callable[[], T]) -> T:
    """What `compute` gives with `jax_enable_x64` on, rounded to float32."""
    with jax.enable_x64(True):
        exact = compute()
        parts, structure = jax.tree.flatten(
            exact, lambda x: isinstance(x, Pair) or hasattr(x, "_rounded")
        )
        wide = {k: x for k, x in enumerate(parts) if _is_wide(x)}
        narrow = _rounded(wide)
        if not any(isinstance(x, Array) for x in jax.tree.leaves(exact)):  # as a stream's are not
            narrow = jax.device_get(narrow)
        return _remembering(
            jax.tree.unflatten(structure, (dict(enumerate(parts)) | narrow).values()), exact
        )


def _is_wide(part: Any) -> bool:
    return any(getattr(x, "dtype", None) == np.float64 for x in jax.tree.leaves(part))


@program()
def _rounded(parts: dict[int, Any]) -> dict[int, Any]:
    own = {k: x._rounded() for k, x in parts.items() if hasattr(x, "_rounded")}
    return narrowed(parts | own, np.float32)


def _remembering(result: T, exact: Any) -> T:
    """Give the result, and those within it, what the exact ones hold beside their pytrees."""
    if hasattr(result, "__dataclass_fields__"):
        vars(result).update({k: x for k, x in vars(exact).items() if k in _REMEMBERED})
        if hasattr(result, "_keeps_doubles"):
            vars(result)["_doubles"] = exact
        for name in result.__dataclass_fields__:
            _remembering(getattr(result, name), getattr(exact, name))
    return result


def doubles_of(result: T) -> T | None:
    """The float64 result of which this one is a rounded copy, if there is one."""
    return getattr(result, "_doubles", None)


def _is_unsortable(node: Any) -> bool:
    """Whether it is a contrast that mixes names and positions, which JAX could not flatten."""
    return isinstance(node, dict) and len(set(map(type, node))) > 1


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function or method that takes the user's arrays.

    A method of a rounded result works on the exact one. And a call that was given host arrays is
    waited for, since JAX may read those in place and later, when the caller has refilled them.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> T:
        given = jax.tree.leaves((arguments, options), _is_unsortable)
        given = [x for x in given if not isinstance(x, dict)]
        if arguments and doubles_of(arguments[0]) is not None and _can_widen(given):
            exact = (x if doubles_of(x) is None else doubles_of(x) for x in arguments)
            return in_doubles(lambda: call(*exact, **options))
        result = function(*arguments, **options)
        borrowed = any(hasattr(x, "shape") and not isinstance(x, Array) for x in given)
        return jax.block_until_ready(result) if borrowed and is_concrete(result) else result

    return call  # type: ignore[return-value]
