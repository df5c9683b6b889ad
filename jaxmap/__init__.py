"""Batched, differentiable maximum a posteriori linear regression in JAX."""

from jaxmap._arrays import PrecisionWarning
from jaxmap._fista import fista, fista_params
from jaxmap._fit import fit
from jaxmap._objective import check_gradient, neg_log_posterior, neg_log_posterior_grad
from jaxmap._posterior import Posterior, posterior
from jaxmap._priors import ElasticNet, Gaussian, Laplace
from jaxmap._results import ConvergenceWarning, Fit, FitError, Status
from jaxmap._scale import (
    FitStream,
    Padded,
    RowSummary,
    bucket_datasets,
    fit_batches,
    fit_stream,
    pad_datasets,
    summarize,
)
from jaxmap._tuning import Path, Tuned, path, tune

__all__ = [
    "ConvergenceWarning",
    "ElasticNet",
    "Fit",
    "FitError",
    "FitStream",
    "Gaussian",
    "Laplace",
    "Padded",
    "Path",
    "Posterior",
    "PrecisionWarning",
    "RowSummary",
    "Status",
    "Tuned",
    "bucket_datasets",
    "check_gradient",
    "fista",
    "fista_params",
    "fit",
    "fit_batches",
    "fit_stream",
    "neg_log_posterior",
    "neg_log_posterior_grad",
    "pad_datasets",
    "path",
    "posterior",
    "summarize",
    "tune",
]
