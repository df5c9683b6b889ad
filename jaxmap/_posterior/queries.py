"""Read spreads, predictions and draws from a batch of posteriors.

Spreads are worked out over the batch of the factors alone, and broadcast afterward.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.memory import require_memory
from jaxmap._data.problem import Options
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.conditioning import Factors, over_batch
from jaxmap._posterior.gains import gains_of
from jaxmap._posterior.location import Estimate
from jaxmap._posterior.prior_form import Covariance
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.spread import Dense


def _smooth_cov(factors: Factors) -> Array | None:
    """Under a prior given by its covariance, C with the derivatives that its root lacks."""
    scatter, (noise, prior), spread = factors
    if isinstance(prior, Covariance) and isinstance(spread, Dense):
        return gains_of(scatter, noise, prior, spread)[0].cov
    return None


def _std(factors: Factors) -> Array:
    std, unbounded = factors.spread.marginals()
    if (smooth := _smooth_cov(factors)) is not None:
        std = square_root(with_derivative(std * std, jnp.diag(smooth)))
    return jnp.where(unbounded, jnp.inf, std)


def _cov(factors: Factors) -> Array:
    spread, like = factors.spread, factors.scatter.rows
    identity = jnp.eye(like.shape[1], dtype=like.dtype)
    root = spread.inverse.root if isinstance(spread, Dense) else spread.project(identity)
    cov = row_dot(root.T, root.T)
    if (smooth := _smooth_cov(factors)) is not None:
        cov = with_derivative(cov, smooth)
    null = lax.stop_gradient(spread.null_space())
    null = ratio(null, norm(null, 1)[:, None])
    cosines = dot(null, null.T) + jnp.diag(spread.marginals()[1].astype(cov.dtype))
    infinite = jnp.abs(cosines) > math.sqrt(roundoff(cov))
    return jnp.where(infinite, jnp.copysign(jnp.inf, cosines), cov / 2 + cov.T / 2)


def _centred(X: Array, mean: Pair) -> Array:
    return (X - mean.high[None]) - mean.low[None]


def _level_std(factors: Factors) -> Array:
    """The spread of the fitted value at the mean row, if there are any rows."""
    return ratio(factors.model.noise, square_root(factors.scatter.weight.value))


def _predictive_std(factors: Factors, X: Array, fit_intercept: bool, noisy: bool) -> Array:
    X = _centred(X, factors.scatter.mean)
    own = [_level_std(factors)] * fit_intercept + [factors.model.noise] * noisy
    std = length(factors.spread.project(X), 1)
    if own:
        std = length(jnp.stack(jnp.broadcast_arrays(std, *own)), 0)
    if (smooth := _smooth_cov(factors)) is not None:
        variance = jnp.sum(dot(X, smooth) * X, 1) + sum(part * part for part in own)
        std = square_root(with_derivative(std * std, variance))
    unbounded = factors.spread.is_unbounded(X) | (~factors.scatter.has_rows & fit_intercept)
    return jnp.where(unbounded, jnp.inf, std)


def _intercept_std(factors: Factors, fit_intercept: bool) -> Array:
    if not fit_intercept:
        return jnp.zeros_like(factors.model.noise)
    return _predictive_std(factors, jnp.zeros_like(factors.scatter.rows[:1]), True, False)[0]


def _factor_floats(factors: Factors) -> int:
    return 4 * math.prod(factors.scatter.rows.shape[-2:])


def _read(
    function: Callable[[Factors], Array], options: Options, factors: Factors, status: Array
) -> Array:
    stage = Stage(lambda _, one: function(one), factors, _factor_floats(factors))
    return blanked(over_batch([stage], status.ndim, options.chunking), is_valid(status))


@partial(jax.jit, static_argnums=0)
def std(options: Options, factors: Factors, status: Array) -> Array:
    """Each coefficient's standard deviation."""
    return _read(_std, options, factors, status)


@partial(jax.jit, static_argnums=0)
def cov(options: Options, factors: Factors, status: Array) -> Array:
    """The coefficients' covariance."""
    rows = factors.scatter.rows
    require_memory((*status.shape, rows.shape[-1], rows.shape[-1]), rows.dtype)
    return _read(_cov, options, factors, status)


