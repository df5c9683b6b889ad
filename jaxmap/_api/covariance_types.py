"""A covariance type: a step after the fit, which replaces a posterior's covariance.

The posterior then keeps the prior and the one row that would give it that covariance. So its
standard errors, tests, intervals, predictions and their derivatives need no code of their own.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from jaxmap._api.posterior_result import Memory, Posterior, refactorised
from jaxmap._batching.stages import vmap_batch_axes
from jaxmap._data.problem import Options
from jaxmap._eager.program import program
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, roundoff
from jaxmap._linalg.semidefinite import pseudo_inverse
from jaxmap._model.model import Data, Model, Noise
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._posterior.design import Rows
from jaxmap._posterior.noise import NoiseEstimate


@dataclass(frozen=True, eq=False)
class CovarianceType:
    """A way to estimate the covariance. Its fields are arrays that declare their axes."""

    def _covariance(self, data: Data, mean: Array, intercept: Array) -> tuple[Array, Array]:
        """One dataset's covariance, with the intercept last, and its degrees of freedom."""
        raise NotImplementedError


@program(static=1)
def with_covariance(
    options: Options, kind: CovarianceType, data: Data, belief: Posterior
) -> Posterior:
    """The posterior with the covariance of this type. `kind` and `data` are aligned."""

    def of_one(arguments: tuple) -> tuple:
        kind, data, mean, intercept, noise = arguments
        joint, dof = kind._covariance(data, mean, intercept)
        cov, across, variance = joint[:-1, :-1], joint[:-1, -1], joint[-1, -1]
        # At this row the fit is independent of the coefficients.
        row = -dot(pseudo_inverse(cov).inverse, across)
        left = jnp.maximum(variance + dot(row, across), roundoff(row) * variance)
        weight = noise**2 / left if options.fit_intercept else jnp.zeros_like(left)
        return Rows(row[None], weight[None]), cov, intercept + dot(row, mean), dof

    old, scale = belief._memory, belief.noise_scale
    arguments = kind, data, belief.mean, belief.intercept, scale
    design, cov, level, dof = vmap_batch_axes(of_one, scale.ndim)(arguments)
    model = Model(Gaussian(belief.mean, cov=cov), old.model.likelihood, Noise(scale))
    parts, sums = refactorised(options, design, model), old.sums._replace(level=Pair.of(level))
    noise = NoiseEstimate(scale, dof, old.noise.rows)
    memory = Memory(old.remainder, sums, noise, parts.std, parts.factor, design, model)
    return replace(belief, status=jnp.maximum(belief.status, parts.status), _memory=memory)
