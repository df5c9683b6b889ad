"""The quick Laplace solver: an active-set method that pivots one column in or out at each step.

Sweeping the Gram matrix on the support S gives a tableau whose row j holds, for the columns in S,
how their coefficients answer to j, and for the others, how their correlations do. A step needs one
row, and changes the tableau by rank one, so the tableau is kept as the list of those changes. As
in Lawson and Hanson's method, the point moves toward the minimum on the support until a
coefficient reaches `loc`, and the objective never rises. Along a path, each penalty goes on from
the last one's tableau.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import any_in_chunk, fori_loop, select, while_loop
from jaxmap._batching.stages import map_stages
from jaxmap._data.design import design_stages
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.products import roundoff
from jaxmap._model.status import UNFINISHED
from jaxmap._solvers.sparse.form import SMALLEST_PIVOT, Hessian, Lasso, excess, pose, scale_columns

# A violation under this many roundings of ‖y‖ does not bring a column in.
_SLACK_ROUNDINGS = 4
# The Gram matrix is formed unless it is more than this many times the size of X.
_WIDEST_GRAM = 4
# On an accelerator each test of the loop waits for the host.
_STEPS_PER_TEST = 8
# When the list of changes is full, the tableau is built afresh on the current support.
_MOST_ATTEMPTS = 8
# One score ranks all candidates: entering columns in (0, 1], leaving ones by how soon they
# block, and above all those that a warm start or a flat prior puts in the support.
_LEAVING, _FORCED = 4.0, 8.0


class _Progress(NamedTuple):
    """The part of the loop's state that outlasts a tableau."""

    point: Array
    steps: Array
    place: Array  # along the path; past its end once the dataset is done
    found: tuple[Array, ...]  # at each place: the arguments of `Lasso.finish`


class _Tableau(NamedTuple):
    vectors: Array  # it is A - Σ weight · vector vectorᵀ, off its diagonal
    weights: Array
    changes: Array
    diagonal: Array
    active: Array
    signs: Array
    aim: Array  # on the support, its minimum; elsewhere, the correlation at that minimum
    rate: Array  # at which `aim` falls as the penalty's strength rises


def _step(lasso: Lasso, strengths: Array, state: tuple[_Progress, _Tableau]) -> tuple:
    (point, steps, place, found), (vectors, weights, changes, diagonal, *rest) = state
    active, signs, aim, rate = rest
    columns, strength = jnp.arange(len(aim), dtype=jnp.int32), strengths[place]
    forced = ~active & ((point != 0) | ((lasso.l1 == 0) & (not lasso.positive)))
    violation = excess(aim, strength * lasso.l1, lasso.positive) - _SLACK_ROUNDINGS * roundoff(aim)
    score = jnp.where(active, 0, jnp.minimum(violation, 1))
    score = jnp.where(active & (signs * aim < 0), _LEAVING - point / (point - aim), score)
    score = jnp.where(forced, _FORCED, score)
    best = score.max()
    # With nothing left to do, the row to fetch is the one that shows the inverse's largest gain.
    score = jnp.where(best > 0, score, -diagonal)
    index = jnp.where(score == score.max(), columns, len(aim) - 1).min()
    leaving, forcing = (best > 1) & (best < _FORCED), best == _FORCED

    row = lasso.system.row(index) - jnp.sum((vectors.T[index] * weights)[:, None] * vectors, 0)
    pivot, value, running = diagonal[index], aim[index], place < len(strengths)
    share = jnp.where(running & ~forcing, jnp.where(leaving, _LEAVING - best, 1), 0)
    point = jnp.where(active, point + share * (aim - point), point)
    moving = running & (best > 0)
    moving &= leaving | (pivot > SMALLEST_PIVOT * lasso.system.design.rounding)
    if (limit := lasso.response.target.max_steps) is not None:
        moving &= forcing | (steps < limit)
    sign = jnp.where(leaving | forcing, signs[index], jnp.sign(value))
    weight, bound = jnp.where(moving, 1 / pivot, 0), jnp.where(moving, sign * lasso.l1[index], 0)
    chosen = (columns == index) & moving

    def swept(values: Array, bound: Array) -> Array:
        move = jnp.where(leaving, values[index], values[index] - bound) * weight
        return jnp.where(chosen, jnp.where(leaving, bound - move, move), values - move * row)

    # Rounding must not turn the sign that marks the support.
    marked = jnp.where(active, jnp.minimum(diagonal, -1), jnp.maximum(diagonal, 0))
    gain = jnp.sum(jnp.where(active & (columns != index), row, 0) ** 2) / -pivot - pivot
    gain = jnp.where((best <= 0) & (pivot < 0), gain, jnp.inf)
    here = zip(found, (point, marked, gain, steps), strict=True)
    found = tuple(record.at[place].set(value, mode="drop") for record, value in here)
    place += (running & ~moving).astype(jnp.int32)
    vector = jnp.where(chosen, jnp.where(leaving, pivot + 1, pivot - 1), row)
    steps += (moving & ~forcing).astype(jnp.int32)
    return _Progress(jnp.where(chosen & leaving, 0, point), steps, place, found), _Tableau(
        lax.dynamic_update_index_in_dim(vectors, vector, changes, 0),
        lax.dynamic_update_index_in_dim(weights, weight, changes, 0),
        changes + 1,
        jnp.where(chosen, -weight, diagonal - weight * row * row),
        active ^ chosen,
        jnp.where(chosen, jnp.where(leaving, 0, sign), signs),
        swept(aim, strength * bound) + (strength - strengths[place]) * rate,
        swept(rate, -bound) if len(strengths) > 1 else rate,
    )


