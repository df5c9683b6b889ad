"""A user's covariance or precision, which may be singular: validity, root and pseudo-inverse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import keeping_its_rule, when
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, roundoff

# An exactly singular matrix gets computed eigenvalues up to this many roundings of its largest.
_EIGENVALUE_ROUNDINGS = 4


class Spectrum(NamedTuple):
    """What solvers need of a positive semidefinite matrix M."""

    root: Array  # M = root rootᵀ
    inverse: Array  # not finite if M is singular
    condition: Array
    valid: Array


class _Eigensystem(NamedTuple):
    """`M = S Q diag(values) Qᵀ S`, where S is `diag(scale)`."""

    values: Array
    vectors: Array
    scale: Array


def symmetrised(matrix: Array) -> Array:
    """The symmetric part, which is all that a quadratic form sees."""
    return matrix / 2 + matrix.mT / 2


def _rounding_level(values: Array) -> Array:
    """`p ε ‖M‖`."""
    return len(values) * 2 * roundoff(values) * jnp.max(jnp.abs(values))


def _decompose(matrix: Array) -> tuple[_Eigensystem, Array]:
    """The eigensystem, and whether the matrix is symmetric and semidefinite up to rounding."""
    finite = jnp.isfinite(matrix).all()
    matrix = jnp.where(finite, matrix, 0)
    symmetric = symmetrised(matrix)

    def scaled_by(scale: Array) -> _Eigensystem:
        values, vectors = lapack.eigh(symmetric / scale[:, None] / scale[None])
        return _Eigensystem(values, vectors, scale)

    def semidefinite(system: _Eigensystem) -> Array:
        return system.values[0] >= -_rounding_level(system.values)

    # A unit diagonal makes the result free of each feature's units. But it magnifies rounding in
    # a row that should be zero, so a matrix that fails is judged again as it stands.
    diagonal = jnp.diag(symmetric)
    system = scaled_by(jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1)))
    doubtful = ~semidefinite(system) | jnp.any((diagonal <= 0) & (symmetric != 0).any(0))
    system = when(doubtful, lambda _: scaled_by(jnp.ones_like(diagonal)), system)
    asymmetry = jnp.max(jnp.abs(matrix - symmetric))
    allowed = _rounding_level(jnp.abs(symmetric).sum(0))
    return system, finite & semidefinite(system) & (asymmetry <= allowed)


def spectrum(matrix: Array) -> Spectrum:
    """Decompose one matrix, which must carry no derivative."""
    (values, vectors, scale), valid = _decompose(matrix)
    resolved = values > _EIGENVALUE_ROUNDINGS * roundoff(values) * values[-1]
    values = jnp.where(resolved & valid, values, 0)
    root = jnp.where(jnp.diag(matrix) > 0, scale, 0)[:, None] * vectors * jnp.sqrt(values)[None]
    inverse_root = vectors / scale[:, None] * lax.rsqrt(values)[None]
    return Spectrum(root, dot(inverse_root, inverse_root.T), values[-1] / values[0], valid)


class PseudoInverse(NamedTuple):
    """A matrix's inverse and determinant on its range; NaN if it is not semidefinite."""

    inverse: Array
    log_determinant: Array
    null_projector: Array
    rank: Array


@jax.custom_jvp
def pseudo_inverse(matrix: Array) -> PseudoInverse:
    """Invert one matrix on its range, differentiably even at repeated eigenvalues."""
    (values, vectors, scale), valid = _decompose(matrix)
    kept = values > _rounding_level(values)
    safe = jnp.where(kept, values, 1)
    # Undoing the scaling leaves a basis of the null space that is no longer orthonormal.
    null = jnp.where(kept[None], 0, vectors / scale[:, None])
    lower = lapack.damped_root(null, kept)
    basis = lapack.solve_lower(lower, null.T)
    null_projector = dot(basis.T, basis)
    inverse_root = jnp.where(kept[None], vectors / scale[:, None] * lax.rsqrt(safe)[None], 0)
    inverse_root -= dot(null_projector, inverse_root)
    log_determinant = jnp.sum(
        jnp.log(safe) + 2 * jnp.log(scale) + 2 * jnp.log(jnp.abs(jnp.diag(lower)))
    )
    return PseudoInverse(
        dot(inverse_root, inverse_root.T),
        jnp.where(valid, log_determinant, jnp.nan),
        null_projector,
        jnp.sum(kept, dtype=matrix.dtype),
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
    )
