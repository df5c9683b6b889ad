"""All of one dataset's posterior that does not depend on y."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.problem import Options
from jaxmap._linalg import augmented
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, square_root
from jaxmap._linalg.products import dot, norm, row_dot
from jaxmap._model.accuracy import EVIDENCE_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._posterior.covariance import Dense, Spread, factorise
from jaxmap._posterior.design import Design, Scatter, matrix_of, scatter_of
from jaxmap._posterior.gains import Gains, gains_of
from jaxmap._posterior.model import Covariance, Precision, PreparedModel, model_stage
from jaxmap._posterior.rules import with_derivative


class System(NamedTuple):
    """The design, the prior, and the covariance that they give."""

    scatter: Scatter
    model: PreparedModel
    spread: Spread
    gains: tuple[Gains, Array] | None  # for a prior given by its covariance

    def newton(self, slope: Array, offset: Array, firmly: bool = False) -> tuple[Array, Array]:
        """The step from `loc + offset` to the mean, and what to add to the misfit for the energy.

        The energy is twice the objective at the mean. `slope` is minus the data term's gradient.
        """
        spread, prior = self.spread.trimmed(firmly), self.model.prior
        if not isinstance(prior, Covariance):
            gradient, energy = prior.gradient(offset)
            whitened = spread.project((slope - gradient)[None])
            return spread.colour(whitened)[0], energy - jnp.sum(whitened * whitened)
        assert self.gains is not None and isinstance(spread, Dense) and spread.whitened is not None
        # What rounding has put outside the prior's range is taken back first.
        standard = dot(prior.inverse_root, offset)
        stray, rows = offset - dot(prior.root, standard), self.scatter.rows / self.model.noise
        bend = row_dot(dot(rows, stray), rows)
        whitened = spread.project((slope + bend)[None]) - row_dot(standard, spread.whitened)[None]
        step = spread.colour(whitened)[0] - stray
        energy = dot(standard, standard) - jnp.sum(whitened**2) + dot(stray, 2 * slope + bend)
        cov, retained, hessian, _ = self.gains[0]
        smooth_step = dot(cov, slope) - dot(retained, offset)
        smooth_energy = dot(offset, dot(hessian, offset))
        smooth_energy += dot(slope, dot(retained, offset) - smooth_step)
        return with_derivative(step, smooth_step), with_derivative(energy, smooth_energy)

    @property
    def resolved(self) -> Array:
        """Whether the spread and the volume can be trusted."""
        resolved, prior = self.spread.resolved, self.model.prior
        if self.gains is not None and isinstance(prior, Covariance):
            return resolved & (norm(dot(self.gains[1], prior.error_root)) ** 2 < EVIDENCE_ERROR / 3)
        return resolved & prior.clear if isinstance(prior, Precision) else resolved

    @property
    def std(self) -> Array:
        """Each coefficient's standard deviation."""
        std, unbounded = self.spread.marginals()
        if self.gains is not None:
            std = square_root(with_derivative(std * std, jnp.diag(self.gains[0].cov)))
        return jnp.where(unbounded, jnp.inf, std)

    def log_normaliser(self, fit_intercept: bool) -> Array:
        """The log evidence of a y that `loc` fits exactly."""
        scatter, log_noise = self.scatter, jnp.log(self.model.noise) + LOG_ROOT_2PI
        total = self.spread.log_volume if self.gains is None else self.gains[0].log_volume
        total += scatter.log_weights.value / 2 - scatter.row_count.value * log_noise
        if fit_intercept:
            total += log_noise - jnp.log(jnp.where(scatter.has_rows, scatter.weight.value, 1)) / 2
        return total


def _layout(design: Design, penalty: Penalty) -> tuple[int, int, bool]:
    n, p = matrix_of(design).shape[-2:]
    return n, p, bool(penalty.scales) and augmented.is_wide(n, p)


def width_of(design: Design, penalty: Penalty) -> int:
    """The number of columns in the root of the covariance."""
    n, p, wide = _layout(design, penalty)
    return p + (2 * n + 1) * wide


def system_stages(design: Design, penalty: Penalty, options: Options) -> list[Stage]:
    """The stages that take a design and a decomposed penalty to a `System`."""
    n, p, wide = _layout(design, penalty)

    def summarise(_: None, design: Design) -> Scatter:
        scatter = scatter_of(design, options.fit_intercept)
        return scatter if wide else scatter.squared()

    def complete(scatter: Scatter, model: PreparedModel) -> System:
        spread, gains = factorise(scatter, model), None
        if isinstance(model.prior, Covariance) and isinstance(spread, Dense):
            gains = gains_of(scatter, model.noise, model.prior, spread)
        return System(scatter, model, spread, gains)

    return [
        Stage(summarise, design, 3 * n * p),
        model_stage(penalty, options, complete, 4 * p * (n if wide else p)),
    ]
