"""Square roots of a positive definite matrix with unit diagonal, and solves with them.

A root is one square array: the lower factor L of `A = L Lᵀ`, or, when small, its inverse, so
that a batch of solves is a product and needs no library call.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmap._batching.control import alike, fori_loop
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, norm

# Up to this size, elimination across the batch is faster than a library call for each matrix.
_LARGEST_INVERTED = 32
# Each step multiplies the weakest direction's share by the condition number, so three find it
# from any start that rounding has touched.
_INVERSE_ITERATIONS = 3
# Any rate that turns the probe's phase many times from one entry to the next will do.
_CHIRP = 78.233


def _is_inverted(matrix: Array) -> bool:
    """Whether a matrix is small enough for elimination across the batch."""
    return matrix.shape[-1] <= _LARGEST_INVERTED


@custom_vmap
def _inverse_cholesky(matrices: Array) -> Array:
    """Eliminate with the batch on the last axis, where it fills the vector units.

    Rows below the pivot hold what is left of A, and rows above it the growing inverse factor, so
    each step is one rank-one update.
    """
    p = matrices.shape[-1]
    index = jnp.arange(p)[:, None]

    def pivot_on(k: Array | int, work: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(work, k, 0, keepdims=False)
        column = lax.dynamic_index_in_dim(work, k, 1, keepdims=False)
        multipliers = jnp.where(index > k, row / lax.dynamic_index_in_dim(row, k), 0)
        return jnp.where(index == k, column + 1, column), multipliers

    # Carrying the next pivot's vectors keeps their arithmetic out of the large update's kernel.
    def eliminate(k: Array, state: tuple) -> tuple:
        work, (column, multipliers) = state
        work -= column[:, None] * multipliers[None]
        return work, pivot_on(k + 1, work)

    work = jnp.moveaxis(matrices.reshape(-1, p, p), 0, -1)
    work, _ = fori_loop(p - 1, eliminate, (work, pivot_on(0, work)))
    diagonal = jnp.eye(p, dtype=bool)[..., None]
    upper = jnp.where(diagonal, 1, jnp.where(jnp.tri(p, dtype=bool)[..., None], 0, work))
    pivots = jnp.where(diagonal, work, 0).sum(0, keepdims=True)
    return (upper * lax.rsqrt(pivots)).T.reshape(matrices.shape)


_inverse_cholesky.def_vmap(lambda _size, _batched, matrices: (_inverse_cholesky(matrices), True))


def unit_diagonal(coupling: Array, unit: Array) -> Array:
    """`unit · coupling · unit` off the diagonal and 1 on it."""
    return jnp.where(jnp.eye(len(unit), dtype=bool), 1, coupling * unit[:, None] * unit[None])


def from_gram(matrix: Array) -> Array:
    """The root of `matrix`; not finite if that is not positive definite."""
    return _inverse_cholesky(matrix) if _is_inverted(matrix) else lapack.cholesky(matrix)


def from_rows(rows: Array, damping: Array | float = 1.0) -> Array:
    """The root of `rowsᵀ rows + diag(damping²)`, without squaring the condition number."""
    lower = lapack.damped_root(rows, damping)
    if _is_inverted(lower):
        return lapack.solve_lower(lower, jnp.eye(len(lower), dtype=lower.dtype))
    return lower


def whiten(root: Array, side: Array) -> Array:
    """`L⁻¹ side`."""
    return dot(root, side) if _is_inverted(root) else lapack.solve_lower(root, side)


def whiten_transposed(root: Array, side: Array) -> Array:
    """`L⁻ᵀ side`."""
    return dot(root.T, side) if _is_inverted(root) else lapack.solve_lower_transposed(root, side)


def solve(root: Array, side: Array) -> Array:
    """`A⁻¹ side`."""
    return whiten_transposed(root, whiten(root, side))


def probe(like: Array) -> Array:
    """A fixed vector with no pattern that a design could share."""
    index = jnp.arange(1, like.shape[-1] + 1, dtype=like.dtype)
    return jnp.sin(index * jnp.sqrt(index) * _CHIRP)


def inverse_norm(root: Array) -> Array:
    """About `‖A⁻¹‖`, which measures the conditioning, as the diagonal is 1."""
    p = len(root)
    if _is_inverted(root):
        # The trace of A⁻¹, less the least that A's other eigenvalues, of sum under p, can add.
        return jnp.sum(root * root) - (p - 1) ** 2 / p
    start = alike(probe(root), root)
    image = fori_loop(_INVERSE_ITERATIONS, lambda _, x: solve(root, x / norm(x)), start)
    return jnp.maximum(norm(image), jnp.min(jnp.abs(jnp.diag(root))) ** -2)
