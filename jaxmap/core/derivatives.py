"""Derivatives, from the root S that a solver found. Nothing is differentiated through its steps.

With A the Hessian, `S Sᵀ = A⁻¹`, w the answer, u its weighted residual and Λ the prior's precision:

    dw = S Sᵀ (dXᵀu + XᵀW (dy - dX w) - dΛ w)                                       `newton_step`
    dS = -S (the upper triangle of M, with half its diagonal),  M = Sᵀ dA S         `followed`
    d log det A = trace M

A lasso or a bounded fit takes S on its free columns, and a likelihood takes it at its curvatures.
Under a `cov` Σ, the unknown `α = Σ⁻¹(w - loc)` spares Σ its inverse. All this holds at any order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.design import Design
from jaxmap._data.rows import shifted
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import reciprocal
from jaxmap._linalg.elimination import eliminate
from jaxmap._linalg.products import apply, dot, roundoff, row_dot
from jaxmap._linalg.semidefinite import symmetrised
from jaxmap._linalg.tangents import gram_tangent, with_derivative, with_rule
from jaxmap._runtime.control import linear_solve
from jaxmap.core.closed_form import penalise
from jaxmap.core.factor import Rows

# Unless it is told otherwise, `inverse_root` takes a pivot under this many roundings for 0.
_ROUNDINGS = 1000


def _as_found(root: Array, matrix: Array) -> tuple[Array, Array]:
    # XLA folds this choice away. Until then it has `vmap` batch the values like their derivatives.
    tie = root[0, 0] + matrix[0, 0]
    return jnp.where(True, root, tie), jnp.where(True, 0, tie)


def _change_of_root(found: tuple, _: tuple, tangents: tuple) -> tuple[Array, Array]:
    root, moved = found[0], symmetrised(tangents[1])
    change = dot(root.T, dot(moved, root))
    turn = (jnp.triu(change) + jnp.triu(change, 1)) / 2
    # The trace of M takes one product this way, for the calls that do not want the root.
    return -dot(root, turn), jnp.sum(dot(root, root.T) * moved)


_followed = with_rule(_as_found, _change_of_root)


def followed(root: Array, matrix: Array) -> tuple[Array, Array]:
    """Return a root of `matrix⁻¹` and 0, with the derivatives of that root and of `log det matrix`.

    Only the matrix's derivatives count, and not its value. A column of zeros in the root stays so.
    """
    return _followed(lax.stop_gradient(root), matrix)


def inverse_root(matrix: Array, least: Array | None = None) -> tuple[Array, Array]:
    """Return the upper triangle T that makes `Tᵀ matrix T` the identity, and the pivots.

    A column whose pivot is not above `least` is 0 in T, in that product and in the pivots.
    """
    unit = reciprocal(jnp.sqrt(jnp.maximum(jnp.diag(lax.stop_gradient(matrix)), 0)))
    noise = jnp.full_like(unit, _ROUNDINGS * roundoff(unit)) if least is None else least * unit**2
    scaled = matrix * unit[:, None] * unit[None]
    upper, kept = eliminate(scaled, noise)
    root = unit[:, None] * followed(jnp.where(kept[None], upper, 0), scaled)[0]
    return root, reciprocal(jnp.diag(root)) ** 2


class Gains(NamedTuple):
    """The matrices by which a posterior responds to the Gram matrix G and to a covariance Σ.

    Unlike a root, they are smooth even where Σ is singular.
    """

    cov: Array  # C = K Σ
    retained: Array  # K = (I + ΣG)⁻¹: the share of `loc` that stays in the mean
    hessian: Array  # H = G K: minus the Hessian of the log evidence in `loc`
    log_volume: Array  # half of log det K


def _change_of_gains(gains: Gains, _: tuple, tangents: tuple) -> Gains:
    (cov, retained, hessian), (gram_change, prior_change) = gains[:3], tangents[1:]
    from_prior, from_data = dot(retained, prior_change), dot(cov, gram_change)
    return Gains(
        dot(from_prior, retained.T) - dot(from_data, cov),
        -dot(from_prior, hessian) - dot(from_data, retained),
        dot(retained.T, dot(gram_change, retained)) - dot(hessian, dot(prior_change, hessian)),
        -jnp.sum(hessian * prior_change + cov * gram_change) / 2,
    )


_followed_gains = with_rule(lambda gains, gram, prior_cov: gains, _change_of_gains)


def gains_of(
    rows: Array, rest: Array | None, prior_cov: Array, root: Array, inner: Array, log_volume: Array
) -> tuple[Gains, Array]:
    """Return the gains for `G = rowsᵀ rows + rest`, and a constant W with `H = WᵀW`.

    `root` is that of C, and `inner` is the same in the units of Σ's own root.
    """
    gram = gram_tangent(rows) + (0 if rest is None else rest)
    rows, root, inner, log_volume = lax.stop_gradient((rows, root, inner, log_volume))
    pulls = row_dot(dot(rows, root), rows)
    retained = jnp.eye(len(root), dtype=root.dtype) - dot(root, pulls)
    # As a sum of squares, H keeps its digits when the data outweigh the prior.
    basis = jnp.concatenate([dot(rows, root), -inner])
    hessian_root = jnp.concatenate([dot(rows, retained), dot(inner, pulls)])
    hessian_root -= dot(basis, row_dot(basis, hessian_root))  # what rounding left along the fit
    gains = Gains(dot(root, root.T), retained, row_dot(hessian_root, hessian_root), log_volume)
    return _followed_gains(gains, gram, prior_cov), hessian_root


class Unknowns(NamedTuple):
    """A solution of the optimality conditions, or their right-hand side:

    `u / W + X x + b = side.u`, `Xᵀu - Λ x - α = side.x`, `Σ u = side.b`, `Σ α - x = side.alpha`.
    """

    u: Array
    x: Array
    b: Array  # 0 with no intercept
    alpha: Array | None  # None with no covariance


class Start(NamedTuple):
    """The answer, whose products may cancel, so that a solver takes them in its own floats."""

    coef: Array  # `side.u` loses `X coef`
    offset: Array | None  # `side.x` gains `Λ offset`; None under a covariance


class Terms(NamedTuple):
    """One dataset's objective times σ², finite whatever the input, and the answer."""

    X: Array
    weights: Array | None
    y: Array
    ridge: Array | None  # Λ, a diagonal or a matrix
    cov: Array | None
    slope: Array  # the gradient of the Laplace factor
    loc: Array
    coef: Array
    intercept: Array

    def prior_gradient(self, offset: Array, alpha: Array | None) -> Array:
        """The gradient of the prior's Gaussian factor."""
        return alpha if self.ridge is None else penalise(self.ridge, offset)  # type: ignore[return-value]

    def times(self, z: Unknowns, owns_X: bool = False) -> Unknowns:
        """The left-hand side of the conditions."""
        X, (u, x, b, alpha) = self.X, z
        if owns_X:  # plain sums let XLA write X's cotangent in one pass
            fitted, pulls = jnp.sum(X * x[None], 1), jnp.sum(X * u[:, None], 0)
        else:
            fitted, pulls = apply(X, x), row_dot(u, X)
        return Unknowns(
            Rows(X, self.weights).unweigh(u) + fitted + b,
            pulls - self.prior_gradient(x, alpha),
            u.sum(),
            None if self.cov is None or alpha is None else dot(self.cov, alpha) - x,
        )

    def side(self) -> Unknowns:
        """The right-hand side of the conditions, with the coefficients themselves as x."""
        zero = jnp.zeros_like(self.loc[0])
        if self.ridge is None:
            return Unknowns(self.y, self.slope, zero, -self.loc)
        return Unknowns(self.y, self.slope - penalise(self.ridge, self.loc), zero, None)


