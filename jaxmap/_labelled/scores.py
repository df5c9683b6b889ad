"""How well each dataset is fitted: the weighted RMS error and R²."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmap._kernels import call as kernels
from jaxmap._kernels.host import part_of, pieces_of
from jaxmap._kernels.library import library
from jaxmap._model.fields import arguments_of
from jaxmap._model.shapes import aligned_shapes
from jaxmap._solvers.call import Call

_ENTRIES_AT_ONCE = 2**15
_OPERANDS = {"X": "X", "y": "y", "sample_weight": "weights", "offset": "offset"}
# As `INVERSE_LINKS`, for NumPy and xarray.
MEANS: dict[Any, Callable] = {
    None: lambda x: x,
    "logit": lambda x: np.exp(-np.logaddexp(0, -x)),
    "log": np.exp,
}


def scores(call: Call, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    """`rmse` and `r2` on a last axis, on the host. With no link, y is less any offset."""
    arguments = arguments_of(call)
    shapes = aligned_shapes(arguments)
    arrays = {
        name: np.broadcast_to(np.asarray(arguments[k].value), shapes[k])[None]
        for k, name in _OPERANDS.items()
        if k in shapes
    }
    arrays |= {"loc": coef[None], "parameter": intercept[None, ..., None]}
    # Least squares leaves residuals of mean 0, though its rounded intercept may not.
    centred = call.options.fit_intercept and call.model.likelihood is None
    if library() and call.model.link is None and all(x.size for x in arrays.values()):
        is_narrow = all(np.can_cast(x.dtype, np.float32) for x in arrays.values())
        dtype = np.dtype(np.float32 if is_narrow else np.float64)
        found = kernels.scores(arrays, centred, dtype).astype(coef.dtype, copy=False)
    else:
        found = _in_numpy(arrays, centred, call.model.link)
    return np.where(np.isnan(intercept)[..., None], np.nan, found[0])


def _in_numpy(arrays: dict[str, np.ndarray], centred: bool, link: str | None) -> np.ndarray:
    batch = arrays["loc"].shape[:-1]
    found = np.empty((*batch, 2), arrays["loc"].dtype)
    most = max(_ENTRIES_AT_ONCE // max(arrays["y"].shape[-1], 1), 1)
    with np.errstate(all="ignore"):
        for piece in pieces_of(batch, most, len(batch)) if found.size else ():
            own = {name: part_of(x, piece) for name, x in arrays.items()}
            found[piece] = _of_piece(own, centred, link)
    return found


def _of_piece(arrays: dict[str, np.ndarray], centred: bool, link: str | None) -> np.ndarray:
    X, coef, weights = (np.asarray(arrays[k], np.float64) for k in ("X", "loc", "weights"))
    y, offset = arrays["y"], arrays.get("offset")
    is_shared = math.prod(X.shape[:-2]) == 1
    fitted = np.dot(coef, X.reshape(X.shape[-2:]).T) if is_shared else (X @ coef[..., None])[..., 0]
    fitted += arrays["parameter"]
    if link is not None:
        fitted = MEANS[link](fitted if offset is None else fitted + offset)
    elif offset is not None:
        y = y - offset
    # A product is several times faster than a choice, and makes NaN of the absent rows.
    y = y * (weights / weights)
    total = weights.sum(-1)

    def mean_square(values: np.ndarray, centred: bool) -> np.ndarray:
        # Measured from their largest, equal values are exactly 0, and so are absent ones.
        top = np.fmax.reduce(values, -1, keepdims=True, initial=-np.inf)
        values = np.fmin(values - top, 0)
        mean = np.vecdot(weights, values) / total
        values -= mean[..., None]
        rest = 0 if centred else (mean + top[..., 0]) ** 2
        return np.vecdot(weights * values, values) / total + rest

    error, variance = mean_square(y - fitted, centred), mean_square(y, True)
    return np.stack([np.sqrt(error), np.where(variance > 0, 1 - error / variance, error == 0)], -1)
