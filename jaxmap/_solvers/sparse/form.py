"""A Laplace fit by its Gram matrix: minimise `½ vᵀA v - bᵀv + Σ l1 |v|`, A with unit diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.certify import quick_solution
from jaxmap._data.design import Design, Response, in_range, respond
from jaxmap._data.problem import Solution, Target
from jaxmap._linalg.products import norm, roundoff, row_dot_error
from jaxmap._model.accuracy import NEAR_ZERO, promised_gap
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.priors.separable import violations

# A pivot under this many roundings of the Gram matrix has too few digits to go on with.
SMALLEST_PIVOT = 50
# The tableau stands for the inverse of the support's matrix while its relative error is below this.
_LARGEST_DRIFT = 0.02
# The coefficients' errors are held to this share of them all: the first if roundings are
# independent, and the second even if they all fall the same way.
_ALLOWED_ERROR, _WORST_ERROR = 1e-4, 3e-3
# A matrix turns independent errors of deviation 1 into a vector about as long as its Frobenius
# norm. That length varies by the largest eigenvalue, so the bound adds this many of those.
_TAIL_DEVIATIONS = 4


class Hessian(NamedTuple):
    """The matrix A, applied on demand so that a shared Gram matrix stays shared."""

    design: Design
    ridge: Array
    unit: Array
    slope: Array  # σ² over the Laplace scale
    movable: Array
    in_range: Array
    valid: Array

    def multiply(self, v: Array) -> Array:
        """`A v`."""
        return self.unit * (self.design.multiply(self.unit * v) + self.ridge * self.unit * v)

    def row(self, index: Array) -> Array:
        """One row of A, but for its diagonal entry."""
        design, gram = self.design, self.design.gram
        if gram is None:
            row = design.sum_rows(design.weigh(design.X.T[index] - design.mean[index]))
        return (row if gram is None else gram[index]) * self.unit * self.unit[index]


def scale_columns(design: Design, penalty: Penalty) -> Hessian:
    """Add the ridge to the Gram matrix, and scale the columns to give it a unit diagonal."""
    p = len(design.squares)
    ridge, slope, pinned = penalty.ridge(p), penalty.slope(p), penalty.pinned(p)
    diagonal = design.squares + ridge
    # Zero may be a square that underflowed, which matters only to a penalty just as small.
    empty = diagonal == 0
    unit = jnp.where(empty, 0, lax.rsqrt(diagonal))
    ordinary = jnp.all(pinned | in_range(diagonal) | (empty & (slope > 0)))
    ordinary &= in_range(penalty.noise**2)
    return Hessian(design, ridge, unit, slope, ~pinned & ~empty, ordinary, penalty.valid())


def excess(neg_gradient: Array, l1: Array, positive: bool) -> Array:
    """The amount by which each correlation exceeds what would keep its coefficient at `loc`."""
    return (neg_gradient if positive else jnp.abs(neg_gradient)) - l1


def _product_variance(design: Design) -> Array:
    """The variance of a Gram entry's relative error, if its roundings are independent.

    Each term adds a tenth of a rounding to the worst error, and a sixteenth of its square to this.
    """
    return design.rounding**2 * (10 / 16 * roundoff(design.X) / row_dot_error(design.X))


class Lasso(NamedTuple):
    """One dataset's problem, with `coef = loc + size · unit · v`."""

    system: Hessian
    response: Response
    size: Array
    correlations: Array  # b
    l1: Array  # inf for a coefficient that cannot move
    baseline: Array  # at most twice the objective at `loc`
    start: Array
    positive: bool
    usable: Array  # False if the Gram matrix cannot settle this dataset
    valid: Array

    def noise(self, v: Array) -> Array:
        """The rounding error in each entry of `b - A v`."""
        return self.system.design.rounding * (1 + norm(v)) / 2

    def violations(self, v: Array, neg_gradient: Array) -> Array:
        """How far each optimality condition fails, where `neg_gradient = b - A v`."""
        return violations(v, neg_gradient, self.l1, self.positive)

    def certifies(self, v: Array, neg_gradient: Array, diagonal: Array, gain: Array) -> Array:
        """Whether the objective and the coefficients are within the promise, by the Gram matrix.

        A tableau lends only its diagonal: minus that of the inverse on the support, and the Schur
        complements elsewhere. A gradient g along a curvature c moves `g / c` and gains `g² / 2c`.
        `gain` is about the inverse's largest eigenvalue, or inf.
        """
        rounding, noise, support = self.system.design.rounding, self.noise(v), diagonal < 0
        trace, failing = jnp.maximum(-diagonal, 0).sum(), self.violations(v, neg_gradient)
        error = norm(jnp.where(support, failing, 0)) + noise
        # An inactive column is doubtful if the active ones' errors could hide its violation.
        doubt = excess(neg_gradient, self.l1, self.positive) + noise + jnp.sqrt(trace) * error
        doubt = jnp.where(support, 0, jnp.maximum(doubt, 0))
        curvature = jnp.maximum(diagonal - (SMALLEST_PIVOT + trace) * rounding, 0)
        moves = jnp.where(doubt > 0, doubt / curvature, 0)
        gap = (trace * error**2 + jnp.sum(doubt * moves)) / 2
        # Each active gradient is off by the roundings of b and of A v, and by what the solve left.
        count = jnp.maximum(support.sum(dtype=v.dtype), 1)
        variance = _product_variance(self.system.design) * (1 + norm(v) ** 2)
        variance += norm(jnp.where(support, failing, 0)) ** 2 / count
        gain = jnp.minimum(gain, trace)
        distance = jnp.sqrt(variance) * (jnp.sqrt(trace * gain) + _TAIL_DEVIATIONS * gain)
        distance += moves.sum() * jnp.sqrt(1 + trace)
        distance = jnp.maximum(distance / _ALLOWED_ERROR, trace * error / _WORST_ERROR)
        sound = jnp.all(support | (v == 0)) & (rounding * trace < _LARGEST_DRIFT)
        sound &= (jnp.count_nonzero(doubt) <= 1) & (gap <= promised_gap(v) * self.baseline / 8)
        # The promise measures against the coefficients, which may be far smaller than their offset.
        reference = norm(self.coef(v) * self.system.design.lengths)
        reference = jnp.maximum(reference, NEAR_ZERO * self.response.length)
        return sound & (distance * self.size <= reference)

    def coef(self, v: Array) -> Array:
        """The coefficients in the user's units."""
        loc = self.response.loc
        return jnp.where(v == 0, loc, loc + self.size * self.system.unit * v)

    def finish(self, v: Array, diagonal: Array, gain: Array, steps: Array) -> Solution:
        """The answer, trusted if it is well within the promise."""
        coef, neg_gradient = self.coef(v), self.correlations - self.system.multiply(v)
        trusted = self.certifies(v, neg_gradient, diagonal, gain) | (self.size == 0)
        failing, trusted = self.size * self.violations(v, neg_gradient), trusted & self.usable
        return quick_solution(self.response, coef, failing, trusted, self.valid, steps)


def pose(system: Hessian, target: Target, positive: bool) -> Lasso:
    """Complete one dataset's problem with y and `loc`."""
    design, unit, response = system.design, system.unit, respond(system.design, target)
    loc, size, correlations = response.loc, response.size, response.correlations_at_loc()
    shrink = 1 / jnp.where(size > 0, size, 1)
    baseline = response.sum_of_squares - design.total * response.level**2
    baseline -= jnp.sum(loc * (response.correlations + correlations))
    start = jnp.zeros_like(unit)
    if target.init is not None:
        start = (target.init - loc) / unit * shrink
        allowed = system.movable & jnp.isfinite(start**2) & ((start > 0) | (not positive))
        start = jnp.where(allowed & (size > 0), start, 0)
    valid = system.valid & response.valid
    # An empty column with a correlation is one whose squares underflowed.
    hidden = jnp.any((unit == 0) & (jnp.abs(correlations) > system.slope))
    return Lasso(
        system,
        response,
        size,
        unit * correlations * shrink,
        jnp.where(system.movable, unit * system.slope * shrink, jnp.inf),
        baseline * shrink * shrink - design.rounding,
        start,
        positive,
        valid & system.in_range & response.in_range & ~hidden,
        valid,
    )
