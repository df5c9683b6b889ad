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

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import fori_loop, while_loop
from jaxmap._tuning import directions
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.evidence import LEAST_NOISE_FREEDOM, Evidence, Scan, best_log_tau, prepare_scan
from jaxmap._tuning.request import Settings

# Each round factorises C afresh, then makes as many moves as cost about the same, or at least this.
_FEWEST_MOVES = 8
_MOST_ROUNDS = 500
# The search ends when no ρ is further from its optimum than the precision to this power. What is
# left to gain is of the order of its square.
_TOLERANCE_POWER = 0.45
# Whitening a strong feature cancels digits: ρ is off by about this many roundings of √τ.
_WHITENING_ROUNDINGS = 4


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
    vanished: Array  # whether the noise is on its way to 0
    done: Array
    rounds: Array


def _moves(state: _Whitened, variance: Array) -> tuple[Array, Array, Array]:
    """Return each feature's S, its best change in τ times S, and twice what that gains."""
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
    settings: Settings, prepared: tuple[Scan, Array], arguments: tuple[Penalty, Target]
) -> Choice:
    (scan, columns), (penalty, target) = prepared, arguments
    design, (rank, p), squares = scan.design, columns.shape, jnp.sum(columns**2, 0)
    evidence = Evidence.of(settings, design, penalty, target)
    sides = jnp.column_stack([columns, evidence.coordinates])

    def error(tau: Array) -> Array:
        return _WHITENING_ROUNDINGS * roundoff(tau) * jnp.sqrt(jnp.max(tau * squares))

    def move(_: int, state: _Whitened) -> _Whitened:
        return _make_best_move(state, evidence.variance(jnp.sum(state.residual**2)))

    def one_round(last: _Round) -> _Round:
        lower = lapack.damped_root(columns.T * jnp.sqrt(tau := last.following)[:, None])
        whitened = lapack.solve_lower(lower, sides)
        state = _Whitened(tau, whitened[:, :p], whitened[:, p])
        unexplained = jnp.sum(state.residual**2)
        seen, moves, _ = _moves(state, evidence.variance(unexplained))
        vanished = design.freedom - jnp.sum(tau * seen) < LEAST_NOISE_FREEDOM
        vanished &= settings.tunes_noise & design.saturated
        done = vanished | ~(jnp.abs(moves).max() > roundoff(tau) ** _TOLERANCE_POWER + error(tau))
        following = fori_loop(max(rank, _FEWEST_MOVES), move, state).tau
        following = jnp.where(jnp.isfinite(following).all(), following, tau)
        terms = lapack.log_determinant(lower), unexplained
        return _Round(following, tau, *terms, vanished, done, last.rounds + 1)

    start, zero = jnp.zeros_like(squares), jnp.zeros_like(evidence.rest)
    if p <= rank:
        # From the best common scale, features that help only together are found too. With more
        # features than rows, it would take a move to remove each one.
        log_tau = best_log_tau(scan, evidence)
        start = jnp.where((squares > 0) & jnp.isfinite(log_tau), jnp.exp(log_tau), 0)
    first = _Round(start, start, zero, zero, jnp.bool_(False), ~evidence.valid, jnp.int32(0))
    found = while_loop(lambda last: ~last.done & (last.rounds < _MOST_ROUNDS), one_round, first)

    choice = evidence.choice(found.log_determinant, found.unexplained)
    assert design.scale is not None
    # The data say nothing of a column that is empty, so it keeps the prior that it was given.
    unseen = ~design.columns.seen[:p] | jnp.isposinf(design.scale) | (design.freedom == 0)
    scale = jnp.where(unseen, penalty.scales[0], design.scale * choice.factor * jnp.sqrt(found.tau))
    trusted = evidence.is_accurate(
        found.tau.max(), evidence.variance(found.unexplained), choice.score
    )
    trusted &= error(found.tau) <= ACCEPTED_ERROR
    return choice.qualified(scale, trusted, found.vanished | ~design.eigenvalues.any(), found.done)


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that tunes a Gaussian prior's scale for each feature."""
    n, p = problem.X.shape[-2:]

    def prepare(design: directions.Directions, _: None) -> tuple[Scan, Array]:
        columns = design.coordinates(design.penalised)
        # A column that the flat ones explain is left with nothing but rounding.
        real = jnp.sum(columns**2, 0, keepdims=True) > design.singular_errors.max() ** 2
        return prepare_scan(settings.tunes_noise, design), jnp.where(real, columns, 0)

    return [
        *directions.stages(problem, options, free_of_units=True),
        Stage(prepare, None, min(n, p) * p),
        Stage(partial(_search, settings), (problem.penalty, problem.target), n + 6 * min(n, p) * p),
    ]
