"""Cubes, groups and rolling windows, beside xarray and polars-ds."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import statsmodels.api as sm
import xarray as xr

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, matches

FEATURES = ["a", "b", "c", "d"]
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


def _coefficients(lists: pl.Series) -> np.ndarray:
    """polars-ds gives a list for each fit, which ends with the intercept."""
    return np.stack([lists.list.get(k, null_on_oob=True) for k in range(len(FEATURES))], 1)


def groups(shuffled: bool, tiny: bool) -> Job:
    count = 10 if tiny else 100_000
    table = _table(10 + np.random.default_rng(0).lognormal(3.2, 1, count).astype(int), shuffled)

    def polars_ds(table: pl.DataFrame) -> np.ndarray:
        from polars_ds import lin_reg

        fits = table.group_by("key").agg(coef=lin_reg(*FEATURES, target="y", add_bias=True))
        return _coefficients(fits.sort("key")["coef"])

    return Job(
        f"{count:,} uneven groups, {len(table):,} rows",
        shared={"table": table},
        ours=Solver("jaxmap", partial(_with_jaxmap, by="key")),
        peers=[Solver("polars-ds", polars_ds, needs="polars_ds")],
        check=matches(lambda k: _least_squares(table.filter(key=k))),
    )


def windows(series: int, length: int, tiny: bool) -> Job:
    series, length = (min(series, 3), 2 * WINDOW) if tiny else (series, length)
    table, by = _table(np.full(series, length), shuffled=series > 1), "key" if series > 1 else None

    def polars_ds(table: pl.DataFrame) -> np.ndarray:
        from polars_ds import rolling_lin_reg

        fits = rolling_lin_reg(*FEATURES, target="y", window_size=WINDOW, add_bias=True)
        return _coefficients(
            table.select(fits.over(by) if by else fits).to_series().struct["coeffs"]
        )

    def exact(k: int) -> np.ndarray:
        rows = table.head(k + 1).filter(key=table["key"][k]).tail(WINDOW)
        return _least_squares(rows) if len(rows) == WINDOW else np.full(len(FEATURES), np.nan)

    return Job(
        f"windows of {WINDOW} in {series:,} × {length:,} rows",
        each={"table": table},
        ours=Solver("jaxmap", partial(_with_jaxmap, by=by, window=WINDOW)),
        peers=[Solver("polars-ds", polars_ds, needs="polars_ds")],
        check=matches(exact),
    )


def errors_of_windows(tiny: bool) -> Job:
    """Rolling slopes with their standard errors, beside the slopes alone."""
    job = windows(100, 1660, tiny)
    options: dict[str, Any] = {"by": "key", "window": WINDOW, "fit_intercept": True}
    errors, table = [f"{name}_std" for name in FEATURES], job.each["table"]

    def with_errors(table: pl.DataFrame) -> np.ndarray:
        return jm.tables.posterior(table, "y", FEATURES, FLAT, **options)[errors].to_numpy()

    def exact(k: int) -> np.ndarray:
        rows = table.head(k + 1).filter(key=table["key"][k]).tail(WINDOW)
        if len(rows) < WINDOW:
            return np.full(len(FEATURES), np.nan)
        X = _design(rows)
        variance = np.linalg.lstsq(X, rows["y"].to_numpy())[1] / (WINDOW - X.shape[1])
        return np.sqrt(variance * np.diag(np.linalg.inv(X.T @ X)))[:-1]

    fit = replace(job.ours, method="`tables.fit`", baseline=True)
    return replace(job, ours=Solver("jaxmap", with_errors), peers=[fit], check=matches(exact))


def newey_west_windows(tiny: bool) -> Job:
    """Rolling slopes with Newey and West's errors and tests, beside plain ones."""
    job, options = errors_of_windows(tiny), {"by": "key", "window": WINDOW, "fit_intercept": True}
    table, kind = job.each["table"], {"maxlags": 5, "use_correction": True}

    def with_errors(table: pl.DataFrame) -> np.ndarray:
        model: dict[str, Any] = options | {"errors": jm.Sandwich(lags=5)}
        found = jm.tables.posterior(table, "y", FEATURES, FLAT, **model)
        return found[[f"{name}_std" for name in FEATURES]].to_numpy()

    def exact(k: int) -> np.ndarray:
        rows = table.head(k + 1).filter(key=table["key"][k]).tail(WINDOW)
        if len(rows) < WINDOW:
            return np.full(len(FEATURES), np.nan)
        return (
            sm.OLS(rows["y"].to_numpy(), _design(rows)).fit(cov_type="HAC", cov_kwds=kind).bse[:-1]
        )

    plain = replace(job.ours, method="plain errors", baseline=True)
    return replace(job, ours=Solver("jaxmap", with_errors), peers=[plain], check=matches(exact))


JOBS = {
    "trends": trends,
    "ordered-groups": partial(groups, False),
    "shuffled-groups": partial(groups, True),
    "one-series": partial(windows, 1, 1_000_000),
    "interleaved-series": partial(windows, 1000, 2500),
    "errors-of-windows": errors_of_windows,
    "newey-west-windows": newey_west_windows,
}
