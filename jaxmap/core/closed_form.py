"""The MAP estimate under a Gaussian prior, with a bound on its own error:

    w = loc + jnp.linalg.solve(XᵀWX + σ²Σ⁻¹, XᵀW(y - X loc))

That is what `method="solve"` runs. Otherwise Cholesky's method solves, and one factor serves every
y. A fit that the bound cannot vouch for is refined from its residual, or else left unfinished.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.certify import allowed_error, quick_solution
from jaxmap._data.design import Design, design_stages, in_range, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.cholesky import Cholesky
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._model.accuracy import NEAR_ZERO, is_within
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import when, while_loop

# Each refinement step multiplies the error by `rounding · ‖A⁻¹‖`. Beyond this, passes are quicker.
_SLOWEST_CONTRACTION = 0.05
_REFINEMENT_STEPS = 3
# Float64 has digits to spare under the promise, but its users expect to get them: it is
# refined whenever ‖A⁻¹‖ is above this.
_UNREFINED_FLOAT64 = 30


class _System(NamedTuple):
    """`A = XᵀWX + ridge`, in units that make its diagonal 1."""

    design: Design
    ridge: Array  # σ² times the prior's precision: a diagonal or a matrix
    unit: Array  # 0 for a pinned coefficient
    factor: Cholesky
    inverse_norm: Array
    prior_rounding: Array  # the relative error of a matrix `ridge`, which refinement cannot see
    solve_error: Array  # relative
    valid: Array


def penalise(ridge: Array, offset: Array) -> Array:
    """`ridge · offset`."""
    return ridge * offset if ridge.ndim == 1 else dot(offset, ridge)


def solver(options: Options, factor: Cholesky) -> Callable[[Array], Array]:
    """The function that multiplies by `A⁻¹`."""
    if options.method == "solve":
        return partial(lapack.looping_on_cpu(jnp.linalg.solve), factor.matrix)
    return factor.solve


def _factorise(design: Design, penalty: Penalty) -> _System:
    assert design.gram is not None
    p = len(design.squares)
    pinned, ridge = penalty.pinned(p), penalty.ridge(p)
    diagonal = design.squares + (ridge if ridge.ndim == 1 else jnp.diag(ridge))
    unit = jnp.where(pinned, 0, lax.rsqrt(diagonal))
    factor = Cholesky.of(design.gram + (ridge if ridge.ndim == 2 else 0), unit)
    inverse_norm = factor.inverse_norm()
    prior_rounding = jnp.asarray(0 if ridge.ndim == 1 else roundoff(ridge), ridge.dtype)
    if penalty.cov is not None and penalty.spectrum is not None:
        prior_rounding += penalty.spectrum.inverse_error.astype(ridge.dtype)
    error = (design.rounding + prior_rounding) * inverse_norm
    error = jnp.where((pinned | in_range(diagonal)).all(), error, jnp.inf)
    valid = design.valid & penalty.valid()
    return _System(design, ridge, unit, factor, inverse_norm, prior_rounding, error, valid)


class _Refinement(NamedTuple):
    scaled: Array  # the offset, in A's units
    error: Array
    violations: Array
    steps: Array


def _solve(options: Options, system: _System, target: Target) -> Solution:
    design, ridge, unit, factor, inverse_norm, *_ = system
    response, solve = respond(design, target), solver(options, factor)
    loc, contracts = response.loc, system.solve_error < _SLOWEST_CONTRACTION

    def accurate(state: _Refinement) -> Array:
        return is_within(state.error, allowed_error(response, loc + unit * state.scaled))

    def refine(state: _Refinement) -> _Refinement:
        offset = unit * state.scaled
        residual = response.y - design.predict(loc + offset)
        neg_gradient = design.correlate(residual) - penalise(ridge, offset)
        step = solve(unit * neg_gradient)
        # The gradient's own rounding passes for signal, so the step does not show it.
        unseen = roundoff(unit) * jnp.sqrt(jnp.sum(design.weigh(residual) * residual))
        unseen += system.prior_rounding * norm(state.scaled)
        error = 2 * norm(step) + unseen * inverse_norm
        return _Refinement(state.scaled + step, error, unit * neg_gradient, state.steps + 1)

    def inexact(state: _Refinement) -> Array:
        spare = (state.steps == 1) & (inverse_norm > _UNREFINED_FLOAT64) & (unit.dtype == "f8")
        refinable = contracts & (state.steps <= _REFINEMENT_STEPS) & jnp.isfinite(state.error)
        return refinable & system.valid & (spare | ~accurate(state))

    side = unit * response.correlations_at_loc()
    scaled = solve(side)
    size = jnp.maximum(norm(scaled) + norm(loc * design.lengths), NEAR_ZERO * response.length)
    violations = side - dot(scaled, factor.matrix)
    first = _Refinement(scaled, system.solve_error * size, violations, jnp.int32(1))
    state = when(inexact(first), partial(while_loop, inexact, refine), first)
    coef, trusted = loc + unit * state.scaled, contracts & accurate(state)
    found = quick_solution(response, coef, state.violations, trusted, system.valid, state.steps)
    if not options.keeps_root:
        return found
    gain = jnp.where(contracts, inverse_norm * design.cancellation, jnp.inf)
    return found._replace(directions=factor.directions * unit[None], gain=gain)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior and no more columns than rows."""
    n, p = problem.X.shape[-2:]
    return [
        *design_stages(problem, options),
        Stage(_factorise, problem.penalty, 2 * p * p),
        Stage(partial(_solve, options), problem.target, n + 2 * p),
    ]
