"""Open the pickles of format 0, which name private modules and classes where they then stood."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxmap._linalg.pairs import Pair
from jaxmap._model import status
from jaxmap._model.arrays import PrecisionWarning, needs_x64
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._storage.schema import RECORDS

_CLASSES = {name: cls for name, (cls, _) in RECORDS.items()}


def _tuple(convert: Callable[..., Any]) -> type:
    """What stands for a named tuple that has changed, and makes something else of its fields."""
    return type("Format0", (), {"__new__": lambda _, *fields: convert(*fields)})


def _design(rows: Any, tangent: Any, lost: Any, *sums: Pair) -> Any:
    return _CLASSES["design root"](Pair(rows, 0 * rows if lost is None else lost), tangent, *sums)


def _precision(root: Any, remainder: Any, *_: Any) -> dict[str, Any]:
    wide = np.asarray(root, np.float64)
    matrix = (wide @ wide.mT + np.asarray(remainder)).astype(root.dtype)
    return {"precision": jax.numpy.asarray(matrix) if isinstance(root, jax.Array) else matrix}


def _state(sums: Any, factors: tuple, loc: Any) -> Any:
    """The factorised covariance is left out, since it follows from the rest."""
    design, (noise, prior), _ = factors
    zeros = (jax.numpy if isinstance(noise, jax.Array) else np).zeros_like(sums.misfit.high)
    known = _CLASSES["posterior noise"](
        zeros + noise, zeros + np.inf, zeros + design.row_count.value
    )
    model = _CLASSES["posterior model"](Gaussian(loc, **prior), noise, None)
    return _CLASSES["posterior state"](None, sums, known, design, model)


def _sums(*fields: Any) -> Any:
    """JAX narrows float64 arrays as they are unpickled, and leaves low parts far too small."""
    uncounted = Pair(fields[0].high * np.nan, fields[0].high * 0)
    sums = _CLASSES["sums of products"](*fields, uncounted, uncounted)
    lows = [np.abs(pair.low).max(initial=0) for pair in (sums.xx, sums.xy, sums.yy)]
    if sums.xx.high.dtype == np.float32 and 0 < max(lows) < 1e-14:
        needs_x64(np.float64)
    return sums


_AS_IT_IS = _tuple(lambda *fields: fields)
# What each old name stands for: a class, or the record whose fields it has.
_NAMES: dict[str, dict[str, Any]] = {
    "_priors": {"Gaussian": "Gaussian", "Laplace": "Laplace", "ElasticNet": "ElasticNet"},
    "_results": {"Fit": "Fit"}
    | {name: getattr(status, name) for name in ("Status", "FitError", "ConvergenceWarning")},
    "_arrays": {"PrecisionWarning": PrecisionWarning},
    "_fista": {"FistaState": "fista state"},
    "_tuning.results": {"Path": "Path", "Tuned": "Tuned"},
    "_scale": {},
    "_scale.ragged": {"Padded": "Padded"},
    "_scale.summary": {"RowSummary": "RowSummary"},
    "_scale.scatter": {"Scatter": _tuple(_sums), "Columns": "column means"},
    "_scale.pairs": {"Pair": Pair},
    "_posterior.arithmetic": {"Total": _tuple(Pair)},
    "_posterior.result": {
        "Posterior": "Posterior",
        "_Memory": _tuple(_state),
        "Settings": "posterior options",
    },
    "_posterior.location": {"Response": "residual sums"},
    "_posterior.conditioning": {"Factors": _AS_IT_IS},
    "_posterior.scatter": {"Scatter": _tuple(_design)},
    "_posterior.prior_form": {
        "Model": _AS_IT_IS,
        "Scales": _tuple(lambda scale: {"scale": scale}),
        "Precision": _tuple(_precision),
        "Covariance": _tuple(lambda matrix, _: {"cov": matrix}),
    },
    "_posterior.spread": {"Dense": _AS_IT_IS, "Wide": _AS_IT_IS},
    "_posterior.inverse": {"Inverse": _AS_IT_IS},
}


def install() -> None:
    """Put each class where `pickle` will look for it. No module of today may have these names."""
    for old, names in _NAMES.items():
        module = sys.modules[f"jaxmap.{old}"] = ModuleType(f"jaxmap.{old}")
        vars(module).update({name: _CLASSES.get(new, new) for name, new in names.items()})
