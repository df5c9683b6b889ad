"""Maximise the marginal likelihood of a Gaussian prior over its scale and the noise.

In the terms of `directions`, with c the residual's coordinates and m the degrees of freedom,

    -2 log p(y | X) = m log 2πσ² + log_volume + Σ log(1 + τλ) + Q / σ²,
    Q = rest + Σ c² / (1 + τλ).

Whichever of the scale and the noise are unknown, one variable is left to search: log τ.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.elementwise import LOG_ROOT_2PI
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, EVIDENCE_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import fori_loop, when
from jaxmap._tuning import directions
from jaxmap._tuning.choice import Choice, noise_floor, pick
from jaxmap._tuning.directions import Directions, Projected, project
from jaxmap._tuning.grids import LEAST_SATURATED_LOSS
from jaxmap._tuning.request import Settings

# At the least τ, no direction keeps more than this share of its least squares fit.
_LEAST_TAU = 1e-3
# A peak of the evidence is about one unit of log τ wide, and the range of τ grows with precision.
_SCAN_POINTS_PER_BYTE = 16
# The evidence can have several peaks, and a scan may rank two close ones wrongly.
_PEAKS = 2
# Newton's method starts within a cell of the peak, and doubles its digits at each step.
_NEWTON_STEPS_PER_BYTE = 1.25
# Under this share of the sum of squares, `rest` loses too many digits as a difference of two sums.
_LEAST_DIFFERENCE = 2**-9
# Where the features can fit any y, the evidence levels off as σ falls to 0. A search is on its way
# there once fewer degrees of freedom than this are left to the noise.
LEAST_NOISE_FREEDOM = 2


class Evidence(NamedTuple):
    """One dataset's marginal likelihood, in units of the response's size.

    A search supplies the terms that depend on τ: a log-determinant, and `Q - rest`, which is
    called `unexplained`.
    """

    design: Directions
    response: Projected
    coordinates: Array  # c, or 0 in the flat directions
    rest: Array
    rest_error: Array  # from taking it as a difference
    noise: Array | None  # σ in the user's units, or None to tune it
    valid: Array

    @staticmethod
    def of(settings: Settings, design: Directions, penalty: Penalty, target: Target) -> "Evidence":
        """Split the residual's sum of squares among the directions."""
        response = project(design, target)
        rest = response.sum_of_squares - jnp.sum(response.along**2)
        cancels = ~design.saturated & (rest < _LEAST_DIFFERENCE * response.sum_of_squares)
        rest = when(cancels, lambda _: jnp.sum(response.outside(design) ** 2), rest)
        rest = jnp.where(design.saturated, 0, rest)
        error = jnp.where(
            cancels | design.saturated, 0, 4 * roundoff(rest) * response.sum_of_squares
        )
        coordinates = jnp.where(design.flat, 0, response.along)
        noise = None if settings.tunes_noise else penalty.noise
        valid = response.valid & penalty.valid()
        return Evidence(design, response, coordinates, rest, error, noise, valid)

    def variance(self, unexplained: Array) -> Array:
        """The given σ², or else the best one."""
        if self.noise is not None:
            return (self.noise / self.response.size) ** 2
        best = (self.rest + unexplained) / jnp.maximum(self.design.freedom, 1)
        return jnp.maximum(best, self.response.floor**2)

    def terms(self, log_tau: Array) -> tuple[Array, Array]:
        """The log-determinant and `unexplained`, where all features share this log τ."""
        logs, left, _ = _shares(log_tau, self.design.eigenvalues)
        return logs.sum(), jnp.sum(self.coordinates**2 * left)

    def cost(self, log_determinant: Array, unexplained: Array, log_variance: Array) -> Array:
        """`-2 log p(y | X)`, less the terms that depend on neither τ nor σ."""
        misfit = (self.rest + unexplained) * jnp.exp(-log_variance)
        return log_determinant + self.design.freedom * log_variance + misfit

    def choice(
        self, log_determinant: Array, unexplained: Array, variance: Array | None = None
    ) -> Choice:
        """Conclude a search. The factor is the one for τ = 1, which the caller must scale."""
        design, noise, at_floor = self.design, self.noise, jnp.bool_(False)
        variance = self.variance(unexplained) if variance is None else variance
        if noise is None:
            noise = jnp.where(design.freedom > 0, jnp.sqrt(variance) * self.response.size, 1)
            at_floor = variance <= self.response.floor**2
        score = design.freedom * (LOG_ROOT_2PI + jnp.log(noise))
        score += (design.log_volume + log_determinant + (self.rest + unexplained) / variance) / 2
        status = status_of(design.sound & jnp.isfinite(score), self.valid)
        return Choice(noise / design.gain, noise, score, status, at_floor)

    def is_accurate(self, tau: Array, variance: Array, score: Array) -> Array:
        """Whether rounding leaves the score at this τ and σ² within the promise."""
        design = self.design
        moved = self.response.error(design, tau[None])[0] * lax.rsqrt(variance)
        misfit = (
            self.rest + jnp.sum(self.coordinates**2 / (1 + tau * design.eigenvalues))
        ) / variance
        # The residual's error falls on all the rows, so little of it lies along the residual.
        error = moved * (moved + 2 * jnp.sqrt(misfit / jnp.maximum(design.freedom, 1)))
        error += design.error(tau) * (1 + jnp.sqrt(misfit)) + self.rest_error / variance
        return error <= jnp.maximum(EVIDENCE_ERROR, ACCEPTED_ERROR / 3 * jnp.abs(score))


