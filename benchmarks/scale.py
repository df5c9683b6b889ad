"""Ten million datasets streamed from files, and a hundred million rows summarised in float32."""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.format import open_memmap

import jaxmap as jm
from benchmarks.records import Record, command_line, markdown_table, save
from benchmarks.timing import best_times, timed
from benchmarks.workloads import NOISE, WORKLOADS
from jaxmap._streaming.sources import fit_stream
from jaxmap._streaming.summary import summarize

WORKLOAD = WORKLOADS["gauss-tiny"]
DATASETS, TINY_DATASETS = 10_000_000, 1000
ROWS, TINY_ROWS = 100_000_000, 10_000
# The files repeat one draw, since drawing them whole would take longer than all the rest.
DRAWN_SHARE = 1 / 100
IN_MEMORY_SHARE = 1 / 10
PARTS = 1000
# Columns as they come: a day number that grows from part to part, two that are nearly parallel,
# and a rare event.
FIRST_DAY, DAYS, PARALLEL_GAP, EVENT_RATE = 738_000, 1000, 0.01, 1e-3
TRUE_COEF = np.array([0.003, 1.0, -2.0, 0.5], np.float32)

MOST_RESIDENT_GIB = 2
LEAST_SPEED_SHARE = 0.7
MOST_ERROR = 1e-4


