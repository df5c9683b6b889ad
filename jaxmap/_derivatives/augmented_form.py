"""Solve `K(θ) z = b(θ)` afresh, with the residual among the unknowns z, and differentiate that.

This is slower than the normal form, but never builds a p × p matrix for a wide design, never
inverts a covariance, and keeps the digits of a residual that is nearly zero.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmap._batching import Stage
from jaxmap._control import fori_loop, linear_solve
from jaxmap._linalg import augmented
from jaxmap._linalg.products import dot, row_dot
from jaxmap._problem import Options, Problem, Solution, Target
from jaxmap._results import Status
from jaxmap._solvers import refined_qr
from jaxmap._solvers.refined_qr import Factorised, Unknowns
from jaxmap._standard_form import Shrinkage, standard_stages, standardise

# Each solve removes most of the error that the last one left.
_SOLVES = 3


class _Answer(NamedTuple):
    """A fit's target, and where it ended."""

    target: Target
    coef: Array
    valid: Array


def _apply(prior: Shrinkage, free: Array, z: Unknowns) -> Unknowns:
    """`K z`, with signs that make K symmetric."""
    weighted, x = prior.columns.weighted, jnp.where(free, z.x, 0)
    pull, spread = prior.root_ridge**2 * x, None
    if prior.precision is not None:
        pull = dot(prior.precision, x)
    elif prior.cov is not None and z.alpha is not None:
        p = len(z.alpha)
        pull, spread = jnp.pad(z.alpha, (0, len(x) - p)), dot(prior.cov, z.alpha) - x[:p]
    return Unknowns(
        z.u + dot(weighted, x), jnp.where(free, row_dot(z.u, weighted) - pull, 0), spread
    )


def _solve(system: Factorised, prior: Shrinkage, free: Array, side: Unknowns) -> Unknowns:
    """`K⁻¹ side`. Derivatives follow `prior`, and `system` only approximates the inverse."""
    flat_side, unravel = ravel_pytree(side)

    def multiply(parts: tuple, z: Array) -> Array:
        return ravel_pytree(_apply(parts[1], parts[2], unravel(z)))[0]

    def invert(parts: tuple, b: Array) -> Array:
        def refine(_: int, z: Array) -> Array:
            f, g, h = unravel(b - multiply(parts, z))
            return z + ravel_pytree(parts[0].correct(Unknowns(f, -g, h if h is None else -h)))[0]

        return fori_loop(_SOLVES, refine, jnp.zeros_like(b))

    return unravel(linear_solve(multiply, invert, (system, prior, free), flat_side))


def _free(prior: Shrinkage) -> Array:
    if prior.cov is None:
        return prior.movable
    return prior.movable | (jnp.arange(len(prior.movable)) < len(prior.cov))


def _resolve(state: tuple[Shrinkage, Factorised | None], answer: _Answer) -> tuple[Array, Array]:
    prior, system = state
    standard = standardise(prior, answer.target)
    p, free = len(standard.loc), _free(prior)
    signs = jnp.sign(lax.stop_gradient(jnp.where(answer.valid, answer.coef - standard.loc, 0)))
    signs = jnp.pad(signs, (0, len(free) - p))
    if system is None:
        free &= (signs != 0) | ((prior.l1 == 0) & ~prior.one_sided)
        system = refined_qr.factorise(lax.stop_gradient(prior), free)
    columns = prior.columns
    side = Unknowns(
        jnp.sqrt(columns.omega) * (standard.y.coarse - dot(columns.Z, standard.centre)),
        jnp.where(free, standard.l1 * signs, 0),
        None if prior.cov is None else jnp.zeros_like(standard.loc),
    )
    z = _solve(system, prior, free, side)
    offset = z.x * standard.y_scale * columns.unit
    coef = standard.loc + offset[:p]
    return jnp.where(answer.valid, coef, 0), jnp.where(
        answer.valid, standard.intercept(offset[-1], coef), 0
    )


def stages(moving: Problem, _: Problem, result: Solution, options: Options) -> list[Stage]:
    """The pipeline for any prior and any shape."""
    n, p = moving.X.shape[-2:]
    sparse = moving.penalty.laplace_scale is not None

    def prepare(prior: Shrinkage, _: None) -> tuple[Shrinkage, Factorised | None]:
        return prior, None if sparse else refined_qr.factorise(
            lax.stop_gradient(prior), _free(prior)
        )

    answer = _Answer(moving.target, result.coef, result.status != Status.INVALID_INPUT.value)
    floats = augmented.floats(n, p)
    return [
        *standard_stages(moving, options),
        Stage(prepare, None, 0 if sparse else floats),
        Stage(_resolve, answer, floats if sparse else 4 * (n + p)),
    ]
