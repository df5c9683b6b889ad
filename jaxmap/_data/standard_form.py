"""One dataset and its prior, centred and scaled without losing a digit.

Every prior becomes: minimise over x

    ½ Σ ω (y - Z x)² + ½ ‖root_ridge · d‖² + ½ dᵀ P d + Σ l1 |d|,    d = x - centre,

where P is a precision or the inverse of a covariance. The intercept is a last, flat column. All
scale factors are powers of two, Z's columns and y have length near 1, and ω lies in [1, 4).
The form is differentiable in the data and the prior, with those factors held fixed.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._data.rows import present_rows, typical_row
from jaxmap._linalg.elementwise import length, reciprocal
from jaxmap._linalg.pairs import Pair, accurate_dot, split
from jaxmap._linalg.products import norm, power_of_two
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage


class Columns(NamedTuple):
    """The standard form's design and weights."""

    Z: Array
    exact: Pair  # Z, with what centring rounded away
    omega: Array
    row_scale: Array  # 0 in absent rows
    weight_root: Array  # the power of two that was taken out of √weights
    shift: Array | None
    unit: Array
    seen: Array  # whether each column has any data
    valid: Array

    @property
    def weights(self) -> Array:
        """The weights over `weight_root²`."""
        return self.row_scale**2 * self.omega

    @property
    def weighted(self) -> Array:
        """`√ω Z`."""
        return jnp.sqrt(self.omega)[:, None] * self.Z

    def correlate(self, residual: Array) -> Pair:
        """`Zᵀ ω residual`, to more than working precision."""
        return accurate_dot(self.omega * residual, self.exact)


def _standardise_columns(X: Array, weights: Array | None, fit_intercept: bool) -> Columns:
    X, weights, valid = present_rows(X, weights)
    present = weights > 0
    row_roots = power_of_two(jnp.sqrt(lax.stop_gradient(weights)))
    omega = jnp.where(present, weights / row_roots / row_roots, 1)
    weight_root = power_of_two(jnp.sqrt(lax.stop_gradient(weights).max()))
    row_scale = jnp.where(present, row_roots / weight_root, 0)
    shift, lost = None, jnp.zeros_like(X)
    if fit_intercept:
        shift = typical_row(X, row_scale**2 * omega)
        X, lost = Pair.sum_of(X, -shift[None])
        X = jnp.pad(X, ((0, 0), (0, 1)), constant_values=1)
        lost = jnp.pad(lost, ((0, 0), (0, 1)))
    X, lost = X * row_scale[:, None], lost * row_scale[:, None]
    unit = 1 / power_of_two(length(lax.stop_gradient(X), 0))
    Z = X * unit[None]
    coarse, fine = split(Z, 1.0)
    exact = Pair(coarse, fine + lost * unit[None])
    return Columns(Z, exact, omega, row_scale, weight_root, shift, unit, Z.any(0), valid)


class Shrinkage(NamedTuple):
    """The prior's terms, in the units of the columns."""

    columns: Columns
    root_ridge: Array
    l1: Array  # still to be divided by the scale of y
    movable: Array  # False where the prior pins, or where neither it nor the data say anything
    one_sided: Array
    precision: Array | None
    cov: Array | None  # p × p: the intercept has no part in it
    # Whichever matrix is given, with no entry rounded, and the factor that it still lacks.
    exact_matrix: tuple[Array, Array] | None
    matrix_root: Array | None  # of that matrix
    inverse_root: Array | None  # of a covariance's, transposed
    valid: Array


def _standardise_prior(columns: Columns, penalty: Penalty, positive: bool) -> Shrinkage:
    q = len(columns.unit)
    p = q - (columns.shift is not None)
    valid = columns.valid & penalty.valid()
    noise = jnp.where(valid, penalty.noise, 1) / columns.weight_root
    stiffness = noise * columns.unit[:p]

    def per_column(scale: Array | None) -> Array:
        if scale is None:
            return jnp.zeros_like(columns.unit)
        ratio = stiffness * reciprocal(jnp.where(valid, scale, 1))
        return jnp.pad(ratio, (0, q - p))

    root_ridge, l1 = per_column(penalty.gaussian_scale), per_column(penalty.laplace_scale) * noise
    # A prior so tight that its square overflows moves nothing by a representable amount.
    pinned = jnp.pad(penalty.pinned(p), (0, q - p)) | ~jnp.isfinite(root_ridge**2 + l1)
    precision = cov = exact = root = inverse = None
    informed = columns.seen
    if penalty.spectrum is not None:
        spectrum = penalty.spectrum
        root = jnp.where(valid, spectrum.root if penalty.cov is None else spectrum.whole_root, 0)
        informed |= jnp.pad(root.any(1), (0, q - p))
        # Rounding the entries would give a singular matrix a share of its null space.
        whole = power_of_two(lax.stop_gradient(noise))
        units, rest = whole * columns.unit[:p], (noise / whole) ** 2
        if penalty.precision is not None:
            precision = jnp.where(valid, penalty.precision, 0) * units[:, None] * units[None]
            exact = jnp.pad(precision, (0, q - p)), rest
            precision = exact[0] * rest
            root = jnp.pad(stiffness[:, None] * root, ((0, q - p), (0, 0)))
        elif penalty.cov is not None:
            exact = jnp.where(valid, penalty.cov, 0) / units[:, None] / units[None], 1 / rest
            cov = exact[0] / rest
            root, inverse = root / stiffness[:, None], spectrum.whole_axes * stiffness[:, None]
    # With a ridge, a column without data stays at `loc` by itself, and keeps its derivatives.
    movable = (informed | (root_ridge > 0)) & ~pinned
    root_ridge, l1 = jnp.where(movable, root_ridge, 0), jnp.where(movable, l1, 0)
    one_sided = (jnp.arange(q) < p) & positive
    return Shrinkage(
        columns, root_ridge, l1, movable, one_sided, precision, cov, exact, root, inverse, valid
    )


