"""The Gaussian closed form `A⁻¹ XᵀWy`, from the Gram matrix, with a bound on its own error."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import when, while_loop
from jaxmap._batching.stages import count
from jaxmap._data.moments import Moments, in_range, moment_stages, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._linalg.single_solve import Solved, solve_once
from jaxmap._model.accuracy import NEAR_ZERO
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.certify import (
    allowed_error,
    quick_solution,
)

# Each refinement step multiplies the error by `rounding · ‖A⁻¹‖`. Beyond this, QR is quicker.
_SLOWEST_CONTRACTION = 0.05
_REFINEMENT_STEPS = 3
# Float64 has digits to spare under the promise, but its users expect to get them: it is
# refined whenever ‖A⁻¹‖ is above this.
_UNREFINED_FLOAT64 = 30
# Inverting a covariance loses this many roundings for each unit of its condition number.
_INVERSION_ROUNDINGS = 4


class Normal(NamedTuple):
    """`A = XᵀWX + ridge`, in units that make its diagonal 1."""

    moments: Moments
    ridge: Array  # σ² times the prior's precision: a diagonal or a matrix
    unit: Array  # 0 for a coefficient that is held at `loc`
    coupling: Array  # A off its diagonal, in the user's units
    in_range: Array
    prior_rounding: Array  # the relative error of a matrix `ridge`, which refinement cannot see
    valid: Array
    factor: tuple[Array, Array] | None = None  # the root and ‖A⁻¹‖, if many datasets share them

    @property
    def matrix(self) -> Array:
        """A, scaled."""
        return roots.unit_diagonal(self.coupling, self.unit)

    def factorised(self) -> "Normal":
        """Keep a root, for many solves."""
        root = roots.from_gram(self.matrix)
        return self._replace(factor=(root, roots.inverse_norm(root)))

    def solve(self, side: Array) -> Solved:
        """Solve in the scaled units."""
        if self.factor is None:
            return solve_once(self.coupling, self.unit, side)
        return self.check(roots.solve(self.factor[0], side), side)

    def check(self, x: Array, side: Array) -> Solved:
        """Measure a solution of a factorised system."""
        assert self.factor is not None
        return Solved(x, jnp.abs(side - dot(x, self.matrix)).max(), self.factor[1])

    def contraction(self, inverse_norm: Array) -> Array:
        """The relative error of a solve."""
        rounding = self.moments.rounding + self.prior_rounding
        return jnp.where(self.in_range, rounding * inverse_norm, jnp.inf)


def penalise(ridge: Array, offset: Array) -> Array:
    """`ridge · offset`."""
    return ridge * offset if ridge.ndim == 1 else dot(offset, ridge)


def normal_form(moments: Moments, penalty: Penalty, held: Array | None = None) -> Normal:
    """A, without the coefficients that are pinned or `held`."""
    assert moments.gram is not None
    p = len(moments.squares)
    held = penalty.pinned(p) if held is None else held
    ridge = penalty.ridge(p)
    diagonal = moments.squares + (ridge if ridge.ndim == 1 else jnp.diag(ridge))
    unit = jnp.where(held, 0, lax.rsqrt(diagonal))
    coupling = moments.gram if ridge.ndim == 1 else moments.gram + ridge
    prior_rounding = jnp.asarray(0 if ridge.ndim == 1 else roundoff(ridge), ridge.dtype)
    if penalty.cov is not None and penalty.spectrum is not None:
        prior_rounding *= _INVERSION_ROUNDINGS * penalty.spectrum.condition
    ordinary = (held | in_range(diagonal)).all()
    valid = moments.valid & penalty.valid()
    return Normal(moments, ridge, unit, coupling, ordinary, prior_rounding, valid)


class _Projection(NamedTuple):
    """`A⁻¹XᵀW` written out, so that each of many responses costs one product."""

    matrix: Array
    misfit: Array  # bounds that of any response of length 1


def _project(system: Normal) -> _Projection:
    assert system.factor is not None
    design = system.moments.design
    root_weights = jnp.sqrt(design.row_weights)[None]
    sides = ((design.X - system.moments.mean[None]) * system.unit[None]).T * root_weights
    solved = roots.solve(system.factor[0], sides)
    return _Projection((solved * root_weights).T, norm(sides - dot(system.matrix, solved), 1).max())


def _solve(method: str, prepared: tuple[Normal, _Projection | None], target: Target) -> Solution:
    system, projection = prepared
    moments, unit = system.moments, system.unit
    response = respond(moments, target.y)
    loc = jnp.broadcast_to(target.loc, unit.shape)
    lengths, y_length = moments.lengths, response.length

    def solve(side: Array) -> Solved:
        if method == "solve":
            return system.check(lapack.solve(system.matrix, side), side)
        return system.solve(side)

    def allowed(scaled: Array) -> Array:
        return allowed_error(moments, response, loc + unit * scaled)

    explained = unit * moments.multiply_loc(loc)
    if projection is None:
        scaled, violation, inverse_norm = solve(unit * response.correlations - explained)
    else:
        scaled, violation, inverse_norm = solve(-explained)
        scaled += row_dot(response.y, projection.matrix)
        violation += (projection.misfit + moments.rounding) * y_length
    contraction = system.contraction(inverse_norm)
    error = contraction * jnp.maximum(norm(scaled) + norm(loc * lengths), NEAR_ZERO * y_length)

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        offset = unit * state[0]
        residual = response.y - moments.design.predict(loc + offset)
        gradient = unit * (moments.correlate(residual) - penalise(system.ridge, offset))
        step = solve(gradient).x
        # The gradient's own rounding passes for signal, so the step does not show it.
        unseen = roundoff(unit) * jnp.sqrt(jnp.sum(moments.design.weigh(residual) * residual))
        unseen += system.prior_rounding * norm(state[0])
        error = 2 * norm(step) + unseen * inverse_norm
        return state[0] + step, error, jnp.abs(gradient).max(), state[3] + 1

    def inexact(state: tuple[Array, Array, Array, Array]) -> Array:
        scaled, error, _, steps = state
        spare = (steps == 1) & (inverse_norm > _UNREFINED_FLOAT64) & (unit.dtype == jnp.float64)
        refinable = (contraction < _SLOWEST_CONTRACTION) & (steps <= _REFINEMENT_STEPS)
        refinable &= system.valid & jnp.isfinite(error)
        return refinable & (spare | (error > allowed(scaled)))

    first = (scaled, error, violation, jnp.int32(1))
    scaled, error, violation, steps = when(
        inexact(first), partial(while_loop, inexact, refine), first
    )
    trusted = (error <= allowed(scaled)) & (contraction < _SLOWEST_CONTRACTION)
    return quick_solution(
        moments,
        response,
        target,
        loc + unit * scaled,
        violation,
        trusted=trusted,
        valid=system.valid,
        steps=steps,
    )


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior and no more columns than rows."""
    n, p = problem.X.shape[-2:]
    uses = count(problem, problem.rank) // count(problem.system, problem.rank)

    def prepare(moments: Moments, penalty: Penalty) -> tuple[Normal, _Projection | None]:
        system = normal_form(moments, penalty)
        if uses > 1 or options.method == "solve":
            system = system.factorised()
        # Projecting costs two solves for each row, and saves a solve and its check at each use.
        return system, _project(system) if uses > 2 * n and options.method != "solve" else None

    return [
        *moment_stages(problem, options),
        Stage(prepare, problem.penalty, 2 * p * p),
        Stage(partial(_solve, options.method), problem.target, n + 2 * p),
    ]
