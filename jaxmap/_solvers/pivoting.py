"""The quick Laplace solver: an active-set method that pivots one column in or out at each step.

Sweeping the Gram matrix on the support S gives a tableau whose row j holds, for the columns in S,
how their coefficients answer to j, and for the others, how their correlations do. So one row is
all that a step needs, and a step changes the tableau by rank one. As in Lawson and Hanson's
method, the point moves toward the minimum on the support until a coefficient reaches `loc`.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching import Stage
from jaxmap._control import any_in_tile
from jaxmap._lasso_form import Lasso, Scaled, lasso_stages, pose
from jaxmap._linalg.products import dot, roundoff
from jaxmap._problem import Options, Problem, Solution, Target

_BLOCK = int(os.environ.get("BLOCK", 16))
_LARGEST_DENSE = int(os.environ.get("DENSE", 32))
GAIN = int(os.environ.get("GAIN", 0))
# A pivot under this many roundings of the Gram matrix has too few digits to go on with.
_SMALLEST_PIVOT = 50
# A violation under this many roundings of ‖y‖ does not bring a column in.
_SLACK_ROUNDINGS = 4
_LEAVING, _FORCED = 4.0, 8.0


class _Dense(NamedTuple):
    """The tableau written out, which is quickest while it is small."""

    matrix: Array

    def row(self, _: Scaled, index: Array, __: Array) -> Array:
        return self.matrix[index]

    def times(self, _: Scaled, vector: Array, __: Array) -> Array:
        return dot(vector, self.matrix)

    def pivot(self, vector: Array, weight: Array, _: Array) -> "_Dense":
        return _Dense(self.matrix - (vector * weight)[:, None] * vector[None])


class _History(NamedTuple):
    """The tableau as the Gram matrix less the rank-one changes so far."""

    vectors: Array
    weights: Array

    def _subtract(self, start: Array, project: Callable[[Array], Array], count: Array) -> Array:
        def subtract_block(k: Array, total: Array) -> Array:
            vectors, weights = (lax.dynamic_slice_in_dim(x, k * _BLOCK, _BLOCK) for x in self)
            return total - dot(project(vectors) * weights, vectors)

        return lax.fori_loop(0, (count + _BLOCK - 1) // _BLOCK, subtract_block, start)

    def row(self, system: Scaled, index: Array, count: Array) -> Array:
        return self._subtract(system.row(index), lambda vectors: vectors[:, index], count)

    def times(self, system: Scaled, vector: Array, count: Array) -> Array:
        return self._subtract(system.multiply(vector), lambda vectors: dot(vectors, vector), count)

    def pivot(self, vector: Array, weight: Array, count: Array) -> "_History":
        return _History(
            lax.dynamic_update_index_in_dim(self.vectors, vector, count, 0),
            lax.dynamic_update_index_in_dim(self.weights, weight, count, 0),
        )


class _State(NamedTuple):
    tableau: _Dense | _History
    point: Array
    aim: Array  # on the support, its minimum; elsewhere, the correlation at that minimum
    signs: Array
    active: Array
    diagonal: Array
    steps: Array
    running: Array
    count: Array


def _capacity(n: int, p: int) -> int:
    return _BLOCK * (2 * min(n, p) // _BLOCK + 2)


def _step(lasso: Lasso, max_steps: Array, state: _State) -> _State:
    system, l1 = lasso.system, lasso.l1
    tableau, point, aim, signs, active, diagonal, steps, running, count = state
    u, columns = roundoff(aim), jnp.arange(len(aim), dtype=jnp.int32)
    forced = ~active & system.movable & ((point != 0) | ~lasso.kinked)
    blocking = active & (signs * aim < 0)
    excess = lasso.excess(aim) - _SLACK_ROUNDINGS * u
    if GAIN:
        excess = excess * lax.rsqrt(jnp.maximum(diagonal, 1e-4)) * 0.01
    score = jnp.where(active | ~system.movable, 0, jnp.minimum(excess, 1))
    score = jnp.where(blocking, _LEAVING - point / (point - aim), score)
    score = jnp.where(forced, _FORCED, score)
    best = score.max()
    index = jnp.where(score == best, columns, len(aim) - 1).min()
    chosen = columns == index
    leaving, forcing = (best > 2) & (best < _FORCED), best == _FORCED

    row = tableau.row(system, index, count)
    pivot, value, sign = diagonal[index], aim[index], signs[index]
    share = jnp.where(leaving, _LEAVING - best, ~forcing & running)
    point = jnp.where(active, point + share * (aim - point), point)
    running &= (best > 0) & (leaving | (pivot > _SMALLEST_PIVOT * system.moments.rounding))
    running &= forcing | (steps < max_steps)
    sign = jnp.where(leaving | forcing, sign, jnp.sign(value))
    weight = jnp.where(running, 1 / pivot, 0)
    bound = sign * l1[index]
    move = jnp.where(leaving, value, value - bound) * weight
    chosen &= running
    vector = jnp.where(chosen, pivot + jnp.where(leaving, 1, -1), row)
    return _State(
        tableau.pivot(vector, weight, count),
        jnp.where(chosen & leaving, 0, point),
        jnp.where(chosen, jnp.where(leaving, bound - move, move), aim - move * row),
        jnp.where(chosen, jnp.where(leaving, 0, sign), signs),
        active ^ chosen,
        jnp.where(chosen, -weight, diagonal - weight * row * row),
        steps + (running & ~forcing),
        running,
        count + 1,
    )


def _solve(options: Options, system: Scaled, target: Target) -> Solution:
    lasso = pose(system, target, options)
    n, p = system.moments.X.shape
    capacity = _capacity(n, p)
    tableau: _Dense | _History
    if p <= _LARGEST_DENSE and system.moments.gram is not None:
        tableau = _Dense(system.matrix())
    else:
        tableau = _History(
            jnp.zeros((capacity, p), lasso.l1.dtype), jnp.zeros(capacity, lasso.l1.dtype)
        )
    first = _State(
        tableau,
        lasso.start,
        lasso.correlations,
        jnp.where(lasso.kinked, jnp.sign(lasso.start), 0),
        jnp.zeros(p, bool),
        jnp.ones_like(lasso.l1),
        jnp.int32(0),
        lasso.usable,
        jnp.int32(0),
    )
    state = lax.while_loop(
        lambda state: any_in_tile(state.running) & (state.count < capacity),
        partial(_step, lasso, capacity if target.max_steps is None else target.max_steps),
        first,
    )

    # The tableau has gathered rounding, so check against the Gram matrix and correct once.
    active, bounds = state.active, state.signs * lasso.l1
    misfit = jnp.where(active, lasso.correlations - system.multiply(state.point) - bounds, 0)
    correction = 2 * misfit - state.tableau.times(system, misfit, state.count)
    corrected = jnp.where(active, state.point + correction, state.point)
    kept_signs = jnp.all(~lasso.kinked | (jnp.sign(corrected) == state.signs))
    point = jnp.where(kept_signs, corrected, state.point)
    pull = lasso.correlations - system.multiply(point)
    noise = lasso.noise(point)
    inverse_trace = -jnp.where(active, state.diagonal, 0).sum()
    on_support = jnp.where(active, pull - bounds, 0)
    gap = inverse_trace * (jnp.sum(on_support**2) + noise**2)
    # A column that may violate its condition can gain at most this, by its Schur complement.
    doubt = jnp.where(active | ~system.movable, 0, jnp.maximum(lasso.excess(pull) + noise, 0))
    resolved = jnp.maximum(state.diagonal - _SMALLEST_PIVOT * system.moments.rounding, 0)
    gap += jnp.where(doubt > 0, doubt**2 / resolved, 0).sum()
    sound = (
        kept_signs & (system.moments.rounding * inverse_trace < 0.02) & (doubt <= 4 * noise).all()
    )
    return lasso.finish(point, pull, sound, gap / 2, state.steps, target)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Laplace or elastic net prior."""
    n, p = problem.X.shape[-2:]
    floats = p * (p if p <= _LARGEST_DENSE else _capacity(n, p) // 4)
    return [*lasso_stages(problem, options), Stage(partial(_solve, options), n + floats + 8 * p)]
