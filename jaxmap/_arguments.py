"""Check the types and shapes of a call, and give its arrays one dtype and one batch rank."""

import math
import operator
import os
import sys
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._arrays import as_array, broadcast_batches, working_dtype
from jaxmap._priors import Prior

# The axes that follow each argument's batch axes; "1|p" is a scalar, one value, or one a feature.
_CORE_AXES = {
    "X": ("n", "p"),
    "y": ("n",),
    "sample_weight": ("n",),
    "noise_scale": (),
    "intercept": (),
    "tol": (),
    "coef": ("p",),
    "init": ("p",),
    "loc": ("1|p",),
    "scale": ("1|p",),
    "laplace_scale": ("1|p",),
    "gaussian_scale": ("1|p",),
    "cov": ("p", "p"),
    "precision": ("p", "p"),
}
_ALWAYS_FITS = 2**30  # bytes
PRIOR_ARRAYS = ("loc", "scale", "laplace_scale", "gaussian_scale", "cov", "precision")


class Aligned(NamedTuple):
    """Named arrays, each with `len(batch)` batch axes, of length 1 where it is shared."""

    arrays: dict[str, Array]
    batch: tuple[int, ...]


def collect(prior: Prior, **arguments: Any) -> dict[str, Any]:
    """The arguments that were given and the prior's parameters, as arrays by name."""
    if not isinstance(prior, Prior):
        raise TypeError(
            "prior must be a jaxmap.Gaussian(...), Laplace(...) or ElasticNet(...), "
            f"but got {prior!r}."
        )
    for field in fields(prior):  # type: ignore[arg-type]
        if field.name in PRIOR_ARRAYS:
            arguments[field.name] = getattr(prior, field.name)
    optional = {"sample_weight", "init", "tol"}
    if hasattr(prior, "cov"):
        optional |= {"scale", "cov", "precision"}
    for name, value in arguments.items():
        if value is None and name not in optional:
            raise TypeError(f"{name} must be a number or an array, but is None.")
    return {name: as_array(name, value) for name, value in arguments.items() if value is not None}


def align(arguments: dict[str, Any]) -> Aligned:
    """Check the shapes of collected arguments, at trace time, and line their batch axes up."""
    X, y = jnp.asarray(arguments["X"]), jnp.asarray(arguments["y"])
    _check_data(X.shape, y.shape)
    dtype = working_dtype(X, y)
    arrays, batches = {}, {}
    for name, value in arguments.items():
        array = jnp.asarray(value, dtype)
        if _CORE_AXES[name] == ("1|p",):
            array = jnp.atleast_1d(array)
        _check_core(name, array.shape, X.shape)
        arrays[name] = array
        batches[name] = array.shape[: array.ndim - len(_CORE_AXES[name])]
    batch = broadcast_batches(batches)
    return Aligned(
        {k: lax.broadcast_to_rank(a, len(batch) + len(_CORE_AXES[k])) for k, a in arrays.items()},
        batch,
    )


def _check_data(X: tuple[int, ...], y: tuple[int, ...]) -> None:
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


def _check_core(name: str, shape: tuple[int, ...], X: tuple[int, ...]) -> None:
    n, p = X[-2:]
    axes = _CORE_AXES[name]
    if axes == ("1|p",):
        if shape[-1] not in (1, p):
            raise ValueError(
                f"X has shape {X}, so the prior's {name} must be a scalar or have shape "
                f"(..., {p}) or (..., 1), but has {shape}. Its last axis is features: for one "
                f"value a dataset, pass {name}[:, None]."
            )
        return
    core = tuple({"n": n, "p": p}[axis] for axis in axes)
    if len(shape) < len(core) or shape[len(shape) - len(core) :] != core:
        mend = {
            ("n",): "Give one value for each row of X.",
            ("p",): "Give one value for each column of X.",
            ("p", "p"): "For independent coefficients, pass scale instead.",
        }[axes]
        wanted = ", ".join(map(str, core))
        raise ValueError(
            f"X has shape {X}, so {name} must have shape (..., {wanted}), but has {shape}. {mend}"
        )


def whole_number(name: str, value: Any, least: int) -> int:
    """An option that counts something."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but is {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def require_memory(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse, before any work, a result that is larger than all the memory there is."""
    needed = math.prod(shape) * dtype.itemsize
    if needed < _ALWAYS_FITS:
        return
    statistics = jax.local_devices()[0].memory_stats()
    if statistics:
        available = statistics["bytes_limit"] * jax.device_count()
    elif sys.platform != "win32":
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
    else:
        return
    if needed > available:
        raise MemoryError(
            f"The result, of shape {shape}, needs {needed / 2**30:,.1f} GiB, and there are "
            f"{available / 2**30:,.1f} GiB in all. Check that the batch axes line up as you meant, "
            "or fit a part of the batch at a time."
        )
