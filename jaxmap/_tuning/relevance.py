"""Automatic relevance determination: maximise the evidence over a scale for each feature.

With `C = I + Σ τ_j z_j z_jᵀ`, write `S_j = z_jᵀC⁻¹z_j` and `ρ_j = (z_jᵀC⁻¹r)² / (S_j σ²)`. With the
others held, the best τ_j is `max(0, τ_j + (ρ_j - 1) / S_j)`, as in Tipping and Faul's method. Each
step makes the move that gains most, so the evidence never falls and idle features reach exactly 0.
C is min(n, p) square, in the basis of `directions`.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import fori_loop, while_loop
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._tuning import directions, evidence
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.directions import project
from jaxmap._tuning.request import Settings

# Each round factorises C afresh, then makes as many moves as cost about the same, or at least this.
_FEWEST_MOVES = 8
_MOST_ROUNDS = 500
# The search ends when no ρ is further from its optimum than the precision to this power. What is
# left to gain is of the order of its square.
_TOLERANCE_POWER = 0.45
# Whitening a strong feature cancels digits: ρ is off by about this many roundings of √τ.
_WHITENING_ROUNDINGS = 4
# Where the features can fit any y, the evidence levels off as σ falls to 0. The search is on its
# way there once fewer degrees of freedom than this are left to the noise.
_LEAST_NOISE_FREEDOM = 2


class _Whitened(NamedTuple):
    """The columns and the residual, times a root of C⁻¹."""

    tau: Array
    columns: Array
    residual: Array


class _Round(NamedTuple):
    following: Array  # τ after this round's moves
    tau: Array
    log_determinant: Array
    unexplained: Array
    done: Array
    rounds: Array


def _moves(state: _Whitened, variance: Array) -> tuple[Array, Array, Array]:
    """For each feature: S, the best change in τ times S, and twice what that gains."""
    seen = jnp.sum(state.columns**2, 0)
    rho = row_dot(state.residual, state.columns) ** 2 / (seen * variance)
    move = jnp.where(seen > 0, jnp.maximum(rho - 1, -state.tau * seen), 0)
    # In exact arithmetic τS < 1.
    move = jnp.maximum(move, 2 * roundoff(move) - 1)
    gain = jnp.where(seen > 0, rho * move / (1 + move) - jnp.log1p(move), 0)
    # A small move's gain is lost to cancellation, but is close to this.
    small = move * (rho - 1 - move / 2)
    return seen, move, jnp.where((jnp.abs(move) < ACCEPTED_ERROR) & (seen > 0), small, gain)


def _make_best_move(state: _Whitened, variance: Array) -> _Whitened:
    seen, moves, gains = _moves(state, variance)
    index = jnp.argmax(gains)
    move, column = moves[index], state.columns[:, index]
    length = jnp.where(seen[index] > 0, seen[index], 1)
    pruned = move <= -state.tau[index] * seen[index]
    tau = state.tau.at[index].set(jnp.where(pruned, 0, state.tau[index] + move / length))
    shrink = column * (1 - lax.rsqrt(1 + move)) / length
    return _Whitened(
        tau,
        state.columns - shrink[:, None] * row_dot(column, state.columns)[None],
        state.residual - shrink * dot(column, state.residual),
    )


def _search(
    tunes_noise: bool, prepared: tuple[evidence.Scan, Array], arguments: tuple[Penalty, Target]
) -> Choice:
    (scan, columns), (penalty, target) = prepared, arguments
    design = scan.design
    response = project(design, target)
    fitted = evidence.summarise(design, response)
    valid = response.valid & penalty.valid()
    given = (penalty.noise / response.size) ** 2
    rank, p = columns.shape
    sides = jnp.column_stack([columns, jnp.where(design.flat, 0, response.along)])
    squares = jnp.sum(columns**2, 0)

    def variance_at(unexplained: Array) -> Array:
        return fitted.variance(unexplained) if tunes_noise else given

    def error(tau: Array) -> Array:
        return _WHITENING_ROUNDINGS * roundoff(tau) * jnp.sqrt(jnp.max(tau * squares))

    def noise_vanishes(state: _Whitened) -> Array:
        fitted_freedom = jnp.sum(state.tau * jnp.sum(state.columns**2, 0))
        return (
            tunes_noise
            & design.saturated
            & (design.freedom - fitted_freedom < _LEAST_NOISE_FREEDOM)
        )

    def whiten(tau: Array) -> tuple[_Whitened, Array]:
        lower = lapack.damped_root(columns.T * jnp.sqrt(tau)[:, None])
        whitened = lapack.solve_lower(lower, sides)
        log_determinant = 2 * jnp.log(jnp.abs(jnp.diag(lower))).sum()
        return _Whitened(tau, whitened[:, :p], whitened[:, p]), log_determinant

    def move(_: int, state: _Whitened) -> _Whitened:
        return _make_best_move(state, variance_at(jnp.sum(state.residual**2)))

    def one_round(last: tuple[_Round, Array]) -> tuple[_Round, Array]:
        tau = last[0].following
        state, log_determinant = whiten(tau)
        unexplained = jnp.sum(state.residual**2)
        distance = jnp.abs(_moves(state, variance_at(unexplained))[1]).max()
        vanished = noise_vanishes(state)
        done = vanished | ~(distance > roundoff(tau) ** _TOLERANCE_POWER + error(tau))
        following = fori_loop(max(rank, _FEWEST_MOVES), move, state).tau
        following = jnp.where(jnp.isfinite(following).all(), following, tau)
        return _Round(
            following, tau, log_determinant, unexplained, done, last[0].rounds + 1
        ), vanished

    start = jnp.zeros_like(squares)
    if p <= rank:
        # From the best common scale, features that help only together are found too. With more
        # features than rows, it would take a move to remove each one.
        log_tau = evidence.best_log_tau(scan, fitted, None if tunes_noise else given)
        start = jnp.where((squares > 0) & jnp.isfinite(log_tau), jnp.exp(log_tau), 0)
    zero = jnp.zeros_like(given)
    found, vanished = while_loop(
        lambda last: ~last[0].done & (last[0].rounds < _MOST_ROUNDS),
        one_round,
        (_Round(start, start, zero, zero, ~valid, jnp.int32(0)), jnp.bool_(False)),
    )

    variance, noise = variance_at(found.unexplained), penalty.noise
    at_edge = vanished | ~design.spread.any()
    if tunes_noise:
        noise = jnp.where(design.freedom > 0, jnp.sqrt(variance) * response.size, 1)
        at_edge |= variance <= fitted.least_variance
    misfit = (fitted.rest + found.unexplained) / variance
    score = evidence.neg_log_evidence(design, noise, found.log_determinant, misfit)
    assert design.scale is not None and penalty.gaussian_scale is not None
    scale = design.scale * (noise / design.gain) * jnp.sqrt(found.tau)
    # The data say nothing of a column that is empty, so it keeps the prior that it was given.
    unseen = ~design.columns.seen[:p] | jnp.isposinf(design.scale) | (design.freedom == 0)
    scale = jnp.where(unseen, penalty.gaussian_scale, scale)
    trusted = evidence.is_accurate(design, response, found.tau.max(), variance, fitted, score)
    status = status_of(trusted & (error(found.tau) <= ACCEPTED_ERROR), valid)
    status = jnp.maximum(status, status_of(found.done, otherwise=Status.MAX_STEPS))
    return Choice(scale, noise, score, status, at_edge)


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that tunes a Gaussian prior's scale for each feature."""
    n, p = problem.X.shape[-2:]

    def prepare(design: directions.Directions, _: None) -> tuple[evidence.Scan, Array]:
        columns = jnp.where(design.flat[:, None], 0, row_dot(design.basis, design.penalised))
        # A column that the flat ones explain is left with nothing but rounding.
        columns = jnp.where(
            jnp.sum(columns**2, 0, keepdims=True) > design.singular_errors.max() ** 2, columns, 0
        )
        return evidence.prepare_scan(settings.tunes_noise, design), columns

    return [
        *directions.stages(problem, options, free_of_units=True),
        Stage(prepare, None, min(n, p) * p),
        Stage(
            partial(_search, settings.tunes_noise),
            (problem.penalty, problem.target),
            n + 6 * min(n, p) * p,
        ),
    ]
