"""The whole Laplace path of one dataset, by following it from kink to kink.

With λ for one over the factor on the scale, the coefficients on a fixed support and the
correlations off it are both `base - λ · slope`. As λ falls, a column enters or leaves, which is one
pivot of the tableau in `pivoting`. So the steps do not grow with the number of factors.
Each answer is then certified against the Gram matrix, as that solver's are.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import any_in_chunk, while_loop
from jaxmap._batching.stages import map_stages
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.products import combine_rows, roundoff
from jaxmap._solvers.sparse.form import Hessian, pose
from jaxmap._solvers.sparse.tableau import (
    SLACK_ROUNDINGS,
    SMALLEST_PIVOT,
    HessianRows,
    certified_gap,
    entry,
    scaled_stages,
)

# There is room for each column of a full support to enter, and for half to leave and come back.
_KINKS_PER_COLUMN = 2
_SPARE_KINKS = 8


class _Task(NamedTuple):
    """The arrays that the loop needs."""

    rows: HessianRows
    correlations: Array
    l1: Array  # at λ = 1
    smallest_pivot: Array
    strengths: Array  # the values of λ at which answers are wanted
    usable: Array


class _Segment(NamedTuple):
    """A straight piece of the path."""

    base: Array
    slope: Array
    diagonal: Array  # of the tableau: negative on the support


class _State(NamedTuple):
    vectors: Array  # the tableau is A - Σ weight · vector vectorᵀ, off its diagonal
    weights: Array
    segments: _Segment  # all so far
    ends: Array  # the λ at which each of them ends
    current: _Segment
    signs: Array
    strength: Array
    running: Array
    kinks: Array


def _kinks(task: _Task, state: _State, positive: bool) -> Array:
    """The λ at which each column would enter or leave: 0 for never, inf for at once."""
    base, slope, diagonal = state.current
    active = diagonal < 0
    # Only a condition that fails at λ = 0 fails on the way there.
    reach = jnp.where(active, -state.signs * base, base if positive else jnp.abs(base))
    resistance = jnp.where(active, -state.signs * slope, task.l1 + jnp.sign(base) * slope)
    kinks = jnp.where(resistance > 0, reach / resistance, jnp.inf)
    kinks = jnp.where(reach > SLACK_ROUNDINGS * roundoff(base), kinks, 0)
    if not positive:
        kinks = jnp.where(~active & (task.l1 == 0), jnp.inf, kinks)
    return jnp.where(active | (diagonal > task.smallest_pivot), kinks, 0)


def _step(positive: bool, task: _Task, state: _State) -> _State:
    base, slope, diagonal = state.current
    columns = jnp.arange(len(base), dtype=jnp.int32)
    kinks = _kinks(task, state, positive)
    next_kink = kinks.max()
    index = jnp.where(kinks == next_kink, columns, len(base) - 1).min()
    strength = jnp.minimum(next_kink, state.strength)
    running = state.running & (strength > task.strengths.min())

    shares = entry(state.vectors.T, index) * state.weights
    row = task.rows.at(index) - combine_rows(shares, state.vectors, own=True)
    own_base, own_slope, pivot, sign, l1 = (
        entry(x, index) for x in (base, slope, diagonal, state.signs, task.l1)
    )
    leaving = pivot < 0
    sign = jnp.where(leaving, sign, jnp.where((l1 > 0) | positive, jnp.sign(own_base), 0))
    weight, bound = jnp.where(running, 1 / pivot, 0), jnp.where(running, sign * l1, 0)
    base_move = own_base * weight
    slope_move = jnp.where(leaving, own_slope, own_slope + bound) * weight
    chosen = (columns == index) & running
    following = _Segment(
        jnp.where(chosen, jnp.where(leaving, -base_move, base_move), base - base_move * row),
        jnp.where(
            chosen, jnp.where(leaving, -bound - slope_move, slope_move), slope - slope_move * row
        ),
        # Rounding must not turn the sign that marks the support.
        jnp.where(chosen, -weight, _same_sign(diagonal - weight * row * row, diagonal)),
    )

    def record(history: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(history, value, state.kinks, 0)

    return _State(
        record(state.vectors, jnp.where(chosen, jnp.where(leaving, pivot + 1, pivot - 1), row)),
        record(state.weights, weight),
        jax.tree.map(record, state.segments, state.current),
        record(state.ends, jnp.where(running, strength, 0)),
        following,
        jnp.where(chosen, jnp.where(leaving, 0, sign), state.signs),
        strength,
        running,
        state.kinks + 1,
    )


def _same_sign(new: Array, old: Array) -> Array:
    # On the support, minus the diagonal is that of an inverse, which is at least 1.
    return jnp.where(old < 0, jnp.minimum(new, -1), jnp.maximum(new, 0))


def _follow(positive: bool, capacity: int, task: _Task) -> tuple[Array, Array, Array]:
    """For each wanted λ: the point, the tableau's diagonal, and the steps that led there."""
    zeros = jnp.zeros_like(task.l1)
    history, numbers = (
        jnp.zeros((capacity, len(zeros)), zeros.dtype),
        jnp.zeros(capacity, zeros.dtype),
    )
    first = _State(
        history,
        numbers,
        _Segment(history, history, history),
        numbers,
        _Segment(task.correlations, zeros, zeros + 1),
        zeros,
        jnp.full((), jnp.inf, zeros.dtype),
        task.usable,
        jnp.int32(0),
    )
    state = while_loop(
        lambda state: any_in_chunk(state.running) & (state.kinks < capacity),
        partial(_step, positive, task),
        first,
    )
    steps = jnp.sum(state.ends[None, :-1] > task.strengths[:, None], 1, dtype=jnp.int32)
    base, slope, diagonal = (entry(part, steps) for part in state.segments)
    # Where the room ran out, the last point reached is the next solver's warm start.
    reached = jnp.maximum(task.strengths, entry(state.ends, steps))
    points = jnp.where(diagonal < 0, base - reached[:, None] * slope, 0)
    return jnp.maximum(points, 0) if positive else points, diagonal, steps


