"""Long tables of each kind, beside a loop over their groups."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from calls import one_warning
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.rolling import RollingOLS

import jaxmap as jm
from jaxmap import tables
from jaxmap._labelled import columns

FLAT = jm.Gaussian(scale=np.inf)
SIZES = ["small", "medium", "large", "unused"]
LINE = {"fit_intercept": True, "min_rows": 5}
pytestmark = pytest.mark.filterwarnings("error::jaxmap.ConvergenceWarning")


def to_polars(table):
    return pl.from_pandas(table).with_columns(pl.col("size").cast(pl.Enum(SIZES)))


KINDS = {
    "pandas": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "polars": to_polars,
    "arrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def as_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def long_table():
    rng, lengths = np.random.default_rng(0), [3, 700, 12, 9, 1, 60, 33, 130, 17]
    group = rng.permutation(np.repeat(np.arange(9), lengths))
    n = len(group)
    table = pd.DataFrame(
        {
            "size": pd.Categorical.from_codes(group % 3, SIZES),
            "site": np.array(["z", "b", "m"])[group // 3],
            "x": rng.normal(100, 1, n),
            "count": rng.poisson(3, n),
            "w": rng.random(n) + 0.5,
        },
        index=rng.permutation(n) // 2,
    )
    table["y"] = table.x * group + table["count"] + rng.normal(size=n)
    for name in ("x", "y", "w", "site"):
        table[name] = table[name].where(rng.random(n) > 0.03)
    return table


def complete(group):
    group = group.dropna(subset=["x", "y", "w"])
    return group.y, group[["x", "count"]].assign(intercept=1.0), group.w


def test_groups_agree_with_statsmodels(kind, monkeypatch):
    monkeypatch.setattr(columns, "_CHEAP_PADDING", 300)
    table, call = long_table(), {"by": ["size", "site"], "weight": "w"} | LINE
    result = tables.fit(kind(table), "y", ["x", "count"], FLAT, **call)
    assert type(result) is type(kind(table))
    result, groups = as_pandas(result), table.groupby(["size", "site"], observed=True)
    assert list(result) == [
        "size",
        "site",
        "x",
        "count",
        "intercept",
        "status",
        "num_rows",
        "rmse",
        "r2",
    ]
    assert list(result["size"].cat.categories) == SIZES
    for (key, group), found in zip(groups, result.itertuples(index=False), strict=True):
        rows = complete(group)
        assert found[:2] == key and found.num_rows == len(rows[0])
        enough = len(rows[0]) >= 5
        assert_allclose(found[2:5], sm.WLS(*rows).fit().params if enough else np.nan, 1e-9)
        assert found.status == (0 if enough else jm.Status.INVALID_INPUT)


def test_tests_agree_with_statsmodels():
    table, call = long_table(), {"weight": "w"} | LINE
    result = tables.posterior(table, "y", ["x", "count"], FLAT, by="size", **call).set_index("size")
    for key, group in table.groupby("size", observed=True):
        wanted, found = sm.WLS(*complete(group)).fit(), result.loc[key]
        assert_allclose(found[["x_std", "count_std", "intercept_std"]], wanted.bse, 1e-7)
        assert_allclose(found[["x_p_value", "count_p_value"]], wanted.pvalues[:2], 1e-6)
        assert found.dof == wanted.df_resid


def test_windows_keep_the_order_of_the_rows(kind):
    table = long_table()
    result = as_pandas(tables.fit(kind(table), "y", "x", FLAT, by="site", window=20, **LINE))
    if isinstance(kind(table), pd.DataFrame):
        assert result.index.equals(table.index)
    assert (result.status[table.site.isna().to_numpy()] == jm.Status.INVALID_INPUT).all()
    for site in "zbm":
        rows = np.flatnonzero(table.site == site)
        y, X = table.y.to_numpy()[rows], sm.add_constant(table.x.to_numpy()[rows])
        wanted = RollingOLS(y, X, 20, min_nobs=5).fit(params_only=True).params
        assert_allclose(result.x.iloc[rows][19:], wanted[19:, 1], 1e-5)
        assert result.x.iloc[rows][:4].isna().all() and (result.site.iloc[rows] == site).all()


def test_rolling_tests_agree_with_statsmodels():
    table = long_table()[:80].dropna()
    call = {"window": 20, "fit_intercept": True}
    result = tables.posterior(table, "y", "x", FLAT, **call)
    wanted = RollingOLS(table.y, sm.add_constant(table.x), 20).fit()
    assert_allclose(result.x_statistic, wanted.tvalues.x, 1e-6)
    assert "y" not in result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [None, 0.5, jm.UnknownNoise(2.0, 3.0)], ids=str)
@pytest.mark.parametrize("intercept", [False, True])
def test_each_window_is_the_posterior_of_its_rows(intercept, noise, dtype):
    rng, names = np.random.default_rng(0), ["a", "b", "c", "d", "e"]
    X, w = rng.normal(3, 1, (60, 5)), rng.choice([0, 0.5, 1, 2], 60, p=[0.1, 0.3, 0.3, 0.3])
    X[15:35, 1], X[40:, 4] = 0, 2 * X[40:, 0]  # an empty column, and then a dependent pair
    table = pd.DataFrame(X, columns=names).assign(y=X[:, 0] + rng.normal(size=60), w=w)
    table = table.astype(dtype)
    prior = jm.Gaussian(0.25, np.array([np.inf, np.inf, 0.5, 0, np.inf]))
    model = {"noise_scale": noise, "fit_intercept": intercept}
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(60), 14)
    with pytest.warns(jm.ConvergenceWarning), jax.enable_x64(True):
        X, y, w = (np.float64(table[k])[rows] for k in (names, "y", "w"))
        wanted = jm.posterior(X, y, prior, sample_weight=w, **model)
        p_value, std, intercept_std = wanted.t_test().p_value, wanted.std, wanted.intercept_std
    with pytest.warns(jm.ConvergenceWarning):
        found = tables.posterior(
            table, "y", names, prior, window=14, min_rows=7, weight="w", **model
        )[13:]
    assert_array_equal(found.status, wanted.status)
    close = partial(assert_allclose, rtol=1e-4 if dtype == np.float32 else 1e-8)
    close(found[[f"{k}_std" for k in names]], std)
    close(found[[f"{k}_p_value" for k in names]], p_value)
    close(found.intercept_std, intercept_std)
    close(found[["noise_scale", "dof"]], np.c_[wanted.noise_scale, wanted.dof])


def test_windows_that_fit_exactly_are_converged_and_a_constant_is_no_discovery():
    x = np.random.default_rng(0).normal(size=60)
    table = pd.DataFrame({"x": x, "y": np.r_[0.3 + x[:30] / 3, np.full(30, 0.1)]})
    result = tables.posterior(table, "y", "x", FLAT, window=10, fit_intercept=True)
    assert (result.status[9:] == jm.Status.CONVERGED).all()
    assert (result.x_p_value[9:30] < 1e-50).all() and not (result.x_p_value[39:] < 0.5).any()


def test_columns_give_offsets_and_each_group_its_dispersion():
    table = long_table().assign(dispersion=lambda t: t["size"].cat.codes / 4 + 0.1)
    model = {"likelihood": jm.NegativeBinomial("dispersion"), "offset": "w"} | LINE
    result = tables.fit(table, "count", "x", FLAT, by="size", **model).set_index("size")
    for key, group in table.dropna(subset=["x", "w"]).groupby("size", observed=True):
        family = sm.families.NegativeBinomial(alpha=group.dispersion.iloc[0])
        wanted = sm.GLM(group["count"], sm.add_constant(group.x), family, group.w).fit(tol=1e-13)
        assert_allclose(result.loc[key, ["intercept", "x"]], wanted.params, 1e-5)


@pytest.mark.parametrize("dtype", [">f8", object, "Int8", bool, "float32"])
def test_any_kind_of_number(dtype):
    table = pd.DataFrame({"x": np.array([1, 0, 1, 1]), "y": np.float32([2, 5, 3, 4])})
    table["x"] = np.array(table.x, dtype) if dtype == ">f8" else table.x.astype(dtype)
    result = tables.fit(table, "y", "x", FLAT)
    assert_allclose(result.x, [3], 1e-6)
    assert result.x.dtype == (np.float32 if dtype == "float32" else np.float64)


@pytest.mark.parametrize("window", [None, 3])
def test_no_rows_and_no_keys(kind, window):
    for table in (long_table()[:0], long_table()[:9].assign(site=np.nan)):
        result = as_pandas(tables.fit(kind(table), "y", "x", FLAT, by="site", window=window))
        assert list(result) == ["site", "x", "intercept", "status", "num_rows", "rmse", "r2"]
        assert_array_equal(result.num_rows, [0] * len(table) if window else [])


def test_other_failures_are_warned_of():
    with one_warning(jm.ConvergenceWarning, "ILL_CONDITIONED"):
        tables.fit(long_table(), "y", ["x", "count"], FLAT, by=["size", "site"], min_rows=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": ["x", "when"]}, "'when'"),
        ({"target": "when"}, "'when'"),
        ({"features": ["x", "status"]}, "two columns named 'status'"),
        ({"features": ["x", "x"]}, "'x' twice"),
        ({"by": "town"}, "no column 'town'"),
        ({"by": long_table().site}, "by takes names of columns"),
        ({"by": ["size", long_table().site]}, "by takes names of columns"),
        ({"by": np.arange(965) % 2}, "by takes names of columns"),
        ({"target": long_table().y}, "target takes names of columns"),
        ({"noise_scale": "w"}, "varies within a group"),
        ({"noise_scale": np.ones(3)}, "name of a column"),
        ({"sample_weight": "w"}, "in weight"),
        ({"window": 5, "colour": "red"}, "unexpected keyword argument 'colour'"),
        ({"prior": jm.Gaussian(0.0, pd.Series({"count": 1, "x": 2}))}, "different orders"),
        ({"prior": jm.GroupLaplace(pd.Series({"count": 0, "x": 1}))}, "different orders"),
    ],
)
def test_what_makes_no_sense_is_refused(change, message, kind):
    table = kind(long_table().assign(status=1.0, when=pd.Timestamp("2020")))
    call = {"target": "y", "features": ["x", "count"], "prior": FLAT, "by": "size"}
    with pytest.raises((TypeError, ValueError), match=message):
        tables.fit(table, **call | change)


def test_keys_as_pandas_may_hold_them():
    table = pd.DataFrame({"k": np.array([256, 1, 256], ">i4"), "x": 1.0, "y": [2.0, 5.0, 4.0]})
    assert_allclose(tables.fit(table, "y", "x", FLAT, by="k")[["k", "x"]], [[1, 5], [256, 3]])
    with pytest.raises(TypeError, match=r"\['k'\] cannot be sorted"):
        tables.fit(table.assign(k=[1, "a", 2]), "y", "x", FLAT, by="k")
    with pytest.raises(ValueError, match="reset_index"):
        tables.fit(table.assign(k=1).set_index("k"), "y", "x", FLAT, by="k")


DAYS = pd.date_range("2020-01-01", periods=30)
MOVING = {"by": "site", "window": 5, "fit_intercept": True}


def panel():
    """Two sites, oldest first, with the slope of the five days that end at each row."""
    x, y = np.random.default_rng(0).normal(size=(2, 60))
    table = pd.DataFrame({"site": np.tile(["a", "b"], 30), "day": DAYS.repeat(2), "x": x, "y": y})
    slopes = [np.polyfit(x[k - 8 : k + 1 : 2], y[k - 8 : k + 1 : 2], 1)[0] for k in range(8, 60)]
    return table.assign(slope=[np.nan] * 8 + slopes)


INDEXES = {
    "dates": lambda t: t.set_index("day"),
    "zoned": lambda t: t.set_index("day").tz_localize("Asia/Tokyo"),
    "periods": lambda t: t.set_index("day").to_period("D"),
    "durations": lambda t: t.set_index(t.pop("day") - DAYS[0]),
    "text": lambda t: t.set_index(t.pop("day").astype(str)),
    "years": lambda t: t.set_index(t.pop("day").dt.day.rename("year")),
    "levels": lambda t: t.set_index([t.site.rename("key"), "day"]),
}


@pytest.mark.parametrize("index", INDEXES)
def test_windows_follow_the_times_of_the_index(index):
    for table in (panel()[::-1].copy(), panel().sample(frac=1, random_state=0)):
        result = tables.fit(table := INDEXES[index](table), "y", "x", FLAT, **MOVING)
        assert result.index.equals(table.index)
        assert_allclose(result.x, table.slope)


SPELLINGS = {
    "times": lambda x: x,
    "dates": lambda x: x.dt.date,
    "zoned text": lambda x: x.dt.tz_localize("CET").astype(str),
    "month first": lambda x: x.dt.strftime("%m/%d/%Y"),
    "day first": lambda x: x.dt.strftime("%d.%m.%Y"),
}


@pytest.mark.parametrize("spelt", SPELLINGS.values(), ids=SPELLINGS)
def test_windows_follow_a_column_of_times_or_refuse(kind, spelt):
    table = panel().assign(day=lambda t: spelt(t.day), size="small", year=2020, born=DAYS[3])
    for rows in (table, table[::-1]):
        result = as_pandas(tables.fit(kind(rows), "y", "x", FLAT, **MOVING))
        assert_allclose(result.x, rows.slope)
    with pytest.raises(ValueError, match="column 'day' is out of order"):
        tables.fit(kind(table.sample(frac=1, random_state=0)), "y", "x", FLAT, **MOVING)


def test_times_that_give_no_order_are_refused():
    table = panel().set_index("day")
    with pytest.raises(ValueError, match="name their key in by"):
        tables.fit(table.sort_values("site"), "y", "x", FLAT, window=5)
    with pytest.raises(ValueError, match="missing times"):
        tables.fit(table.rename({DAYS[3]: pd.NaT}), "y", "x", FLAT, **MOVING)


def test_autocorrelation_counts_the_days_that_a_group_skips():
    table = panel().set_index("day").sample(45, random_state=0).assign(rho=0.7)
    result = tables.fit(table, "y", "x", FLAT, by="site", autocorrelation="rho", **LINE)
    for (_, rows), found in zip(table.groupby("site"), result.itertuples(), strict=True):
        days = rows.index.day.to_numpy()
        wanted = sm.GLS(rows.y, sm.add_constant(rows.x), 0.7 ** abs(days[:, None] - days)).fit()
        assert_allclose([found.intercept, found.x], wanted.params)
        assert found.num_rows == len(rows)


def test_too_few_rows_are_nan_by_default(kind):
    table = panel().assign(size="small", w=1.0)
    for rows in (0, 1, 2):
        result = tables.fit(kind(table[:rows]), "y", "x", FLAT, fit_intercept=True, weight="w")
        (found,) = as_pandas(result).itertuples()
        assert found.num_rows == rows and np.isnan(found.x) == (rows < 2)
        assert found.status == (jm.Status.INVALID_INPUT if rows < 2 else 0)


def test_whole_numbers_name_columns():
    x = np.arange(1.0, 5)
    table = pd.DataFrame(np.c_[x, 2 * x + x**2 + [9, 0, 0, 0], x**2, [0, 1, 1, 1]])
    assert_allclose(tables.fit(table, 1, [0], FLAT, offset=2, weight=3)[0], 2)
    constant = tables.fit(table, 1, [0], FLAT, offset=2.0)[0]
    assert_allclose(constant, x @ (table[1] - 2) / (x @ x))
    with pytest.raises(ValueError, match=r"For a constant, write 0\.0"):
        tables.fit(table, 1, [0], FLAT, offset=0)


def test_arrow_chunks_may_have_their_own_dictionaries():
    parts = [
        pa.table({"key": pa.array(list(keys)).dictionary_encode(), "x": [1.0, 1], "y": y})
        for keys, y in (("ab", [1.0, 10]), ("cb", [7.0, 20]))
    ]
    result = tables.fit(pa.concat_tables(parts), "y", "x", FLAT, by="key")
    assert result["key"].to_pylist() == list("abc")
    assert_allclose(result["x"], [1, 15, 7])


def test_a_narrow_column_rounds_no_other():
    year = 2020 + np.arange(40) / 40
    y = np.float32(5000 - 3000 * (year - 2020.5) ** 2)
    table = pd.DataFrame({"year": year, "square": year**2, "y": y, "x": np.float32(1)})
    result = tables.fit(table, "y", ["year", "square"], FLAT, fit_intercept=True)
    assert_allclose(result.square, np.polyfit(year - 2020, np.float64(y), 2)[0], 1e-6)
    shifted = tables.fit(table.assign(base=np.float64(y) - 1e-5), "y", "x", FLAT, offset="base")
    assert_allclose(shifted.x, 1e-5, 1e-6)
