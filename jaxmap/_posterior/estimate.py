"""One dataset's posterior mean, evidence and status.

The data's term of the objective is a quadratic in the coefficients. Its curvature is the scatter's;
its value and slope are kept at the current mean, where both are small, so nothing cancels however
many rows there have been. For derivatives that point stands still relative to `loc`, and one Newton
step from it, which is exact, supplies the rest.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import alike, fori_loop, select
from jaxmap._data.problem import Target
from jaxmap._data.rows import Block, centre
from jaxmap._linalg.digits import rounded
from jaxmap._linalg.elementwise import length, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO, promised_error
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.status import Status, blanked, is_valid, status_of
from jaxmap._posterior.design import Scatter, pool
from jaxmap._posterior.model import Covariance
from jaxmap._posterior.noise import NoiseEstimate, Terms, concluded
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.system import System

# The first step squares the condition number; two more, from true residuals, undo that.
_NEWTON_STEPS = 3


class ResidualSums(NamedTuple):
    """All that a posterior needs of y. The residual r is that of the centred rows at the mean."""

    level: Pair  # the weighted mean of y
    slope: Array  # XᵀW r / σ²; 0 under a likelihood, which has no such residual
    misfit: Pair  # rᵀW r / σ²


class Estimate(NamedTuple):
    """What a posterior holds for each dataset."""

    mean: Array
    intercept: Array
    status: Array
    log_evidence: Array
    std: Array | None  # None in a posterior that was stored in format 0
    sums: ResidualSums
    noise: NoiseEstimate


class Arrival(NamedTuple):
    """What one dataset's estimate is made of, beside y and the rows."""

    old: Estimate | None = None  # before these rows
    noise: UnknownNoise | None = None
    # Rows that stand for a summary are centred already. These are its y's mean, and its rounding.
    summary: tuple[Pair, Array] | None = None


def _errors(
    system: System,
    mean: Array,
    sums: ResidualSums,
    step: Array,
    y_length: Array,
    squared: Array | float,
) -> tuple[Array, Array, Array]:
    """Whether the mean is within the promise; the energy's error; and the size of the fit's terms.

    `squared` is the relative error of sums of products, if the rows were made from those.
    """
    lengths, u = length(system.scatter.rows, 0) / system.model.noise, roundoff(step)
    residual, size = jnp.sqrt(jnp.abs(sums.misfit.value)), norm(lengths * mean)
    gain, terms = norm(lengths * system.spread.marginals()[0]), y_length + size
    error = norm(lengths * step) + gain**2 * (u * residual + squared * terms)
    # The residual's rounding is spread over all the rows, so little of it lies along the residual.
    moved, rows = 2 * u * terms, jnp.maximum(system.scatter.row_count.value, 1)
    energy_error = 2 * moved * (moved + 4 * residual * lax.rsqrt(rows)) + squared * terms**2
    if system.gains is not None and isinstance(prior := system.model.prior, Covariance):
        # The error E of the prior's root moves the energy by αᵀE α, and the mean by K E α.
        along = norm(row_dot(sums.slope, prior.error_root))
        reach = norm(lengths[:, None] * dot(system.gains[0].retained, prior.error_root))
        energy_error += 2 * along**2
        error += reach * along * ACCEPTED_ERROR / promised_error(jnp.float32) / 3
    accurate = error <= ACCEPTED_ERROR / 3 * jnp.maximum(size, NEAR_ZERO * residual)
    return accurate & (squared * gain**2 <= ACCEPTED_ERROR), energy_error, terms


