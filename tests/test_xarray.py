"""Cubes by dimension name, in memory and through Dask, beside NumPy and statsmodels."""

import os
import signal

import dask
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from calls import one_warning
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm
import jaxmap.xarray as jx
from jaxmap._labelled import request

FLAT = jm.Gaussian(scale=np.inf)
LINE = {"dim": "time", "fit_intercept": True, "min_rows": 6}
pytestmark = pytest.mark.filterwarnings("error::jaxmap.ConvergenceWarning")


def cube(dtype=np.float32, gaps=0.2):
    rng, times = np.random.default_rng(0), pd.date_range("2001", periods=24, freq="MS")
    terms = {"time": times, "term": ["trend", "wave"]}
    X = xr.DataArray(dtype(np.c_[np.arange(24) / 8, np.sin(np.arange(24))]), terms)
    coords = {"lat": ("lat", np.arange(5.0), {"units": "degrees_north"}), "lon": list("abcdefg")}
    coords |= {"time": times, "height": 2.0, "area": (("lat", "lon"), rng.random((5, 7)))}
    y = xr.DataArray(dtype(rng.normal(3, 1, (5, 24, 7))), coords, ("lat", "time", "lon"))
    y = y.where(rng.random(y.shape) >= gaps)
    y[0, :, 0] = y[1, 5:, 1] = np.nan
    return X, y


def pixels(X, y, min_rows=6):
    for lat, lon in np.ndindex(y.sizes["lat"], y.sizes["lon"]):
        at = {"lat": lat, "lon": lon}
        rows = np.float64(X.isel(at, missing_dims="ignore").transpose("time", ...))
        values = np.float64(y.isel(at))
        kept = ~np.isnan(values + rows.sum(1))
        if kept.sum() >= min_rows:
            yield at, kept, np.c_[rows, np.ones(len(rows))][kept], values[kept]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cube_with_gaps_agrees_with_least_squares(dtype):
    X, y = cube(dtype)
    result = jx.fit(X, y, FLAT, **LINE)
    assert result.coef.dims == ("lat", "lon", "term") and result.coef.dtype == dtype
    assert not jax.config.jax_enable_x64
    assert_array_equal(result.num_rows, y.count("time"))
    for at, _, rows, values in pixels(X, y):
        found = np.r_[result.coef[at], result.intercept[at]]
        assert_allclose(found, np.linalg.lstsq(rows, values)[0], atol=300 * np.finfo(dtype).eps)
    few = y.count("time") < 6
    assert_array_equal(result.status, few * jm.Status.INVALID_INPUT)
    assert_array_equal(result.coef.isnull().all("term") & result.intercept.isnull(), few)
    assert set(result.coords) == {"lat", "lon", "term", "height", "area"}
    assert result.lat.attrs == {"units": "degrees_north"}


def test_arguments_are_matched_by_name_and_by_label():
    (X, y), rng = cube(), np.random.default_rng(1)
    X = (X + 0.1 * xr.DataArray(rng.random(7), [y.lon])).astype(np.float32)
    weights = xr.DataArray(rng.random((24, 5)) + 0.5, [y.time, y.lat])
    scale = xr.DataArray(rng.random((2, 7, 3)) + 0.1, [X.term, y.lon, ("sweep", [7, 8, 9])])
    noise = xr.DataArray([0.5, 1, 2], [scale.sweep])

    def shuffled(x):
        return x.isel({d: rng.permutation(n) for d, n in x.sizes.items()}).T

    late = shuffled(X.isel(time=slice(2, None))).sortby("term")
    model = {"sample_weight": shuffled(weights), "noise_scale": shuffled(noise)}
    result = jx.fit(late, y, jm.Gaussian(0.0, shuffled(scale)), **LINE, **model).sortby("sweep")
    for at, kept, rows, values in pixels(X.where(X.time >= X.time[2]), y):
        weighted = rows.T * weights.values[kept, at["lat"]]
        for k in range(3):
            ridge = np.diag(np.r_[(noise.values[k] / scale.values[:, at["lon"], k]) ** 2, 0])
            wanted = np.linalg.solve(weighted @ rows + ridge, weighted @ values)
            assert_allclose(result.coef[at | {"sweep": k}], wanted[:2], atol=2e-5)


