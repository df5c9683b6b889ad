"""Batched, differentiable maximum a posteriori linear regression in JAX."""

from jaxmap._arrays import PrecisionWarning
from jaxmap._fista import fista, fista_params
from jaxmap._fit import fit
from jaxmap._objective import check_gradient, neg_log_posterior, neg_log_posterior_grad
from jaxmap._posterior import Posterior, posterior
from jaxmap._priors import ElasticNet, Gaussian, Laplace
from jaxmap._results import ConvergenceWarning, Fit, FitError, Status
from jaxmap._tuning import Path, Tuned, path, tune

__all__ = [
    "ConvergenceWarning",
    "ElasticNet",
    "Fit",
    "FitError",
    "Gaussian",
    "Laplace",
    "Path",
    "Posterior",
    "PrecisionWarning",
    "Status",
    "Tuned",
    "check_gradient",
    "fista",
    "fista_params",
    "fit",
    "neg_log_posterior",
    "neg_log_posterior_grad",
    "path",
    "posterior",
    "tune",
]
