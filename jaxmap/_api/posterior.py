"""The entry point: check, condition, wrap."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.arguments import collect, options_for
from jaxmap._api.fit import pose
from jaxmap._api.posterior_result import GAUSSIAN, Choices, Posterior, assembled
from jaxmap._data.problem import Options, Problem
from jaxmap._model.labels import labelled
from jaxmap._model.priors.base import Family
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.status import warn_of_failures
from jaxmap._posterior.design import Design
from jaxmap._posterior.tasks import CONDITION, History, design_of
from jaxmap._solvers import cascade


def posterior(
    X: ArrayLike,
    y: ArrayLike,
    prior: Gaussian,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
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
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to work on at a time, here and in the result's methods. The
            default suits the device.

    Examples:
        >>> import jaxmap as jm
        >>> belief = jm.posterior([[1.0], [1.0], [1.0]], [1.0, 2.0, 5.0], jm.Gaussian(scale=1.0))
        >>> belief.mean.round(3).tolist(), belief.std.round(3).tolist()
        ([2.0], [0.5])
    """
    arguments, labels = collect(
        prior, X=X, y=y, noise_scale=noise_scale, sample_weight=sample_weight
    )
    if Family.of(prior) != GAUSSIAN:
        raise TypeError(
            f"posterior needs a jaxmap.Gaussian prior, but got {type(prior).__name__}, whose "
            "posterior has no closed form. jaxmap.fit finds its mode."
        )
    options = options_for(GAUSSIAN, arguments, fit_intercept, chunk_size)
    design, prior, noise = _kept(options, arguments)
    found = cascade.solve(CONDITION, _pose, options, GAUSSIAN, (arguments, design))
    warn_of_failures(found.status)
    settings = Choices(options.fit_intercept, options.chunking.chunk_size)
    return labelled(assembled(found, design, prior, noise, settings), labels)


@partial(jax.jit, static_argnums=0)
def _kept(options: Options, arguments: dict[str, Any]) -> tuple[Design, Gaussian, Array]:
    problem = pose(GAUSSIAN, (arguments, None))
    penalty, loc = jax.tree.map(jnp.copy, (problem.penalty, problem.target.loc))
    prior = Gaussian(loc, penalty.gaussian_scale, cov=penalty.cov, precision=penalty.precision)
    return design_of(options, problem), prior, penalty.noise


def _pose(family: Family, inputs: tuple[dict[str, Any], Design]) -> Problem:
    return pose(family, (inputs[0], None))._replace(extra=History(inputs[1]))
