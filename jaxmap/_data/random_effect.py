"""Rows that share a random effect: their covariance is `σ² (W⁻¹ + λ K)`, with `λ = τ² / σ²`."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.problem import LeftOut
from jaxmap._data.rows import by_row, present_rows, present_weights, typical_row
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.products import apply, roundoff, row_dot
from jaxmap._linalg.semidefinite import symmetrised
from jaxmap._model.fields import FINITE, ROWS, array
from jaxmap._model.model import Correlation, Precisions
from jaxmap._model.row_groups import NO_LABEL, group_places, row_groups
from jaxmap._runtime.pytree import pytree

# K's entries may each be off by float32's rounding, which moves an eigenvalue by √n times this.
_ENTRY_ERROR = 2.0**-21


@pytree
@dataclass(frozen=True, eq=False, kw_only=True)
class RandomEffect(Correlation):
    """A random term in y beside the noise, whose size τ is estimated for each dataset by REML.

    Give one of the two. Tests count the uncertainty of τ.

    Attributes:
        groups: `(..., n)`, labels of any kind. Each group of rows has an intercept from `N(0, τ²)`.
        cov: `(..., n, n)`, positive semidefinite, such as a kinship matrix. The rows' effects are
            `N(0, τ² cov)`.
    """

    groups: Any = row_groups("random_effect.groups")
    cov: Any = array(ROWS, ROWS, default=None, name="random_effect.cov", rule=FINITE)
    _ratio: Any = array(default=None, name="random_effect.ratio")  # λ, once it is found

    # The coordinate is the logarithm of 1 + λ times the largest eigenvalue, or a bound on that.
    _span: ClassVar = 0.0, 20.0
    _follows_time: ClassVar = False
    _is_log_ratio: ClassVar = True
    _at_edge: ClassVar = (
        "The search for the size of its random effect seems to have ended at the edge of its "
        "range, as when y is constant within groups. The noise is then taken to be about a "
        "millionth of the effect, and a test between groups is that of their means."
    )

    @staticmethod
    def _of(given: Any) -> "RandomEffect | None":
        """The option `random_effect`, checked."""
        if not isinstance(given, RandomEffect | None):
            raise TypeError(
                "random_effect must be jaxmap.RandomEffect(groups=labels), "
                f"RandomEffect(cov=matrix) or None, but is a {type(given).__name__}."
            )
        if given is not None and (given.groups is None) == (given.cov is None):
            raise TypeError("Give a RandomEffect one of groups and cov.")
        return given

    @property
    def _is_given(self) -> bool:
        return self._ratio is not None

    @property
    def _parameter(self) -> Array | None:
        return self._ratio

    def _at(self, parameter: Array | None) -> "RandomEffect":
        return replace(self, _ratio=parameter)

    def _parameters(self, coordinates: Array, weights: Array | None) -> Array:
        if self.cov is None:
            largest = _grouped(self.groups, weights, coordinates.dtype).eigenvalues.max()
        else:
            largest = jnp.abs(_weighted(self.cov, weights)[0]).sum(1).max()
        return jnp.expm1(coordinates) / lax.stop_gradient(jnp.where(largest > 0, largest, 1))

    def _prepared(self, weights: Array | None, dtype: Any) -> Correlation:
        if self.cov is None:
            return _Diagonalised(_grouped(self.groups, weights, dtype), self._ratio)
        return _Diagonalised(_rotated(self.cov, weights), self._ratio)

    def _whitened(self, X: Array, weights: Array | None, fit_intercept: bool) -> tuple[Array, Any]:
        return self._prepared(weights, X.dtype)._whitened(X, weights, fit_intercept)


class _Groups(NamedTuple):
    """Each group has the place of one of its rows, or of none that matters."""

    places: Array
    weights: Array
    eigenvalues: Array  # each group's total weight, in its place
    valid: Array

    def means(self, rows: Array) -> Array:
        shares = ratio(self.weights, self.eigenvalues[self.places])
        return jnp.zeros_like(rows).at[self.places].add(by_row(shares, rows))

    def blocks(self, rows: Array) -> list[Array]:
        means = self.means(rows)
        within = by_row(square_root(self.weights), rows - means[self.places])
        return [within, by_row(square_root(self.eigenvalues), means)]

    def whitening(self, variances: Array) -> tuple[Array, Any]:
        """The new rows' weights, and the function that makes them."""
        gains = jnp.sqrt(variances[self.places])

        def whiten(rows: Array) -> Array:
            means = self.means(rows)[self.places]
            return means + by_row(gains, rows - means)

        return self.weights / gains**2, whiten


class _Rotation(NamedTuple):
    """The eigenvectors of `√W K √W`, times `√W`. Those of absent rows are zeros."""

    vectors: Array
    weights: Array
    eigenvalues: Array
    valid: Array

    def blocks(self, rows: Array) -> list[Array]:
        return [apply(self.vectors.T, rows) if rows.ndim == 1 else row_dot(self.vectors, rows)]

    def whitening(self, variances: Array) -> tuple[Array, Any]:
        # Divided by what becomes of a column of ones, the rows keep that column for an intercept.
        ones, least = self.vectors.sum(0), (roundoff(variances) * self.weights.sum()) ** 0.5
        divisor = jnp.where(jnp.abs(ones) > least, ones, jnp.where(least > 0, least, 1))

        def whiten(rows: Array) -> Array:
            level = typical_row(rows, self.weights)[None]
            return level + by_row(1 / divisor, self.blocks(rows - level)[0])

        return jnp.where(self.vectors.any(0), divisor**2 / variances, 0), whiten


