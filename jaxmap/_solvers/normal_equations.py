"""The Gaussian closed form `A⁻¹ XᵀWy`, from the Gram matrix, with a bound on its own error."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching import Stage
from jaxmap._control import when
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._moments import NEAR_ZERO, Moments, in_range, moment_stages, quick_tolerance, respond
from jaxmap._priors import reciprocal
from jaxmap._problem import Options, Penalty, Problem, Solution, Target, quick_status, solution

# Each refinement step multiplies the error by `rounding · ‖A⁻¹‖`. Beyond this, QR is quicker.
_SLOWEST_CONTRACTION = 0.05
_REFINEMENT_STEPS = 3
# Inverting a covariance loses this many roundings for each unit of its condition number.
_INVERSION_ROUNDINGS = 4


class Normal(NamedTuple):
    """`A = XᵀWX + ridge`, in units that make its diagonal 1."""

    moments: Moments
    ridge: Array  # σ² times the prior's precision: a diagonal or a matrix
    unit: Array  # 0 for a coefficient that is held at `loc`
    matrix: Array
    root: Array
    inverse_norm: Array  # inf if the moments cannot be trusted
    prior_rounding: Array  # the relative error of a matrix `ridge`, which refinement cannot see
    valid: Array

    def penalise(self, offset: Array) -> Array:
        """`ridge · offset`."""
        return self.ridge * offset if self.ridge.ndim == 1 else dot(offset, self.ridge)


def ridge_of(penalty: Penalty, p: int) -> Array:
    """σ² times the precision of the prior's Gaussian factor."""
    if penalty.precision is not None:
        return penalty.precision * penalty.noise * penalty.noise
    if penalty.spectrum is not None:
        return penalty.spectrum.inverse * penalty.noise * penalty.noise
    if penalty.gaussian_scale is None:
        return jnp.zeros(p, penalty.noise.dtype)
    return jnp.broadcast_to((penalty.noise * reciprocal(penalty.gaussian_scale)) ** 2, p)


def factorise(moments: Moments, penalty: Penalty, held: Array | None = None) -> Normal:
    """Factorise A, without the coefficients that are pinned or `held`."""
    assert moments.gram is not None
    p = len(moments.squares)
    held = penalty.pinned(p) if held is None else held
    ridge = ridge_of(penalty, p)
    diagonal = moments.squares + (ridge if ridge.ndim == 1 else jnp.diag(ridge))
    unit = jnp.where(held, 0, lax.rsqrt(diagonal))
    coupling = moments.gram if ridge.ndim == 1 else moments.gram + ridge
    matrix = jnp.where(jnp.eye(p, dtype=bool), 1, coupling * unit[:, None] * unit[None])
    root = roots.from_gram(matrix)
    inverse_norm = jnp.where((held | in_range(diagonal)).all(), roots.inverse_norm(root), jnp.inf)
    prior_rounding = jnp.asarray(0 if ridge.ndim == 1 else roundoff(ridge), ridge.dtype)
    if penalty.cov is not None and penalty.spectrum is not None:
        prior_rounding *= _INVERSION_ROUNDINGS * penalty.spectrum.condition
    valid = moments.valid & penalty.valid()
    return Normal(moments, ridge, unit, matrix, root, inverse_norm, prior_rounding, valid)


def _solve(options: Options, system: Normal, target: Target) -> Solution:
    moments, unit = system.moments, system.unit
    response = respond(moments, target.y, options.fit_intercept)
    loc = jnp.broadcast_to(target.loc, unit.shape)
    valid = system.valid & target.valid() & ~jnp.isnan(response.energy)
    tolerance, lengths = quick_tolerance(unit), jnp.sqrt(moments.squares)

    def inverse(side: Array) -> Array:
        if options.method == "solve":
            return lapack.solve(system.matrix, side)
        return roots.solve(system.root, side)

    def allowed(scaled: Array) -> Array:
        size = norm((loc + unit * scaled) * lengths)
        return tolerance * jnp.maximum(size, NEAR_ZERO * jnp.sqrt(response.energy))

    side = unit * (response.correlations - moments.multiply(loc))
    scaled = inverse(side)
    violation = jnp.abs(side - dot(scaled, system.matrix)).max()
    contraction = (moments.rounding + system.prior_rounding) * system.inverse_norm
    size = jnp.maximum(norm(scaled) + norm(loc * lengths), NEAR_ZERO * jnp.sqrt(response.energy))
    error = contraction * size

    def refine(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        offset = unit * state[0]
        residual = response.y - dot(moments.X, loc + offset)
        gradient = unit * (moments.correlate(residual)[0] - system.penalise(offset))
        step = inverse(gradient)
        # The gradient's own rounding passes for signal, so the step does not show it.
        unseen = roundoff(unit) * jnp.sqrt(jnp.sum(moments.weigh(residual) * residual))
        unseen += system.prior_rounding * norm(state[0])
        error = 2 * norm(step) + unseen * system.inverse_norm
        return state[0] + step, error, jnp.abs(gradient).max()

    refinable = valid & (error > allowed(scaled)) & (contraction < _SLOWEST_CONTRACTION)
    scaled, error, violation = when(
        refinable,
        partial(lax.fori_loop, 0, _REFINEMENT_STEPS, refine),
        (scaled, error, violation),
    )
    coef = loc + unit * scaled
    scale = jnp.sqrt(response.energy) + norm(loc * lengths)
    optimality = violation / jnp.where(scale > 0, scale, 1)
    trusted = (error <= allowed(scaled)) & (contraction < _SLOWEST_CONTRACTION) & response.in_range
    status = quick_status(trusted & jnp.isfinite(coef).all(), optimality, target)
    steps = jnp.where(refinable, 1 + _REFINEMENT_STEPS, 1)
    return solution(coef, response.intercept(moments, coef), status, steps, optimality, valid)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior and no more columns than rows."""
    n, p = problem.X.shape[-2:]
    return [
        *moment_stages(problem, options),
        Stage(factorise, 2 * p * p),
        Stage(partial(_solve, options), n + 2 * p),
    ]
