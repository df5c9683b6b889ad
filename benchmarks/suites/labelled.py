"""Cubes, groups and rolling windows, beside xarray, polars-ols and statsmodels."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
import xarray as xr
from statsmodels.regression.rolling import RollingOLS

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, matches

FEATURES = ["a", "b", "c", "d"]
TARGET: Any = pl.col("y")  # polars-ols adds `least_squares` to expressions
WINDOW = 250


def trends(tiny: bool) -> Job:
    side, rng, years = 8 if tiny else 400, np.random.default_rng(0), np.arange(240) / 12
    values = rng.standard_normal((240, side, side), np.float32) + np.float32(years[:, None, None])
    values[rng.random(values.shape, np.float32) < 0.1] = np.nan

    def with_jaxmap(y: xr.DataArray) -> np.ndarray:
        return jm.xarray.fit(y.time, y, FLAT, dim="time", fit_intercept=True).coef.values.ravel()

    def polyfit(y: xr.DataArray) -> np.ndarray:
        return y.polyfit("time", 1).polyfit_coefficients.values[0].ravel()

    def slope(k: int) -> float:
        series = values[:, k // side, k % side]
        return np.polyfit(years[np.isfinite(series)], series[np.isfinite(series)], 1)[0]

    return Job(
        f"{side} × {side} pixels × 240 months, a tenth missing",
        shared={"y": xr.DataArray(values, {"time": years}, ("time", "lat", "lon"))},
        ours=Solver("jaxmap", with_jaxmap),
        peers=[Solver("xarray", polyfit, "polyfit")],
        check=matches(slope),
    )


def _table(lengths: np.ndarray, shuffled: bool) -> pl.DataFrame:
    rng, keys = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    X = rng.normal(size=(len(FEATURES), len(keys)))
    columns = {
        "key": rng.permutation(keys) if shuffled else keys,
        "y": X.sum(0) + rng.normal(size=len(keys)),
    }
    return pl.DataFrame(columns | dict(zip(FEATURES, X, strict=True)))


def _design(rows: pl.DataFrame) -> np.ndarray:
    return np.c_[rows[FEATURES].to_numpy(), np.ones(len(rows))]


def _least_squares(rows: pl.DataFrame) -> np.ndarray:
    return np.linalg.lstsq(_design(rows), rows["y"].to_numpy())[0][:-1]


def _with_jaxmap(table: pl.DataFrame, **options: Any) -> np.ndarray:
    fits = jm.tables.fit(table, "y", FEATURES, FLAT, fit_intercept=True, **options)
    return fits[FEATURES].to_numpy()


def _coefficients(table: pl.DataFrame) -> np.ndarray:
    return table.unnest("coefficients").select(FEATURES).to_numpy()


def groups(shuffled: bool, tiny: bool) -> Job:
    count = 10 if tiny else 100_000
    table = _table(10 + np.random.default_rng(0).lognormal(3.2, 1, count).astype(int), shuffled)

    def polars_ols(table: pl.DataFrame) -> np.ndarray:
        fits = TARGET.least_squares.ols(*FEATURES, add_intercept=True, mode="coefficients")
        return _coefficients(table.group_by("key").agg(fits).sort("key"))

    return Job(
        f"{count:,} uneven groups, {len(table):,} rows",
        shared={"table": table},
        ours=Solver("jaxmap", partial(_with_jaxmap, by="key")),
        peers=[Solver("polars-ols", polars_ols, needs="polars_ols")],
        check=matches(lambda k: _least_squares(table.filter(key=k))),
    )


def windows(series: int, length: int, tiny: bool) -> Job:
    series, length = (min(series, 3), 2 * WINDOW) if tiny else (series, length)
    table, by = _table(np.full(series, length), shuffled=series > 1), "key" if series > 1 else None

    def polars_ols(table: pl.DataFrame) -> np.ndarray:
        options = {"window_size": WINDOW, "min_periods": WINDOW, "add_intercept": True}
        fits = TARGET.least_squares.rolling_ols(*FEATURES, mode="coefficients", **options)
        return _coefficients(table.select(fits.over(by) if by else fits))

    def statsmodels(table: pl.DataFrame) -> np.ndarray:
        model = RollingOLS(table["y"].to_numpy(), _design(table), WINDOW)
        return model.fit(params_only=True).params[:, :-1]

    def exact(k: int) -> np.ndarray:
        rows = table.head(k + 1).filter(key=table["key"][k]).tail(WINDOW)
        return _least_squares(rows) if len(rows) == WINDOW else np.full(len(FEATURES), np.nan)

    return Job(
        f"windows of {WINDOW} in {series:,} × {length:,} rows",
        each={"table": table},
        ours=Solver("jaxmap", partial(_with_jaxmap, by=by, window=WINDOW, min_rows=WINDOW)),
        peers=[
            Solver("polars-ols", polars_ols, needs="polars_ols"),
            *([] if by else [Solver("statsmodels", statsmodels, "RollingOLS", sample=100_000)]),
        ],
        check=matches(exact),
    )


JOBS = {
    "trends": trends,
    "ordered-groups": partial(groups, False),
    "shuffled-groups": partial(groups, True),
    "one-series": partial(windows, 1, 1_000_000),
    "interleaved-series": partial(windows, 1000, 2500),
}
