"""From the terms that a solver finds, to the evidence and to what is known of σ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmap._data.problem import LeftOut
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, ratio, square_root
from jaxmap._linalg.products import roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR, EVIDENCE_ERROR, EVIDENCE_SHARE
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise

# Rounding the inputs moves the rows' fit by up to this many roundings of its terms.
INPUT_ROUNDINGS = 4


class Terms(NamedTuple):
    """The terms of one dataset's evidence. Under an unknown noise, they are those at noise 1."""

    log_normaliser: Array  # the log evidence of a y that `loc` fits exactly
    energy: Array  # twice the objective at the mean
    error: Array  # of the energy
    freedom: Array  # the rows, less the flat directions that they settle
    rows: Array
    size: Array  # the length of y and of the terms of its fit, with nothing centred

    def including(self, left_out: LeftOut | None, noise: Array) -> "Terms":
        """Convert the terms of whitened rows into those of the rows that were given."""
        if left_out is None:
            return self
        more = left_out.log_weights / 2 - left_out.rows * (jnp.log(noise) + LOG_ROOT_2PI)
        return self._replace(
            log_normaliser=self.log_normaliser + more,
            freedom=self.freedom + left_out.rows,
            rows=self.rows + left_out.rows,
            size=jnp.maximum(self.size, left_out.y_length) * (left_out.rounding / roundoff(more)),
        )


class NoiseEstimate(NamedTuple):
    """What one dataset's posterior says of σ."""

    scale: Array
    dof: Array
    rows: Array
    # These are None for a known noise.
    residual_scale: Array | None = None  # by this dataset's rows alone; 0 if they fit perfectly
    freedom: Array | None = None
    least_scale: Array | None = None  # for tests: what a perfect fit's rounding may pass for

    @property
    def tested_scale(self) -> Array:
        """The factor on a test's standard error: σ if that was learnt and is finite, or else 1."""
        if self.least_scale is None:
            return jnp.ones_like(self.scale)
        return jnp.where(jnp.isfinite(self.scale), jnp.maximum(self.scale, self.least_scale), 1)

    def draw(self, key: Array, count: int, dtype: DTypeLike) -> Array:
        """Draw σ, or 1 if it is known. One for each normal draw makes that Student's t."""
        if self.freedom is None:
            return jnp.ones(count, self.scale.dtype)
        finite = (self.dof > 0) & jnp.isfinite(self.dof)
        half = jnp.where(finite, self.dof, 2) / 2
        gammas = jax.random.gamma(key, half.astype(dtype), (count,), dtype).astype(half.dtype)
        levels = jnp.where(finite, jnp.sqrt(half / gammas), 1)
        return jnp.where(jnp.isnan(self.scale), 0, self.scale) * levels

    def scaled(self, at_noise_1: Array) -> Array:
        """Multiply standard deviations by σ, if it was learnt. The batch axes come first."""
        if self.freedom is None:
            return at_noise_1
        scale = jnp.expand_dims(self.scale, range(self.scale.ndim, at_noise_1.ndim))
        finite = jnp.isfinite(at_noise_1) & jnp.isfinite(scale)
        product = jnp.where(finite, at_noise_1, 0) * jnp.where(finite, scale, 0)
        return jnp.where(finite | (at_noise_1 == 0), product, lax.stop_gradient(at_noise_1 + scale))


def concluded(
    terms: Terms, given: Array, prior: UnknownNoise | None, dtype: Any
) -> tuple[Array, NoiseEstimate, Array]:
    """Return the log evidence, the noise, and whether rounding leaves both within the promise."""
    energy, freedom = terms.energy, terms.freedom
    if prior is None:
        log_evidence, error = terms.log_normaliser - energy / 2, terms.error / 2
        noise = NoiseEstimate(
            given + jnp.zeros_like(energy), jnp.full_like(energy, jnp.inf), terms.rows
        )
        accurate = jnp.isfinite(log_evidence.astype(dtype))
    else:
        prior = UnknownNoise(
            *(jnp.where(prior._is_valid(), x, 1) for x in (prior.scale, prior.dof))
        )
        log_evidence = terms.log_normaliser + prior._log_evidence(energy, freedom)
        scale, moved = (
            prior._scale_after(energy, freedom),
            INPUT_ROUNDINGS * roundoff(dtype) * lax.stop_gradient(terms.size),
        )
        perfect = (energy <= moved**2) | (freedom == 0)
        own = jnp.where(perfect, 0, square_root(ratio(energy, freedom)))
        noise = NoiseEstimate(
            scale, prior.dof + freedom, terms.rows, own, freedom, jnp.where(perfect, moved, 0)
        )
        # Of a perfect fit's noise, all that can be said is that it is below the rounding.
        error = jnp.where(perfect & (terms.error <= moved**2), 0, terms.error / scale**2 / 2)
        # An update needs the energy, so the caller's floats must hold it.
        accurate = jnp.isfinite(energy.astype(dtype)) & (
            perfect | (energy > float(jnp.finfo(dtype).tiny))
        )
        accurate &= error <= ACCEPTED_ERROR * noise.dof
    allowed = jnp.maximum(EVIDENCE_ERROR, EVIDENCE_SHARE * jnp.abs(log_evidence)) / 2
    return jnp.where(terms.rows > 0, log_evidence, 0), noise, accurate & (error <= allowed)
