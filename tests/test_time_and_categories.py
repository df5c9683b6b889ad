"""Windows of time, half-lives, categories and scores, against pandas and statsmodels."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm
import jaxmap.xarray
from jaxmap import tables
from jaxmap._streaming import windows

pytestmark = pytest.mark.filterwarnings("error::jaxmap.ConvergenceWarning")
FLAT, LEVEL, rng = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, np.random.default_rng(0)
HOURS = rng.choice([1, 2, 5, 30, 400], 300, p=[0.4, 0.3, 0.2, 0.08, 0.02]).cumsum()
TABLE = pd.DataFrame({"key": rng.choice(["a", "b"], 300), "x": rng.normal(size=300)})
TABLE["when"] = pd.Timestamp("2021-03-01", tz="Europe/Paris") + pd.to_timedelta(HOURS, "h")
TABLE["y"] = (TABLE.x + rng.normal(size=300)).where(rng.random(300) > 0.05)
TABLE["x"] = TABLE.x.where(TABLE.y.notna())
SHUFFLED, SERIES = TABLE.sample(frac=1, random_state=0), {"by": "key", "time": "when"} | LEVEL


def by_pandas(moving):
    """The slope and R² of each row's window."""
    parts = []
    for _, group in TABLE.groupby("key"):
        rows = group.set_index("when")
        slope = moving(rows.x).cov(rows.y) / moving(rows.x).var()
        parts.append(pd.DataFrame(np.c_[slope, moving(rows.x).corr(rows.y) ** 2], group.index))
    return pd.concat(parts).loc[SHUFFLED.index].to_numpy()


@pytest.mark.parametrize("method", ["auto", "jax"])
@pytest.mark.parametrize("option", [{"window": "3D"}, {"halflife": 7.5}], ids=str)
def test_windows_are_those_of_pandas(option, method, monkeypatch):
    monkeypatch.setattr(windows, "_SEGMENT_ROWS", 16)
    found = tables.fit(SHUFFLED, "y", "x", FLAT, min_rows=3, method=method, **option, **SERIES)
    moving = pd.Series.rolling if "window" in option else pd.Series.ewm
    wanted = by_pandas(lambda x: moving(x, min_periods=3, **option))
    assert found.index.equals(SHUFFLED.index)
    assert_allclose(found[["x", "r2"]], wanted, 1e-6, 1e-9)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("option", [{"window": timedelta(hours=100)}, {"halflife": "5D"}], ids=str)
def test_windows_of_sums_and_of_rows_have_the_same_tests(option):
    model = {"min_rows": 5, "alternative": "greater"} | option | SERIES
    by_sums = tables.posterior(pl.from_pandas(SHUFFLED), "y", "x", FLAT, **model).to_pandas()
    by_rows = tables.posterior(SHUFFLED, "y", "x", FLAT, f_test=["x"], **model)
    names = ["x", "x_std", "x_p_value", "dof", "rmse", "r2"]
    assert_allclose(by_sums[names], by_rows[names], 1e-6, 1e-9)
    if "halflife" in option:
        rows = TABLE[TABLE.key == "a"]
        means = [
            x.ewm(times=rows.when, **option).mean()
            for x in (rows.x, rows.y, rows.x**2, rows.x * rows.y)
        ]
        slope = (means[3] - means[0] * means[1]) / (means[2] - means[0] ** 2)
        assert_allclose(by_rows.x[rows.index][9:], slope[9:], 1e-6)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("joint", [None, ["a"]])
@pytest.mark.parametrize(
    ("scale", "noise", "n"), [(np.inf, None, 40), (0.3, 2.0, 40), (1, None, 2)]
)
def test_errors_under_a_half_life_are_the_estimates_own_spread(scale, noise, n, joint):
    rng, kept = np.random.default_rng(1), 2.0 ** (np.arange(1 - n, 1) / 6)
    table = pd.DataFrame({"a": np.arange(n) + 500.0, "b": np.arange(n) % 7 == 0})
    table = table.assign(y=rng.normal(size=n), w=rng.uniform(1, 3, n))
    model = {"halflife": 6, "weight": "w", "noise_scale": noise, "f_test": joint} | LEVEL
    found = tables.posterior(table, "y", ["a", "b"], jm.Gaussian(scale=scale), **model).iloc[-1]

    rows = np.c_[table.a, table.b, np.ones(n)] * np.sqrt(table.w.to_numpy())[:, None]
    ridge = np.diag([1, 1, 0]) * ((noise or 1) / scale) ** 2
    inverse, y = np.linalg.inv(rows.T * kept @ rows + ridge), table.y * np.sqrt(table.w)
    cov = inverse @ (rows.T * kept**2 @ rows + ridge) @ inverse
    form = np.diag(kept) - (kept[:, None] * rows) @ inverse @ (rows.T * kept)
    # The mean of the energy over σ², for y from the prior and the noise.
    from_prior = rows[:, :2] @ rows[:, :2].T * (scale**2 if np.isfinite(scale) else 0)
    variance = noise**2 if noise else y @ form @ y / np.sum(form * (np.eye(n) + from_prior))
    assert_allclose(
        found[["a_std", "b_std", "intercept_std"]], np.sqrt(variance * cov.diagonal()), 1e-4
    )


