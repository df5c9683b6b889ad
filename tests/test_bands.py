"""Banded ridge regression, beside a search by SciPy of criteria written out in NumPy."""

import numpy as np
import pytest
from scipy.optimize import minimize

import jaxmap as jm

SHAPES = pytest.mark.parametrize(("n", "p"), [(60, 12), (24, 90)], ids=["tall", "wide"])


def data(n, p):
    rng, groups = np.random.default_rng(0), np.arange(p) % 3
    X = rng.normal(size=(n, p)) * np.array([1, 100, 0.01])[groups]
    spreads = np.array([[1, 0, 0], [0.3, 0.01, 30], [0, 0.003, 100], [0, 0, 0]])[:, groups]
    y = (rng.normal(size=(4, p)) * spreads) @ X.T * (12 / p) ** 0.5 + rng.normal(size=(4, n))
    return np.float64(np.float32(X)), np.float64(np.float32(y)), groups


def evidence(X, y, scale, noise):
    cov = (X * scale**2) @ X.T + noise**2 * np.eye(len(y))
    return (np.linalg.slogdet(2 * np.pi * cov)[1] + y @ np.linalg.solve(cov, y)) / 2


def held_out_error(X, y, scale, noise, runs, weights):
    squares = 0
    for run in np.unique(runs[runs >= 0]):
        used = weights * (runs != run)
        Z, z = X - np.average(X, 0, used), y - np.average(y, 0, used)
        kernel = (Z * (scale / noise) ** 2) @ Z.T
        fitted = kernel @ np.linalg.solve(used[:, None] * kernel + np.eye(len(y)), used * z)
        squares += np.sum((weights * (z - fitted) ** 2)[runs == run])
    return squares / np.count_nonzero(weights[runs >= 0])


def least(criterion, size):
    starts = np.random.default_rng(0).uniform(-4, 1, (6, size))
    return min(minimize(criterion, x, bounds=[(-9, 3)] * size).fun for x in starts)


@SHAPES
def test_the_evidence_is_the_best_that_scipy_finds(n, p):
    X, y, groups = data(n, p)
    tuned = jm.tune(X, y, jm.Gaussian(), groups=groups)
    assert tuned.converged.all()
    for k, (scale, noise) in enumerate(zip(tuned.prior.scale, tuned.noise_scale, strict=True)):
        np.testing.assert_array_equal(scale, scale[groups])
        score = evidence(X, y[k], np.float64(scale), float(noise))
        np.testing.assert_allclose(tuned.score[k], score, atol=0.01)

        def criterion(logs, y=y[k]):
            return evidence(X, y, (np.exp(logs[:3]) * [1, 0.01, 100])[groups], np.exp(logs[3]))

        assert score < least(criterion, 4) + 0.05


@SHAPES
def test_cross_validation_by_runs_is_near_the_best_that_scipy_finds(n, p):
    X, y, groups = data(n, p)
    runs, weights = np.resize([7, 7, 3, 20, 3, 7, -1, 20], n), np.resize([1, 2, 1, 0, 0.5], n)
    model = {"sample_weight": weights, "fit_intercept": True}
    tuned = jm.tune(X, y + 5, jm.Gaussian(), criterion="cv", folds=runs, groups=groups, **model)
    assert tuned.converged.all()
    refitted = jm.fit(X, y + 5, tuned.prior, noise_scale=tuned.noise_scale, **model)
    np.testing.assert_allclose(tuned.fit.predict(X), refitted.predict(X), atol=1e-4)
    for k, (scale, noise) in enumerate(zip(tuned.prior.scale, tuned.noise_scale, strict=True)):
        score = held_out_error(X, y[k], np.float64(scale), float(noise), runs, weights)
        np.testing.assert_allclose(tuned.score[k], score, rtol=1e-3)

        def criterion(logs, y=y[k]):
            scale = (np.exp(logs) * [1, 0.01, 100])[groups]
            return held_out_error(X, y, scale, 1, runs, weights)

        assert score < 1.03 * least(criterion, 3)  # its search is on a lattice


@pytest.mark.parametrize("criterion", ["evidence", "cv"])
def test_a_bad_target_spoils_no_other(criterion):
    X, y, groups = data(60, 12)
    clean = jm.tune(X, y, jm.Gaussian(), criterion=criterion, groups=groups)
    y[1, 3], y[2] = np.nan, 0
    with pytest.warns(jm.ConvergenceWarning):
        tuned = jm.tune(X, y, jm.Gaussian(), criterion=criterion, groups=groups)
    assert tuned.status[1] == jm.Status.INVALID_INPUT and not tuned.fit.coef[2].any()
    np.testing.assert_allclose(tuned.score[::3], clean.score[::3], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": jm.Laplace()}, "needs a Gaussian prior"),
        ({"prior": jm.Gaussian(cov=np.eye(12))}, "independent scales"),
        ({"criterion": "loo"}, "'evidence' or 'cv'"),
        ({"groups": [0, 1]}, "2 labels"),
        ({"per_feature": True}, "not both"),
        ({"likelihood": jm.Huber()}, "Gaussian noise"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    X, y, groups = data(60, 12)
    with pytest.raises(ValueError, match=message):
        jm.tune(X, y, **{"prior": jm.Gaussian(), "groups": groups} | options)
