"""The posterior under a likelihood: the mode, with the covariance that its curvature gives."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._api.call import Call
from jaxmap._api.fit import Fitting
from jaxmap._api.posterior_result import Posterior, assembled, own_copy
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.problem import Options, Solution
from jaxmap._eager.program import program
from jaxmap._linalg.pairs import Pair
from jaxmap._model.fields import with_values
from jaxmap._model.model import Model, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.shapes import aligned
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.design import Design, Rows
from jaxmap._posterior.estimate import Estimate, ResidualSums
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.tasks import Curvature, curvature_of, design_of
from jaxmap._solvers.derivatives import FIT
from jaxmap._solvers.reweighting.rules import Approximation, approximation


def approximate_posterior(call: Call) -> Posterior:
    """The posterior for a call with a likelihood."""
    mode = (call := call.toward(Fitting())).solve(FIT)
    rows, design, model, near = _weighted(call, mode)
    curvature = curvature_of(call.options, rows, model)
    found = _at_mode(call.options, curvature, mode, model, near)
    return assembled(found, design, model, call.options)


@program()
def _weighted(call: Call, mode: Solution) -> tuple[Rows, Design, Model, Approximation]:
    """The rows with their curvatures as weights, and the model with the σ that was used."""
    problem, model = call.problem(), own_copy(aligned(call).model)
    near = approximation(FIT, call.options, problem, mode)
    assert mode.noise is not None
    noise, prior = jnp.where(is_valid(mode.status), mode.noise, 1), model.prior
    if model.noise.unknown is not None:
        prior = with_values(prior, prior._rescaled(noise, jnp.ones_like(noise)))
    rows = Rows(problem.X, near.weights)
    return rows, design_of(call.options, rows), Model(prior, model.likelihood, Noise(noise)), near


@program(static=1)
def _at_mode(
    options: Options, curvature: Curvature, mode: Solution, model: Model, near: Approximation
) -> Estimate:
    def fall_from_loc(arguments: tuple[Prior, Array]) -> Array:
        prior, coef = arguments
        return jnp.sum((coef - prior.loc) * prior._gradient(coef)[0]) / 2

    status = jnp.maximum(curvature.status, mode.status)
    valid = is_valid(status)
    coef = jnp.where(valid[..., None], mode.coef, 0)
    fall = vmap_batch_axes(fall_from_loc, status.ndim)((model.prior, coef))
    noise = NoiseEstimate(model.noise.scale, jnp.full_like(fall, jnp.inf), near.rows)
    values = (curvature.log_normaliser + near.log_factor - fall, curvature.std, noise)
    log_evidence, std, noise = jax.tree.map(partial(blanked, valid=valid), values)
    level, zeros = near.level * float(options.fit_intercept), jnp.zeros_like(coef)
    sums = ResidualSums(Pair.of(level), zeros, Pair.of(zeros[..., 0]))
    return Estimate(mode.coef, mode.intercept, status, log_evidence, std, sums, noise)
