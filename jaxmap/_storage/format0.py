"""Open the pickles of format 0, which name private modules and classes where they then stood."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxmap._linalg.pairs import Pair
from jaxmap._model.arrays import PrecisionWarning
from jaxmap._model.status import ConvergenceWarning, FitError, Status
from jaxmap._storage.format1 import completed, unknown_like
from jaxmap._storage.format2 import upgraded
from jaxmap._storage.records import KINDS, Fields, Record, from_record, to_record
from jaxmap._storage.state import ROUNDED_BY_PICKLE


class _Tuple(tuple[Any, ...]):
    """Stands for any named tuple."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


class _Scales(_Tuple): ...


class _Precision(_Tuple): ...


def _dataclass(kind: str, convert: Callable[..., Fields]) -> type:
    """Stands for a dataclass, and turns into today's once `pickle` gives it its attributes."""

    def set_state(self: Any, attributes: Fields) -> None:
        fields = {name: to_record(part) for name, part in convert(**attributes).items()}
        today = from_record(upgraded(completed(Record(kind, fields))))
        self.__class__ = type(today)
        vars(self).update(vars(today))

    return type(kind, (), {"__setstate__": set_state})


def _fit(**fields: Any) -> Fields:
    return fields | {"noise_scale": None, "link": None}


def _prior(spread: _Tuple) -> Fields:
    if isinstance(spread, _Scales):
        return {"prior_scale": spread[0]}
    if not isinstance(spread, _Precision):
        return {"prior_cov": spread[0]}
    root, wide = spread[0], np.asarray(spread[0], np.float64)
    matrix = (wide @ wide.mT + np.asarray(spread[1])).astype(root.dtype)
    return {"prior_precision": jax.numpy.asarray(matrix) if isinstance(root, jax.Array) else matrix}


def _posterior(_memory: _Tuple, _settings: _Tuple, **public: Any) -> Fields:
    """The factorised covariance is left out, since it follows from the rest."""
    (y_mean, correlations, squares), (design, (noise, spread), _), loc = _memory
    root, tangent, lost, mean, weight, rows, log_weights = design
    zeros = (jax.numpy if isinstance(noise, jax.Array) else np).zeros_like(squares[0])
    absent = "prior_scale prior_cov prior_precision model_likelihood noise_residual_scale "
    absent += "noise_residual_dof noise_least_scale"
    return {
        **dict.fromkeys(absent.split()),
        **public,
        **_prior(spread),
        "prior_loc": loc,
        "fit_intercept": _settings[0],
        "chunk_size": _settings[1],
        "model_noise_scale": noise,
        "noise_scale": zeros + noise,
        "noise_dof": zeros + np.inf,
        "noise_rows": zeros + (rows[0] + rows[1]),
        "residual_y_mean": Pair(*y_mean),
        "residual_correlations": correlations,
        "residual_squares": Pair(*squares),
        "design_root": Pair(root, 0 * root if lost is None else lost),
        "design_tangent": tangent,
        "design_mean": Pair(*mean),
        "design_weight": Pair(*weight),
        "design_rows": Pair(*rows),
        "design_log_weights": Pair(*log_weights),
    }


def _summary(_scatter: _Tuple) -> Fields:
    weight, x, y, xx, xy, yy, merges = _scatter
    # JAX narrows float64 arrays as they are unpickled, and leaves low parts far too small.
    lows = [np.abs(pair.low).max(initial=0) for pair in (xx, xy, yy)]
    if xx.high.dtype == np.float32 and 0 < max(lows) < 1e-14:
        raise ValueError(ROUNDED_BY_PICKLE)
    # The total weight is the number of rows only if they had no weights, which nothing records.
    uncounted = Pair(unknown_like(weight.high), weight.high * 0)
    fields = {"weight": weight, "xx": xx, "xy": xy, "yy": yy, "merges": merges}
    for k, name in enumerate(("anchor", "offset", "size", "valid")):
        fields |= {f"x_{name}": x[k], f"y_{name}": y[k]}
    return fields | {"rows": uncounted, "log_weights": uncounted}


MODULES: dict[str, dict[str, type]] = {
    "_priors": {name: KINDS[name].cls for name in ("Gaussian", "Laplace", "ElasticNet")},
    "_results": {"Fit": _dataclass("Fit", _fit), "Status": Status}
    | {"FitError": FitError, "ConvergenceWarning": ConvergenceWarning},
    "_arrays": {"PrecisionWarning": PrecisionWarning},
    "_fista": {"FistaState": KINDS["fista state"].cls},
    "_tuning": {},
    "_tuning.results": {"Path": KINDS["Path"].cls, "Tuned": _dataclass("Tuned", dict)},
    "_scale": {},
    "_scale.ragged": {"Padded": KINDS["Padded"].cls},
    "_scale.summary": {"RowSummary": _dataclass("RowSummary", _summary)},
    "_scale.scatter": {"Scatter": _Tuple, "Columns": _Tuple},
    "_scale.pairs": {"Pair": Pair},
    "_posterior": {},
    "_posterior.arithmetic": {"Total": _Tuple},
    "_posterior.result": {"Posterior": _dataclass("Posterior", _posterior)}
    | {"_Memory": _Tuple, "Settings": _Tuple},
    "_posterior.location": {"Response": _Tuple},
    "_posterior.conditioning": {"Factors": _Tuple},
    "_posterior.scatter": {"Scatter": _Tuple},
    "_posterior.prior_form": {"Model": _Tuple, "Covariance": _Tuple}
    | {"Scales": _Scales, "Precision": _Precision},
    "_posterior.spread": {"Dense": _Tuple, "Wide": _Tuple},
    "_posterior.inverse": {"Inverse": _Tuple},
}
