"""The careful Gaussian solver: the factor in passes, then refinement with extra digits.

The unknowns are the weighted residual u, the coefficients x and, for a covariance, `α = Σ⁻¹d`:

    u + √ω Z x = √ω y,      Zᵀ√ω u = P d  (or α),      Σ α = d.

The user's matrix is only ever multiplied. Its root serves the factorisation, whose error the
refinement removes, so the last correction measures what error is left. α is kept in the range of
Σ: what lies outside can be huge, and would drown the rest.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.certify import optimality_of, solution
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._data.standard_form import Shrinkage, Standard, standard_stages, standardise
from jaxmap._linalg.pairs import Pair, rounded, semidefinite_dot
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.status import status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import select, while_loop
from jaxmap.core import factor as factors
from jaxmap.core.factor import Factor, Rows
from jaxmap.core.passes import Resolution

# Rounding moves a unit column by a few of these, so no shorter direction can be resolved.
_RESOLVED_ROUNDINGS = 16
_MOST_STEPS = 20
# A correction of this many roundings is the last worth making.
_SETTLED_ROUNDINGS = 4
# Refinement has stalled when a correction is more than this share of the one before. The first
# few are exempt, since the residual and α take that long to catch up with x.
_STALLED = 0.7
_EXEMPT_STEPS = 4
# The estimated error that is accepted: well inside the promise for the worst conditioning.
_ACCEPTED_ERROR = 1e-3
# Under this share of ‖y‖, an answer counts as near zero.
_NEAR_ZERO = 0.01


def resolution_for(options: Options, like: Array) -> Resolution:
    """The finest resolution that these floats allow."""
    return Resolution(_RESOLVED_ROUNDINGS * roundoff(like), by_qr=options.method == "qr")


class Point(NamedTuple):
    """A point, a correction, or the amounts by which the three equations fail."""

    u: Array
    x: Array
    alpha: Array | None


class Factorised(NamedTuple):
    """The equations' matrix, ready for solves."""

    prior: Shrinkage
    rows: Rows  # in the units of the factor
    factor: Factor
    root_ridge: Array
    basis: Array | None  # for a covariance, d = basis · v with v standard normal

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        def stiffness(v: Array) -> Array:
            if self.prior.matrix_root is None or self.basis is not None:
                return self.root_ridge**2 * v
            return dot(self.prior.matrix_root, dot(v, self.prior.matrix_root))

        return self.factor.roots.refined(self.rows, stiffness, f, g)

    def correct(self, misfit: Point) -> Point:
        """The correction that removes this misfit, as far as the factor is exact."""
        f, g, h = misfit
        if self.basis is None or h is None or self.prior.inverse_root is None:
            return Point(*self.solve(f, g), None)
        jump = jnp.pad(h, (0, len(g) - len(h)))
        u, v = self.solve(f - dot(self.prior.columns.weighted, jump), dot(g, self.basis))
        return Point(u, jump + dot(self.basis, v), dot(self.prior.inverse_root, v[: len(h)]))


def _factorise(options: Options, prior: Shrinkage, _: None) -> Factorised:
    rows, root_ridge, free, basis = prior.columns.weighted, prior.root_ridge, prior.movable, None
    factorise = factors.factorise
    if prior.matrix_root is not None and prior.cov is None:
        factorise = partial(factors.tall_factor, prior_rows=prior.matrix_root.T)
    elif prior.matrix_root is not None:
        is_feature = jnp.arange(len(free)) < len(prior.matrix_root)
        basis = jnp.pad(prior.matrix_root, (0, len(free) - len(prior.matrix_root)))
        basis += jnp.diag(~is_feature).astype(basis.dtype)
        rows, root_ridge = dot(rows, basis), is_feature.astype(basis.dtype)
        free |= is_feature
    scale = jnp.where(free, 1 / root_ridge, 0)
    factor = factorise(rows, scale, resolution_for(options, rows))
    return Factorised(prior, Rows(rows), factor, root_ridge, basis)


def _matrix_times(prior: Shrinkage, vector: Array) -> Pair:
    """The prior's matrix times a vector, with extra digits."""
    assert prior.exact_matrix is not None
    matrix, factor = prior.exact_matrix
    return semidefinite_dot(matrix, vector) * Pair.of(factor)


def _misfit(standard: Standard, point: Point) -> Point:
    prior, offset = standard.prior, point.x - standard.centre
    root_omega = jnp.sqrt(prior.columns.omega)
    f = root_omega * standard.residual(point.x) - point.u
    coarse, fine = prior.columns.correlate(point.u / root_omega)
    if prior.cov is not None and point.alpha is not None:
        p = len(point.alpha)
        implied = _matrix_times(prior, point.alpha)
        g = (coarse - jnp.pad(point.alpha, (0, len(offset) - p))) + fine
        return Point(f, g, (implied.high - offset[:p]) + implied.low)
    if prior.precision is not None:
        prior_gradient = _matrix_times(prior, offset)
        return Point(f, (coarse - prior_gradient.high) + (fine - prior_gradient.low), None)
    return Point(f, (coarse - prior.root_ridge**2 * offset) + fine, None)


