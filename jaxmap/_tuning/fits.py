"""Fit a batch at each of several factors on the prior's scale, or at the scale as it stands.

The factors become a last batch axis, so the solvers and the derivatives are those of `fit`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._problem import LaplacePath, Problem, Solution
from jaxmap._solve import solve_posed
from jaxmap._tuning.request import Settings, pose


def times(value: Array, factor: Array) -> Array:
    """`value · factor`, or NaN unless the factor is positive and finite.

    Neither a flat prior nor one dataset's bad value reaches the derivative of the other operand.
    """
    allowed, finite = (factor > 0) & jnp.isfinite(factor), jnp.isfinite(value)
    product = jnp.where(finite, value, 0) * jnp.where(allowed, factor, 1)
    return jnp.where(allowed, jnp.where(finite, product, value), jnp.nan)


def over(value: Array, factor: Array) -> Array:
    """As `times`, but dividing."""
    allowed = (factor > 0) & jnp.isfinite(factor)
    return times(value, jnp.where(allowed, 1 / jnp.where(allowed, factor, 1), jnp.nan))


def spread_out(problem: Problem, scales: Array | None) -> Problem:
    """The problem with one more batch axis, along which the factors run."""
    if scales is None:
        return problem
    rank = problem.rank
    problem = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, rank), problem)
    penalty, scale = problem.penalty, problem.penalty.laplace_scale
    if scale is None:
        # Less noise gives the same fit as a wider prior, and leaves the prior's arrays shared.
        return problem._replace(penalty=penalty._replace(noise=over(penalty.noise, scales)))
    penalty = penalty._replace(laplace_scale=times(scale, scales[..., None]))
    return problem._replace(penalty=penalty, path=lax.stop_gradient(LaplacePath(scale, scales)))


def _pose(laplace: bool, inputs: tuple[dict[str, Any], Any]) -> Problem:
    posed = pose(laplace, *inputs)
    return spread_out(posed.problem, posed.scales)


def fit_all(settings: Settings, arguments: dict[str, Any], scales: Any) -> Solution:
    """Differentiable fits, with a last batch axis for the factors if there are any."""
    return solve_posed(_pose, settings.options, settings.laplace, (arguments, scales))
