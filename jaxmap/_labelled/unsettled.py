"""NaN for the flat coefficients that a dataset's rows do not settle, and for no others."""

import math

import numpy as np

from jaxmap._data.unsettled import Unsettled, centred_rows, unsettled
from jaxmap._labelled.variables import Variable
from jaxmap._model.fields import arguments_of
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.shapes import aligned_shapes
from jaxmap._solvers.call import Call

_ENTRIES_AT_ONCE = 2**22


def unsettled_among(call: Call, flagged: np.ndarray, dtype: np.dtype) -> Unsettled | None:
    """What the flagged datasets of a call on the host leave open, found once for each design."""
    prior, arguments = call.model.prior, arguments_of(call)
    if not (flagged.any() and isinstance(prior, Gaussian) and prior._may_be_flat):
        return None
    dtype = np.dtype(np.float32) if call.options.from_floats else dtype
    shapes, rank = aligned_shapes(arguments), flagged.ndim
    form = "scale" if prior.precision is None else "precision"
    names = ("X", "sample_weight", form)
    arrays = [np.reshape(np.asarray(arguments[name].value), (1, *shapes[name])) for name in names]
    batch = np.broadcast_shapes(*(x.shape[: rank + 1] for x in arrays))
    wanted = flagged[None].any(tuple(np.flatnonzero(np.equal(batch, 1))), keepdims=True)
    (n, p), eps = shapes["X"][-2:], float(np.finfo(dtype).eps)
    found = Unsettled(np.zeros((*batch, p), bool), np.zeros(batch, bool))
    places = np.argwhere(wanted)
    for part in np.array_split(places, math.ceil(len(places) * (n + p) * p / _ENTRIES_AT_ONCE)):
        index = tuple(part.T)
        X, weights, own = (np.broadcast_to(x, batch + x.shape[rank + 1 :])[index] for x in arrays)
        rows = centred_rows(X.astype(dtype).astype(float), weights, call.options.fit_intercept)
        flat = unsettled(*rows, Gaussian(**{form: own}), eps, given=eps / 2)
        found.coef[index], found.intercept[index] = flat
    return Unsettled(found.coef[0] & flagged[..., None], found.intercept[0] & flagged)


def without(
    found: dict[Variable, np.ndarray], flat: Unsettled | None
) -> dict[Variable, np.ndarray]:
    """The variables, with NaN for these estimates. Their tests are NaN already."""
    masks = {"coef": flat.coef, "mean": flat.coef, "intercept": flat.intercept} if flat else {}
    return {
        k: np.where(masks[k.name], np.nan, x) if k.name in masks else x for k, x in found.items()
    }