def _follows_rounding(system: Factorised, standard: Standard, x: Array) -> Array:
    """Whether x cancels, along columns that only the rounding of X to float32 parts."""
    columns, offset = system.prior.columns, x - standard.centre
    lengths, levels = norm(columns.weighted, 0), jnp.zeros_like(x)
    if columns.shift is not None:
        levels = jnp.append(columns.shift, 0) * columns.unit * norm(jnp.sqrt(columns.weights))
    blur = factors.blur_of(lengths, levels, roundoff(jnp.float32))
    follows = factors.follows_rounding(system.factor.roots, system.rows, blur, offset)
    return factors.cancels(lengths, offset, standard.size) & follows


class _Refinement(NamedTuple):
    point: Point
    change: Array
    best: tuple[Array, Array]  # the smallest correction so far, and the x that it led to
    stalled: Array
    steps: Array


def _solve(options: Options, system: Factorised, target: Target) -> Solution:
    standard = standardise(system.prior, target)
    prior, columns, factor = system.prior, system.prior.columns, system.factor
    start, residual = standard.baseline()
    u = roundoff(start)
    is_feature = jnp.arange(len(start)) < len(standard.loc)

    def size_of(x: Array) -> Array:
        features = norm(jnp.where(columns.seen & is_feature, x, 0))
        return jnp.maximum(features, _NEAR_ZERO * norm(standard.y.high)) + u * u

    def refine(state: _Refinement) -> _Refinement:
        step = system.correct(_misfit(standard, state.point))
        point = jax.tree.map(jnp.add, state.point, step)
        change = norm(jnp.where(columns.seen, step.x, 0)) / size_of(point.x)
        stalled = (state.steps >= _EXEMPT_STEPS) & ~(change < _STALLED * state.change)
        best = select(change < state.best[0], (change, point.x), state.best)
        return _Refinement(point, change, best, stalled, state.steps + 1)

    def improving(state: _Refinement) -> Array:
        # On a singular system, further steps would only gather noise in the null space.
        limit = jnp.where(factor.singular, _EXEMPT_STEPS, _MOST_STEPS)
        unsettled = (state.change > _SETTLED_ROUNDINGS * u) | (state.steps < 2)
        return unsettled & ~state.stalled & (state.steps < limit)

    alpha = None if prior.cov is None else jnp.zeros_like(standard.loc)
    first = Point(jnp.zeros_like(residual), start, alpha)
    unknown = jnp.full_like(standard.y_scale, jnp.inf)
    state = while_loop(
        improving,
        refine,
        _Refinement(first, unknown, (unknown, start), jnp.bool_(False), jnp.int32(0)),
    )
    x = jnp.where(state.change <= _ACCEPTED_ERROR, state.point.x, state.best[1])
    x = rounded(x, options.dtype)

    # The extra digits run out too, and what they miss is the same at every step.
    extra_digits = min(1, math.sqrt(len(residual)) * 2.0 ** -(jnp.finfo(x.dtype).nmant // 2))
    unseen = u * extra_digits * factor.inverse_norm * norm(state.point.u) / size_of(x)
    solved = ~factor.singular & (state.change + unseen <= _ACCEPTED_ERROR)
    if options.from_floats and x.dtype == "f8" and prior.cov is None:
        solved &= ~_follows_rounding(system, standard, x)
    coef, intercept = standard.to_user(x)
    solved = (solved | ~columns.row_scale.any()) & jnp.isfinite(coef.astype(options.dtype)).all()

    gradient = row_dot(columns.omega * standard.residual(x), columns.Z)
    offset = x - standard.centre
    if system.basis is not None and state.point.alpha is not None:
        neg_gradient = gradient - jnp.pad(state.point.alpha, (0, len(x) - len(standard.loc)))
        violations = dot(neg_gradient, system.basis) / jnp.hypot(norm(system.rows.X, 0), 1)
    else:
        prior_gradient = (
            prior.root_ridge**2 * offset
            if prior.precision is None
            else dot(prior.precision, offset)
        )
        violations = standard.column_units * (gradient - prior_gradient)
    optimality = optimality_of(violations, standard.size)
    status = status_of(solved & target.accepts(optimality), standard.valid)
    found = solution(coef, intercept, status, state.steps, optimality)
    if not options.keeps_root:
        return found
    size = len(coef) if prior.matrix_root is not None else min(len(coef), len(residual))
    return found._replace(directions=jnp.zeros((size, size), x.dtype), gain=unknown)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for any Gaussian prior and any shape."""
    n, p = problem.X.shape[-2:]
    return [
        *standard_stages(problem, options),
        Stage(partial(_factorise, options), None, factors.floats(n, p)),
        Stage(partial(_solve, options), problem.target, 4 * (n + p)),
    ]
