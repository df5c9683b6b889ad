"""Turn a solver's point and its error bound into an answer with a status."""

import jax.numpy as jnp
from jax import Array

from jaxmap._data.design import Response
from jaxmap._data.problem import Solution
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import norm
from jaxmap._model.accuracy import NEAR_ZERO, is_within, promised_error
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


def allowed_error(response: Response, coef: Array) -> Array:
    """The error that the promise allows these coefficients, each times its column's length."""
    size = norm(coef * response.design.lengths)
    return promised_error(coef) * jnp.maximum(size, NEAR_ZERO * response.length)


def quick_solution(
    response: Response,
    coef: Array,
    violations: Array,
    trusted: Array,
    valid: Array,
    steps: Array | int = 1,
) -> Solution:
    """The answer of a solver that works from a `Design`, and hands on what it cannot trust."""
    optimality, valid = optimality_of(violations, response.size), valid & response.valid
    trusted &= response.in_range & jnp.isfinite(coef).all() & response.target.accepts(optimality)
    status = status_of(trusted, valid, UNFINISHED)
    return solution(coef, response.intercept(coef), status, steps, optimality)


def whitened_solution(
    response: Response,
    scales: Array,
    strength: Array | float,
    whitened: Array,
    solve_error: Array,
    valid: Array,
) -> Solution:
    """The answer `loc + scales · whitened` of a ridge fit in the prior's units.

    There the penalty is `strength · ‖whitened‖² / 2`, and the solve has this relative error.
    """
    design, coef = response.design, response.loc + scales * whitened
    if design.gram is None:
        correlations = design.correlate(response.y - design.predict(coef))
    else:
        correlations = response.correlations - design.multiply(coef)
    lengths = scales * design.lengths
    violations = (scales * correlations - strength * whitened) / jnp.sqrt(lengths**2 + strength)
    # The longest whitened column converts the error to the data's units.
    size = norm(whitened) * lengths.max() + norm(response.loc * design.lengths)
    trusted = is_within(solve_error * size, allowed_error(response, coef))
    return quick_solution(response, coef, violations, trusted, valid)
