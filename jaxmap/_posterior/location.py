"""One dataset's posterior mean, evidence and status.

The data's term of the objective is a quadratic in the coefficients. Its curvature is the scatter's;
its value and slope are kept at the current mean, where both are small, so nothing cancels however
many rows there have been. For derivatives that point stands still relative to `loc`, and one Newton
step from it, which is exact, supplies the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import fori_loop
from jaxmap._data.rows import Block, centre
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, length, ratio
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR, NEAR_ZERO
from jaxmap._model.status import Status, blanked, is_valid, status_of
from jaxmap._posterior.gains import Gains, gains_of
from jaxmap._posterior.inverse import largest_gain
from jaxmap._posterior.prior_form import Covariance, Model
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.scatter import Scatter, pool
from jaxmap._posterior.spread import Dense, Spread

# The first step squares the condition number; two more, from true residuals, undo that.
_NEWTON_STEPS = 3


class ResidualSums(NamedTuple):
    """All that a posterior needs of y. The residual r is that of the centred rows at the mean."""

    level: Pair  # the weighted mean of y
    slope: Array  # XᵀW r / σ²
    misfit: Pair  # rᵀW r / σ²


class Estimate(NamedTuple):
    """The part of a posterior that depends on y."""

    mean: Array
    intercept: Array
    status: Array
    log_evidence: Array
    residual_sums: ResidualSums


class System(NamedTuple):
    """The part that does not."""

    scatter: Scatter
    model: Model
    spread: Spread
    gains: tuple[Gains, Array] | None  # for a prior given by its covariance

    def newton(self, slope: Array, offset: Array) -> tuple[Array, Array]:
        """From `loc + offset`: the step to the mean, and twice the objective there less the misfit
        here."""
        spread, prior = self.spread.trimmed(), self.model.prior
        if not isinstance(prior, Covariance):
            gradient, energy = prior.gradient(offset)
            whitened = spread.project((slope - gradient)[None])
            return spread.colour(whitened)[0], energy - jnp.sum(whitened * whitened)
        assert self.gains is not None
        (cov, retained, hessian, _), hessian_root = self.gains
        rows = self.scatter.rows / self.model.noise
        whitened = spread.project(slope[None])
        explained = spread.colour(row_dot(dot(rows, offset), spread.project(rows))[None])[0]
        step = spread.colour(whitened)[0] - (offset - explained)
        energy = norm(dot(hessian_root, offset)) ** 2 - norm(whitened) ** 2
        energy += 2 * dot(slope, offset - explained)
        smooth_step = dot(cov, slope) - dot(retained, offset)
        smooth_energy = dot(offset, dot(hessian, offset))
        smooth_energy += dot(slope, dot(retained, offset) - smooth_step)
        step, energy = lax.stop_gradient((step, energy))
        return with_derivative(step, smooth_step), with_derivative(energy, smooth_energy)

    @property
    def resolved(self) -> Array:
        """Whether the spread can be trusted."""
        prior = self.model.prior
        if self.gains is None or not isinstance(prior, Covariance):
            return self.spread.resolved
        # One rounding of the prior's matrix changes the variances by this share at most.
        gain = largest_gain(self.gains[1] * jnp.sqrt(jnp.abs(jnp.diag(prior.matrix)))[None])
        return self.spread.resolved & (roundoff(gain) * gain**2 < ACCEPTED_ERROR)

    def log_normaliser(self, fit_intercept: bool) -> Array:
        """The log evidence of a y that `loc` fits exactly."""
        scatter, log_noise = self.scatter, jnp.log(self.model.noise) + LOG_ROOT_2PI
        total = self.spread.log_volume if self.gains is None else self.gains[0].log_volume
        total += scatter.log_weights.value / 2 - scatter.row_count.value * log_noise
        if fit_intercept:
            total += log_noise - jnp.log(jnp.where(scatter.has_rows, scatter.weight.value, 1)) / 2
        return total


def system_of(scatter: Scatter, model: Model, spread: Spread) -> System:
    """Prepare for many responses."""
    if isinstance(model.prior, Covariance) and isinstance(spread, Dense):
        return System(scatter, model, spread, gains_of(scatter, model.noise, model.prior, spread))
    return System(scatter, model, spread, None)


def _estimate(
    system: System,
    residual_sums: ResidualSums,
    mean: Array,
    loc: Array,
    status: Array,
    fit_intercept: bool,
) -> Estimate:
    scatter = system.scatter
    step, energy = system.newton(residual_sums.slope, lax.stop_gradient(mean - loc))
    mean = with_derivative(mean, mean + step)
    intercept = residual_sums.level.value - dot(scatter.mean.value, mean)
    log_evidence = system.log_normaliser(fit_intercept) - (residual_sums.misfit.value + energy) / 2
    trusted = system.resolved & jnp.isfinite(log_evidence) | ~scatter.has_rows
    status = jnp.maximum(status, status_of(trusted))
    log_evidence = jnp.where(system.spread.diverges, jnp.inf, log_evidence)
    log_evidence = jnp.where(scatter.has_rows, log_evidence, 0)
    valid = is_valid(status)
    mean, intercept, log_evidence = (blanked(x, valid) for x in (mean, intercept, log_evidence))
    return Estimate(mean, intercept, status.astype(jnp.int32), log_evidence, residual_sums)


def _anchored(mean: Array, loc: Array, valid: Array) -> tuple[Array, Array]:
    """The mean, moving only with `loc`, and `loc`; zeros if the dataset is not valid."""
    loc = jnp.broadcast_to(jnp.where(valid, loc, 0), mean.shape)
    return with_derivative(jnp.where(valid, lax.stop_gradient(mean), 0), loc), loc


def estimate_from_fit(
    system: System,
    block: Block,
    y: Array,
    loc: Array,
    coef: Array,
    status: Array,
    fit_intercept: bool,
) -> Estimate:
    """Complete the MAP estimate of one block of rows."""
    valid, noise = is_valid(status), system.model.noise
    mean, loc = _anchored(coef, loc, valid)
    y, level = centre(jnp.where(valid & (block.weights > 0), y, 0), block.weights, fit_intercept)
    residual = (y - dot(block.rows, mean)) / noise
    slope = row_dot(residual, block.rows) / noise
    residual_sums = ResidualSums(level, slope, Pair.of(jnp.sum(residual * residual)))
    return _estimate(system, residual_sums, mean, loc, status, fit_intercept)


class Arrival(NamedTuple):
    """The rows of an update, and the scatter before them."""

    before: Scatter
    block: Block
    rows: Array  # the block's, and one for the move of their mean


class _Objective(NamedTuple):
    """The data's term, old rows and new, around the old mean and in units of the noise."""

    slope: Array
    upper: Array
    tangent: Array
    rows: Array
    residual: Array

    def at(self, move: Array) -> tuple[Array, Array]:
        """The slope at `mean + move`, and how far the misfit there is above the old rows' here."""
        image, residual = dot(self.upper, move), self.residual - dot(self.rows, move)
        bend = dot(self.tangent, move)
        slope = self.slope + (row_dot(residual, self.rows) - row_dot(image, self.upper)) - bend
        squares = jnp.sum(image * image) + jnp.sum(residual * residual)
        return slope, squares + dot(move, bend - 2 * self.slope)