@partial(jax.jit, static_argnums=0)
def intercept_std(options: Options, factors: Factors, status: Array) -> Array:
    """The intercept's standard deviation."""
    function = partial(_intercept_std, fit_intercept=options.fit_intercept)
    return _read(function, options, factors, status)


def with_rank(tree: Any, rank: int, wanted: int) -> Any:
    """Give leaves that have `rank` batch axes more, of length 1, in front."""
    return jax.tree.map(lambda leaf: lax.expand_dims(leaf, range(wanted - rank)), tree)


def _finite_mean(estimate: Estimate) -> Array:
    """The NaN of an invalid dataset must not reach the gradient of anything that is shared."""
    return jnp.where((~is_valid(estimate.status))[..., None], 0, estimate.mean)


@partial(jax.jit, static_argnums=(0, 1))
def predictive(
    options: Options, noisy: bool, estimate: Estimate, factors: Factors, X: Array
) -> tuple[Array, Array]:
    """The mean and the standard deviation of y at new rows."""
    (m, p), rank = X.shape[-2:], max(X.ndim - 2, estimate.status.ndim)
    estimate, factors = with_rank((estimate, factors), estimate.status.ndim, rank)
    X = lax.broadcast_to_rank(X, rank + 2)
    # A row that is not finite predicts NaN, and reaches no gradient.
    finite = jnp.isfinite(X).all(-1)

    def cleaned(X: Array) -> Array:
        return jnp.where(jnp.isfinite(X), X, 0)

    # About the mean row, a large offset in a column cancels before it is multiplied.
    mean_stages = [
        Stage(
            lambda _, pair: _centred(cleaned(pair[0]), pair[1]), (X, factors.scatter.mean), m * p
        ),
        Stage(
            lambda rows, fit: dot(rows, fit[0]) + fit[1].value,
            (_finite_mean(estimate), estimate.residual_sums.level),
            m + p,
        ),
    ]
    std_stages = [
        Stage(lambda _, one: one, factors, _factor_floats(factors)),
        Stage(
            lambda one, X: _predictive_std(one, cleaned(X), options.fit_intercept, noisy),
            X,
            3 * m * factors.spread.width,
        ),
    ]
    mean, std = (
        blanked(
            jnp.where(finite, over_batch(run, rank, options.chunking), jnp.nan),
            is_valid(estimate.status),
        )
        for run in (mean_stages, std_stages)
    )
    return mean, std


def _draw(fit_intercept: bool, factors: Factors, arguments: tuple) -> tuple[Array, Array]:
    mean, level, normals = arguments
    spread, scatter = factors.spread, factors.scatter
    coef = mean[None] + spread.colour(normals[:, :-1])
    intercept = jnp.zeros_like(coef[:, 0])
    if fit_intercept:
        intercept = level.value + _level_std(factors) * normals[:, -1]
        intercept -= dot(coef, scatter.mean.value)
        unbounded = spread.is_unbounded(scatter.mean.value[None]) | ~scatter.has_rows[None]
        intercept = jnp.where(unbounded, jnp.copysign(jnp.inf, normals[:, -1]), intercept)
    infinite = jnp.copysign(jnp.inf, normals[:, : len(mean)])
    return jnp.where(spread.marginals()[1][None], infinite, coef), intercept


@partial(jax.jit, static_argnums=(0, 1))
def sample(
    options: Options, shape: tuple[int, ...], estimate: Estimate, factors: Factors, key: Array
) -> tuple[Array, Array]:
    """Joint draws of the coefficients and the intercept, independent across the batch."""
    batch, p, dtype = estimate.status.shape, estimate.mean.shape[-1], estimate.mean.dtype
    require_memory((*shape, *batch, p), dtype)
    draws, width = math.prod(shape), factors.spread.width + 1
    normals = jax.random.normal(key, (*batch, draws, width), dtype)
    stages = [
        Stage(lambda _, one: one, factors, _factor_floats(factors)),
        Stage(
            partial(_draw, options.fit_intercept),
            (_finite_mean(estimate), estimate.residual_sums.level, normals),
            3 * draws * width,
        ),
    ]
    coef, intercept = (
        jnp.moveaxis(blanked(part, is_valid(estimate.status)), len(batch), 0)
        for part in over_batch(stages, len(batch), options.chunking)
    )
    return coef.reshape(*shape, *batch, p), intercept.reshape((*shape, *batch))
