"""The posterior covariance of one dataset's coefficients, as a root: `C = F Fᵀ`.

A `Dense` spread holds F. A `Wide` one only applies it. Both leave out the directions in which the
spread is infinite, and say separately what reaches into those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import LOG_ROOT_2PI, length, ratio
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._posterior.design import Scatter
from jaxmap._posterior.inverse_root import Inverse, invert
from jaxmap._posterior.model import Covariance, Precision, PreparedModel
from jaxmap._posterior.rules import over_scale

# A wide spread takes a row's prior spread from itself. What rounding leaves of it, in units of the
# noise, adds its square to the variance, and so may be this large.
_LARGEST_LEFTOVER = 0.05


class Dense(NamedTuple):
    """A p × p root."""

    inverse: Inverse
    untouched: Array  # the flat coefficients of which no row has said anything
    flats: Array  # the flat directions that the rows settle
    log_volume: Array  # of `∫ exp(-δᵀA δ / 2) dδ`, times the prior's density at `loc`
    whitened: Array | None = None  # under a covariance, F in the units of the prior's root

    @property
    def resolved(self) -> Array:
        """Whether rounding hides no direction."""
        return ~self.inverse.weak.any()

    @property
    def diverges(self) -> Array:
        """Whether the rows mix flat coefficients that they cannot tell apart."""
        return self.inverse.unbounded.any()

    def trimmed(self, firmly: bool) -> "Dense":
        """Without the directions that rounding hides; and if `firmly`, the shaky ones."""
        columns = self.inverse.resolved_root
        columns = jnp.where(self.inverse.shaky[None], 0, columns) if firmly else columns
        return self._replace(inverse=self.inverse._replace(columns=columns))

    def project(self, X: Array) -> Array:
        """`X F`."""
        return dot(X, self.inverse.root)

    def colour(self, normals: Array) -> Array:
        """`normals Fᵀ`."""
        return dot(normals, self.inverse.root.T)

    def _escape(self, along: Array, size: Array) -> Array:
        """Keep the unbounded components of the rows that have more of them than rounding makes."""
        along = ratio(jnp.where(self.inverse.unbounded[None], along, 0), size[:, None])
        return jnp.where(norm(along, 1)[:, None] > self.inverse.slack, along, 0)

    def is_unbounded(self, X: Array) -> Array:
        """For each row x, whether `x · coef` has infinite spread."""
        along = self._escape(dot(X, self.inverse.columns), length(X * self.inverse.unit[None], 1))
        return along.any(1) | (self.untouched[None] & (X != 0)).any(1)

    def null_space(self) -> Array:
        """One row a coefficient: its components along the unbounded directions."""
        return self._escape(self.inverse.columns, self.inverse.unit)

    def marginals(self) -> tuple[Array, Array]:
        """The finite part of each coefficient's spread, and whether it has an infinite one."""
        return length(self.inverse.root, 1), self.null_space().any(1) | self.untouched


def _settled(flats: Array, untouched: Array, inverse: Inverse) -> Array:
    return jnp.maximum(
        flats - untouched.sum(dtype=flats.dtype) - inverse.unbounded.sum(dtype=flats.dtype), 0
    )


def _independent(
    rows: Array, gram: Array, scale: Array, unit: Array, model: PreparedModel
) -> Dense:
    """The spread under independent priors, from rows whose columns were multiplied by `unit`."""
    flat = jnp.isposinf(scale)
    untouched = flat & ~rows.any(0)
    ridge = jnp.where((unit == 0) | untouched, 1, over_scale(unit, scale))
    rows, gram = jnp.concatenate([rows, jnp.diag(ridge)]), gram + jnp.diag(ridge * ridge)
    inverse = invert(
        rows, gram, model.dtype, ~flat.any(), untouched, flat=(flat | (scale == 0)).all()
    )
    # A flat prior has density 1, and an untouched coefficient is not integrated at all.
    heights = jnp.log(jnp.where(flat, unit, ridge)) + jnp.where(flat, LOG_ROOT_2PI, 0)
    log_volume = jnp.where(untouched, 0, heights).sum() - inverse.log_determinant / 2
    inverse = inverse._replace(
        columns=unit[:, None] * inverse.columns, unit=lax.stop_gradient(unit) * inverse.unit
    )
    return Dense(
        inverse, untouched, _settled(flat.sum(dtype=unit.dtype), untouched, inverse), log_volume
    )


