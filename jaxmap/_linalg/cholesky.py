"""A well-conditioned matrix, factorised in one pass, which then serves any number of solves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg import lapack
from jaxmap._linalg.elimination import LARGEST_BLOCK, eliminate
from jaxmap._linalg.products import dot, norm
from jaxmap._runtime.control import alike, fori_loop

# Each step multiplies the weakest direction's share by the condition number, so three find it
# from any start that rounding has touched.
_INVERSE_ITERATIONS = 3
# Any rate that turns the probe's phase many times from one entry to the next will do.
_CHIRP = 78.233


def probe(like: Array) -> Array:
    """A fixed vector with no pattern that a design could share."""
    index = lax.iota(like.dtype, like.shape[-1]) + 1
    return jnp.sin(index * jnp.sqrt(index) * _CHIRP)


class Cholesky(NamedTuple):
    """`A = L Lᵀ`, for an A whose diagonal is 1. It holds NaN unless A is definite."""

    matrix: Array
    root: Array  # L, or when small its inverse, so that a batch of solves is one product

    @staticmethod
    def of(gram: Array, unit: Array) -> "Cholesky":
        """Factorise `unit · gram · unit` with ones for its diagonal."""
        matrix = jnp.where(jnp.eye(len(unit), dtype=bool), 1, gram * unit[:, None] * unit[None])
        if len(unit) > LARGEST_BLOCK:
            return Cholesky(matrix, lapack.cholesky(matrix))
        upper, kept = eliminate(matrix, jnp.zeros_like(unit))
        return Cholesky(matrix, jnp.where(kept[:, None], upper.T, jnp.nan))

    @property
    def _is_inverted(self) -> bool:
        return len(self.root) <= LARGEST_BLOCK

    @property
    def directions(self) -> Array:
        """`L⁻¹`."""
        if self._is_inverted:
            return self.root
        return lapack.solve_lower(self.root, jnp.eye(len(self.root), dtype=self.root.dtype))

    def solve(self, side: Array) -> Array:
        """`A⁻¹ side`."""
        if self._is_inverted:
            return dot(self.root.T, dot(self.root, side))
        return lapack.solve_lower_transposed(self.root, lapack.solve_lower(self.root, side))

    def inverse_norm(self) -> Array:
        """About `‖A⁻¹‖`. Times the relative error of A's entries, it bounds that of a solve."""
        root, p = self.root, len(self.root)
        if self._is_inverted:
            # The trace of A⁻¹, less the least that A's other eigenvalues, of sum under p, can add.
            return jnp.sum(root * root) - (p - 1) ** 2 / p
        start = alike(probe(root), root)
        image = fori_loop(_INVERSE_ITERATIONS, lambda _, x: self.solve(x / norm(x)), start)
        return jnp.maximum(norm(image), jnp.min(jnp.abs(jnp.diag(root))) ** -2)