def estimate(
    fit_intercept: bool,
    prepared: tuple[System, Block, Scatter | None],
    arguments: tuple[Target, Arrival],
) -> Estimate:
    """Bring in a block's y. The system has all the rows, and the scatter those before the block."""
    (system, block, before), (target, (old, noise_prior, summary)) = prepared, arguments
    scatter, noise, dtype = system.scatter, system.model.noise, system.model.dtype
    present, rows = block.weights > 0, block.rows
    valid = block.valid & system.model.valid & target.valid()
    valid &= jnp.all(jnp.isfinite(target.y) | ~present) & (old is None or is_valid(old.status))
    loc = jnp.broadcast_to(jnp.where(valid, target.loc, 0), rows.shape[1])
    start = lax.stop_gradient(loc if old is None else jnp.where(valid, old.mean, 0))
    y = jnp.where(valid & present, target.y, 0)
    y, level = (y, summary[0]) if summary else centre(y, block.weights, fit_intercept)
    if old is not None and before is not None and fit_intercept:
        weights = before.weight.value, block.weights.sum()
        y, level = pool(old.sums.level, weights[0], y, level, weights[1])
        rows = pool(before.mean, weights[0], rows, block.mean, weights[1])[0]

    def sums_at(mean: Array) -> ResidualSums:
        residual = (y - dot(rows, mean)) / noise
        slope, misfit = row_dot(residual, rows) / noise, jnp.sum(residual * residual)
        if old is None or before is None or before.tangent is None:
            return ResidualSums(level, slope, Pair.of(misfit))
        move = lax.stop_gradient(mean) - start
        image, bend = dot(before.rows, move) / noise, dot(before.tangent, move) / noise / noise
        slope = old.sums.slope + (slope - row_dot(image, before.rows) / noise) - bend
        misfit += jnp.sum(image * image) + dot(move, bend - 2 * old.sums.slope)
        return ResidualSums(level, slope, old.sums.misfit.plus(misfit))

    def improve(_: int, mean: Array) -> Array:
        # A wild mean would leave its rounding in the sums for good.
        step = system.newton(sums_at(mean).slope, mean - loc, firmly=old is not None)[0]
        return lax.stop_gradient(mean + step)

    mean = fori_loop(_NEWTON_STEPS, improve, alike(start, y, system.std))
    finite = jnp.isfinite(mean.astype(dtype)).all()
    mean = with_derivative(jnp.where(present.any() & finite, mean, start), loc)
    sums, stored_sums = sums_at(mean), sums_at(rounded(mean, dtype))
    step, rest = system.newton(sums.slope, lax.stop_gradient(mean - loc))
    mean = with_derivative(mean, mean + step)

    squared = summary[1] if summary else 0.0
    accurate, error, size = _errors(system, mean, sums, step, length(y, 0) / noise, squared)
    levels = length(jnp.append(scatter.mean.value * mean, level.value), 0)
    size = jnp.hypot(size * noise, square_root(scatter.weight.value) * levels)
    energy, count = jnp.maximum(sums.misfit.value + rest, 0), scatter.row_count.value
    freedom = jnp.maximum(count - system.spread.flats - int(fit_intercept), 0)
    terms = Terms(system.log_normaliser(fit_intercept), energy, error, freedom, count, size)
    terms = terms.including(target.left_out, noise)
    status = status_of(finite & accurate & system.resolved | ~scatter.has_rows, valid)
    status = status if old is None else jnp.where(valid & ~present.any(), old.status, status)
    intercept = level.value - dot(scatter.mean.value, mean)
    found = completed(
        mean, intercept, status, system.std, stored_sums, terms, noise, noise_prior, dtype
    )
    diverges = system.spread.diverges & scatter.has_rows & is_valid(found.status)
    found = found._replace(log_evidence=jnp.where(diverges, jnp.inf, found.log_evidence))
    return flag_unsettled(found, system.std)


def flag_unsettled(found: Estimate, std: Array) -> Estimate:
    """Flag the datasets in which some standard error is infinite, even at a known noise."""
    unsettled = (found.status == Status.CONVERGED.value) & jnp.isinf(std).any(-1)
    return found._replace(status=jnp.where(unsettled, Status.ILL_CONDITIONED.value, found.status))


def completed(
    mean: Array,
    intercept: Array,
    status: Array,
    std: Array,
    sums: ResidualSums,
    terms: Terms,
    *model: Any,
) -> Estimate:
    """Add the noise and the evidence; `model` is for `concluded`. This may be a whole batch."""
    log_evidence, noise, accurate = concluded(terms, *model)
    status = jnp.where(
        (status == Status.CONVERGED.value) & ~accurate & (terms.rows > 0),
        Status.ILL_CONDITIONED.value,
        status,
    )
    if model[1] is not None:
        status = jnp.where(model[1]._is_valid(), status, Status.INVALID_INPUT.value)
    valid = is_valid(status)
    values = (mean, intercept, log_evidence, noise.spread(std), noise)
    mean, intercept, log_evidence, std, noise = jax.tree.map(partial(blanked, valid=valid), values)
    sums = select(valid, sums, jax.tree.map(jnp.zeros_like, sums))
    return Estimate(mean, intercept, status, log_evidence, std, sums, noise)
