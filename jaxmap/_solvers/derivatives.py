"""Derivatives of a fit, from its optimality conditions and not from the steps that found it.

On a fixed support with fixed signs, and for a ridge R or a covariance C = Σ / σ², those are

    u / w + X x + b = side.u        Xᵀu - R x - α = side.x        Σ u = side.b
    C α - x = side.alpha

which are symmetric, and are solved as a ridge fit with a tilt. u is the weighted residual: as an
unknown of its own, it keeps its digits when it is nearly zero. α spares a covariance its inverse.

One Newton step on the conditions has their solution's derivatives. Its stages take each argument
twice: as it moves, for the conditions, and as it stands, for the step. A second moves both.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import linear_solve
from jaxmap._batching.stages import map_stages
from jaxmap._data.moments import Design, centred
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._data.rows import finite_rows
from jaxmap._linalg.products import dot
from jaxmap._linalg.semidefinite import symmetrised
from jaxmap._model.priors.bounded import Box
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import is_valid
from jaxmap._solvers import bounded, cascade, fixed_point
from jaxmap._solvers.gaussian.normal_equations import penalise
from jaxmap._solvers.reweighting import rules
from jaxmap._solvers.routes import SOLVE


class Unknowns(NamedTuple):
    """A solution of the equations, or their right-hand side."""

    u: Array
    x: Array
    b: Array  # 0 with no intercept
    alpha: Array | None  # None with no covariance


class _Terms(NamedTuple):
    """The terms of the conditions that do not involve y, finite whatever the input."""

    design: Design
    ridge: Array | None
    cov: Array | None  # Σ / σ²
    slope: Array

    def unweigh(self, u: Array) -> Array:
        weights = self.design.weights
        return u if weights is None else u / jnp.where(weights > 0, weights, 1)

    def prior_gradient(self, offset: Array, alpha: Array | None) -> Array:
        """σ² times the gradient of the prior's Gaussian factor."""
        return alpha if self.ridge is None else penalise(self.ridge, offset)  # type: ignore[return-value]


def _model(design: Design, penalty: Penalty) -> _Terms:
    valid, p = penalty.valid(), design.X.shape[1]
    for matrix in jax.tree.leaves((penalty.cov, penalty.precision)):
        valid &= jnp.isfinite(matrix).all()
    penalty = jax.tree.map(lambda x: jnp.where(valid, x, 1), penalty)
    noise, slope = penalty.noise, penalty.slope(p)
    if penalty.cov is not None:
        return _Terms(design, None, symmetrised(penalty.cov) / noise / noise, slope)
    ridge = penalty.ridge(p)
    return _Terms(design, ridge if ridge.ndim == 1 else symmetrised(ridge), None, slope)


class _Equations(NamedTuple):
    """Those of one dataset: the model multiplies, and the given arrays solve."""

    model: _Terms
    X: Array
    weights: Array | None
    penalty: Penalty  # Gaussian, and pinning the held coefficients
    present: Array
    free: Array
    valid: Array

    def restricted(self, z: Unknowns) -> Unknowns:
        """With zeros for all that takes no part."""
        counted = (self.present, self.free, self.valid, None if z.alpha is None else self.valid)
        return jax.tree.map(lambda kept, x: jnp.where(kept, x, 0), Unknowns(*counted), z)

    def multiply(self, z: Unknowns) -> Unknowns:
        model, (u, x, b, alpha) = self.model, self.restricted(z)
        rows = model.unweigh(u) + model.design.predict(x)
        columns = model.design.sum_rows(u) - model.prior_gradient(x, alpha)
        spread = None if model.cov is None or alpha is None else dot(model.cov, alpha) - x
        if model.design.shift is None:
            return self.restricted(Unknowns(rows, columns, jnp.zeros_like(b), spread))
        return self.restricted(Unknowns(rows + b, columns, u.sum(), spread))

    def solve(self, side: Unknowns, options: Options) -> Unknowns:
        side = self.restricted(side)
        loc = jnp.zeros(1, side.u.dtype) if side.alpha is None else -side.alpha
        target = Target(side.u, loc, tilt=-side.x, intercept_tilt=-side.b)
        found = cascade.run(SOLVE, options, Problem(self.X, self.weights, self.penalty, target))
        return self.restricted(Unknowns(found.residual, found.coef, found.intercept, found.alpha))