def _capacity(n: int, p: int, places: int) -> int:
    """Room for a full support, for some columns to leave on the way, and for each place's end."""
    return _STEPS_PER_TEST * ((min(n, p) * 5 // 4 + 15 + places) // _STEPS_PER_TEST)


def _pivot(lasso: Lasso, strengths: Array) -> tuple[Array, ...]:
    (n, p), places, zeros = lasso.system.design.X.shape, len(strengths), 0 * lasso.start
    capacity, none = _capacity(n, p, places), jnp.int32(0)

    def attempt(last: tuple[_Progress, Array]) -> tuple[_Progress, Array]:
        vectors = jnp.zeros((capacity, p), zeros.dtype)
        signs = jnp.where((lasso.l1 > 0) | lasso.positive, jnp.sign(last[0].point), 0)
        columns = (zeros + 1, jnp.zeros(p, bool), signs, lasso.correlations, zeros)
        progress, _ = while_loop(
            lambda state: any_in_chunk(state[0].place < places) & (state[1].changes < capacity),
            partial(fori_loop, _STEPS_PER_TEST, lambda _, state: _step(lasso, strengths, state)),
            (last[0], _Tableau(vectors, vectors[:, 0], none, *columns)),
        )
        return progress, last[1] + 1

    unknown = jnp.zeros((places, p), zeros.dtype)
    found = (unknown, unknown, unknown[:, 0], jnp.zeros(places, jnp.int32))
    first = _Progress(lasso.start, none, jnp.where(lasso.usable, none, places), found)
    return while_loop(
        lambda last: (last[0].place < places) & (last[1] < _MOST_ATTEMPTS), attempt, (first, none)
    )[0].found


def _solve(positive: bool, system: Hessian, arguments: tuple[Target, Array | None]) -> Solution:
    lasso, factors = pose(system, arguments[0], positive), arguments[1]
    if factors is None:
        return lasso.finish(*(x[0] for x in _pivot(lasso, jnp.ones_like(lasso.start[:1]))))
    allowed = (factors > 0) & jnp.isfinite(factors)
    strengths = 1 / jnp.where(allowed, factors, 1)

    def finish(strength: Array, valid: Array, *found: Array) -> Solution:
        return lasso._replace(l1=lasso.l1 * strength, valid=lasso.valid & valid).finish(*found)

    return jax.vmap(finish)(strengths, allowed, *_pivot(lasso, strengths))


def solve(problem: Problem, options: Options, previous: Solution | None) -> Solution:
    """The first solver for a Laplace or elastic net prior."""
    (n, p), factors, places = problem.X.shape[-2:], None, 1
    if problem.path is not None:
        (scale, factors), places = problem.path, problem.path.factors.shape[-1]
        problem = problem._replace(penalty=problem.penalty._replace(laplace_scale=scale), path=None)
        problem = jax.tree.map(partial(jnp.squeeze, axis=problem.rank - 1), problem)
    floats = n + (8 + 3 * places + _capacity(n, p, places)) * p
    stages = [
        *design_stages(problem, options, with_gram=p <= _WIDEST_GRAM * n),
        Stage(scale_columns, problem.penalty, 2 * p),
        Stage(partial(_solve, options.positive), (problem.target, factors), floats),
    ]
    found = map_stages(stages, problem.rank, options.chunking)
    return found if previous is None else select(previous.status == UNFINISHED, found, previous)
