"""Many prior strengths on one design: one eigendecomposition makes each a division.

With `Z = √W X diag(shape)` and `ZᵀZ = Q Λ Qᵀ`, the offset from `loc` is
`shape · Q (Λ + α)⁻¹ QᵀZᵀ√W r`. When p > n, the eigenvectors of `Z Zᵀ` serve instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._data.certify import whitened_solution
from jaxmap._data.design import Design, design_stages, in_range, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, roundoff, row_dot, row_dot_error
from jaxmap._model.accuracy import promised_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.stages import count

# An eigendecomposition costs about as much as this many Cholesky factorisations.
_FEWEST_STRENGTHS = 8
# With this few columns, solving each dataset afresh costs nothing to speak of.
_FEWEST_COLUMNS = 8
_EIGH_ROUNDINGS = 8


class _Decomposition(NamedTuple):
    design: Design
    shape: Array
    values: Array
    left: Array  # takes a residual to the eigenvectors' coordinates
    right: Array  # takes those coordinates to whitened coefficients
    rounding: Array


def _shape(problem: Problem) -> Array | None:
    """The part of the prior's scale that differs among features."""
    scale = problem.penalty.gaussian_scale
    return None if scale is None or scale.shape[-1] == 1 else scale


def suits(problem: Problem) -> bool:
    """Whether one decomposition would serve enough strengths of a Gaussian prior."""
    if problem.penalty.gaussian_scale is None or min(problem.X.shape[-2:]) <= _FEWEST_COLUMNS:
        return False
    designs = count((*problem.design, _shape(problem)), problem.rank)
    return count(problem.system, problem.rank) >= _FEWEST_STRENGTHS * designs


def _decompose(design: Design, shape: Array | None) -> _Decomposition:
    shape = jnp.ones_like(design.squares) if shape is None else shape
    Z, root_weights = design.rows * shape[None], jnp.sqrt(design.row_weights)[:, None]
    rounding = design.rounding + _EIGH_ROUNDINGS * roundoff(Z)
    if design.gram is not None:
        values, vectors = lapack.eigh(design.gram * shape[:, None] * shape[None])
        # An eigenvector's rounding must not move a coefficient that the data never saw.
        left, right = dot(Z, vectors), jnp.where(design.squares[None] == 0, 0, vectors.T)
    else:
        kernel = row_dot(Z.T, Z.T)
        if design.shift is not None:
            # Centring leaves the constant in the null space, where Zᵀ discards whatever is added.
            kernel += jnp.trace(kernel) / len(Z) / design.total * root_weights * root_weights.T
        values, left = lapack.eigh(kernel)
        right, rounding = row_dot(left, Z), rounding + row_dot_error(Z.T)
    return _Decomposition(design, shape, values, left * root_weights, right, rounding)


def _solve(decomposition: _Decomposition, arguments: tuple[Penalty, Target]) -> Solution:
    (design, shape, values, left, right, rounding), (penalty, target) = decomposition, arguments
    scale, response = penalty.scales[0], respond(design, target)
    strength = (penalty.noise / scale[0] if len(scale) == 1 else penalty.noise) ** 2
    residual = response.y - design.predict(response.loc)
    if design.gram is None:
        residual -= design.average(residual)
    whitened = row_dot(row_dot(residual, left) / (values + strength), right)
    # Rounding is relative to the largest eigenvalue.
    error = rounding * (values[-1] + strength) / jnp.maximum(values[0] + strength, 0)
    usable = (error <= 10 * promised_error(error)) & in_range(values[0] + strength)
    error = jnp.where(usable, error, jnp.inf)
    return whitened_solution(response, shape, strength, whitened, error, penalty.valid())


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a problem that this method `suits`."""
    n, p = problem.X.shape[-2:]
    return [
        *design_stages(problem, options, with_gram=p <= n),
        Stage(_decompose, _shape(problem), (n + p) * min(n, p)),
        Stage(_solve, (problem.penalty, problem.target), n + 4 * p),
    ]
