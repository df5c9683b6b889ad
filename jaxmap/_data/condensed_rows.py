"""The n correlated rows of an X that many ρ share, as 2p + 4 independent ones that they share too.

With `κ = (1 + ρ) / (1 - ρ)`, the misfit under `ρ^|i - j|` is κ times the squared half differences
of neighbouring residuals, plus 1 / κ times their squared half sums, plus half the squares of the
two ends. So ρ enters the weights alone, and each of the two long groups of rows is projected once
onto the p directions that it spans. Nothing here is differentiable.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.stages import count
from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.problem import LeftOut
from jaxmap._data.rows import typical_row
from jaxmap._linalg import lapack
from jaxmap._linalg.products import apply, norm, power_of_two, roundoff, row_dot, row_dot_error
from jaxmap._model.model import Correlation

# Fewer ρ for each X would hardly repay its two QR factorisations.
_FEWEST_RHOS = 16


def repays(X: Array, weights: Array | None, correlation: Correlation | None) -> bool:
    """Whether to condense this batch. Weights would spoil the sum above."""
    (n, p), rank = X.shape[-2:], X.ndim - 2
    shared = count((X, correlation), rank) >= _FEWEST_RHOS * count(X, rank)
    return isinstance(correlation, Autocorrelation) and weights is None and shared and n > 2 * p + 4


class Condensed(NamedTuple):
    """The rows are the mean half sum, the two ends, p for each group, and one for the rest of y."""

    X: Array
    bases: tuple[Array, Array]  # of the half differences, and of the centred half sums
    lift: float | None
    shift: Array | None  # as in `Whitening`

    def weights(self, rho: Array) -> Array:
        """The rows' weights at this ρ, which are NaN unless it is valid."""
        (pairs, p), kappa = self.bases[0].shape, _kappa(rho)
        rest = jnp.concatenate(
            [jnp.full(p, kappa), jnp.full(p, 1 / kappa), jnp.ones_like(rho)[None]]
        )
        ends = jnp.full(2, 0.5, rho.dtype)
        return jnp.concatenate([(pairs / kappa)[None], ends, rest / (self.lift or 1) ** 2])

    def response(self, y: Array, rho: Array, rounding: float) -> tuple[Array, LeftOut]:
        """Condense a y that has this relative error, to which projecting adds its own."""
        unit, root = power_of_two(jnp.abs(y).max()), jnp.sqrt(_kappa(rho))
        mean, groups = _groups(y := y / unit)
        inside = [row_dot(group, basis) for group, basis in zip(groups, self.bases, strict=True)]
        outside = [
            norm(group - apply(basis, part))
            for group, basis, part in zip(groups, self.bases, inside, strict=True)
        ]
        rest = jnp.hypot(outside[0] * root, outside[1] / root)
        innovation = (1 - rho) * (1 + rho)
        left_out = LeftOut(
            jnp.full_like(rho, len(y) - len(self.X)),
            (1 - len(y)) * jnp.log(innovation) - jnp.log(self.weights(rho)).sum(),
            unit * norm(y) / jnp.sqrt(innovation),
            jnp.full_like(rho, max(rounding, row_dot_error(y))),
        )
        return unit * _stacked(y, mean, [*inside, rest[None]], self.lift), left_out


def condensed(X: Array, fit_intercept: bool) -> Condensed:
    """Condense one design. The result is not finite unless X is."""
    lift = shift = None
    if fit_intercept:
        # A projected row has 0 in the intercept's column, where a solver takes it to have 1. Made
        # this much longer and lighter, it has less than a rounding there.
        lift, shift = 1 / roundoff(X), typical_row(X, None)
        X = X - shift[None]
    mean, groups = _groups(X)
    bases, triangles = zip(*map(lapack.qr, groups), strict=True)
    rows = _stacked(X, mean, [*triangles, jnp.zeros_like(X[:1])], lift)
    return Condensed(rows, bases, lift, shift)


def _kappa(rho: Array) -> Array:
    return jnp.where(jnp.abs(rho) < 1, (1 + rho) / (1 - rho), jnp.nan)


def _groups(rows: Array) -> tuple[Array, list[Array]]:
    """Return the mean half sum, then the half differences and the half sums about that mean."""
    halves = (rows - rows[:1]) / 2
    sums = halves[1:] + halves[:-1]
    mean = sums.mean(0)
    return rows[0] + mean, [(rows[1:] - rows[:-1]) / 2, sums - mean[None]]


def _stacked(rows: Array, mean: Array, projected: list[Array], lift: float | None) -> Array:
    rest = jnp.concatenate(projected)
    rest = rest if lift is None else mean[None] + lift * rest
    return jnp.concatenate([mean[None], rows[:1], rows[-1:], rest])
