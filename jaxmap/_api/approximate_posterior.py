"""The posterior under a likelihood: that of a weighted fit, moved to the mode."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._api.arguments import align
from jaxmap._api.fit import pose
from jaxmap._api.posterior_result import Given, Posterior, assembled
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.pairs import Pair
from jaxmap._model.priors.base import Family
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.design import Design, Rows
from jaxmap._posterior.estimate import Arrival, Estimate
from jaxmap._posterior.tasks import CONDITION, History, design_of
from jaxmap._solvers import cascade
from jaxmap._solvers.derivatives import FIT
from jaxmap._solvers.reweighting.rules import Approximation, approximation


def approximate_posterior(options: Options, family: Family, arguments: dict[str, Any]) -> Posterior:
    """For collected arguments."""
    mode = cascade.solve(FIT, pose, options, family, (arguments, None))
    rows, design, model, near = _weighted(options, family, arguments, mode)
    found = cascade.solve(CONDITION, _perfect_fit, options, family, (rows, model))
    return assembled(_at_mode(options, found, mode, model.prior, near), design, model, options)


@partial(jax.jit, static_argnums=(0, 1))
def _weighted(
    options: Options, family: Family, arguments: dict[str, Any], mode: Solution
) -> tuple[Rows, Design, Given, Approximation]:
    problem, arrays = pose(family, (arguments, None)), align(arguments).arrays
    near, penalty = approximation(FIT, options, problem, mode), problem.penalty
    assert mode.noise is not None
    noise = jnp.where(is_valid(mode.status), mode.noise, 1)
    spread = {"scale": penalty.gaussian_scale, "cov": penalty.cov, "precision": penalty.precision}
    if "unknown_dof" in arrays:
        spread = family.build(arrays)._rescaled(noise, jnp.ones_like(noise))  # type: ignore[assignment]
    model = Given(Gaussian(arrays["loc"], **spread), noise, None, family.build_likelihood(arrays))
    rows = Rows(problem.X, near.weights)
    return (rows, design_of(options, rows), jax.tree.map(jnp.copy, model), near)


def _perfect_fit(_: Family, inputs: tuple[Rows, Given]) -> Problem:
    (X, weights), model = inputs[0][:2], inputs[1]
    zeros = jnp.zeros((*(1,) * (X.ndim - 2), X.shape[-2]), X.dtype)
    penalty = model.prior._penalty(model.noise)
    return Problem(X, weights, penalty, Target(zeros, zeros[..., :1]), extra=History(Arrival()))


@partial(jax.jit, static_argnums=0)
def _at_mode(
    options: Options, found: Estimate, mode: Solution, prior: Gaussian, near: Approximation
) -> Estimate:
    def fall_from_loc(arguments: tuple[Gaussian, Array]) -> Array:
        prior, coef = arguments
        return jnp.sum((coef - prior.loc) * prior._gradient(coef)[0]) / 2

    status = jnp.maximum(found.status, mode.status)
    valid = is_valid(status)
    fall = vmap_batch_axes(fall_from_loc, status.ndim)(
        (prior, jnp.where(valid[..., None], mode.coef, 0))
    )
    values = (
        found.log_evidence + near.log_factor - fall,
        found.std,
        found.noise._replace(rows=near.rows),
    )
    sums = jax.tree.map(jnp.zeros_like, found.sums)
    sums = sums._replace(level=Pair.of(near.level * float(options.fit_intercept)))
    log_evidence, std, noise = jax.tree.map(partial(blanked, valid=valid), values)
    return Estimate(mode.coef, mode.intercept, status, log_evidence, std, sums, noise)
