"""The noise and a Gaussian prior's spread, checked and factorised once for all later updates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import LOG_ROOT_2PI, ratio, reciprocal, square_root
from jaxmap._linalg.pairs import split
from jaxmap._linalg.products import dot, power_of_two, roundoff, row_dot
from jaxmap._linalg.semidefinite import pseudo_inverse, spectrum, symmetrised
from jaxmap._posterior.inverse import svd
from jaxmap._posterior.rules import over_scale, with_derivative, with_rule

# The SVD of an exactly singular root gives values up to this many roundings of the largest, for
# each column. True ones are far above that: they are square roots of resolved eigenvalues.
_SINGULAR_ROUNDINGS = 8


class Scales(NamedTuple):
    """Independent coefficients."""

    scale: Array

    def gradient(self, offset: Array) -> tuple[Array, Array]:
        """`P offset` and `offsetᵀ P offset`, where P is the precision."""
        whitened = over_scale(offset, self.scale)
        return over_scale(whitened, self.scale), jnp.sum(whitened * whitened)


class Precision(NamedTuple):
    """`P = root rootᵀ + remainder`. The root is constant, and the remainder tiny."""

    root: Array
    remainder: Array
    log_density_at_loc: Array
    proper: Array

    def gradient(self, offset: Array) -> tuple[Array, Array]:
        """`P offset` and `offsetᵀ P offset`, with little rounding in the null space."""
        whitened, rest = row_dot(offset, self.root), dot(self.remainder, offset)
        return dot(self.root, whitened) + rest, dot(whitened, whitened) + dot(offset, rest)


class Covariance(NamedTuple):
    """`matrix = root rootᵀ`. The root's derivatives are right for changes that keep the rank."""

    matrix: Array
    root: Array


class Model(NamedTuple):
    """The noise and the prior's spread; harmless stand-ins if they are not valid."""

    noise: Array
    prior: Scales | Precision | Covariance


def _precision(matrix: Array, root: Array) -> Precision:
    # The posterior magnifies the root's rounding by κ², so that is measured, with extra digits.
    given = lax.stop_gradient(matrix)
    size = power_of_two(jnp.sqrt(jnp.abs(jnp.diag(given))))[:, None]
    coarse, fine = split(root / size, 1.0)
    remainder = given / size / size.T - dot(coarse, coarse.T)
    remainder -= dot(coarse, fine.T) + dot(fine, (coarse + fine).T)
    _, log_determinant, _, rank = pseudo_inverse(matrix)
    return Precision(
        root,
        with_derivative(remainder * size * size.T, matrix),
        log_determinant / 2 - rank * LOG_ROOT_2PI,
        root.any(0).all(),
    )


def _root_change(root: Array, arguments: tuple, tangents: tuple) -> Array:
    """Solve `B dB + dB B = dΣ`. Unlike the eigenvectors' derivative, it divides by no gap."""
    _, vectors, values = arguments
    gains = reciprocal(values[:, None] + values[None])

    def solve(_: object, side: Array) -> Array:
        return dot(vectors, dot(gains * dot(vectors.T, dot(side, vectors)), vectors.T))

    def multiply(change: Array) -> Array:
        return dot(root, change) + dot(change, root)

    return lax.custom_linear_solve(multiply, tangents[0], solve, symmetric=True)


# The symmetric root of a matrix, from the root's own eigensystem.
_symmetric_root = with_rule(
    lambda matrix, vectors, values: dot(vectors * values[None], vectors.T), _root_change
)


def _covariance(matrix: Array, root: Array) -> Covariance:
    """Use the symmetric root of the correlations, so that draws move smoothly with the matrix."""
    size = square_root(jnp.maximum(jnp.diag(matrix), 0))[:, None]
    vectors, values, _ = svd(ratio(root, lax.stop_gradient(size)))
    least = _SINGULAR_ROUNDINGS * len(values) * roundoff(values) * values[0]
    correlations = ratio(ratio(matrix, size), size.T)
    symmetric = _symmetric_root(correlations, vectors, jnp.where(values > least, values, 0))
    return Covariance(matrix, size * symmetric)


def prepare_prior(
    scale: Array | None, cov: Array | None, precision: Array | None
) -> Scales | Precision | Covariance:
    """Factorise whichever is given. The fit reports an invalid one; here a stand-in replaces it."""
    if scale is not None:
        return Scales(jnp.where(scale >= 0, scale, 1))
    given = precision if cov is None else cov
    assert given is not None
    root, _, _, valid = spectrum(lax.stop_gradient(given))
    identity = jnp.eye(len(given), dtype=given.dtype)
    matrix, root = (jnp.where(valid, x, identity) for x in (symmetrised(given), root))
    return _precision(matrix, root) if cov is None else _covariance(matrix, root)
