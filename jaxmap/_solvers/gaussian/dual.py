"""The Gaussian closed form in n × n: `w = loc + ΣXᵀ(XΣXᵀ + σ²W⁻¹)⁻¹(y - X loc)`, for p > n."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._data.moments import Moments, in_range, moment_stages, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack, roots
from jaxmap._linalg.products import dot, norm, row_dot, row_dot_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.certify import allowed_error, quick_solution


class _Kernel(NamedTuple):
    """`M = √W X D Xᵀ √W + I`, with `D = (scale / σ)²`, in units that make its diagonal 1."""

    moments: Moments
    spread: Array  # √D
    row_scale: Array  # √W times the unit
    matrix: Array
    root: Array
    contraction: Array  # the relative error of a solve
    valid: Array


def _factorise(options: Options, state: tuple[Moments, Array], penalty: Penalty) -> _Kernel:
    moments, products = state
    assert penalty.gaussian_scale is not None
    X, spread = moments.design.X, penalty.gaussian_scale / penalty.noise
    if len(spread) == 1:
        kernel = products * spread[0] ** 2
    else:
        kernel = row_dot((X * spread[None]).T, (X * spread[None]).T)
    if options.fit_intercept:
        # Centring leaves M weak along the constant. The intercept absorbs anything added there.
        kernel += jnp.sum(moments.squares * spread**2) / moments.design.total / len(X)
    weights = moments.design.row_weights
    diagonal = weights * jnp.diag(kernel) + 1
    row_scale = jnp.sqrt(weights) * lax.rsqrt(diagonal)
    matrix = roots.unit_diagonal(kernel, row_scale)
    root = roots.from_gram(matrix)
    rounding = row_dot_error(X.T) + moments.rounding
    usable = in_range(diagonal).all() & ((spread == 0) | in_range(spread**2)).all()
    contraction = jnp.where(usable, rounding * roots.inverse_norm(root), jnp.inf)
    return _Kernel(moments, spread, row_scale, matrix, root, contraction, penalty.valid())


def _solve(options: Options, kernel: _Kernel, target: Target) -> Solution:
    moments, row_scale, spread = kernel.moments, kernel.row_scale, kernel.spread
    response = respond(moments, target)
    loc = jnp.broadcast_to(target.loc, moments.squares.shape)

    def inverse(side: Array) -> Array:
        if options.method == "solve":
            return lapack.solve(kernel.matrix, side)
        return roots.solve(kernel.root, side)

    side = row_scale * (response.y - moments.design.predict(loc))
    if options.fit_intercept:
        constant = inverse(row_scale)
        mass = dot(constant, row_scale)
        side -= row_scale * dot(constant, side) / jnp.where(mass > 0, mass, 1)
    whitened = spread * moments.design.sum_rows(row_scale * inverse(side))
    coef = loc + spread * whitened

    lengths = moments.lengths
    descent = moments.correlate(response.y - moments.design.predict(coef)) * spread - whitened
    violations = descent / jnp.hypot(1, spread * lengths)
    # The bound holds in the prior's units; the longest whitened column converts it to the data's.
    size = norm(whitened) * jnp.max(spread * lengths) + norm(loc * lengths)
    trusted = kernel.contraction * size <= allowed_error(moments, response, coef)
    return quick_solution(moments, response, target, coef, violations, trusted, kernel.valid)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior given by scales, and more columns than rows."""
    n, p = problem.X.shape[-2:]

    def with_row_products(moments: Moments, _: None) -> tuple[Moments, Array]:
        return moments, row_dot(moments.design.X.T, moments.design.X.T)

    return [
        *moment_stages(problem, options, with_gram=False),
        Stage(with_row_products, None, n * n),
        Stage(partial(_factorise, options), problem.penalty, 2 * n * n + n * p),
        Stage(partial(_solve, options), problem.target, 2 * (n + p)),
    ]
