"""Work in float64 on float32 data, inside a function whose platform is known to have it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmap._batching.chunks import Stage
from jaxmap._batching.platform import Platform
from jaxmap._linalg.pairs import Pair


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Round `x` to the digits of `dtype`. XLA might drop a cast there and back."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def widest(tree: Any, platform: Platform) -> Any:
    """Cast every float to the widest type that the platform has."""
    widen = platform.has_float64
    return jax.tree.map(lambda x: x.astype("f8") if widen and x.dtype == "f4" else x, tree)


def narrowed(tree: Any, dtype: DTypeLike) -> Any:
    """Cast every float to this type. A `Pair` keeps twice its digits."""

    def narrow(x: Any) -> Any:
        if isinstance(x, Pair) and x.high.dtype != dtype:
            high = rounded(x.value, dtype)
            x = Pair(high, (x.high - high) + x.low)
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "f8" else x, x)

    return jax.tree.map(narrow, tree, is_leaf=lambda x: isinstance(x, Pair))


def widened(stages: Sequence[Stage], platform: Platform, dtype: DTypeLike) -> list[Stage]:
    """The same pipeline, widening each chunk as it comes, with a result of type `dtype`."""

    def wide(run: Callable) -> Callable:
        return lambda state, arguments: run(state, widest(arguments, platform))

    last = Stage(lambda result, _: narrowed(result, dtype), None, 0)
    return [*(Stage(wide(run), given, 2 * floats) for run, given, floats in stages), last]
