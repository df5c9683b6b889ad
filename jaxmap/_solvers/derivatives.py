"""Derivatives of a fit, from its optimality conditions and not from the steps that found it.

One Newton step on the conditions has their solution's derivatives. Its stages take each argument
twice: as it moves, for the conditions, and as it stands, for the step. A second derivative moves
both. Bounds and other priors bring their own step. Otherwise, on a fixed support with fixed signs,
and for a ridge R or a covariance C = Σ / σ², the conditions are

    u / w + X x + b = side.u        Xᵀu - R x - α = side.x        Σ u = side.b
    C α - x = side.alpha

which are symmetric, and are solved as a ridge fit with a tilt. u is the weighted residual: as an
unknown of its own, it keeps its digits when it is nearly zero. α spares a covariance its inverse.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import linear_solve
from jaxmap._batching.stages import count, map_stages
from jaxmap._data.design import Design, design_stages
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.products import dot
from jaxmap._linalg.semidefinite import symmetrised
from jaxmap._model.priors.bounded import Box
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import is_valid
from jaxmap._solvers import bounded, cascade, fixed_point, least_squares
from jaxmap._solvers.gaussian.normal_equations import penalise
from jaxmap._solvers.least_squares import LeastSquares, Prepared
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


def _terms(design: Design, penalty: Penalty) -> _Terms:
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
    """One dataset's conditions: the terms multiply, and a fit of the given arrays solves."""

    terms: _Terms
    X: Array
    weights: Array | None
    penalty: Penalty  # Gaussian, and pinning the held coefficients
    present: Array
    free: Array
    valid: Array

    def restricted(self, z: Unknowns) -> Unknowns:
        """The unknowns with zeros for absent rows and held coefficients."""
        counted = (self.present, self.free, self.valid, None if z.alpha is None else self.valid)
        return jax.tree.map(lambda kept, x: jnp.where(kept, x, 0), Unknowns(*counted), z)

    def multiply(self, z: Unknowns) -> Unknowns:
        terms, (u, x, b, alpha) = self.terms, self.restricted(z)
        rows = terms.unweigh(u) + terms.design.predict(x)
        columns = terms.design.sum_rows(u) - terms.prior_gradient(x, alpha)
        implied = None if terms.cov is None or alpha is None else dot(terms.cov, alpha) - x
        if terms.design.shift is None:
            return self.restricted(Unknowns(rows, columns, jnp.zeros_like(b), implied))
        return self.restricted(Unknowns(rows + b, columns, u.sum(), implied))

    def solve(self, side: Unknowns, options: Options) -> Unknowns:
        side = self.restricted(side)
        loc = jnp.zeros(1, side.u.dtype) if side.alpha is None else -side.alpha
        target = Target(side.u, loc, tilt=-side.x, intercept_tilt=-side.b)
        found = cascade.run(SOLVE, options, Problem(self.X, self.weights, self.penalty, target))
        return self.restricted(Unknowns(found.residual, found.coef, found.intercept, found.alpha))


def _products(own_X: bool, design: Design, coef: Array, u: Array) -> tuple[Array, Array]:
    """`X coef` and `Xᵀu`. As plain sums, they let XLA write an unshared cotangent in one pass."""
    if not own_X:
        return design.predict(coef), design.sum_rows(u)
    return jnp.sum(design.X * coef[None], 1), jnp.sum(design.X * u[:, None], 0)


def _tilted_step(
    options: Options, own_X: bool, both: list[_Terms], arguments: tuple
) -> tuple[Array, Array]:
    (moving, standing), (system, ys, locs, coef, valid) = both, arguments
    X, weights, penalty = lax.stop_gradient(system)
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
    no_alpha = None if moving.cov is None else jnp.zeros_like(coef)
    target = standing_y - design.predict(standing_loc)
    u, _, _, alpha = solve(equations, Unknowns(target, standing.slope * signs, zero, no_alpha))

    # The terms that cannot move are left out.
    coef = jnp.where(held, loc, coef)
    fitted, pulls = _products(own_X, moving.design, coef, u)
    misfit = Unknowns(
        y - fitted - moving.unweigh(u),
        moving.prior_gradient(coef - loc, alpha) + moving.slope * signs - pulls,
        zero,
        None if moving.cov is None or alpha is None else coef - loc - dot(moving.cov, alpha),
    )
    step = solve(equations, misfit)
    intercept = zero if design.shift is None else step.b - jnp.sum(design.shift * coef)
    return jnp.where(valid, coef + step.x, 0), jnp.where(valid, intercept, 0)


