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

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import fori_loop, when, while_loop
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import finite_rows, shifted, typical_row
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.products import dot, power_of_two, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.status import Status, worst
from jaxmap._solvers import cascade
from jaxmap._solvers.reweighting import working
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning.choice import Choice, noise_floor, pick
from jaxmap._tuning.folds import own_labels
from jaxmap._tuning.grids import GRID_POINTS, grid_of_one, spread_out
from jaxmap._tuning.request import Settings

# With the noise unknown, BIC runs to -inf as the support grows to fit every row. Supports beyond
# this share of the rows are left out.
_LARGEST_SUPPORT = 0.5
# A quick fit's predictions are off by up to about this many roundings of their terms.
_FIT_ROUNDINGS = 128


class _Path(NamedTuple):
    """One dataset, centred so that predictions do not cancel, and the factors to fit it at."""

    problem: Problem
    fit: Callable[[Problem], Solution]
    weights: Array
    scales: Array
    size: Array  # about that of the weighted y: squares are summed in this unit
    floor: Array

    def solve(self, weights: Array | None) -> Solution:
        """Fit the dataset with these weights, at each factor."""
        return self.fit(spread_out(self.problem._replace(weights=weights), self.scales))

    def squared_errors(self, fits: Solution, weights: Array) -> Array:
        """Stack, for each factor, the weighted sums of the squared residuals, and of their errors.

        Under a likelihood, deviances take the place of squared residuals.
        """
        if self.problem.observation is not None:
            return self._deviances(fits, weights)
        X, y = self.problem.X, self.problem.target.y
        residuals = (y[None] - dot(fits.coef, X.T) - fits.intercept[:, None]) / self.size
        squares = jnp.where(weights[None] > 0, weights[None] * residuals**2, 0).sum(1)
        terms = jnp.where(weights[:, None] > 0, jnp.column_stack([X, y]), 0)
        lengths = length(lax.stop_gradient(terms * jnp.sqrt(weights)[:, None]), 0) / self.size
        sizes = jnp.sum((fits.coef * lengths[None, :-1]) ** 2, 1) + lengths[-1] ** 2
        return jnp.stack([squares, (_FIT_ROUNDINGS * roundoff(y)) ** 2 * sizes])

    def _deviances(self, fits: Solution, weights: Array) -> Array:
        data = working.dataset(finite_rows(self.problem.X), self.problem._replace(weights=weights))

        def deviance(coef: Array, intercept: Array) -> Array:
            predictor = data.linear(coef, intercept) + data.offset
            return jnp.where(
                data.valid, 2 * data.likelihood._loss(data.rows, predictor).sum(), jnp.nan
            )

        deviances = jax.vmap(deviance)(fits.coef, fits.intercept)
        # A held-out mean that overflows is a bad prediction, and no sign of bad input.
        deviances = jnp.minimum(deviances, jnp.finfo(weights.dtype).max ** 0.5)
        return jnp.stack([deviances, jnp.zeros_like(deviances)])

    def judged(self, status: Array, errors: Array) -> Array:
        """The fits' status, but flagged where float32 has lost their residuals."""
        lost = (errors[1] > (ACCEPTED_ERROR / 3) ** 2 * errors[0]) & (errors.dtype == jnp.float32)
        return jnp.where(
            lost & (status == Status.CONVERGED.value), Status.ILL_CONDITIONED.value, status
        )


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
    problem = problem._replace(target=problem.target._replace(y=y), extra=None)
    if scales is None:
        scales = grid_of_one(settings.maybe_flat, problem, options)
    return _Path(problem, fit, weights, scales, size, floor)


class _Folds(NamedTuple):
    """What the folds so far have found, at each factor."""

    waiting: Array  # the rows that are still to be held out
    errors: Array  # as `squared_errors`
    squared_means: Array  # of each fold's errors, times its rows
    status: Array
    done: Array  # how many folds


