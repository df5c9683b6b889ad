"""The active set that finishes what the proximal loop leaves of a Laplace fit, with extra digits.

With the signs fixed, the objective is a quadratic. Each round solves it against a gradient
with extra digits, and moves toward that minimum until a coefficient reaches `loc` and leaves. At
the minimum, the column that most violates its condition enters. The objective never rises.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.certify import optimality_of, solution
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._data.standard_form import Shrinkage, Standard, standard_stages, standardise
from jaxmap._linalg.cholesky import probe
from jaxmap._linalg.pairs import Pair, rounded
from jaxmap._linalg.products import dot, norm, power_of_two, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, is_within, promised_gap
from jaxmap._model.priors.separable import violations
from jaxmap._model.status import Status, status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import while_loop
from jaxmap.core.factor import Factor, Rows, factorise, floats, is_wide
from jaxmap.core.passes import Resolution

# Just enough ridge to resolve dependent columns. The step along their null space is then
# long, and ends where one of them leaves.
_DAMPING_ROUNDINGS = 64
# A step that moves the fit by under this many roundings has found nothing but rounding.
_SETTLED_ROUNDINGS = 16
# A violation under this many roundings of its penalty can gain no more than that share of the
# objective.
_SLACK_ROUNDINGS = 4
_MOST_IDLE_ROUNDS = 20
# Columns that differ by one rounding have about this many times less curvature than the damping.
_UNRESOLVED = _DAMPING_ROUNDINGS**2
# Besides the step to the first zero, these shares of the full step are tried, with every
# coefficient that would cross zero left there. They let many leave in one round.
_STEP_SHARES = (1.0, 0.5, 0.2, 0.05, 0.01)


class _ActiveSet(NamedTuple):
    x: Array
    signs: Array  # of x - centre, and of the column that is entering
    barred: Array  # columns that entered on rounding alone, since the last real progress
    residual: Array
    neg_gradient: Pair  # of the objective's smooth part
    decrement: Array  # twice what the last solve found left to gain
    singular: Array
    idle: Array
    done: Array
    steps: Array


def _evaluate(standard: Standard, x: Array) -> tuple[Array, Pair]:
    residual = standard.residual(x)
    coarse, fine = standard.prior.columns.correlate(residual)
    return residual, Pair(coarse, fine - standard.prior.root_ridge**2 * (x - standard.centre))


def _gain(standard: Standard, gradient: Array, move: Array) -> Array:
    """The fall in the objective from a move that changes no sign."""
    prior = standard.prior
    fitted, ridge = standard.length(dot(prior.columns.Z, move)), norm(prior.root_ridge * move)
    return dot(gradient, move) - (fitted**2 + ridge**2) / 2


def _line_search(standard: Standard, state: _ActiveSet, gradient: Array, newton: Array) -> tuple:
    """The best point along the Newton step, and whether no coefficient was in its way."""
    offset = state.x - standard.centre
    crossing = jnp.where(state.signs * newton < 0, jnp.abs(offset / newton), jnp.inf)
    first = jnp.minimum(crossing.min(), 1)
    shares = jnp.maximum(jnp.asarray((0.0, *_STEP_SHARES), first.dtype), first)

    def gain(share: Array) -> Array:
        return _gain(standard, gradient, jnp.where(share >= crossing, -offset, share * newton))

    gains = jax.vmap(gain)(shares)
    share = shares[jnp.argmax(gains)]
    x = state.x + share * newton
    crossed = (share >= crossing) | (state.signs * (x - standard.centre) < 0)
    return jnp.where(crossed, standard.centre, x), crossing.min() > 1, gains.max()


def _damped(standard: Standard, kinked: Array, free: Array) -> Array:
    """The root of the ridge, raised where dependent columns could otherwise not be resolved."""
    root_ridge, u = standard.prior.root_ridge, roundoff(standard.centre)
    bare = kinked & (root_ridge < _DAMPING_ROUNDINGS * u)
    damped = jnp.where(bare, _DAMPING_ROUNDINGS * u, root_ridge)
    n, q = standard.prior.columns.Z.shape
    if not is_wide(n, q):
        return damped
    # The wide form keeps n + 1 columns. The others must be stiff enough to be integrated out.
    place = jnp.cumsum(free & bare, dtype=jnp.int32) + jnp.sum(free & ~kinked, dtype=jnp.int32)
    return jnp.where(bare & (place > n + 1), u**0.25, damped)


def _newton(
    standard: Standard, root_ridge: Array, free: Array, gradient: Array
) -> tuple[Factor, Array, Array]:
    """Return the factor of the free columns, and Newton's step in the residual and in x."""
    rows = standard.prior.columns.weighted
    resolution = Resolution(_DAMPING_ROUNDINGS / 4 * roundoff(rows))
    factor = factorise(rows, jnp.where(free, 1 / root_ridge, 0), resolution)
    sides = jnp.zeros_like(rows[:, 0]), jnp.where(free, gradient, 0)
    return factor, *factor.roots.refined(Rows(rows), lambda x: root_ridge**2 * x, *sides)


