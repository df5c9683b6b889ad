"""The Gaussian closed form in n × n: `w = loc + ΣXᵀ(XΣXᵀ + σ²W⁻¹)⁻¹(y - X loc)`, for p > n."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._data.design import Design, design_stages, in_range, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.factor import Factor
from jaxmap._linalg.products import dot, row_dot, row_dot_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.certify import whitened_solution


class _Kernel(NamedTuple):
    """`M = √W X D Xᵀ √W + I`, with `D = (scale / σ)²`, in units that make its diagonal 1."""

    design: Design
    scales: Array  # √D
    row_scale: Array  # √W times the unit
    factor: Factor
    solve_error: Array  # relative
    valid: Array


def _factorise(by_lu: bool, state: tuple[Design, Array], penalty: Penalty) -> _Kernel:
    design, products = state
    X, scales = design.X, penalty.scales[0] / penalty.noise
    if len(scales) == 1:
        kernel = products * scales[0] ** 2
    else:
        kernel = row_dot((X * scales[None]).T, (X * scales[None]).T)
    if design.shift is not None:
        # Centring leaves M weak along the constant. The intercept absorbs anything added there.
        kernel += jnp.sum(design.squares * scales**2) / design.total / len(X)
    diagonal = design.weigh(jnp.diag(kernel)) + 1
    row_scale = jnp.sqrt(design.row_weights) * lax.rsqrt(diagonal)
    factor = Factor.of_gram(kernel, row_scale, by_lu)
    error = (row_dot_error(X.T) + design.rounding) * factor.inverse_norm()
    usable = in_range(diagonal).all() & ((scales == 0) | in_range(scales**2)).all()
    error = jnp.where(usable, error, jnp.inf)
    return _Kernel(design, scales, row_scale, factor, error, penalty.valid())


def _solve(kernel: _Kernel, target: Target) -> Solution:
    design, scales, row_scale, factor, error, valid = kernel
    response = respond(design, target)
    side = row_scale * (response.y - design.predict(response.loc))
    if design.shift is not None:
        constant = factor.solve(row_scale)
        mass = dot(constant, row_scale)
        side -= row_scale * dot(constant, side) / jnp.where(mass > 0, mass, 1)
    whitened = scales * design.sum_rows(row_scale * factor.solve(side))
    return whitened_solution(response, scales, 1.0, whitened, error, valid)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior given by scales, and more columns than rows."""
    n, p = problem.X.shape[-2:]
    return [
        *design_stages(problem, options, with_gram=False),
        Stage(lambda design, _: (design, row_dot(design.X.T, design.X.T)), None, n * n),
        Stage(partial(_factorise, options.method == "solve"), problem.penalty, 2 * n * n + n * p),
        Stage(_solve, problem.target, 2 * (n + p)),
    ]