class Support(NamedTuple):
    """What may move: the rows that are present, and the coefficients that nothing holds."""

    present: Array
    free: Array
    valid: Array
    has_level: Array
    pivot: Array | None  # under a given sum: flags the free coefficient that makes it up
    is_bounded: bool

    @property
    def moves(self) -> Array:
        """Flag the coefficients that are unknowns."""
        return self.free if self.pivot is None else self.free & ~self.pivot

    def masked(self, z: Unknowns) -> Unknowns:
        """Return the unknowns with zeros for all that may not move."""
        counted = self.present, self.moves, self.has_level, None if z.alpha is None else self.valid
        return jax.tree.map(lambda kept, x: jnp.where(kept, x, 0), Unknowns(*counted), z)

    def expanded(self, z: Unknowns) -> Unknowns:
        """Return the unknowns, with the pivot moved so as to keep the sum."""
        z = self.masked(z)
        return z if self.pivot is None else z._replace(x=jnp.where(self.pivot, -z.x.sum(), z.x))

    def restricted(self, side: Unknowns) -> Unknowns:
        """Return the conditions on the unknowns. This is the transpose of `expanded`."""
        if self.pivot is not None:
            side = side._replace(x=side.x - jnp.where(self.pivot, side.x, 0).sum())
        return self.masked(side)