def test_a_covariance_and_a_dataset_of_features():
    X, y = cube(gaps=0)
    cov = np.array([[0.02, 0.01], [0.01, 0.5]])
    labelled = xr.DataArray(cov, {"feature": X.term.values, "other": X.term.values})
    prior = jm.Gaussian(cov=labelled.isel(other=[1, 0]))
    result = jx.fit(X.to_dataset("term"), y, prior, dim="time")
    for at, _, rows, values in pixels(X, y):
        rows = rows[:, :2]
        wanted = np.linalg.solve(rows.T @ rows + np.linalg.inv(cov), rows.T @ values)
        assert_allclose(result.coef[at], wanted, atol=1e-5)


def test_datasets_with_the_same_gaps_share_their_weights(monkeypatch):
    (X, y), shapes = cube(gaps=0), []
    y[1, :, 1] = y[:, 3] = np.nan

    def answer(call):
        shapes.append(call.data.sample_weight.size)
        return call.goal.answer(call)

    monkeypatch.setattr(request.Call, "answer", answer)
    result = jx.fit(X, y, FLAT, **LINE)
    assert shapes == [24]
    assert_array_equal(result.num_rows, y.count("time"))
    assert_array_equal(result.coef.isnull().any("term"), y.count("time") == 0)


def test_tests_agree_with_statsmodels():
    X, y = cube()
    each = jx.posterior(X, y, FLAT, **LINE)
    contrast = xr.DataArray([[-1, 1]], {"question": ["gap"], "term": ["wave", "trend"]})
    joint = jx.posterior(X, y, FLAT, contrast=contrast, **LINE).sel(question="gap")
    for at, _, rows, values in pixels(X, y):
        wanted = sm.OLS(values, rows).fit()
        assert_allclose(np.r_[each["std"][at], each.intercept_std[at]], wanted.bse, rtol=1e-4)
        assert_allclose(each.p_value[at], wanted.pvalues[:2], rtol=1e-3)
        assert_allclose(joint.statistic[at], wanted.t_test([1, -1, 0]).tvalue.item(), atol=1e-4)
    assert each.p_value[1, 1].isnull().all()


def test_tuning_chooses_the_least_held_out_error():
    X, y = cube()
    scales, folds = np.array([0.01, 0.3, 10]), xr.DataArray(np.arange(24) % 3, [y.time])
    search = {"criterion": "cv", "scales": scales, "folds": folds[::-1], "noise_scale": 1.0}
    result = jx.tune(X, y, jm.Gaussian(), **LINE, **search)
    for at, kept, rows, values in pixels(X, y):
        errors = np.zeros(3)
        for k, fold in np.ndindex(3, 3):
            used = folds.values[kept] != fold
            hessian = rows[used].T @ rows[used] + np.diag([1, 1, 0]) / scales[k] ** 2
            coef = np.linalg.solve(hessian, rows[used].T @ values[used])
            errors[k] += np.sum((values - rows @ coef)[~used] ** 2) / len(values)
        assert_allclose(
            [result.score[at], result.scale[at]], [errors.min(), scales[errors.argmin()]], 1e-4
        )


def test_other_failures_are_warned_of():
    X, y = cube()
    y[2, :, 2] = np.inf
    with one_warning(jm.ConvergenceWarning, r"1 INVALID_INPUT .*\[2, 2\]"):
        jx.fit(X, y, FLAT, **LINE)


