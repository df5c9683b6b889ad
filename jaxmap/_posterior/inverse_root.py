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
# under this share of it, which keeps the spread along it right to 1e-2.
_RESOLVED_SHARE = 3e-3
# An update's step is off by the rounding of the stored rows, times the square of their gain.
_LARGEST_FEEDBACK = 1e-2

_svd = lapack.looping_on_cpu(lambda matrix: tuple(jnp.linalg.svd(matrix)))


class Inverse(NamedTuple):
    """F, one column a direction. Its rows are zero for the coefficients that A does not see."""

    columns: Array
    log_determinant: Array  # of A, without the unbounded directions and the unseen coefficients
    unit: Array  # makes the diagonal of A 1; and is 0 for an unseen coefficient
    weak: Array  # the directions that rounding hides
    unbounded: Array  # those among them along which nothing bounds the spread
    slack: Array  # a unit row that has no more than this along those has it from rounding
    shaky: Array  # the directions along which an update's step would magnify the stored rounding

    @property
    def root(self) -> Array:
        """F, without the unbounded directions."""
        return jnp.where(self.unbounded[None], 0, self.columns)

    @property
    def resolved_root(self) -> Array:
        """F, without the weak directions."""
        return jnp.where(self.weak[None], 0, self.columns)


def _largest_gain(matrix: Array) -> Array:
    """About the 2-norm: one power iteration, from the longest row."""
    row = matrix[jnp.argmax(norm(matrix, 1))]
    image = dot(matrix, ratio(row, norm(row)))
    return norm(row_dot(ratio(image, norm(image)), matrix))


def _invert(rows: Array, dtype: Any, proper: Array, flat: Array, unseen: Array) -> Inverse:
    lengths = length(rows, 0)
    upper, columns = triangle_and_inverse(rows / lengths[None])
    # Rows are stored in two of the caller's floats, and with no prior, what the inputs' own
    # rounding has made is no direction.
    given = roundoff(dtype)
    resolved = max(roundoff(rows), given**2) / _RESOLVED_SHARE
    least = jnp.where(flat, max(resolved, given), resolved).astype(rows.dtype)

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
    slack = jnp.asarray(given**0.5, rows.dtype)
    shaky = norm(columns, 0) ** 2 * resolved * _RESOLVED_SHARE > _LARGEST_FEEDBACK
    columns = unit[:, None] * columns
    return Inverse(columns, log_determinant, unit, weak, weak & ~proper, slack, shaky)


def _corrected(inverse: Inverse, remainder: Array) -> Inverse:
    """The inverse of `A + remainder`: whitened by F, that is nearly the identity."""
    root = inverse.resolved_root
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
    root = inverse.root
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
    flat: Array | bool = False,
) -> Inverse:
    """Invert `gram`, which gives the derivatives, by way of `rows`, which give the values.

    `proper` says that it is known to be positive definite, and `flat` that it has no prior. Each
    `unseen` coefficient is left out, and must have a row of its own that holds a single 1.
    `remainder` is `gram - rowsᵀ rows`.
    """
    inverse = _invert(lax.stop_gradient(rows), dtype, *map(jnp.asarray, (proper, flat, unseen)))
    if remainder is not None:
        inverse = _corrected(inverse, lax.stop_gradient(remainder))
    return _following(inverse, gram)
