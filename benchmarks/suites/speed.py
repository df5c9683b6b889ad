"""Ridge and lasso fits of sixteen shapes, beside NumPy, SPAMS, plain JAX and other libraries."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.fits import fit_job
from benchmarks.harness import Job, Solver
from benchmarks.peers.lasso import lasso_peers
from benchmarks.peers.ridge import ridge_peers
from benchmarks.workloads import WORKLOADS, Workload


def _multiply_each(**arrays: np.ndarray) -> list[np.ndarray]:
    matrices = (array.reshape(len(array), -1) for array in arrays.values() if array.ndim)
    return [rows @ rows[0] for rows in matrices]


_sum_each = jax.jit(lambda **arrays: jax.tree.map(jnp.sum, arrays))
READS = (
    Solver("one read", _sum_each, "a JAX sum", on_device=True, baseline=True),
    Solver("one read", _multiply_each, "a BLAS product", baseline=True),
)


def fits(workload: Workload, tiny: bool) -> Job:
    workload, copies = workload.sized(tiny), 1
    if jax.default_backend() != "cpu":
        copies = workload.copies_to_fill(jax.devices()[0].memory_stats()["bytes_limit"])
    problem = workload.generate()
    peers = (ridge_peers if workload.prior == "gaussian" else lasso_peers)(problem)
    return fit_job(str(workload), problem, peers=[*READS, *peers], copies=copies)


JOBS = {name: partial(fits, workload) for name, workload in WORKLOADS.items()}
