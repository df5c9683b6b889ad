"""Grids of factors on a prior's scale: each dataset's default, and a batch posed along one.

The factors become a last batch axis, so the solvers and the derivatives are those of `fit`. A
default grid ascends in equal ratios.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.design import design_stages
from jaxmap._data.problem import LaplacePath, Options, Problem, Solution, Target, decomposed
from jaxmap._linalg.pairs import widened
from jaxmap._linalg.products import roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.fields import arguments_of
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.bounded import Box
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.priors.group_laplace import Grouping
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.stages import absorbing_vmap, map_stages
from jaxmap._solvers import cascade
from jaxmap._solvers.reweighting import working
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning import directions
from jaxmap._tuning.directions import Directions
from jaxmap._tuning.singular import rounding
from jaxmap.core.lasso import Hessian, pose, scale_columns

# Neighbouring penalties then differ by 15% (Laplace) or about 50% (Gaussian), over which a
# held-out error barely moves.
GRID_POINTS = 50
# The last Laplace factor over the first, as is usual for the lasso.
_LAPLACE_SPAN = 1e3
# At the first Gaussian factor, no direction keeps more than this share of its least squares fit.
_LEAST_SHARE = 1e-2
# At the last, none loses more than this share. Columns that can fit any y stop sooner, since they
# reach their limit as the noise vanishes, and beyond that only get harder to solve.
_LEAST_LOSS = 1e-6
LEAST_SATURATED_LOSS = 1e-3
# Under a likelihood the first fit is known to about this share, so a grid begins that much sooner.
_START_MARGIN = 1e-4


def check_scalable(prior: Prior) -> None:
    """Raise unless the prior has a scale for factors to multiply."""
    if not prior._criteria:
        raise TypeError(
            f"A {type(prior).__name__} prior has no scale to vary. Give jaxmap.fit a batch of them."
        )


def may_be_unpenalised(prior: Prior) -> bool:
    """False if it is known now that no coefficient escapes a sparse prior's penalty."""
    arguments = arguments_of(prior)
    scale = arguments.get("laplace_scale", arguments.get("scale"))
    if scale is None or isinstance(prior, Gaussian):
        return False
    return isinstance(scale.value, Array) or bool(np.isinf(scale.value).any())


def spread_out(problem: Problem, scales: Array | None) -> Problem:
    """The problem with one more batch axis, along which the factors run."""
    if scales is None:
        return problem
    rank = problem.rank
    problem = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, rank), problem)
    scale = problem.penalty.laplace_scale
    path = None if scale is None else lax.stop_gradient(LaplacePath(scale, scales))
    return problem._replace(penalty=problem.penalty.widened(scales), path=path)


def gaussian_taus(design: Directions) -> Array:
    """The default grid, as values of τ. It does not depend on y, so many responses share it."""
    # A direction that the rounding of the inputs alone could have made is not waited for.
    made = design.singular_errors * (roundoff(design.dtype) / rounding(design.eigenvalues))
    weakest = jnp.where(design.eigenvalues > made**2, design.eigenvalues, 1).min()
    last = 1 / (jnp.where(design.saturated, LEAST_SATURATED_LOSS, _LEAST_LOSS) * weakest)
    # Stop well before the decomposition's own rounding passes for a weak direction.
    limits = (ACCEPTED_ERROR / 10 / design.singular_errors) ** 2
    last = jnp.minimum(last, jnp.where(design.doubtful, limits, jnp.inf).min())
    ends = jnp.log(jnp.stack([jnp.full_like(last, _LEAST_SHARE), jnp.maximum(last, 1)]))
    return jnp.exp(jnp.linspace(ends[0], ends[1], GRID_POINTS))


def _gaussian_factors(design: Directions, noise: Array) -> Array:
    return _usable(noise / design.gain) * jnp.sqrt(gaussian_taus(design))


