"""Columns that depend on each other, but for their rounding to float32, settle nothing."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm
import jaxmap.tables

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")

FLAT, LEVEL, N = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, 60
RNG = np.random.default_rng(0)
OWN, CELSIUS, PARTS = RNG.normal(size=N), RNG.normal(15, 8, N), RNG.normal(100, 15, (N, 2))
COLUMNS = {
    "shares": RNG.dirichlet([8, 8, 8], N),
    "units": np.c_[CELSIUS, CELSIUS + 273.15, RNG.normal(size=N)],
    "total": np.c_[PARTS, PARTS.sum(1)],
    "sound": RNG.normal(100, 15, (N, 3)),
}
EXACT = np.array([np.c_[columns, OWN] for columns in COLUMNS.values()])
X, EFFECT = np.float32(EXACT), jm.RandomEffect(groups=np.arange(N) // 5)
Y = np.float32(OWN + RNG.normal(size=N))
WIDE = np.concatenate([X, np.float32(RNG.normal(size=(4, N, 3 * N)))], -1)
PARTLY_FLAT = jm.Gaussian(scale=np.float32([np.inf] * 4 + [0.05] * 3 * N))
CALLS = {
    "fit": lambda: jm.fit(X, Y, FLAT, **LEVEL),
    "wide fit": lambda: jm.fit(WIDE, Y, PARTLY_FLAT, **LEVEL),
    "posterior": lambda: jm.posterior(X, Y, FLAT, **LEVEL),
    "wide posterior": lambda: jm.posterior(WIDE, Y, PARTLY_FLAT, **LEVEL),
    "precision": lambda: jm.posterior(X, Y, jm.Gaussian(precision=np.zeros((4, 4), "f4")), **LEVEL),
    "logistic": lambda: jm.fit(X, np.float32(Y > 0), FLAT, likelihood=jm.Bernoulli(), **LEVEL),
    "bounded": lambda: jm.fit(X, Y, jm.Bounded(FLAT, lower=-1e12), **LEVEL),
    "whole y": lambda: jm.fit(X, np.int64(10 * Y), FLAT, **LEVEL),
    "posterior of doubles": lambda: jm.posterior(X, np.float64(Y), FLAT, **LEVEL),
    "counts": lambda: jm.fit(X, np.int64(abs(Y)), FLAT, likelihood=jm.Poisson(), **LEVEL),
    "random effect": lambda: jm.fit(X, Y, FLAT, random_effect=EFFECT, **LEVEL),
    "its posterior": lambda: jm.posterior(X, np.float64(Y), FLAT, random_effect=EFFECT, **LEVEL),
    "autocorrelation": lambda: jm.fit(X, Y, FLAT, autocorrelation=0.9, **LEVEL),
    "summary": lambda: jm.summarize(X, Y).fit(FLAT, **LEVEL),
    "summary of doubles": lambda: jm.summarize(X, np.float64(Y)).posterior(FLAT, **LEVEL),
    "stream": lambda: next(iter(jm.fit_stream(X, np.float64(Y), FLAT, **LEVEL)))[1],
    "update": lambda: jm.posterior(X[:, :30], Y[:30], FLAT, **LEVEL).update(X[:, 30:], Y[30:]),
    "update by doubles": lambda: pickle.loads(
        pickle.dumps(jm.posterior(X, np.float64(Y), FLAT, **LEVEL))
    ).update(EXACT, Y),
    "widened by doubles": lambda: jm.posterior(X, Y, FLAT, **LEVEL).update(EXACT, Y),
}


@pytest.mark.parametrize("call", CALLS)
def test_they_are_flagged_and_cost_no_other_dataset_its_answer(call):
    assert_array_equal(CALLS[call]().status, [jm.Status.ILL_CONDITIONED] * 3 + [0])


@pytest.mark.compiled
def test_so_they_are_on_the_jax_route():
    assert_array_equal(jm.fit(X, Y, FLAT, method="jax", **LEVEL).converged, [0, 0, 0, 1])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_warning_names_them(dtype):
    with pytest.warns(jm.ConvergenceWarning, match="columns 0, 1 of X and the intercept depend"):
        jm.fit(X[1], Y.astype(dtype), FLAT, **LEVEL)


@pytest.mark.parametrize("window", [None, N])
@pytest.mark.parametrize("entry", ["fit", "posterior"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tables_blank_them_and_keep_the_rest(entry, window, dtype):
    names = ["celsius", "kelvin", "other", "own"]
    table = pd.DataFrame(X[1], columns=names).assign(y=Y.astype(dtype))
    found = getattr(jm.tables, entry)(table, "y", names, FLAT, window=window, **LEVEL).iloc[-1]
    assert found[names[:2]].isna().all()
    # The rounding may count as one more regressor, or not.
    fits = [np.linalg.lstsq(np.c_[X[1, :, k:], np.ones(N)], Y)[0][-3:-1] for k in (0, 1)]
    assert any(np.allclose(np.float64(found[names[2:]]), fit, 1e-3) for fit in fits)


def test_columns_that_float32_holds_apart_still_converge():
    year = np.arange(2010.0, 2021)
    design, y = np.float32(np.c_[year, year**2]), Y[:11]
    curvature = np.polyfit(year - 2015, np.float64(y), 2)[0]
    for found in jm.fit(design, y, FLAT, **LEVEL), jm.rolling(design, y, FLAT, 11, **LEVEL):
        assert np.ravel(found.converged)[-1]
        assert_allclose(np.ravel(found.coef)[-1], curvature, 1e-4)


def test_a_faint_prior_still_shares_out_exact_repeats():
    found = jm.fit(np.float32(np.c_[OWN, OWN]), Y, jm.Gaussian(scale=1e7))
    assert found.converged
    assert_allclose(found.coef, OWN @ Y / (OWN @ OWN) / 2, 1e-3)


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_so_they_are_in_windows_with_a_y_of_doubles(method):
    found = jm.rolling(X, np.float64(Y), FLAT, N, method=method, **LEVEL)
    assert_array_equal(found.converged[:, -1], [0, 0, 0, 1])
