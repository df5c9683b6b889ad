"""A cube of several GiB with gaps, from one Zarr store to another, on a local Dask cluster."""

import resource
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster

import jaxmap as jm
import jaxmap.xarray
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import timed

MONTHS, WORKERS, MISSING = 240, 2, 0.1
# The chunks do not divide the side, so the last ones are ragged.
SIDE_AND_CHUNK, TINY_SIDE_AND_CHUNK = (2500, 200), (20, 8)
FLAT = jm.Gaussian(scale=np.inf)


@contextmanager
def cluster() -> Iterator[Client]:
    """Fresh workers, so that their peak memory is that of one job."""
    local = LocalCluster(
        n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with local, Client(local) as client:
        yield client


def cube(side: int, chunk: int) -> xr.DataArray:
    rng, years = da.random.default_rng(0), np.arange(MONTHS, dtype=np.float32) / 12
    shape, chunks = (MONTHS, side, side), (MONTHS, chunk, chunk)
    values = rng.standard_normal(shape, dtype=np.float32, chunks=chunks) + years[:, None, None]
    present = rng.random(shape, np.float32, chunks=chunks) > MISSING
    return xr.DataArray(da.where(present, values, np.nan), {"time": years}, ("time", "lat", "lon"))


def peak_gib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep 6 GiB of temporary files")
    options = parser.parse_args()
    side, chunk = TINY_SIDE_AND_CHUNK if options.tiny else SIDE_AND_CHUNK
    warnings.filterwarnings("ignore", module="zarr")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        source, target = Path(name, "cube"), Path(name, "trends")
        with cluster():
            cube(side, chunk).to_dataset(name="y").to_zarr(source)
        y = xr.open_zarr(source).y
        trends = jm.xarray.fit(y.time, y, FLAT, dim="time", fit_intercept=True)
        with cluster() as client:
            seconds = timed(lambda: trends.to_zarr(target))[0]
            peak = max(client.run(peak_gib).values())
        found, corner = xr.load_dataset(target, engine="zarr"), {"lat": np.s_[-chunk:], "lon": -1}
        wanted = y[corner].load().polyfit("time", 1).polyfit_coefficients[0]
    if found.status.any() or not np.allclose(found.coef[corner][:, 0], wanted, rtol=1e-4):
        raise SystemExit("jaxmap differs from DataArray.polyfit.")
    size = f"{side:,} × {side:,} × {MONTHS}, {y.nbytes / 2**30:.1f} GiB"
    rows = [[size, f"{seconds:.1f} s", f"{peak:.2f} GiB"]]
    table = markdown_table(["cube", "time", f"peak memory of each of {WORKERS} workers"], rows)
    save(options.output / "cluster", {"rows": rows}, table)


if __name__ == "__main__":
    main()