def measure_stream(datasets: int, folder: Path | None) -> Record:
    """Write the files, then stream them in a fresh process, whose peak memory is the stream's."""
    problem = replace(WORKLOAD, datasets=int(datasets * DRAWN_SHARE)).generate()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        files = Path(name)
        for key, array in {"X": problem.X, "y": problem.y}.items():
            with open(files / key, "wb") as file:
                for _ in range(datasets // len(array)):
                    array.tofile(file)
        with ProcessPoolExecutor(1, spawn) as fresh_process:
            record = fresh_process.submit(_stream, files, datasets).result()
        coef = np.load(files / "coef.npy").reshape(-1, *problem.X.shape[::2])
    X, y = problem.X.astype(np.float64), problem.y.astype(np.float64)
    exact = np.linalg.solve(X.mT @ X + np.eye(WORKLOAD.p), X.mT @ y[..., None])[..., 0]
    # An answer near zero is judged against y.
    lengths = np.linalg.norm(X, axis=1)
    size = np.maximum(np.linalg.norm(lengths * exact, axis=1), np.linalg.norm(y, axis=1) / 10)
    errors = (np.linalg.norm(lengths * (copy - exact), axis=1) / size for copy in coef)
    return record | {"error": float(np.max([error.max() for error in errors]))}


def _stream(files: Path, datasets: int) -> Record:
    n, p = WORKLOAD.n, WORKLOAD.p
    X = np.memmap(files / "X", np.float32, "r", shape=(datasets, n, p))
    y = np.memmap(files / "y", np.float32, "r", shape=(datasets, n))
    coef = open_memmap(files / "coef.npy", "w+", np.float32, (datasets, p))
    status = open_memmap(files / "status.npy", "w+", np.int8, (datasets,))

    def run() -> None:
        fit_stream(X, y, jm.Gaussian(), progress=False).write_into(coef, status)

    first = timed(run)[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = int(datasets * IN_MEMORY_SHARE)
    in_memory = jnp.array(X[:held]), jnp.array(y[:held])
    seconds, held_seconds = best_times(run, lambda: jm.fit(*in_memory, jm.Gaussian()), rounds=2)
    return {
        "datasets": datasets,
        "input_gib": (X.nbytes + y.nbytes) / 2**30,
        "peak_resident_gib": peak / (2**30 if sys.platform == "darwin" else 2**20),
        "first_seconds": first,
        "seconds": seconds,
        "in_memory_datasets": held,
        "speed_share": (datasets / seconds) / (held / held_seconds),
        "failures": int(np.count_nonzero(status)),
    }


def measure_summary(rows: int, parts: int) -> Record:
    """Merge the parts one after another, beside float64 sums of the same float32 numbers."""
    rng, n, p = np.random.default_rng(0), rows // parts, len(TRUE_COEF)
    origin = np.array([FIRST_DAY, 0, 0, 0, 0, 0])[:, None]
    summary = summarize(np.zeros((0, p), np.float32), np.zeros(0, np.float32))
    sums, times = np.zeros((p + 2, p + 2)), []
    for part in range(parts):
        first, second, noise = rng.standard_normal((3, n), np.float32)
        day = np.floor(DAYS * (part + rng.random(n, np.float32)) / parts)
        event = rng.random(n, np.float32) < EVENT_RATE
        columns = np.stack([day, first, first + PARALLEL_GAP * second, event])
        y = TRUE_COEF @ columns + NOISE * noise
        columns[0] += FIRST_DAY
        table = np.vstack([columns, np.ones(n), y]) - origin
        sums += table @ table.T
        X = np.ascontiguousarray(columns.T)
        seconds, summary = timed(lambda: summary.merge(summarize(X, y)))  # noqa: B023
        times.append(seconds)
    result = jax.device_get(summary.fit(jm.Gaussian(), noise_scale=NOISE, fit_intercept=True))
    ridge = np.diag([NOISE**2] * p + [0])
    exact = np.linalg.solve(sums[:-1, :-1] + ridge, sums[:-1, -1])
    exact[-1] -= FIRST_DAY * exact[0]
    errors = np.abs(np.append(result.coef, result.intercept) / exact - 1)
    return {
        "rows": rows,
        "merges": parts,
        "status": jm.Status(int(result.status)).name,
        "error": float(errors.max()),
        "rows_per_second": n / float(np.median(times)),
    }


def _judged(name: str, shown: str, limit: str, met: bool) -> list[str]:
    return [name, shown, f"{limit}, {'met' if met else 'missed'}"]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep 6 GiB of temporary files")
    options = parser.parse_args()
    stream = measure_stream(TINY_DATASETS if options.tiny else DATASETS, options.folder)
    summary = measure_summary(*((TINY_ROWS, 2) if options.tiny else (ROWS, PARTS)))

    peak, share = stream["peak_resident_gib"], stream["speed_share"]
    shape = f"{stream['datasets']:,} × {WORKLOAD.n} × {WORKLOAD.p}"
    stream_right = stream["error"] <= MOST_ERROR and not stream["failures"]
    summary_right = summary["error"] <= MOST_ERROR and summary["status"] == "CONVERGED"
    rows = [
        [f"stream of {shape}, {stream['input_gib']:.1f} GiB", f"{stream['seconds']:.2f} s", "–"],
        ["the same, first run", f"{stream['first_seconds']:.2f} s", "–"],
        _judged(
            "peak resident memory",
            f"{peak:.2f} GiB",
            f"{MOST_RESIDENT_GIB} GiB",
            peak < MOST_RESIDENT_GIB,
        ),
        _judged(
            "speed / in-memory speed",
            f"{share:.0%}",
            f"{LEAST_SPEED_SHARE:.0%}",
            share >= LEAST_SPEED_SHARE,
        ),
        _judged(
            "worst dataset's error", f"{stream['error']:.1e}", f"{MOST_ERROR:.0e}", stream_right
        ),
        [
            f"summary of {summary['rows']:,} rows in {summary['merges']:,} merges",
            f"{summary['rows_per_second'] / 1e6:.1f} million rows/s",
            "–",
        ],
        _judged(
            "worst coefficient's or intercept's error",
            f"{summary['error']:.1e}",
            f"{MOST_ERROR:.0e}",
            summary_right,
        ),
    ]
    method = (
        "The files were just written, so the system's cache holds as much of them as it can. The "
        f"in-memory speed is that of `fit` on {stream['in_memory_datasets']:,} datasets already on "
        "the device. Errors are relative, against NumPy in float64."
    )
    table = markdown_table(["measure", "measured", "limit"], rows)
    results = {"tiny": options.tiny, "stream": stream, "summary": summary}
    save(options.output / "scale", results, method, table)
    if not (stream_right and summary_right):
        raise SystemExit("jaxmap missed the accuracy promise")


if __name__ == "__main__":
    main()
