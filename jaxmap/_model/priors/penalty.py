"""The noise and a prior's scales or matrix, in the terms that solvers and derivatives ask for.

Times σ², the prior's part of the objective is `½ dᵀ ridge d + Σ slope |d|`, with `d = coef - loc`.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import over, reciprocal, times
from jaxmap._linalg.products import dot
from jaxmap._linalg.semidefinite import Spectrum
from jaxmap._model.likelihoods.gaussian import is_noise


class Structure(Protocol):
    """A `Box` on a penalty's factors, a `Grouping` of them, or an `Opaque` prior in their place."""

    def unbounded_part(self, step: Array) -> Array:
        """The part of a step that no constraint would ever stop."""


class Penalty(NamedTuple):
    """The noise and the prior's factors, or None for those that it lacks.

    The methods that take p are for one dataset.
    """

    noise: Array
    gaussian_scale: Array | None = None
    laplace_scale: Array | None = None
    cov: Array | None = None
    precision: Array | None = None
    spectrum: Spectrum | None = None
    other: Structure | None = None

    @property
    def scales(self) -> list[Array]:
        """The scales that are given."""
        return [s for s in (self.gaussian_scale, self.laplace_scale) if s is not None]

    @property
    def is_sparse(self) -> bool:
        """Whether there is a kink at `loc`."""
        return self.laplace_scale is not None

    @property
    def has_matrix(self) -> bool:
        """Whether the Gaussian factor is given by a covariance or a precision."""
        return self.cov is not None or self.precision is not None

    def valid(self) -> Array:
        """Whether one dataset's noise and factors describe a distribution."""
        valid = is_noise(self.noise)
        for scale in self.scales:
            valid &= (scale >= 0).all()
        return valid if self.spectrum is None else valid & self.spectrum.valid

    def pinned(self, p: int) -> Array:
        """Which coefficients a zero scale holds at `loc`."""
        pinned = jnp.zeros(p, bool)
        for scale in self.scales:
            pinned |= scale == 0
        return pinned

    def independent(self, p: int) -> tuple[Array, Array]:
        """A Gaussian prior as `loc + T v`: T or its diagonal, and which of v are flat."""
        if self.spectrum is None:
            assert self.gaussian_scale is not None
            flat = jnp.broadcast_to(jnp.isposinf(self.gaussian_scale), p)
            return jnp.where(flat, 1, self.gaussian_scale), flat
        # The spectrum is a constant, so the matrix's first derivative is put back.
        if self.precision is None:
            root, axes, matrix = self.spectrum.whole_root, self.spectrum.whole_axes, self.cov
            flat, share = jnp.zeros(p, bool), 0.5
        else:
            root, flat, matrix, share = (
                self.spectrum.axes,
                ~self.spectrum.kept,
                self.precision,
                -0.5,
            )
            axes = jnp.where(flat[None], 0, root)
        assert matrix is not None
        root, axes = root.astype(matrix.dtype), axes.astype(matrix.dtype)
        change = jnp.where(self.spectrum.valid, matrix - lax.stop_gradient(matrix), 0)
        return root + share * dot(root, dot(axes.T, dot(change, axes))), flat

    def ridge(self, p: int) -> Array:
        """σ² times the precision of the Gaussian factor: a diagonal or a matrix."""
        if self.precision is not None:
            return self.precision * self.noise * self.noise
        if self.spectrum is not None:
            inverse = dot(self.spectrum.axes, self.spectrum.axes.T).astype(self.noise.dtype)
            return inverse * self.noise * self.noise
        if self.gaussian_scale is None:
            return jnp.zeros(p, self.noise.dtype)
        return jnp.broadcast_to((self.noise * reciprocal(self.gaussian_scale)) ** 2, p)

    def slope(self, p: int) -> Array:
        """σ² over the scale of the Laplace factor."""
        if self.laplace_scale is None:
            return jnp.zeros(p, self.noise.dtype)
        return jnp.broadcast_to(self.noise * reciprocal(self.laplace_scale) * self.noise, p)

    def on_active_set(self, signs: Array, positive: bool) -> "Penalty":
        """The Gaussian factor, pinning each coefficient that a kink or bound holds at `loc`."""
        if self.laplace_scale is None:
            return self
        held = (self.laplace_scale == 0) | (
            (signs == 0) & ((self.laplace_scale < jnp.inf) | positive)
        )
        scale = jnp.inf if self.gaussian_scale is None else self.gaussian_scale
        return Penalty(self.noise, jnp.where(held, 0, scale).astype(signs.dtype))

    def in_units_of(self, sigma: Array) -> "Penalty":
        """One dataset's penalty, for the prior with its scale multiplied by σ."""
        slopes = None if self.laplace_scale is None else self.laplace_scale / sigma
        return self._replace(noise=self.noise / sigma, laplace_scale=slopes)

    def flat_part(self, step: Array, positive: bool) -> Array:
        """The part of a step that the prior would let go on for ever."""
        if self.precision is not None and self.spectrum is not None:
            _, vectors, scale, *_ = self.spectrum
            along = jnp.where(self.spectrum.kept, 0, dot(step * scale, vectors))
            step = dot(vectors, along) / scale
        else:
            flat = ((step > 0) | (not positive)) & bool(self.scales)
            for scale in self.scales:
                flat &= jnp.isposinf(scale)
            step = jnp.where(flat, step, 0)
        return step if self.other is None else self.other.unbounded_part(step)

    def widened(self, factors: Array) -> "Penalty":
        """A penalty with the same fit as the prior has with these factors on its scale."""
        if self.laplace_scale is None:
            # Less noise does as well as a wider prior, and leaves the prior's arrays shared.
            return self._replace(noise=over(self.noise, factors))
        return self._replace(laplace_scale=times(self.laplace_scale, factors[..., None]))
