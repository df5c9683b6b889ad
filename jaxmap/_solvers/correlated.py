"""Any task on correlated rows: make a chunk independent, and hand it to the cascade."""

from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.autocorrelation import lag_one, whitened
from jaxmap._data.condensed_rows import Condensed, condensed, repays
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import finite_rows
from jaxmap._linalg.products import apply, dot, roundoff
from jaxmap._solvers.cascade import Task, blank, differentiable, map_widely, staged
from jaxmap._solvers.kernels import call as kernels


def solve(task: Task, options: Options, problem: Problem, rho: Array) -> Any:
    """The task's answers, found in the widest floats."""
    both = problem._replace(extra=(problem.extra, rho))
    if repays(problem.X, problem.weights, rho):
        return differentiable(_condensing(task), options, both)
    return _by_whitening(task, options, both)


def _apart(both: Problem) -> tuple[Problem, Array]:
    return both._replace(extra=both.extra[0]), both.extra[1]


def _hand_on(task: Task, options: Options, one: Problem, response: tuple, shift: Any) -> Any:
    """The answers for new rows, with the intercept of the given ones."""
    target = one.target._replace(y=response[0], left_out=response[1])
    found = differentiable(task, options, one._replace(target=target))
    if shift is None:
        return found
    return found._replace(intercept=found.intercept - dot(shift, found[0]))  # the coefficients


def _by_whitening(task: Task, options: Options, both: Problem) -> Any:
    shapes = task.shapes(_apart(both)[0], options)
    return map_widely(partial(_whitening_stages, task), options, both, both.rank, shapes)


def _whitening_stages(task: Task, both: Problem, options: Options) -> list[Stage]:
    (problem, rho), (n, p) = _apart(both), both.X.shape[-2:]

    def hand_on(rows: tuple, rest: Problem) -> Any:
        X, whitening = rows
        response = whitening.response(rest.target.y, roundoff(options.dtype))
        one = rest._replace(X=X, weights=whitening.weights)
        return _hand_on(task, options, one, response, whitening.shift)

    return [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(
            lambda X, own: whitened(X, own[0], own[1], options.fit_intercept),
            (problem.weights, rho),
            n * p,
        ),
        Stage(hand_on, problem._replace(X=None, weights=None), 2 * (n + p)),  # type: ignore[arg-type]
    ]


def _condensing_stages(task: Task, both: Problem, options: Options) -> list[Stage]:
    (problem, rho), (n, p) = _apart(both), both.X.shape[-2:]
    # The JAX route centres a shared X without its weights, which condensed rows cannot bear.
    if not kernels.serve(problem, options):
        return _whitening_stages(task, both, options)

    def hand_on(rows: Condensed, own: tuple[Problem, Array]) -> Any:
        rest, rho = own
        response = rows.response(rest.target.y, rho, roundoff(options.dtype))
        one = rest._replace(X=rows.X, weights=rows.weights(rho))
        return _hand_on(task, options, one, response, rows.shift)

    return [
        Stage(lambda _, X: condensed(X, options.fit_intercept), problem.X, 4 * n * p),
        Stage(hand_on, (problem._replace(X=None), rho), 2 * (n + p)),  # type: ignore[arg-type]
    ]


@cache
def _condensing(task: Task) -> Task:
    """The task on condensed rows, with the derivatives that it has on whitened ones."""

    def smooth(moving: Problem, _standing: Problem, _answers: Any, options: Options) -> dict:
        found = _by_whitening(task, options, moving)._asdict()
        return {name: x for name, x in found.items() if name not in ("status", "num_steps")}

    return Task(
        lambda *_: [staged(partial(_condensing_stages, task), wide=True)],
        lambda both, options: task.shapes(_apart(both)[0], options),
        smooth,
    )


def estimate(options: Options, problem: Problem, fit: Solution) -> Array:
    """ρ, from the residuals of a fit that took the rows as independent."""
    n, p = problem.X.shape[-2:]

    def of_residuals(X: Array, arguments: tuple[Array, Array | None, Array]) -> Array:
        y, weights, coef = arguments
        coef = jnp.where(jnp.isfinite(coef), coef, 0)
        return lag_one(y - apply(X, coef), weights, options.fit_intercept)

    def pipeline(tree: tuple, _: Options) -> list[Stage]:
        return [
            Stage(lambda _, X: finite_rows(X)[0], tree[0], n * p),
            Stage(of_residuals, tree[1:], n),
        ]

    tree = (problem.X, problem.target.y, problem.weights, fit.coef)
    return map_widely(pipeline, options, tree, problem.rank, blank(problem.X.dtype))
