"""The entry point: check, solve, wrap."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxmap._api.arguments import align, collect, options_for, whole_number
from jaxmap._data.problem import Problem, build_problem
from jaxmap._model.arrays import is_concrete
from jaxmap._model.labels import labelled
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.results import Fit
from jaxmap._model.status import warn_of_failures
from jaxmap._solvers import cascade
from jaxmap._solvers.derivatives import FIT


def fit(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
    init: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
) -> Fit:
    """The MAP estimate of `w` in `y = X w + intercept + noise`, for each dataset of a batch.

    Leading axes are batch axes, and broadcast as in NumPy. The call can be jitted, vmapped and
    differentiated. Wrong shapes raise; wrong values set that dataset's `status`.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: A `Gaussian`, `Laplace` or `ElasticNet`.
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        method: `"auto"` is the fastest that keeps the accuracy promise. `"kernel"` insists on the
            native kernels, and `"jax"` uses JAX operations alone. For a Gaussian, `"solve"` is the
            closed form through `jnp.linalg.solve`, and `"qr"` never forms `XᵀX`. For the others,
            `"fista"` is the proximal loop followed by exact solves on the support.
        init: `(..., p)`, where to start a Laplace or elastic net fit.
        tol: A bound on `optimality`. The default, None, asks for the accuracy promise.
        max_steps: The most steps that a Laplace or elastic net fit may take for one dataset.
        chunk_size: How many datasets JAX operations work on at a time. The default suits the
            device. The kernels hold a few for each thread, whatever this is.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.fit([[1, 0], [0, 1]], [[3.0, 0.5], [0.0, -2.0]], jm.Laplace(scale=1.0))
        >>> result.coef.round(3).tolist()
        [[2.0, 0.0], [0.0, -1.0]]
    """
    arguments, labels = collect(
        prior, X=X, y=y, noise_scale=noise_scale, sample_weight=sample_weight, init=init, tol=tol
    )
    family = Family.of(prior)
    options = options_for(family, arguments, fit_intercept, chunk_size, method)
    if is_concrete(max_steps) and max_steps is not None:
        max_steps = min(whole_number("max_steps", max_steps, 0), np.iinfo(np.int32).max)
    if isinstance(tol, float | int) and not tol >= 0:
        raise ValueError(f"tol must be 0 or more, or None, but is {tol}.")

    result = cascade.solve(FIT, pose, options, family, (arguments, max_steps))
    warn_of_failures(result.status)
    return labelled(result.fit, labels)


def pose(family: Family, inputs: tuple[dict[str, Any], Any]) -> Problem:
    """The problem that collected arguments and `max_steps` describe."""
    return build_problem(align(inputs[0]), family, inputs[1])
