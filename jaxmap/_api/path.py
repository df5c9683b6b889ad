"""The entry point for paths: check, choose the factors, solve, wrap."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._api.arguments import collect, known_noise, noise_or_default
from jaxmap._api.tuning_arguments import as_scales, fit_all, pose, settings_for
from jaxmap._batching.memory import require_memory
from jaxmap._batching.stages import batch_shape
from jaxmap._data.problem import Options
from jaxmap._model.labels import features_of, labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.results import Fit
from jaxmap._model.status import is_valid, warn_of_failures
from jaxmap._model.tuning_results import Path
from jaxmap._solvers.cascade import blank, on_lowering
from jaxmap._tuning.grids import GRID_POINTS, default_grid
from jaxmap._tuning.request import Settings


def path(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    scales: ArrayLike | None = None,
    *,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
) -> Path:
    """The MAP estimates of each dataset at several factors on the prior's scale.

    A factor f multiplies `scale` by f, `cov` by f², `precision` by f⁻², and of an elastic net only
    `laplace_scale`. Every point has the accuracy, the status and the derivatives of `fit`. A
    default grid counts as a constant in derivatives.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: A `Gaussian`, `Laplace`, `ElasticNet`, `GroupLaplace` or `Bounded`.
        scales: `(..., k)`, positive and finite factors in any order. The default is each dataset's
            own 50, ascending from a fit at or near `loc` toward least squares.
        noise_scale: As for `fit`.
        sample_weight: `(..., n)`. A row of weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to solve at a time. The default suits the device.
        likelihood: As for `fit`.
        offset: `(..., n)`, added to `X w + intercept`.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.path([[1, 0], [0, 1]], [3.0, 1.5], jm.Laplace(), [0.25, 0.5, 1.0])
        >>> result.fit.coef.round(3).tolist()
        [[0.0, 0.0], [1.0, 0.0], [2.0, 0.5]]
    """
    noise_scale = noise_or_default(noise_scale, likelihood)
    if likelihood is None:
        known_noise(noise_scale, "Leave it at 1, which gives the same means.")
    model = {"sample_weight": sample_weight, "likelihood": likelihood, "offset": offset}
    arguments, labels = collect(
        prior, {"scales": scales}, X=X, y=y, noise_scale=noise_scale, **model
    )
    family, options, settings = settings_for(
        prior, likelihood, arguments, fit_intercept, chunk_size
    )
    given = as_scales(scales)

    factors = _default_factors(family, options, settings, arguments) if given is None else given
    fit = fit_all(family, options, arguments, factors, arguments["noise_scale"])
    warn_of_failures(fit.status)
    fit = labelled(fit, features_of(labels))
    return labelled(Path(_reported(given is None, factors, fit), fit), labels)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _default_factors(
    family: Family, options: Options, settings: Settings, arguments: dict
) -> Array:
    problem = pose(family, (arguments, None, None))
    batch, p = batch_shape(problem, problem.rank), problem.X.shape[-1]
    require_memory(blank(problem.X.dtype, *batch, GRID_POINTS, p))
    if not problem.penalty.is_sparse and problem.observation is None:
        problem = problem._replace(target=None)  # type: ignore[arg-type]
    grid, shape = partial(default_grid, settings.maybe_flat), blank(problem.X.dtype, GRID_POINTS)
    return on_lowering(grid, options, lax.stop_gradient(problem), problem.rank, shape)


@partial(jax.jit, static_argnums=0)
def _reported(own_grid: bool, factors: Array, fit: Fit) -> Array:
    """The factors at the batch's full shape. An invalid dataset has no grid of its own."""
    factors = lax.broadcast_to_rank(factors.astype(fit.coef.dtype), fit.status.ndim)
    return jnp.where(own_grid & ~is_valid(fit.status), jnp.nan, factors)
