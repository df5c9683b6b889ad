"""Ten million datasets streamed from 6 GiB of files, and a hundred million rows summarised."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpy.lib.format import open_memmap

import jaxmap as jm
from benchmarks.harness import Job, Solver, Timed, Verdict, matches, timed
from benchmarks.scoring import meets_promise
from benchmarks.workloads import NOISE, WORKLOADS

# The files repeat one draw, since drawing them whole would take longer than all the rest.
REPEATS = 100
# The baseline holds one part in so many on the device, and fits it so many times.
IN_MEMORY_PARTS = 10
# Columns as they come: a day number that grows from part to part, two that are nearly parallel,
# and a rare event.
FIRST_DAY, DAYS, PARALLEL_GAP, EVENT_RATE = 738_000, 1000, 0.01, 1e-3
TRUE_COEF = np.array([0.003, 1.0, -2.0, 0.5], np.float32)


@contextmanager
def stream(tiny: bool) -> Iterator[Job]:
    """The files have just been written, so the system's cache holds as much of them as it can."""
    workload = replace(WORKLOADS["gauss-tiny"], datasets=1000 if tiny else 10_000_000)
    datasets, n, p = workload.datasets, workload.n, workload.p
    drawn = replace(workload, datasets=datasets // REPEATS).generate()

    def opened(folder: Path) -> tuple[np.memmap, np.memmap]:
        X = np.memmap(folder / "X", np.float32, "r", shape=(datasets, n, p))
        return X, np.memmap(folder / "y", np.float32, "r", shape=(datasets, n))

    def with_outputs(folder: Path) -> tuple[np.memmap, ...]:
        coef = open_memmap(folder / "coef.npy", "w+", np.float32, (datasets, p))
        return *opened(folder), coef, open_memmap(folder / "status.npy", "w+", np.int8, (datasets,))

    def streamed(files: tuple[np.memmap, ...]) -> tuple[np.memmap, np.memmap]:
        X, y, coef, status = files
        jm.fit_stream(X, y, jm.Gaussian(), progress=False).write_into(coef, status)
        return coef, status

    def check(answer: tuple[np.ndarray, np.ndarray]) -> Verdict:
        """The first copy of the draw is scored, and every other must equal it."""
        copies, status = answer[0].reshape(REPEATS, -1, p), answer[1]
        if status.any() or not all(np.allclose(c, copies[0], atol=1e-5) for c in copies):
            return Verdict(False, "some datasets are flagged, or differ from their copies")
        return meets_promise(drawn)(copies[0])

    in_memory = Solver(
        "jaxmap",
        lambda files: [jm.fit(files[0], files[1], jm.Gaussian()) for _ in range(IN_MEMORY_PARTS)],
        "in memory",
        convert={"files": lambda f: [jnp.array(a[: len(a) // IN_MEMORY_PARTS]) for a in opened(f)]},
        baseline=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, array in {"X": drawn.X, "y": drawn.y}.items():
            with Path(folder, name).open("wb") as file:
                for _ in range(REPEATS):
                    array.tofile(file)
        yield Job(
            f"{workload} from memmaps",
            shared={"files": Path(folder)},
            ours=Solver("jaxmap", streamed, convert={"files": with_outputs}, read=tuple),
            peers=[in_memory],
            check=check,
        )


def _parts(count: int, n: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    for part in range(count):
        first, second, noise = rng.standard_normal((3, n), np.float32)
        day = np.floor(DAYS * (part + rng.random(n, np.float32)) / count)
        event = rng.random(n, np.float32) < EVENT_RATE
        columns = np.stack([day, first, first + PARALLEL_GAP * second, event])
        y = TRUE_COEF @ columns + NOISE * noise
        columns[0] += FIRST_DAY
        yield np.ascontiguousarray(columns.T), y


def summary(tiny: bool) -> Job:
    """Float32 parts are merged one after another, and checked by float64 sums of the same rows."""
    (count, n), p = (2, 5000) if tiny else (1000, 100_000), len(TRUE_COEF)

    def merged() -> Timed:
        """Drawing the rows is left out of the time."""
        total, seconds = jm.summarize(np.zeros((0, p), np.float32), np.zeros(0, np.float32)), 0.0
        for X, y in _parts(count, n):
            step = timed(lambda: total.merge(jm.summarize(X, y)))  # noqa: B023 (it is called now)
            total, seconds = step.result, seconds + step.seconds
        return Timed(total.fit(jm.Gaussian(), noise_scale=NOISE, fit_intercept=True), seconds)

    def read(fit: jm.Fit) -> np.ndarray:
        return np.where(fit.converged, np.append(fit.coef, fit.intercept), np.nan)

    origin = np.eye(p)[0] * FIRST_DAY
    tables = (np.c_[X - origin, np.ones(n), y] for X, y in _parts(count, n))
    sums = np.sum([table.T @ table for table in tables], axis=0)
    exact = np.linalg.solve(sums[:-1, :-1] + np.diag([NOISE**2] * p + [0]), sums[:-1, -1])
    exact[-1] -= FIRST_DAY * exact[0]
    return Job(
        f"{count * n:,} rows in {count:,} merges",
        ours=Solver("jaxmap", merged, read=read),
        check=matches(lambda k: exact[k], 1e-4),
    )


JOBS = {"stream": stream, "summary": summary}
