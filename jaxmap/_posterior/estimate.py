"""One dataset's posterior mean, evidence and status.

The data's term of the objective is a quadratic in the coefficients. Its curvature is the scatter's;
its value and slope are kept at the current mean, where both are small, so nothing cancels however
many rows there have been. For derivatives that point stands still relative to `loc`, and one Newton
step from it, which is exact, supplies the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import alike, fori_loop, select
from jaxmap._data.problem import Target
from jaxmap._data.rows import Block, centre
from jaxmap._linalg.digits import rounded
from jaxmap._linalg.elementwise import length
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.accuracy import (
    ACCEPTED_ERROR,
    EVIDENCE_ERROR,
    EVIDENCE_SHARE,
    NEAR_ZERO,
    promised_error,
)
from jaxmap._model.status import blanked, is_valid, status_of
from jaxmap._posterior.design import Scatter, pool
from jaxmap._posterior.model import Covariance
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.system import System

# The first step squares the condition number; two more, from true residuals, undo that.
_NEWTON_STEPS = 3


class ResidualSums(NamedTuple):
    """All that a posterior needs of y. The residual r is that of the centred rows at the mean."""

    level: Pair  # the weighted mean of y
    slope: Array  # XᵀW r / σ²
    misfit: Pair  # rᵀW r / σ²


class Estimate(NamedTuple):
    """What a posterior holds for each dataset."""

    mean: Array
    intercept: Array
    status: Array
    log_evidence: Array
    std: Array | None  # None in a posterior that was stored in format 0
    sums: ResidualSums


def _is_accurate(system: System, found: Estimate, step: Array, y_length: Array) -> Array:
    """Whether the step that is left, and the rounding that no step shows, keep the promise."""
    lengths, u = length(system.scatter.rows, 0) / system.model.noise, roundoff(step)
    residual, size = jnp.sqrt(jnp.abs(found.sums.misfit.value)), norm(lengths * found.mean)
    gain = norm(lengths * system.spread.marginals()[0])
    error = norm(lengths * step) + u * gain**2 * residual
    # The residual's rounding is spread over all the rows, so little of it lies along the residual.
    moved = 2 * u * (y_length + size)
    evidence_error = moved * (moved + 4 * residual * lax.rsqrt(system.scatter.row_count.value))
    if system.gains is not None and isinstance(prior := system.model.prior, Covariance):
        # The error E of the prior's root moves the energy by αᵀE α, and the mean by K E α.
        along = norm(row_dot(found.sums.slope, prior.error_root))
        reach = norm(lengths[:, None] * dot(system.gains[0].retained, prior.error_root))
        evidence_error += along**2
        error += reach * along * ACCEPTED_ERROR / promised_error(jnp.float32) / 3
    allowed = jnp.maximum(EVIDENCE_ERROR, EVIDENCE_SHARE * jnp.abs(found.log_evidence)) / 2
    accurate = error <= ACCEPTED_ERROR / 3 * jnp.maximum(size, NEAR_ZERO * residual)
    return accurate & (evidence_error <= allowed) & system.resolved


def estimate(
    fit_intercept: bool,
    prepared: tuple[System, Block, Scatter | None],
    arguments: tuple[Target, Estimate | None],
) -> Estimate:
    """Bring in a block's y. The system has all rows; the scatter and estimate, those before it."""
    (system, block, before), (target, old) = prepared, arguments
    noise, present, rows = system.model.noise, block.weights > 0, block.rows
    valid = block.valid & system.model.valid & target.valid()
    valid &= jnp.all(jnp.isfinite(target.y) | ~present) & (old is None or is_valid(old.status))
    loc = jnp.broadcast_to(jnp.where(valid, target.loc, 0), rows.shape[1])
    start = lax.stop_gradient(loc if old is None else jnp.where(valid, old.mean, 0))
    y, level = centre(jnp.where(valid & present, target.y, 0), block.weights, fit_intercept)
    if old is not None and before is not None and fit_intercept:
        weights = before.weight.value, block.weights.sum()
        y, level = pool(old.sums.level, weights[0], y, level, weights[1])
        rows = pool(before.mean, weights[0], rows, block.mean, weights[1])[0]

    def sums_at(mean: Array) -> ResidualSums:
        residual = (y - dot(rows, mean)) / noise
        slope, misfit = row_dot(residual, rows) / noise, jnp.sum(residual * residual)
        if old is None or before is None:
            return ResidualSums(level, slope, Pair.of(misfit))
        assert before.tangent is not None
        move = lax.stop_gradient(mean) - start
        image, bend = dot(before.rows, move) / noise, dot(before.tangent, move) / noise / noise
        slope = old.sums.slope + (slope - row_dot(image, before.rows) / noise) - bend
        misfit += jnp.sum(image * image) + dot(move, bend - 2 * old.sums.slope)
        return ResidualSums(level, slope, old.sums.misfit.plus(misfit))

    def improve(_: int, mean: Array) -> Array:
        return lax.stop_gradient(mean + system.newton(sums_at(mean).slope, mean - loc)[0])

    mean, dtype = fori_loop(_NEWTON_STEPS, improve, alike(start, y, system.std)), system.model.dtype
    finite = jnp.isfinite(mean.astype(dtype)).all()
    mean = with_derivative(jnp.where(present.any() & finite, mean, start), loc)
    sums, stored_sums = sums_at(mean), sums_at(rounded(mean, dtype))
    step, energy = system.newton(sums.slope, lax.stop_gradient(mean - loc))
    mean = with_derivative(mean, mean + step)
    log_evidence = system.log_normaliser(fit_intercept) - (sums.misfit.value + energy) / 2
    intercept = level.value - dot(system.scatter.mean.value, mean)
    found = Estimate(mean, intercept, jnp.int32(0), log_evidence, system.std, sums)

    trusted = finite & jnp.isfinite(log_evidence.astype(dtype))
    trusted &= _is_accurate(system, found, step, length(y, 0) / noise)
    status = status_of(trusted | ~system.scatter.has_rows, valid)
    status = status if old is None else jnp.where(valid & ~present.any(), old.status, status)
    log_evidence = jnp.where(system.spread.diverges, jnp.inf, log_evidence)
    log_evidence = jnp.where(system.scatter.has_rows, log_evidence, 0)
    return settled(found._replace(status=status, log_evidence=log_evidence, sums=stored_sums))


def settled(found: Estimate) -> Estimate:
    """With NaN where invalid datasets have values, and zeros in their sums."""
    valid = is_valid(found.status)
    values = {name: getattr(found, name) for name in ("mean", "intercept", "log_evidence", "std")}
    sums = select(valid, found.sums, jax.tree.map(jnp.zeros_like, found.sums))
    return found._replace(**{name: blanked(x, valid) for name, x in values.items()}, sums=sums)
