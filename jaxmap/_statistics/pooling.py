"""Let each dataset of a batch borrow strength: an empirical prior on its noise or dispersion."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, polygamma
from jax.typing import ArrayLike

from jaxmap._data.problem import Problem, Solution
from jaxmap._fit import Fitting
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import apply, dot, row_dot
from jaxmap._model import combinations
from jaxmap._model.arrays import as_array, gathered, is_concrete
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import Argument
from jaxmap._model.labels import agreed_labels, labels_of
from jaxmap._model.likelihoods.negative_binomial import NegativeBinomial
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Data
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, is_valid, warn_of_failures
from jaxmap._posterior.results import Posterior
from jaxmap._runtime.control import select
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree
from jaxmap._solvers import cascade
from jaxmap._solvers.call import Call, Goal
from jaxmap._solvers.causes import WIDEST_OFFSETS
from jaxmap._solvers.derivatives import FIT
from jaxmap._statistics.counts import COUNTS, DISPERSIONS, Counts
from jaxmap._statistics.nuisance import GRID, lowered_dof, variance_over
from jaxmap.core.derivatives import inverse_root

# From Smyth's start, Newton's method inverts the trigamma function in this many steps.
_TRIGAMMA_STEPS = 12
# Less variance than this among the log variances stands for millions of degrees of freedom.
_LEAST_EXCESS = 1e-6
# A trend has its k-th term from this many datasets on.
_DATASETS_FOR_TERMS = 0, 3, 6, 30

# This many datasets are enough to learn a prior from.
_MOST_VOTERS = 2048
_STEPS, _LONGEST_STEP = 12, 1.5
# A narrower prior than this many degrees of freedom make would fall between the grid's points.
_MOST_DOF = 100.0
# The prior chance that a dispersion has nothing to do with the trend.
_OUTLYING_SHARE = 1e-5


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
    terms = jnp.where((count >= np.array(_DATASETS_FOR_TERMS))[None], terms, 0)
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

    return lax.fori_loop(0, _STEPS, step, first)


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

    # A few datasets belong to no pool, as when one count is an outlier, and may lie anywhere above.
    logs, rise, _ = prior.log_density(terms)
    apart = math.log(_OUTLYING_SHARE / GRID) - jnp.logaddexp(0, -rise)
    weights = _weights(jnp.logaddexp(jax.nn.log_softmax(logs), apart) + evidence)
    # A test goes by the variance of a log count, which is the dispersion plus one over the mean.
    dispersions = jnp.exp(DISPERSIONS.grid(count.dtype))[None]
    variances = dispersions + jnp.exp(-counts.log_mean)[:, None]
    shares = weights / variances
    doubt = variance_over(weights, jnp.log(variances))
    dof = lowered_dof(jnp.full_like(doubt, jnp.inf), doubt)
    return jnp.sum(shares * dispersions, 1) / shares.sum(1), dof


# The means are fitted once, at this dispersion. They hardly depend on it.
_PILOT_DISPERSION = 0.1
# Added to the counts for that fit, so that it has a maximum where a group's are all 0.
_PSEUDOCOUNT = 0.01


@entry_point
def pool_noise(belief: Posterior, trend: ArrayLike | None = None) -> UnknownNoise:
    """The prior on the noise that a batch's residual variances suggest (Smyth 2004).

    Give it to `posterior` as `noise_scale`, and each dataset borrows strength from the others.
    Datasets that are invalid, fit perfectly or have no degrees of freedom take no part.

    Args:
        belief: A posterior under an `UnknownNoise`, whose own scale and `dof` are ignored.
        trend: `(...)`, such as each dataset's mean. The prior's scale then follows it smoothly.
    """
    noise = belief._memory.noise if isinstance(belief, Posterior) else None
    if noise is None or noise.freedom is None or noise.residual_scale is None:
        raise TypeError(
            "pool_noise needs a posterior that has learnt its Gaussian noise, as it does by "
            "default and with noise_scale=UnknownNoise()."
        )
    if trend is not None:
        agreed_labels(Argument("trend", trend), earlier=labels_of(belief))
        if np.shape(trend := as_array("trend", trend)) != belief.status.shape:
            raise ValueError(
                f"trend must have one value for each dataset, so shape {belief.status.shape}, but "
                f"has {np.shape(trend)}."
            )
    return _pooled_noise(noise.residual_scale, noise.freedom, belief.status, trend)


@program()
def _pooled_noise(scale: Array, freedom: Array, status: Array, trend: Array | None) -> UnknownNoise:
    usable = is_valid(status) & (scale > 0)
    if trend is None or not scale.size:
        return pooled_noise(scale, freedom, usable, None)
    trend = jnp.asarray(trend, scale.dtype)
    return pooled_noise(scale, freedom, usable & jnp.isfinite(trend), trend)


@entry_point
def pool_dispersion(
    X: ArrayLike,
    y: ArrayLike,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
) -> NegativeBinomial:
    """The likelihood for a batch of counts, with each dataset's dispersion learnt from them all.

    Each is shrunk towards a trend in the mean count, by as much as the batch suggests. The result
    holds how well each is known, so `ratio_test` and `posterior` need no other option under it.
    A dataset that is invalid, is all zeros or has no degrees of freedom gets the trend's.

    Args:
        X: `(..., n, p)`, the whole design, with the columns that are to be tested.
        y: `(..., n)`, the counts, such as one row for each gene.
        offset: `(..., n)`, such as the logarithm of each library's size.
        sample_weight: `(..., n)`. A row of weight 0 is absent.
        fit_intercept: Whether the model has an intercept beside X.
    """
    given = dict(locals())
    given |= {"prior": Gaussian(scale=np.inf), "likelihood": NegativeBinomial(_PILOT_DISPERSION)}
    return Call.of(Pooling, **given).read().warning_of_lost_data().answer()


@pytree
@dataclass(frozen=True, eq=False)
class Pooling(Goal):
    """The dispersions of a batch of counts."""

    feature: ClassVar = combinations.FIT

    def answer(self, call: Call) -> NegativeBinomial:
        call = call.toward(Fitting())
        pilot = replace(call, data=replace(call.data, y=_with_pseudocount(call))).solve(FIT)
        counts = cascade.solve(COUNTS, _with_pilot, call.options, call, pilot)
        dispersion, dof, status, any_usable = _dispersions(call, counts, pilot.status)
        causes = warn_of_failures(status, call.cause)
        if is_concrete(any_usable) and status.size and not gathered(any_usable):
            raise ValueError(
                "No dataset says anything of a dispersion: each is all zeros, is invalid, or has "
                f"no more rows than coefficients. {' '.join(filter(None, causes.values()))}".strip()
            )
        return NegativeBinomial(dispersion, dof)


@program()
def _with_pseudocount(call: Call) -> Array:
    y = aligned(call).data.y
    return jnp.where(y == 0, _PSEUDOCOUNT, y)


def _with_pilot(call: Call, pilot: Solution) -> Problem[Solution]:
    return call.problem()._replace(extra=pilot)


def _has_unlogged_offset(data: Data) -> Array | bool:
    if data.offset is None:
        return False
    present = True if data.sample_weight is None else data.sample_weight != 0
    offsets = jnp.where(present, data.offset, jnp.nan)
    above, below = (jnp.nanmax(x, -1, initial=-jnp.inf) for x in (offsets, -offsets))
    return above + below > WIDEST_OFFSETS


@program()
def _dispersions(call: Call, counts: Counts, status: Array) -> tuple[Array, ...]:
    batch, status = status.shape, jnp.where(is_valid(status), Status.CONVERGED.value, status)
    # One mean that has overflowed would spoil the trend for all.
    wild = ~jnp.isfinite(counts.log_mean) | _has_unlogged_offset(aligned(call).data)
    status = jnp.where(wild & is_valid(status), Status.ILL_CONDITIONED.value, status)
    counts = select(wild, jax.tree.map(jnp.zeros_like, counts), counts)
    if not status.size:
        return counts.start, counts.start, status, counts.usable.any()
    listed = jax.tree.map(lambda x: x.reshape(status.size, *x.shape[len(batch) :]), counts)
    return *(x.reshape(batch) for x in pooled_dispersions(listed)), status, counts.usable.any()
