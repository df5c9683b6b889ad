"""The criteria that fit a whole path and score its residuals: cross-validation and BIC.

A chunk's paths are scored as soon as they are fitted, so those of the batch never exist together.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import shifted
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import power_of_two
from jaxmap._model.accuracy import ACCEPTED_ERROR, EVIDENCE_ERROR, is_within
from jaxmap._model.status import Status, worst
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import alike, when, while_loop
from jaxmap._solvers import cascade
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning.choice import Choice, Doubt, noise_floor, pick
from jaxmap._tuning.folds import own_labels
from jaxmap._tuning.grids import GRID_POINTS, grid_of_one, spread_out
from jaxmap._tuning.losses import Loss, Scorer
from jaxmap._tuning.request import Settings

# With the noise unknown, BIC runs to -inf as the support grows to fit every row. Supports beyond
# this share of the rows are left out.
_LARGEST_SUPPORT = 0.5


class _Path(NamedTuple):
    """One dataset, and the factors to fit it at.

    Its rows are as they were given: about a mean that a held-out row has pulled far away, the
    others would lose their digits.
    """

    problem: Problem
    fit: Callable[[Problem], Solution]
    weights: Array
    scales: Array
    size: Array  # about that of the weighted y: squares are summed in this unit
    floor: Array
    scorer: Scorer

    def solve(self, weights: Array | None) -> Solution:
        """Fit the dataset with these weights, at each factor."""
        return self.fit(spread_out(self.problem._replace(weights=weights), self.scales))


def _prepare(settings: Settings, options: Options, fit: Callable, problem: Problem) -> _Path:
    centres, scales = options.fit_intercept and problem.observation is None, problem.extra.scales
    y, shift = shifted(problem.target.y, problem.weights, centres)
    weights = jnp.ones_like(y) if problem.weights is None else problem.weights
    weighted, size = lax.stop_gradient(jnp.abs(y) * jnp.sqrt(weights)), jnp.ones_like(y[0])
    if problem.observation is None:
        level = size if shift is None else jnp.abs(shift)
        size = power_of_two(jnp.where(weighted.any(), weighted.max(), level))
    rows = jnp.maximum(jnp.sum(weights != 0, dtype=y.dtype), 1)
    mean_square = jnp.sum((weighted / size) ** 2) / rows
    floor = noise_floor(options.dtype) * jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))
    problem = problem._replace(extra=None)
    if scales is None:
        scales = grid_of_one(settings.maybe_flat, problem, options)
    scorer = Scorer.of(problem, options.fit_intercept, scales, size)
    return _Path(problem, fit, weights, scales, size, floor, scorer)


class _Scores(NamedTuple):
    """A criterion at each factor."""

    scores: Array
    mean_squares: Array
    status: Array
    doubt: Doubt
    standard_errors: Array | None = None


class _Folds(NamedTuple):
    """What the folds so far have found, at each factor."""

    waiting: Array  # the rows that are still to be held out
    loss: Loss
    squared_means: Array  # of each fold's losses, times its rows
    status: Array
    done: Array  # how many folds


def _cross_validate(settings: Settings, data: _Path, labels: Array | None, smooth: bool) -> _Scores:
    """Find the mean held-out loss."""
    rows, present, most = data.scorer.rows, data.weights != 0, settings.largest_fold
    if labels is None:
        likelihood = data.problem.observation and data.problem.observation.likelihood
        labels = own_labels(likelihood, data.problem.target.y, present, settings.folds)
        most = -(-len(present) // settings.folds)
    tested = present & (labels >= 0)
    never, bounded = jnp.iinfo(labels.dtype).max, data.size.dtype == jnp.float32 and not smooth

    # Taking the folds in turn needs no count of them, so traced labels serve as well as any.
    def next_fold(old: _Folds) -> _Folds:
        held_out = old.waiting & (labels == jnp.where(old.waiting, labels, never).min())
        training = rows.only(~held_out)
        fits = data.solve(training.weights)
        loss = data.scorer.held_out_loss(fits, training, rows.only(held_out, most), bounded)
        means = old.squared_means + ratio(loss.total**2, held_out.sum(dtype=loss.total.dtype))
        status, so_far = (
            worst(jnp.stack([old.status, fits.status])),
            jax.tree.map(jnp.add, old.loss, loss),
        )
        return _Folds(old.waiting & ~held_out, so_far, means, status, old.done + 1)

    # With no rows there is still one fit, which judges the prior and the factors.
    def goes_on(old: _Folds) -> Array:
        return old.waiting.any() | (old.done == 0)

    zeros = jnp.zeros_like(data.scales)
    found = _Folds(tested, Loss(zeros, zeros, zeros), zeros, zeros.astype(jnp.int32), zeros[0])
    if smooth:  # reverse mode needs a bound on the turns
        turn = jax.checkpoint(lambda _, old: when(goes_on(old), next_fold, old))
        found = lax.fori_loop(0, settings.folds or len(tested), turn, alike(found, data.problem))
    else:
        found = while_loop(goes_on, next_fold, found)
    valid = (tested.any() | ~present.any()) & (data.weights >= 0).all()
    status = jnp.where(valid, found.status, Status.INVALID_INPUT.value)
    loss, count = found.loss, tested.sum(dtype=zeros.dtype)
    mean, square = ratio(loss.total, count), ratio(found.squared_means, count)
    doubt = Doubt(~is_within(loss.error, ACCEPTED_ERROR * loss.total), ratio(loss.least, count))
    spread = square_root(ratio(jnp.maximum(square - mean**2, 0), found.done - 1))
    return _Scores(mean, mean, status, doubt, spread)


def _information(settings: Settings, data: _Path) -> _Scores:
    """Find BIC."""
    problem, present = data.problem, data.weights > 0
    fits = data.solve(problem.weights)
    loss = data.scorer.own_loss(fits)
    squares = loss.total
    rows = present.sum(dtype=squares.dtype)
    support = jnp.sum(fits.coef != problem.target.loc[None], 1, dtype=squares.dtype)
    mean_squares = squares / jnp.maximum(rows, 1)
    variance = (problem.penalty.noise / data.size) ** 2
    if settings.tunes_noise:
        variance = jnp.maximum(mean_squares, data.floor**2)
    scores = rows * (math.log(2 * math.pi) + jnp.log(variance) + 2 * jnp.log(data.size))
    scores += squares / variance - jnp.log(jnp.where(present, data.weights, 1)).sum()
    scores += support * jnp.log(jnp.maximum(rows, 1))
    allowed = jnp.maximum(ACCEPTED_ERROR * jnp.abs(scores), EVIDENCE_ERROR)
    unsure = ~is_within(loss.error / variance, allowed)
    if settings.tunes_noise:
        unsure |= loss.error > 2 * ACCEPTED_ERROR * squares  # which is 1% of the noise
        largest = jnp.maximum(_LARGEST_SUPPORT * rows, support.min())
        scores, unsure = (
            jnp.where(support > largest, jnp.inf, scores),
            unsure & (support <= largest),
        )
    doubt = Doubt(unsure, scores - 2 * (squares - loss.least) / variance)
    return _Scores(scores, mean_squares, fits.status, doubt)


def scored(
    settings: Settings, options: Options, fit: Callable, problem: Problem, smooth: bool = False
) -> tuple[Choice, _Scores, Array | float]:
    """Return one dataset's choice at each factor, its scores in full, and their unit."""
    data = _prepare(settings, options, fit, problem)
    unit: Array | float
    if settings.criterion == "bic":
        found, unit = _information(settings, data), 1.0
    else:
        found, unit = _cross_validate(settings, data, problem.extra.labels, smooth), data.size
    noises = jnp.maximum(square_root(found.mean_squares), data.floor) * data.size
    return Choice(data.scales, noises, found.scores, found.status, jnp.bool_(False)), found, unit


