"""The quickest Laplace solver for one well-conditioned design shared by many responses.

Douglas-Rachford splitting alternates the penalty's prox with the data term's. The latter is a
product with one shared inverse, so a step for a whole chunk is one matrix product. The design's
least eigenvalue turns what is left of the gradient into a bound on the distance to the minimum.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import any_in_chunk, fori_loop, while_loop
from jaxmap._batching.stages import count
from jaxmap._data.moments import Moments, moment_stages
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import dot, norm
from jaxmap._model.accuracy import promised_error
from jaxmap._model.priors.separable import soft_threshold
from jaxmap._solvers.sparse.form import Hessian, pose, scale_columns

# The steps needed grow as the root of the condition number. Past this one, pivoting is quicker.
_WORST_CONDITION = 200
# The eigendecomposition repays its cost over this many responses for each column.
_FEWEST_USES = 4
# Theory puts the best coupling at the geometric mean of the extreme eigenvalues, and allows any
# relaxation below 2. A sparse support is better curved than the whole, which favours a bit more.
_COUPLING = 1.3
_RELAXATION = 1.85
_STEPS_PER_TEST = 6
# Stragglers are cheaper to gather and pivot than to wait for. Float64 needs more steps.
_MOST_STEPS_PER_BYTE = 15


def suits(problem: Problem) -> bool:
    """Whether a design may be well conditioned, and is shared widely enough."""
    n, p = problem.X.shape[-2:]
    uses = count(problem, problem.rank) // count(problem.design, problem.rank)
    return p <= n and uses >= _FEWEST_USES * p


class _Resolvent(NamedTuple):
    """Of C, the Gram matrix scaled to unit diagonal."""

    matrix: Array  # coupling · (C + coupling)⁻¹
    coupling: Array
    least: Array  # bounds the eigenvalues of A too, since a ridge only draws them toward 1
    suitable: Array


def _invert(moments: Moments) -> _Resolvent:
    assert moments.gram is not None
    unit = jnp.where(moments.squares > 0, lax.rsqrt(moments.squares), 0)
    values, vectors = lapack.eigh(roots.unit_diagonal(moments.gram, unit))
    least = values[0] - moments.rounding * values[-1]
    coupling = _COUPLING * jnp.sqrt(jnp.abs(least) * values[-1])
    matrix = dot(vectors * (coupling / (values + coupling))[None], vectors.T)
    return _Resolvent(matrix, coupling, least, values[-1] < _WORST_CONDITION * least)


class _State(NamedTuple):
    z: Array
    point: Array
    descent: Array
    steps: Array
    running: Array


def _solve(options: Options, prepared: tuple[Hessian, _Resolvent], target: Target) -> Solution:
    system, (resolvent, coupling, least, suitable) = prepared
    lasso = pose(system, target, options.positive)
    # In the units of C, x = share · v, and the ridge joins the penalty.
    share = jnp.where(system.moments.squares > 0, system.unit * jnp.sqrt(system.moments.squares), 1)
    drive, threshold = (term / (share * coupling) for term in (lasso.correlations, lasso.l1))
    shrink = 1 / (1 + (1 / share**2 - 1) / coupling)
    tolerance = least * promised_error(least) / 4
    budget = jnp.minimum(lasso.max_steps, _MOST_STEPS_PER_BYTE * least.dtype.itemsize)

    def prox(z: Array) -> Array:
        return shrink * soft_threshold(z, threshold, options.positive)

    def step(_: int, z: Array) -> Array:
        x = prox(z)
        return z + _RELAXATION * (dot(drive + 2 * x - z, resolvent) - x)

    def measured(z: Array, point: Array, steps: Array, running: Array) -> _State:
        descent = lasso.correlations - system.multiply(point)
        running &= (norm(lasso.violations(point, descent)) > tolerance) & (
            steps + _STEPS_PER_TEST <= budget
        )
        return _State(z, point, descent, steps, running)

    def advance(state: _State) -> _State:
        z = fori_loop(_STEPS_PER_TEST, step, state.z)
        steps = state.steps + jnp.where(state.running, _STEPS_PER_TEST, 0).astype(jnp.int32)
        return measured(
            z, jnp.where(state.running, prox(z) / share, state.point), steps, state.running
        )

    first = measured(lasso.start, lasso.start, lasso.steps_taken, lasso.usable & suitable)
    first = first._replace(z=share * lasso.start + first.descent / (share * coupling))
    _, point, descent, steps, _ = while_loop(
        lambda state: any_in_chunk(state.running), advance, first
    )
    failing = norm(lasso.violations(point, descent))
    gap = (failing + lasso.noise(point) * len(point) ** 0.5) ** 2 / (2 * least)
    return lasso.finish(
        point, descent, jnp.where(suitable & (failing <= tolerance), gap, jnp.inf), steps
    )


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a problem that this method `suits`."""
    n, p = problem.X.shape[-2:]
    return [
        *moment_stages(problem, options),
        Stage(lambda moments, _: (moments, _invert(moments)), None, p * p),
        Stage(
            lambda state, penalty: (scale_columns(state[0], penalty), state[1]), problem.penalty, p
        ),
        Stage(partial(_solve, options), problem.target, n + 16 * p),
    ]