class Standard(NamedTuple):
    """The whole standard form of one dataset."""

    prior: Shrinkage
    y: Pair  # the rounded value, and what centring rounded away
    y_shift: Array
    y_scale: Array
    loc: Array
    centre: Array
    valid: Array

    @property
    def l1(self) -> Array:
        """The weight of each `|x - centre|`."""
        return self.prior.l1 / self.y_scale

    def residual(self, x: Array) -> Array:
        """`y - Z x`, accurate even where the two nearly cancel."""
        fitted = accurate_dot(x, self.prior.columns.exact, transpose=True)
        return self.y.minus(fitted)

    def baseline(self) -> tuple[Array, Array]:
        """The x at `loc` with the best intercept, and the residual there."""
        columns = self.prior.columns
        residual = self.residual(self.centre)
        if columns.shift is None:
            return self.centre, residual
        ones = columns.Z[:, -1]
        mass = jnp.sum(columns.omega * ones * ones)
        level = jnp.sum(columns.omega * ones * residual) / jnp.where(mass > 0, mass, 1)
        return self.centre.at[-1].set(level), residual - level * ones

    def length(self, residual: Array) -> Array:
        """The weighted norm of a residual."""
        return norm(jnp.sqrt(self.prior.columns.omega) * residual)

    @property
    def size(self) -> Array:
        """The length of y plus that of `loc`, in the units of the columns."""
        lengths = norm(self.prior.columns.weighted, 0)
        return self.length(self.y.high) + norm(lengths * self.centre)

    @property
    def column_units(self) -> Array:
        """The factors that give the Hessian a unit diagonal; 0 where a coefficient cannot move."""
        prior = self.prior
        diagonal = norm(prior.columns.weighted, 0) ** 2 + prior.root_ridge**2
        if prior.precision is not None:
            diagonal += jnp.diag(prior.precision)
        return jnp.where(prior.movable & (diagonal > 0), lax.rsqrt(diagonal), 0)

    def to_user(self, x: Array) -> tuple[Array, Array]:
        """The coefficients and the intercept that `x` stands for."""
        columns, p = self.prior.columns, len(self.loc)
        unscaled = x * self.y_scale * columns.unit
        coef = jnp.where(x[:p] == self.centre[:p], self.loc, unscaled[:p])
        if columns.shift is None:
            return coef, jnp.zeros_like(self.y_shift)
        return coef, self.y_shift - jnp.sum(columns.shift * coef) + unscaled[-1]


def standardise(prior: Shrinkage, target: Target) -> Standard:
    """Complete the standard form with y and `loc`."""
    columns = prior.columns
    q = len(columns.unit)
    p = q - (columns.shift is not None)
    present = columns.row_scale > 0
    valid = prior.valid & target.valid() & jnp.all(jnp.isfinite(target.y) | ~present)
    y = jnp.where(present & valid, target.y, 0)
    loc = jnp.broadcast_to(jnp.where(valid, target.loc, 0), p)
    shift = jnp.zeros((), y.dtype)
    if columns.shift is not None:
        shift = typical_row(y, columns.weights)
    y, lost = (part * columns.row_scale for part in Pair.sum_of(y, -shift))
    centre = jnp.pad(loc, (0, q - p)) / columns.unit
    terms = lax.stop_gradient((y, jnp.where(columns.seen, centre, 0)))
    scale = power_of_two(jnp.hypot(*(length(x, 0) for x in terms)))
    y_pair = Pair(y / scale, lost / scale)
    return Standard(prior, y_pair, shift, scale, loc, centre / scale, valid)


def standard_stages(problem: Problem, options: Options) -> list[Stage]:
    """The stages that take X, the weights and the penalty to a `Shrinkage`."""
    n, p = problem.X.shape[-2:]
    return [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(
            lambda X, weights: _standardise_columns(X, weights, options.fit_intercept),
            problem.weights,
            6 * n * p,
        ),
        Stage(
            lambda columns, penalty: _standardise_prior(columns, penalty, options.positive),
            problem.penalty,
            p,
        ),
    ]