def _laplace_factors(
    options: Options, groups: Grouping | None, system: Hessian, target: Target
) -> Array:
    positive = options.positive
    lasso = pose(system, target, positive)
    correlations = lasso.correlations
    if target.init is not None:
        correlations -= system.multiply(lasso.start)
    penalised = (lasso.l1 > 0) & system.movable
    correlations = jnp.where(penalised, correlations, 0)
    # If nothing can ever leave `loc`, the size of the correlations still sets the units.
    correlations = jnp.where(
        positive & (correlations > 0).any(), correlations, jnp.abs(correlations)
    )
    # The margin keeps the first point at `loc` however a solver rounds in the caller's floats.
    margin = 2 * lasso.noise(lasso.start) * (roundoff(options.dtype) / roundoff(correlations))
    ratios = jnp.where(penalised, (correlations + margin) / lasso.l1, 0)
    first = 1 / (ratios if groups is None else groups.lengths(ratios)).max()
    return _usable(first) * jnp.asarray(np.geomspace(1, _LAPLACE_SPAN, GRID_POINTS), first.dtype)


def _usable(factor: Array) -> Array:
    """The factor, or 1 where the data give none, so that the fits alone judge the input."""
    return jnp.where((factor > 0) & jnp.isfinite(factor), factor, 1)


def _only_flat(penalty: Penalty) -> Penalty:
    """The penalty with every coefficient pinned that has a Laplace factor."""
    scale = penalty.laplace_scale
    assert scale is not None
    return penalty._replace(laplace_scale=jnp.where(jnp.isposinf(scale), scale, 0))


def _under_likelihood(maybe_flat: bool, problem: Problem, options: Options) -> Array:
    """The grid of the weighted fit that stands for the likelihood where the path begins."""
    penalty = problem.penalty
    if penalty.is_sparse:
        penalty = _only_flat(penalty)
    else:
        penalty = Penalty(penalty.noise, jnp.zeros_like(penalty.noise[..., None]))
    start = cascade.run(SOLVE, options, problem._replace(penalty=penalty))

    def grid(data: working.Dataset, start: Solution) -> Array:
        assert start.noise is not None
        data, linear = data.at(start.noise), data.linear(start.coef, start.intercept)
        # At `loc` a mean may be far from its count, and would say little of the rest of the path.
        if not penalty.is_sparse and data.likelihood._link == "log":
            linear = data.likelihood._start(data.rows.y) - data.offset
        weighted = data.working(linear, data.weights(linear, damping=1.0))
        return grid_of_one(maybe_flat, weighted, options) * (1 - _START_MARGIN)

    stages = widened(working.stages([problem], start, grid), options.platform, problem.X.dtype)
    return map_stages(stages, problem.rank, options.chunking)


def grid_of_one(maybe_flat: bool, problem: Problem, options: Options) -> Array:
    """The default grid of one dataset, inside a stage. Its chunk still shares what it can."""
    return absorbing_vmap(partial(default_grid, maybe_flat, options=options))(problem)


def default_grid(maybe_flat: bool, problem: Problem, options: Options) -> Array:
    """The `(..., GRID_POINTS)` factors, with length 1 along the batch axes that share them."""
    if isinstance(problem.penalty.other, Box):  # the grid is that of the prior inside
        problem = problem._replace(penalty=problem.penalty._replace(other=None))
    if problem.observation is not None:
        return _under_likelihood(maybe_flat, problem, options)
    (n, p), penalty, target = problem.X.shape[-2:], problem.penalty, problem.target
    if penalty.laplace_scale is None:
        problem = problem._replace(penalty=decomposed(penalty, options))
        stages = directions.stages(problem, options)
        stages.append(Stage(_gaussian_factors, penalty.noise, GRID_POINTS))
        stages = widened(stages, options.platform, problem.X.dtype)
        return map_stages(stages, problem.rank, options.chunking)
    if maybe_flat:
        # Coefficients with no penalty are fitted before any other leaves `loc`.
        held = problem._replace(penalty=_only_flat(penalty))
        target = target._replace(
            init=cascade.run(SOLVE, options, held, turn=None if penalty.other else 0).coef
        )
    groups = penalty.other if isinstance(penalty.other, Grouping) else None
    stages = [
        *design_stages(problem, options, with_gram=False),
        Stage(scale_columns, penalty, 2 * p),
        Stage(partial(_laplace_factors, options, groups), target, n + 4 * p + GRID_POINTS),
    ]
    return map_stages(stages, problem.rank, options.chunking)
