"""Turn a solver's point and its error bound into an answer with a status."""

import jax.numpy as jnp
from jax import Array

from jaxmap._data.moments import Moments, Response
from jaxmap._data.problem import Solution, Target
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import norm
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, promised_error
from jaxmap._model.status import UNFINISHED, blanked, is_valid, status_of


def optimality_of(violations: Array, size: Array) -> Array:
    """The measure that `tol` bounds, from the violations for columns of length 1.

    `size` is the length of the centred, weighted y, plus that of `loc` in the same units.
    """
    return ratio(jnp.abs(violations).max(), size)


def solution(
    coef: Array, intercept: Array, status: Array, num_steps: Array | int, optimality: Array
) -> Solution:
    """One dataset's `Solution`, blanked if its input was not valid."""
    valid = is_valid(status)
    steps = jnp.where(valid, num_steps, 0).astype(jnp.int32)
    coef, intercept, optimality = (blanked(x, valid) for x in (coef, intercept, optimality))
    return Solution(coef, intercept, status, steps, optimality)


def allowed_error(moments: Moments, response: Response, coef: Array) -> Array:
    """What the promise allows these coefficients, each scaled by its column's length."""
    size = norm(coef * moments.lengths)
    return promised_error(coef) * jnp.maximum(size, NEAR_ZERO * response.length)


def quick_solution(
    moments: Moments,
    response: Response,
    target: Target,
    coef: Array,
    violations: Array,
    trusted: Array,
    valid: Array,
    steps: Array | int = 1,
) -> Solution:
    """The answer of a solver that works from moments, and hands on what it cannot trust."""
    optimality = optimality_of(violations, response.size(moments, target.loc))
    trusted &= response.in_range & jnp.isfinite(coef).all() & target.accepts(optimality)
    valid &= moments.valid & target.valid() & ~jnp.isnan(response.energy)
    residual = None
    if target.tilt is not None:
        # A derivative is made of weighted residuals, and a heavy row's is a small difference.
        residual = moments.design.weigh(response.residual(moments, blanked(coef, valid)))
        moved = 4 * moments.rounding * (response.length + norm(coef * moments.lengths))
        heaviest = jnp.sqrt(moments.design.row_weights.max())
        trusted &= moved * heaviest <= ACCEPTED_ERROR / 3 * norm(residual)
    status = status_of(trusted, valid, UNFINISHED)
    found = solution(coef, response.intercept(moments, coef), status, steps, optimality)
    return found._replace(residual=residual)
