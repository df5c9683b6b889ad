"""How well each dataset is fitted: the weighted RMS error and R², a piece at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmap._api.call import Call
from jaxmap._model.fields import arguments_of
from jaxmap._model.shapes import aligned_shapes
from jaxmap._solvers.kernels.host import pieces_of

_ENTRIES_AT_ONCE = 2**15
# As `INVERSE_LINKS`, for NumPy and xarray.
MEANS: dict[Any, Callable] = {
    None: lambda x: x,
    "logit": lambda x: np.exp(-np.logaddexp(0, -x)),
    "log": np.exp,
}


def scores(call: Call, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    """The two along a last axis, for a call on the host. With no link, y is less any offset."""
    arguments, batch = arguments_of(call), (1, *intercept.shape)
    shapes, found = aligned_shapes(arguments), np.empty((*batch, 2), coef.dtype)
    values: dict[Any, np.ndarray] = {
        k: np.asarray(arguments[k].value)
        for k in ("X", "y", "sample_weight", "offset")
        if k in shapes
    }
    arrays = {k: np.broadcast_to(x, shapes[k])[None] for k, x in values.items()}
    arrays |= {"coef": coef[None], "intercept": intercept[None, ..., None]}
    most = max(_ENTRIES_AT_ONCE // max(shapes["y"][-1], 1), 1)
    with np.errstate(all="ignore"):
        for piece in pieces_of(batch, most, len(batch)) if found.size else ():
            own = {
                k: x[
                    tuple(
                        at if n > 1 else slice(None) for at, n in zip(piece, x.shape, strict=False)
                    )
                ]
                for k, x in arrays.items()
            }
            found[piece] = _of_piece(call, **own)
    return np.where(np.isnan(intercept)[..., None], np.nan, found[0])


def _of_piece(
    call: Call, X: Any, y: Any, sample_weight: Any, coef: Any, intercept: Any, offset: Any = None
) -> np.ndarray:
    X, coef, weights = (np.asarray(x, np.float64) for x in (X, coef, sample_weight))
    is_shared = math.prod(X.shape[:-2]) == 1
    fitted = np.dot(coef, X.reshape(X.shape[-2:]).T) if is_shared else (X @ coef[..., None])[..., 0]
    fitted += intercept
    if call.model.link is not None:
        fitted = MEANS[call.model.link](fitted if offset is None else fitted + offset)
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

    # Least squares leaves residuals of mean 0, though its rounded intercept may not.
    error = mean_square(y - fitted, call.options.fit_intercept and call.model.likelihood is None)
    spread = mean_square(y, True)
    return np.stack([np.sqrt(error), np.where(spread > 0, 1 - error / spread, error == 0)], -1)
