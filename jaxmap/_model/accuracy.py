"""The accuracy promise, in the numbers that solvers hold themselves to."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmap._linalg.products import roundoff

# Under this share of ‖y‖, an answer counts as near zero.
NEAR_ZERO = 0.1
# The relative error that nothing `CONVERGED` may have, however ill-conditioned.
ACCEPTED_ERROR = 1e-2
# Columns count as dependent if no more parts them than this many roundings of their entries.
BLUR_ROUNDINGS = 2
# Coefficients cancel if they are this many times larger than what they fit.
CANCELLING = 10
# A log evidence may be off by this much, or by this share of its size.
EVIDENCE_ERROR, EVIDENCE_SHARE = 0.05, 1e-4


def promised_error(like: Array | DTypeLike) -> float:
    """The relative error in the coefficients that the accuracy promise allows."""
    return 1e-4 if roundoff(like) == roundoff(jnp.float32) else 1e-11


def promised_gap(like: Array | DTypeLike) -> float:
    """How far the objective may lie above its minimum, relative to the objective at `loc`."""
    return 1e-6 if roundoff(like) == roundoff(jnp.float32) else 1e-12


def is_within(error: Array, allowed: Array) -> Array:
    """Whether an error is allowed. An allowance that has overflowed vouches for nothing."""
    return (error <= allowed) & jnp.isfinite(allowed)
