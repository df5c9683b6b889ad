"""Bounds and a given sum, by an active-set method in JAX operations.

A held coefficient rests on a bound or at its kink. Each step is Newton's on the free ones, within
the plane of the sum, and ends where the first of them comes to rest. After a whole step, the held
coefficient with the largest gradient is freed. So the free columns stay independent.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.certify import optimality_of, solution
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._linalg.semidefinite import symmetrised
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, is_within
from jaxmap._model.priors.bounded import Box
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import fori_loop, select, while_loop
from jaxmap._solvers import least_squares
from jaxmap._solvers.least_squares import LeastSquares, Prepared

# A gradient is off by this many roundings of its terms.
_ROUNDINGS = 4
# Each whole step on the same free set refines the last. This many in a row end the search.
_REFINEMENTS = 3
# A column counts as in the others' span within this many roundings of the terms that make it.
_DEPENDENT_ROUNDINGS = 64
# A penalty under this many roundings of the gradient may not have had its say.
_FAINT_ROUNDINGS = 1000


class Quadratic(NamedTuple):
    """One dataset's objective, times σ². It is finite whatever the input."""

    data: LeastSquares
    loc: Array
    ridge: Array  # p × p
    slope: Array
    box: Box
    hessian: Array
    unit: Array

    @staticmethod
    def of(data: LeastSquares) -> "Quadratic":
        """Add the prior's terms to the squared error."""
        penalty, p = data.penalty, len(data.gram)
        if (ridge := penalty.ridge(p)).ndim == 1:
            ridge = jnp.diag(ridge)
        else:
            ridge = symmetrised(jnp.nan_to_num(ridge, posinf=0, neginf=0))
        squares = lax.stop_gradient(jnp.diag(hessian := data.gram + ridge))
        least = jnp.where(squares.any(), jnp.where(squares > 0, squares, jnp.inf).min(), 1)
        unit = lax.rsqrt(jnp.where(squares > 0, squares, least))
        box = penalty.other
        assert isinstance(box, Box)
        box = Box(jnp.broadcast_to(box.lower, p), jnp.broadcast_to(box.upper, p), box.total)
        return Quadratic(data, data.response.loc, ridge, penalty.slope(p), box, hessian, unit)

    def neg_gradient(self, w: Array) -> Array:
        """Minus the gradient of the objective's smooth part."""
        return self.data.neg_gradient(w) - dot(self.ridge, w - self.loc)

    def shortfall(self, w: Array) -> Array:
        """What the coefficients lack of their given sum."""
        return jnp.zeros_like(w[0]) if self.box.total is None else self.box.total - w.sum()

    def system(self, free: Array) -> tuple[Array, Array]:
        """The matrix of the free coefficients and the sum's multiplier, and each one's unit."""
        unit = jnp.where(free, self.unit, 0)
        tied = free.any() & (self.box.total is not None)
        scale = jnp.where(tied, ratio(1.0, norm(lax.stop_gradient(unit))), 0)
        units, ones = jnp.append(unit, scale), jnp.ones_like(unit)
        matrix = jnp.block([[self.hessian, ones[:, None]], [ones[None], 0 * ones[None, :1]]])
        # A column that depends on the free ones takes a long step, until another comes to rest.
        floor = jnp.append(ones * _ROUNDINGS * roundoff(unit), 0 * scale)
        floor = jnp.diag(jnp.where(units == 0, 1, floor))
        return matrix * units[:, None] * units[None] + floor, units

    def newton(self, free: Array, neg_gradient: Array, shortfall: Array) -> tuple[Array, Array]:
        """Return the step in the free coefficients, and the sum's multiplier."""
        matrix, units = self.system(free)
        side = units * jnp.append(neg_gradient, shortfall)
        found = units * lapack.solve(matrix, side)
        return found[:-1], found[-1]