def _search(
    settings: Settings, options: Options, turn: int | None, design: tuple, rest: Problem
) -> Choice:
    fit, problem = (
        partial(cascade.run, SOLVE, options, turn=turn),
        rest._replace(X=design[0], weights=design[1]),
    )
    candidates, found, unit = scored(settings, options, fit, problem)
    errors = found.standard_errors if settings.within_one_error else None
    best = pick(candidates, rest.extra.scales is None, errors)
    if found.scores.dtype == jnp.float32:  # in float64, the fits are far within the data's rounding
        best = best.doubted(found.doubt, options.platform.has_float64)
    return best.rescored(lambda score: score * unit * unit)


def stages(
    settings: Settings, problem: Problem, options: Options, turn: int | None = None
) -> list[Stage]:
    """The pipeline for `"cv"` and `"bic"`. On a `turn`, it may leave datasets unfinished."""
    (n, p), scales = problem.X.shape[-2:], problem.extra.scales
    points = GRID_POINTS if scales is None else scales.shape[-1]
    return [
        Stage(lambda _, X: X, problem.X, 0),
        # Each chunk factorises a shared design once for each fold, so it counts as shared work.
        Stage(lambda X, weights: (X, weights), problem.weights, 2 * n * p),
        Stage(partial(_search, settings, options, turn), problem.without_design, points * (n + p)),
    ]
