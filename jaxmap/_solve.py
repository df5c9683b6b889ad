"""Choose the solvers for a batch, run them in turn, and teach JAX to transform the result.

A quick solver takes every dataset and vouches for those it can. The rest are gathered for a
careful one, so only hard datasets pay for being hard.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxmap._batching import Stage, map_stages, remap_stages
from jaxmap._control import keeping_its_rule
from jaxmap._derivatives import augmented_form, normal_form
from jaxmap._problem import UNFINISHED, Options, Problem, Solution
from jaxmap._solvers import (
    dual,
    normal_equations,
    pivoting,
    refined_qr,
    spectral,
    splitting,
    support_newton,
)

Solver = Callable[[Problem, Options], list[Stage]]


def solvers(problem: Problem, options: Options) -> list[Solver]:
    """The solvers to try, quickest first. The last leaves no dataset unfinished."""
    n, p = problem.X.shape[-2:]
    if options.method == "fista":
        return [support_newton.stages]
    if problem.penalty.laplace_scale is not None:
        shared = [splitting.stages] if splitting.suits(problem) else []
        return [*shared, pivoting.stages, support_newton.stages]
    if options.method == "qr" or (p > n and problem.penalty.cov is not None):
        return [refined_qr.stages]
    shared = [spectral.stages] if options.method == "auto" and spectral.suits(problem) else []
    use_dual = p > n and problem.penalty.precision is None
    return [*shared, dual.stages if use_dual else normal_equations.stages, refined_qr.stages]


def advance(
    problem: Problem, options: Options, solver: Solver, previous: Solution | None
) -> Solution:
    """Run one solver: on every dataset, or on those that `previous` left unfinished."""
    if previous is None:
        return map_stages(solver(problem, options), problem.rank, options.tiling)
    if problem.penalty.laplace_scale is not None:
        target = problem.target._replace(init=previous.coef, steps_taken=previous.num_steps)
        problem = problem._replace(target=target)
    pending = previous.status == UNFINISHED
    return remap_stages(solver(problem, options), options.tiling, pending, previous)


def _solve_batch(options: Options, problem: Problem) -> Solution:
    """Solve a batch. An enclosing `vmap` adds a batch axis, and so gets tiles and sharing too."""

    @custom_vmap
    def run(problem: Problem) -> Solution:
        problem, result = problem.decomposed(), None
        for solver in solvers(problem, options):
            result = advance(problem, options, solver, result)
        assert result is not None
        return result

    @run.def_vmap
    def run_batched(_: int, batched: list[Problem], problem: Problem) -> tuple[Solution, Solution]:
        result = _solve_batch(
            options, jax.tree.map(lambda b, x: x if b else x[None], *batched, problem)
        )
        return result, jax.tree.map(lambda _: True, result)

    return run(problem)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(options: Options, problem: Problem) -> Solution:
    """Solve a batch, differentiably."""
    return _solve_batch(options, problem)


@partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    options: Options, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[Solution, Solution]:
    result = keeping_its_rule(partial(solve, options))(*primals)
    leaves, structure = jax.tree.flatten(*primals)
    moving = {
        k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    (standing,) = primals
    n, p = standing.X.shape[-2:]
    dual_is_better = p > n and standing.penalty.precision is None
    form = augmented_form if dual_is_better or standing.penalty.cov is not None else normal_form

    def smooth(moved: dict[int, Array]) -> Any:
        problem = jax.tree.unflatten(
            structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)]
        )
        stages = form.stages(problem.decomposed(), standing.decomposed(), result, options)
        return map_stages(stages, problem.rank, options.tiling, checkpoint=True)

    coef, intercept = jax.jvp(
        keeping_its_rule(smooth), ({k: leaves[k] for k in moving},), (moving,)
    )[1]
    no_change = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), result)
    return result, no_change._replace(coef=coef, intercept=intercept)