class _ActiveSet(NamedTuple):
    w: Array
    free: Array
    signs: Array  # the side of its kink on which each free coefficient lies
    steps: Array
    calm: Array  # the whole steps since the free set changed
    error: Array  # the length of the last
    excess: Array  # how far each optimality condition fails, for columns of length 1


def _feasible_start(q: Quadratic, start: Array) -> Array:
    lower, upper, _ = q.box
    w = jnp.clip(start, lower, upper)
    missing = q.shortfall(w)
    end = jnp.where(missing > 0, upper, lower)
    room = jnp.minimum(jnp.abs(end - w), jnp.abs(missing))
    taken = jnp.clip(jnp.abs(missing) - (jnp.cumsum(room) - room), 0, room)
    return jnp.where(taken >= jnp.abs(end - w), end, w + jnp.sign(missing) * taken)


def _slack(q: Quadratic, w: Array) -> Array:
    return _ROUNDINGS * roundoff(w) * (norm(q.data.y) + norm(w / q.unit) + norm(q.loc / q.unit))


def _step(q: Quadratic, state: _ActiveSet) -> _ActiveSet:
    (w, free, signs, *_), (lower, upper, total), index = state, q.box, jnp.arange(len(state.w))
    step, multiplier = q.newton(free, q.neg_gradient(w) - q.slope * signs, q.shortfall(w))
    kinked = q.slope > 0
    floor = jnp.where(kinked & (signs > 0), jnp.maximum(lower, q.loc), lower)
    ceiling = jnp.where(kinked & (signs < 0), jnp.minimum(upper, q.loc), upper)
    end = jnp.where(step < 0, floor, ceiling)
    # The only free coefficient of a sum moves by rounding alone.
    moves = free & (step != 0) & ((free.sum() > 1) | (total is None))
    shares = jnp.where(moves, jnp.maximum((end - w) / step, 0), jnp.inf)
    share = jnp.minimum(shares.min(), 1)
    stops = (index == jnp.argmin(shares)) & (share < 1)
    w = jnp.where(stops, end, jnp.where(free, jnp.clip(w + share * step, floor, ceiling), w))

    neg_gradient = q.neg_gradient(w) - multiplier
    up = jnp.where(w < upper, neg_gradient - jnp.where(w < q.loc, -q.slope, q.slope), -jnp.inf)
    down = jnp.where(w > lower, jnp.where(w > q.loc, q.slope, -q.slope) - neg_gradient, -jnp.inf)
    excess = (
        jnp.where(free, jnp.abs(neg_gradient - q.slope * signs), jnp.maximum(up, down)) * q.unit
    )
    beyond = jnp.where(free, 0, excess - _slack(q, w) - jnp.where(free, excess, 0).max())
    enters = (index == jnp.argmax(beyond)) & (beyond > 0) & (share == 1)
    side = jnp.where(w == q.loc, jnp.sign(up - down), jnp.sign(w - q.loc))
    calm = jnp.where(jnp.any(enters | stops), 0, state.calm + 1)
    steps = state.steps + (calm == 0).astype(jnp.int32)
    free, signs = (free & ~stops) | enters, jnp.where(enters, side, signs)
    return _ActiveSet(w, free, signs, steps, calm, norm(step / q.unit), excess)


