"""Dates, calendars and columns as people hold them, against NumPy and statsmodels."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.tseries.holiday import USFederalHolidayCalendar

import jaxmap as jm
import jaxmap.xarray
from jaxmap import tables
from jaxmap._labelled import spans

pytestmark = pytest.mark.filterwarnings("error")
FLAT, LEVEL, LAGS = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, jm.Sandwich(lags=3)
N, DAYS = 40, pd.bdate_range("2020-11-20", periods=40)
MONTHS = pd.date_range("2019-07", periods=N, freq="MS")
x, y = np.random.default_rng(0).normal(size=(2, N)).cumsum(1)
TABLE = pd.DataFrame({"x": x, "y": y})
SLOPES = [np.nan] * 4 + [np.polyfit(x[k : k + 5], y[k : k + 5], 1)[0] for k in range(N - 4)]
KEPT = ~np.isin(np.arange(N), [3, 10, 11, 12, 13, 14, 15, 16, 30, 31])


def slopes(table, **options):
    return tables.fit(table, "y", "x", FLAT, **{"window": 5} | options, **LEVEL)["x"].to_numpy()


def cube(table, **options):
    data = table.rename_axis("row").to_xarray()
    return jm.xarray.posterior(data.drop_vars("y"), data.y, FLAT, dim="row", **options, **LEVEL)


def generalised(rows, steps):
    cov = 0.7 ** abs(steps[:, None] - steps)
    return sm.GLS(rows.y, sm.add_constant(rows.x), cov).fit().params.x


def newey_west(kept):
    """The slope's standard error, where the other rows keep their place with a weight of 0."""
    exact = sm.OLS(y * kept, np.c_[x, np.ones(N)] * kept[:, None])
    std = exact.fit(cov_type="HAC", cov_kwds={"maxlags": 3}).bse[0]
    return std * np.sqrt(kept.sum() / (kept.sum() - 2))


FORMS = ["%m/%d/%y", "%d/%m/%y", "%d-%b-%y", "%b %d, %Y", "%Y%m%d", "%a %d.%m.%Y 1:30 PM"]
SPELT = {form: DAYS.strftime(form) for form in [*FORMS, " %Y-%m-%d %H:%M:%S UTC"]} | {
    "digits": DAYS.strftime("%Y%m%d").astype(int),
    "quarters": pd.period_range("2001", periods=N, freq="Q").astype(str),
    "categories": DAYS.strftime("%d %B %Y").astype("category"),
}


@pytest.mark.parametrize("spelling", SPELT)
def test_common_spellings_are_dates(spelling):
    table = TABLE.assign(settled=SPELT[spelling])[::-1]
    indexed = table.set_index("settled")
    for found in slopes(indexed), slopes(table, time="settled"), slopes(pl.from_pandas(table)):
        assert_allclose(found[::-1], SLOPES)
    with pytest.raises(ValueError, match="not in the order of their dates"):
        jm.rolling(indexed[["x"]], indexed.y, FLAT, 5)


UNCLEAR = {
    "either way round": MONTHS.strftime("%m/%d/%Y"),
    "only part of it.*'Total'": [*DAYS.strftime("%Y%m%d")[1:], "Total"],
    "Only part.*day first": [*DAYS.strftime("%d/%m/%Y")[1:], "01/31/2021"],
    "none of it.*'Jul-19'|'Oct-22'": MONTHS.strftime("%b-%y"),
    "none of it.*-W": MONTHS.strftime("%G-W%V"),
    "century": pd.date_range("1940-12-31", periods=N, freq="2YE")
    .strftime("%m/%d/%y")
    .insert(0, "12/31/21")[:N],
    "the year last": DAYS.strftime("%m%d%Y").astype(int),
    "year could be first or last": DAYS.strftime("%y/%m/%d"),
}


