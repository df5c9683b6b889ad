"""What a batch says of each dataset's noise or dispersion: an empirical prior, with a trend."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, polygamma

from jaxmap._batching.control import fori_loop
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import apply, dot, row_dot
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._posterior.counts import DISPERSIONS, Counts
from jaxmap._posterior.nuisance import lowered_dof, variance_over
from jaxmap.core.derivatives import inverse_root

# From Smyth's start, Newton's method inverts the trigamma function in this many steps.
_TRIGAMMA_STEPS = 12
# Less variance than this among the log variances stands for millions of degrees of freedom.
_LEAST_EXCESS = 1e-6
# A trend has its k-th term from this many datasets on.
_DATASETS_FOR_TERMS = np.array([0, 3, 6, 30])

# This many datasets are enough to learn a prior from.
_MOST_VOTERS = 2048
_STEPS, _LONGEST_STEP = 12, 1.5
# A narrower prior than this many degrees of freedom make would fall between the grid's points.
_MOST_DOF = 100.0


def _trend_terms(values: Array, usable: Array) -> Array:
    """Orthonormal columns, over the usable datasets, for a natural cubic spline in these values."""
    count, ordered = usable.sum(dtype=np.int32), jnp.sort(jnp.where(usable, values, jnp.inf))
    places = jnp.maximum(count - 1, 0) * jnp.arange(4, dtype=np.int32) // 3
    knots = jnp.where(count > 0, ordered[places], 0)
    width = knots[-1] - knots[0]
    x = ratio(
        jnp.clip(jnp.where(jnp.isnan(values), knots[1], values), knots[0], knots[-1]) - knots[0],
        width,
    )
    knots = ratio(knots[:-1] - knots[0], width)
    cubes = ratio(jnp.maximum(x[:, None] - knots[None], 0) ** 3, 1 - knots[None])
    terms = jnp.column_stack([jnp.ones_like(x), x, cubes[:, :2] - cubes[:, 2:]])
    terms = jnp.where((count >= _DATASETS_FOR_TERMS)[None], terms, 0)
    counted = jnp.where(usable[:, None], terms, 0)
    gram = row_dot(counted, counted)
    return dot(terms, inverse_root(gram, 1e-5 * jnp.diag(gram))[0])


def pooled_noise(scale: Array, freedom: Array, usable: Array, trend: Array | None) -> UnknownNoise:
    """Match the mean and the variance of the log residual variances (Smyth 2004, section 6.2)."""
    count, half = usable.sum(dtype=scale.dtype), jnp.where(usable, freedom, 2) / 2
    logs = 2 * jnp.log(jnp.where(usable, scale, 1)) - digamma(half) + jnp.log(half)
    logs, lost = jnp.where(usable, logs, 0), jnp.ones((), scale.dtype)
    centre = logs.sum() / jnp.maximum(count, 1)
    if trend is not None:
        terms = _trend_terms(trend.ravel(), usable.ravel())
        along = row_dot(jnp.where(usable, logs - centre, 0).ravel(), terms)
        centre, lost = (
            centre + apply(terms, along).reshape(logs.shape),
            terms.any(0).sum(dtype=scale.dtype),
        )
    excess = jnp.where(usable, (logs - centre) ** 2, 0).sum() / jnp.maximum(count - lost, 1)
    excess -= jnp.where(usable, polygamma(1, half), 0).sum() / jnp.maximum(count, 1)
    # Variances that differ no more than chance makes them are all the same one.
    varies = excess > _LEAST_EXCESS
    excess = jnp.where(varies, excess, 1)

    def step(_: int, shape: Array) -> Array:
        value = polygamma(1, shape)
        return shape + value * (1 - value / excess) / polygamma(2, shape)

    shape = lax.fori_loop(0, _TRIGAMMA_STEPS, step, 0.5 + 1 / excess)
    level = jnp.exp((centre + jnp.where(varies, digamma(shape) - jnp.log(shape), 0)) / 2)
    return UnknownNoise(level, jnp.where(count < 2, 0, jnp.where(varies, 2 * shape, jnp.inf)))


class _Prior(NamedTuple):
    """The dispersion is scaled inverse χ², about a trend."""

    along: Array  # the trend's coefficients
    log_dof: Array

    def log_density(self, terms: Array) -> tuple[Array, Array, Array]:
        """On the grid, less a constant; and its derivatives in the trend and in `log_dof`."""
        grid, half = DISPERSIONS.grid(terms.dtype), jnp.exp(self.log_dof) / 2
        centre = jnp.clip(apply(terms, self.along), DISPERSIONS.low, DISPERSIONS.high)
        ratios = jnp.exp(centre)[:, None] * jnp.exp(-grid)[None]
        logs = half * (1 + (centre[:, None] - grid[None]) - ratios)
        return logs, half * (1 - ratios), logs


def _weights(logs: Array) -> Array:
    weights = jnp.exp(logs - lax.stop_gradient(logs.max(1, keepdims=True)))
    return weights / weights.sum(1, keepdims=True)


def _learnt_prior(
    evidence: Array, terms: Array, usable: Array, first: _Prior, most: Array
) -> _Prior:
    """Maximise the batch's evidence, with the scores' products for a Hessian (Berndt 1974)."""

    def step(_: int, prior: _Prior) -> _Prior:
        logs, *slopes = prior.log_density(terms)
        change = _weights(logs + evidence) - _weights(logs)
        by_trend, by_dof = (jnp.where(usable, jnp.sum(change * x, 1), 0) for x in slopes)
        # Against its limit, the width is held.
        by_dof = jnp.where((prior.log_dof >= most) & (by_dof.sum() > 0), 0, by_dof)
        scores = jnp.column_stack([by_trend[:, None] * terms, by_dof])
        # A little more curvature keeps still what the batch says nothing of.
        hessian = row_dot(scores, scores) + jnp.eye(scores.shape[1], dtype=scores.dtype)
        root = inverse_root(hessian)[0]
        move = dot(root, row_dot(root, scores.sum(0)))
        reach = jnp.maximum(jnp.abs(apply(terms, move[:-1])).max(), jnp.abs(move[-1]))
        move /= jnp.maximum(reach / _LONGEST_STEP, 1)
        return _Prior(prior.along + move[:-1], jnp.minimum(prior.log_dof + move[-1], most))

    return fori_loop(_STEPS, step, first)


def pooled_dispersions(counts: Counts) -> tuple[Array, Array]:
    """Return each of a list of datasets' dispersions, and its degrees of freedom."""
    usable, size = counts.usable, len(counts.usable)
    count = usable.sum(dtype=counts.start.dtype)
    terms = _trend_terms(counts.log_mean, usable) * jnp.sqrt(count)
    evidence = DISPERSIONS.on_grid(counts.evidence)
    # The voters are spread evenly over the means, whatever the order of the batch.
    voters, voting = slice(None), usable
    if size > _MOST_VOTERS:
        ranks = jnp.arange(_MOST_VOTERS, dtype=count.dtype) + 0.5
        places = (ranks * jnp.maximum(count / _MOST_VOTERS, 1)).astype(np.int32)
        voters = jnp.argsort(jnp.where(usable, counts.log_mean, jnp.inf))[places]  # type: ignore[assignment]
        voting = usable[voters]
    # A prior that was learnt from a few datasets is worth less than they are.
    most = jnp.log(jnp.clip((count - 1) / 2, 0.01, _MOST_DOF))
    along = ratio(row_dot(jnp.where(usable, counts.start, 0), terms), count)
    first = _Prior(along, jnp.minimum(most, 2))
    prior = _learnt_prior(evidence[voters], terms[voters], voting, first, most)

    # A test goes by the variance of a log count, which is the dispersion plus one over the mean.
    weights = _weights(prior.log_density(terms)[0] + evidence)
    dispersions = jnp.exp(DISPERSIONS.grid(count.dtype))[None]
    variances = dispersions + jnp.exp(-counts.log_mean)[:, None]
    shares = weights / variances
    doubt = variance_over(weights, jnp.log(variances))
    dof = lowered_dof(jnp.full_like(doubt, jnp.inf), doubt)
    return jnp.sum(shares * dispersions, 1) / shares.sum(1), dof
