"""A user's covariance or precision, which may be singular: its validity, rank and roots."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import reciprocal
from jaxmap._linalg.products import dot, roundoff
from jaxmap._runtime.control import keeping_its_rule, when

# Rounding a singular matrix gives it eigenvalues up to this many roundings of its largest.
_ROUNDINGS = 4
# The rank is in doubt if an eigenvalue lies above the first many roundings of the decomposition,
# and yet under the second many times the cutoff.
_DOUBTFUL = 16, 1.5
# Float32 entries leave an eigenvalue within this many times float64's usual error only if it is 0.
_SHORT_MARGIN = 16
# The range ends sharply if every eigenvalue in it is this many times the cutoff.
_SHARP = 1000
# An error of this share of the least eigenvalue in the range matters to nothing.
_RANGE_SHARE = 1e-9


class Spectrum(NamedTuple):
    """`M = S Q diag(values) Qᵀ S`, where S is `diag(scale)`."""

    values: Array
    vectors: Array
    scale: Array
    seen: Array  # where M's diagonal is not 0
    cutoff: Array  # an eigenvalue up to this is rounding alone
    clear: Array  # whether the rank is beyond doubt
    valid: Array
    is_single: Array  # whether float32 holds M's entries

    def _root(self, values: Array) -> Array:
        return jnp.where(self.seen, self.scale, 0)[:, None] * self.vectors * jnp.sqrt(values)[None]

    @property
    def kept(self) -> Array:
        """The eigenvalues that count toward the rank."""
        return self.values > self.cutoff

    @property
    def root(self) -> Array:
        """A matrix R for which `R Rᵀ` is M on its range."""
        return self._root(jnp.where(self.kept, self.values, 0))

    @property
    def positive(self) -> Array:
        """The eigenvalues above 0, even those that the rounding of M's entries has made."""
        is_short = self.is_single & (self.values.dtype == jnp.float64)
        least = jnp.where(is_short, _SHORT_MARGIN, 1) * self._noise
        return jnp.where(self.values > least, self.values, 0)

    @property
    def whole_root(self) -> Array:
        """A root with every `positive` eigenvalue, for an answer on M as it was given."""
        return self._root(self.positive)

    @property
    def whole_axes(self) -> Array:
        """The transposed inverse of `whole_root`, where that has one."""
        return self.vectors / self.scale[:, None] * reciprocal(jnp.sqrt(self.positive))[None]

    def faint_part(self, pull: Array) -> Array:
        """The part of a gradient along the eigenvalues that are too small to divide by."""
        faint = self.values <= roundoff(self.values) ** 0.5 * self.values[-1]
        along = jnp.where(faint, dot(pull * self.scale, self.vectors), 0)
        return dot(self.vectors, along) / self.scale

    @property
    def error_root(self) -> Array:
        """A root of the part of M that `whole_root` may miss."""
        # Short entries leave an eigenvalue this near 0 only if it is 0. All that is then in doubt
        # is the angle between the range and the rest, which a share of each bounds.
        inside, noise = self.positive > 0, self._noise
        least = jnp.where(inside, self.values, self.values[-1]).min()
        is_exact = self.is_single & (self.values[0] >= -noise) & ~inside.all()
        lean = jnp.where(is_exact, jnp.maximum(_RANGE_SHARE * least * reciprocal(noise), 1), 1)
        errors = jnp.maximum(-self.values, 0) + noise / 2
        return self._root(errors * jnp.where(inside, lean, 1 / lean))

    @property
    def _noise(self) -> Array:
        return (2 + len(self.values) ** 0.5) * roundoff(self.values) * self.values[-1]

    @property
    def axes(self) -> Array:
        """Columns that M makes orthonormal where they are `kept`, and that span its null space."""
        values = jnp.where(self.kept, self.values, 1)
        return self.vectors / self.scale[:, None] * lax.rsqrt(values)[None]

    @property
    def null_root(self) -> Array:
        """The lower root of the Gram matrix of the null `axes`, with ones for the others."""
        return lapack.damped_root(jnp.where(self.kept[None], 0, self.axes), self.kept)

    @property
    def range_error(self) -> Array:
        """The relative error of the least eigenvalue that is `kept`."""
        return self._noise / jnp.where(self.kept, self.values, jnp.inf).min()

    @property
    def inverse_error(self) -> Array:
        """The relative error of `axes axesᵀ` as the inverse of M."""
        return jnp.where(self.kept.all(), self.range_error, jnp.inf)


def symmetrised(matrix: Array) -> Array:
    """The symmetric part, which is all that a quadratic form sees."""
    return matrix / 2 + matrix.mT / 2


