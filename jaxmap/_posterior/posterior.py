"""The entry point for posteriors under a Gaussian prior."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._data.random_effect import RandomEffect
from jaxmap._fit import Fitting, with_correlation
from jaxmap._linalg.elementwise import ratio, square_root, times
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import roundoff
from jaxmap._model import combinations
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import ROWS, Argument, mapped, with_values
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Model, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, blanked, is_valid, status_of
from jaxmap._posterior.design import KeptDesign, Rows
from jaxmap._posterior.estimate import Arrival, Estimate, ResidualSums, Uncertainty
from jaxmap._posterior.memory import own_copy, own_design
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.results import Posterior, assembled
from jaxmap._posterior.tasks import History, condition, factorise
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree
from jaxmap._runtime.stages import vmap_batch_axes
from jaxmap._solvers.call import Call, Goal
from jaxmap._solvers.derivatives import FIT
from jaxmap._solvers.reweighting.moving_mode import Approximation, approximation
from jaxmap._statistics.covariance_types import CovarianceType, with_covariance
from jaxmap._statistics.noise_shape import Shaped
from jaxmap._statistics.sandwich import Sandwich


@entry_point
def posterior(
    X: ArrayLike,
    y: ArrayLike,
    prior: Gaussian,
    *,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
    random_effect: RandomEffect | None = None,
    errors: Sandwich | None = None,
) -> Posterior:
    """The posterior of `w` in `y = X w + intercept + noise`, for each dataset of a batch.

    Under the prior `N(loc, Σ)` it is Gaussian, with the mean that `fit` finds and the covariance
    `(XᵀWX / noise_scale² + Σ⁻¹)⁻¹`. Leading axes are batch axes, and broadcast as in NumPy. The
    call can be jitted, vmapped and differentiated. Wrong shapes raise; wrong values set that
    dataset's `status`.

    Args:
        X: `(..., n, p)`, one row an observation. With n = 0 the result is the prior.
        y: `(..., n)`.
        prior: A `Gaussian`.
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1, if that
            is known. None learns it from the rows, as `UnknownNoise()`, and Σ is then in its units.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to work on at a time, here and in the result's methods. The
            default suits the device.
        autocorrelation: As for `fit`. `noise_scale` is then that of each row on its own.
        likelihood: As for `fit`. The result is then the Gaussian approximation at the mode, with
            Wald's tests and Laplace's evidence.
        offset: `(..., n)`, added to `X w + intercept`.
        random_effect: As for `fit`. Tests count the doubt in its size, as in an estimated ρ.
        errors: A `Sandwich`, whose covariance replaces the model's in `std`, `cov` and all tests.

    Examples:
        >>> import jaxmap as jm
        >>> belief = jm.posterior([[1.0]] * 3, [1.0, 2.0, 5.0], jm.Gaussian(), noise_scale=1.0)
        >>> belief.mean.round(3).tolist(), belief.std.round(3).tolist()
        ([2.0], [0.5])
    """
    return Call.of(Conditioning, **locals()).run()


@pytree
@dataclass(frozen=True, eq=False)
class Conditioning(Goal):
    """The whole posterior."""

    feature: ClassVar = combinations.POSTERIOR
    learns_noise: ClassVar = True

    errors: CovarianceType | None = None

    @classmethod
    def checked(cls, model: Model, **options: Any) -> Self:
        if not isinstance(errors := options.get("errors"), CovarianceType | None):
            raise TypeError(f"errors must be jaxmap.Sandwich(...) or None, but is {errors!r}.")
        if errors is not None:
            errors._check()
            model.check_combination([combinations.SANDWICH])
        return cls(**options)

    @property
    def follows_time(self) -> bool:
        return self.errors is not None and self.errors._follows_time

    def own_cause(self, status: Status) -> str | None:
        if self.errors is None or status is not Status.ILL_CONDITIONED:
            return None
        return "A coefficient that rests on one row, or on one cluster, has no sandwich error."

    def answer(self, call: Call) -> Posterior:
        decays, curvatures = call.data.age is not None, None
        if decays and call.data.X.shape[-2] <= call.data.X.shape[-1]:
            call = _made_tall(call)
        if call.model.likelihood is None:
            belief = _exact(call)
        else:
            belief, near = approximate_posterior(call, calibrated=self.errors is None)
            curvatures = near.weights
        return with_covariance(call, belief, curvatures) if self.errors or decays else belief


@program()
def _made_tall(call: Call) -> Call:
    """Add absent rows, since a covariance can be replaced only where its root is square."""
    n, p = (call := aligned(call)).data.X.shape[-2:]

    def padded(argument: Argument) -> Array:
        own = [(0, (p + 1 - n) * (axis == ROWS)) for axis in argument.axes]
        return jnp.pad(argument.value, [(0, 0)] * (argument.value.ndim - len(own)) + own)

    return mapped(padded, call)


def _exact(call: Call) -> Posterior:
    whitens = call.model.noise.correlation is not None
    call, shaped = with_correlation(call, with_doubt=True)
    found, parts = condition(_pose, call.options, call, whitens=whitens)
    design, model = _kept(parts.scatter is None, call)
    if shaped is not None:
        status, noise = _at_estimate(shaped._replace(nuisance=None), found.status, found.noise)
        found = found._replace(status=status, noise=noise)
    return assembled(found, parts, design, model, call.options, shaped and shaped.nuisance)


@program()
def _at_estimate(shaped: Shaped, status: Array, noise: NoiseEstimate) -> tuple:
    return jnp.maximum(status, shaped.status), noise._replace(
        scale=times(noise.scale, shaped.inflation)
    )


@program(static=1)
def _kept(with_design: bool, call: Call) -> tuple[KeptDesign | None, Model]:
    problem = call.problem()
    rows = Rows(*problem.design, problem.correlation)
    return own_design(call.options, rows) if with_design else None, own_copy(aligned(call).model)


def _pose(call: Call) -> Problem[History]:
    return call.problem()._replace(extra=History(Arrival(noise=aligned(call).model.noise.unknown)))


def approximate_posterior(
    call: Call, calibrated: bool = True, with_evidence: bool = True
) -> tuple[Posterior, Approximation]:
    """Return the posterior for a call with a likelihood, and what it was made from.

    Unless it is `calibrated` for tests, its covariance is the plain inverse Hessian.
    """
    mode = (call := call.toward(Fitting())).solve(FIT)
    model, near = _weighted(calibrated, with_evidence, call, mode)
    parts = factorise(_pose_weighted, call.options, call, model, near.weights)
    found = _at_mode(call.options, parts._replace(factor=None, scatter=None), mode, model, near)
    design = None if parts.scatter else _kept_weighted(call, near.weights)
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


def _pose_weighted(call: Call, model: Model, weights: Array) -> Problem[History]:
    penalty = model.prior._penalty(model.noise.scale)
    return Problem(call.problem().X, weights, penalty, Target(None, None), extra=History())  # type: ignore[arg-type]


@program()
def _kept_weighted(call: Call, weights: Array) -> KeptDesign:
    return own_design(call.options, Rows(call.problem().X, weights))


@program(static=1)
def _at_mode(
    options: Options, parts: Uncertainty, mode: Solution, model: Model, near: Approximation
) -> Estimate:
    def fall_from_loc(arguments: tuple[Prior, Array]) -> Array:
        prior, coef = arguments
        return jnp.sum((coef - prior.loc) * prior._gradient(coef)[0]) / 2

    is_vague = (near.error > ACCEPTED_ERROR) & (mode.status == Status.CONVERGED.value)
    status = jnp.maximum(jnp.maximum(parts.status, mode.status), status_of(~is_vague))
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
