"""The factor of `A = XᵀWX + diag(1 / scale²)`, which fits, posteriors and derivatives all use.

A tall design has a root S, with `S Sᵀ = A⁻¹`. A wide one has no p × p matrix. Only its n + 1
flattest columns K stay unknowns. The others R, which can be flat only if A is singular, are
integrated out into the n × n form:

    U Uᵀ = (I + √W X_R diag(scale_R²) X_Rᵀ √W)⁻¹,    S is the root for the rows Uᵀ √W X_K.

Where no column is much flatter than the rest, all are integrated out, and S is zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import length, ratio, reciprocal, square_root
from jaxmap._linalg.products import apply, norm, roundoff, row_dot, times_vector
from jaxmap._model.accuracy import BLUR_ROUNDINGS, CANCELLING
from jaxmap._runtime.control import alike, fori_loop, when
from jaxmap.core.passes import Inverse, Resolution, Stiffness, by_passes

# Keeping a column that is only this many times as flat as the others would save no digit.
_EVEN_FLATNESS = 4


class Rows(NamedTuple):
    """X about its mean row, and W. They stay apart, so that one X can serve many weights."""

    X: Array
    weights: Array | None = None
    mean: Array | None = None

    def weigh(self, values: Array) -> Array:
        """`W values`."""
        return values if self.weights is None else values * self.weights

    def unweigh(self, values: Array) -> Array:
        """`W⁻¹ values`, for values that are 0 in absent rows."""
        return values if self.weights is None else ratio(values, self.weights)

    def predict(self, coef: Array) -> Array:
        """`X coef`."""
        fitted = times_vector(self.X, coef)
        return fitted if self.mean is None else fitted - jnp.sum(self.mean * coef)

    def sum_rows(self, values: Array) -> Array:
        """`Xᵀ values`."""
        sums = row_dot(values, self.X)
        return sums if self.mean is None else sums - self.mean * values.sum()


class Roots(NamedTuple):
    """S and U, which solve `u / W + X x = f` and `Λ x - Xᵀu = g`, for the prior's precision Λ.

    That is a ridge fit with the weighted residual u as an unknown of its own, which keeps its
    digits when it is nearly zero.
    """

    tall: Array | None  # S; None if no column is kept
    kept: Array | None = None  # K; None for all
    wide: Array | None = None  # U
    scale: Array | None = None  # the prior's, with 0 in K

    def _weigh(self, rows: Rows, values: Array) -> Array:
        if self.wide is None:
            return rows.weigh(values)
        root = 1 if rows.weights is None else square_root(rows.weights)
        return root * apply(self.wide, row_dot(root * values, self.wide))

    def solve(self, rows: Rows, f: Array, g: Array) -> tuple[Array, Array]:
        """Return u and x."""
        x = jnp.zeros_like(g)
        if self.scale is not None:
            f -= rows.predict(self.scale * g * self.scale)
        if self.tall is not None:
            # In a reverse derivative f is all zeros, which spares a pass over X.
            pull = when((f != 0).any(), lambda g: g + rows.sum_rows(self._weigh(rows, f)), g)
            pull = pull if self.kept is None else pull[self.kept]
            found = apply(self.tall, row_dot(pull, self.tall))
            x = found if self.kept is None else x.at[self.kept].set(found)
            f -= rows.predict(x)
        u = self._weigh(rows, f)
        return u, x if self.scale is None else x + self.scale * (g + rows.sum_rows(u)) * self.scale

    def refined(
        self, rows: Rows, stiffness: Callable[[Array], Array], f: Array, g: Array
    ) -> tuple[Array, Array]:
        """Return u and x, solved again from their misfits, given the product with Λ.

        One solve squares the condition number, and a second undoes that.
        """

        def correct(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            u, x = state
            misfit = f - rows.predict(x) - rows.unweigh(u), g + rows.sum_rows(u) - stiffness(x)
            u_step, x_step = self.solve(rows, *misfit)
            return u + u_step, x + x_step

        return fori_loop(2, correct, alike((jnp.zeros_like(f), jnp.zeros_like(g)), self, rows))


class Factor(NamedTuple):
    """The roots, and what factorising has found out. There are k kept columns."""

    roots: Roots
    inverse: Inverse  # (k, k): S, for columns of length 1
    unit: Array  # (k,): takes a row of that to a row of S; 0 where a coefficient cannot move
    floor: Array  # (k,): the share of each column that rounding may hide
    untouched: Array  # (k,): the flat coefficients of which no row says anything
    surplus: Array  # (p,): the flat coefficients that found no room in K
    log_volume: Array  # of `∫ exp(-δᵀA δ / 2) dδ`, times the prior's density at its centre
    inverse_norm: Array  # about that of A with a unit diagonal
    singular: Array


def is_wide(n: int, p: int) -> bool:
    """Whether the columns beyond the n + 1 that are kept are enough to span the rows."""
    return p > 2 * n + 1


def floats(n: int, p: int) -> int:
    """The size of a factorisation's working arrays."""
    return 2 * (n + p) * (n if is_wide(n, p) else p)


