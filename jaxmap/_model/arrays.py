"""Turn what users pass into arrays, and refuse what cannot be one."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# A column is lost when rounding moves a value by more than this share of the column's range.
_LOST_SHARE = 0.01
# A relative range below this is float64's own noise on a constant column.
_CONSTANT_RANGE = 1e-13


class PrecisionWarning(UserWarning):
    """Rounding an input to float32 lost what it had to say."""


def is_concrete(tree: Any) -> bool:
    """Whether every leaf has a value now, outside any JAX transformation."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(name: str, value: Any) -> Any:
    """A real JAX or NumPy array, or a Python float, left on the device where it is."""
    if type(value) is float:
        return value
    if type(value) is int:
        return float(value)
    if not isinstance(value, Array):
        if hasattr(value, "todense"):
            raise TypeError(f"{name} is a sparse matrix; pass a dense one, as {name}.toarray().")
        if np.ma.is_masked(value):
            raise TypeError(
                f"{name} is a masked array. Pass {name}.filled(0), and give the masked rows "
                "sample_weight 0."
            )
        value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
        if value.dtype == object and not any(isinstance(v, str | bytes) for v in value.flat):
            value = _from_objects(name, value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex ({value.dtype}); only real numbers can be fitted.")
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        raise TypeError(
            f"{name} must hold real numbers, not strings or dates, but has dtype {value.dtype}. "
            "Encode it as numbers first."
        )
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and not jax.config.jax_enable_x64:
        return value.astype(np.float64)  # JAX would wrap large integers around to int32
    return value


def _from_objects(name: str, value: np.ndarray) -> np.ndarray:
    """Convert what pandas makes of a table whose columns differ in type."""
    try:
        return value.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from error


def working_dtype(*data: Array) -> np.dtype:
    """The float type that the data ask for: float32 at the least."""
    floats = [x.dtype for x in data if jnp.issubdtype(x.dtype, jnp.floating)]
    if not floats:
        return jnp.result_type(float)
    return np.dtype(np.float64 if np.float64 in floats else np.float32)


def warn_of_lost_data(arguments: Mapping[str, Any]) -> None:
    """Warn if float32 cannot hold the X or the y that was given."""
    warn_if_rounding_loses("X", arguments["X"])
    if isinstance(arguments["y"], np.ndarray):
        warn_if_rounding_loses("y", arguments["y"][..., None])


def warn_if_rounding_loses(name: str, columns: Any) -> None:
    """Warn if float32 cannot tell the values in a column of `(..., n, p)` host data apart."""
    if not isinstance(columns, np.ndarray) or columns.dtype != np.float64:
        return
    if jax.config.jax_enable_x64 or columns.ndim < 2 or columns.size == 0:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        # Two rows that differ enough clear a column, which spares ordinary data a full pass.
        first, last = columns[..., 0, :], columns[..., -1, :]
        cleared = np.abs(first - last) * _LOST_SHARE > np.abs(first) * np.finfo(np.float32).eps
        if cleared.all():
            return
        suspects = np.swapaxes(columns, -1, -2)[~cleared]
        highest = np.fmax.reduce(suspects, -1)
        extent = highest - np.fmin.reduce(suspects, -1)
        error = np.fmax.reduce(np.abs(suspects - suspects.astype(np.float32)), -1)
        lost = (error > _LOST_SHARE * extent) & (extent > _CONSTANT_RANGE * np.abs(highest))
    if lost.any():
        indices = np.unique(np.nonzero(~cleared)[-1][lost]).tolist()
        what = f"column {', '.join(map(str, indices))} of X" if name == "X" else name
        warnings.warn(
            f"Rounding to float32 has lost {what}, whose values differ too little for their size. "
            'Subtract a typical value first, or set jax.config.update("jax_enable_x64", True).',
            PrecisionWarning,
            stacklevel=4,
        )


def broadcast_batches(batches: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The common batch shape of the named arguments."""
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items() if shape)
        raise ValueError(
            f"The batch shapes do not broadcast: {listed}. Batch axes come first and line up from "
            "the right; insert an axis of length 1 where an argument is shared. noise_scale has "
            "batch axes only: noise per row is sample_weight."
        ) from None