@jax.custom_jvp
def _shares(log_tau: Array, eigenvalues: Array) -> tuple[Array, Array, Array]:
    """Return `log(1 + τλ)`, and the shares of each direction that are left and are fitted."""
    signal = jnp.exp(log_tau) * eigenvalues
    left = 1 / (1 + signal)
    return jnp.log1p(signal), left, signal * left


@_shares.defjvp
def _shares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # Powers of `1 + τλ` would overflow. The eigenvalues are never differentiated.
    shares = _, left, fitted = _shares(*primals)
    change = left * fitted * tangents[0]
    return shares, (fitted * tangents[0], -change, change)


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
    eigenvalues = design.eigenvalues
    reach = jnp.maximum(design.rows, 1) / noise_floor(design.dtype) ** 2
    if tunes_noise:
        reach = jnp.where(design.saturated, 1 / LEAST_SATURATED_LOSS, reach)
    first = jnp.full_like(reach, math.log(_LEAST_TAU))
    grid = jnp.linspace(first, jnp.log(reach / design.weakest), _scan_points(eigenvalues))
    logs, left = _shares(grid[None], eigenvalues[:, None])[:2]
    return Scan(design, grid, logs.sum(0), left)


def best_log_tau(scan: Scan, evidence: Evidence) -> Array:
    """The best log τ for all features to share."""
    rest, freedom, squares = evidence.rest, scan.design.freedom, evidence.coordinates**2

    def cost(log_determinant: Array, unexplained: Array) -> Array:
        # Constants are left out, as they would round away the little that depends on τ.
        if evidence.noise is not None:
            return log_determinant + unexplained / evidence.variance(unexplained)
        total, least = rest + unexplained, freedom * evidence.response.floor**2
        misfit = jnp.where(
            rest > jnp.maximum(squares.sum(), least),
            jnp.log1p(unexplained / rest),
            jnp.log(jnp.maximum(total, least)) + jnp.where(total < least, total / least - 1, 0),
        )
        return log_determinant + jnp.where(freedom > 0, freedom * misfit, 0)

    costs = cost(scan.log_determinants, dot(squares, scan.left))
    return _minimise(lambda x: cost(*evidence.terms(x)), scan.grid, costs)


def _search_range(settings: Settings, scan: Scan, arguments: tuple[Penalty, Target]) -> Choice:
    design, grid, evidence = scan.design, scan.grid, Evidence.of(settings, scan.design, *arguments)
    log_determinant, unexplained = evidence.terms(log_tau := best_log_tau(scan, evidence))
    found, informed = evidence.choice(log_determinant, unexplained), design.eigenvalues.any()
    accurate = evidence.is_accurate(jnp.exp(log_tau), evidence.variance(unexplained), found.score)
    at_end = jnp.minimum(log_tau - grid[0], grid[-1] - log_tau) < (grid[1] - grid[0]) / 2
    factor = jnp.where(informed, found.factor * jnp.exp(log_tau / 2), 1)
    return found.qualified(factor, accurate & ~design.loses_column, at_end | ~informed)


def _search_grid(
    settings: Settings, design: Directions, arguments: tuple[Penalty, Target, Array]
) -> Choice:
    evidence, scales = Evidence.of(settings, design, *arguments[:2]), arguments[2]
    response = evidence.response
    # σ² is at most what it would be if one degree of freedom held the whole sum of squares.
    least, most = jnp.log(response.floor**2), jnp.log(response.floor**2 + response.sum_of_squares)
    log_variances = jnp.linspace(least, most, _scan_points(scales))

    def evaluate(factor: Array) -> Choice:
        log_signal, vanishes = 2 * jnp.log(factor * design.gain / response.size), jnp.bool_(False)

        def cost(log_variance: Array) -> Array:
            return evidence.cost(*evidence.terms(log_signal - log_variance), log_variance)

        if evidence.noise is None:
            log_variance = _minimise(cost, log_variances, jax.vmap(cost)(log_variances))
            vanishes = (
                jnp.exp(log_signal - log_variance) * design.weakest * LEAST_SATURATED_LOSS > 1
            )
            vanishes = (design.saturated & vanishes) | (log_variance <= log_variances[0])
        else:
            log_variance = 2 * jnp.log(evidence.noise / response.size)
        log_tau, variance = log_signal - log_variance, jnp.exp(log_variance)
        own = evidence._replace(valid=evidence.valid & (factor > 0) & jnp.isfinite(factor))
        found = own.choice(*evidence.terms(log_tau), variance)
        accurate = evidence.is_accurate(jnp.exp(log_tau), variance, found.score)
        return found.qualified(factor, accurate, vanishes)

    return pick(jax.vmap(evaluate)(scales))


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that tunes one factor on a Gaussian prior by its evidence."""
    (n, p), scales = problem.X.shape[-2:], problem.extra.scales
    rank, points = min(n, p), _scan_points(problem.X)
    shared = directions.stages(problem, options)
    rest = problem.penalty, problem.target
    if scales is not None:
        floats = n + scales.shape[-1] * rank * (points if settings.tunes_noise else 1)
        return [*shared, Stage(partial(_search_grid, settings), (*rest, scales), floats)]
    return [
        *shared,
        Stage(partial(prepare_scan, settings.tunes_noise), None, rank * points),
        Stage(partial(_search_range, settings), rest, 2 * (n + rank + points)),
    ]
