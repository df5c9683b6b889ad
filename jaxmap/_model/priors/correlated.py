"""The density and prox of a Gaussian given by a matrix, which may be singular."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._batching.control import linear_solve
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import LOG_ROOT_2PI
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._linalg.semidefinite import pseudo_inverse, symmetrised
from jaxmap._model.priors.base import aligned


@dataclass(frozen=True)
class Correlated:
    """A Gaussian given by its covariance or by its precision."""

    loc: Any
    matrix: Any
    is_precision: bool

    def _map(self, function: Any, outputs: str, coef: ArrayLike, *more: Any) -> Any:
        coef, *rest = aligned(coef, self.loc, *more)
        signature = f"{'(p),' * (2 + len(more))}(p,p)->{outputs}"
        matrix = jnp.asarray(self.matrix, coef.dtype)
        arrays = [coef, *rest]
        rank = max(coef.ndim, matrix.ndim - 1)
        return jnp.vectorize(function, signature=signature)(
            *(lax.broadcast_to_rank(x, rank) for x in arrays),
            lax.broadcast_to_rank(matrix, rank + 1),
        )

    def neg_log_density(self, coef: ArrayLike) -> Array:
        def one(coef: Array, loc: Array, matrix: Array) -> Array:
            offset = coef - loc
            inverse, log_determinant, null_projector, rank = pseudo_inverse(matrix)
            if self.is_precision:
                return (
                    dot(offset, dot(matrix, offset)) + rank * 2 * LOG_ROOT_2PI - log_determinant
                ) / 2
            # Variance at the level of rounding counts as none, yet it lets a point stray this far.
            slack = math.sqrt(2 * len(coef) * roundoff(coef)) * (norm(coef) + norm(loc))
            outside = norm(dot(null_projector, offset)) > slack
            value = (
                dot(offset, dot(inverse, offset)) + rank * 2 * LOG_ROOT_2PI + log_determinant
            ) / 2
            return value + jnp.where(outside, jnp.inf, 0)

        return self._map(one, "()", coef)

    def gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        def one(coef: Array, loc: Array, matrix: Array) -> tuple[Array, Array]:
            precision = symmetrised(matrix) if self.is_precision else pseudo_inverse(matrix).inverse
            return dot(precision, coef - loc), dot(jnp.abs(precision), jnp.abs(coef - loc))

        return self._map(one, "(p),(p)", coef)

    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        def one(params: Array, loc: Array, step: Array, matrix: Array) -> Array:
            if self.is_precision:
                system, side = jnp.diag(1 / step) + matrix, (params - loc) / step
            else:
                system, side = jnp.diag(step) + matrix, params - loc
            solution = linear_solve(dot, lapack.solve, symmetrised(system), side)
            return loc + (solution if self.is_precision else dot(matrix, solution))

        return self._map(one, "(p)", params, step_size)
