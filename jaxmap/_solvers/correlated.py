"""Any task on correlated rows: whiten a chunk in the widest floats, and hand it to the cascade."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.autocorrelation import lag_one, whitened
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import finite_rows
from jaxmap._linalg.products import apply
from jaxmap._solvers.cascade import Task, blank, differentiable, map_widely


def solve(task: Task, options: Options, problem: Problem, rho: Array) -> tuple[Any, Array]:
    """The answers, and what to add to each log evidence."""
    n, p = problem.X.shape[-2:]

    def pipeline(tree: tuple[Problem, Array], options: Options) -> list[Stage]:
        def hand_on(rows: tuple, rest: Problem) -> tuple[Any, Array]:
            X, whitening = rows
            target = rest.target._replace(y=whitening.of_response(rest.target.y))
            one = rest._replace(X=X, weights=whitening.weights, target=target)
            return differentiable(task, options, one), whitening.log_jacobian

        problem, rho = tree
        return [
            Stage(lambda _, X: X, problem.X, 0),
            Stage(
                lambda X, own: whitened(X, own[0], own[1], options.fit_intercept),
                (problem.weights, rho),
                n * p,
            ),
            Stage(hand_on, problem._replace(X=None, weights=None), 2 * (n + p)),  # type: ignore[arg-type]
        ]

    shapes = task.shapes(problem, options), blank(rho.dtype)
    return map_widely(pipeline, options, (problem, rho), problem.rank, shapes)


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
