"""A cube of 6 GiB with gaps, from one Zarr store to another, on a local Dask cluster."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
import zarr  # noqa: F401 (without it, this suite is skipped)
from distributed import Client, LocalCluster

import jaxmap as jm
import jaxmap.xarray
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, Timed, Verdict, timed
from benchmarks.harness.fresh import peak_bytes

MONTHS, WORKERS, MISSING = 240, 2, 0.1


def cube(side: int, chunk: int) -> xr.DataArray:
    rng, years = da.random.default_rng(0), np.arange(MONTHS, dtype=np.float32) / 12
    shape, chunks = (MONTHS, side, side), (MONTHS, chunk, chunk)
    values = rng.standard_normal(shape, dtype=np.float32, chunks=chunks) + years[:, None, None]
    present = rng.random(shape, np.float32, chunks=chunks) > MISSING
    return xr.DataArray(da.where(present, values, np.nan), {"time": years}, ("time", "lat", "lon"))


def on_a_cluster(source: Path, target: Path, processes: bool) -> Timed:
    """Each call has new workers, whose start is not timed, and gives their peak memory."""
    y = xr.open_zarr(source).y
    trends = jm.xarray.fit(y.time, y, FLAT, dim="time", fit_intercept=True)
    private: dict = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    local = LocalCluster(n_workers=WORKERS, threads_per_worker=1, processes=processes, **private)
    with local, Client(local) as client:
        seconds = timed(lambda: trends.to_zarr(target, mode="w")).seconds
        return Timed(max(peak or np.nan for peak in client.run(peak_bytes).values()), seconds)


@contextmanager
def trends(tiny: bool) -> Iterator[Job]:
    side, chunk = (12, 8) if tiny else (2500, 200)  # the last chunks are ragged

    def check(peak: np.ndarray) -> Verdict:
        found, corner = xr.load_dataset(target, engine="zarr"), {"lat": np.s_[-chunk:], "lon": -1}
        exact = xr.open_zarr(source).y[corner].load().polyfit("time", 1).polyfit_coefficients[0]
        right = not found.status.any() and np.allclose(found.coef[corner][:, 0], exact, rtol=1e-4)
        return Verdict(right, f"a worker holds at most {peak / 2**30:.2f} GiB")

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="zarr")
        source, target = Path(folder, "cube"), Path(folder, "trends")
        cube(side, chunk).to_dataset(name="y").to_zarr(source)
        yield Job(
            f"{side:,} × {side:,} × {MONTHS} on {WORKERS} workers",
            shared={"source": source, "target": target, "processes": not tiny},
            ours=Solver("jaxmap", on_a_cluster),
            check=check,
            fresh=False,  # the workers are
        )


JOBS = {"zarr-trends": trends}