@pytest.mark.parametrize("entry", [jx.fit, jx.posterior, jx.tune])
def test_a_lazy_cube_gives_the_same_from_one_shape(entry, monkeypatch):
    (X, y), shapes, weigh = cube(), [], request.weigh_gaps
    prior = jm.Gaussian(scale=xr.DataArray(np.linspace(1, 2, 7), [y.lon]))
    wanted = entry(X, y, prior, **LINE)
    monkeypatch.setattr(
        request, "weigh_gaps", lambda a, k: shapes.append(a["y"].shape) or weigh(a, k)
    )
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        lazy = entry(X.chunk(time=5), y.chunk(lat=2, lon=3), prior, **LINE)
    assert all(x.chunks[:2] == ((2, 2, 1), (3, 3, 1)) for x in lazy.values())
    xr.testing.assert_allclose(lazy.compute(), wanted, rtol=1e-3, atol=1e-5)
    assert shapes == [(24,)] + [(2, 3, 24)] * 9  # one dataset gives the outline


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
def test_a_store_goes_to_a_store(tmp_path):
    X, y = cube()
    y.chunk(time=1).to_dataset(name="y").to_zarr(tmp_path / "in")
    stored, wanted = xr.open_zarr(tmp_path / "in").y, jx.tune(X, y, jm.Gaussian(), **LINE)
    jx.tune(X, stored, jm.Gaussian(), **LINE).to_zarr(tmp_path / "out")
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "out"), wanted)
    wanted.to_netcdf(tmp_path / "out.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), wanted)


@pytest.mark.slow
def test_a_cluster_survives_the_death_of_a_worker(tmp_path):
    X, y = cube(np.float64)
    marker = tmp_path / "killed"

    def read(chunk, block_id=None):
        if block_id[0] == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    lazy = y.chunk(lat=1, lon=4)
    lazy = lazy.copy(data=lazy.data.map_blocks(read, meta=lazy.data._meta))
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster):
        result = jx.fit(X, lazy, FLAT, **LINE).compute()
    assert marker.exists()
    xr.testing.assert_allclose(result, jx.fit(X, y, FLAT, **LINE), atol=1e-12)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: {"dim": "day"}, "has the dimensions"),
        (lambda X, y: {"X": X.values}, "must be an xarray"),
        (lambda X, y: {"X": X.expand_dims(more=2)}, "one dimension that y lacks"),
        (lambda X, y: {"X": y.time}, "Subtract an origin"),
        (lambda X, y: {"X": xr.Dataset({"when": y.time})}, "'when'"),
        (lambda X, y: {"X": X.assign_coords(time=np.arange(24))}, "lacks labels"),
        (lambda X, y: {"X": X[1:], "y": y[:, :-1]}, "others that y lacks.*xarray.align"),
        (lambda X, y: {"y": y.assign_attrs(scale_factor=0.1)}, "scale_factor"),
        (lambda X, y: {"X": X.drop_vars("time")[1:]}, "no coordinates"),
        (lambda X, y: {"noise_scale": y.area[1:]}, "lacks labels"),
        (lambda X, y: {"noise_scale": y}, "cannot vary along 'time'"),
        (lambda X, y: {"noise_scale": np.ones((5, 7))}, "as a DataArray"),
        (lambda X, y: {"y": y.rename(area="status")}, "Rename it"),
        (lambda X, y: {"y": y.rename(lon="coef")}, "Rename it"),
        (lambda X, y: {"y": y[:, :0]}, "length 0"),
        (lambda X, y: {"y": y.to_dataset(name="y")}, "one variable"),
        (lambda X, y: {"sample_weight": X[::-1, 0].to_pandas()}, "different orders"),
        (lambda X, y: {"prior": jm.Gaussian(0, X[1, ::-1].to_pandas())}, "different orders"),
        (lambda X, y: {"prior": jm.GroupLaplace(X[0, ::-1] * 0 + [0, 1])}, "different orders"),
        (lambda X, y: {"fit_intercpt": True}, "fit_intercpt"),
    ],
)
def test_what_makes_no_sense_is_refused_at_once(change, message, lazy):
    X, y = cube()
    y = y.chunk(lat=2) if lazy else y
    with pytest.raises((TypeError, ValueError), match=message):
        jx.fit(**{"X": X, "y": y, "prior": FLAT} | LINE | change(X, y))


def test_a_series_of_contrasts_or_groups_must_be_in_order():
    (X, y), backwards = cube(), pd.Series({"wave": 0, "trend": 1})
    with pytest.raises(ValueError, match="different orders"):
        jx.posterior(X, y, FLAT, contrast=backwards, **LINE)
    with pytest.raises(ValueError, match="different orders"):
        jx.tune(X, y, jm.Gaussian(), groups=backwards, **LINE)
    result = jx.posterior(X, y, FLAT, contrast=backwards[::-1], **LINE)
    assert_allclose(result.effect, result["mean"].sel(term="trend"), rtol=1e-6)


