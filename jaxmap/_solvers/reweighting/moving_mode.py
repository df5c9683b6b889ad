"""How the mode moves under a likelihood, and the Gaussian approximation there.

The mode has the derivatives of the weighted fit that stands for the likelihood, whatever the prior.
An unknown σ adds one more equation.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Solution, blank
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import apply, roundoff
from jaxmap._model.likelihoods.base import INVERSE_LINKS, Observed
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.status import is_valid
from jaxmap._solvers import cascade
from jaxmap._solvers.cascade import Task, map_widely
from jaxmap._solvers.reweighting import crowding, working
from jaxmap._solvers.reweighting.working import Dataset

# A residual of this many σ is an outlier, and a σ under this many roundings is as good as 0.
_COLLAPSE = 10
# A row with under this share of the largest curvature may have any error in its own.
_FAINT_WEIGHT = 1e-6


class Point(NamedTuple):
    """One dataset's answer, finite whatever the input."""

    coef: Array
    intercept: Array
    noise: Array


def _point(answer: Solution) -> Point:
    valid = is_valid(answer.status)
    assert answer.noise is not None
    coef, intercept = (jnp.where(valid, x, 0) for x in answer[:2])
    return Point(coef, intercept, jnp.where(valid, answer.noise, 1))


def _weights(data: Dataset, point: Point) -> Array:
    return data.at(point.noise).weights(data.linear(*point[:2]))


def _moved(
    fit: Task,
    options: Options,
    moving: Dataset,
    standing: Dataset,
    given: tuple[Solution, crowding.Pilot | None],
) -> Point:
    point, pilot = _point(given[0]), given[1]
    weights = _weights(standing, point)

    def working_at(data: Dataset, noise: Array) -> Problem:
        return data.at(noise).working(data.linear(*point[:2]), weights)

    def step(data: Dataset, noise: Array) -> Point:
        assert fit.smooth is not None
        problems = working_at(data, noise), working_at(standing, point.noise)
        return Point(**fit.smooth(*problems, given[0], options), noise=data.at(noise).rows.noise)

    if standing.observation.unknown is None:
        return step(moving, point.noise)

    def at_noise(data: Dataset, noise: Array) -> Point:
        """The end of a step at this σ, with the σ that its residuals give."""
        found = step(data, noise)
        noise = data.robust_noise(linear := data.linear(*found[:2]))
        if pilot is not None:
            # The answer's own σ shows whether it stands on the floor.
            floor = crowding.floor_at(options, data, linear, pilot.noise)
            stands = jnp.abs(floor - point.noise) < jnp.abs(noise - point.noise)
            noise = jnp.where(stands, floor, noise)
        return found._replace(noise=noise)

    moved = at_noise(moving, point.noise)
    rates = jax.jvp(partial(at_noise, standing), (point.noise,), (jnp.ones_like(point.noise),))[1]
    # Held up by ties or by rounding, σ has no equation to follow.
    follows = jnp.abs(moved.noise - point.noise) < point.noise / 8
    change = jnp.where(follows, moved.noise - point.noise, 0)
    change /= jnp.where(follows, 1 - rates.noise, 1)
    return jax.tree.map(lambda value, rate: value + rate * change, moved, rates)


def smooth(
    fit: Task, moving: Problem, standing: Problem, answer: Solution, options: Options
) -> dict:
    """The `smooth` of a task under a likelihood. `fit` is the one for Gaussian noise."""

    def pipeline(tree: tuple, options: Options) -> list:
        return working.stages(tree[:2], tree[2], partial(_moved, fit, options))

    number = blank(moving.X.dtype)
    shapes = Point(blank(number.dtype, moving.X.shape[-1]), number, number)
    tree = moving, standing, (answer, crowding.pilot_for(fit, options, moving))
    return map_widely(pipeline, options, tree, moving.rank, shapes)._asdict()


class Approximation(NamedTuple):
    """The Gaussian density of y that has the likelihood's value and curvature at the mode."""

    weights: Array  # at the noise that was used
    level: Array  # their mean of `X coef + intercept`
    log_factor: Array  # the likelihood, over that of a perfect fit with these weights
    rows: Array
    dof: Array  # of tests; 0 if they have no standing
    deviance_unit: Array
    pearson: Array  # the sum of the squared residuals, each over its variance
    freedom: Array  # of those
    error: Array  # about the largest relative error of a weight that matters