def tall_factor(
    rows: Array,
    scale: Array,
    resolution: Resolution,
    blur: Array | float = 0.0,
    prior_rows: Array | None = None,
    remainder: Array | None = None,
) -> Factor:
    """Factorise with every column kept, and any `Stiffness` of a matrix prior added to A.

    Flat columns count as dependent if moving each by this `blur`, a share of its length, could
    make them so.
    """
    rows, scale = lax.stop_gradient((rows, scale))
    flat, lengths = jnp.isposinf(scale), length(rows, 0)
    lengths = lengths if prior_rows is None else jnp.hypot(lengths, length(prior_rows, 0))
    untouched = flat & (lengths == 0)
    # In these units no square overflows.
    unit = jnp.where((scale == 0) | untouched, 0, 1 / jnp.hypot(lengths, reciprocal(scale)))
    ridge = jnp.where(unit == 0, 1, unit * reciprocal(scale))
    floor = jnp.maximum(resolution.least, jnp.where(flat & ~untouched, blur, 0)).astype(unit.dtype)
    remainder = remainder if remainder is None else remainder * unit[:, None] * unit[None]
    prior = Stiffness(ridge, None if prior_rows is None else prior_rows * unit[None], remainder)
    inverse = by_passes(rows * unit[None], prior, floor, resolution)
    # A flat prior has density 1, and an untouched coefficient is not integrated at all.
    heights = jnp.where(flat & ~untouched, unit * (2 * jnp.pi) ** 0.5, ridge)
    log_volume = jnp.log(heights).sum() - inverse.log_determinant / 2
    roots, gain = Roots(unit[:, None] * inverse.root), jnp.sum(inverse.root**2)
    facts = untouched, jnp.zeros_like(flat), log_volume, gain, inverse.weak.any()
    return Factor(roots, inverse, unit, floor, *facts)


def _pinned(zeros: Array) -> Factor:
    """Return the factor of columns that cannot move."""
    square, no = jnp.diag(zeros), zeros != 0
    inverse = Inverse(jnp.diag(zeros + 1), no)
    return Factor(Roots(square), inverse, zeros, zeros + 1, no, no, zeros[0], zeros[0], no[0])


def factorise(
    rows: Array, scale: Array, resolution: Resolution, blur: Array | float = 0.0
) -> Factor:
    """Factorise centred, weighted rows under independent priors, in the form that suits them."""
    (n, p), (rows, scale) = rows.shape, lax.stop_gradient((rows, scale))
    if not is_wide(n, p):
        return tall_factor(rows, scale, resolution, blur)
    lengths = length(rows, 0)
    flatness = jnp.where(lengths > 0, lengths * scale, 0)
    flattest, kept = lax.top_k(flatness, n + 2)
    harmless = jnp.maximum(
        _EVEN_FLATNESS * flattest[-1], (resolution.spare / roundoff(rows)) ** 0.5
    )
    kept, keeps = kept[:-1], jnp.isposinf(scale).any() | ~(flattest[0] <= harmless)
    surplus = jnp.isposinf(scale).at[kept].set(False)
    rest = jnp.where(surplus, 0, scale).at[kept].set(jnp.where(keeps, 0, scale[kept]))
    outer = tall_factor((rows * rest[None]).T, jnp.ones(n, rows.dtype), resolution)

    def of_kept(_: Factor) -> Factor:
        assert outer.roots.tall is not None
        own_blur = blur[kept] if isinstance(blur, Array) else blur
        whitened = row_dot(outer.roots.tall, rows[:, kept])
        return tall_factor(whitened, scale[kept], resolution, own_blur)

    inner = when(keeps, of_kept, _pinned(jnp.zeros(n + 1, rows.dtype)))
    assert inner.roots.tall is not None
    # Among so many columns as flat as they are, the rows leave the others' priors nearly whole.
    gains = norm(lengths[kept, None] * inner.roots.tall), jnp.where(rest > 0, flatness, 0).max()
    return inner._replace(
        roots=Roots(inner.roots.tall, kept, outer.roots.tall, rest),
        surplus=surplus,
        log_volume=inner.log_volume + outer.log_volume,
        inverse_norm=1 + gains[0] ** 2 + gains[1] ** 2,
        singular=inner.singular | outer.singular | (surplus & (lengths > 0)).any(),
    )


def blur_of(lengths: Array, levels: Array | float, rounding: Array | float) -> Array:
    """How far rounding X may have moved columns, from which centring has taken these levels."""
    return BLUR_ROUNDINGS * rounding * jnp.hypot(lengths, levels)


def cancels(lengths: Array, offset: Array, size: Array) -> Array:
    """Whether coefficients are far larger than the `size` of what they fit."""
    return length(lengths * offset, 0) > CANCELLING * size


def follows_rounding(roots: Roots, rows: Rows, blur: Array, offset: Array) -> Array:
    """Whether coefficients that cancel do so along columns that only their `blur` parts."""
    # They lie along the weakest direction, so one step of inverse iteration measures that.
    image = roots.solve(rows, jnp.zeros_like(rows.X[:, 0]), blur * (blur * offset))[1]
    return length(blur * image, 0) > length(blur * offset, 0)
