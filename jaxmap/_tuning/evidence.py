"""Maximise the marginal likelihood of a Gaussian prior over its scale and the noise.

In the terms of `directions`, with c the residual's coordinates and m the degrees of freedom,

    -2 log p(y | X) = m log 2πσ² + log_volume + Σ log(1 + τ spread) + Q / σ²,
    Q = rest + Σ c² / (1 + τ spread).

Whichever of the scale and the noise are unknown, one variable is left to search: log τ.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import fori_loop, when
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, EVIDENCE_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import status_of
from jaxmap._tuning import directions
from jaxmap._tuning.choice import Choice, noise_floor, pick
from jaxmap._tuning.directions import Directions, Projected, project
from jaxmap._tuning.grids import LEAST_SATURATED_LOSS
from jaxmap._tuning.request import Settings

# At the least τ, no direction keeps more than this share of its least squares fit.
_LEAST_TAU = 1e-3
# The evidence bends over about one unit of log τ, and the range of τ grows with the precision.
_SCAN_POINTS_PER_BYTE = 16
# The evidence can have several peaks, and a scan may rank two close ones wrongly.
_PEAKS = 2
# Newton's method starts within a cell of the peak, and doubles its digits at each step.
_NEWTON_STEPS_PER_BYTE = 1.25
# Under this share of the energy, `rest` loses too many digits as a difference of two sums.
_LEAST_DIFFERENCE = 2**-9


class Fitted(NamedTuple):
    """What the evidence needs of y, in units of the response's size."""

    squares: Array  # c², or 0 in the flat directions
    rest: Array
    freedom: Array
    least_variance: Array
    rest_error: Array  # from taking it as a difference

    def variance(self, unexplained: Array) -> Array:
        """The best σ², given `Q - rest`."""
        total = self.rest + unexplained
        return jnp.maximum(total / jnp.maximum(self.freedom, 1), self.least_variance)


def summarise(design: Directions, response: Projected) -> Fitted:
    """Split the residual's energy among the directions."""
    squares = response.along**2
    rest = response.energy - squares.sum()
    cancels = ~design.saturated & (rest < _LEAST_DIFFERENCE * response.energy)
    rest = when(cancels, lambda _: jnp.sum(response.outside(design) ** 2), rest)
    rest = jnp.where(design.saturated, 0, rest)
    error = jnp.where(cancels | design.saturated, 0, 4 * roundoff(rest) * response.energy)
    squares = jnp.where(design.flat, 0, squares)
    return Fitted(squares, rest, design.freedom, response.floor**2, error)


def neg_log_evidence(
    design: Directions, noise: Array, log_determinant: Array, standardised_misfit: Array
) -> Array:
    """`-log p(y | X)`, from `Σ log(1 + τ spread)` and `Q / σ²`."""
    constants = design.freedom * (math.log(2 * math.pi) + 2 * jnp.log(noise)) + design.log_volume
    return (constants + log_determinant + standardised_misfit) / 2


@jax.custom_jvp
def _shares(log_tau: Array, spread: Array) -> tuple[Array, Array, Array]:
    """`log(1 + τ spread)`, and the shares of each direction that are left and that are fitted."""
    signal = jnp.exp(log_tau) * spread
    left = 1 / (1 + signal)
    return jnp.log1p(signal), left, signal * left


@_shares.defjvp
def _shares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # Powers of `1 + τ spread` would overflow. The spread is never differentiated.
    shares = _, left, fitted = _shares(*primals)
    change = left * fitted * tangents[0]
    return shares, (fitted * tangents[0], -change, change)


def _sums(design: Directions, fitted: Fitted, log_tau: Array) -> tuple[Array, Array]:
    """`Σ log(1 + τ spread)` and `Q - rest`."""
    logs, left, _ = _shares(log_tau, design.spread)
    return logs.sum(), jnp.sum(fitted.squares * left)


