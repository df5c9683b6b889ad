"""Contrasts of a batch of posteriors: their effects, standard errors and Wald's statistic."""

from functools import cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.products import apply, dot
from jaxmap._linalg.semidefinite import pseudo_inverse, symmetrised
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status
from jaxmap._posterior.factor import CovarianceFactor, DenseRoot
from jaxmap._posterior.queries import Belief
from jaxmap._solvers import cascade
from jaxmap._solvers.kernels import call as kernels
from jaxmap._solvers.pieces import takes_whole_batch


class Contrasted(NamedTuple):
    """At the given noise, or at 1. In the task, X is the contrasts, and y and `loc` the mean."""

    coef: Array  # the effects
    std: Array
    sums: Array | None  # for a joint test: Wald's statistic, and the rank
    status: Array | None = None


def contrasted(options: Options, belief: Belief, contrasts: Array, jointly: bool) -> Contrasted:
    """Evaluate `(..., q, p)` finite contrasts, which are aligned with the posteriors."""

    def from_factor(factor: CovarianceFactor, arguments: tuple) -> Contrasted:
        X, mean = arguments
        problem = Problem(X, None, Penalty(None), Target(*mean), extra=factor)  # type: ignore[arg-type]
        return cascade.run(_task(jointly), options, problem)._replace(status=None)

    shapes = _shapes(jointly, contrasts)._replace(status=None)
    mean: tuple = belief.mean, belief.estimate.remainder
    if contrasts.shape[-1] > belief.mean.shape[-1]:  # the level stands in the intercept's place
        mean = tuple(
            jnp.concatenate([x, jnp.nan_to_num(level)[..., None]], -1)
            for x, level in zip(mean, belief.estimate.sums.level, strict=True)
        )
        return belief.read(
            options, shapes, (partial(_errors, jointly), contrasts), (_effects, mean)
        )
    steps = (partial(_errors, jointly), contrasts), (_effects, mean)
    return belief.read(options, shapes, *steps, from_factor=from_factor)


def _shapes(jointly: bool, contrasts: Array) -> Contrasted:
    each, sums = (cascade.blank(contrasts.dtype, k) for k in (contrasts.shape[-2], 2))
    return Contrasted(each, each, sums if jointly else None, cascade.blank(np.int32))


def _errors(jointly: bool, factor: CovarianceFactor, contrasts: Array) -> tuple:
    joint = pseudo_inverse(symmetrised(factor.cov(contrasts))) if jointly else None
    rows = (
        jnp.column_stack(factor.about_mean(contrasts))
        if factor.has_intercept(contrasts)
        else contrasts
    )
    return rows, factor.std(contrasts), joint


def _effects(shared: tuple, mean: tuple[Array, Array]) -> Contrasted:
    contrasts, std, joint = shared
    effect = apply(contrasts, mean[0] + mean[1])
    sums = joint and jnp.stack([dot(effect, dot(joint.inverse, effect)), joint.rank])
    return Contrasted(effect, std, sums)


@cache
def _task(jointly: bool) -> cascade.Task:
    @takes_whole_batch
    def by_kernel(problem: Problem, options: Options, _: None) -> Contrasted:
        root, shapes = problem.extra.root, _shapes(jointly, problem.X)._asdict()
        bounded = ~(root.unbounded | root.untouched).any(-1, keepdims=True)
        directions = {"directions": root.directions.high, "directions_low": root.directions.low}
        problem = problem._replace(weights=bounded.astype(problem.X.dtype), extra=directions)
        found = kernels.run("Contrasts", problem, options, shapes)
        return Contrasted(sums=found.pop("sums", None), **found)

    def stages(problem: Problem, _: Options) -> list[Stage]:
        (q, p), converged = problem.X.shape[-2:], jnp.int32(Status.CONVERGED.value)
        return [
            Stage(lambda _, factor: factor, problem.extra, 2 * p * p),
            Stage(partial(_errors, jointly), problem.X, 4 * q * p),
            Stage(
                lambda *given: _effects(*given)._replace(status=converged),
                problem.target[:2],
                2 * (p + q),
            ),
        ]

    def solvers(problem: Problem, options: Options) -> list[cascade.Solver]:
        quick = isinstance(problem.extra.root, DenseRoot) and kernels.can_run(
            "Contrasts", problem, options
        )
        return [*[by_kernel] * quick, cascade.staged(stages, wide=True)]

    return cascade.Task(solvers, lambda problem, _: _shapes(jointly, problem.X))
