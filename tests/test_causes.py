"""A failure's warning names the first dataset that failed, and why."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from calls import one_warning

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from jaxmap.estimators import GaussianRegressor

rng = np.random.default_rng(0)
X, Y, ROWS = rng.normal(size=(30, 3)), rng.normal(size=(4, 30)), np.arange(30)
FLAT, LEVEL = jm.Gaussian(scale=np.inf), {"fit_intercept": True}
DUMMIES = pd.DataFrame(np.c_[X[:, 0], np.eye(3)[ROWS % 3]], columns=["x", "a", "b", "c"])
LOGISTIC, COUNTS = {"likelihood": jm.Bernoulli()}, {"likelihood": jm.Poisson()}


def spoilt(array, place, value):
    (array := np.array(array))[place] = value
    return array


HOLED, STALE = spoilt(Y, (2, 5), np.nan), spoilt(X, np.s_[20:, 1], 2)
CAUSES = {
    r"index \[2\]\): y is nan at row 5": lambda: jm.fit(X, HOLED, FLAT),
    "X is inf at row 3, feature 1": lambda: jm.posterior(spoilt(X, (3, 1), np.inf), Y, FLAT),
    "sample_weight is nan at row 4": lambda: jm.fit(
        spoilt(X, 1, np.nan), Y, FLAT, sample_weight=spoilt(ROWS - 1.0, [0, 4], [1, np.nan])
    ),
    r"\[1\]\): scale is -1, but must be 0": lambda: jm.fit(X, Y[:2], jm.Laplace(0, [[1], [-1]])),
    "cov has a negative eigenvalue, -0.5,.* diagonal": lambda: jm.fit(
        X, Y, jm.Gaussian(cov=1 - np.eye(3) / 2)
    ),
    "precision is not symmetric": lambda: jm.fit(X, Y, jm.Gaussian(precision=np.tri(3))),
    "autocorrelation is 1.5": lambda: jm.fit(X, Y, FLAT, autocorrelation=1.5),
    "within the bounds and sum to total": lambda: jm.fit(X, Y, jm.Bounded(FLAT, 0, 1, 5)),
    "y is 2 at row 2, but under Bernoulli": lambda: jm.fit(X, ROWS, FLAT, **LOGISTIC),
    r"\[0, 1\]\): scales is -1": lambda: jm.path(X, Y, jm.Laplace(), [1, -1]),
    "columns 'a', 'b', 'c' of X and the intercept depend": lambda: jm.fit(
        DUMMIES, Y, FLAT, **LEVEL
    ),
    "column 1 of X is constant": lambda: jm.fit(STALE[20:], Y[:, 20:], FLAT, **LEVEL),
    "Its 2 rows cannot settle": lambda: jm.posterior(X[:2], Y[:, :2], FLAT),
    "classes are separated by column 1 of": lambda: jm.fit(
        np.c_[X[:, 0], ROWS < 9], (ROWS < 9) | (ROWS % 2 == 0), FLAT, **LOGISTIC
    ),
    "offset runs from 1e.06 to 3e.07.* logarithms": lambda: jm.fit(
        X, ROWS, FLAT, offset=1e6 * (1 + ROWS), **COUNTS, **LEVEL
    ),
    "y is 0 in every row": lambda: jm.fit(X, 0 * ROWS, jm.Gaussian(), **COUNTS, **LEVEL),
    "without fold 0 fails. y is 0": lambda: jm.tune(
        X, ROWS < 2, jm.Gaussian(), scales=[1], folds=ROWS // 10, **LOGISTIC, **LEVEL
    ),
    r"\[2\]\): y is nan at row 5,": lambda: list(jm.fit_stream(X, HOLED, FLAT, batch_size=2)),
    "summarized, some value of y": lambda: jm.summarize(X, HOLED).fit(FLAT),
    r"\[2\]\): y is nan": lambda: jm.posterior(X, Y, FLAT).update(X, HOLED),
    r"\[24\]\): In its rows, column 1": lambda: jm.rolling(STALE, Y[0], FLAT, 5, **LEVEL),
    r"\[1\]\): In its rows, column 'x' of X is empty": lambda: jm.tables.fit(
        pd.DataFrame({"g": ROWS // 15, "x": 1.0 * (ROWS < 9), "y": Y[0]}), "y", "x", FLAT, by="g"
    ),
    "columns 'a', 'b', 'c' of X and": lambda: jm.xarray.fit(
        xr.DataArray(DUMMIES, dims=["t", "f"]),
        xr.DataArray(Y.T, dims=["t", "k"]),
        FLAT,
        dim="t",
        **LEVEL,
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_warning_names_the_cause(cause):
    with one_warning(jm.ConvergenceWarning, cause):
        CAUSES[cause]()


def test_the_result_remembers_it():
    with pytest.warns(jm.ConvergenceWarning):
        result = jm.fit(X, HOLED, FLAT)
    with pytest.raises(jm.FitError, match="y is nan at row 5"):
        result.raise_for_status()


def test_an_offset_that_was_not_logged_spoils_no_other_dispersion():
    counts, sizes = rng.poisson(30, (20, 30)), 1e6 * (1 + ROWS)
    with pytest.raises(ValueError, match="offset runs from"), pytest.warns(jm.ConvergenceWarning):
        jm.pool_dispersion(X, counts, sizes, **LEVEL)
    offsets = spoilt(np.zeros((20, 30)), 0, sizes)
    with one_warning(jm.ConvergenceWarning, r"1 of 20(.|\n)*offset runs from"):
        found = jm.pool_dispersion(X, counts, offsets, **LEVEL).dispersion
    wanted = jm.pool_dispersion(X, counts[1:], **LEVEL).dispersion
    np.testing.assert_allclose(found[1:], wanted, 1e-3)


def test_an_estimator_blames_its_grid():
    with pytest.raises(ValueError, match="scales is inf"), pytest.warns(jm.ConvergenceWarning):
        GaussianRegressor(tune="loo", scales=[np.inf, 1]).fit(X, Y[0])


def test_permutations_have_no_f_test():
    with pytest.raises(ValueError, match="no F test") as error:
        jm.permutation_test(jax.random.key(0), X, Y, np.eye(3)[:2])
    assert "noise_scale" not in str(error.value)
