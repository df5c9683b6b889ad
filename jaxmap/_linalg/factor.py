"""A factorised positive definite matrix, which is made once and serves any number of solves."""

from typing import NamedTuple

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


def probe(like: Array) -> Array:
    """A fixed vector with no pattern that a design could share."""
    index = jnp.arange(1, like.shape[-1] + 1, dtype=like.dtype)
    return jnp.sin(index * jnp.sqrt(index) * _CHIRP)


class Factor(NamedTuple):
    """`A = L Lᵀ`, for an A whose diagonal is about 1."""

    root: Array  # L, or when small its inverse, so that a batch of solves is one product
    matrix: Array | None = None  # A, if it was ever formed
    by_lu: bool | None = None  # whether `solve` is `jnp.linalg.solve`, as `method="solve"` asks

    @staticmethod
    def of_gram(gram: Array, unit: Array, by_lu: bool) -> "Factor":
        """Factorise `unit · gram · unit` with ones for its diagonal; NaN unless it is definite."""
        matrix = jnp.where(jnp.eye(len(unit), dtype=bool), 1, gram * unit[:, None] * unit[None])
        root = _inverse_cholesky(matrix) if _is_inverted(matrix) else lapack.cholesky(matrix)
        return Factor(root, matrix, by_lu)

    @staticmethod
    def of_rows(rows: Array, damping: Array | float = 1.0) -> "Factor":
        """Factorise `rowsᵀ rows + diag(damping²)` without squaring the condition number."""
        lower = lapack.damped_root(rows, damping)
        if _is_inverted(lower):
            return Factor(lapack.solve_lower(lower, jnp.eye(len(lower), dtype=lower.dtype)))
        return Factor(lower)

    def whiten(self, side: Array) -> Array:
        """`L⁻¹ side`."""
        return (dot if _is_inverted(self.root) else lapack.solve_lower)(self.root, side)

    def whiten_transposed(self, side: Array) -> Array:
        """`L⁻ᵀ side`."""
        if _is_inverted(self.root):
            return dot(self.root.T, side)
        return lapack.solve_lower_transposed(self.root, side)

    def solve(self, side: Array) -> Array:
        """`A⁻¹ side`."""
        if self.by_lu:
            return lapack.solve(self.matrix, side)
        return self.whiten_transposed(self.whiten(side))

    def inverse_norm(self) -> Array:
        """About `‖A⁻¹‖`. Times the relative error of A's entries, it bounds that of a solve."""
        root, p = self.root, len(self.root)
        if _is_inverted(root):
            # The trace of A⁻¹, less the least that A's other eigenvalues, of sum under p, can add.
            return jnp.sum(root * root) - (p - 1) ** 2 / p
        solve, start = Factor(root).solve, alike(probe(root), root)
        image = fori_loop(_INVERSE_ITERATIONS, lambda _, x: solve(x / norm(x)), start)
        return jnp.maximum(norm(image), jnp.min(jnp.abs(jnp.diag(root))) ** -2)
