"""Many prior strengths on one design: one eigendecomposition makes each a division.

With `Z = √W X diag(shape)` and `ZᵀZ = Q Λ Qᵀ`, the offset from `loc` is
`shape · Q (Λ + α)⁻¹ QᵀZᵀ√W r`. When p > n, the eigenvectors of `Z Zᵀ` serve instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.stages import count
from jaxmap._data.moments import Moments, in_range, moment_stages, respond
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, norm, roundoff, row_dot, row_dot_error
from jaxmap._model.accuracy import promised_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.certify import allowed_error, quick_solution

# An eigendecomposition costs about as much as this many Cholesky factorisations.
_FEWEST_STRENGTHS = 8
# With this few columns, solving each dataset afresh costs nothing to speak of.
_FEWEST_COLUMNS = 8
_EIGH_ROUNDINGS = 8


class _Decomposition(NamedTuple):
    moments: Moments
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
    if problem.target.tilt is not None:
        return False
    designs = count((*problem.design, _shape(problem)), problem.rank)
    return count(problem.system, problem.rank) >= _FEWEST_STRENGTHS * designs


def _decompose(moments: Moments, shape: Array | None) -> _Decomposition:
    design = moments.design
    n, p = design.X.shape
    shape = jnp.ones_like(moments.squares) if shape is None else shape
    root_weights = jnp.sqrt(design.row_weights)[:, None]
    Z = root_weights * (design.X - moments.mean[None]) * shape[None]
    if moments.gram is not None:
        values, vectors = lapack.eigh(moments.gram * shape[:, None] * shape[None])
        # An eigenvector's rounding must not move a coefficient that the data never saw.
        left, right = dot(Z, vectors), jnp.where(moments.squares[None] == 0, 0, vectors.T)
    else:
        kernel = row_dot(Z.T, Z.T)
        if design.shift is not None:
            # Centring leaves the constant in the null space, where Zᵀ discards whatever is added.
            kernel += jnp.trace(kernel) / n / design.total * root_weights * root_weights.T
        values, left = lapack.eigh(kernel)
        right = row_dot(left, Z)
    rounding = (
        moments.rounding + _EIGH_ROUNDINGS * roundoff(Z) + (row_dot_error(Z.T) if p > n else 0)
    )
    return _Decomposition(moments, shape, values, left * root_weights, right, rounding)


def _solve(spectrum: _Decomposition, arguments: tuple[Penalty, Target]) -> Solution:
    penalty, target = arguments
    moments, shape, values = spectrum.moments, spectrum.shape, spectrum.values
    assert penalty.gaussian_scale is not None
    scale = penalty.gaussian_scale
    strength = (penalty.noise / scale[0] if len(scale) == 1 else penalty.noise) ** 2
    response = respond(moments, target)
    loc = jnp.broadcast_to(target.loc, shape.shape)
    residual = response.y - moments.design.predict(loc)
    if moments.gram is None:
        residual -= moments.design.average(residual)
    whitened = row_dot(row_dot(residual, spectrum.left) / (values + strength), spectrum.right)
    coef = loc + shape * whitened

    lengths = moments.lengths
    descent = shape * (response.correlations - moments.multiply(coef)) - strength * whitened
    violations = descent / jnp.sqrt((shape * lengths) ** 2 + strength)
    # Rounding is relative to the largest eigenvalue, and the longest column converts the units.
    contraction = spectrum.rounding * (values[-1] + strength) / jnp.maximum(values[0] + strength, 0)
    error = contraction * (norm(whitened) * jnp.max(shape * lengths) + norm(loc * lengths))
    trusted = error <= allowed_error(moments, response, coef)
    trusted &= (contraction <= 10 * promised_error(coef)) & in_range(values[0] + strength)
    return quick_solution(moments, response, target, coef, violations, trusted, penalty.valid())


def stages(problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for a problem that this method `suits`."""
    n, p = problem.X.shape[-2:]
    return [
        *moment_stages(problem, options, with_gram=p <= n),
        Stage(_decompose, _shape(problem), (n + p) * min(n, p)),
        Stage(_solve, (problem.penalty, problem.target), n + 4 * p),
    ]
