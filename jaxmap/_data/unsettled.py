"""Which flat coefficients a dataset's rows cannot settle, in NumPy or in JAX alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmap._model.accuracy import BLUR_ROUNDINGS
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian

# Input in doubles is dependent to within what the solvers resolve, which is this.
_FINEST = 1e-13
# A sum of squares over a basis is good to about this.
_LEAST_SHARE = 1e-10


class Unsettled(NamedTuple):
    """Which coefficients, and whether the intercept, the rows and the prior leave open."""

    coef: Any
    intercept: Any


def centred_rows(X: Any, weights: Any, fit_intercept: bool) -> tuple[Any, Any]:
    """X about its mean row and with zeros in absent rows; and that mean. Weights change no rank."""
    xp, present = X.__array_namespace__(), (weights > 0)[..., None]
    X = xp.where(present, X, 0)
    if not fit_intercept:
        return X, xp.zeros_like(X.sum(-2))
    # About one of its own values, a constant column is exactly zero.
    first = present & (xp.cumsum(present, axis=-2) == 1)
    anchor = xp.where(first, X, 0).sum(-2, keepdims=True)
    X = xp.where(present, X - anchor, 0)
    rest = X.sum(-2, keepdims=True) / xp.maximum(present.sum(-2, X.dtype, keepdims=True), 1)
    return xp.where(present, X - rest, 0), (anchor + rest)[..., 0, :]


def _thin_svd(rows: Any) -> tuple[Any, Any]:
    _, values, directions = np.linalg.svd(rows, full_matrices=False)
    return values, directions


def undetermined(
    rows: Any, mean: Any, least: Any, svd: Callable = _thin_svd, blur: Any = 0
) -> Unsettled:
    """Which coefficients, and whether the intercept, lie outside the span of these centred rows.

    With columns of length 1, a singular value under `least` counts as 0. So does one that
    changing each column by a length of its `blur` could undo.
    """
    xp = rows.__array_namespace__()
    peaks = xp.abs(rows).max(-2, keepdims=True, initial=0)
    rows = rows / (peaks := xp.where(peaks > 0, peaks, 1))
    lengths = xp.maximum(xp.linalg.norm(rows, axis=-2, keepdims=True), 1)
    lengths = xp.maximum(lengths, blur / peaks / least)
    values, basis = svd(rows / lengths)
    basis, share = xp.where(values[..., None] > least, basis, 0), xp.maximum(least, _LEAST_SHARE)
    free = 1 - (basis * basis).sum(-2) > share
    # The intercept is the level at the mean row, less that row times the coefficients.
    mean = xp.where(free, mean / (peaks * lengths)[..., 0, :], 0)
    inside, whole = ((basis * mean[..., None, :]).sum(-1) ** 2).sum(-1), (mean * mean).sum(-1)
    return Unsettled(free, whole - inside > share * whole + share**2)


def unsettled(
    rows: Any, mean: Any, prior: Prior, rounding: Any, svd: Callable = _thin_svd, given: float = 0
) -> Unsettled:
    """Find the flat coefficients that the rows cannot settle, given their relative error.

    `given` is that of their entries before centring.
    """
    xp = rows.__array_namespace__()
    count = rows.any(-1, keepdims=True).sum(-2, rows.dtype, keepdims=True)
    if isinstance(prior, Gaussian) and prior.precision is not None:
        sizes = [xp.abs(x).max((-2, -1), keepdims=True, initial=0) for x in (rows, prior.precision)]
        sizes = [xp.where(size > 0, size, 1) for size in sizes]
        rows = xp.concatenate([rows, prior.precision / sizes[1] * sizes[0]], -2)
        flat = xp.ones_like(mean, bool)
    else:
        scale = prior.scale if isinstance(prior, Gaussian) else None
        flat = xp.zeros_like(mean, bool) | (scale is not None and xp.isinf(scale))
        rows, mean = xp.where(flat[..., None, :], rows, 0), xp.where(flat, mean, 0)
    blur = 2 * BLUR_ROUNDINGS * given * xp.abs(mean)[..., None, :] * xp.sqrt(count)
    free, intercept = undetermined(rows, mean, xp.maximum(4 * rounding, _FINEST), svd, blur)
    return Unsettled(free & flat, intercept)