def _grouped(labels: Array, weights: Array | None, dtype: Any) -> _Groups:
    weights, valid = present_weights(jnp.ones(len(labels), dtype) if weights is None else weights)
    valid &= jnp.all((labels != NO_LABEL) | (weights == 0))
    places = group_places(labels)
    return _Groups(places, weights, jnp.zeros_like(weights).at[places].add(weights), valid)


def _weighted(cov: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return `√W K √W`, or zeros if that is not finite; the weights; and whether all is valid."""
    weights, valid = present_weights(jnp.ones_like(cov[0]) if weights is None else weights)
    sizes = square_root(weights)[:, None] * square_root(weights)[None]
    matrix = jnp.where(sizes > 0, cov, 0) * sizes
    valid &= jnp.isfinite(matrix).all()
    return jnp.where(valid, matrix, 0), weights, valid


@jax.custom_jvp
def _constant(matrix: Array) -> Array:
    return matrix


@_constant.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "Under RandomEffect(cov=...), jaxmap has no derivative in that matrix or in sample_weight. "
        "Wrap them in jax.lax.stop_gradient."
    )


def _rotated(cov: Array, weights: Array | None) -> _Rotation:
    matrix, weights, valid = _weighted(cov, weights)
    matrix = _constant(matrix)
    size = jnp.where(matrix.any(), jnp.abs(matrix).max(), 1)
    # Far below any other, the absent rows' eigenvalue keeps their vectors apart.
    absent = jnp.where(weights > 0, 0, -2 * len(matrix) * size)
    values, vectors = lapack.eigh(symmetrised(matrix) + jnp.diag(lax.stop_gradient(absent)))
    present = jnp.arange(len(values), dtype=np.int32) >= jnp.sum(weights == 0, dtype=np.int32)
    values, error = jnp.where(present, values, 0), _ENTRY_ERROR * math.sqrt(len(values))
    valid &= values.min() >= -error * values.max()
    valid &= jnp.abs(matrix - matrix.T).max() <= error * size
    vectors = jnp.where(present[None], square_root(weights)[:, None] * vectors, 0)
    return _Rotation(vectors, weights, jnp.maximum(values, 0), valid)


class _Whitening(NamedTuple):
    """As `autocorrelation.Whitening`, for rows that need not keep their places."""

    whiten: Any
    given: Array  # the weights before
    weights: Array
    log_weights: Array
    shift: Array | None

    def response(self, y: Array, rounding: float) -> tuple[Array, LeftOut]:
        valid = jnp.all(jnp.isfinite(y) | (self.given == 0))
        y, zero = jnp.where(valid & (self.given > 0), y, 0), jnp.zeros((), y.dtype)
        y_length = length(lax.stop_gradient(jnp.sqrt(self.given) * y), 0)
        left_out = LeftOut(zero, self.log_weights, y_length, zero + rounding)
        return jnp.where(valid, self.whiten(y), jnp.nan), left_out


@dataclass(frozen=True, eq=False)
class _Diagonalised(Correlation):
    """One dataset's random effect, in a basis in which the rows are independent for every λ."""

    basis: _Groups | _Rotation
    ratio: Any

    def _at(self, parameter: Array | None) -> Correlation:
        return replace(self, ratio=parameter)

    def _whitened(self, X: Array, weights: Array | None, fit_intercept: bool) -> tuple[Array, Any]:
        X, given, valid = present_rows(X, weights)
        shift = typical_row(X, given) if fit_intercept else None
        variances = 1 + self.ratio * self.basis.eigenvalues
        new, whiten = self.basis.whitening(variances)
        before, after = (jnp.log(jnp.where(x > 0, x, 1)).sum() for x in (given, new))
        new = jnp.where(valid & self.basis.valid, new, jnp.nan)
        whitening = _Whitening(whiten, given, new, before - after - jnp.log(variances).sum(), shift)
        return whiten(X if shift is None else X - shift[None]), whitening

    def _precisions(
        self, coordinates: Array, parameters: Array, weights: Array, has_gaps: bool
    ) -> Precisions:
        values = self.basis.eigenvalues[None]
        shares = 1 / (1 + parameters[:, None] * values)
        plain = [jnp.ones_like(parameters)] * isinstance(self.basis, _Groups)
        # Jeffreys's prior, for which a balanced design gives the tests of its analysis of variance.
        information = jnp.sum((values * shares) ** 2, 1) + roundoff(shares) ** 3
        # Once λ K swamps the noise in every row, a larger λ is the same model, so the prior fades.
        # At the rate of Jeffreys's for an unknown σ, tests would be too bold near there.
        unlike = _spread(values[0], shares, weights) / information + roundoff(np.float64)
        log_prior = jnp.log(information) / 2 + coordinates + jnp.log(unlike) / 4
        return Precisions(self.basis.blocks, [*plain, shares], jnp.log(shares).sum(1), log_prior)


def _spread(values: Array, shares: Array, weights: Array) -> Array:
    """At each λ, the sum of squares of `values · shares` about their mean over the rows present."""
    top = shares[:, jnp.argmax(values)][:, None]
    # Measured from the largest, they do not cancel where they are all but equal.
    gaps = jnp.where(values[None] > 0, (values.max() - values)[None] * shares * top, 0)
    rows, nonzero = (jnp.sum(x > 0, dtype=shares.dtype) for x in (weights, values))
    zeros, gap = jnp.maximum(rows - nonzero, 0), values.max() * top[:, 0]
    total = gaps.sum(1) + zeros * gap
    return jnp.maximum(jnp.sum(gaps**2, 1) + zeros * gap**2 - ratio(total**2, rows), 0)