def _is_accurate(system: System, residual_sums: ResidualSums, mean: Array, step: Array) -> Array:
    """Whether the step that is left, and the slope's rounding, which no step shows, are small."""
    assert isinstance(system.spread, Dense)
    lengths = length(system.scatter.rows, 0) / system.model.noise
    residual = jnp.sqrt(jnp.abs(residual_sums.misfit.value))
    gain = largest_gain(lengths[:, None] * system.spread.inverse.root)
    error = norm(lengths * step) + roundoff(mean) * gain**2 * residual
    return ratio(error, jnp.maximum(norm(lengths * mean), NEAR_ZERO * residual)) <= ACCEPTED_ERROR


def estimate_from_update(
    system: System, arrival: Arrival, y: Array, loc: Array, old: Estimate, fit_intercept: bool
) -> Estimate:
    """Move an estimate by some more rows. `system` already has them."""
    before, block, noise = arrival.before, arrival.block, system.model.noise
    assert before.tangent is not None
    present = block.weights > 0
    valid = is_valid(old.status) & block.valid
    valid &= jnp.all(jnp.isfinite(y) | ~present)
    start, loc = _anchored(old.mean, loc, valid)
    y, level = centre(jnp.where(valid & present, y, 0), block.weights, fit_intercept)
    if fit_intercept:
        y, level = pool(old.residual_sums.level, before.weight.value, y, level, block.weights.sum())
    objective = _Objective(
        old.residual_sums.slope,
        before.rows / noise,
        before.tangent / noise / noise,
        arrival.rows / noise,
        (y - dot(arrival.rows, start)) / noise,
    )

    standing, still, origin, prior_mean = lax.stop_gradient((system, objective, start, loc))

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        mean = state[0] + state[1]
        return mean, standing.newton(still.at(mean - origin)[0], mean - prior_mean)[0]

    mean, step = fori_loop(_NEWTON_STEPS + 1, improve, (origin, jnp.zeros_like(origin)))
    finite = jnp.isfinite(mean).all()
    mean = jnp.where(present.any() & finite, mean, origin)
    slope, added = objective.at(mean - origin)
    residual_sums = ResidualSums(level, slope, old.residual_sums.misfit.plus(added))
    accurate = finite & _is_accurate(standing, lax.stop_gradient(residual_sums), mean, step)
    status = status_of(
        accurate & present.any(),
        valid,
        jnp.where(present.any(), Status.ILL_CONDITIONED.value, old.status),
    )
    return _estimate(system, residual_sums, with_derivative(mean, loc), loc, status, fit_intercept)
