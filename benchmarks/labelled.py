"""Time cubes, groups and rolling windows beside xarray, polars-ols and statsmodels."""

from typing import Any

import numpy as np
import polars as pl
import polars_ols  # noqa: F401 (it adds `least_squares` to expressions)
import xarray as xr
from statsmodels.regression.rolling import RollingOLS

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from benchmarks.races import Race, Rival, main

FLAT = jm.Gaussian(scale=np.inf)
FEATURES = ["a", "b", "c", "d"]
TARGET: Any = pl.col("y")
WINDOW = 250


def trends(tiny: bool) -> Race:
    side, rng, years = 8 if tiny else 400, np.random.default_rng(0), np.arange(240) / 12
    values = rng.standard_normal((240, side, side), np.float32) + np.float32(years[:, None, None])
    values[rng.random(values.shape, np.float32) < 0.1] = np.nan
    y = xr.DataArray(values, {"time": years}, ("time", "lat", "lon"))
    return Race(
        f"trends, {side} × {side} pixels × 240 months, a tenth missing",
        lambda: jm.xarray.fit(y.time, y, FLAT, dim="time", fit_intercept=True).coef.values.ravel(),
        [
            Rival(
                "DataArray.polyfit",
                lambda: y.polyfit("time", 1).polyfit_coefficients.values[0].ravel(),
            )
        ],
    )


def _table(lengths: np.ndarray, shuffled: bool) -> pl.DataFrame:
    rng, keys = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    X = rng.normal(size=(len(FEATURES), len(keys)))
    columns = {
        "key": rng.permutation(keys) if shuffled else keys,
        "y": X.sum(0) + rng.normal(size=len(keys)),
    }
    return pl.DataFrame(columns | dict(zip(FEATURES, X, strict=True)))


def _coefficients(table: pl.DataFrame) -> np.ndarray:
    return table.unnest("coefficients").select(FEATURES).to_numpy()


def _groups(tiny: bool, shuffled: bool) -> Race:
    count = 100 if tiny else 100_000
    lengths = 10 + np.random.default_rng(0).lognormal(3.2, 1, count).astype(int)
    table = _table(lengths, shuffled)
    fits = TARGET.least_squares.ols(*FEATURES, add_intercept=True, mode="coefficients")
    return Race(
        f"{count:,} groups, {len(table):,} rows {'shuffled' if shuffled else 'in order'}",
        lambda: jm.tables.fit(table, "y", FEATURES, FLAT, by="key", fit_intercept=True)[
            FEATURES
        ].to_numpy(),
        [Rival("polars-ols", lambda: _coefficients(table.group_by("key").agg(fits).sort("key")))],
    )


def ordered_groups(tiny: bool) -> Race:
    return _groups(tiny, shuffled=False)


def shuffled_groups(tiny: bool) -> Race:
    return _groups(tiny, shuffled=True)


def _windows(table: pl.DataFrame, by: str | None) -> tuple[Any, Rival]:
    shared = {"window_size": WINDOW, "min_periods": WINDOW, "add_intercept": True}
    fits = TARGET.least_squares.rolling_ols(*FEATURES, mode="coefficients", **shared)
    options = {"by": by, "window": WINDOW, "min_rows": WINDOW, "fit_intercept": True}

    def ours() -> np.ndarray:
        return jm.tables.fit(table, "y", FEATURES, FLAT, **options)[FEATURES].to_numpy()  # type: ignore[arg-type]

    return ours, Rival(
        "polars-ols", lambda: _coefficients(table.select(fits.over(by) if by else fits))
    )


def one_series(tiny: bool) -> Race:
    n = 1000 if tiny else 1_000_000
    table, part = _table(np.array([n]), shuffled=False), n // (1 if tiny else 10)
    X, y = np.c_[table[FEATURES].to_numpy(), np.ones(n)][:part], table["y"].to_numpy()[:part]
    ours, rival = _windows(table, None)
    statsmodels = Rival(
        "RollingOLS",
        lambda: RollingOLS(y, X, WINDOW).fit(params_only=True).params[:, :-1],
        part / n,
    )
    return Race(f"windows of {WINDOW} in {n:,} rows", ours, [rival, statsmodels])


def many_series(tiny: bool) -> Race:
    count = 3 if tiny else 1000
    ours, rival = _windows(_table(np.full(count, 2500), shuffled=True), "key")
    return Race(f"windows of {WINDOW} in {count:,} interleaved series of 2,500 rows", ours, [rival])


if __name__ == "__main__":
    main("labelled", __doc__, trends, ordered_groups, shuffled_groups, one_series, many_series)
