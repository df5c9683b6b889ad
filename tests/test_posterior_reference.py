"""A posterior by the function-space formulas, in float64, and what the posterior tests share.

The formulas are those of Rasmussen and Williams, section 2.7: a Gaussian process with a linear
kernel, and flat directions as explicit basis functions. They share no step with jaxmap's.
"""

from typing import NamedTuple

import numpy as np
from calls import prior_of, strict_promotion
from cases import random_case
from numpy.testing import assert_allclose
from scipy import linalg, stats

import jaxmap as jm


class Summary(NamedTuple):
    mean: np.ndarray
    intercept: np.ndarray
    log_evidence: np.ndarray
    cov: np.ndarray
    std: np.ndarray
    intercept_std: np.ndarray
    predicted: np.ndarray
    function_std: np.ndarray
    predicted_std: np.ndarray


def posterior_of(kind, arrays, fit_intercept=True, **options):
    with strict_promotion():
        return jm.posterior(
            arrays["X"],
            arrays["y"],
            prior_of(kind, arrays),
            noise_scale=arrays["noise_scale"],
            sample_weight=arrays.get("sample_weight"),
            fit_intercept=fit_intercept,
            **options,
        )


def summarise(result, X_new):
    with strict_promotion():
        stored = (result.mean, result.intercept, result.log_evidence)
        spreads = (result.cov, result.std, result.intercept_std)
        noisy_std = result.predictive(X_new)[1]
        return Summary(*stored, *spreads, *result.predictive(X_new, noise=False), noisy_std)


def _proper_and_flat(case):
    """The prior as a covariance, and an orthonormal basis of its flat directions."""
    p = len(case.loc)
    if case.kind == "cov":
        return case.matrix, np.zeros((p, 0))
    if case.kind == "precision":
        return linalg.pinvh(case.matrix, rtol=1e-11), linalg.null_space(case.matrix, 1e-11)
    flat = np.isinf(case.scale)
    return np.diag(np.where(flat, 0, case.scale) ** 2), np.eye(p)[:, flat]


def expected(case, X_new):
    """The summary of one dataset whose rows settle every flat direction."""
    case = case.member()
    present = case.sample_weight > 0
    X, y, p = case.X[present], case.y[present], len(case.loc)
    prior_cov, flat = _proper_and_flat(case)
    # The last unknown is the level at `origin`; a flat prior does not notice that move.
    origin = X.mean(0) * case.fit_intercept
    X, X_new = (np.c_[rows - origin, np.ones(len(rows))] for rows in (X, X_new))
    prior_cov, loc = np.pad(prior_cov, (0, 1)), np.append(case.loc, 0)
    flat = linalg.block_diag(flat, np.ones((1, int(case.fit_intercept))))

    kernel = X @ prior_cov @ X.T + np.diag(case.noise_scale**2 / case.sample_weight[present])
    lower = np.linalg.cholesky(kernel)
    whitened, residual = (linalg.solve_triangular(lower, a, lower=True) for a in (X, y - X @ loc))
    q, r = np.linalg.qr(whitened @ flat)
    gain = prior_cov @ whitened.T
    through_flat = (flat - gain @ whitened @ flat) @ np.linalg.inv(r)
    mean = loc + gain @ residual + through_flat @ (q.T @ residual)
    cov = prior_cov - gain @ gain.T + through_flat @ through_flat.T
    log_evidence = -np.sum((residual - q @ (q.T @ residual)) ** 2) / 2
    log_evidence -= np.log(np.abs(np.r_[np.diag(lower), np.diag(r)])).sum()
    log_evidence -= (len(y) - len(r)) * np.log(2 * np.pi) / 2

    at_zero, variances = np.append(-origin, 1), np.sum(X_new @ cov * X_new, 1)
    return Summary(
        mean[:p],
        at_zero @ mean,
        log_evidence,
        cov[:p, :p],
        np.sqrt(np.abs(np.diag(cov)[:p])),
        np.sqrt(at_zero @ cov @ at_zero),
        X_new @ mean,
        np.sqrt(variances),
        np.sqrt(variances + case.noise_scale**2),
    )


def assert_matches(found, wanted, tolerance, label=""):
    """Spreads agree relatively, and means to a share of their size and spread."""
    largest = np.abs(wanted.predicted).max()
    sizes = wanted._replace(
        mean=np.abs(wanted.mean) + 10 * wanted.std,
        intercept=np.abs(wanted.intercept) + wanted.intercept_std + largest,
        log_evidence=np.abs(wanted.log_evidence) + 10,
        cov=np.outer(wanted.std, wanted.std),
        predicted=largest + wanted.function_std,
    )
    for name, a, b, size in zip(Summary._fields, found, wanted, sizes, strict=True):
        error = np.max(np.abs(np.asarray(a, np.float64) - b) / np.where(size > 0, size, 1e-30))
        assert error <= tolerance, f"{label}: {name} is off by {error:.1e}"


def member(summary, index):
    return Summary(*(np.asarray(part)[index] for part in summary))


def low_rank_matrix(p, rank):
    """Small whole numbers, so that it is exactly singular in float32 too."""
    root = np.random.default_rng(rank).integers(-2, 3, (p, rank))
    return root @ root.T / 4


def smoothness_matrix(p):
    differences = np.diff(np.eye(p), 2, axis=0)
    return differences.T @ differences


def test_the_reference_agrees_with_the_weight_space_formulas():
    case = random_case("precision", fit_intercept=False)
    found = expected(case, case.X)
    noise = case.noise_scale**2 / case.sample_weight
    assert_allclose(np.linalg.inv(found.cov), case.X.T / noise @ case.X + case.matrix, rtol=1e-8)
    kernel = case.X @ np.linalg.solve(case.matrix, case.X.T) + np.diag(noise)
    density = stats.multivariate_normal(case.X @ case.loc, kernel)
    assert_allclose(found.log_evidence, density.logpdf(case.y))


def test_the_reference_treats_flat_as_the_limit_of_wide():
    case, wide = random_case("gaussian"), 1e3
    flat = expected(case.with_entry("scale", 0, np.inf), case.X)
    X = np.c_[case.X, np.ones(len(case.X))]
    proper = case.but(X=X, loc=np.r_[case.loc, 0], scale=np.r_[wide, case.scale[1:], wide])
    limit = expected(proper.but(fit_intercept=False), X)
    assert_allclose(limit.log_evidence + np.log(2 * np.pi * wide**2), flat.log_evidence, atol=1e-4)
    assert_allclose(limit.function_std, flat.function_std, rtol=1e-3)
