"""Solve a batch for an entry point: on demand outside `jit`, and differentiably inside."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxmap._batching.control import keeping_its_rule
from jaxmap._batching.memory import require_memory
from jaxmap._batching.stages import batch_shape, map_stages
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._model.priors.base import Family
from jaxmap._solvers import cascade, fixed_point
from jaxmap._solvers.derivatives import conditions

# Makes the `Problem` from the prior's family and an entry point's arrays.
Pose = Callable[[Family, Any], Problem]


def solve_posed(pose: Pose, options: Options, family: Family, inputs: Any) -> Solution:
    """Solve `pose(family, inputs)`, which is compiled along with the solvers."""
    return cascade.drive(partial(_attempt, pose, options, family), inputs)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attempt(
    pose: Pose,
    options: Options,
    family: Family,
    turn: int | None,
    inputs: Any,
    previous: Solution | None,
) -> Solution:
    problem = pose(family, inputs)
    batch, p, dtype = batch_shape(problem, problem.rank), problem.X.shape[-1], problem.X.dtype
    require_memory((*batch, p), dtype)
    if not math.prod(batch):
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), Solution.shapes(batch, p, dtype))
    return (
        _solve(options, problem) if turn is None else cascade.run(options, problem, turn, previous)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(options: Options, problem: Problem) -> Solution:
    return cascade.run(options, problem)


@partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    options: Options, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[Solution, Solution]:
    result = keeping_its_rule(partial(_solve, options))(*primals)
    leaves, structure = jax.tree.flatten(*primals)
    moving = {
        k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    def smooth(moved: dict[int, Array]) -> Any:
        problem = jax.tree.unflatten(
            structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)]
        )
        rule = conditions.stages if problem.penalty.other is None else fixed_point.derivative_stages
        stages = rule(problem, *primals, result, options)
        return map_stages(stages, problem.rank, options.chunking, checkpoint=True)

    coef, intercept = jax.jvp(
        keeping_its_rule(smooth), ({k: leaves[k] for k in moving},), (moving,)
    )[1]
    no_change = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), result)
    return result, no_change._replace(coef=coef, intercept=intercept)
