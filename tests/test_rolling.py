"""Rolling windows, beside a float64 fit of each window's own rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import by_dtype, strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import jaxmap as jm

FLAT = jm.Gaussian(scale=np.inf)
METHODS = pytest.mark.parametrize("method", ["auto", "jax"])
pytestmark = pytest.mark.filterwarnings("error::jaxmap.ConvergenceWarning")


def series(*shape, p=3, dtype=np.float32):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (*shape, p))
    return dtype(X), dtype(X @ rng.normal(size=p) + rng.normal(size=shape))


def window_fits(X, y, window, min_rows, ends=None, weights=1, ridge=0, loc=0, intercept=True):
    """The coefficients, and then the intercept, of one series."""
    X, y, weights = np.float64(X), np.float64(y), np.broadcast_to(np.float64(weights), len(y))
    p, present = X.shape[1], ~np.isnan(X.sum(1) + y + weights) & (weights > 0)
    prior = np.diag(np.broadcast_to(ridge, p) ** 0.5)
    for end in range(len(y)) if ends is None else ends:
        rows = np.arange(max(end + 1 - window, 0), end + 1)
        if len(rows := rows[present[rows]]) < min_rows:
            yield np.full(p + 1, np.nan)
            continue
        mean, level = (np.average(a[rows], 0, weights[rows]) * intercept for a in (X, y))
        roots = weights[rows] ** 0.5
        design = np.r_[(X[rows] - mean) * roots[:, None], prior]
        coef = np.linalg.lstsq(design, np.r_[(y[rows] - level) * roots, prior.sum(1) * loc])[0]
        yield np.r_[coef, level - mean @ coef]


def stacked(fit):
    return np.concatenate([fit.coef, fit.intercept[..., None]], -1)


def assert_windows_right(n, p, window, dtype, method, intercept=True):
    X, y = series(2, n, p=p, dtype=dtype)
    weights = dtype(np.resize([1, 2, 0, 0.5, 1, np.nan, 3], n))
    X[0, 3::11, -1] = y[1, 5::13] = np.nan
    scale, least = np.resize([[0.5], [2.0], [0.25]], (2, p)), min(window, 2)
    model = {"noise_scale": 0.5, "sample_weight": weights, "fit_intercept": intercept}
    fit = jm.rolling(X, y, jm.Gaussian(0.25, scale), window, min_rows=least, method=method, **model)
    for k in range(2):
        ridge = (0.5 / scale[k]) ** 2
        wanted = list(window_fits(X[k], y[k], window, least, None, weights, ridge, 0.25, intercept))
        assert_allclose(stacked(fit)[k], wanted, atol=by_dtype(dtype, 3e-5, 1e-11))
        assert_array_equal(fit.status[k], np.isnan(wanted)[:, 0] * jm.Status.INVALID_INPUT)
    assert fit.coef.dtype == dtype


@METHODS
def test_weights_gaps_and_a_prior(method, dtype):
    with strict_promotion():
        assert_windows_right(61, 3, 9, dtype, method, intercept=dtype == np.float32)


@pytest.mark.parametrize("window", [1, 61, 1000])
def test_the_shortest_and_the_longest_windows(window):
    assert_windows_right(61, 3, window, np.float32, "auto")


def test_least_squares_agree_with_statsmodels(x64):
    from statsmodels.regression.rolling import RollingOLS  # which `make races` cannot import

    X, y = series(300, dtype=np.float64)
    wanted = RollingOLS(y, np.c_[X, np.ones(300)], 40).fit(params_only=True).params
    assert_allclose(stacked(jm.rolling(X, y, FLAT, 40, fit_intercept=True)), wanted, atol=1e-10)


@pytest.mark.parametrize(("method", "n"), [("auto", 10**6), ("jax", 20_000)])
def test_prices_do_not_drift_and_an_outlier_is_forgotten(method, n):
    rng = np.random.default_rng(0)
    X = np.float32(100 + 0.003 * rng.normal(size=(n, 2)).cumsum(0))
    y = np.float32(X @ [0.7, 0.3] + 0.001 * rng.normal(size=n))
    X[5000, 0], y[7000] = 1e15, -1e30
    fit = jm.rolling(X, y, FLAT, 250, fit_intercept=True, method=method)
    ends = [4999, 5250, 6999, 7250, *rng.integers(7250, n, 50), n - 1]
    wanted = np.array(list(window_fits(X, y, 250, 250, ends)))
    assert_allclose(np.asarray(fit.coef)[ends], wanted[:, :2], atol=2e-5)
    assert fit.converged[7250:].all()


@METHODS
def test_bad_rows_spoil_only_their_own_windows(method):
    (X, y), weights = series(120), np.ones(120, np.float32)
    clean = jm.rolling(X, y, FLAT, 10, sample_weight=weights, method=method)
    X[20, 1], y[40], weights[60], X[80:100, 0] = np.inf, -np.inf, -1, 2 * X[80:100, 1]
    with pytest.warns(jm.ConvergenceWarning, match="30 INVALID_INPUT"):
        fit = jm.rolling(X, y, FLAT, 10, sample_weight=weights, method=method)
    status = np.zeros(120)
    status[np.r_[:9, 20:30, 40:50, 60:70]] = jm.Status.INVALID_INPUT
    status[89:100] = jm.Status.ILL_CONDITIONED
    assert_array_equal(fit.status, status)
    untouched = np.r_[9:20, 30:40, 50:60, 70:80, 109:120]
    assert_array_equal(fit.coef[untouched], clean.coef[untouched])


@pytest.mark.parametrize(
    "model",
    [{"likelihood": jm.Poisson()}, {"autocorrelation": 0.5}, {}],
    ids=["counts", "ρ", "plain"],
)
def test_a_window_under_any_model_is_the_fit_of_its_rows(model):
    X, y = series(30, p=2)
    y, offset, prior = np.round(np.abs(y)), X[:, 0] ** 2 / 9, jm.Gaussian(scale=2.0)
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(30), 12)
    found = jm.rolling(X, y, prior, 12, offset=offset, fit_intercept=True, **model)
    wanted = jm.fit(X[rows], y[rows], prior, offset=offset[rows], fit_intercept=True, **model)
    assert_allclose(stacked(found)[11:], stacked(wanted), atol=1e-4)


def test_a_lasso_agrees_with_scikit_learn():
    X, y = series(45, p=4)
    fit = jm.rolling(X, y, jm.Laplace(scale=0.25), 12, fit_intercept=True)
    model = Lasso(4 / 12, tol=1e-10)
    wanted = [model.fit(np.float64(X[k : k + 12]), y[k : k + 12]).coef_.copy() for k in range(34)]
    assert_allclose(fit.coef[11:], wanted, atol=1e-4)
    assert_array_equal(fit.coef[11:] == 0, np.equal(wanted, 0))


@pytest.mark.slow
def test_vmap_and_derivatives(x64):
    X, y = series(2, 14, p=2, dtype=np.float64)
    y[0, 6] = np.nan
    rng = np.random.default_rng(1)
    X_change, y_change = rng.normal(size=X.shape[1:]), rng.normal(size=y.shape)

    def loss(t):
        def one(y):
            prior = jm.Gaussian(scale=1 + t)
            return jm.rolling(X[0] + t * X_change, y, prior, 5, min_rows=3, fit_intercept=True)

        fit = jax.vmap(one)(y + t * y_change)
        return jnp.sin(fit.coef[:, 2:] + fit.intercept[:, 2:, None]).sum()

    def expected(t):
        fits = [
            list(window_fits(X[0] + t * X_change, z, 5, 3, ridge=(1 + t) ** -2))
            for z in y + t * y_change
        ]
        fits = np.array(fits)[:, 2:]
        return np.sin(fits[..., :2] + fits[..., 2:]).sum()

    slope, bend = jax.jit(lambda t: jax.jvp(jax.grad(loss), (t,), (1.0,)))(0.0)
    below, at, above = map(expected, (-1e-4, 0, 1e-4))
    assert_allclose(slope, (above - below) / 2e-4, rtol=1e-5)
    assert_allclose(bend, (above - 2 * at + below) / 1e-8, rtol=1e-4)


@pytest.mark.slow
def test_an_export_needs_no_kernel():
    X, y = series(30)
    coef = jax.jit(lambda X, y: jm.rolling(X, y, FLAT, 8, fit_intercept=True).coef)
    wanted = np.array(list(window_fits(X, y, 8, 8)))[:, :3]
    assert_allclose(jax.export.export(coef)(X, y).call(X, y), wanted, atol=1e-4)


def test_no_rows_and_no_series():
    assert jm.rolling(*series(0), FLAT, 3).coef.shape == (0, 3)
    assert jm.rolling(*series(0, 9), FLAT, 3).coef.shape == (0, 9, 3)


@pytest.mark.parametrize(
    ("window", "min_rows", "message"),
    [(0, None, "at least 1"), (2.5, None, "whole number"), (5, 6, "no window of 5")],
)
def test_what_makes_no_sense_is_refused(window, min_rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.rolling(*series(9), FLAT, window, min_rows=min_rows)
