"""The criteria that fit a whole path and score its residuals: cross-validation and BIC.

A chunk's paths are scored as soon as they are fitted, so those of the batch never exist together.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import while_loop
from jaxmap._batching.stages import absorbing_vmap
from jaxmap._data.problem import Observation, Options, Problem, Solution, Target
from jaxmap._data.rows import finite_rows, typical_row
from jaxmap._linalg.elementwise import length
from jaxmap._linalg.products import dot, power_of_two, roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, worst
from jaxmap._solvers import cascade
from jaxmap._solvers.reweighting import working
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning.choice import Choice, noise_floor, pick
from jaxmap._tuning.factors import spread_out
from jaxmap._tuning.folds import own_labels
from jaxmap._tuning.grids import GRID_POINTS, default_grid
from jaxmap._tuning.request import Settings

# With the noise unknown, BIC runs to -inf as the support grows to fit every row. Supports beyond
# this share of the rows are left out.
_LARGEST_SUPPORT = 0.5
# A quick fit's predictions are off by up to about this many roundings of their terms.
_FIT_ROUNDINGS = 128


class _Dataset(NamedTuple):
    """One dataset, centred so that predictions do not cancel, and ready to be scored."""

    problem: Problem
    solve: Callable[[Problem], Solution]
    weights: Array
    scales: Array
    size: Array  # about that of the weighted y: squares are summed in this unit
    floor: Array

    def squared_errors(self, fits: Solution, weights: Array) -> Array:
        """At each factor, the weighted sums of the squared residuals, and of their errors.

        Under a likelihood, deviances take the place of squared residuals.
        """
        if self.problem.observation is not None:
            return self._deviances(fits, weights)
        X, y = self.problem.X, self.problem.target.y
        residuals = (y[None] - dot(fits.coef, X.T) - fits.intercept[:, None]) / self.size
        squares = jnp.where(weights[None] > 0, weights[None] * residuals**2, 0).sum(1)
        terms = jnp.where(weights[:, None] > 0, jnp.column_stack([X, y]), 0)
        lengths = length(terms * jnp.sqrt(weights)[:, None], 0) / self.size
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


def _prepare(settings: Settings, options: Options, turn: int | None, problem: Problem) -> _Dataset:
    y = problem.target.y
    weights = jnp.ones(len(y), y.dtype) if problem.weights is None else problem.weights
    present, shift = weights != 0, jnp.zeros((), y.dtype)
    if options.fit_intercept and problem.observation is None:
        shift = typical_row(y, problem.weights)
        y = y - shift
    y = jnp.where(present, y, 0)
    weighted = jnp.abs(y) * jnp.sqrt(weights)
    size = power_of_two(jnp.where(weighted.any(), weighted.max(), jnp.abs(shift)))
    size = size if problem.observation is None else jnp.ones_like(size)
    mean_square = jnp.sum((weighted / size) ** 2) / jnp.maximum(present.sum(dtype=y.dtype), 1)
    floor = noise_floor(options.dtype) * jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))
    problem = problem._replace(target=problem.target._replace(y=y))
    scales, problem = problem.extra, problem._replace(extra=None)
    if scales is None:
        scales = absorbing_vmap(partial(default_grid, settings.maybe_flat, options=options))(
            problem
        )

    def solve(problem: Problem) -> Solution:
        return cascade.run(SOLVE, options, spread_out(problem, scales), turn)

    return _Dataset(problem, solve, weights, scales, size, floor)


def _cross_validate(
    settings: Settings, data: _Dataset, labels: Array | None
) -> tuple[Array, Array]:
    """The mean squared held-out error and the status, at each factor."""
    present = data.weights != 0
    if labels is None:
        likelihood = data.problem.observation and data.problem.observation.likelihood
        labels = own_labels(likelihood, data.problem.target.y, present, settings.folds)
    tested = present & (labels >= 0)
    never = jnp.iinfo(labels.dtype).max

    # Taking the folds in turn needs no count of them, so traced labels serve as well as any.
    def next_fold(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        waiting, errors, status, _ = state
        held_out = waiting & (labels == jnp.where(waiting, labels, never).min())
        training = data.problem._replace(weights=jnp.where(held_out, 0, data.weights))
        fits = data.solve(training)
        errors += data.squared_errors(fits, jnp.where(held_out, data.weights, 0))
        waiting &= ~held_out
        return waiting, errors, worst(jnp.stack([status, fits.status])), waiting.any()

    # With no rows there is still one fit, which judges the prior and the factors.
    zeros = jnp.zeros_like(data.scales)
    first = (tested, jnp.stack([zeros] * 2), zeros.astype(jnp.int32), jnp.bool_(True))
    _, errors, status, _ = while_loop(lambda state: state[3], next_fold, first)
    status, errors = data.judged(status, errors), errors[0]
    valid = jnp.isfinite(errors) | (status != Status.CONVERGED.value)
    valid &= (tested.any() | ~present.any()) & (data.weights >= 0).all()
    status = jnp.where(valid, status, Status.INVALID_INPUT.value)
    return errors / jnp.maximum(tested.sum(dtype=errors.dtype), 1), status


def _information(settings: Settings, data: _Dataset) -> tuple[Array, Array, Array]:
    """BIC, the mean squared residual and the status, at each factor."""
    problem, present = data.problem, data.weights > 0
    fits = data.solve(problem)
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


def _search(
    settings: Settings,
    options: Options,
    turn: int | None,
    rows: tuple[Array, Array | None],
    arguments: tuple[Penalty, Target, Array | None, Array | None, Observation | None],
) -> Choice:
    penalty, target, scales, labels, observation = arguments
    data = _prepare(
        settings,
        options,
        turn,
        Problem(*rows, penalty, target, extra=scales, observation=observation),
    )
    if settings.criterion == "bic":
        scores, mean_squares, status = _information(settings, data)
    else:
        mean_squares, status = _cross_validate(settings, data, labels)
        scores = mean_squares
    best, status, at_edge = pick(data.scales, scores, status, own_grid=scales is None)
    noise = jnp.maximum(jnp.sqrt(mean_squares[best]), data.floor) * data.size
    score = scores[best] if settings.criterion == "bic" else scores[best] * data.size * data.size
    return Choice(data.scales[best], noise, score, status, at_edge)


def stages(
    settings: Settings, problem: Problem, options: Options, turn: int | None = None
) -> list[Stage]:
    """The pipeline for `"cv"` and `"bic"`. On a `turn`, it may leave datasets unfinished."""
    (n, p), (scales, labels) = problem.X.shape[-2:], problem.extra
    points = GRID_POINTS if scales is None else scales.shape[-1]

    def centre(X: Array, weights: Array | None) -> tuple[Array, Array | None]:
        return X - typical_row(X, weights)[None] if options.fit_intercept else X, weights

    return [
        Stage(lambda _, X: X, problem.X, 0),
        # Each chunk factorises a shared design once for each fold, so it counts as shared work.
        Stage(centre, problem.weights, 2 * n * p),
        Stage(
            partial(_search, settings, options, turn),
            (problem.penalty, problem.target, scales, labels, problem.observation),
            points * (n + p),
        ),
    ]
