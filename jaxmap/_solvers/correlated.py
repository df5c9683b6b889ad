"""Any task on correlated rows: make a chunk independent, and hand it to the cascade."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmap._data.problem import Options, Problem, Solver, Stopgap
from jaxmap._linalg.pairs import widened
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.model import Correlation
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.stages import map_stages
from jaxmap._solvers import undetermined
from jaxmap._solvers.cascade import Task, differentiable, map_widely, run, staged


@cache
def task_for(task: Task) -> Task:
    """Extend a task to a problem with a correlation, which it solves in the widest floats."""

    def solvers(problem: Problem, options: Options) -> list:
        ways = partial(run, task, turn=0), partial(differentiable, task)
        quick, whole = (staged(partial(_whitening, task, way), wide=True) for way in ways)
        if options.from_floats and task.unwhitened is None and problem.penalty.cov is None:
            quick, whole = (partial(_beside_rounding, solver) for solver in (quick, whole))
        return [Stopgap(quick), whole]

    def smooth(moving: Problem, _standing: Problem, _answers: Any, options: Options) -> dict:
        shapes = task.shapes(moving, options)
        stages = partial(_whitening, task, partial(differentiable, task))
        found = map_widely(stages, options, moving, moving.rank, shapes)
        steps = ("status", "num_steps", "at_edge")
        return {k: x for k, x in found._asdict().items() if k not in steps}

    return Task(solvers, task.shapes, task.smooth and smooth)


def _beside_rounding(solver: Solver, problem: Problem, options: Options, previous: Any) -> Any:
    """The solver's answers, flagged where they fit the rounding of X, which whitening hides."""
    found, target = solver(problem, options, previous), problem.target
    answer = undetermined.Answer(target.y, problem.penalty, target.loc, found[0], found.status)
    stages = undetermined.stages(*problem.design, answer, options)
    stages = widened(stages, options.platform, options.dtype)
    return found._replace(status=map_stages(stages, problem.rank, options.chunking))


def _whitening(task: Task, solve: Callable, problem: Problem, options: Options) -> list[Stage]:
    n, p = problem.X.shape[-2:]

    def whiten(state: tuple, parameter: Array | None) -> tuple:
        (weights, correlation), X = state
        return correlation._at(parameter)._whitened(X, weights, options.fit_intercept)

    def hand_on(rows: tuple, rest: Problem) -> Any:
        X, whitening = rows
        y, left_out = whitening.response(rest.target.y, roundoff(options.dtype))
        target = rest.target._replace(y=y, left_out=left_out)
        found = solve(options, rest._replace(X=X, weights=whitening.weights, target=target))
        if task.unwhitened is not None:
            return task.unwhitened(found, left_out)
        if whitening.shift is None:
            return found
        # The coefficients come first in any answer.
        return found._replace(intercept=found.intercept - dot(whitening.shift, found[0]))

    assert problem.correlation is not None
    rest = problem.without_design._replace(correlation=None)
    return [
        *preparing(problem.X, problem.weights, problem.correlation, options),
        Stage(whiten, problem.correlation._parameter, n * p),
        Stage(hand_on, rest, 2 * (n + p)),
    ]


def preparing(
    X: Array, weights: Array | None, correlation: Correlation, options: Options
) -> list[Stage]:
    """The stages that give `((weights, the prepared correlation), X)`, with no parameter yet."""
    dtype = np.dtype("f8" if options.platform.has_float64 else X.dtype)
    size = sum(math.prod(x.shape[X.ndim - 2 :]) for x in jax.tree.leaves(correlation))

    def prepare(_: None, given: tuple[Array | None, Correlation]) -> tuple:
        return given[0], given[1]._prepared(given[0], dtype)

    return [
        Stage(prepare, (weights, correlation._at(None)), 3 * size),
        Stage(lambda prepared, X: (prepared, X), X, 0),
    ]
