"""The entry points that let each dataset of a batch borrow strength from the others."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.call import Call, Goal
from jaxmap._api.causes import WIDEST_OFFSETS
from jaxmap._api.fit import Fitting
from jaxmap._api.posterior_result import Posterior
from jaxmap._batching.control import select
from jaxmap._data.problem import Problem, Solution
from jaxmap._eager.program import program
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
from jaxmap._posterior.counts import COUNTS, Counts
from jaxmap._posterior.pooling import pooled_dispersions, pooled_noise
from jaxmap._pytree import pytree
from jaxmap._solvers import cascade
from jaxmap._solvers.derivatives import FIT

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
