"""A root of an inverse, `S Sᵀ = A⁻¹` for `A = ZᵀZ + RᵀR`, by Cholesky's method in passes.

    S = I;   repeat   B = (Z S)ᵀ(Z S) + (R S)ᵀ(R S),   S = S · (B's inverse root)

One pass squares the condition number. Each later one sees the rows as the last has whitened them,
so together they keep the digits of QR (this is Cholesky QR), and only products touch Z.

This is the one place that judges rank. A column that a pass cannot tell from those before it waits
for the next. It is *weak* for good once what is left of it is under the rounding of the rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import reciprocal
from jaxmap._linalg.elimination import eliminate
from jaxmap._linalg.products import dot, norm, roundoff, row_dot, row_dot_error
from jaxmap._runtime.control import when, while_loop

# A pass resolves a pivot that is this many times the error of the products.
_RESOLVED_PIVOT = 8
# A pass whose columns grow by no more than this, in their squares, has lost no digit of note.
_HARMLESS_GROWTH = 16
# Each pass takes about half a float's digits off the condition number, so few matrices need four.
_MOST_PASSES = 8


class Inverse(NamedTuple):
    """The upper triangle S, with a column for each direction."""

    columns: Array  # a weak one is a null vector, as long as a direction that is just resolved
    weak: Array

    @property
    def root(self) -> Array:
        """S, with zeros in the weak columns."""
        return jnp.where(self.weak[None], 0, self.columns)

    @property
    def log_determinant(self) -> Array:
        """The log-determinant of A, as far as that is resolved."""
        return -2 * jnp.log(jnp.abs(jnp.diag(self.columns))).sum()


class Resolution(NamedTuple):
    """How finely to factorise."""

    least: float  # a direction is weak if it leaves under this share of the columns' lengths
    spare: float = 0.0  # an error that the caller could not see, since its own floats are shorter
    by_qr: bool = False  # start from Householder's QR, so that `ZᵀZ` is never formed


class Stiffness(NamedTuple):
    """The prior's part of A: `diag(ridge²) + rowsᵀ rows + remainder`, with a tiny remainder."""

    ridge: Array
    rows: Array | None = None
    remainder: Array | None = None

    def between(self, S: Array | None) -> Array:
        """`Sᵀ (this matrix) S`, where None stands for the identity."""
        if S is None:
            gram = jnp.diag(self.ridge * self.ridge)
        else:
            gram = row_dot(self.ridge[:, None] * S, self.ridge[:, None] * S)
        if self.rows is not None:
            gram += row_dot(*[self.rows if S is None else dot(self.rows, S)] * 2)
        if self.remainder is not None:
            gram += self.remainder if S is None else dot(S.T, dot(self.remainder, S))
        return gram


def by_passes(rows: Array, prior: Stiffness, floor: Array, resolution: Resolution) -> Inverse:
    """Invert A, whose diagonal is about 1. This has no derivative.

    A direction s is weak if `‖A^½ s‖` is under `‖floor · s‖`.
    """
    rows, prior, floor = lax.stop_gradient((rows, prior, floor))
    rounding, p = _RESOLVED_PIVOT * row_dot_error(rows), len(floor)
    harmless = max(_HARMLESS_GROWTH, resolution.spare / rounding)

    def whitened(S: Array) -> Array:
        return row_dot(*[dot(rows, S)] * 2) + prior.between(S)

    def one_pass(state: tuple) -> tuple:
        S, gram, _, _, passes = state
        unit = reciprocal(jnp.sqrt(jnp.maximum(jnp.diag(gram), 0)))
        hidden = jnp.where(unit > 0, unit * norm(floor[:, None] * S, 0), 1) ** 2
        turn, kept = eliminate(gram * unit[:, None] * unit[None], rounding + hidden)
        growth, unit = jnp.sum(turn * turn, 0), jnp.where(unit > 0, unit, 1)
        S = dot(S, unit[:, None] * turn / jnp.where(kept, 1, unit)[None])
        # The elimination adds up what each column hides, though much of that may cancel.
        assumed, actual = dot(hidden, turn**2), (unit * norm(floor[:, None] * S, 0)) ** 2
        is_weak = (jnp.maximum(rounding * growth, assumed / 2) <= actual) | (jnp.diag(gram) <= 0)
        is_final = jnp.where(kept, growth <= harmless, is_weak)
        again = ~is_final.all() & jnp.isfinite(growth).all()
        return S, when(again, lambda _: whitened(S), gram), ~(kept & is_final), again, passes + 1

    if resolution.by_qr:
        stacked = rows if prior.rows is None else jnp.concatenate([rows, prior.rows])
        lower = lapack.damped_root(stacked, jnp.hypot(prior.ridge, roundoff(rows) ** 0.5))
        start = lapack.solve_lower(lower, jnp.eye(p, dtype=rows.dtype)).T
        gram = whitened(start)
    else:
        start, gram = jnp.eye(p, dtype=rows.dtype), row_dot(rows, rows) + prior.between(None)
    first = start, gram, jnp.zeros(p, bool), jnp.bool_(True), jnp.int32(0)
    S, _, weak, *_ = while_loop(lambda x: x[3] & (x[4] < _MOST_PASSES), one_pass, first)
    return Inverse(S / jnp.where(weak, norm(floor[:, None] * S, 0), 1)[None], weak)