def _capacity(n: int, p: int) -> int:
    return _KINKS_PER_COLUMN * min(n, p) + _SPARE_KINKS


def _solve(options: Options, system: Hessian, arguments: tuple[Target, Array]) -> Solution:
    target, scales = arguments
    lasso, moments = pose(system, target, options.positive), system.moments
    n, p = moments.design.X.shape
    allowed = (scales > 0) & jnp.isfinite(scales)
    strengths = jnp.where(allowed, 1 / scales, jnp.finfo(scales.dtype).max)
    task = _Task(
        HessianRows.of(system),
        lasso.correlations,
        lasso.l1,
        SMALLEST_PIVOT * moments.rounding,
        strengths,
        lasso.usable,
    )

    def certify(
        strength: Array, valid: Array, point: Array, diagonal: Array, steps: Array
    ) -> Solution:
        here = lasso._replace(l1=lasso.l1 * strength, valid=lasso.valid & valid)
        descent = here.correlations - shared.multiply(point)
        return here.finish(
            point, descent, certified_gap(here, point, descent, diagonal < 0, diagonal), steps
        )

    # All of a dataset's points meet one Gram matrix, which makes a matrix product of them.
    shared = system._replace(moments=moments._replace(own_gram=False))
    return jax.vmap(certify)(strengths, allowed, *_follow(options.positive, _capacity(n, p), task))


def solve(problem: Problem, options: Options, _: Solution | None) -> Solution:
    """Follow each path of a problem that has them."""
    assert problem.path is not None
    n, p = problem.X.shape[-2:]
    scale, factors = problem.path
    base = problem._replace(penalty=problem.penalty._replace(laplace_scale=scale), path=None)
    base = jax.tree.map(lambda leaf: leaf.squeeze(problem.rank - 1), base)
    floats = n + 4 * factors.shape[-1] * p + 4 * _capacity(n, p) * p
    last = Stage(partial(_solve, options), (base.target, factors), floats)
    return map_stages([*scaled_stages(base, options), last], base.rank, options.chunking)