def _minimise(cost: Callable[[Array], Array], grid: Array, costs: Array) -> Array:
    """Refine the best valleys of an evenly spaced scan, by Newton's method inside a bracket."""
    padded = jnp.pad(costs, 1, constant_values=jnp.inf)
    valleys = jnp.where((costs < padded[:-2]) & (costs <= padded[2:]), costs, jnp.inf)
    cell, one = grid[1] - grid[0], jnp.ones_like(grid[0])

    def slope(x: Array) -> Array:
        return jax.jvp(cost, (x,), (one,))[1]

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, low, high = state
        first, second = jax.jvp(slope, (x,), (one,))
        low, high = jnp.where(first <= 0, x, low), jnp.where(first >= 0, x, high)
        newton = x - first / second
        inside = (second > 0) & (newton >= low) & (newton <= high)
        return jnp.where(inside, newton, (low + high) / 2), low, high

    def refine(start: Array) -> tuple[Array, Array]:
        bracket = jnp.maximum(start - cell, grid[0]), jnp.minimum(start + cell, grid[-1])
        steps = round(_NEWTON_STEPS_PER_BYTE * grid.dtype.itemsize)
        x = fori_loop(steps, step, (start, *bracket))[0]
        return x, cost(x)

    starts = []
    for _ in range(_PEAKS):
        index = jnp.argmin(valleys)
        starts.append(grid[0] + cell * index.astype(grid.dtype))
        valleys = jnp.where(jnp.arange(len(grid)) == index, jnp.inf, valleys)
    points, values = jax.vmap(refine)(jnp.stack(starts))
    return points[jnp.argmin(values)]


class Scan(NamedTuple):
    """The part of a scan over log τ that does not involve y."""

    design: Directions
    grid: Array
    log_determinants: Array
    left: Array


def _scan_points(like: Array) -> int:
    return _SCAN_POINTS_PER_BYTE * like.dtype.itemsize


def prepare_scan(tunes_noise: bool, design: Directions, _: None = None) -> Scan:
    """Cover every τ from a prior that allows no fit to noise at its floor."""
    spread = design.spread
    reach = jnp.maximum(design.rows, 1) / noise_floor(design.dtype) ** 2
    if tunes_noise:
        reach = jnp.where(design.saturated, 1 / LEAST_SATURATED_LOSS, reach)
    first = jnp.full_like(reach, math.log(_LEAST_TAU))
    grid = jnp.linspace(first, jnp.log(reach / design.weakest), _scan_points(spread))
    logs, left = _shares(grid[None], spread[:, None])[:2]
    return Scan(design, grid, logs.sum(0), left)


def best_log_tau(scan: Scan, fitted: Fitted, variance: Array | None) -> Array:
    """The best log τ at this noise variance, or else at the best one for each τ."""

    def cost(log_determinant: Array, unexplained: Array) -> Array:
        # Constants are left out, as they would round away the little that depends on τ.
        if variance is not None:
            return log_determinant + unexplained / variance
        total = fitted.rest + unexplained
        least = fitted.freedom * fitted.least_variance
        mostly_rest = fitted.rest > jnp.maximum(fitted.squares.sum(), least)
        floored = jnp.maximum(total, least)
        misfit = jnp.where(
            mostly_rest,
            jnp.log1p(unexplained / fitted.rest),
            jnp.log(floored) + jnp.where(total < least, total / least - 1, 0),
        )
        return log_determinant + jnp.where(fitted.freedom > 0, fitted.freedom * misfit, 0)

    costs = cost(scan.log_determinants, dot(fitted.squares, scan.left))
    return _minimise(lambda x: cost(*_sums(scan.design, fitted, x)), scan.grid, costs)


def _search_range(tunes_noise: bool, scan: Scan, arguments: tuple[Penalty, Target]) -> Choice:
    penalty, target = arguments
    design = scan.design
    response = project(design, target)
    fitted = summarise(design, response)
    given = (penalty.noise / response.size) ** 2
    log_tau = best_log_tau(scan, fitted, None if tunes_noise else given)
    log_determinant, unexplained = _sums(design, fitted, log_tau)
    variance, noise = given, penalty.noise
    cell = scan.grid[1] - scan.grid[0]
    at_edge = (log_tau < scan.grid[0] + cell / 2) | (log_tau > scan.grid[-1] - cell / 2)
    if tunes_noise:
        variance = fitted.variance(unexplained)
        noise = jnp.where(design.freedom > 0, jnp.sqrt(variance) * response.size, 1)
        at_edge |= variance <= fitted.least_variance
    score = neg_log_evidence(design, noise, log_determinant, (fitted.rest + unexplained) / variance)
    informed = design.spread.any()
    factor = jnp.where(informed, noise / design.gain * jnp.exp(log_tau / 2), 1)
    trusted = is_accurate(design, response, jnp.exp(log_tau), variance, fitted, score)
    trusted &= ~design.loses_column
    status = status_of(trusted, response.valid & penalty.valid())
    return Choice(factor, noise, score, status, at_edge | ~informed)


