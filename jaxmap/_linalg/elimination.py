"""An inverse root of a semidefinite matrix, which leaves out the columns that depend on others.

It calls no library, so it can be differentiated, and a batch of small matrices is quick.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import fori_loop
from jaxmap._linalg.products import dot, roundoff, row_dot

# A larger matrix is cut in two, so that most of the work is in products.
_LARGEST_PLAIN = 48
# A pivot under this many roundings of its diagonal entry counts as 0.
_ROUNDINGS = 1000


def inverse_root(matrix: Array, least: Array | None = None) -> tuple[Array, Array]:
    """Return the upper triangle T that makes `Tᵀ matrix T` the identity, and the pivots.

    A column whose pivot is not above `least` is 0 in T, in that product and in the pivots.
    """
    size = len(matrix)
    least = _ROUNDINGS * roundoff(matrix) * jnp.diag(matrix) if least is None else least
    if size > _LARGEST_PLAIN:
        half = size // 2
        first, pivots = inverse_root(matrix[:half, :half], least[:half])
        across = row_dot(first, matrix[:half, half:])
        second, more = inverse_root(matrix[half:, half:] - row_dot(across, across), least[half:])
        corner = -dot(first, dot(across, second))
        return jnp.block([[first, corner], [0 * corner.T, second]]), jnp.append(pivots, more)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (columns, pivots), index = state, lax.iota(k.dtype, size)
        own = columns[:, k]
        kept = own[k] > least[k]
        pivots = jnp.where((index == k) & kept, own[k], pivots)
        own *= jnp.where(kept, lax.rsqrt(jnp.where(kept, own[k], 1)), 0)
        columns -= own[:, None] * jnp.where(index > k, own[:size], 0)[None]
        return jnp.where((index == k)[None], own[:, None], columns), pivots

    start = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)]), jnp.zeros_like(least)
    columns, pivots = fori_loop(size, eliminate, start)
    return columns[size:], pivots


def log_product(pivots: Array) -> Array:
    """The sum of the logarithms of the pivots that are not 0."""
    return jnp.log(jnp.where(pivots > 0, pivots, 1)).sum(-1)
