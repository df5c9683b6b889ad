"""Check the shapes of a call's arrays, and give them one dtype and one number of batch axes."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._model.arrays import broadcast_batches, working_dtype
from jaxmap._model.fields import FACTORS, FEATURES, ROWS, Argument, arguments_of, mapped

T = TypeVar("T")
Shape = tuple[int, ...]

_MENDS = {
    (ROWS,): "Give one value for each row of X.",
    (ROWS, ROWS): "Give one row and one column for each row of X.",
    (FEATURES,): "Give one value for each column of X.",
    (FEATURES, FEATURES): "For independent coefficients, pass scale instead.",
}


def aligned_shapes(arguments: Mapping[str, Argument]) -> dict[str, Shape]:
    """Each argument's shape with all the batch axes, of length 1 where it is shared.

    Nothing is read, so the values may be stored arrays.
    """
    X = np.shape(arguments["X"].value)
    _check_data(X, np.shape(arguments["y"].value))
    shapes = {name: _checked_shape(argument, X) for name, argument in arguments.items()}
    batches = {k: x[: len(x) - len(arguments[k].axes)] for k, x in shapes.items()}
    rank = len(broadcast_batches(batches))
    return {k: (1,) * (rank - len(batches[k])) + shape for k, shape in shapes.items()}


def aligned(tree: T) -> T:
    """A tree that holds X and y, with every array in their dtype and in its aligned shape."""
    arguments = arguments_of(tree)
    shapes = aligned_shapes(arguments)
    dtype = working_dtype(*(jnp.asarray(arguments[name].value) for name in ("X", "y")))

    def align(argument: Argument) -> Array:
        # With the conversion last, a kernel on the host can do it as it reads.
        values = jnp.broadcast_to(jnp.asarray(argument.value), shapes[argument.name])
        return values if argument.integers else jnp.asarray(values, dtype)

    return mapped(align, tree)


def _check_data(X: Shape, y: Shape) -> None:
    if len(X) < 2 or X[-1] == 0:
        raise ValueError(
            f"X must have shape (..., n, p) with p >= 1, but has shape {X} (y has shape {y}). "
            "For a single feature, pass X[:, None]."
        )
    n, p = X[-2:]
    if y[-1:] == (n,):
        return
    if y[-2:] == (n, 1):
        mend = "Drop its last axis: pass y[..., 0], or y.ravel()."
    elif y[-2:-1] == (n,):
        mend = "Targets are a batch axis and come first: transpose it, as y.T or y.mT."
    elif y[-1:] == (p,):
        mend = "If the rows of X are features, transpose it: pass X.T or X.mT."
    else:
        mend = "Give one value for each row of X."
    raise ValueError(f"X has shape {X}, so y must have shape (..., {n}), but has {y}. {mend}")


def _checked_shape(argument: Argument, X: Shape) -> Shape:
    (name, value, axes, broadcasts, *_), (n, p) = argument, X[-2:]
    shape: Any = tuple(np.shape(value))
    if broadcasts and not shape:
        return (n if axes == (ROWS,) else 1,)
    if axes == (FACTORS,) and shape[-1:] in ((), (0,)):
        raise ValueError(
            f"{name} must have shape (..., k) with k >= 1, but has shape {shape}. It lists factors "
            "on the prior's scale, such as np.geomspace(0.01, 100, 30); None gives each dataset "
            "its own grid."
        )
    if broadcasts and axes == (FEATURES,):
        if shape[-1] not in (1, p):
            raise ValueError(
                f"X has shape {X}, so the prior's {name} must be a scalar or have shape "
                f"(..., {p}) or (..., 1), but has {shape}. Its last axis is features: for one "
                f"value a dataset, pass {name}[:, None]."
            )
    elif axes and {ROWS, FEATURES}.issuperset(axes):
        core = tuple(n if axis == ROWS else p for axis in axes)
        if shape[-len(core) :] != core:
            raise ValueError(
                f"X has shape {X}, so {name} must have shape (..., {', '.join(map(str, core))}), "
                f"but has {shape}. {_MENDS.get(axes, '')}"
            )
    return shape