def _approximate(
    fit: Task,
    options: Options,
    calibrated: bool,
    with_evidence: bool,
    data: Dataset,
    answer: Solution,
) -> Approximation:
    # The step restores the digits that the answer lost when it was rounded.
    point = _point(answer)
    problem = data.at(point.noise).working(
        data.linear(*point[:2]), _weights(data, point), point.coef
    )
    linear = data.linear(
        *_point(cascade.differentiable(fit, options, problem)._replace(noise=point.noise))[:2]
    )
    rows, predictor = data.at(point.noise).rows, linear + data.offset
    count = data.present.sum(dtype=linear.dtype)
    freedom = jnp.maximum(count - _fitted(data, count) - int(options.fit_intercept), 0)
    learnt = data.observation.unknown is not None
    terms = jnp.abs(rows.y) + apply(jnp.abs(data.X), jnp.abs(point.coef))
    rows = rows._replace(rounding=4 * roundoff(options.dtype) * square_root(rows.weights) * terms)
    curvatures, dof, unit = data.likelihood._calibration(
        rows, predictor, freedom if learnt and calibrated else None
    )
    if learnt:
        # Ties have made σ vanish, and it then says nothing of how far the other rows lie.
        outlier = square_root(rows.weights) * jnp.abs(rows.y - predictor) > _COLLAPSE * rows.noise
        floor = jnp.maximum(data.least_noise(), _COLLAPSE * rows.rounding.max())  # type: ignore[union-attr]
        dof = jnp.where((rows.noise <= 2 * floor) & outlier.any(), 0, dof)
    mean = INVERSE_LINKS[data.likelihood._link](predictor)
    misfit = ratio((rows.y - mean) ** 2, data.likelihood._variance(mean, rows.noise))
    pearson = jnp.where(data.present, rows.weights * misfit, 0).sum()
    weights = curvatures * rows.noise * rows.noise
    weights = jnp.where(weights > 2 * float(jnp.finfo(options.dtype).tiny), weights, 0)
    perfect = GaussianNoise()._neg_log_density(Observed(linear, weights, rows.noise), linear)
    log_factor = perfect - (
        data.likelihood._neg_log_density(rows, predictor) if with_evidence else jnp.nan
    )
    level = ratio(jnp.sum(weights * linear), weights.sum())
    # A curvature changes by up to its own size for each unit of the predictor.
    moved = linear - data.linear(*point[:2])
    errors = moved * moved / 2 + 2 * roundoff(linear) * (terms - jnp.abs(rows.y))
    matters = (weights > _FAINT_WEIGHT * weights.max()) & (not data.likelihood._has_noise)
    error = lax.stop_gradient(jnp.where(matters, errors, 0).max())
    return Approximation(weights, level, log_factor, count, dof, unit, pearson, freedom, error)


def _fitted(data: Dataset, count: Array) -> Array:
    """The coefficients that the residuals pay for: the flat, and others up to half the rows."""
    p, scale = data.X.shape[1], data.penalty.gaussian_scale
    free = jnp.sum(~data.penalty.pinned(p), dtype=count.dtype)
    flat = 0 if scale is None else jnp.broadcast_to(jnp.isposinf(scale), p).sum(dtype=count.dtype)
    return jnp.maximum(flat, jnp.minimum(free, jnp.floor(count / 2)))


def approximation(
    fit: Task,
    options: Options,
    problem: Problem,
    answer: Solution,
    calibrated: bool,
    with_evidence: bool,
) -> Approximation:
    """The Gaussian approximation at each answer of a batch, with its derivatives."""

    def pipeline(tree: tuple, options: Options) -> list:
        run = partial(_approximate, fit, options, calibrated, with_evidence)
        return working.stages(tree[:1], tree[1], run)

    number = blank(problem.X.dtype)
    shapes = Approximation(blank(number.dtype, problem.X.shape[-2]), *[number] * 8)
    return map_widely(pipeline, options, (problem, answer), problem.rank, shapes)
