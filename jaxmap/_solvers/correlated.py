"""Any task on correlated rows: make a chunk independent, and hand it to the cascade."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.stages import map_stages
from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.condensed_rows import Condensed, condensed, repays
from jaxmap._data.problem import Options, Problem
from jaxmap._linalg.digits import widened
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.model import Correlation
from jaxmap._solvers import rounded_columns
from jaxmap._solvers.cascade import Solver, Stopgap, Task, differentiable, map_widely, run, staged
from jaxmap._solvers.kernels import call as kernels


@cache
def task_for(task: Task) -> Task:
    """The same task for a problem with a correlation, which it solves in the widest floats."""

    def solvers(problem: Problem, options: Options) -> list:
        # The JAX route centres a shared X without its weights, which condensed rows cannot bear.
        condenses = task.unwhitened is None and repays(*problem.design, problem.correlation)
        stages = _condensing if condenses and kernels.serve(problem, options) else _whitening
        ways = partial(run, task, turn=0), partial(differentiable, task)
        quick, whole = (staged(partial(stages, task, way), wide=True) for way in ways)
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
    answer = rounded_columns.Answer(target.y, problem.penalty, target.loc, found[0], found.status)
    stages = rounded_columns.stages(*problem.design, answer, options)
    stages = widened(stages, options.platform, options.dtype)
    return found._replace(status=map_stages(stages, problem.rank, options.chunking))


def _hand_on(
    task: Task, solve: Callable, options: Options, one: Problem, response: tuple, shift: Any
) -> Any:
    """Solve the task on the independent rows, and convert its answers to the correlated ones."""
    target = one.target._replace(y=response[0], left_out=response[1])
    found = solve(options, one._replace(target=target, correlation=None))
    if task.unwhitened is not None:
        return task.unwhitened(found, response[1])
    if shift is None:
        return found
    return found._replace(intercept=found.intercept - dot(shift, found[0]))  # the coefficients


def _whitening(task: Task, solve: Callable, problem: Problem, options: Options) -> list[Stage]:
    n, p = problem.X.shape[-2:]

    def whiten(state: tuple, parameter: Array | None) -> tuple:
        (weights, correlation), X = state
        return correlation._at(parameter)._whitened(X, weights, options.fit_intercept)

    def hand_on(rows: tuple, rest: Problem) -> Any:
        X, whitening = rows
        response = whitening.response(rest.target.y, roundoff(options.dtype))
        one = rest._replace(X=X, weights=whitening.weights)
        return _hand_on(task, solve, options, one, response, whitening.shift)

    assert problem.correlation is not None
    rest = problem.without_design._replace(correlation=None)
    return [
        *preparing(problem.X, problem.weights, problem.correlation, options),
        Stage(whiten, problem.correlation._parameter, n * p),
        Stage(hand_on, rest, 2 * (n + p)),
    ]


def _condensing(task: Task, solve: Callable, problem: Problem, options: Options) -> list[Stage]:
    n, p = problem.X.shape[-2:]

    def hand_on(rows: Condensed, rest: Problem) -> Any:
        assert isinstance(rest.correlation, Autocorrelation)
        response = rows.response(rest.target.y, rest.correlation.rho, roundoff(options.dtype))
        one = rest._replace(X=rows.X, weights=rows.weights(rest.correlation.rho))
        return _hand_on(task, solve, options, one, response, rows.shift)

    return [
        Stage(lambda _, X: condensed(X, options.fit_intercept), problem.X, 4 * n * p),
        Stage(hand_on, problem.without_design, 2 * (n + p)),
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
