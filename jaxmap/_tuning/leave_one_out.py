"""Exact leave-one-out errors under a Gaussian prior, with no refit.

A row's held-out residual is its residual over one minus its leverage. Both are summed here from the
shares that the fit leaves, so neither cancels when the fit is nearly exact.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._tuning import directions
from jaxmap._tuning.choice import Choice, negligible, pick
from jaxmap._tuning.directions import Directions, project, project_out
from jaxmap._tuning.grids import GRID_POINTS, gaussian_taus
from jaxmap._tuning.request import Settings
from jaxmap._tuning.singular import rounding


class _Table(NamedTuple):
    """The terms of the held-out errors that do not involve y, with a first axis of factors."""

    design: Directions
    scales: Array
    left: Array  # the share of each direction that stays in the residual
    inflation: Array  # 1 / (1 - leverage)
    taus: Array
    amplification: Array  # the most by which a held-out residual magnifies an error of the fit
    relative_error: Array  # of the inflation
    valid: Array


def _outside_shares(design: Directions, refined: bool) -> Array:
    """One minus each row's leverage in least squares. Where that cancels, it may be `refined`."""
    basis = design.whole_basis
    shares = jnp.maximum(1 - jnp.sum(basis**2, 1), 0)
    if not refined:
        return shares
    # Leverages sum to the rank, so only so many can be above a half.
    sharp = lax.top_k(-shares, min(2 * basis.shape[1], len(basis)))[1]
    rests = project_out(basis, jax.nn.one_hot(sharp, len(basis), dtype=basis.dtype).T)
    return shares.at[sharp].set(jnp.sum(rests**2, 0))


def _tabulate(design: Directions, arguments: tuple[Penalty, Array | None]) -> _Table:
    penalty, scales = arguments
    if scales is None:
        taus = gaussian_taus(design)
        scales = penalty.noise / design.gain * jnp.sqrt(taus)
    else:
        taus = (scales * design.gain / penalty.noise) ** 2
    used = design.basis.any(0) & ~design.flat
    signal = jnp.where(design.eigenvalues[None] > 0, taus[:, None] * design.eigenvalues[None], 0)
    left = jnp.where(used[None], 1 / (1 + signal), 0)
    squares = design.basis**2
    refined = left.dtype == jnp.float64
    outside = jnp.where(design.saturated, 0, _outside_shares(design, refined))
    # Rounding is relative to the largest term in `1 - leverage`.
    largest = jnp.where(design.saturated & used.any(), left.max(1, keepdims=True), 1)
    slack = jnp.maximum(
        outside[None] + dot(left, squares.T), roundoff(left) ** (1 + refined) * largest
    )
    inflation = jnp.where(design.columns.row_scale[None] > 0, 1 / slack, 0)
    worst = (inflation * largest).max(1)
    amplification = 2 * jnp.sqrt(worst) if refined else worst
    turned = jax.vmap(design.error)(taus) * (4 if refined else jnp.sqrt(worst))
    error = rounding(left) * amplification + turned
    valid = penalty.valid() & (scales > 0) & jnp.isfinite(scales)
    return _Table(design, scales, left, inflation, taus, amplification, error, valid)


def _search(own_grid: bool, table: _Table, target: Target) -> Choice:
    design = table.design
    response = project(design, target)
    unfitted = jnp.tensordot(
        table.left * response.along[None], design.basis, (1, 1), precision=lax.Precision.HIGHEST
    )
    outside = response.outside(design)
    if outside.dtype == jnp.float64:
        outside = project_out(design.whole_basis, outside)
    held_out = (unfitted + outside[None]) * table.inflation
    rows = jnp.maximum(design.rows, 1)
    mean_squares = jnp.sum(held_out * held_out, 1) / rows

    rms = jnp.sqrt(mean_squares)
    error = table.amplification * response.error(design, table.taus) * lax.rsqrt(rows)
    error += table.relative_error * rms
    trusted = error <= ACCEPTED_ERROR / 3 * rms + negligible(response.floor, design.dtype)
    trusted |= (rms - error > rms.min()) & (table.relative_error < 1)  # certainly not the best
    trusted &= ~(design.loses_column & own_grid)
    # If flat coefficients fit every row, a refit cannot predict the one that it lacks.
    trusted &= (design.freedom > 0) | (design.rows == 0)
    status = status_of(trusted & design.sound, table.valid & response.valid)
    noises = jnp.maximum(rms, response.floor) * response.size
    best = pick(Choice(table.scales, noises, mean_squares, status, jnp.bool_(False)))
    return best.rescored(lambda score: score * response.size * response.size)


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that picks a Gaussian prior's factor by its leave-one-out error."""
    (n, p), scales = problem.X.shape[-2:], problem.extra.scales
    floats = (GRID_POINTS if scales is None else scales.shape[-1]) * (n + min(n, p))
    return [
        *directions.stages(problem, options),
        Stage(_tabulate, (problem.penalty, scales), floats),
        Stage(partial(_search, scales is None), problem.target, floats),
    ]
