"""What the methods that pivot on the Gram matrix share: its rows, and the check of an answer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.moments import moment_stages
from jaxmap._data.problem import Options, Problem
from jaxmap._linalg.products import combine_rows
from jaxmap._solvers.sparse.form import Hessian, Lasso, excess, scale_columns

# A pivot under this many roundings of the Gram matrix has too few digits to go on with.
SMALLEST_PIVOT = 50
# A violation under this many roundings of ‖y‖ does not bring a column in.
SLACK_ROUNDINGS = 4
# The Gram matrix is formed unless it is more than this many times the size of X.
_WIDEST_GRAM = 4
# The tableau stands for the inverse of the support's matrix while its relative error is below this.
_LARGEST_DRIFT = 0.02
# A violation of more than this many times its own rounding means that the method stopped short.
_LARGEST_VIOLATION = 4


def entry(array: Array, index: Array) -> Array:
    """`array[index]`, without the arithmetic that negative indices need."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class HessianRows(NamedTuple):
    """The least that gives a row of A."""

    source: Array | tuple[Array, Array, Array]  # the Gram matrix, or X, the weights and the mean
    unit: Array

    @classmethod
    def of(cls, system: Hessian) -> "HessianRows":
        """From the Gram matrix if there is one."""
        design, gram = system.moments.design, system.moments.gram
        data = (design.X, design.row_weights, system.moments.mean)
        return cls(data if gram is None else gram, system.unit)

    def at(self, index: Array, own: bool = False) -> Array:
        """One row, but for its diagonal entry. `own` says that no other dataset shares X."""
        if isinstance(self.source, tuple):
            X, weights, mean = self.source
            row = combine_rows(weights * (entry(X.T, index) - entry(mean, index)), X, own)
        else:
            row = entry(self.source, index)
        return row * self.unit * entry(self.unit, index)


def certified_gap(
    lasso: Lasso, point: Array, descent: Array, support: Array, diagonal: Array
) -> Array:
    """Bound how far the objective is above its minimum, by the Gram matrix and not the tableau.

    The tableau lends only its diagonal: minus that of the inverse on the support, and the Schur
    complements elsewhere. A gradient g in a direction of curvature c can gain `g² / 2c`.
    """
    rounding, noise = lasso.system.moments.rounding, lasso.noise(point)
    inverse_trace = jnp.where(support, jnp.abs(diagonal), 0).sum()
    failing = lasso.violations(point, descent)
    doubt = jnp.where(support, 0, jnp.maximum(excess(descent, lasso.l1, lasso.positive) + noise, 0))
    curvature = jnp.maximum(diagonal - SMALLEST_PIVOT * rounding, 0)
    gap = inverse_trace * (jnp.where(support, failing**2, 0).sum() + noise**2)
    gap += jnp.where(doubt > 0, doubt**2 / curvature, 0).sum()
    sound = jnp.all((support | (point == 0)) & (jnp.abs(failing) <= _LARGEST_VIOLATION * noise))
    return jnp.where(sound & (rounding * inverse_trace < _LARGEST_DRIFT), gap / 2, jnp.inf)


def scaled_stages(problem: Problem, options: Options) -> list[Stage]:
    """The stages that take X, the weights and the penalty to `Hessian`."""
    n, p = problem.X.shape[-2:]
    return [
        *moment_stages(problem, options, with_gram=p <= _WIDEST_GRAM * n),
        Stage(scale_columns, problem.penalty, 2 * p),
    ]