def _cross_validate(
    settings: Settings, data: _Path, labels: Array | None, smooth: bool
) -> tuple[Array, Array, Array]:
    """Return the mean squared held-out error, its standard error and the status, at each factor."""
    present = data.weights != 0
    if labels is None:
        likelihood = data.problem.observation and data.problem.observation.likelihood
        labels = own_labels(likelihood, data.problem.target.y, present, settings.folds)
    tested = present & (labels >= 0)
    never = jnp.iinfo(labels.dtype).max

    # Taking the folds in turn needs no count of them, so traced labels serve as well as any.
    def next_fold(old: _Folds) -> _Folds:
        held_out = old.waiting & (labels == jnp.where(old.waiting, labels, never).min())
        fits = data.solve(jnp.where(held_out, 0, data.weights))
        errors = data.squared_errors(fits, jnp.where(held_out, data.weights, 0))
        means = old.squared_means + ratio(errors[0] ** 2, held_out.sum(dtype=errors.dtype))
        status = worst(jnp.stack([old.status, fits.status]))
        return _Folds(old.waiting & ~held_out, old.errors + errors, means, status, old.done + 1)

    # With no rows there is still one fit, which judges the prior and the factors.
    def goes_on(old: _Folds) -> Array:
        return old.waiting.any() | (old.done == 0)

    zeros = jnp.zeros_like(data.scales)
    found = _Folds(tested, jnp.stack([zeros] * 2), zeros, zeros.astype(jnp.int32), zeros[0])
    if smooth:  # reverse mode needs a bound on the turns
        turn = jax.checkpoint(lambda _, old: when(goes_on(old), next_fold, old))
        found = fori_loop(settings.folds or len(tested), turn, found)
    else:
        found = while_loop(goes_on, next_fold, found)
    status, errors = data.judged(found.status, found.errors), found.errors[0]
    valid = jnp.isfinite(errors) | (status != Status.CONVERGED.value)
    valid &= (tested.any() | ~present.any()) & (data.weights >= 0).all()
    status = jnp.where(valid, status, Status.INVALID_INPUT.value)
    mean, square = (ratio(x, tested.sum(dtype=x.dtype)) for x in (errors, found.squared_means))
    return mean, square_root(ratio(jnp.maximum(square - mean**2, 0), found.done - 1)), status


def _information(settings: Settings, data: _Path) -> tuple[Array, Array, Array]:
    """Return BIC, the mean squared residual and the status, at each factor."""
    problem, present = data.problem, data.weights > 0
    fits = data.solve(problem.weights)
    errors = data.squared_errors(fits, data.weights)
    status, errors = data.judged(fits.status, errors), errors[0]
    rows = present.sum(dtype=errors.dtype)
    support = jnp.sum(fits.coef != problem.target.loc[None], 1, dtype=errors.dtype)
    mean_squares = errors / jnp.maximum(rows, 1)
    variance = (problem.penalty.noise / data.size) ** 2
    if settings.tunes_noise:
        variance = jnp.maximum(mean_squares, data.floor**2)
    scores = rows * (math.log(2 * math.pi) + jnp.log(variance) + 2 * jnp.log(data.size))
    scores += errors / variance - jnp.log(jnp.where(present, data.weights, 1)).sum()
    scores += support * jnp.log(jnp.maximum(rows, 1))
    if settings.tunes_noise:
        largest = jnp.maximum(_LARGEST_SUPPORT * rows, support.min())
        scores = jnp.where(support > largest, jnp.inf, scores)
    return scores, mean_squares, status


def scored(
    settings: Settings, options: Options, fit: Callable, problem: Problem, smooth: bool = False
) -> tuple[Choice, Array | None, Array | float]:
    """Return one centred dataset's choice at each factor, any standard errors, and their unit."""
    data, errors = _prepare(settings, options, fit, problem), None
    if settings.criterion == "bic":
        scores, mean_squares, status = _information(settings, data)
    else:
        mean_squares, errors, status = _cross_validate(settings, data, problem.extra.labels, smooth)
        scores = mean_squares
    noises = jnp.maximum(square_root(mean_squares), data.floor) * data.size
    unit = 1.0 if errors is None else data.size
    return Choice(data.scales, noises, scores, status, jnp.bool_(False)), errors, unit


def _search(
    settings: Settings, options: Options, turn: int | None, design: tuple, rest: Problem
) -> Choice:
    fit, problem = (
        partial(cascade.run, SOLVE, options, turn=turn),
        rest._replace(X=design[0], weights=design[1]),
    )
    candidates, errors, unit = scored(settings, options, fit, problem)
    best = pick(
        candidates, rest.extra.scales is None, errors if settings.within_one_error else None
    )
    return best.rescored(lambda score: score * unit * unit)


def stages(
    settings: Settings, problem: Problem, options: Options, turn: int | None = None
) -> list[Stage]:
    """The pipeline for `"cv"` and `"bic"`. On a `turn`, it may leave datasets unfinished."""
    (n, p), scales = problem.X.shape[-2:], problem.extra.scales
    points = GRID_POINTS if scales is None else scales.shape[-1]

    def centre(X: Array, weights: Array | None) -> tuple[Array, Array | None]:
        return X - typical_row(X, weights)[None] if options.fit_intercept else X, weights

    return [
        Stage(lambda _, X: X, problem.X, 0),
        # Each chunk factorises a shared design once for each fold, so it counts as shared work.
        Stage(centre, problem.weights, 2 * n * p),
        Stage(partial(_search, settings, options, turn), problem.without_design, points * (n + p)),
    ]