def test_a_lazy_cube_may_have_no_datasets():
    X, y = cube()
    assert jx.fit(X, y[:0].chunk(), FLAT, **LINE).coef.shape == (0, 7, 2)


def series(times):
    """A design, and two pixels with noise that is correlated, on 40 times."""
    steps = np.arange(40.0)
    values = 0.5 * steps + np.random.default_rng(0).normal(size=(2, 40)).cumsum(1)
    return xr.DataArray(steps, [("time", times)]), xr.DataArray(
        values, [("site", [0, 1]), ("time", times)]
    )


def generalised(y, kept, rho, weights=1.0):
    """The slopes of least squares for the rows that are kept, with their exact covariance."""
    steps, roots = np.flatnonzero(kept), np.sqrt(weights * np.ones(40))[kept]
    cov = rho ** np.abs(steps[:, None] - steps) / np.outer(roots, roots)
    return [sm.GLS(x[kept], sm.add_constant(steps), cov).fit().params[1] for x in y.values]


MONTHS = pd.date_range("2001", periods=40, freq="MS")
CLOCKS = {
    "numbers": np.arange(40) * 3,
    "years": 2000 + np.arange(40) / 12,
    "months": MONTHS,
    "periods": MONTHS.to_period(),
    "text": MONTHS.strftime("%Y-%m"),
    "day first": MONTHS.strftime("15/%m/%Y"),
    "digits": MONTHS.year * 100 + MONTHS.month,
    "working days": pd.bdate_range("2021-03-01", periods=40, tz="Europe/London"),
    "model days": xr.date_range("2001-02-20", periods=40, calendar="360_day", use_cftime=True),
}
KEPT = ~np.isin(np.arange(40), [3, 10, 11, 12, 13, 14, 15, 16, 30, 31])


@pytest.mark.parametrize("clock", CLOCKS)
def test_autocorrelation_follows_the_times(clock):
    (X, y), rows = series(CLOCKS[clock]), np.random.default_rng(0).permutation(KEPT.nonzero()[0])
    for design, cube in (X, y[:, rows]), (X[rows], y[:, rows]), (X[KEPT], y[:, ::-1].chunk(site=1)):
        result = jx.fit(design, cube, FLAT, autocorrelation=0.8, **LINE)
        assert_allclose(result.coef[:, 0], generalised(y, KEPT, 0.8), 1e-9)
        assert_array_equal(result.num_rows, KEPT.sum())


def test_an_estimate_and_plain_weights_follow_the_times():
    (X, y), rng = series(MONTHS), np.random.default_rng(0)
    rows, weights = rng.permutation(KEPT.nonzero()[0]), rng.random(40) + 0.5
    unindexed = [x.isel(time=rows).drop_indexes("time") for x in (X, y)]
    result = jx.fit(*unindexed, FLAT, autocorrelation=0.8, sample_weight=weights[rows], **LINE)
    assert_allclose(result.coef[:, 0], generalised(y, KEPT, 0.8, weights), 1e-9)
    model = LINE | {"autocorrelation": "estimate"}
    wanted = jx.posterior(X, y.where(X.copy(data=KEPT)), FLAT, **model)
    xr.testing.assert_allclose(jx.posterior(X, y[:, rows], FLAT, **model), wanted)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (np.arange(40) // 2, "repeats"),
        (MONTHS.insert(3, pd.NaT)[:40], "lacks times"),
        (np.random.default_rng(0).random(40), "even steps"),
        (np.r_[:39, 10**9], "even steps"),
    ],
)
def test_times_with_no_steps_are_refused(times, message):
    with pytest.raises(ValueError, match=message):
        jx.fit(*series(times), FLAT, autocorrelation=0.8, **LINE)


def test_labels_that_are_no_times_must_agree_on_the_order():
    X, y = series([f"scan {k}" for k in range(40)])
    result = jx.fit(X, y, FLAT, autocorrelation=0.8, **LINE)
    assert_allclose(result.coef[:, 0], generalised(y, np.ones(40, bool), 0.8), 1e-9)
    with pytest.raises(ValueError, match="holds no times"):
        jx.fit(X, y[:, KEPT], FLAT, autocorrelation=0.8, **LINE)