def spectrum(matrix: Array) -> Spectrum:
    """Decompose one matrix, which must carry no derivative."""
    finite, p = jnp.isfinite(matrix).all(), len(matrix)
    matrix = jnp.where(finite, matrix, 0)
    symmetric, u = symmetrised(matrix), roundoff(matrix)
    # The entries' own digits set the rank, so it is the same in whatever dtype they come.
    single = jnp.all(lax.reduce_precision(matrix, 8, 23) == matrix)
    entry_error = jnp.where(single, 2.0**-24, u).astype(matrix.dtype)

    def scaled_by(scale: Array) -> tuple[Array, ...]:
        return *lapack.eigh(symmetric / scale[:, None] / scale[None]), scale

    def semidefinite(values: Array) -> Array:
        return values[0] >= -2 * p * entry_error * jnp.abs(values).max()

    # A unit diagonal makes the result free of each feature's units. But it magnifies rounding in
    # a row that should be zero, so a matrix that fails is judged again as it stands.
    seen = jnp.diag(symmetric) > 0
    system = scaled_by(jnp.sqrt(jnp.where(seen, jnp.diag(symmetric), 1)))
    doubtful = ~semidefinite(system[0]) | jnp.any(~seen & (symmetric != 0).any(0))
    values, vectors, scale = when(doubtful, lambda _: scaled_by(jnp.ones_like(system[2])), system)
    asymmetry = jnp.abs(matrix - symmetric).max()
    valid = finite & semidefinite(values)
    valid &= asymmetry <= 2 * p * entry_error * jnp.abs(symmetric).sum(0).max()

    # A matrix that is singular to the last digit was not rounded: its small eigenvalues are real.
    noise = 2 * p * u * values[-1]
    exact = (values[0] >= -noise) & (jnp.sum(values <= noise) > jnp.sum(~seen))
    rounding = jnp.where(exact, 0, _ROUNDINGS * entry_error * values[-1])
    cutoff = jnp.maximum(jnp.maximum(noise, rounding), -2 * values[0])
    least = jnp.maximum(jnp.maximum(_DOUBTFUL[0] * u * values[-1], rounding), -2 * values[0])
    clear = ~jnp.any((values > least) & (values <= _DOUBTFUL[1] * cutoff))
    return Spectrum(jnp.where(valid, values, 0), vectors, scale, seen, cutoff, clear, valid, single)


class PseudoInverse(NamedTuple):
    """A matrix's inverse and determinant on its range; NaN if it is not semidefinite."""

    inverse: Array
    log_determinant: Array
    null_projector: Array
    rank: Array
    floor: Array  # the variance that rounding may hide outside the range; 0 if that ends sharply


@jax.custom_jvp
def pseudo_inverse(matrix: Array) -> PseudoInverse:
    """Invert one matrix on its range, differentiably even at repeated eigenvalues."""
    found = spectrum(matrix)
    kept, lower = found.kept, found.null_root
    basis = lapack.solve_lower(lower, jnp.where(kept[None], 0, found.axes).T)
    null_projector = dot(basis.T, basis)
    inverse_root = jnp.where(kept[None], found.axes, 0)
    inverse_root -= dot(null_projector, inverse_root)
    logs = jnp.log(jnp.where(kept, found.values, 1)) + 2 * jnp.log(found.scale)
    log_determinant = jnp.sum(logs + 2 * jnp.log(jnp.abs(jnp.diag(lower))))
    sharp = jnp.all(~kept | (found.values > _SHARP * found.cutoff))
    return PseudoInverse(
        dot(inverse_root, inverse_root.T),
        jnp.where(found.valid, log_determinant, jnp.nan),
        null_projector,
        jnp.sum(kept, dtype=matrix.dtype),
        jnp.where(sharp, 0, found.cutoff * found.scale.max() ** 2),
    )


@pseudo_inverse.defjvp
def _pseudo_inverse_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[PseudoInverse, PseudoInverse]:
    """Golub and Pereyra's formulas, for changes that keep the rank."""
    result = keeping_its_rule(pseudo_inverse)(*primals)
    change = symmetrised(*tangents)
    rotation = dot(result.inverse, dot(change, result.null_projector))
    leak = dot(result.inverse, rotation)
    return result, PseudoInverse(
        leak + leak.T - dot(result.inverse, dot(change, result.inverse)),
        jnp.sum(result.inverse * change),
        -rotation - rotation.T,
        jnp.zeros_like(result.rank),
        jnp.zeros_like(result.floor),
    )
