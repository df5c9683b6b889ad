"""The Gaussian closed form in n × n: `w = loc + ΣXᵀ(XΣXᵀ + σ²W⁻¹)⁻¹(y - X loc)`, for p > n."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.certify import whitened_solution
from jaxmap._data.design import Design, design_stages, in_range, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg.cholesky import Cholesky
from jaxmap._linalg.products import dot, row_dot, row_dot_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap.core.closed_form import solver


class _Kernel(NamedTuple):
    """`M = √W X D Xᵀ √W + I`, with `D = (scale / σ)²`, in units that make its diagonal 1."""

    design: Design
    scales: Array  # √D
    unit: Array
    factor: Cholesky
    gain: Array  # about `‖M⁻¹‖`, or inf if M is out of range
    solve_error: Array  # relative
    valid: Array


def _factorise(state: tuple[Design, Array], penalty: Penalty) -> _Kernel:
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
    unit = lax.rsqrt(diagonal)
    factor = Cholesky.of(kernel, jnp.sqrt(design.row_weights) * unit)
    usable = in_range(diagonal).all() & ((scales == 0) | in_range(scales**2)).all()
    gain = jnp.where(usable, factor.inverse_norm(), jnp.inf)
    error = (row_dot_error(X.T) + design.rounding) * gain
    return _Kernel(design, scales, unit, factor, gain, error, penalty.valid())


def _solve(options: Options, kernel: _Kernel, target: Target) -> Solution:
    design, scales, unit, factor, gain, error, valid = kernel
    row_scale, solve = jnp.sqrt(design.row_weights) * unit, solver(options, factor)
    response = respond(design, target)
    side = row_scale * (response.y - design.predict(response.loc))
    if design.shift is not None:
        constant = solve(row_scale)
        mass = dot(constant, row_scale)
        side -= row_scale * dot(constant, side) / jnp.where(mass > 0, mass, 1)
    whitened = scales * design.sum_rows(row_scale * solve(side))
    found = whitened_solution(response, scales, 1.0, whitened, error, valid)
    if not options.keeps_root:
        return found
    gain *= design.cancellation
    return found._replace(directions=factor.directions * unit[None], gain=gain)


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior given by scales, and more columns than rows."""
    n, p = problem.X.shape[-2:]
    return [
        *design_stages(problem, options, with_gram=False),
        Stage(lambda design, _: (design, row_dot(design.X.T, design.X.T)), None, n * n),
        Stage(_factorise, problem.penalty, 2 * n * n + n * p),
        Stage(partial(_solve, options), problem.target, 2 * (n + p)),
    ]
