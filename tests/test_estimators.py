"""The scikit-learn estimators."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge, Lasso, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxmap import ConvergenceWarning, PrecisionWarning, Status
from jaxmap.estimators import GaussianRegressor, LaplaceRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 3)) + 1
Y = X @ [[2, 0], [0, 0], [-1, 30]] + [5, -5] + [0.3, 3] * RNG.normal(size=(30, 2))


@pytest.mark.parametrize("estimator", [GaussianRegressor(), LaplaceRegressor()], ids=repr)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_own_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(GaussianRegressor(0.5), Ridge(4)), (LaplaceRegressor(0.1), Lasso(10 / 30, tol=1e-14))],
    ids=repr,
)
def test_float64_stays_float64_and_names_are_kept(ours, theirs):
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    ours = pickle.loads(pickle.dumps(ours.fit(table, Y)))
    np.testing.assert_allclose(ours.predict(table), theirs.fit(X, Y).predict(X), rtol=1e-10)
    assert ours.feature_names_in_.tolist() == ["a", "b", "c"]
    assert not jax.config.jax_enable_x64


def test_tuned_targets_and_their_spread_match_bayesian_ridge():
    ours = GaussianRegressor(tune="evidence", fit_intercept=False).fit(X, Y)
    mean, std = pickle.loads(pickle.dumps(ours)).predict(X, return_std=True)
    no_hyperprior = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    for k, y in enumerate(Y.T):
        theirs = BayesianRidge(fit_intercept=False, tol=1e-12, **no_hyperprior).fit(X, y)
        np.testing.assert_allclose((mean[:, k], std[:, k]), theirs.predict(X, True), rtol=1e-4)
    assert std.dtype == np.float64


def test_a_grid_search_over_a_pipeline_finds_the_scale_that_keeps_the_signal():
    pipeline = make_pipeline(StandardScaler(), LaplaceRegressor())
    search = GridSearchCV(pipeline, {"laplaceregressor__scale": [1e-4, 1.0]}, cv=3).fit(X, Y)
    assert search.best_params_ == {"laplaceregressor__scale": 1.0}
    assert search.best_score_ > 0.9


def test_an_invalid_parameter_raises():
    with (
        pytest.raises(ValueError, match="scale is -1, but must be 0 or more"),
        pytest.warns(UserWarning),
    ):
        LaplaceRegressor(-1.0).fit(X, Y)


DESIGN = np.random.default_rng(0).normal(size=(30, 2))
TARGET = DESIGN @ [1.0, 0.0] + np.random.default_rng(1).normal(size=30)


def test_a_splitter_gives_its_folds():
    groups = np.arange(30) % 3
    by_labels = LaplaceRegressor(tune="cv", folds=groups).fit(DESIGN, TARGET)
    by_groups = LaplaceRegressor(tune="cv", folds=GroupKFold(3)).fit(DESIGN, TARGET, groups=groups)
    np.testing.assert_allclose(by_groups.noise_scale_, by_labels.noise_scale_)
    with pytest.raises(ValueError, match="train on all the others"):
        LaplaceRegressor(tune="cv", folds=TimeSeriesSplit(3)).fit(DESIGN, TARGET)


def test_a_failed_search_shows_in_the_status():
    """Two rows settle two flat coefficients, but neither can then be left out."""
    with pytest.warns(ConvergenceWarning):
        model = GaussianRegressor(np.inf, tune="loo", fit_intercept=False).fit(
            DESIGN[:2], TARGET[:2]
        )
    assert model.status_ == Status.ILL_CONDITIONED


def test_what_the_conversion_would_lose_is_reported():
    with pytest.warns(PrecisionWarning, match="lost y"):
        LaplaceRegressor().fit(np.float32(DESIGN), 1.7e9 + TARGET)
    days = np.arange(30).astype("m8[D]")[:, None]
    days[4] = "NaT"
    with pytest.warns(UserWarning, match="timedelta"), pytest.raises(ValueError, match="NaT"):
        LaplaceRegressor().fit(days, TARGET)
