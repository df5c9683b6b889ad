"""A Laplace fit in terms of moments: minimise `½ vᵀA v - bᵀv + Σ l1 |v|`, A with unit diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.moments import Moments, Response, in_range, respond
from jaxmap._data.problem import Solution, Target
from jaxmap._linalg.products import norm
from jaxmap._model.accuracy import promised_gap
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.priors.separable import violations
from jaxmap._solvers.certify import (
    quick_solution,
)


class Hessian(NamedTuple):
    """The matrix A, applied on demand so that a shared Gram matrix stays shared."""

    moments: Moments
    ridge: Array
    unit: Array
    slope: Array  # σ² over the Laplace scale
    movable: Array
    in_range: Array
    valid: Array

    def multiply(self, v: Array) -> Array:
        """`A v`."""
        return self.unit * (self.moments.multiply(self.unit * v) + self.ridge * self.unit * v)


def scale_columns(moments: Moments, penalty: Penalty) -> Hessian:
    """Bring in the noise and the prior's scales."""
    p = len(moments.squares)
    ridge, slope, pinned = penalty.ridge(p), penalty.slope(p), penalty.pinned(p)
    diagonal = moments.squares + ridge
    # Zero may be a square that underflowed, which matters only to a penalty just as small.
    empty = diagonal == 0
    unit = jnp.where(empty, 0, lax.rsqrt(diagonal))
    ordinary = jnp.all(pinned | in_range(diagonal) | (empty & (slope > 0)))
    ordinary &= in_range(penalty.noise**2)
    valid = moments.valid & penalty.valid()
    return Hessian(moments, ridge, unit, slope, ~pinned & ~empty, ordinary, valid)


def excess(descent: Array, l1: Array, positive: bool) -> Array:
    """By how much each correlation exceeds what would keep its coefficient at `loc`."""
    return (descent if positive else jnp.abs(descent)) - l1


class Lasso(NamedTuple):
    """One dataset's problem, with `coef = loc + size · unit · v`."""

    system: Hessian
    target: Target
    response: Response
    size: Array
    correlations: Array  # b
    l1: Array  # inf for a coefficient that cannot move
    baseline: Array  # at most twice the objective at `loc`
    start: Array
    positive: bool
    usable: Array  # False if moments cannot settle this dataset
    valid: Array

    @property
    def steps_taken(self) -> Array:
        """The steps of earlier solvers."""
        return jnp.int32(0) if self.target.steps_taken is None else self.target.steps_taken

    @property
    def max_steps(self) -> Array:
        """The user's limit, if any."""
        limit = self.target.max_steps
        return jnp.int32(jnp.iinfo(jnp.int32).max) if limit is None else limit

    def noise(self, v: Array) -> Array:
        """The rounding error in each entry of `b - A v`."""
        return self.system.moments.rounding * (1 + norm(v)) / 2

    def violations(self, v: Array, descent: Array) -> Array:
        """How far each optimality condition fails, where `descent = b - A v`."""
        return violations(v, descent, self.l1, self.positive)

    def finish(self, v: Array, descent: Array, gap: Array, steps: Array) -> Solution:
        """The answer, trusted if `gap` bounds its objective's excess well within the promise."""
        loc = self.target.loc
        coef = jnp.where(v == 0, loc, loc + self.size * self.system.unit * v)
        trusted = (gap <= promised_gap(v) * self.baseline / 8) | (self.size == 0)
        return quick_solution(
            self.system.moments,
            self.response,
            self.target,
            coef,
            self.size * self.violations(v, descent),
            trusted=trusted & self.usable,
            valid=self.valid,
            steps=steps,
        )


def pose(system: Hessian, target: Target, positive: bool) -> Lasso:
    """Bring in y and `loc`."""
    moments, unit, loc = system.moments, system.unit, target.loc
    response = respond(moments, target.y)
    size = response.size(moments, loc)
    shrink = 1 / jnp.where(size > 0, size, 1)
    correlations = response.correlations - moments.multiply_loc(loc)
    baseline = response.energy - moments.design.total * response.mean**2
    baseline -= jnp.sum(loc * (response.correlations + correlations))
    start = jnp.zeros_like(unit)
    if target.init is not None:
        start = (target.init - loc) / unit * shrink
        allowed = system.movable & jnp.isfinite(start**2) & ((start > 0) | (not positive))
        start = jnp.where(allowed & (size > 0), start, 0)
    valid = system.valid & target.valid() & ~jnp.isnan(response.energy)
    # An empty column with a correlation is one whose squares underflowed.
    hidden = jnp.any((unit == 0) & (jnp.abs(correlations) > system.slope))
    return Lasso(
        system,
        target,
        response,
        size,
        unit * correlations * shrink,
        jnp.where(system.movable, unit * system.slope * shrink, jnp.inf),
        baseline * shrink * shrink - moments.rounding,
        start,
        positive,
        valid & system.in_range & response.in_range & ~hidden,
        valid,
    )