def is_accurate(
    design: Directions,
    response: Projected,
    tau: Array,
    variance: Array,
    fitted: Fitted,
    score: Array,
) -> Array:
    """Whether rounding leaves the score at this τ and σ² within the promise."""
    moved = response.error(design, tau[None])[0] * lax.rsqrt(variance)
    misfit = (fitted.rest + jnp.sum(fitted.squares / (1 + tau * design.spread))) / variance
    # The residual's error is spread over all the rows, so little of it lies along the residual.
    error = moved * (moved + 2 * jnp.sqrt(misfit / jnp.maximum(design.freedom, 1)))
    error += design.error(tau) * (1 + jnp.sqrt(misfit)) + fitted.rest_error / variance
    allowed = jnp.maximum(EVIDENCE_ERROR, ACCEPTED_ERROR / 3 * jnp.abs(score))
    return design.sound & jnp.isfinite(score) & (error <= allowed)


def _search_grid(
    tunes_noise: bool, design: Directions, arguments: tuple[Penalty, Target, Array]
) -> Choice:
    penalty, target, scales = arguments
    response = project(design, target)
    fitted = summarise(design, response)
    # σ² is at most what it would be if one degree of freedom held all the energy.
    ends = jnp.log(
        fitted.least_variance + jnp.stack([jnp.zeros_like(fitted.rest), response.energy])
    )
    noise_grid = jnp.linspace(ends[0], ends[1], _scan_points(scales))

    def evaluate(factor: Array) -> tuple[Array, Array, Array, Array]:
        log_signal = 2 * jnp.log(factor * design.gain / response.size)

        def cost(log_variance: Array) -> Array:
            log_determinant, unexplained = _sums(design, fitted, log_signal - log_variance)
            misfit = (fitted.rest + unexplained) * jnp.exp(-log_variance)
            return neg_log_evidence(
                design, jnp.exp(log_variance / 2) * response.size, log_determinant, misfit
            )

        noise, log_variance = penalty.noise, 2 * jnp.log(penalty.noise / response.size)
        floored = jnp.bool_(False)
        if tunes_noise:
            log_variance = _minimise(cost, noise_grid, jax.vmap(cost)(noise_grid))
            noise = jnp.where(design.freedom > 0, jnp.exp(log_variance / 2) * response.size, 1)
            log_tau = log_signal - log_variance
            vanishing = jnp.exp(log_tau) * design.weakest * LEAST_SATURATED_LOSS > 1
            floored = (log_variance <= noise_grid[0]) | (design.saturated & vanishing)
        score = cost(log_variance)
        tau, variance = jnp.exp(log_signal - log_variance), jnp.exp(log_variance)
        return score, noise, is_accurate(design, response, tau, variance, fitted, score), floored

    scores, noises, trusted, floored = jax.vmap(evaluate)(scales)
    valid = response.valid & penalty.valid() & (scales > 0) & jnp.isfinite(scales)
    best, status, at_edge = pick(scales, scores, status_of(trusted, valid), own_grid=False)
    return Choice(scales[best], noises[best], scores[best], status, at_edge | floored[best])


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that tunes one factor on a Gaussian prior by its evidence."""
    (n, p), scales = problem.X.shape[-2:], problem.extra.scales
    rank, points = min(n, p), _scan_points(problem.X)
    shared = directions.stages(problem, options)
    rest = problem.penalty, problem.target
    if scales is not None:
        floats = n + scales.shape[-1] * rank * (points if settings.tunes_noise else 1)
        return [
            *shared,
            Stage(partial(_search_grid, settings.tunes_noise), (*rest, scales), floats),
        ]
    return [
        *shared,
        Stage(partial(prepare_scan, settings.tunes_noise), None, rank * points),
        Stage(partial(_search_range, settings.tunes_noise), rest, 2 * (n + rank + points)),
    ]
