"""One design in coordinates that make the Hessian of independent rows the identity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options
from jaxmap._data.rows import present_rows, shifted
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, roundoff, row_dot
from jaxmap._model.priors.penalty import Penalty
from jaxmap.core.derivatives import inverse_root

# A contrast depends on the others if this many roundings for each could account for what it adds.
_ROUNDINGS = 8


class Basis(NamedTuple):
    """The coordinates. One that the rows and the prior leave open is zero throughout."""

    X: Array  # less any shift
    weights: Array
    Z: Array
    to_coef: Array  # and last, to the intercept
    prior: Array  # its part of the Hessian
    freedom: Array  # the rows, less the flat directions that they settle
    sigma: Array
    # For a wide design: the prior's scales over σ, and a basis of what the rows see of those.
    wide: tuple[Array, Array] | None

    def along(self, contrasts: Array | None) -> Array:
        """Return some contrasts, or for None each coefficient, as rows in these coordinates."""
        if contrasts is None:
            return self.to_coef[:-1]
        return dot(contrasts, self.to_coef[: contrasts.shape[1]])

    def turned(self, axes: Array) -> "Basis":
        """Return the coordinates along these orthonormal axes."""
        prior = row_dot(axes, dot(self.prior, axes))
        return self._replace(Z=dot(self.Z, axes), to_coef=dot(self.to_coef, axes), prior=prior)

    def unseen(self, contrasts: Array | None, jointly: bool) -> Array | float:
        """Return the variances, or the covariance, that the prior has outside these coordinates."""
        if self.wide is None:
            return 0.0
        scale, seen = self.wide
        if contrasts is None:
            return scale**2 * jnp.maximum(1 - jnp.sum(seen**2, 1), 0)
        rest = contrasts[:, : len(scale)] * scale[None]
        rest -= dot(dot(rest, seen), seen.T)
        return dot(rest, rest.T) if jointly else jnp.sum(rest**2, 1)


def _independent_columns(X: Array, penalty: Penalty) -> tuple[Array, Array, tuple | None]:
    """Return the map to the coefficients from ones that are flat or standard normal, and which."""
    (n, p), (axes, flat) = X.shape, penalty.independent(X.shape[1])
    if axes.ndim == 2 or p <= 2 * n:
        return axes if axes.ndim == 2 else jnp.diag(axes), flat, None
    # The rows see at most n directions of each kind.
    scale = jnp.where(flat, 0, axes)
    seen = lapack.qr(lax.stop_gradient(X * scale[None]).T)[0]
    flattest = jnp.argsort(~(flat & X.any(0)))[:n]
    chosen = jax.nn.one_hot(flattest, p, dtype=X.dtype).T * flat[:, None].astype(X.dtype)
    axes = jnp.concatenate([scale[:, None] * seen, chosen], 1)
    return axes, jnp.arange(2 * n) >= n, (scale / penalty.noise, seen)


def basis_of(options: Options, X: Array, weights: Array | None, penalty: Penalty) -> Basis:
    """Find the coordinates of one design under a decomposed Gaussian prior."""
    X, weights, _ = present_rows(X, weights)
    X, shift = shifted(X, weights, options.fit_intercept)
    valid = penalty.valid()
    axes, flat, wide = _independent_columns(X, penalty)
    axes, sigma = jnp.where(valid, axes, 0), jnp.where(valid, penalty.noise, 1)
    Z = dot(X, axes)
    if options.fit_intercept:
        Z, flat = jnp.pad(Z, ((0, 0), (0, 1)), constant_values=1), jnp.append(flat, True)
    prior = jnp.diag(jnp.where(flat, 0, sigma * sigma))
    whole = jnp.eye(len(flat), dtype=Z.dtype)
    # With no digits to spare, a second pass restores those that the first loses.
    for _ in range(1 + (Z.dtype == options.dtype)):
        root, pivots = inverse_root(row_dot(weights[:, None] * Z, Z) + prior)
        Z, prior, whole = dot(Z, root), row_dot(root, dot(prior, root)), dot(whole, root)
    settled = jnp.sum(pivots > 0, dtype=X.dtype) - jnp.sum(~flat, dtype=X.dtype)
    freedom = jnp.maximum(jnp.sum(weights > 0, dtype=X.dtype) - jnp.maximum(settled, 0), 0)
    to_coef = dot(axes, whole[: axes.shape[1]])
    to_intercept = 0 * whole[-1] if shift is None else whole[-1] - dot(shift, to_coef)
    return Basis(X, weights, Z, jnp.vstack([to_coef, to_intercept]), prior, freedom, sigma, wide)


def independent_contrasts(cov: Array) -> tuple[Array, Array]:
    """Return the `inverse_root` of some contrasts' covariance, less those that add nothing."""
    return inverse_root(cov, _ROUNDINGS * len(cov) * roundoff(cov) * jnp.diag(cov))