def _has_faint_slope(standard: Standard, length: Array) -> Array:
    """Whether an L1 penalty is too weak to show even in a gradient with extra digits."""
    l1 = standard.l1
    return jnp.any(standard.prior.movable & (l1 > 0) & (l1 < roundoff(l1) ** 1.5 * length))


def _round(standard: Standard, length: Array, state: _ActiveSet) -> _ActiveSet:
    prior, l1, u = standard.prior, standard.l1, roundoff(state.x)
    design = prior.columns.weighted
    kinked = (l1 > 0) | prior.one_sided
    free = prior.movable & ((state.signs != 0) | ~kinked)
    high, low = state.neg_gradient.high, state.neg_gradient.low
    gradient = jnp.where(free, (high - l1 * state.signs) + low, 0)
    damped = _damped(standard, kinked, free)
    # With no slope, rounding would choose the way along dependent columns, and one has no end.
    nudge = jnp.where(l1 == 0, _SLACK_ROUNDINGS * u * norm(gradient) * state.signs, 0)
    factor, residual_change, newton = _newton(standard, damped, free, gradient - nudge)
    x, unblocked, gain = _line_search(standard, state, gradient, newton)

    decrement = jnp.abs(dot(gradient, newton))
    size = norm(jnp.where(free, jnp.hypot(1, prior.root_ridge) * x, 0))
    noise = (_SETTLED_ROUNDINGS * u * (size + length)) ** 2
    # In a singular system the noise in the null space never settles, but it gains nothing.
    settled = unblocked & (jnp.where(factor.singular, gain, decrement) <= noise)
    signs = jnp.where(kinked, jnp.sign(x - standard.centre), 0)
    left = (state.signs != 0) & (signs == 0)
    idle = jnp.where(
        gain > noise, 0, state.idle + (~(left & (state.x != x)).any()).astype(jnp.int32)
    )
    barred = (state.barred | (left & (state.x == x) & (state.idle > 0))) & (idle > 0)

    # The conditions are judged at the exact minimum on the support, which x can only round.
    neg_gradient = high + (low + row_dot(residual_change, design))
    doubt = u * (norm(state.residual) + length / _SETTLED_ROUNDINGS)
    # Two near copies of opposite sign can turn a violation into a gain of `(violation / l1)²`.
    harmless = math.sqrt(promised_gap(x)) / 2 * l1
    slack = _SLACK_ROUNDINGS * u * l1 + jnp.where(
        prior.one_sided, doubt, jnp.minimum(doubt, harmless)
    )
    excess = jnp.where(prior.one_sided, neg_gradient, jnp.abs(neg_gradient)) - l1 - slack
    excess = jnp.where(prior.movable & ~free & ~barred, excess, 0)
    entering = unblocked & (excess > 0) & (jnp.arange(len(x)) == jnp.argmax(excess))
    done = (settled & ~entering.any()) | (idle >= _MOST_IDLE_ROUNDS) | ~jnp.isfinite(decrement)
    # The decrement vouches for the old point. Rounding can make the new one much worse.
    spoiled = done & (_gain(standard, gradient, x - state.x) < -promised_gap(x) * length**2 / 16)
    x = jnp.where(jnp.isfinite(x).all() & ~spoiled, x, state.x)
    signs = jnp.where(entering, jnp.sign(neg_gradient), signs)
    # What the damping held back may lead much further than the decrement shows.
    held_back = jnp.where(damped > prior.root_ridge, damped * damped * jnp.abs(newton), 0)
    decrement += _UNRESOLVED * jnp.where(held_back > harmless, held_back * jnp.abs(newton), 0).sum()
    # Only the slopes would choose among dependent columns that the damping holds apart.
    dependent = factor.inverse_norm > u**-1.5
    singular = factor.singular | (dependent & _has_faint_slope(standard, length))
    evaluated = _evaluate(standard, x)
    return _ActiveSet(
        x, signs, barred, *evaluated, decrement, singular, idle, done, state.steps + 1
    )


