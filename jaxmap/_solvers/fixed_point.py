"""Fit and differentiate any convex prior, knowing only its prox.

The answer is the fixed point of `T(w) = prox(w - step · gradient(w))`. The proximal loop approaches
it. Newton's method on `T(w) = w` finishes the job, measures the error, and gives the derivatives.
The Jacobian of the prox stands for the active set and for the prior's curvature.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import alike, fori_loop, select, while_loop
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._data.rows import Block, block_of, centre
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, is_valid, status_of
from jaxmap._solvers.certify import optimality_of, solution
from jaxmap._solvers.fista import fista, fista_params

# A Newton step costs about as much as this many proximal ones.
_STEPS_PER_ROUND = 16
_MOST_STEPS = 20_000
# Evaluating T moves an entry by about this many roundings of its terms.
_ROUNDINGS = 4


class _Map(NamedTuple):
    """T for one dataset, with the intercept centred out. It is finite whatever the input."""

    block: Block
    y: Array
    level: Array  # the mean of y
    noise: Array
    prior: Prior
    hessian: Array
    unit: Array  # gives the Hessian a unit diagonal
    step_size: Array

    def gradient(self, w: Array) -> Array:
        rows = self.block.rows
        return row_dot((dot(rows, w) - self.y) / self.noise / self.noise, rows)

    def apply(self, w: Array) -> Array:
        return self.prior.prox(w - self.step_size * self.gradient(w), self.step_size)

    def misfit(self, w: Array) -> Array:
        """`T(w) - w`, in units of `unit`."""
        return (self.apply(w) - w) / self.unit

    def jacobian(self, w: Array) -> Array:
        """That of `-misfit`, in the same units."""
        of_prox = jax.jacfwd(self.prior.prox)(w - self.step_size * self.gradient(w), self.step_size)
        identity, steps = jnp.eye(len(w), dtype=w.dtype), jnp.broadcast_to(self.step_size, w.shape)
        change = dot(of_prox, identity - steps[:, None] * self.hessian)
        jacobian = identity - change * self.unit[None] / self.unit[:, None]
        # A coefficient of which nothing is known stays where it is.
        return jnp.where(jacobian.any(1)[:, None], jacobian, identity)

    def intercept(self, w: Array) -> Array:
        return self.level - dot(self.block.mean.value, w)


def _summarise(fit_intercept: bool, X: Array, weights: Array | None) -> tuple[Block, Array]:
    block = block_of(X, weights, fit_intercept)
    return block, row_dot(block.rows, block.rows)


def _map(
    fit_intercept: bool, design: tuple[Block, Array], penalty: Penalty, target: Target, valid: Array
) -> _Map:
    block, gram = design
    penalty, loc = jax.tree.map(lambda x: jnp.where(valid, x, 1), (penalty, target.loc))
    y, level = centre(
        jnp.where(valid & (block.weights > 0), target.y, 0), block.weights, fit_intercept
    )
    noise, prior = penalty.noise, penalty.other.prior(penalty, loc)
    hessian = gram / noise / noise
    constant = lax.stop_gradient(hessian)
    largest = jnp.where(constant.any(), jnp.diag(constant).max(), 1)
    unit = lax.rsqrt(jnp.where(jnp.diag(constant) > 0, jnp.diag(constant), largest))
    metric = jnp.broadcast_to(prior._shared_steps(unit), unit.shape)
    # The Frobenius norm bounds the largest eigenvalue.
    lipschitz = norm(constant * jnp.outer(metric, metric))
    step_size = prior._shared_steps(unit * unit) / jnp.maximum(lipschitz, 1)
    return _Map(block, y, level.value, noise, prior, hessian, unit, step_size)


class _State(NamedTuple):
    params: Array
    optimiser: Any
    steps: Array
    error: Array
    optimality: Array
    settled: Array


def _solve(
    options: Options, design: tuple[Block, Array], arguments: tuple[Penalty, Target]
) -> Solution:
    (penalty, target), block = arguments, design[0]
    p = block.rows.shape[1]
    valid = (
        block.valid
        & penalty.valid()
        & target.valid()
        & penalty.other.prior(penalty, target.loc)._is_valid(p)
    )
    valid &= jnp.all(jnp.isfinite(target.y) | (block.weights == 0))
    mapping = _map(options.fit_intercept, design, penalty, target, valid)
    loc, y_length = jnp.broadcast_to(target.loc, p), norm(mapping.y) / mapping.noise
    size, shares = y_length + norm(loc / mapping.unit), mapping.step_size / mapping.unit**2
    limit = _MOST_STEPS if target.max_steps is None else target.max_steps
    optimiser = fista(mapping.prior.prox, mapping.step_size)

    def step(_: int, state: _State) -> _State:
        updates, inner = optimiser.update(
            mapping.gradient(state.params), state.optimiser, state.params
        )
        params, steps = optax.apply_updates(state.params, updates), state.steps + 1
        moved = state._replace(params=params, optimiser=inner, steps=steps)
        return select(state.steps < limit, moved, state)

    def one_round(state: _State) -> _State:
        state = fori_loop(_STEPS_PER_ROUND, step, state)
        w = fista_params(state.optimiser)
        misfit, inverse = (
            mapping.misfit(w),
            lapack.solve(mapping.jacobian(w), jnp.eye(p, dtype=w.dtype)),
        )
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

    start = loc if target.init is None else jnp.where(jnp.isfinite(target.init), target.init, loc)
    unknown = jnp.full_like(size, jnp.inf)
    first = _State(start, optimiser.init(start), jnp.int32(0), unknown, unknown, ~valid)
    state = while_loop(lambda state: ~state.settled & (state.steps < limit), one_round, first)
    coef = fista_params(state.optimiser)
    accurate = (state.error <= ACCEPTED_ERROR / 10) | (state.optimality == 0) & (size == 0)
    trusted = state.settled & (accurate if target.tol is None else target.accepts(state.optimality))
    failure = jnp.where(state.settled, Status.ILL_CONDITIONED.value, Status.MAX_STEPS.value)
    status = status_of(trusted, valid, failure)
    return solution(coef, mapping.intercept(coef), status, state.steps, state.optimality)


def stages(problem: Problem, options: Options, solve: Callable = _solve) -> list[Stage]:
    """The pipeline for a prior that is known by its prox, or for another that needs the same."""
    n, p = problem.X.shape[-2:]
    return [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(partial(_summarise, options.fit_intercept), problem.weights, (n + p) * p),
        Stage(partial(solve, options), (problem.penalty, problem.target), 2 * n + 4 * p * p),
    ]


def newton_step(options: Options, designs: list, arguments: tuple) -> tuple[Array, Array]:
    """The `step` of `derivative_stages` for a prior that is known by its prox."""
    penalties, targets, coef, valid = arguments
    moving, standing = map(
        partial(_map, options.fit_intercept), designs, penalties, targets, (valid, valid)
    )

    def stepped(mapping: _Map, coef: Array) -> Array:
        jacobian = jnp.where(valid, standing.jacobian(coef), jnp.eye(len(coef), dtype=coef.dtype))
        jacobian, misfit = alike((jacobian, mapping.misfit(coef)))
        constant = lax.stop_gradient(jacobian)

        def solve(matrix: Array, side: Array) -> Array:
            return jnp.nan_to_num(lapack.solve(matrix, side), posinf=0, neginf=0)

        return coef + standing.unit * lax.custom_linear_solve(
            partial(dot, jacobian),
            misfit,
            lambda _, side: solve(constant, side),
            lambda _, side: solve(constant.T, side),
        )

    coef = jnp.where(valid, coef, 0)
    if coef.dtype != options.dtype:  # the first step restores the digits that rounding took
        coef = stepped(standing, coef)
    coef = stepped(moving, coef)
    return jnp.where(valid, coef, 0), jnp.where(valid, moving.intercept(coef), 0)


def derivative_stages(step: Callable, tree: tuple, options: Options) -> list[Stage]:
    """The pipeline for one Newton step, which has the answer's derivatives; see `derivatives`."""
    *both, result = tree
    n, p = both[0].X.shape[-2:]
    rest = [x.penalty for x in both], [x.target for x in both], result.coef, is_valid(result.status)

    def designs(rows: list[Array], weights: list[Array | None]) -> list:
        return list(map(partial(_summarise, options.fit_intercept), rows, weights))

    return [
        Stage(lambda _, rows: rows, [x.X for x in both], 0),
        Stage(designs, [x.weights for x in both], (n + p) * p),
        Stage(partial(step, options), rest, 2 * n + 4 * p * p),
    ]