def _error(q: Quadratic, state: _ActiveSet) -> Array:
    """The error of the coefficients, each times its column's length."""
    (matrix, units), slack, p = q.system(state.free), _slack(q, state.w), len(state.w)
    doubt, ridges = state.excess + slack, jnp.diag(q.ridge) * q.unit**2
    # A penalty too faint to show still chooses among the doubtful columns, so they count as free.
    shares = jnp.stack([ridges, ratio(q.slope * q.unit * roundoff(slack), slack)])
    faint = jnp.any((shares > 0) & (shares < _FAINT_ROUNDINGS * roundoff(slack)))
    loose = state.free | (faint & (doubt > 0))
    loose_matrix, loose_units = q.system(loose)
    inverse = lapack.solve(loose_matrix, jnp.eye(p + 1, dtype=slack.dtype))
    gain = norm(jnp.where(loose[:, None] & (loose_units != 0)[None], inverse[:p], 0))

    def follow(_: int, ways: Array) -> Array:
        slopes = dot(q.data.rows.T, dot(q.data.rows, ways)) + dot(q.ridge, ways)
        sides = jnp.concatenate([slopes, ways.sum(0)[None]]) * units[:, None]
        return ways - (units[:, None] * lapack.solve(matrix, sides))[:p]

    # Each column's curvature when the free ones follow it, from the rows, which keep its digits.
    ways = fori_loop(_REFINEMENTS, follow, jnp.diag(q.unit))
    curvature = jnp.sum(dot(q.data.rows, ways) ** 2, 0) + jnp.sum(ways * dot(q.ridge, ways), 0)
    reach = norm(ways / q.unit[:, None], 0)
    # Any value suits a column that depends on the free ones, unless it has a ridge, however weak.
    dependent = curvature <= (_DEPENDENT_ROUNDINGS * roundoff(slack) * reach) ** 2
    if slack.dtype == "f4":  # the input's own digits cannot tell that from nearly depending
        ridges = jnp.where(q.data.rows.any(0), jnp.maximum(ridges, roundoff(slack) ** 2), ridges)
    curvature = jnp.where(dependent, ridges, curvature)
    doubtful = ~state.free & (doubt > 0) & (curvature > 0)
    hidden = jnp.where(doubtful, doubt / curvature * reach, 0).max()
    return jnp.where(
        gain * roundoff(slack) < ACCEPTED_ERROR,
        state.error + gain * slack / _ROUNDINGS + hidden,
        jnp.inf,
    )


def _solve(prepared: Prepared, arguments: tuple[Penalty, Target]) -> Solution:
    (penalty, target), p = arguments, len(prepared[2])
    assert isinstance(penalty.other, Box)
    valid = least_squares.is_usable(prepared[0], *arguments) & penalty.other.is_feasible(p)
    q = Quadratic.of(data := LeastSquares.of(prepared, *arguments, valid))
    limit = 100 + 20 * p if target.max_steps is None else target.max_steps
    w, none = _feasible_start(q, data.start), jnp.int32(0)
    first = _ActiveSet(
        w, jnp.zeros(p, bool), 0 * w, none, jnp.where(valid, none, _REFINEMENTS), 0 * w[0], 0 * w
    )

    def advance(last: tuple[_ActiveSet, Array]) -> tuple[_ActiveSet, Array]:
        state = _step(q, last[0])
        return select(state.steps > limit, last[0], state), state.steps > limit

    state, stopped = while_loop(
        lambda last: (last[0].calm < _REFINEMENTS) & ~last[1], advance, (first, jnp.bool_(False))
    )
    lengths = jnp.sqrt(jnp.diag(q.hessian))
    size = jnp.maximum(norm(state.w * lengths), NEAR_ZERO * norm(data.y))
    optimality = optimality_of(jnp.maximum(state.excess, 0), norm(data.y) + norm(state.w / q.unit))
    trusted = (
        ~stopped
        & data.in_range(q.hessian)
        & (
            is_within(
                _error(q, state), least_squares.allowed_error(size, ACCEPTED_ERROR / 3) * size
            )
            | ~lengths.any()
        )
        & target.accepts(optimality)
    )
    if penalty.cov is not None and penalty.spectrum is not None:
        trusted &= penalty.spectrum.inverse_error < ACCEPTED_ERROR / 100
    failure = jnp.where(stopped, Status.MAX_STEPS.value, Status.ILL_CONDITIONED.value)
    status = status_of(trusted & jnp.isfinite(state.w).all(), valid, failure)
    return solution(state.w, data.response.intercept(state.w), status, state.steps, optimality)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a `Bounded` prior."""
    return least_squares.stages(_solve, problem, options)
