"""The kernels for the noise's shape, dispersions, sandwiches and scores agree with other routes."""

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score, root_mean_squared_error

import jaxmap as jm
import jaxmap.xarray
from jaxmap._kernels import call, library

pytestmark = pytest.mark.skipif(not library.library(), reason="the kernels are not built")
rng = np.random.default_rng(0)
X = rng.normal(size=(37, 3)) * [1, 100, 1] + [0, 1e4, 0]
GROUPS = rng.integers(9, size=37) * 2**26 + 1
Y = 50 + rng.normal(size=(6, 37)).cumsum(1) + rng.normal(size=(6, 9))[:, GROUPS // 2**26]
Y[0] = 3
WEIGHTS = rng.uniform(0.5, 2, Y.shape) * (rng.random(Y.shape) < 0.7)
WEIGHTS[1] = np.arange(37) % 2
Y = np.where(WEIGHTS > 0, Y, np.nan)
PRIOR = jm.Gaussian([0.1, 0, 2], np.array([np.inf, 0.01, 0]))
MODELS = {
    "ρ": {"autocorrelation": "estimate"},
    "ρ, σ known": {"autocorrelation": "estimate", "noise_scale": 3.0, "fit_intercept": False},
    "τ": {"random_effect": jm.RandomEffect(groups=GROUPS), "noise_scale": jm.UnknownNoise(2, 3)},
    "HC3": {"errors": jm.Sandwich(), "noise_scale": 2.0},
    "clusters": {"errors": jm.Sandwich(GROUPS), "offset": X[:, 0]},
    "lags": {"errors": jm.Sandwich(lags=4), "fit_intercept": False},
    "more lags than rows": {"errors": jm.Sandwich(lags=50)},
}


def both_ways(monkeypatch, kernels, function):
    """The function's values where the kernels finish every dataset, and where none serves."""
    called, run = set(), call.run

    def watched(name, *arguments, **settings):
        found = run(name, *arguments, **settings)
        if name in kernels:
            called.add(name)
            found["status"] = jax.numpy.maximum(found["status"], 0)  # so no fallback can mend it
        return found

    monkeypatch.setattr(call, "run", watched)
    jax.clear_caches()
    quick = function()
    assert called == set(kernels)
    monkeypatch.setattr(call, "has_basis", lambda *_: False)
    jax.clear_caches()
    slow = function()
    jax.clear_caches()
    return zip(quick, slow, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_posterior(name, dtype, monkeypatch):
    def values():
        model = {"fit_intercept": True, "sample_weight": dtype(WEIGHTS)} | MODELS[name]
        belief = jm.posterior(dtype(X), dtype(Y), PRIOR, **model)
        test, predicted = belief.t_test([1, 20, 0]), belief.predictive(dtype(X[:2]), noise=False)
        found = belief.autocorrelation, belief.random_scale, belief.std, test.std, test.dof
        found += (test.p_value,)
        constant = slice(int(model["fit_intercept"]), None)  # whose errors are only rounding
        return belief.status, *(x[constant] for x in (*found, *predicted, belief.intercept_std))

    kernels = ["Sandwich", "Correction"] if "errors" in MODELS[name] else ["NoiseShape"]
    for quick, slow in both_ways(monkeypatch, kernels, values):
        assert_allclose(quick, slow, 2e-3 if dtype is np.float32 else 1e-6, 1e-9)


def test_dispersions(dtype, monkeypatch):
    rng = np.random.default_rng(1)
    counts = rng.negative_binomial(4, 4 / (4 + np.geomspace(0.1, 1e6, 40)[:, None]), (40, 37))
    counts[0] = 0

    def values():
        found = jm.pool_dispersion(dtype(X), dtype(counts), X[:, 0] / 9, WEIGHTS[2], True)
        return found.dispersion, found.dof

    for quick, slow in both_ways(monkeypatch, ["Dispersions"], values):
        assert_allclose(quick, slow, 2e-3 if dtype is np.float32 else 1e-6)


@pytest.mark.parametrize("name", ["ρ", "τ", "clusters", "more lags than rows"])
def test_gaps_of_every_length(name):
    """They make the most kinds of term, which the sanitizers watch. Y's scale changes no test."""
    weights = np.isin(np.arange(37), np.arange(9).cumsum()) * np.arange(1.0, 38)
    y = np.float32(np.random.default_rng(2).normal(size=37) * [[1], [1024]])
    model = {
        k: v for k, v in MODELS[name].items() if k in ("autocorrelation", "random_effect", "errors")
    }
    belief = jm.posterior(
        np.float32(X), y, jm.Gaussian(scale=np.inf), sample_weight=weights, **model
    )
    assert belief.converged.all()
    assert_allclose(belief.std[0] * 1024, belief.std[1], 1e-3)


@pytest.mark.parametrize("in_numpy", [False, True])
@pytest.mark.parametrize(("n", "own_X", "level"), [(37, 0, True), (4200, 0, False), (37, 1, True)])
def test_scores(n, own_X, level, in_numpy, monkeypatch):
    if in_numpy:
        monkeypatch.setattr("jaxmap._labelled.scores.library", lambda: None)
    rng = np.random.default_rng(n)
    X, offset = rng.normal(size=(n, 1 + 4 * own_X, 3)), rng.normal(size=n).round()
    y, weights = 1e6 + X[..., 0] + rng.normal(size=(n, 5)), rng.uniform(0.5, 2, (n, 5))
    y[:, 0], X[0, :, 1] = 3 + offset, np.nan
    y[rng.random(y.shape) < 0.2] = np.nan
    design = xr.DataArray(X, dims=("t", "site", "feature"))
    given = {"sample_weight": xr.DataArray(weights, dims=("t", "site")), "fit_intercept": level}
    given |= {"offset": xr.DataArray(offset, dims="t"), "dim": "t"}
    cube = xr.DataArray(y, dims=("t", "site"))
    found = jm.xarray.fit(design if own_X else design[:, 0], cube, jm.Gaussian(), **given)
    for k in range(1, 5):
        rows, own = ~np.isnan(y[:, k]) & (np.arange(n) > 0), found.isel(site=k)
        fitted = X[rows, k * own_X] @ own.coef.values + own.intercept.values
        pair, w = ((y[:, k] - offset)[rows], fitted), weights[rows, k]
        exact = root_mean_squared_error(*pair, sample_weight=w), r2_score(*pair, sample_weight=w)
        assert_allclose([own.rmse, own.r2], exact, 1e-7)
    assert found.r2[0] == level
