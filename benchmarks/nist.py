"""Correct digits on the linear regressions of the NIST Statistical Reference Datasets.

The JSON file maps each set's name to `x` (its rows), `y`, the certified `coef`, and `powers`: the
exponents of a polynomial in x, or null for a linear model with an intercept.
"""

import json
from pathlib import Path

import jax
import numpy as np
import scipy.linalg

import jaxmap as jm
from benchmarks.records import Record

CERTIFIED_DIGITS = 15


def measure(nist_file: Path) -> dict[str, Record]:
    """For each set, the digits of the worst coefficient by each method, and jaxmap's status."""
    results = {}
    for name, dataset in json.loads(nist_file.read_text()).items():
        x, y, certified = (np.array(dataset[key], np.float64) for key in ("x", "y", "coef"))
        X = np.c_[np.ones(len(x)), x] if dataset["powers"] is None else x ** dataset["powers"]
        with jax.enable_x64(True):
            fit = jm.fit(X, y, jm.Gaussian(scale=np.inf))
        q, r = np.linalg.qr(X)
        answers = {
            "jaxmap": np.asarray(fit.coef),
            "SciPy lstsq": scipy.linalg.lstsq(X, y)[0],
            "Householder QR": scipy.linalg.solve_triangular(r, q.T @ y),
        }
        digits = {method: _digits(coef, certified) for method, coef in answers.items()}
        results[name] = {**digits, "jaxmap's status": jm.Status(int(fit.status)).name}
    return results


def _digits(coef: np.ndarray, certified: np.ndarray) -> float:
    error = np.abs(coef / certified - 1).max()
    return round(float(np.log10(1 / np.clip(error, 10.0**-CERTIFIED_DIGITS, 1))), 1)
