"""Restricted maximum likelihood by dense algebra in NumPy and SciPy, as a reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize_scalar


class Estimate(NamedTuple):
    parameter: float
    coef: np.ndarray
    cov: np.ndarray
    noise_scale: float
    deviance: float  # twice the negative restricted log likelihood, less a constant


def generalised(X: np.ndarray, y: np.ndarray, cov: np.ndarray, parameter: float = 0) -> Estimate:
    """Least squares for rows whose covariance is a multiple of `cov`."""
    root, dof = np.linalg.cholesky(cov), len(X) - X.shape[1]
    X, y = (solve_triangular(root, np.asarray(x, float), lower=True) for x in (X, y))
    coef, (misfit,), *_ = np.linalg.lstsq(X, y)
    deviance = dof * np.log(misfit) + 2 * np.log(root.diagonal()).sum()
    deviance += np.linalg.slogdet(X.T @ X)[1]
    variance = misfit / dof
    return Estimate(parameter, coef, variance * np.linalg.inv(X.T @ X), variance**0.5, deviance)


def reml(X: np.ndarray, y: np.ndarray, cov_at: Callable, grid: np.ndarray) -> Estimate:
    """That at the best parameter of the rows' covariance, near the best point of a grid."""

    def deviance(parameter: float) -> float:
        return generalised(X, y, cov_at(parameter)).deviance

    best = int(np.argmin([deviance(x) for x in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(deviance, bounds=bounds, options={"xatol": 1e-10}).x
    return generalised(X, y, cov_at(found), found)


def with_autocorrelation(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Estimate:
    """Its parameter is ρ."""
    rows = np.flatnonzero(weights)
    lags, own = np.abs(rows[:, None] - rows), weights[rows].astype(float)
    sizes = np.sqrt(np.outer(own, own))
    return reml(X[rows], y[rows], lambda rho: rho**lags / sizes, np.linspace(-0.99, 0.99, 12))


def with_effect(X: np.ndarray, y: np.ndarray, weights: np.ndarray, cov: np.ndarray) -> Estimate:
    """Its parameter is τ / σ."""
    rows = np.flatnonzero(weights)
    own, shared = np.diag(1 / np.float64(weights[rows])), cov[np.ix_(rows, rows)]
    grid = np.append(0, np.geomspace(0.03, 3000, 16))
    return reml(X[rows], y[rows], lambda ratio: own + ratio**2 * shared, grid)