def _newton_step(
    options: Options, prepared: tuple[_Terms, _Terms, tuple], arguments: tuple
) -> tuple[Array, Array]:
    moving, standing, (X, weights, penalty) = prepared
    ys, locs, coef, valid = arguments
    present = jnp.broadcast_to(valid if weights is None else valid & (weights > 0), len(X))
    y, standing_y = (jnp.where(present, y, 0) for y in ys)
    loc, standing_loc = (jnp.broadcast_to(jnp.where(valid, x, 0), coef.shape) for x in locs)
    coef = jnp.where(valid, coef, 0)
    signs = jnp.sign(lax.stop_gradient(coef - loc))
    penalty = penalty.on_active_set(signs, options.positive)
    held = penalty.pinned(len(coef))
    equations = _Equations(standing, X, weights, penalty, present, valid & ~held, valid)
    solve = partial(linear_solve, _Equations.multiply, partial(_Equations.solve, options=options))

    # This first solve is dropped from the program unless X, the weights or a covariance move.
    zero, design = jnp.zeros_like(coef[0]), standing.design
    no_spread = None if moving.cov is None else jnp.zeros_like(coef)
    target = standing_y - design.predict(standing_loc)
    u, _, _, alpha = solve(equations, Unknowns(target, standing.slope * signs, zero, no_spread))

    # The terms that cannot move are left out.
    coef = jnp.where(held, loc, coef)
    misfit = Unknowns(
        y - moving.design.predict(coef) - moving.unweigh(u),
        moving.prior_gradient(coef - loc, alpha) + moving.slope * signs - moving.design.sum_rows(u),
        zero,
        None if moving.cov is None or alpha is None else coef - loc - dot(moving.cov, alpha),
    )
    step = solve(equations, misfit)
    intercept = zero if design.shift is None else step.b - jnp.sum(design.shift * coef)
    return jnp.where(valid, coef + step.x, 0), jnp.where(valid, intercept, 0)


def _stages(moving: Problem, standing: Problem, result: Solution, options: Options) -> list[Stage]:
    (n, p), shared = standing.X.shape[-2:], standing.shares_rows

    def rows(_: None, pair: tuple[Array, Array]) -> tuple:
        finite = [
            finite_rows(X) if shared else (jnp.where(jnp.isfinite(X), X, 0), None) for X in pair
        ]
        return finite, pair[1]

    def design(rows: tuple[Array, Array | None], weights: Array | None) -> Design:
        if weights is not None:
            weights = jnp.where((weights > 0) & jnp.isfinite(weights), weights, 0)
        return centred(*rows, weights, options.fit_intercept)

    def designs(state: tuple, pair: tuple[Array | None, Array | None]) -> tuple:
        return list(map(design, state[0], pair)), state[1], pair[1]

    def models(state: tuple, pair: tuple[Penalty, Penalty]) -> tuple:
        return *map(_model, state[0], pair), lax.stop_gradient((*state[1:], pair[1]))

    targets = (moving.target, standing.target)
    valid = is_valid(result.status)
    ends = ([t.y for t in targets], [t.loc for t in targets], result.coef, valid)
    has_matrix = not standing.penalty.scales
    return [
        Stage(rows, (moving.X, standing.X), 0),
        Stage(designs, (moving.weights, standing.weights), n if shared else n * p),
        Stage(models, (moving.penalty, standing.penalty), p * p if has_matrix else p),
        Stage(partial(_newton_step, options), ends, 2 * (n + p)),
    ]


def _smooth(moving: Problem, standing: Problem, result: Solution, options: Options) -> dict:
    if moving.observation is not None:
        return rules.smooth(FIT, moving, standing, result, options)
    if moving.penalty.other is None:
        stages = _stages(moving, standing, result, options)
        coef, intercept = map_stages(stages, moving.rank, options.chunking)
    else:
        step = (bounded if isinstance(moving.penalty.other, Box) else fixed_point).newton_step
        pipeline, tree = partial(fixed_point.derivative_stages, step), (moving, standing, result)
        shapes = SOLVE.shapes(moving, options)[:2]
        coef, intercept = cascade.map_widely(pipeline, options, tree, moving.rank, shapes)
    return {"coef": coef, "intercept": intercept}


FIT = SOLVE._replace(smooth=_smooth)
