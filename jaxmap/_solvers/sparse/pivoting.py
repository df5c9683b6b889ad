"""The quick Laplace solver: an active-set method that pivots one column in or out at each step.

Sweeping the Gram matrix on the support S gives a tableau whose row j holds, for the columns in S,
how their coefficients answer to j, and for the others, how their correlations do. A step needs one
row, and changes the tableau by rank one, so the tableau is kept as the list of those changes. As
in Lawson and Hanson's method, the point moves toward the minimum on the support until a
coefficient reaches `loc`, and the objective never rises.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import any_in_chunk, fori_loop, while_loop
from jaxmap._batching.stages import count
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.products import combine_rows, roundoff
from jaxmap._solvers.sparse.form import Hessian, excess, pose
from jaxmap._solvers.sparse.tableau import (
    SLACK_ROUNDINGS,
    SMALLEST_PIVOT,
    HessianRows,
    certified_gap,
    entry,
    scaled_stages,
)

# On an accelerator each test of the loop waits for the host.
_STEPS_PER_TEST = 8
# When the list of changes is full, the tableau is built afresh on the current support.
_MOST_ATTEMPTS = 8
# One score ranks all candidates: entering columns in (0, 1], leaving ones by how soon they
# block, and above all those that a warm start or a flat prior puts in the support.
_LEAVING, _FORCED = 4.0, 8.0


class _Plan(NamedTuple):
    """What the loop needs to know at compile time."""

    capacity: int
    positive: bool
    own: bool  # whether no two datasets share an X


class _Task(NamedTuple):
    """The arrays that the loop needs."""

    rows: HessianRows
    correlations: Array
    l1: Array
    smallest_pivot: Array
    start: Array
    steps: Array
    max_steps: Array
    usable: Array


class _State(NamedTuple):
    vectors: Array  # the tableau is A - Σ weight · vector vectorᵀ - 2 diag(active)
    weights: Array
    diagonal: Array
    point: Array
    aim: Array  # on the support, its minimum; elsewhere, the correlation at that minimum
    signs: Array
    active: Array
    steps: Array
    running: Array
    changes: Array


def _capacity(n: int, p: int) -> int:
    """Room for a full support, and for some columns to leave on the way."""
    return _STEPS_PER_TEST * ((min(n, p) * 5 // 4 + 16) // _STEPS_PER_TEST)


def _tableau_row(task: _Task, state: _State, index: Array, plan: _Plan) -> Array:
    shares = entry(state.vectors.T, index) * state.weights
    return task.rows.at(index, plan.own) - combine_rows(shares, state.vectors, own=True)


def _step(plan: _Plan, task: _Task, state: _State) -> _State:
    _, _, diagonal, point, aim, signs, active, steps, running, changes = state
    columns = jnp.arange(len(aim), dtype=jnp.int32)
    forced = ~active & ((point != 0) | ((task.l1 == 0) & (not plan.positive)))
    violation = excess(aim, task.l1, plan.positive) - SLACK_ROUNDINGS * roundoff(aim)
    score = jnp.where(active, 0, jnp.minimum(violation, 1))
    score = jnp.where(active & (signs * aim < 0), _LEAVING - point / (point - aim), score)
    score = jnp.where(forced, _FORCED, score)
    best = score.max()
    index = jnp.where(score == best, columns, len(aim) - 1).min()
    leaving, forcing = (best > 1) & (best < _FORCED), best == _FORCED

    row = _tableau_row(task, state, index, plan)
    pivot, value, sign, l1 = (entry(x, index) for x in (diagonal, aim, signs, task.l1))
    share = jnp.where(running & ~forcing, jnp.where(leaving, _LEAVING - best, 1), 0)
    point = jnp.where(active, point + share * (aim - point), point)
    running &= (best > 0) & (leaving | (pivot > task.smallest_pivot))
    running &= forcing | (steps < task.max_steps)
    sign = jnp.where(leaving | forcing, sign, jnp.sign(value))
    weight, bound = jnp.where(running, 1 / pivot, 0), jnp.where(running, sign * l1, 0)
    move = jnp.where(leaving, value, value - bound) * weight
    chosen = (columns == index) & running
    vector = jnp.where(chosen, jnp.where(leaving, pivot + 1, pivot - 1), row)
    return _State(
        lax.dynamic_update_index_in_dim(state.vectors, vector, changes, 0),
        lax.dynamic_update_index_in_dim(state.weights, weight, changes, 0),
        jnp.where(chosen, -weight, diagonal - weight * row * row),
        jnp.where(chosen & leaving, 0, point),
        jnp.where(chosen, jnp.where(leaving, bound - move, move), aim - move * row),
        jnp.where(chosen, jnp.where(leaving, 0, sign), signs),
        active ^ chosen,
        steps + (running & ~forcing).astype(jnp.int32),
        running,
        changes + 1,
    )


class _Outcome(NamedTuple):
    point: Array
    support: Array
    diagonal: Array
    steps: Array
    unfinished: Array
    attempts: Array


def _pivot(plan: _Plan, task: _Task) -> _Outcome:
    def advance(state: _State) -> _State:
        return fori_loop(_STEPS_PER_TEST, lambda _, state: _step(plan, task, state), state)

    def attempt(last: _Outcome) -> _Outcome:
        p, dtype = len(task.l1), task.l1.dtype
        first = _State(
            jnp.zeros((plan.capacity, p), dtype),
            jnp.zeros(plan.capacity, dtype),
            jnp.ones(p, dtype),
            last.point,
            task.correlations,
            jnp.where((task.l1 > 0) | plan.positive, jnp.sign(last.point), 0),
            jnp.zeros(p, bool),
            last.steps,
            last.unfinished,
            jnp.int32(0),
        )
        state = while_loop(
            lambda state: any_in_chunk(state.running) & (state.changes < plan.capacity),
            advance,
            first,
        )
        again = state.running & (state.steps > last.steps)
        return _Outcome(
            state.point, state.active, state.diagonal, state.steps, again, last.attempts + 1
        )

    first = _Outcome(
        task.start,
        jnp.zeros_like(task.l1, bool),
        jnp.ones_like(task.l1),
        task.steps,
        task.usable,
        jnp.int32(0),
    )
    return while_loop(
        lambda last: last.unfinished & (last.attempts < _MOST_ATTEMPTS), attempt, first
    )


def _solve(options: Options, plan: _Plan, system: Hessian, target: Target) -> Solution:
    lasso, moments = pose(system, target, options.positive), system.moments
    task = _Task(
        HessianRows.of(system),
        lasso.correlations,
        lasso.l1,
        SMALLEST_PIVOT * moments.rounding,
        lasso.start,
        lasso.steps_taken,
        lasso.max_steps,
        lasso.usable,
    )
    outcome = _pivot(plan, task)
    descent = lasso.correlations - system.multiply(outcome.point)
    gap = certified_gap(lasso, outcome.point, descent, outcome.support, outcome.diagonal)
    return lasso.finish(outcome.point, descent, gap, outcome.steps)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Laplace or elastic net prior."""
    n, p = problem.X.shape[-2:]
    own = count(problem.X, problem.rank) == count(problem, problem.rank)
    plan = _Plan(_capacity(n, p), options.positive, own)
    history = plan.capacity * p
    return [
        *scaled_stages(problem, options),
        Stage(partial(_solve, options, plan), problem.target, n + 8 * p + history),
    ]
