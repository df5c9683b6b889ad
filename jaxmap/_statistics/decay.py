"""The noise and the covariance of a fit whose old rows count for less, but are no noisier.

A row keeps a share k of its weight. With C the inverse Hessian, the estimate's covariance is then
`C (Σ k² w x xᵀ + the prior's precision) C`. `windows.h` has the same.
"""

import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._posterior.noise import NoiseEstimate

# Fewer degrees of freedom than this are rounding.
_NEGLIGIBLE = 1e-9


def covariance(kept: Array, curvatures: Array, responses: Array, inverse: Array) -> Array:
    """Return the covariance, from C and the rows times C. The curvatures have decayed."""
    found = inverse - row_dot((curvatures * (1 - kept))[:, None] * responses, responses)
    return found + jnp.diag(jnp.maximum(-jnp.diag(found), 0))


def noise_of(
    kept: Array, leverage: Array, noise: NoiseEstimate, prior: UnknownNoise | None
) -> tuple[Array, Array]:
    """Return σ and its dof, for rows that have kept these shares of their weights."""
    if prior is None or noise.freedom is None or noise.residual_scale is None:
        return noise.scale, noise.dof
    own, rows = jnp.nan_to_num(noise.freedom), jnp.nan_to_num(noise.rows)
    freedom = kept.sum() + dot(1 - kept, leverage) - (rows - own)
    # A weighted mean of squares is worth more rows than its weights add up to (Kish).
    worth = ratio(kept.sum(), dot(kept, kept))
    freedom = worth * jnp.where(freedom > _NEGLIGIBLE, freedom, 0)
    energy = worth * jnp.nan_to_num(noise.residual_scale) ** 2 * own
    return prior._scale_after(energy, freedom), prior.dof + freedom