def _repeats(Z: Array, active: Array) -> Array:
    """The columns that are an active one again, or its negative, in light rows as in heavy ones."""
    rows = Z / power_of_two(jnp.abs(Z).max(1, keepdims=True))
    keys = jnp.abs(row_dot(probe(Z[:, 0]), rows))
    order = jnp.argsort(keys)
    close = jnp.diff(keys[order]) <= _SETTLED_ROUNDINGS * roundoff(Z) * norm(rows, 0)[order][1:]
    found = jnp.pad(close & active[order][1:], (0, 1)) | jnp.pad(close & active[order][:-1], (1, 0))
    return found[jnp.argsort(order)]


def _has_faint_ridge(prior: Shrinkage) -> Array:
    """Whether a ridge penalty is too weak to show in the objective. It still breaks ties."""
    root = prior.root_ridge
    return jnp.any(prior.movable & (root > 0) & (root < roundoff(root) ** 0.25))


def _hides_a_choice(standard: Standard, state: _ActiveSet, length: Array) -> Array:
    """Whether a faint slope might prefer a column that is left out."""
    movable, u = standard.prior.movable, roundoff(state.x)
    used = movable & (state.x != standard.centre)
    level = jnp.abs(state.neg_gradient.value) <= _SETTLED_ROUNDINGS * u * (norm(state.x) + length)
    pays = jnp.any(used & (standard.l1 > 0))
    return _has_faint_slope(standard, length) & pays & jnp.any(movable & ~used & level)


def _pins_coefficients(standard: Standard, state: _ActiveSet, length: Array) -> Array:
    """Whether the coefficients are within the promise. In float64 the objective usually tells."""
    prior, l1, u = standard.prior, standard.l1, roundoff(state.x)
    offset, size = state.x - standard.centre, norm(jnp.where(prior.columns.seen, state.x, 0))
    signs = jnp.sign(jnp.where(offset != 0, offset, state.neg_gradient.value))
    signs = jnp.where(prior.one_sided, 1, signs)
    gradient = (state.neg_gradient.high - l1 * signs) + state.neg_gradient.low
    # Rounding x has moved every gradient, so a column that nearly violates may be in the support.
    near = prior.movable & (
        (offset != 0) | (signs * gradient > -_SETTLED_ROUNDINGS * u * (size + length))
    )
    near &= (offset != 0) | ~_repeats(prior.columns.Z, offset != 0) | _has_faint_ridge(prior)
    factor, _, step = _newton(standard, prior.root_ridge, near, gradient)
    error = norm(step) + u * jnp.sqrt(factor.inverse_norm) * (size + norm(state.residual))
    return ~factor.singular & is_within(
        error, ACCEPTED_ERROR / 3 * jnp.maximum(size, NEAR_ZERO * length)
    )


