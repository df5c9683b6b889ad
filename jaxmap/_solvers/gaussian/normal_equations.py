"""The Gaussian closed form `A⁻¹ XᵀWy`, from the Gram matrix, with a bound on its own error."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import when, while_loop
from jaxmap._data.moments import Moments, in_range, moment_stages, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._model.accuracy import NEAR_ZERO
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.certify import allowed_error, quick_solution

# Each refinement step multiplies the error by `rounding · ‖A⁻¹‖`. Beyond this, QR is quicker.
_SLOWEST_CONTRACTION = 0.05
_REFINEMENT_STEPS = 3
# Float64 has digits to spare under the promise, but its users expect to get them: it is
# refined whenever ‖A⁻¹‖ is above this.
_UNREFINED_FLOAT64 = 30


class _System(NamedTuple):
    """`A = XᵀWX + ridge`, in units that make its diagonal 1."""

    moments: Moments
    ridge: Array  # σ² times the prior's precision: a diagonal or a matrix
    unit: Array  # 0 for a pinned coefficient
    matrix: Array
    root: Array
    inverse_norm: Array
    prior_rounding: Array  # the relative error of a matrix `ridge`, which refinement cannot see
    contraction: Array  # the relative error of a solve
    valid: Array


def penalise(ridge: Array, offset: Array) -> Array:
    """`ridge · offset`."""
    return ridge * offset if ridge.ndim == 1 else dot(offset, ridge)


def _factorise(moments: Moments, penalty: Penalty) -> _System:
    assert moments.gram is not None
    p = len(moments.squares)
    pinned, ridge = penalty.pinned(p), penalty.ridge(p)
    diagonal = moments.squares + (ridge if ridge.ndim == 1 else jnp.diag(ridge))
    unit = jnp.where(pinned, 0, lax.rsqrt(diagonal))
    matrix = roots.unit_diagonal(moments.gram + (ridge if ridge.ndim == 2 else 0), unit)
    root = roots.from_gram(matrix)
    inverse_norm = roots.inverse_norm(root)
    prior_rounding = jnp.asarray(0 if ridge.ndim == 1 else roundoff(ridge), ridge.dtype)
    if penalty.cov is not None and penalty.spectrum is not None:
        prior_rounding += penalty.spectrum.inverse_error.astype(ridge.dtype)
    contraction = (moments.rounding + prior_rounding) * inverse_norm
    contraction = jnp.where((pinned | in_range(diagonal)).all(), contraction, jnp.inf)
    valid = moments.valid & penalty.valid()
    return _System(
        moments, ridge, unit, matrix, root, inverse_norm, prior_rounding, contraction, valid
    )


class _State(NamedTuple):
    scaled: Array  # the offset, in A's units
    error: Array
    violations: Array
    steps: Array


def _solve(method: str, system: _System, target: Target) -> Solution:
    moments, unit, inverse_norm = system.moments, system.unit, system.inverse_norm
    response, loc = respond(moments, target), jnp.broadcast_to(target.loc, unit.shape)
    contracts = system.contraction < _SLOWEST_CONTRACTION

    def solve(side: Array) -> Array:
        if method == "solve":
            return lapack.solve(system.matrix, side)
        return roots.solve(system.root, side)

    def accurate(state: _State) -> Array:
        return state.error <= allowed_error(moments, response, loc + unit * state.scaled)

    def refine(state: _State) -> _State:
        offset = unit * state.scaled
        residual = response.y - moments.design.predict(loc + offset)
        descent = moments.correlate(residual) + response.tilt - penalise(system.ridge, offset)
        step = solve(unit * descent)
        # The gradient's own rounding passes for signal, so the step does not show it.
        unseen = roundoff(unit) * jnp.sqrt(jnp.sum(moments.design.weigh(residual) * residual))
        unseen += system.prior_rounding * norm(state.scaled)
        error = 2 * norm(step) + unseen * inverse_norm
        return _State(state.scaled + step, error, unit * descent, state.steps + 1)

    def inexact(state: _State) -> Array:
        spare = (state.steps == 1) & (inverse_norm > _UNREFINED_FLOAT64) & (unit.dtype == "f8")
        refinable = contracts & (state.steps <= _REFINEMENT_STEPS) & jnp.isfinite(state.error)
        return refinable & system.valid & (spare | ~accurate(state))

    side = unit * (response.correlations - moments.multiply_loc(loc))
    scaled = solve(side)
    size = jnp.maximum(norm(scaled) + norm(loc * moments.lengths), NEAR_ZERO * response.length)
    first = _State(
        scaled, system.contraction * size, side - dot(scaled, system.matrix), jnp.int32(1)
    )
    state = when(inexact(first), partial(while_loop, inexact, refine), first)
    coef, trusted = loc + unit * state.scaled, contracts & accurate(state)
    return quick_solution(
        moments, response, target, coef, state.violations, trusted, system.valid, state.steps
    )


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior and no more columns than rows."""
    n, p = problem.X.shape[-2:]
    return [
        *moment_stages(problem, options),
        Stage(_factorise, problem.penalty, 2 * p * p),
        Stage(partial(_solve, options.method), problem.target, n + 2 * p),
    ]
