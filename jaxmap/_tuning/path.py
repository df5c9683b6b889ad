"""The entry point for fits at a range of prior scales."""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._data.problem import Options, Problem, blank
from jaxmap._fit import fitted, flagged_at_edge, with_correlation
from jaxmap._model import combinations
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import FACTORS, POSITIVE, array
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Model
from jaxmap._model.priors.base import Prior
from jaxmap._model.results import Fit
from jaxmap._model.status import is_valid
from jaxmap._model.tuning_results import Path
from jaxmap._runtime.chunks import require_memory
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree
from jaxmap._runtime.stages import batch_shape
from jaxmap._solvers import cascade, correlated
from jaxmap._solvers.call import Call, Goal
from jaxmap._tuning.grids import (
    GRID_POINTS,
    check_scalable,
    default_grid,
    may_be_unpenalised,
    spread_out,
)


@entry_point
def path(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    scales: ArrayLike | None = None,
    *,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Path:
    """The MAP estimates of each dataset at several factors on the prior's scale.

    A factor f multiplies `scale` by f, `cov` by f², `precision` by f⁻², and of an elastic net only
    `laplace_scale`. Every point has the accuracy, the status and the derivatives of `fit`. A
    default grid counts as a constant in derivatives.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: A `Gaussian`, `Laplace`, `ElasticNet`, `GroupLaplace` or `Bounded`.
        scales: `(..., k)`, positive and finite factors in any order. The default is each dataset's
            own 50, ascending from a fit at or near `loc` toward least squares.
        noise_scale: As for `fit`.
        sample_weight: `(..., n)`. A row of weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to solve at a time. The default suits the device.
        autocorrelation: As for `fit`. An estimate is made once, under the prior as it is given.
        likelihood: As for `fit`.
        offset: `(..., n)`, added to `X w + intercept`.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.path([[1, 0], [0, 1]], [3.0, 1.5], jm.Laplace(), [0.25, 0.5, 1.0])
        >>> result.fit.coef.round(3).tolist()
        [[0.0, 0.0], [1.0, 0.0], [2.0, 0.5]]
    """
    return Call.of(Tracing, **locals()).run()


@pytree
@dataclass(frozen=True, eq=False)
class Tracing(Goal):
    """The fits along a last batch axis of factors on the prior's scale."""

    scales: Any = array(FACTORS, default=None, rule=POSITIVE)

    feature: ClassVar = combinations.PATH
    own_axes: ClassVar = 1

    @classmethod
    def checked(cls, model: Model, **options: Any) -> Self:
        check_scalable(model.prior)
        return cls(**options)

    def posed(self, problem: Problem) -> Problem:
        return spread_out(problem, self.scales)

    def answer(self, call: Call) -> Path:
        (call, shaped), factors, noise = with_correlation(call), self.scales, call.model.noise.scale
        if factors is None:
            factors = _default_factors(may_be_unpenalised(call.model.prior), call)
        fit = fitted(call.toward(Tracing(factors)), _with_last_axis(noise))
        fit = flagged_at_edge(fit, shaped, own_axes=1)
        return Path(_reported(self.scales is None, factors, fit), fit)


@program()
def _with_last_axis(noise: Array) -> Array:
    return jnp.expand_dims(noise, -1)


class _Grid(NamedTuple):
    factors: Array


@cache
def _grid_task(maybe_flat: bool) -> cascade.Task:
    def solve(problem: Problem, options: Options, _: None) -> _Grid:
        factors = default_grid(maybe_flat, problem, options)
        return _Grid(jnp.broadcast_to(factors, (*batch_shape(problem, problem.rank), GRID_POINTS)))

    def shapes(problem: Problem, _: Options) -> _Grid:
        return _Grid(blank(problem.X.dtype, GRID_POINTS))

    return cascade.Task(lambda *_: [solve], shapes, unwhitened=lambda grid, _: grid)


@program(static=1)
def _default_factors(maybe_flat: bool, call: Call) -> Array:
    problem, task = call.problem(), _grid_task(maybe_flat)
    batch, p = batch_shape(problem, problem.rank), problem.X.shape[-1]
    require_memory(blank(problem.X.dtype, *batch, GRID_POINTS, p))
    if problem.correlation is not None:
        task = correlated.task_for(task)
    elif not problem.penalty.is_sparse and problem.observation is None:
        # This grid does not depend on y, so the responses of one design share it.
        problem = problem._replace(target=None)  # type: ignore[arg-type]
    return cascade.differentiable(task, call.options, problem).factors


@program(static=1)
def _reported(own_grid: bool, factors: Array, fit: Fit) -> Array:
    """The factors at the batch's full shape. An invalid dataset has no grid of its own."""
    factors = lax.broadcast_to_rank(factors.astype(fit.coef.dtype), fit.status.ndim)
    return jnp.where(own_grid & ~is_valid(fit.status), jnp.nan, factors)
