"""Pose a batch at each of several factors on the prior's scale.

The factors become a last batch axis, so the solvers and the derivatives are those of `fit`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import LaplacePath, Problem


def spread_out(problem: Problem, scales: Array | None) -> Problem:
    """The problem with one more batch axis, along which the factors run."""
    if scales is None:
        return problem
    rank = problem.rank
    problem = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, rank), problem)
    scale = problem.penalty.laplace_scale
    path = None if scale is None else lax.stop_gradient(LaplacePath(scale, scales))
    return problem._replace(penalty=problem.penalty.widened(scales), path=path)