def _unit(scale: Array, lengths: Array) -> Array:
    """About each coefficient's spread given the others, in which units no square overflows."""
    unit = lax.stop_gradient(jnp.minimum(scale, 1 / lengths))
    return jnp.where(scale == 0, scale, jnp.where(jnp.isposinf(unit), 1, unit))


def _under_precision(scatter: Scatter, model: PreparedModel, prior: Precision) -> Dense:
    rows, gram = scatter.whitened(model.noise)
    gram += dot(prior.root, prior.root.T) + prior.remainder
    rows = jnp.concatenate([rows, prior.root.T])
    untouched = ~rows.any(0)
    rows = jnp.concatenate([rows, jnp.diag(untouched.astype(rows.dtype))])
    inverse = invert(rows, gram, model.dtype, prior.rank == len(gram), untouched, prior.remainder)
    constant = prior.log_density_at_loc + jnp.sum(~untouched, dtype=rows.dtype) * LOG_ROOT_2PI
    flats = _settled(len(gram) - prior.rank, untouched, inverse)
    return Dense(inverse, untouched, flats, constant - inverse.log_determinant / 2)


def _under_covariance(scatter: Scatter, model: PreparedModel, prior: Covariance) -> Dense:
    """With `coef = loc + root · v`, the prior of v is standard normal."""
    rows, gram = scatter.whitened(model.noise)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    gram = dot(prior.root.T, dot(gram, prior.root)) + identity
    inverse = invert(jnp.concatenate([dot(rows, prior.root), identity]), gram, model.dtype)
    coloured = inverse._replace(columns=dot(prior.root, inverse.columns))
    log_volume = -inverse.log_determinant / 2
    return Dense(
        coloured,
        jnp.zeros_like(inverse.weak),
        jnp.zeros_like(log_volume),
        log_volume,
        inverse.resolved_root,
    )


