"""At default settings, no call gives a plausible answer to another question."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import StratifiedKFold

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from jaxmap._model.combinations import REFUSALS
from jaxmap._tuning.folds import own_labels
from jaxmap.estimators import GaussianRegressor

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
rng = np.random.default_rng(0)
X, Y, ROWS = rng.normal(size=(30, 3)), 20 * rng.normal(size=(4, 30)), np.arange(30)
FLAT, LEVEL = jm.Gaussian(scale=np.inf), {"fit_intercept": True}
OLS = sm.OLS(Y[0], sm.add_constant(X)).fit()


def as_table(X, y):
    return pd.DataFrame(X).rename(columns=str).assign(y=y), "y", list(map(str, range(X.shape[1])))


def as_cube(X, y):
    return xr.DataArray(X, dims=["t", "f"]), xr.DataArray(y.T, dims=["t", "k"])


def test_every_posterior_has_the_errors_of_least_squares():
    table = as_table(X, Y[0])
    errors = [
        jm.posterior(X, Y, FLAT, **LEVEL).std[0],
        next(iter(jm.posterior_stream(X, Y, FLAT, **LEVEL)))[1].std[0],
        jm.summarize(X, Y).posterior(FLAT, **LEVEL).std[0],
        jm.xarray.posterior(*as_cube(X, Y), FLAT, dim="t", **LEVEL)["std"][0],
        jm.tables.posterior(*table, FLAT, **LEVEL).filter(regex=r"\d_std").iloc[0],
        jm.tables.posterior(*table, FLAT, window=30, **LEVEL).filter(regex=r"\d_std").iloc[-1],
    ]
    assert_allclose(np.array(errors), np.tile(OLS.bse[1:], (len(errors), 1)), 1e-5)
    std = GaussianRegressor(np.inf).fit(X, Y[0]).predict(X, return_std=True)[1]
    assert_allclose(std, OLS.get_prediction().se_obs, 1e-8)


def test_huber_is_robust_in_any_units():
    y = X @ [1, 2, 3] + Y[0] / 200 + 5 * (ROWS % 7 == 0)
    scaled, robust = np.outer([1e-3, 1, 1e3], y), {"likelihood": jm.Huber()}
    expected = np.outer([1e-3, 1, 1e3], sm.RLM(y, X).fit(tol=1e-12, conv="coefs").params)
    fits = [
        jm.fit(X, scaled, FLAT, **robust).coef,
        jm.posterior(X, scaled, FLAT, **robust).mean,
        jm.path(X, scaled, FLAT, [1], **robust).fit.coef[:, 0],
        next(iter(jm.fit_batches([(X, scaled)], FLAT, **robust)))[1].coef,
        jm.rolling(X, scaled, FLAT, 30, **robust).coef[:, -1],
    ]
    assert_allclose(np.array(fits), np.array([expected] * len(fits)), 1e-4)
    given = [{"y": scaled, "noise_scale": 0.5}]
    assert (next(iter(jm.fit_batches(given, FLAT, X=X, **robust)))[1].noise_scale == 0.5).all()


@pytest.mark.parametrize(
    "options", [{}, {"method": "jax"}, {"autocorrelation": 0.5}, {"likelihood": jm.Poisson()}]
)
def test_a_flat_coefficient_that_no_row_touches_is_flagged(options):
    design = np.float32(np.c_[X[:, 0], ROWS < 9])
    weights = np.float32([ROWS >= 0, ROWS >= 9, ROWS < 9, ROWS < 0])
    model = {"sample_weight": weights, **options, **LEVEL}
    y = np.float32(np.abs(Y))
    assert jm.fit(design, y, FLAT, **model).status.tolist() == [0, 2, 2, 2]
    assert jm.fit(design, y, jm.Gaussian(scale=[np.inf, 1]), **model).status.tolist() == [
        0,
        0,
        0,
        2,
    ]
    if "method" not in options:
        assert jm.posterior(design, y, FLAT, **model).status.tolist() == [0, 2, 2, 2]


def test_so_it_is_under_jit_on_a_path_and_from_a_summary():
    design, y = np.float32([X, X * [1, 0, 1]]), np.float32([0 * Y[0], Y[0]])
    found = [
        jax.jit(jm.fit)(design, y, FLAT).status,
        jm.fit(design, y, jm.Gaussian(precision=np.diag([1, 0, 1]))).status,
        jm.path(design, y, jm.Gaussian(scale=[1, np.inf, 1]), [1]).status[:, 0],
        jm.summarize(design, y).fit(FLAT).status,
    ]
    assert_array_equal(found, [[0, 2]] * 4)


@pytest.mark.parametrize(
    ("columns", "unsettled"),
    [
        ([0 * ROWS], [1]),
        ([0 * ROWS + 3], [1, 2]),
        ([ROWS % 2, 1 - ROWS % 2], [1, 2, 3]),
        ([ROWS, 2 * ROWS], [1, 2]),
    ],
    ids=["empty", "constant", "dummies", "repeated"],
)
def test_cubes_tables_and_windows_blank_only_what_is_unsettled(columns, unsettled):
    design = np.column_stack([X[:, 0], *columns])
    table, expected = as_table(design, Y[0]), np.linalg.lstsq(np.c_[design, ROWS >= 0], Y[0])[0]
    expected[unsettled] = np.nan
    for entry, name in [("fit", "coef"), ("posterior", "mean")]:
        cube = getattr(jm.xarray, entry)(*as_cube(design, Y), FLAT, dim="t", **LEVEL).isel(k=0)
        assert_allclose(np.append(cube[name], cube.intercept), expected, 1e-8)
        for window in (None, 30):
            row = getattr(jm.tables, entry)(*table, FLAT, window=window, **LEVEL).iloc[-1]
            assert_allclose(row[[*table[2], "intercept"]], expected, 1e-8)
            assert row.status == cube.status == jm.Status.ILL_CONDITIONED
    for method in ("auto", "jax"):
        rolled = jm.rolling(np.float32(design), np.float32(Y[0]), FLAT, 30, method=method, **LEVEL)
        assert_allclose(np.append(rolled.coef[-1], rolled.intercept[-1]), expected, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_logistic_folds_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    y, present = rng.random(53) < 0.3, rng.random(53) < 0.9
    labels = np.asarray(own_labels(jm.Bernoulli(), np.float32(y), present, 5))[present]
    for fold, (_, held_out) in enumerate(StratifiedKFold().split(y[present], y[present])):
        assert_array_equal(np.flatnonzero(labels == fold), held_out)


def test_a_few_positives_together_get_a_sound_choice():
    positives = np.array([ROWS >= 26, ROWS == 29])
    tuned = jm.tune(
        X + 2 * positives[..., None], positives, jm.Gaussian(), likelihood=jm.Bernoulli(), **LEVEL
    )
    assert tuned.converged.all() and (tuned.fit.coef > 0).all()


def test_dates_out_of_order_are_refused_where_order_matters():
    y = pd.Series(Y[0], pd.date_range("2000", periods=30))
    with pytest.raises(ValueError, match="window follows time"):
        jm.rolling(X, y[::-1], FLAT, 5)
    with pytest.raises(ValueError, match="autocorrelation follows time"):
        jm.posterior(X, y.sample(frac=1, random_state=0), FLAT, autocorrelation=0.5)


def test_the_manual_lists_what_does_not_combine():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    table = re.search(r"## What does not combine\n(.*?)\n## ", page, re.DOTALL)[1]
    assert re.findall(r"^- (.*)", table, re.MULTILINE) == [" + ".join(x.features) for x in REFUSALS]
