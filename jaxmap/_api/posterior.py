"""The entry point: check, condition, wrap."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmap._api.approximate_posterior import approximate_posterior
from jaxmap._api.arguments import (
    align,
    collect,
    noise_or_default,
    options_for,
    split_autocorrelation,
)
from jaxmap._api.fit import estimated_autocorrelation
from jaxmap._api.posterior_result import GAUSSIAN, Given, Posterior, assembled
from jaxmap._data.problem import Aligned, Options, Problem, build_problem, unknown_noise
from jaxmap._model.labels import labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.base import Family
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.status import is_valid, warn_of_failures
from jaxmap._posterior.design import Design, Rows
from jaxmap._posterior.estimate import Arrival, Estimate
from jaxmap._posterior.noise import pooled
from jaxmap._posterior.tasks import CONDITION, History, design_of
from jaxmap._solvers import cascade, correlated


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

    Examples:
        >>> import jaxmap as jm
        >>> belief = jm.posterior([[1.0]] * 3, [1.0, 2.0, 5.0], jm.Gaussian(), noise_scale=1.0)
        >>> belief.mean.round(3).tolist(), belief.std.round(3).tolist()
        ([2.0], [0.5])
    """
    noise_scale = noise_or_default(noise_scale, likelihood, spreads=True)
    rho, estimates = split_autocorrelation(autocorrelation, likelihood)
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight, "autocorrelation": rho}
    arguments, labels = collect(prior, X=X, y=y, likelihood=likelihood, offset=offset, **model)
    options = gaussian_options(prior, arguments, fit_intercept, chunk_size)
    if likelihood is not None:
        belief = approximate_posterior(options, Family.of(prior, likelihood), arguments)
        warn_of_failures(belief.status)
        return labelled(belief, labels)
    if estimates:
        arguments["autocorrelation"] = estimated_autocorrelation(options, GAUSSIAN, arguments)
    design, model = _kept(options, arguments)
    if "autocorrelation" in arguments:
        found = _correlated(options, arguments)
    else:
        triangles = None if isinstance(design, Rows) else design
        found = cascade.solve(CONDITION, _pose, options, GAUSSIAN, (arguments, triangles))
    warn_of_failures(found.status)
    return labelled(assembled(found, design, model, options), labels)


def pool_noise(belief: Posterior) -> UnknownNoise:
    """The prior on the noise that a batch's residual variances suggest (Smyth 2004).

    Give it to `posterior` as `noise_scale`, and each dataset borrows strength from the others.
    Datasets that are invalid, fit perfectly or have no degrees of freedom take no part.

    Args:
        belief: A posterior under an `UnknownNoise`, whose own scale and `dof` are ignored.
    """
    noise = belief._memory.noise if isinstance(belief, Posterior) else None
    if noise is None or noise.freedom is None:
        raise TypeError(
            "pool_noise needs a posterior that has learnt its Gaussian noise: give it no number "
            "as noise_scale."
        )
    return pooled(noise.residual_scale, noise.freedom, is_valid(belief.status))


def gaussian_options(prior: Any, arguments: dict, fit_intercept: bool, chunk_size: Any) -> Options:
    """Those of a posterior."""
    if Family.of(prior) != GAUSSIAN:
        raise TypeError(
            f"posterior needs a jaxmap.Gaussian prior, but got {type(prior).__name__}, whose "
            "posterior has no closed form. jaxmap.fit finds its mode."
        )
    return options_for(GAUSSIAN, arguments, fit_intercept, chunk_size)


def model_of(aligned: Aligned) -> Given:
    """A posterior's own copy of its prior and noise, since the caller's arrays may change."""
    penalty, loc = build_problem(aligned, GAUSSIAN).penalty, aligned.arrays["loc"]
    prior = Gaussian(loc, penalty.gaussian_scale, cov=penalty.cov, precision=penalty.precision)
    return jax.tree.map(jnp.copy, Given(prior, penalty.noise, unknown_noise(aligned.arrays)))


@partial(jax.jit, static_argnums=0)
def _kept(options: Options, arguments: dict[str, Any]) -> tuple[Design, Given]:
    aligned = align(arguments)
    rows = Rows(*build_problem(aligned, GAUSSIAN).design, aligned.arrays.get("autocorrelation"))
    return design_of(options, rows), model_of(aligned)


def _pose(family: Family, inputs: tuple[dict[str, Any], Design | None]) -> Problem:
    aligned = align(inputs[0])
    history = History(Arrival(noise=unknown_noise(aligned.arrays)), inputs[1])
    return build_problem(aligned, family)._replace(extra=history)


@partial(jax.jit, static_argnums=0)
def _correlated(options: Options, arguments: dict[str, Any]) -> Estimate:
    problem, rho = _pose(GAUSSIAN, (arguments, None)), align(arguments).arrays["autocorrelation"]
    return correlated.solve(CONDITION, options, problem, rho)
