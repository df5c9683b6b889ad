"""The posterior under a likelihood: the mode, with the inverse Hessian as its covariance."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._api.call import Call
from jaxmap._api.fit import Fitting
from jaxmap._api.posterior_memory import own_copy, own_design
from jaxmap._api.posterior_result import Posterior, assembled
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._eager.program import program
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import roundoff
from jaxmap._model.fields import with_values
from jaxmap._model.model import Model, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, blanked, is_valid
from jaxmap._posterior.design import KeptDesign, Rows
from jaxmap._posterior.estimate import Estimate, ResidualSums, Uncertainty
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.tasks import History, factorise
from jaxmap._solvers.derivatives import FIT
from jaxmap._solvers.reweighting.moving_mode import Approximation, approximation


def approximate_posterior(
    call: Call, calibrated: bool = True, with_evidence: bool = True
) -> tuple[Posterior, Approximation]:
    """Return the posterior for a call with a likelihood, and what it was made from.

    Unless it is `calibrated` for tests, its covariance is the plain inverse Hessian.
    """
    mode = (call := call.toward(Fitting())).solve(FIT)
    model, near = _weighted(calibrated, with_evidence, call, mode)
    parts = factorise(_pose, call.options, call, model, near.weights)
    found = _at_mode(call.options, parts._replace(factor=None, scatter=None), mode, model, near)
    design = None if parts.scatter else _kept(call, near.weights)
    return assembled(found, parts, design, model, call.options), near


@program(static=2)
def _weighted(
    calibrated: bool, with_evidence: bool, call: Call, mode: Solution
) -> tuple[Model, Approximation]:
    """Return the model with the σ that was used, and the rows' curvatures as weights."""
    problem, model = call.problem(), own_copy(aligned(call).model)
    near = approximation(FIT, call.options, problem, mode, calibrated, with_evidence)
    assert mode.noise is not None
    noise, prior = jnp.where(is_valid(mode.status), mode.noise, 1), model.prior
    if model.likelihood is not None and not model.likelihood._has_noise:
        return Model(prior, model.likelihood, Noise(noise, model.noise.unknown)), near
    if model.noise.unknown is not None:
        prior = with_values(prior, prior._rescaled(noise, jnp.ones_like(noise)))
    return Model(prior, model.likelihood, Noise(noise)), near


def _pose(call: Call, model: Model, weights: Array) -> Problem[History]:
    penalty = model.prior._penalty(model.noise.scale)
    return Problem(call.problem().X, weights, penalty, Target(None, None), extra=History())  # type: ignore[arg-type]


@program()
def _kept(call: Call, weights: Array) -> KeptDesign:
    return own_design(call.options, Rows(call.problem().X, weights))


@program(static=1)
def _at_mode(
    options: Options, parts: Uncertainty, mode: Solution, model: Model, near: Approximation
) -> Estimate:
    def fall_from_loc(arguments: tuple[Prior, Array]) -> Array:
        prior, coef = arguments
        return jnp.sum((coef - prior.loc) * prior._gradient(coef)[0]) / 2

    status = jnp.maximum(parts.status, mode.status)
    valid = is_valid(status)
    coef = jnp.where(valid[..., None], mode.coef, 0)
    fall = vmap_batch_axes(fall_from_loc, status.ndim)((model.prior, coef))
    noise = NoiseEstimate(model.noise.scale, near.dof, near.rows)
    if (unknown := model.noise.unknown) is not None:
        scale, dof = unknown._scale_after(near.pearson, near.freedom), unknown.dof + near.freedom
        own = square_root(ratio(near.pearson, near.freedom)) * jnp.minimum(near.freedom, 1)
        least = jnp.full_like(scale, roundoff(scale) ** 0.5)
        noise = NoiseEstimate(scale, dof, near.rows, own, near.freedom, least)
        status = jnp.where(unknown._is_valid(), status, Status.INVALID_INPUT.value)
    # With no maximum, a curvature means nothing. Dependent columns spoil only their own tests.
    stranded = (mode.status != Status.CONVERGED.value) & jnp.isfinite(parts.std).all(-1)
    noise, valid = noise._replace(dof=jnp.where(stranded, 0, noise.dof)), is_valid(status)
    values = (parts.log_normaliser + near.log_factor - fall, noise)
    log_evidence, noise = jax.tree.map(partial(blanked, valid=valid), values)
    level, zeros = near.level * float(options.fit_intercept), jnp.zeros_like(coef)
    sums = ResidualSums(Pair.of(level), zeros, Pair.of(zeros[..., 0]))
    return Estimate(mode.coef, mode.intercept, status, log_evidence, zeros, sums, noise)
