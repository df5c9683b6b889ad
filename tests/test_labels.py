"""Labels in another order, or that match only in part, are an error at every entry point."""

import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import jaxmap as jm
from jaxmap._model.labels import agreed_labels
from jaxmap._model.model import Data
from jaxmap.estimators import GaussianRegressor

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(12, 3)), pd.date_range("2020", periods=12), list("abc"))
y, PRIOR = X @ [1.0, -2.0, 5.0], jm.Gaussian()
SWAPPED, SHUFFLED, SCALES = X[["b", "a", "c"]], y.sort_values(), pd.Series([1.0, 2, 3], list("cab"))
TARGETS = pd.DataFrame({"north": y, "south": -y}).T


def reopened(result):
    return pickle.loads(pickle.dumps(result))


MISTAKES = {
    "y": lambda: jm.fit(X, SHUFFLED, PRIOR),
    "weights": lambda: jm.posterior(X, y, PRIOR, sample_weight=SHUFFLED.abs()),
    "scales": lambda: jm.path(X, y, jm.Laplace(scale=SCALES)),
    "cov": lambda: jm.fit(X, y, jm.Gaussian(cov=SWAPPED.cov())),
    "noise": lambda: jm.fit(X, TARGETS, PRIOR, noise_scale=TARGETS.std(axis=1)[::-1]),
    "folds": lambda: jm.tune(X, y, jm.Laplace(), folds=SHUFFLED > 0),
    "coef": lambda: jm.neg_log_posterior(SCALES, X, y, PRIOR),
    "predict": lambda: jm.fit(X, y, PRIOR).predict(SWAPPED),
    "predict, stored": lambda: reopened(jm.fit(X, y, PRIOR)).predict(SWAPPED),
    "predict, Polars": lambda: jm.fit(X, y, PRIOR).predict(pl.DataFrame(dict(SWAPPED))),
    "a path's predict": lambda: jm.path(X, y, jm.Laplace(), [1.0]).predict(SWAPPED),
    "predictive": lambda: jm.posterior(X, y, PRIOR).predictive(SWAPPED),
    "update": lambda: jm.posterior(X, y, PRIOR).online().update(SWAPPED, y),
    "update's targets": lambda: jm.posterior(X, TARGETS, PRIOR).update(X, TARGETS[::-1]),
    "summarize": lambda: jm.summarize(X, SHUFFLED),
    "merge": lambda: jm.summarize(X, y).merge(reopened(jm.summarize(SWAPPED, y))),
    "a summary's fit": lambda: jm.summarize(X, y).fit(jm.Gaussian(scale=SCALES)),
    "stream": lambda: jm.fit_stream(X, TARGETS[SHUFFLED.index], PRIOR),
    "batches": lambda: list(jm.fit_batches([(X, TARGETS), (SWAPPED, TARGETS)], PRIOR)),
    "a list of tables": lambda: jm.pad_datasets([X, SWAPPED], [y, y]),
    "groups": lambda: jm.bucket_datasets(X, y, groups=SHUFFLED > 0),
    "estimator": lambda: GaussianRegressor().fit(X, SHUFFLED),
    "xarray": lambda: jm.fit(xr.DataArray(X), xr.DataArray(SHUFFLED), PRIOR),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_another_order_is_shown(name):
    with pytest.raises(
        ValueError, match=r"same labels in different orders: from position \d+, \[."
    ):
        MISTAKES[name]()


RENAMED, NAMES = X.rename(columns={"b": "B"}), [f"s{k}" for k in range(12)]
MISSPELT = y.set_axis(NAMES).sort_values().rename({"s3": "s3b"})
THREE = pd.DataFrame({"north": y, "south": -y, "east": y}).T
PARTIAL = {
    "a misspelt sample": (lambda: jm.fit(X.set_axis(NAMES), MISSPELT, PRIOR), r"y has \[s3b\]"),
    "each lacks one": (lambda: jm.fit(X[1:], y[:-1], PRIOR), "X has .2020-01-12.*y has .2020"),
    "a lag": (
        lambda: jm.fit(X.reset_index(drop=True)[:-1], y.reset_index(drop=True)[1:], PRIOR),
        r"position 0, \[0, 1, 2, 3\] and \[1, 2, 3, 4\].*lagged.*to_numpy",
    ),
    "a few in common": (lambda: jm.fit(X, y.shift(9, "D"), PRIOR), "position 0"),
    "weights": (lambda: jm.fit(X, y, PRIOR, sample_weight=y.shift(1, "D")), "sample_weight"),
    "predict": (lambda: reopened(jm.fit(X, y, PRIOR)).predict(RENAMED), r"position 1, \[b, c\]"),
    "a prior": (lambda: jm.fit(RENAMED, y, jm.Gaussian(scale=SCALES)), r"scale has \[b\]"),
    "one feature's prior": (lambda: jm.fit(X, y, jm.Gaussian(scale=SCALES[:1])), r"\[a, b\]"),
    "datasets": (
        lambda: jm.summarize(X, THREE).merge(jm.summarize(X, THREE.rename({"east": "west"}))),
        "position 2",
    ),
}


@pytest.mark.parametrize("name", PARTIAL)
def test_a_partial_match_is_shown(name):
    call, detail = PARTIAL[name]
    with pytest.raises(ValueError, match="match only in part") as caught:
        call()
    assert caught.match(detail)


def indexes(n):
    numbers, dates = pd.Index(np.arange(n) + 10 * n), pd.date_range("1990", periods=n, freq="min")
    return {
        "numbers": numbers,
        "range": pd.RangeIndex(n),
        "floats": numbers + 0.5,
        "nullable": (numbers * 3).astype("Int64").insert(0, pd.NA)[:n],
        "text": "s" + numbers.astype(str),
        "categories": pd.CategoricalIndex("c" + numbers.astype(str)),
        "dates": dates,
        "zoned": dates.tz_localize("UTC"),
        "periods": dates.to_period(),
        "pairs": pd.MultiIndex.from_arrays([numbers % 2, dates]),
        "intervals": pd.IntervalIndex.from_breaks(-np.arange(1, n + 2)[::-1]),
    }


def paired(ours, theirs):
    return agreed_labels(Data(None, pd.Series(0.0, ours), offset=pd.Series(0.0, theirs))) == []


@pytest.mark.filterwarnings("error")
def test_indexes_of_any_two_kinds():
    for ours, theirs in itertools.product(indexes(12).values(), repeat=2):
        assert paired(ours, theirs.copy())
    for index in indexes(12).values():
        with pytest.raises(ValueError, match="only in part: from position 5"):
            paired(index.delete(5), index.delete(8))


def test_numbers_and_dates_match_their_text():
    for index in (indexes(12)["numbers"], X.index):
        assert paired(index, index.astype(str))
        with pytest.raises(ValueError, match="different orders"):
            paired(index[::-1].astype(str), index)


def test_chance_meetings_with_a_reset_index_say_nothing():
    assert paired(pd.Index(np.arange(12) * 5 + 1), pd.RangeIndex(12))
    assert paired(pd.Index([0] * 12), pd.RangeIndex(12))


def test_one_label_among_a_million_is_found():
    index = pd.date_range("1990", periods=10**6, freq="min")
    assert paired(index, pd.RangeIndex(10**6))
    with pytest.raises(ValueError, match="from position 777777,"):
        paired(index.delete(777_777), index.delete(777_778))


def test_a_dimension_in_two_places_is_named():
    design = xr.DataArray(X.to_numpy(), dims=("time", "feature"))
    square = xr.DataArray(np.eye(12), dims=("time", "pixel"))
    with pytest.raises(ValueError, match="'time' is the rows of X"):
        jm.fit(design, square, PRIOR)
    assert jm.fit(design, square.T, PRIOR).converged.all()


@pytest.mark.parametrize(
    "response", [y, y.reset_index(drop=True), y.shift(12, "D"), pl.Series(y.to_numpy())]
)
def test_labels_that_agree_or_plainly_differ_pair_by_position(response):
    fit = jm.fit(X, response, PRIOR)
    assert_array_equal(fit.coef, jm.fit(X.to_numpy(), y.to_numpy(), PRIOR).coef)
    assert_array_equal(fit.predict(X.set_axis(list("xyz"), axis=1)), fit.predict(X[::-1])[::-1])


def test_a_file_keeps_the_labels(tmp_path):
    jm.save(tmp_path / "fit", jm.fit(X, y, PRIOR))
    assert jm.load(tmp_path / "fit").predict(X).shape == (12,)
    with pytest.raises(ValueError, match=r"\[a, b, c\] and \[b, a, c\]"):
        jm.load(tmp_path / "fit").predict(SWAPPED)


def test_a_missing_key_among_several_is_no_group():
    keys = pd.MultiIndex.from_arrays([["a", "b"] * 6, [1.0, 2.0, np.nan] * 4])
    with pytest.raises(ValueError, match="missing labels"):
        jm.pad_datasets(X, y, groups=keys)
