"""Fit and differentiate any convex prior, knowing only its prox.

The answer is the fixed point of `T(w) = prox(w - step · gradient(w))`. The proximal loop approaches
it. Newton's method on `T(w) = w` finishes the job, measures the error, and gives the derivatives.
The Jacobian of the prox stands for the active set and for the prior's curvature.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import alike, fori_loop, select, when, while_loop
from jaxmap._data.certify import optimality_of, solution
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO
from jaxmap._model.priors.base import Opaque, Prior
from jaxmap._model.priors.group_laplace import Grouping
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._solvers import least_squares
from jaxmap._solvers.barrier import central_point
from jaxmap._solvers.fista import fista, fista_params
from jaxmap._solvers.least_squares import LeastSquares, Prepared

# A Newton step costs about as much as this many proximal ones.
_STEPS_PER_ROUND = 16
_MOST_STEPS = 20_000
# A group lasso that has taken this many steps starts again from the barrier's answer.
_HARD_STEPS = 16 * _STEPS_PER_ROUND
# Evaluating T moves an entry by about this many roundings of its terms.
_ROUNDINGS = 4


def _prior(penalty: Penalty, loc: Array) -> Prior:
    assert isinstance(penalty.other, Grouping | Opaque)
    return penalty.other.prior(penalty, loc)


class ProximalMap(NamedTuple):
    """The map T for one dataset. It is finite whatever the input."""

    data: LeastSquares
    prior: Prior
    hessian: Array
    unit: Array  # gives the Hessian a unit diagonal
    step_size: Array

    @staticmethod
    def of(data: LeastSquares) -> "ProximalMap":
        """Choose the longest steps that are safe and that the prior's prox can take."""
        prior, noise = _prior(data.penalty, data.response.loc), data.penalty.noise
        constant = lax.stop_gradient(hessian := data.gram / noise / noise)
        largest = jnp.where(constant.any(), jnp.diag(constant).max(), 1)
        unit = lax.rsqrt(jnp.where(jnp.diag(constant) > 0, jnp.diag(constant), largest))
        metric = jnp.broadcast_to(prior._shared_steps(unit), unit.shape)
        # The Frobenius norm bounds the largest eigenvalue.
        lipschitz = norm(constant * jnp.outer(metric, metric))
        step_size = prior._shared_steps(unit * unit) / jnp.maximum(lipschitz, 1)
        return ProximalMap(data, prior, hessian, unit, step_size)

    def gradient(self, w: Array) -> Array:
        """The gradient of minus the log likelihood."""
        return -self.data.neg_gradient(w) / self.data.penalty.noise / self.data.penalty.noise

    def apply(self, w: Array) -> Array:
        """`T(w)`."""
        return self.prior.prox(w - self.step_size * self.gradient(w), self.step_size)

    def misfit(self, w: Array) -> Array:
        """`T(w) - w`, in units of `unit`."""
        return (self.apply(w) - w) / self.unit

    def jacobian(self, w: Array) -> Array:
        """The Jacobian of `-misfit`, in the same units."""
        of_prox = jax.jacfwd(self.prior.prox)(w - self.step_size * self.gradient(w), self.step_size)
        identity, steps = jnp.eye(len(w), dtype=w.dtype), jnp.broadcast_to(self.step_size, w.shape)
        change = dot(of_prox, identity - steps[:, None] * self.hessian)
        jacobian = identity - change * self.unit[None] / self.unit[:, None]
        # A coefficient of which nothing is known stays where it is.
        return jnp.where(jacobian.any(1)[:, None], jacobian, identity)

    def step_of(self, moved: "ProximalMap", w: Array) -> Array:
        """Take a Newton step from w for the map `moved`, with this one's Jacobian."""
        jacobian = jnp.where(self.data.valid, self.jacobian(w), jnp.eye(len(w), dtype=w.dtype))
        jacobian, misfit = alike((jacobian, moved.misfit(w)))
        constant = lax.stop_gradient(jacobian)

        def solve(matrix: Array, _: object, side: Array) -> Array:
            return jnp.nan_to_num(lapack.solve(matrix, side), posinf=0, neginf=0)

        solves = partial(solve, constant), partial(solve, constant.T)
        return w + self.unit * lax.custom_linear_solve(partial(dot, jacobian), misfit, *solves)


