"""Tails and quantiles of F and t for a batch: by a kernel on a CPU, and otherwise in JAX.

The values have shape `(..., m)`, and their degrees of freedom that shape or `(..., 1)`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._data.problem import Options, Problem, Target, blank, takes_whole_batch
from jaxmap._kernels import call
from jaxmap._model import distributions
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers import cascade


class _Answer(NamedTuple):
    coef: Array


@cache
def _task(kernel: str, most_dof: int) -> cascade.Task:
    in_jax: Callable = partial(distributions.log_f_tail, most_dof=most_dof)
    if kernel == "Quantile":
        in_jax = lambda level, _, dof: distributions.t_quantile(level, dof)  # noqa: E731

    def smooth(problem: Problem, *_: object) -> dict[str, Array]:
        return {"coef": in_jax(problem.X[..., 0, :], problem.target.loc, problem.target.y)}

    def shapes(problem: Problem, _: Options) -> _Answer:
        return _Answer(blank(problem.X.dtype, problem.X.shape[-1]))

    @takes_whole_batch
    def solve(problem: Problem, options: Options, _: None) -> _Answer:
        if not call.can_run(kernel, problem, options):
            return _Answer(**smooth(problem))
        return _Answer(**call.run(kernel, problem, options, shapes(problem, options)._asdict()))

    return cascade.Task(lambda *_: [solve], shapes, smooth)


def _solved(task: cascade.Task, options: Options, values: Array, *dofs: Array) -> Array:
    """The kernels read the values as a row of X, and the degrees of freedom as y and `loc`."""
    if any(x.shape[-1] > 1 for x in dofs):
        return _solved(task, options, *(x[..., None] for x in (values, *dofs)))[..., 0]
    problem: Problem = Problem(values[..., None, :], None, Penalty(None), Target(*dofs))  # type: ignore[arg-type]
    return cascade.differentiable(task, options, problem).coef


def log_f_tail(
    options: Options, statistic: Array, numerator_dof: Array, dof: Array, most_dof: int = 1
) -> Array:
    """Return `log P(F > statistic)`; see `distributions.log_f_tail`."""
    return _solved(_task("Tail", most_dof), options, statistic, dof, numerator_dof)


def t_quantile(options: Options, level: Array, dof: Array) -> Array:
    """Return the t for which `P(|T| ≤ t) = level`."""
    return _solved(_task("Quantile", 1), options, level, dof, jnp.ones_like(level))