def _start(standard: Standard, baseline: Array, init: Array | None) -> Array:
    """`init` in standard units, moved into the prior's support, with the best intercept."""
    if init is None:
        return baseline
    prior, p = standard.prior, len(init)
    x = jnp.pad(init, (0, len(baseline) - p)) / prior.columns.unit / standard.y_scale
    usable = jnp.isfinite(x * x) & prior.movable & prior.columns.seen & (jnp.arange(len(x)) < p)
    return jnp.where(usable & ~(prior.one_sided & (x < baseline)), x, baseline)


def _solve(options: Options, has_ridge: bool, prior: Shrinkage, target: Target) -> Solution:
    standard = standardise(prior, target)
    baseline, residual = standard.baseline()
    length = standard.length(residual)
    n, q = prior.columns.Z.shape
    taken = jnp.int32(0) if target.steps_taken is None else target.steps_taken
    # Room for every column to leave, and for a full support to be exchanged many times over.
    budget = jnp.int32(100 + q + 20 * min(n, q))
    if target.max_steps is not None:
        budget = target.max_steps - taken
    x, steps = _start(standard, baseline, target.init), jnp.int32(0)

    def optimality(state: _ActiveSet) -> Array:
        offset, pull = state.x - standard.centre, state.neg_gradient.value
        failing = violations(offset, pull, standard.l1, prior.one_sided)
        return optimality_of(standard.column_units * failing, standard.size)

    def within_tol(state: _ActiveSet) -> Array:
        return jnp.bool_(False) if target.tol is None else optimality(state) <= target.tol

    kinked, no, idle = (standard.l1 > 0) | prior.one_sided, jnp.bool_(False), jnp.int32(0)
    signs, barred = jnp.where(kinked, jnp.sign(x - standard.centre), 0), jnp.zeros_like(kinked)
    first = _ActiveSet(x, signs, barred, *_evaluate(standard, x), length, no, idle, no, steps)
    state = while_loop(
        lambda state: ~state.done & (state.steps < budget) & ~within_tol(state),
        lambda state: _round(standard, length, state),
        first,
    )
    certain = ~no
    if state.x.dtype == jnp.float32:
        certain = _pins_coefficients(standard, state, length)
    elif has_ridge:
        certain = ~_has_faint_ridge(prior) | _pins_coefficients(standard, state, length)
    certain &= ~_hides_a_choice(standard, state, length)
    x = rounded(state.x, options.dtype)
    # Coefficients that nearly cancel may be too much for the caller's floats.
    lost = standard.length(dot(prior.columns.Z, (x - state.x).at[len(standard.loc) :].set(0))) ** 2
    state = state._replace(x=x, neg_gradient=_evaluate(standard, x)[1])
    coef, intercept = standard.to_user(x)
    solved = state.done & (state.decrement + lost <= promised_gap(options.dtype) * length**2 / 2)
    # With nothing violated at all there is no need of a solve to certify the point.
    solved |= optimality(state) == 0
    solved &= certain
    solved = solved if target.tol is None else within_tol(state)
    solved &= ~state.singular & jnp.isfinite(coef.astype(options.dtype)).all()
    failure = jnp.where(
        state.done | state.singular, Status.ILL_CONDITIONED.value, Status.MAX_STEPS.value
    )
    status = status_of(solved, standard.valid, failure)
    return solution(coef, intercept, status, taken + state.steps, optimality(state))


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for any Laplace or elastic net prior and any shape."""
    (n, p), has_ridge = problem.X.shape[-2:], problem.penalty.gaussian_scale is not None
    return [
        *standard_stages(problem, options),
        Stage(partial(_solve, options, has_ridge), problem.target, floats(n, p)),
    ]
