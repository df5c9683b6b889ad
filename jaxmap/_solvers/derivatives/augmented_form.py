"""Solve the equations of `unknowns` by QR on the standard form, for any shape and any prior.

This is slower than the normal form, but never builds a p × p matrix for a wide design, and never
inverts a covariance.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import fori_loop
from jaxmap._data.problem import Options, Problem
from jaxmap._data.rows import typical_row
from jaxmap._data.standard_form import Shrinkage, standard_stages
from jaxmap._linalg import augmented
from jaxmap._linalg.products import dot, row_dot
from jaxmap._solvers.derivatives.unknowns import Unknowns
from jaxmap._solvers.gaussian import refined_qr
from jaxmap._solvers.gaussian.refined_qr import Factorised, Point

# Each solve removes most of the error that the last one left.
_SOLVES = 3


def _free(prior: Shrinkage) -> Array:
    if prior.cov is None:
        return prior.movable
    return prior.movable | (jnp.arange(len(prior.movable)) < len(prior.cov))


def _misfit(prior: Shrinkage, side: Point, z: Point) -> Point:
    """By how much `z` fails the equations, with the signs that `Factorised.correct` expects."""
    weighted, prior_gradient, spread = prior.columns.weighted, prior.root_ridge**2 * z.x, None
    if prior.cov is not None and z.alpha is not None and side.alpha is not None:
        p = len(z.alpha)
        prior_gradient, spread = (
            jnp.pad(z.alpha, (0, len(z.x) - p)),
            dot(prior.cov, z.alpha) - z.x[:p],
        )
        spread -= side.alpha
    gradient = jnp.where(_free(prior), row_dot(z.u, weighted) - prior_gradient - side.x, 0)
    return Point(side.u - z.u - dot(weighted, z.x), gradient, spread)


def _solve(system: Factorised, side: Unknowns) -> Unknowns:
    prior, columns, p = system.prior, system.prior.columns, len(side.x)
    root_weights = jnp.sqrt(columns.omega) * columns.row_scale
    weight, unit = columns.weight_root**2, columns.unit
    rows, gradient, level = side.u, side.x, jnp.zeros_like(side.b)
    if columns.shift is not None:
        level = typical_row(rows, root_weights**2)
        gradient = jnp.append(gradient - columns.shift * side.b, side.b)
    alpha = None if side.alpha is None else side.alpha / unit[:p]
    scaled = Point(root_weights * (rows - level), gradient * unit / weight, alpha)

    def refine(_: int, z: Point) -> Point:
        return jax.tree.map(jnp.add, z, system.correct(_misfit(prior, scaled, z)))

    z = fori_loop(_SOLVES, refine, jax.tree.map(jnp.zeros_like, scaled))
    x = z.x * unit
    if columns.shift is not None:
        level += x[-1] - jnp.sum(columns.shift * x[:p])
    alpha = None if z.alpha is None else z.alpha * weight / unit[:p]
    return Unknowns(z.u * root_weights * weight, x[:p], level, alpha)


def stages(problem: Problem, side: Unknowns, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior given by scales or by a covariance."""
    n, p = problem.X.shape[-2:]
    return [
        *standard_stages(problem, options),
        Stage(
            lambda prior, _: refined_qr.factorise(prior, _free(prior)), None, augmented.floats(n, p)
        ),
        Stage(_solve, side, 4 * (n + p)),
    ]
