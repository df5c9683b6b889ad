"""Pose a batch at each of several factors on the prior's scale.

The factors become a last batch axis, so the solvers and the derivatives are those of `fit`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.problem import LaplacePath, Problem
from jaxmap._model.fields import arguments_of
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian


def check_scalable(prior: Prior) -> None:
    """Raise unless the prior has a scale for factors to multiply."""
    if not prior._criteria:
        raise TypeError(
            f"A {type(prior).__name__} prior has no scale to vary. Give jaxmap.fit a batch of them."
        )


def may_be_unpenalised(prior: Prior) -> bool:
    """False if it is known now that no coefficient escapes a sparse prior's penalty."""
    arguments = arguments_of(prior)
    scale = arguments.get("laplace_scale", arguments.get("scale"))
    if scale is None or isinstance(prior, Gaussian):
        return False
    return isinstance(scale.value, Array) or bool(np.isinf(scale.value).any())


def spread_out(problem: Problem, scales: Array | None) -> Problem:
    """The problem with one more batch axis, along which the factors run."""
    if scales is None:
        return problem
    rank = problem.rank
    problem = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, rank), problem)
    scale = problem.penalty.laplace_scale
    path = None if scale is None else lax.stop_gradient(LaplacePath(scale, scales))
    return problem._replace(penalty=problem.penalty.widened(scales), path=path)