def with_intercept(design: Design, solve: Callable, f: Array, g: Array, total: Array) -> Unknowns:
    """Solve the conditions by `solve(rows, f, g)`, which knows only centred rows, as `Roots` does.

    The residuals must sum to `total`.
    """
    if design.shift is None:
        u, x = solve(Rows(design.X, design.weights), f, g)
        return Unknowns(u, x, jnp.zeros_like(total), None)
    (f, shift), mean = shifted(f, design.weights, True), design.shift + design.mean
    assert shift is not None
    rows, level = Rows(design.X, design.weights, design.mean), design.average(f)
    u, x = solve(rows, f - level, g + mean * total)
    share = total / design.total
    return Unknowns(u + share * design.row_weights, x, shift + level - dot(mean, x) - share, None)


def newton_step(
    moving: Terms, standing: Terms, support: Support, solve: Callable, system: tuple, owns_X: bool
) -> tuple[Array, Array]:
    """Return the coefficients and the intercept, as functions of the terms that move.

    One Newton step on the conditions has their solution's derivatives. It takes its matrix from the
    terms as they stand, which only a higher derivative moves. `solve(system, side, start)` inverts
    that matrix by roots that the `system` holds, after it has added any `Start` to the side.
    """
    system, cov, (coef, level) = lax.stop_gradient(system), standing.cov, standing[-2:]

    # The plain residual is a small difference, so a solve supplies its digits. That is dropped from
    # the program unless X, the weights or a covariance move.
    offset, zero = coef - standing.loc, jnp.zeros_like(level)
    side = Unknowns(standing.y, standing.slope, zero, None if cov is None else offset)
    start = Start(coef, offset if cov is None else None)
    exact = support.masked(solve(system, *lax.stop_gradient((support.restricted(side), start))))
    plain = standing.y - apply(standing.X, coef) - level
    plain = jnp.where(support.present, Rows(standing.X, standing.weights).weigh(plain), 0)
    u, alpha = with_derivative(exact.u, plain), exact.alpha
    if alpha is not None:
        alpha = with_derivative(alpha, _plain_alpha(standing, support, u))

    def multiply(given: tuple, z: Unknowns) -> Unknowns:
        return given[1].restricted(given[0].times(given[1].expanded(z)))

    def inverse(given: tuple, side: Unknowns) -> Unknowns:
        return given[1].masked(solve(given[2], given[1].masked(side), None))

    found = moving.times(Unknowns(u, moving.coef, level, alpha), owns_X)
    misfit = support.restricted(jax.tree.map(jnp.subtract, moving.side(), found))
    step = support.expanded(linear_solve(multiply, inverse, (standing, support, system), misfit))
    return moving.coef + step.x, level + step.b


def _plain_alpha(terms: Terms, support: Support, u: Array) -> Array:
    """α from the rows; or under bounds, which add their own pull to those, from Σ."""
    if support.is_bounded and terms.cov is not None:
        return linear_solve(dot, lapack.solve, terms.cov, terms.coef - terms.loc)
    return row_dot(u, terms.X)
