"""A root F of `A⁻¹ = F Fᵀ`, from rows with `rowsᵀ rows = A`, even if A is singular."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxmap._batching.control import when
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import length, ratio
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._posterior.rules import with_rule
from jaxmap._posterior.triangles import triangle_and_inverse

# QR moves a unit column by about one rounding. A singular value counts as resolved while that is
# under this share of it, which keeps the variance along it right to 1e-2.
_RESOLVED_SHARE = 3e-3
# An update's step is off by the rounding of the stored rows, times the square of their gain.
_LARGEST_FEEDBACK = 1e-2

_svd = lapack.looping_on_cpu(lambda matrix: tuple(jnp.linalg.svd(matrix)))


class Inverse(NamedTuple):
    """The root F, a column for each direction. A coefficient that A does not see has zeros."""

    columns: Array
    log_determinant: Array  # of A, without the unbounded directions and the unseen coefficients
    weak: Array  # the directions that rounding hides
    unbounded: Array  # those among them along which nothing bounds the variance
    slack: Array  # how far rounding alone may carry each coefficient along those
    shaky: Array  # the directions along which an update's step would magnify the stored rounding


def stored_roundoff(rows: Array, dtype: Any) -> float:
    """Return the relative error of a matrix that is stored in two floats of the caller's dtype."""
    return max(roundoff(rows), roundoff(dtype) ** 2)


def _largest_gain(matrix: Array) -> Array:
    """Estimate the 2-norm by one power iteration, from the longest row."""
    row = matrix[jnp.argmax(norm(matrix, 1))]
    image = dot(matrix, ratio(row, norm(row)))
    return norm(row_dot(ratio(image, norm(image)), matrix))


def _invert(rows: Array, dtype: Any, proper: Array, blur: Array, unseen: Array) -> Inverse:
    given, least = roundoff(dtype), stored_roundoff(rows, dtype) / _RESOLVED_SHARE
    # A column is measured in units so large that its blur is not resolved.
    own_lengths = length(rows, 0)
    lengths = jnp.maximum(own_lengths, blur / least)
    upper, columns = triangle_and_inverse(rows / lengths[None])

    def reveal_rank(_: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, values, directions = _svd(upper)
        weak = ~(values > least)
        values = jnp.where(weak & ~proper, 1, jnp.maximum(values, roundoff(rows) ** 2))
        return directions.T / values[None], values, weak

    columns, pivots, weak = when(
        ~(_largest_gain(columns) * least < 1),
        reveal_rank,
        (columns, jnp.diag(upper), jnp.zeros(len(upper), bool)),
    )
    log_determinant = 2 * jnp.sum(jnp.log(pivots) + jnp.log(lengths))
    unit = jnp.where(unseen, 0, 1 / lengths)
    gains = norm((own_lengths / lengths)[:, None] * columns, 0)
    shaky = gains**2 * least * _RESOLVED_SHARE > _LARGEST_FEEDBACK
    columns = unit[:, None] * columns
    return Inverse(columns, log_determinant, weak, weak & ~proper, unit * given**0.5, shaky)


def _corrected(inverse: Inverse, remainder: Array) -> Inverse:
    """Invert `A + remainder`, which is nearly the identity once F has whitened it."""
    root = jnp.where(inverse.weak[None], 0, inverse.columns)
    identity = jnp.eye(len(root), dtype=root.dtype)
    lower = lapack.cholesky(identity + dot(root.T, dot(remainder, root)))
    definite = jnp.isfinite(lower).all()
    lower = jnp.where(definite, lower, identity)
    return inverse._replace(
        columns=lapack.solve_lower(lower, inverse.columns.T).T,
        log_determinant=inverse.log_determinant + 2 * jnp.log(jnp.diag(lower)).sum(),
        weak=inverse.weak.at[-1].set(inverse.weak[-1] | ~definite),
    )


def _change(inverse: Inverse, _: tuple, tangents: tuple) -> Inverse:
    """`Fᵀ A F = I` fixes the symmetric part of `F⁻¹ dF`, and keeping F triangular the rest."""
    root = jnp.where(inverse.unbounded[None], 0, inverse.columns)
    change = dot(root.T, dot(tangents[1], root))
    turn = (jnp.triu(change) + jnp.triu(change, 1)) / 2
    no_change = zero_from_primal(inverse)
    return no_change._replace(columns=-dot(root, turn), log_determinant=jnp.trace(change))


# An inverse, given the derivatives that it has as a function of A.
_following = with_rule(lambda inverse, gram: inverse, _change)


def invert(
    rows: Array,
    gram: Array,
    dtype: Any,
    proper: Array | bool = True,
    unseen: Array | bool = False,
    remainder: Array | None = None,
    blur: Array | float = 0.0,
) -> Inverse:
    """Invert `gram`, which gives the derivatives, by way of `rows`, which give the values.

    `proper` says that it is known to be positive definite. Each `unseen` coefficient is left out,
    and must have a row of its own that holds a single 1. `remainder` is `gram - rowsᵀ rows`.
    A direction is not resolved if changing each column by a length of its `blur` could undo it.
    """
    rows, blur = lax.stop_gradient((rows, blur))
    inverse = _invert(rows, dtype, *map(jnp.asarray, (proper, blur, unseen)))
    if remainder is not None:
        inverse = _corrected(inverse, lax.stop_gradient(remainder))
    return _following(inverse, gram)