def _own_step(options: Options, both: list, answer: Array) -> tuple[Array, Array]:
    """The step of a `bounded.Quadratic` or a `fixed_point.ProximalMap`."""
    moving, standing = both
    coef = answer = jnp.where(valid := standing.data.valid, answer, 1)
    if coef.dtype != options.dtype:  # a first step restores the digits that rounding took
        coef = standing.step_of(standing, coef, answer)
    coef = standing.step_of(moving, coef, answer)
    return jnp.where(valid, coef, 0), jnp.where(valid, moving.data.response.intercept(coef), 0)


def _for_both(pipeline: Callable[[Problem], list[Stage]], both: tuple) -> list[Stage]:
    """Run a pipeline on the moving and the standing problem, side by side."""

    def paired(*stages: Stage) -> Stage:
        def run(states: list | None, arguments: list) -> list:
            together = zip(stages, states or (None, None), arguments, strict=True)
            return [stage.run(state, own) for stage, state, own in together]

        return Stage(run, [stage.arguments for stage in stages], stages[0].floats)

    return list(map(paired, *map(pipeline, both)))


def _tilted_stages(
    both: tuple[Problem, Problem], result: Solution, options: Options, own_X: bool
) -> list[Stage]:
    n, p = both[1].X.shape[-2:]

    def pipeline(problem: Problem) -> list[Stage]:
        terms = Stage(_terms, problem.penalty, p if problem.penalty.scales else p * p)
        return [*design_stages(problem, options, with_gram=False, cleared=True), terms]

    ys, locs = [x.target.y for x in both], [x.target.loc for x in both]
    rest = both[1].system, ys, locs, result.coef, is_valid(result.status)
    return [
        *_for_both(pipeline, both),
        Stage(partial(_tilted_step, options, own_X), rest, 2 * (n + p)),
    ]


def _own_stages(tree: tuple[tuple[Problem, Problem], Solution], options: Options) -> list[Stage]:
    both, result = tree

    def pose(prepared: Prepared, arguments: tuple[tuple[Penalty, Target], Array]) -> Any:
        data = LeastSquares.of(prepared, *arguments[0], is_valid(arguments[1]))
        is_bounded = isinstance(data.penalty.other, Box)
        return bounded.Quadratic.of(data) if is_bounded else fixed_point.ProximalMap.of(data)

    def pipeline(problem: Problem) -> list[Stage]:
        *shared, last = least_squares.stages(pose, problem, options)
        return [*shared, last._replace(arguments=(last.arguments, result.status))]

    return [*_for_both(pipeline, both), Stage(partial(_own_step, options), result.coef, 0)]


def _smooth(moving: Problem, standing: Problem, result: Solution, options: Options) -> dict:
    if moving.observation is not None:
        return rules.smooth(FIT, moving, standing, result, options)
    both, rank = (moving, standing), moving.rank
    if moving.penalty.other is None:
        chunking, datasets = options.chunking, count(moving, rank)
        # Where each dataset has its own X, chunks would only copy the parts of its cotangent.
        if (own_X := count(moving.X, rank) == datasets) and not chunking.chunk_size:
            chunking = chunking._replace(chunk_size=datasets)
        coef, intercept = map_stages(_tilted_stages(both, result, options, own_X), rank, chunking)
    else:
        shapes = SOLVE.shapes(moving, options)[:2]
        coef, intercept = cascade.map_widely(_own_stages, options, (both, result), rank, shapes)
    return {"coef": coef, "intercept": intercept}


FIT = SOLVE._replace(smooth=_smooth)
