"""Fit and differentiate any convex prior, knowing only its prox.

The answer is the fixed point of `T(w) = prox(w - step · gradient(w))`. The proximal loop approaches
it. Newton's method on `T(w) = w` finishes the job, measures the error, and gives the derivatives.
The Jacobian of the prox stands for the active set and for the prior's curvature.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.certify import optimality_of, solution
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, promised_error
from jaxmap._model.priors.base import Opaque, Prior
from jaxmap._model.priors.group_laplace import Grouping
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import alike, when
from jaxmap._solvers import least_squares
from jaxmap._solvers.barrier import central_point
from jaxmap._solvers.least_squares import LeastSquares, Prepared
from jaxmap.core.proximal import Review, descend, is_its_prox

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

    def drift(self, w: Array) -> Array:
        """How far a vanishing step of the prox moves one of its own results, in units of `unit`.

        That is mere rounding, unless the prox holds constants that have fewer digits than w.
        """
        return (self.prior.prox(w, self.step_size * roundoff(w)) - w) / self.unit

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


def _solve(prepared: Prepared, arguments: tuple[Penalty, Target]) -> Solution:
    (penalty, target), p = arguments, len(prepared[2])
    valid = least_squares.is_usable(prepared[0], *arguments)
    valid &= _prior(penalty, target.loc)._is_valid(jnp.broadcast_to(target.loc, p))
    mapping = ProximalMap.of(data := LeastSquares.of(prepared, penalty, target, valid))
    loc, y_length = data.response.loc, norm(data.y) / data.penalty.noise
    size, shares = y_length + norm(loc / mapping.unit), mapping.step_size / mapping.unit**2
    limit = _MOST_STEPS if target.max_steps is None else target.max_steps
    allowed, is_own = (
        least_squares.allowed_error(size, ACCEPTED_ERROR / 10),
        isinstance(penalty.other, Opaque),
    )

    def review(w: Array, steps: Array, _: Review) -> Review:
        misfit = mapping.misfit(w)
        inverse = lapack.solve(mapping.jacobian(w), jnp.eye(p, dtype=w.dtype))
        newton, scaled = dot(inverse, misfit), w / mapping.unit
        rounding = _ROUNDINGS * roundoff(w) * (jnp.abs(scaled) + shares * (size + norm(scaled)))
        unseen = norm(inverse * rounding[None])
        optimality = optimality_of(misfit / shares, size)
        settled = (norm(newton) <= unseen) & jnp.isfinite(unseen) | (norm(misfit) <= norm(rounding))
        settled |= (target.tol is not None) & target.accepts(optimality)
        if is_own and w.dtype == "f8":  # float32 constants are held to float32's promise
            unseen += norm(dot(inverse, mapping.drift(w))) * allowed / promised_error("f4")
        error = (norm(newton) + unseen) / jnp.maximum(norm(scaled), NEAR_ZERO * y_length)
        leap, goes_on = mapping.apply(w + mapping.unit * newton), ~settled & (steps < limit)
        better = goes_on & (norm(mapping.misfit(leap)) < norm(misfit))
        if isinstance(groups := penalty.other, Grouping):
            is_hard = goes_on & (steps == _HARD_STEPS)
            leap, better = (
                when(is_hard, lambda _: central_point(data, groups), leap),
                better | is_hard,
            )
        return Review(jnp.where(better, leap, w), better, settled, (settled, error, optimality))

    unknown, prox = jnp.full_like(size, jnp.inf), mapping.prior.prox
    first = Review(mapping.apply(data.start), ~valid, ~valid, (~valid, unknown, unknown))
    (coef, _, _, (settled, error, optimality)), steps = descend(
        mapping.gradient, prox, mapping.step_size, review, first, _STEPS_PER_ROUND, limit
    )
    accurate = (error <= allowed) | (optimality == 0) & (size == 0)
    trusted = settled & (accurate if target.tol is None else target.accepts(optimality))
    trusted &= data.in_range(data.gram) & data.in_range(mapping.hessian)
    failure = jnp.where(settled, Status.ILL_CONDITIONED.value, Status.MAX_STEPS.value)
    if is_own:
        shifted = coef - mapping.step_size * mapping.gradient(coef)
        blur = jnp.fmin(ratio(norm(mapping.drift(coef) * mapping.unit), norm(coef)), roundoff("f4"))
        valid &= is_its_prox(mapping.prior._energy, prox, shifted, mapping.step_size, blur)
        coef = jnp.where(valid, coef, jnp.nan)
    status = status_of(trusted, valid, failure)
    return solution(coef, data.response.intercept(coef), status, steps, optimality)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a prior that is known by its prox."""
    return least_squares.stages(_solve, problem, options)
