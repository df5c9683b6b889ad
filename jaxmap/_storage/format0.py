"""Open the pickles of format 0, which name private modules and classes where they then stood."""

import sys
from types import ModuleType

from jax import Array

from jaxmap._linalg.pairs import Pair
from jaxmap._model import status
from jaxmap._model.arrays import PrecisionWarning
from jaxmap._storage.schema import RECORDS


class _Total:
    """A running sum was a tuple."""

    def __new__(cls, rounded: Array, lost: Array) -> Pair:  # type: ignore[misc]
        return Pair(rounded, lost)


# The record that each old name stands for. Their fields have kept their order, and those of the
# dataclasses their names.
_RECORDS = {
    "_priors": {"Gaussian": "Gaussian", "Laplace": "Laplace", "ElasticNet": "ElasticNet"},
    "_results": {"Fit": "Fit"},
    "_fista": {"FistaState": "fista state"},
    "_tuning.results": {"Path": "Path", "Tuned": "Tuned"},
    "_scale": {},
    "_scale.ragged": {"Padded": "Padded"},
    "_scale.summary": {"RowSummary": "RowSummary"},
    "_scale.scatter": {"Scatter": "sums of products", "Columns": "column means"},
    "_scale.pairs": {"Pair": "two floats"},
    "_posterior.result": {
        "Posterior": "Posterior",
        "_Memory": "posterior state",
        "Settings": "posterior options",
    },
    "_posterior.location": {"Response": "residual sums"},
    "_posterior.conditioning": {"Factors": "posterior factors"},
    "_posterior.scatter": {"Scatter": "design root"},
    "_posterior.prior_form": {
        "Model": "noise and prior",
        "Scales": "prior scales",
        "Precision": "prior precision",
        "Covariance": "prior covariance",
    },
    "_posterior.spread": {"Dense": "dense covariance", "Wide": "wide covariance"},
    "_posterior.inverse": {"Inverse": "inverse root"},
}
_OTHERS: dict[str, dict[str, type]] = {
    "_results": {
        "Status": status.Status,
        "FitError": status.FitError,
        "ConvergenceWarning": status.ConvergenceWarning,
    },
    "_arrays": {"PrecisionWarning": PrecisionWarning},
    "_posterior.arithmetic": {"Total": _Total},
}


def install() -> None:
    """Put each class where `pickle` will look for it."""
    for old in _RECORDS | _OTHERS:
        module = sys.modules.setdefault(f"jaxmap.{old}", ModuleType(f"jaxmap.{old}"))
        records = {name: RECORDS[record][0] for name, record in _RECORDS.get(old, {}).items()}
        vars(module).update(records | _OTHERS.get(old, {}))