@pytest.mark.parametrize("message", UNCLEAR)
def test_unclear_dates_are_refused_everywhere(message):
    indexed = (table := TABLE.assign(settled=UNCLEAR[message])).set_index("settled")
    for call in (
        lambda: slopes(table),
        lambda: slopes(pa.table(table), time="settled"),
        lambda: cube(indexed, errors=LAGS),
        lambda: jm.fit(indexed[["x"]], indexed.y, FLAT, autocorrelation=0.5),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "columns",
    [
        {"traded": DAYS[::-1], "loaded": DAYS},
        {"open_time": -np.arange(N)},
        {"stamp": 1_600_000_000 - np.arange(N)},
        {"sheet": (DAYS[::-1] - pd.Timestamp("1899-12-30")).days},
        {"when": 2020 - np.arange(N) / 12},
        {"elapsed": DAYS[::-1] - DAYS[0]},
        {"week": np.arange(N) * 7 % N},
        {"year": 2020 + np.arange(N) // 10, "week": 10 - np.arange(N) % 10},
        {"Date": DAYS[np.arange(N) // 2], "Time": ["16:00", "9:30"] * 20},
    ],
    ids=" ".join,
)
def test_what_might_be_the_clock_is_not_passed_over(columns):
    with pytest.raises(ValueError, match="might be the times"):
        slopes(TABLE.assign(**columns))


def test_what_only_looks_like_a_clock_changes_nothing():
    rng = np.random.default_rng(1)
    table = TABLE.assign(month=MONTHS.month, wait_time=rng.random(N), price=rng.random(N) + 1999)
    table = table.assign(price=table.price.map("{:.2f}".format).str.replace(".", ","))
    table = table.assign(band=["10-20", "3M", "MAR", "1st"] * 10, code=["2020", "1001"] * 20)
    assert_allclose(slopes(table.assign(blob=b"\xff", cap=1e9 * (1 + table.wait_time))), SLOPES)
    assert_allclose(slopes(table.assign(date=DAYS, born=rng.permutation(MONTHS))), SLOPES)
    assert_allclose(
        slopes(table.assign(on=DAYS.repeat(2)[:N], Time=["9:30", "16:00"] * 20)), SLOPES
    )


def test_a_missing_date_hides_no_disorder():
    table = TABLE.assign(on=DAYS.where(np.arange(N) % 2 == 0))[::-1]
    with pytest.raises(ValueError, match="'on' has missing times"):
        slopes(table)
    blank_line = TABLE.assign(on=DAYS).reindex(range(N, -1, -1))
    assert_allclose(slopes(blank_line)[::-1], [*SLOPES, np.nan])


def test_month_starts_are_no_milliseconds():
    table = TABLE.assign(on=DAYS[0] + pd.to_timedelta(np.arange(N), "ms"))
    assert_allclose(slopes(table, window="5ms", min_rows=5), SLOPES)
    for option in "window", "halflife":
        with pytest.raises(ValueError, match="no fixed length"):
            slopes(table, **{"window": None, option: "5MS"})


def test_holidays_are_steps_but_no_rows_of_a_window():
    open_days = ~DAYS.isin(USFederalHolidayCalendar().holidays())
    table, steps = TABLE.assign(on=DAYS)[open_days], np.flatnonzero(open_days)
    wanted = [generalised(table[k : k + 20], steps[k : k + 20]) for k in range(len(table) - 19)]
    assert_allclose(slopes(table, window=20, autocorrelation=0.7), [np.nan] * 19 + wanted)


def test_each_group_has_its_own_calendar():
    calendars = {
        "days": pd.date_range("2020", periods=N),
        "hours": pd.date_range("2020", periods=N, freq="h"),
        "months": MONTHS + pd.offsets.BMonthEnd(),
        "weeks": pd.date_range("2020", periods=N, freq="W"),
        "working days": DAYS,
    }
    parts = [TABLE.assign(key=key, on=times)[KEPT] for key, times in calendars.items()]
    steps = np.array([0, 2, 5, 7, 12, 14, 17])  # no two are neighbours
    parts += [TABLE.assign(key="x", on=MONTHS).iloc[steps]]
    parts += [TABLE.assign(key="y", on=DAYS[0] + pd.to_timedelta(y**2, "D"))]
    with pytest.warns(jm.ConvergenceWarning, match="1 of 7 groups.*even steps"):
        found = slopes(pd.concat(parts), by="key", time="on", window=None, autocorrelation=0.7)
    wanted = [generalised(TABLE[KEPT], np.flatnonzero(KEPT))] * 5
    assert_allclose(found, [*wanted, generalised(TABLE.iloc[steps], steps), np.nan])


def test_a_weekend_is_one_step_but_days_that_are_missed_by_chance_are_not():
    def slope(times):
        rows = TABLE[: len(times)].assign(on=times)
        return slopes(rows, time="on", window=None, autocorrelation=0.7)

    serial = (DAYS - pd.Timestamp("1899-12-30")).days
    for times in serial, DAYS[:4], DAYS[:9].tz_localize("Asia/Tokyo"), DAYS + pd.Timedelta("3D"):
        assert_allclose(slope(times), generalised(TABLE[: len(times)], np.arange(len(times))))
    steps = np.array([0, 1, 2, 3, 6, 7, 9])  # from a Friday, with no Tuesday or Wednesday
    for times in steps, DAYS[0] + pd.to_timedelta(steps, "D"):
        assert_allclose(slope(times), generalised(TABLE[:7], steps))


@pytest.mark.parametrize("dtype", ["Int64", "float32", "Float64", "int32[pyarrow]", str])
def test_years_and_months_in_any_dtype(dtype):
    table = TABLE.assign(on=pd.array(MONTHS.year * 100 + MONTHS.month).astype(dtype))
    wanted = generalised(TABLE[KEPT], np.flatnonzero(KEPT))
    for rows in table[KEPT], table.assign(on=table.on.where(KEPT)):
        assert_allclose(slopes(rows, time="on", window=None, autocorrelation=0.7), wanted)


QUARTERS = pd.date_range("2001-04", periods=N, freq="QS")
PARTS = {"year quarter": QUARTERS, "year month": MONTHS, "year month day": DAYS}


@pytest.mark.parametrize("names", PARTS)
def test_a_date_may_come_in_parts(names):
    table = TABLE.assign(**{name: getattr(PARTS[names], name) for name in names.split()})[KEPT]
    for rows in table, table[::-1], table.set_index(names.split()).sample(frac=1, random_state=0):
        found = tables.posterior(rows, "y", "x", FLAT, errors=LAGS, **LEVEL)
        assert_allclose(found.x_std, newey_west(KEPT))


def test_lags_count_the_steps_that_are_skipped():
    table, wanted = TABLE.set_index(DAYS)[KEPT], newey_west(KEPT)
    assert_allclose(cube(table, errors=LAGS)["std"], wanted)
    # Beyond the lags, the length of a gap makes no difference.
    far = table.assign(on=np.flatnonzero(KEPT) + 10**12 * (table.index > DAYS[12]))
    for rows, more in (table, {}), (table, {"window": len(table)}), (far, {"time": "on"}):
        found = tables.posterior(rows, "y", "x", FLAT, errors=LAGS, **more, **LEVEL)
        assert_allclose(found.x_std.iloc[-1], wanted)


@pytest.mark.parametrize("model", [{"errors": LAGS}, {"autocorrelation": 0.5}], ids=" ".join)
def test_times_that_repeat_are_no_series(model):
    panel = TABLE.assign(year=2000 + np.arange(N) // 4, firm=np.arange(N) % 4)
    indexed = panel.set_index(["firm", "year"])
    for call in (
        lambda: tables.posterior(panel, "y", "x", FLAT, **model),
        lambda: tables.posterior(panel.sort_values("firm"), "y", "x", FLAT, **model),
        lambda: cube(indexed.droplevel("firm"), **model),
        lambda: jm.posterior(indexed[["x"]], indexed.y, FLAT, **model),
    ):
        with pytest.raises(ValueError, match=r"repeats some.* in by.*(clusters|groups)="):
            call()


@pytest.mark.parametrize("form", ["{:.1f}", "{:,.2f} €", "${:,.0f}", "{:.1%}", "{:.0f}"])
def test_numbers_in_text_are_no_categories(form):
    text = [form.format(value).replace(".", ",") for value in 1000 * x[1:]] + ["n/a"]
    table = TABLE.assign(z=text)
    for call in (
        lambda: tables.fit(table, "y", ["x", "z"], FLAT),
        lambda: tables.fit(pl.from_pandas(table), "z", "x", FLAT),
        lambda: cube(table),
    ):
        with pytest.raises(ValueError, match=r"'z'.* seems to hold numbers"):
            call()


@pytest.mark.parametrize("levels", [["1", "2", "X"], pd.Categorical(["0,5", "1,0", "1,5"])])
def test_codes_and_declared_categories_are_levels(levels):
    table = TABLE.assign(z=pd.Series(levels).iloc[np.arange(N) % 3].array)
    found = tables.fit(table, "y", "z", FLAT)
    assert_allclose(found.iloc[0, :3], table.groupby("z", observed=True).y.mean())


@pytest.mark.parametrize("dtype", [str, "category"])
def test_arrow_views_and_dictionaries(dtype):
    table = TABLE.assign(key=["a", "b"] * 20, kind=list("uvwvu") * 8, on=DAYS.astype(str))[::-1]
    text = table.astype(dict.fromkeys(["key", "kind", "on"], dtype))
    views = pa.table(pl.from_pandas(text))
    stored = pd.read_parquet(io.BytesIO(text.to_parquet()), dtype_backend="pyarrow")
    model = {"by": "key", "errors": jm.Sandwich("kind"), "window": 12, "min_rows": 10} | LEVEL
    wanted = tables.posterior(table, "y", "x", FLAT, **model)
    for rows in views, views.to_pandas(types_mapper=pd.ArrowDtype), stored:
        assert_allclose(tables.posterior(rows, "y", "x", FLAT, **model)["x_std"], wanted.x_std)
        found = tables.fit(rows, "y", "kind", FLAT, by="key")
        means = table[table.kind == "v"].groupby("key").y.mean()
        assert_allclose(found["kind[v]"], means[np.asarray(found["key"], str)])


def test_windows_of_many_levels_are_gathered_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(spans, "_ENTRIES_AT_ONCE", 2**17)
    table = pd.DataFrame({"kind": (np.arange(1000) % 40).astype(str), "y": np.arange(1000.0)})
    tracemalloc.start()
    found = tables.fit(table, "y", "kind", FLAT, window=80)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 80 * 40 * 8 / 2
    assert_allclose(found["kind[0]"][80::40], np.arange(80, 1000, 40) - 20)


def test_two_groupings_are_no_batch():
    firm, year = np.arange(N) % 8, np.arange(N) // 8
    table, X = TABLE.assign(firm=firm, year=year), x[:, None]
    data = table.to_xarray().set_coords(["firm", "year"])
    for model in (
        lambda z: {"errors": jm.Sandwich(z)},
        lambda z: {"random_effect": jm.RandomEffect(groups=z)},
    ):
        for both in [firm, year], (table.firm, table.year), table[["firm", "year"]]:
            with pytest.raises(ValueError, match="two-way"):
                jm.posterior(X, y, FLAT, **model(both))
        for both in ["firm", "year"], [data.firm, data.year]:
            with pytest.raises(ValueError, match="two-way"):
                tables.posterior(table, "y", "x", FLAT, **model(both))
            with pytest.raises(ValueError, match="two-way"):
                jm.xarray.posterior(data.x, data.y, FLAT, dim="index", **model(both))
    batch = jm.posterior(X, y, FLAT, errors=jm.Sandwich(np.stack([firm, year])))
    wanted = [
        sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": k}).bse for k in (firm, year)
    ]
    assert_allclose(batch.std, wanted, 1e-6)
