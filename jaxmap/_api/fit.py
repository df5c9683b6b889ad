"""The entry point: check, solve, wrap."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._api.arguments import (
    align,
    collect,
    known_noise,
    noise_or_default,
    options_for,
    split_autocorrelation,
    whole_number,
)
from jaxmap._data.problem import Options, Problem, Solution, build_problem
from jaxmap._model.arrays import is_concrete
from jaxmap._model.labels import labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.status import blanked, gather_status, is_valid, warn_of_failures
from jaxmap._solvers import cascade, correlated, untouched
from jaxmap._solvers.derivatives import FIT


def fit(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
    init: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Fit:
    """The MAP estimate of `w` in `y = X w + intercept + noise`, for each dataset of a batch.

    Leading axes are batch axes, and broadcast as in NumPy. The call can be jitted, vmapped and
    differentiated. Wrong shapes raise; wrong values set that dataset's `status`.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: A `Gaussian`, `Laplace`, `ElasticNet`, `GroupLaplace` or `Bounded`.
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1. None
            is 1, which weighs the prior as an `UnknownNoise` does; under `Huber` it is learnt.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        method: `"auto"` is the fastest that keeps the accuracy promise. `"kernel"` insists on the
            native kernels, and `"jax"` uses JAX operations alone. For a Gaussian, `"solve"` is the
            closed form through `jnp.linalg.solve`, and `"qr"` never forms `XᵀX`. For the others,
            `"fista"` is the proximal loop followed by exact solves on the support.
        init: `(..., p)`, where to start, under any prior but a plain Gaussian.
        tol: A bound on `optimality`. The default, None, asks for the accuracy promise.
        max_steps: The most steps that such a fit may take for one dataset.
        chunk_size: How many datasets JAX operations work on at a time. The default suits the
            device. The kernels hold a few for each thread, whatever this is.
        autocorrelation: `(...)`, the ρ for which rows i and j correlate as `ρ^|i - j|`; or
            `"estimate"`, for the lag-one autocorrelation of the residuals of a fit without it.
        likelihood: None for Gaussian noise, or a `Huber`, `Bernoulli`, `Poisson` or
            `NegativeBinomial`. For the last three a weight multiplies the row's log likelihood.
            `init` and `max_steps` then apply under any prior, and a step is one of Newton's.
        offset: `(..., n)`, added to `X w + intercept`.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.fit([[1, 0], [0, 1]], [[3.0, 0.5], [0.0, -2.0]], jm.Laplace(scale=1.0))
        >>> result.coef.round(3).tolist()
        [[2.0, 0.0], [0.0, -1.0]]
    """
    family, noise_scale = Family.of(prior, likelihood), noise_or_default(noise_scale, likelihood)
    rho, estimates = split_autocorrelation(autocorrelation, likelihood)
    if likelihood is None and family.cls is not Gaussian:
        known_noise(noise_scale, "It needs a Gaussian prior; jaxmap.tune finds a noise for any.")
    noise = 1.0 if likelihood is None and isinstance(noise_scale, UnknownNoise) else noise_scale
    model = {"noise_scale": noise, "sample_weight": sample_weight, "autocorrelation": rho}
    model |= {"likelihood": likelihood, "offset": offset}  # type: ignore[dict-item]
    arguments, labels = collect(prior, X=X, y=y, init=init, tol=tol, **model)
    options = options_for(family, arguments, fit_intercept, chunk_size, method)
    if is_concrete(max_steps) and max_steps is not None:
        max_steps = min(whole_number("max_steps", max_steps, 0), np.iinfo(np.int32).max)
    if isinstance(tol, float | int) and not tol >= 0:
        raise ValueError(f"tol must be 0 or more, or None, but is {tol}.")

    if estimates:
        arguments["autocorrelation"] = estimated_autocorrelation(options, family, arguments)
    if "autocorrelation" in arguments:
        result = _correlated(options, family, arguments, max_steps)
    else:
        result = cascade.solve(FIT, pose, options, family, (arguments, max_steps))
    result = settled(pose, options, family, (arguments, None), result)
    warn_of_failures(result.status)
    return labelled(as_fit(family, result, arguments["noise_scale"]), labels)


def settled(
    pose: Callable, options: Options, family: Family, inputs: tuple, found: Solution
) -> Solution:
    """The answers, flagged where the rows leave a flat Gaussian coefficient untouched."""
    arguments = inputs[0]
    scale = arguments.get("scale", np.inf if "precision" in arguments else 1.0)
    if family.cls is not Gaussian or not found.status.size:
        return found
    if is_concrete(scale) and not np.isinf(gather_status(scale)).any():
        return found
    if is_concrete((found, arguments["loc"])):
        loc = np.asarray(gather_status(arguments["loc"]), found.coef.dtype)
        if not (gather_status(found.coef) == loc).any() if loc.ndim < 2 else False:
            return found
    return found._replace(status=_flagged(pose, options, family, inputs, found))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _flagged(
    pose: Callable, options: Options, family: Family, inputs: tuple, found: Solution
) -> Array:
    return untouched.flagged(options, pose(family, inputs), found)


def as_fit(family: Family, found: Solution, noise: Any) -> Fit:
    """What the user sees of an answer that was found at this noise, or found its own."""
    noise = _for_each(noise, found.status, found.intercept) if found.noise is None else found.noise
    return Fit(*found[:5], noise, family.link)


@jax.jit
def _for_each(noise: Any, status: Array, like: Array) -> Array:
    noise = lax.broadcast_to_rank(jnp.asarray(noise, like.dtype), status.ndim)
    return blanked(noise, is_valid(status))


def pose(family: Family, inputs: tuple[dict[str, Any], Any]) -> Problem:
    """The problem that collected arguments and `max_steps` describe."""
    return build_problem(align(inputs[0]), family, inputs[1])


def estimated_autocorrelation(options: Options, family: Family, arguments: dict) -> Array:
    """ρ for each dataset."""
    plain = cascade.solve(FIT, pose, options, family, (arguments, None))
    return _estimate(options, family, arguments, plain)


@partial(jax.jit, static_argnums=(0, 1))
def _estimate(options: Options, family: Family, arguments: dict, plain: Solution) -> Array:
    return correlated.estimate(options, pose(family, (arguments, None)), plain)


@partial(jax.jit, static_argnums=(0, 1))
def _correlated(options: Options, family: Family, arguments: dict, max_steps: Any) -> Solution:
    problem, rho = pose(family, (arguments, max_steps)), align(arguments).arrays["autocorrelation"]
    return correlated.solve(FIT, options, problem, rho)