class _Iterate(NamedTuple):
    params: Array
    optimiser: optax.OptState
    steps: Array
    error: Array
    optimality: Array
    settled: Array


def _solve(prepared: Prepared, arguments: tuple[Penalty, Target]) -> Solution:
    (penalty, target), p = arguments, len(prepared[2])
    valid = least_squares.is_usable(prepared[0], *arguments)
    valid &= _prior(penalty, target.loc)._is_valid(p)
    mapping = ProximalMap.of(data := LeastSquares.of(prepared, penalty, target, valid))
    loc, y_length = data.response.loc, norm(data.y) / data.penalty.noise
    size, shares = y_length + norm(loc / mapping.unit), mapping.step_size / mapping.unit**2
    limit = _MOST_STEPS if target.max_steps is None else target.max_steps
    optimiser = fista(mapping.prior.prox, mapping.step_size)

    def step(_: int, state: _Iterate) -> _Iterate:
        updates, inner = optimiser.update(
            mapping.gradient(state.params), state.optimiser, state.params
        )
        params, steps = optax.apply_updates(state.params, updates), state.steps + 1
        moved = state._replace(params=params, optimiser=inner, steps=steps)
        return select(state.steps < limit, moved, state)

    def afresh(state: _Iterate, groups: Grouping) -> _Iterate:
        point = central_point(data, groups)
        return state._replace(params=point, optimiser=optimiser.init(point))

    def one_round(state: _Iterate) -> _Iterate:
        if isinstance(penalty.other, Grouping):
            is_hard = (state.steps == _HARD_STEPS) & ~state.settled
            state = when(is_hard, partial(afresh, groups=penalty.other), state)
        state = fori_loop(_STEPS_PER_ROUND, step, state)
        w = fista_params(state.optimiser)
        misfit = mapping.misfit(w)
        inverse = lapack.solve(mapping.jacobian(w), jnp.eye(p, dtype=w.dtype))
        newton, scaled = dot(inverse, misfit), w / mapping.unit
        rounding = _ROUNDINGS * roundoff(w) * (jnp.abs(scaled) + shares * (size + norm(scaled)))
        unseen = norm(inverse * rounding[None])
        optimality = optimality_of(misfit / shares, size)
        settled = (norm(newton) <= unseen) & jnp.isfinite(unseen) | (norm(misfit) <= norm(rounding))
        settled |= (target.tol is not None) & target.accepts(optimality)
        error = (norm(newton) + unseen) / jnp.maximum(norm(scaled), NEAR_ZERO * y_length)
        state = state._replace(error=error, optimality=optimality, settled=settled)
        leap = mapping.apply(w + mapping.unit * newton)
        better = ~settled & (state.steps < limit) & (norm(mapping.misfit(leap)) < norm(misfit))
        return select(better, state._replace(params=leap, optimiser=optimiser.init(leap)), state)

    start, unknown = data.start, jnp.full_like(size, jnp.inf)
    first = _Iterate(start, optimiser.init(start), jnp.int32(0), unknown, unknown, ~valid)
    state = while_loop(lambda state: ~state.settled & (state.steps < limit), one_round, first)
    coef = fista_params(state.optimiser)
    allowed = least_squares.allowed_error(coef, ACCEPTED_ERROR / 10)
    accurate = (state.error <= allowed) | (state.optimality == 0) & (size == 0)
    trusted = state.settled & (accurate if target.tol is None else target.accepts(state.optimality))
    trusted &= data.in_range(data.gram) & data.in_range(mapping.hessian)
    failure = jnp.where(state.settled, Status.ILL_CONDITIONED.value, Status.MAX_STEPS.value)
    status = status_of(trusted, valid, failure)
    return solution(coef, data.response.intercept(coef), status, state.steps, state.optimality)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a prior that is known by its prox."""
    return least_squares.stages(_solve, problem, options)
