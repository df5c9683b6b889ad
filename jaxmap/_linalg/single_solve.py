"""One solve with a positive definite matrix of unit diagonal, and the figures to judge it by."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve

from jaxmap._batching.control import fori_loop
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import combine_columns, norm


class Solved(NamedTuple):
    """`x = A⁻¹ side`, the largest entry of `side - A x`, and about `‖A⁻¹‖`."""

    x: Array
    misfit: Array
    inverse_norm: Array


@custom_vmap
def _sweep_solve(couplings: Array, units: Array, sides: Array) -> Solved:
    """Gauss-Jordan elimination, batch last: the sweeps turn `[A, b]` into `[2I - A⁻¹, x]`."""
    p = sides.shape[-1]
    unit, side = units.reshape(-1, p).T, sides.reshape(-1, p).T
    matrix = roots.unit_diagonal(jnp.moveaxis(couplings.reshape(-1, p, p), 0, -1), unit)
    index = jnp.arange(p)[:, None]

    def pivot_on(k: Array | int, work: Array) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(work, k, 0, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, k)
        vector = row - (index == k).astype(row.dtype)
        return vector, vector / pivot, pivot[0]

    # Carrying the next pivot's vectors keeps their arithmetic out of the large update's kernel.
    def sweep(k: Array, state: tuple) -> tuple:
        work, x, smallest, (vector, multipliers, pivot) = state
        work -= multipliers[:, None] * vector[None]
        x -= multipliers * lax.dynamic_index_in_dim(x, k)
        return work, x, jnp.minimum(smallest, pivot), pivot_on(k + 1, work)

    first = (matrix, side, jnp.ones_like(side[0]), pivot_on(0, matrix))
    work, x, smallest, _ = fori_loop(p, sweep, first)
    trace = 2 * p - functools.reduce(jnp.add, (work[k, k] for k in range(p)))
    # A loop, because XLA is slow to reduce along short leading axes.
    residual = fori_loop(p, lambda k, rest: rest - matrix[k] * x[k][None], side)
    misfit = functools.reduce(jnp.maximum, jnp.abs(residual))
    bound = jnp.where(smallest > 0, roots.bound_from_trace(trace, p), jnp.inf)
    return Solved(x.T.reshape(sides.shape), *(a.reshape(sides.shape[:-1]) for a in (misfit, bound)))


@_sweep_solve.def_vmap
def _sweep_solve_batched(size: int, batched: list[bool], *args: Array) -> tuple[Solved, Solved]:
    return _sweep_solve(*lapack.broadcast_unbatched(size, batched, args)), Solved(True, True, True)  # type: ignore[arg-type]


@lapack.looping_on_cpu
def _library_solve(matrix: Array, side: Array) -> tuple[Array, Array]:
    # The transpose of a symmetric matrix is already in the order that LAPACK wants.
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    x, image = cho_solve((lower, True), jnp.stack([side, roots.probe(side)]).T).T
    for _ in range(roots.INVERSE_ITERATIONS - 1):
        image = cho_solve((lower, True), image / norm(image))
    return x, norm(image)


def solve_once(coupling: Array, unit: Array, side: Array) -> Solved:
    """Solve with `unit_diagonal(coupling, unit)`, whose root has no further use."""
    if roots.is_inverted(coupling):
        return _sweep_solve(coupling, unit, side)
    matrix = roots.unit_diagonal(coupling, unit)
    x, inverse_norm = _library_solve(matrix, side)
    return Solved(x, jnp.abs(side - combine_columns(matrix, x, own=True)).max(), inverse_norm)
