"""Ridge fits from NumPy arrays in several layouts, beside the same fits from JAX arrays."""

import tempfile
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from benchmarks.fits import fit, fit_job
from benchmarks.harness import Job, Solver, coefficients
from benchmarks.workloads import WORKLOADS

Layout = Callable[[np.ndarray], np.ndarray]


def unaligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on no vector's boundary."""
    moved = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = array
    return moved


def time_first(array: np.ndarray) -> np.ndarray:
    """The view `Y.T` of responses that are stored with the datasets last."""
    return np.asfortranarray(array) if array.ndim == 2 else array


def mapped(array: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def held_as(workload: str, layout: Layout, dtype: type, tiny: bool) -> Job:
    """A fresh call would count the time to arrange the arrays, so only warm ones are timed."""
    sized = WORKLOADS[workload].sized(tiny)
    problem, solve = sized.generate(), partial(fit, sized.prior)
    convert = dict.fromkeys(problem.split()[0], lambda x: layout(np.asarray(x, dtype)))

    def on_device(array: np.ndarray) -> jax.Array:
        with jax.enable_x64(True):
            return jax.numpy.asarray(array, dtype)

    def in_its_dtype(**arrays: jax.Array) -> object:
        with jax.enable_x64(dtype is np.float64):
            return solve(**arrays)

    moved = dict.fromkeys(convert, on_device)
    return fit_job(
        str(sized),
        problem,
        ours=Solver("jaxmap", solve, convert=convert, read=coefficients),
        peers=[Solver("jaxmap", in_its_dtype, "JAX arrays", convert=moved, baseline=True)],
        fresh=False,
    )


LAYOUTS: dict[str, tuple[Layout, type]] = {
    "float32": (unaligned, np.float32),
    "float64": (unaligned, np.float64),
    "time-first": (time_first, np.float32),
    "memmap": (mapped, np.float32),
}
JOBS = {
    f"{workload}-{name}": partial(held_as, workload, *layout)
    for workload in ("gauss-tiny", "gauss-small", "gauss-masked", "gauss-shared")
    for name, layout in LAYOUTS.items()
}