@pytest.mark.parametrize("option", [{"window": "2D"}, {"window": 9}, {"halflife": 9}], ids=str)
def test_the_order_within_an_instant_does_not_matter(option):
    daily, model = (
        TABLE.assign(when=TABLE.when.dt.floor("D")),
        {"time": "when", "min_rows": 3} | LEVEL,
    )
    found, again = (tables.fit(x, "y", "x", FLAT, **option, **model) for x in (daily, daily[::-1]))
    assert_allclose(found.x, again.x[::-1], 1e-9)
    assert (found.x.groupby(daily.when).nunique() <= 1).all()


@pytest.mark.parametrize("option", [{"window": 20}, {"halflife": 9}], ids=str)
@pytest.mark.parametrize("matrix", ["cov", "precision"])
def test_windows_under_a_priors_matrix_have_the_tests_of_its_scale(matrix, option):
    found, wanted = (
        tables.posterior(SHUFFLED, "y", "x", prior, min_rows=5, **option, **SERIES)
        for prior in (jm.Gaussian(**{matrix: np.eye(1)}), jm.Gaussian())
    )
    names = ["x", "x_std", "x_p_value", "intercept_std", "dof", "noise_scale", "rmse", "r2"]
    assert_allclose(found[names], wanted[names], 1e-6, 1e-9)


def test_rolling_betas_with_newey_west_errors():
    rows = SHUFFLED.dropna()
    found = tables.posterior(rows, "y", "x", FLAT, window=30, errors=jm.Sandwich(lags=3), **SERIES)
    last = rows[rows.key == "b"].sort_values("when")[-30:]
    options = {"maxlags": 3, "use_correction": True}
    exact = smf.ols("y ~ x", last).fit(cov_type="HAC", cov_kwds=options, use_t=True)
    alone = jm.posterior(last[["x"]], last.y, FLAT, errors=jm.Sandwich(lags=3), **LEVEL)
    wanted = [exact.bse.x, alone.t_test([1]).p_value, exact.rsquared, (exact.ssr / 30) ** 0.5]
    assert_allclose(
        found.loc[last.index[-1], ["x_std", "x_p_value", "r2", "rmse"]].astype(float), wanted
    )


def test_arrays_decay_under_any_prior_and_likelihood():
    X, y = np.float32(rng.normal(size=(40, 2))), np.float32(rng.poisson(3, 40))
    weights = 0.5 ** (np.arange(40)[::-1] / 6)
    for model in {}, {"likelihood": jm.Poisson()}:
        found = jm.rolling(X, y, jm.Gaussian(0.1, 0.3), halflife=6, **model, **LEVEL)
        wanted = jm.fit(X, y, jm.Gaussian(0.1, 0.3), sample_weight=weights, **model, **LEVEL)
        assert_allclose(found.coef[-1], wanted.coef, 1e-4)


def test_a_level_that_a_group_lacks_spoils_nothing_else():
    kinds = pd.Categorical(rng.choice(["mid", "low", "top"], 300), ["low", "mid", "top", "unused"])
    table = TABLE.assign(kind=kinds, key=np.arange(300) % 3)
    table = table[~table.key.eq(table.kind.map({"top": 1, "low": 2}).astype(float))]
    found = tables.posterior(table, "y", ["kind", "x"], FLAT, by="key", f_test="kind", **LEVEL)
    assert list(found)[1:4] == ["kind[mid]", "kind[top]", "x"] and not found.status.any()
    assert_array_equal(found.iloc[:, 1:5].isna(), [[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 1]])
    for key, group in table.assign(kind=table.kind.astype(str)).groupby("key"):
        full, null = (smf.ols(formula, group).fit() for formula in ("y ~ kind + x", "y ~ x"))
        wanted = [full.pvalues.x, full.compare_f_test(null)[1], full.rsquared]
        assert_allclose(found.loc[key, ["x_p_value", "f_p_value", "r2"]], wanted, 1e-7)
    with pytest.raises(ValueError, match="'name' has 3,000 levels"):
        tables.fit(pd.DataFrame({"name": np.arange(3000).astype(str), "y": 1.0}), "y", "name", FLAT)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_cube_is_tested_by_name_and_predicted(lazy, tmp_path):
    times = {"time": np.arange(36)}
    X = xr.Dataset({"t": ("time", np.arange(36) / 12), "season": ("time", list("abc") * 12)}, times)
    cube = xr.DataArray(np.random.default_rng(1).poisson(5, (36, 4)) * 1.0, times, ["time", "site"])
    model = {"likelihood": jm.Poisson(), "f_test": ["season"], "contrast": "intercept"} | LEVEL
    result = jm.xarray.posterior(X, cube.chunk(site=2) if lazy else cube, FLAT, dim="time", **model)
    found = jm.xarray.predict(result, X[["season", "t"]].isel(time=[4, 2]))
    assert (found.chunks is not None) == lazy
    exact = smf.poisson("y ~ t + season", X.to_dataframe().assign(y=cube[:, 3].values)).fit(disp=0)
    assert_allclose(found.isel(site=3), exact.predict()[[4, 2]], 1e-6)
    joint = exact.wald_test(np.eye(4)[1:3], scalar=True)
    wanted = [joint.pvalue, exact.tvalues.Intercept, np.mean(exact.resid_response**2) ** 0.5]
    assert_allclose(
        result[["f_p_value", "statistic", "rmse"]].isel(site=3).to_dataarray(), wanted, 1e-5
    )
    result.to_netcdf(tmp_path / "file.nc")
    assert_allclose(jm.xarray.predict(xr.load_dataset(tmp_path / "file.nc"), X)[:, [4, 2]], found)