class Wide(NamedTuple):
    """The n + 1 flattest coefficients in a dense root, and the rest given those.

    The rest can be flat only if the posterior is improper. In units of their priors, they and the
    n noise terms are standard normal, but for the n combinations that the rows fix.
    """

    kept: Array
    kept_rows: Array
    inner: Dense
    scale: Array  # of the rest; 0 for the kept and the flat
    fixed: Array  # (p + n, n): an orthonormal basis of those combinations
    untouched: Array  # the flat among the rest
    log_volume: Array
    resolved: Array
    diverges: Array

    @property
    def flats(self) -> Array:
        """The flat directions that the rows settle."""
        return self.inner.flats

    def trimmed(self, firmly: bool) -> "Wide":
        """As `Dense.trimmed`."""
        return self._replace(inner=self.inner.trimmed(firmly))

    def _free_part(self, vectors: Array) -> Array:
        # The second pass removes what the first leaves through the basis's own rounding.
        for _ in range(2):
            vectors -= dot(row_dot(vectors.T, self.fixed), self.fixed.T)
        return vectors

    def project(self, X: Array) -> Array:
        """`X F`."""
        n, p = len(self.kept_rows), len(self.scale)
        free = self._free_part(jnp.pad(X * self.scale[None], ((0, 0), (0, n))))
        through_kept = self.inner.project(X[:, self.kept] + dot(free[:, p:], self.kept_rows))
        return jnp.concatenate([free, through_kept], 1)

    def colour(self, normals: Array) -> Array:
        """`normals Fᵀ`."""
        p, free_width = len(self.scale), len(self.fixed)
        kept = self.inner.colour(normals[:, free_width:])
        free = self._free_part(normals[:, :free_width].at[:, p:].add(dot(kept, self.kept_rows.T)))
        return (free[:, :p] * self.scale[None]).at[:, self.kept].add(kept)

    def is_unbounded(self, X: Array) -> Array:
        """For each row x, whether `x · coef` has infinite spread."""
        return self.inner.is_unbounded(X[:, self.kept]) | (self.untouched[None] & (X != 0)).any(1)

    def null_space(self) -> Array:
        """One row a coefficient: its components along the unbounded directions."""
        inner = self.inner.null_space()
        return jnp.zeros((len(self.scale), len(inner)), inner.dtype).at[self.kept].set(inner)

    def marginals(self) -> tuple[Array, Array]:
        """The finite part of each coefficient's spread, and whether it has an infinite one."""
        n, p = len(self.kept_rows), len(self.scale)
        leverage = jnp.sum(self.fixed[:p] ** 2, 1)
        # Leverages sum to n at most, so outside the n largest, 1 - leverage keeps its digits.
        sharp = lax.top_k(lax.stop_gradient(leverage).at[self.kept].set(jnp.inf), 2 * n + 1)[1]
        coupling = self.inner.project(row_dot(self.fixed[p:], self.kept_rows))
        share = 1 - leverage.at[sharp].set(0) + jnp.sum(dot(self.fixed[:p], coupling) ** 2, 1)
        exact = length(self.project(jax.nn.one_hot(sharp, p, dtype=share.dtype)), 1)
        unbounded = self.untouched.at[self.kept].set(self.inner.marginals()[1])
        return (self.scale * jnp.sqrt(share)).at[sharp].set(exact), unbounded


def _wide(scatter: Scatter, model: PreparedModel, scale: Array) -> Wide:
    rows = scatter.rows / model.noise
    lengths = lax.stop_gradient(length(rows, 0))
    flatness = jnp.where(lengths > 0, lengths * lax.stop_gradient(scale), 0)
    kept = lax.top_k(flatness, len(rows) + 1)[1]
    rest_scale = scale.at[kept].set(0)
    flat = jnp.isposinf(rest_scale)
    rest_scale = jnp.where(flat, 0, rest_scale)
    rest = rows * rest_scale[None]
    stacked = jnp.concatenate([rest.T, jnp.eye(len(rows), dtype=rows.dtype)])
    kernel = invert(stacked, row_dot(stacked, stacked), model.dtype)

    whitened = dot(kernel.columns.T, rows[:, kept])
    unit = _unit(scale[kept], length(whitened, 0))
    whitened *= unit[None]
    inner = _independent(whitened, row_dot(whitened, whitened), scale[kept], unit, model)
    diverges = inner.diverges | (flat & (lengths > 0)).any()
    leftover = roundoff(rows) * length(rest, 1).max()
    return Wide(
        kept,
        rows[:, kept],
        inner,
        rest_scale,
        dot(stacked, kernel.columns),
        flat,
        inner.log_volume - kernel.log_determinant / 2,
        inner.resolved & ~kernel.weak.any() & ~diverges & (leftover < _LARGEST_LEFTOVER),
        diverges,
    )


Spread = Dense | Wide


def factorise(scatter: Scatter, model: PreparedModel) -> Spread:
    """The posterior's spread, which does not depend on y or `loc`."""
    if isinstance(model.prior, Precision):
        return _under_precision(scatter, model, model.prior)
    if isinstance(model.prior, Covariance):
        return _under_covariance(scatter, model, model.prior)
    scale = jnp.broadcast_to(model.prior.scale, scatter.rows.shape[1])
    if scatter.is_wide:
        return _wide(scatter, model, scale)
    unit = _unit(scale, length(scatter.rows, 0) / model.noise)
    return _independent(*scatter.whitened(model.noise, unit), scale, unit, model)
