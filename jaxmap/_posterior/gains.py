"""Derivatives under a prior given by its covariance Σ, which need neither `Σ⁻¹` nor a root of Σ.

They are polynomials in three matrices that are smooth in Σ and in the data's Gram matrix G, even
where both are singular.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, row_dot
from jaxmap._posterior.model import Covariance
from jaxmap._posterior.rules import with_rule


class Gains(NamedTuple):
    """The matrices by which the posterior responds to the data and to the prior."""

    cov: Array  # C = K Σ
    retained: Array  # K = (I + ΣG)⁻¹: the share of `loc` that stays in the mean
    hessian: Array  # H = G K: minus the Hessian of the log evidence in `loc`
    log_volume: Array  # half of log det K


def _change(gains: Gains, _arguments: tuple, tangents: tuple) -> Gains:
    cov, retained, hessian, _ = gains
    _, gram_change, prior_change = tangents
    from_prior, from_data = dot(retained, prior_change), dot(cov, gram_change)
    return Gains(
        dot(from_prior, retained.T) - dot(from_data, cov),
        -dot(from_prior, hessian) - dot(from_data, retained),
        dot(retained.T, dot(gram_change, retained)) - dot(hessian, dot(prior_change, hessian)),
        -jnp.sum(hessian * prior_change + cov * gram_change) / 2,
    )


# Gains, given the derivatives that they have as functions of G and Σ.
_following = with_rule(lambda gains, gram, prior_cov: gains, _change)


def gains_of(
    rows: Array, gram: Array, prior: Covariance, root: Array, log_volume: Array
) -> tuple[Gains, Array]:
    """Return the gains and a constant W with `H = WᵀW`, from the roots of G and of C."""
    rows, prior_root, root, log_volume = lax.stop_gradient((rows, prior.root, root, log_volume))
    # As `Rᵀ(I + RΣRᵀ)⁻¹R`, H keeps its digits when the data outweigh the prior.
    kernel = lapack.damped_root(dot(rows, prior_root).T)
    hessian_root = lapack.solve_lower(kernel, rows)
    retained = jnp.eye(len(rows), dtype=rows.dtype) - dot(root, row_dot(dot(rows, root), rows))
    gains = Gains(dot(root, root.T), retained, row_dot(hessian_root, hessian_root), log_volume)
    return _following(gains, gram, prior.matrix), hessian_root