def test_labels_that_differ_by_rounding_are_the_same():
    X, y = series(years := CLOCKS["years"])
    for times in (np.arange(2000, 2004, 1 / 12)[:40], np.float32(years)):
        result = jx.fit(X.assign_coords(time=times)[::-1], y, FLAT, **LINE)
        assert_allclose(result.coef[:, 0], np.polyfit(X, y.T, 1)[0])
    with pytest.raises(ValueError, match="assign_coords"):
        jx.fit(X.assign_coords(time=years.round(2)), y, FLAT, **LINE)


def test_labels_are_matched_though_y_has_none():
    X, y = series(MONTHS)
    result = jx.fit(X, y.drop_vars("time"), FLAT, sample_weight=(X + 1)[::-1], **LINE)
    assert_allclose(result.coef[:, 0], np.polyfit(X, y.T, 1, w=np.sqrt(X.values + 1))[0])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("i2", {"_FillValue": -9999}),
        ("f4", {"missing_value": np.float64(1e20), "scale_factor": 1.0}),
        ("i2", {"_FillValue": -1, "scale_factor": 0.25, "add_offset": 7.0}),
    ],
)
def test_an_undecoded_cube_is_decoded(dtype, attrs, lazy):
    X, y = series(MONTHS)
    counts, kept = (abs(y) * 10).round(), X.copy(data=KEPT)
    stored = counts.where(kept, next(iter(attrs.values()))).astype(dtype).assign_attrs(attrs)
    values = counts * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    design = xr.Dataset({"x": X.where(X != 5, 99).astype("i1").assign_attrs(_FillValue=99)})
    result = jx.fit(design, stored.chunk() if lazy else stored, FLAT, **LINE)
    rows = KEPT & (X.values != 5)
    assert_allclose(
        [result.coef[:, 0], result.intercept], np.polyfit(X[rows], values.T[rows], 1), 1e-4
    )


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_narrow_cube_does_not_round_its_design(dtype, lazy):
    year = xr.DataArray(2020 + np.arange(40) / 40, dims="time")
    y = (5000 - 3000 * (year - 2020.5) ** 2).round().astype(dtype)
    square, slope, level = np.polyfit(year - 2020, y.astype(float), 2)
    wanted = [slope - 4040 * square, square, level - 2020 * slope + 2020**2 * square]
    X = xr.Dataset({"year": year, "square": year**2})
    for entry, name in (jx.fit, "coef"), (jx.posterior, "mean"):
        result = entry(*(x.chunk() if lazy else x for x in (X, y)), FLAT, **LINE)
        assert_allclose(np.r_[result[name], result.intercept], wanted, 1e-6)


def test_a_design_that_float32_holds_keeps_a_cube_narrow():
    X, y = cube()
    assert jx.fit(X.astype(float), y, FLAT, **LINE).coef.dtype == np.float32


def test_empty_chunks_are_skipped():
    X, y = cube()
    lazy = jx.fit(X, y.chunk(lat=(0, 5, 0), time=(24, 0), lon=(0, 7)), FLAT, **LINE)
    xr.testing.assert_allclose(lazy.compute(), jx.fit(X, y, FLAT, **LINE))


@pytest.mark.parametrize(
    ("prior", "fewest"),
    [
        (FLAT, 3),
        (jm.Gaussian(scale=np.array([np.inf, 1])), 2),
        (jm.Gaussian(precision=np.array([[1.0, -1], [-1, 1]])), 2),
        (jm.Gaussian(precision=np.diag([1e-12, 1e12])), 1),
        (jm.Gaussian(scale=xr.DataArray([1, 1, 1, np.inf], dims="site")), [1, 1, 1, 3]),
    ],
)
def test_by_default_a_dataset_needs_a_row_for_each_flat_coefficient(prior, fewest):
    X, counts = xr.DataArray([[0.0, 1], [2, 0], [3, 5]], dims=("time", "term")), [3, 0, 1, 2]
    y = xr.DataArray(np.where(np.arange(3) < np.c_[counts], 0.0, np.nan), dims=("site", "time"))
    result = jx.fit(X, y, prior, dim="time", fit_intercept=True)
    assert_array_equal(result.status == jm.Status.INVALID_INPUT, np.less(counts, fewest))
    assert_array_equal(result.coef.isnull().all("term"), np.less(counts, fewest))
