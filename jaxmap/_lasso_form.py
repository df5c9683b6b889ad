"""A Laplace fit in terms of moments: minimise `½ vᵀA v - bᵀv + Σ l1 |v|`, A with unit diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.products import norm
from jaxmap._moments import Moments, Response, in_range, respond
from jaxmap._priors import reciprocal
from jaxmap._problem import Penalty, Solution, Target, quick_status, solution


def promised_gap(like: Array) -> float:
    """How far the objective may lie above its minimum, relative to the objective at `loc`."""
    return 1e-6 if like.dtype == jnp.float32 else 1e-12


class Scaled(NamedTuple):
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


def scale_columns(moments: Moments, penalty: Penalty) -> Scaled:
    """Bring in the noise and the prior's scales."""
    assert penalty.laplace_scale is not None
    noise, ridge = penalty.noise, jnp.zeros_like(moments.squares)
    if penalty.gaussian_scale is not None:
        ridge += (noise * reciprocal(penalty.gaussian_scale)) ** 2
    diagonal = moments.squares + ridge
    # Zero may be a square that underflowed, which matters only to a penalty just as small.
    empty = diagonal == 0
    unit = jnp.where(empty, 0, lax.rsqrt(diagonal))
    slope = noise * reciprocal(penalty.laplace_scale) * noise
    pinned = penalty.pinned(len(unit))
    ordinary = jnp.all(pinned | in_range(diagonal) | (empty & (slope > 0))) & in_range(noise**2)
    valid = moments.valid & penalty.valid()
    return Scaled(moments, ridge, unit, slope, ~pinned & ~empty, ordinary, valid)


def excess(pull: Array, l1: Array, positive: bool) -> Array:
    """By how much each correlation exceeds what would keep its coefficient at `loc`."""
    return (pull if positive else jnp.abs(pull)) - l1


class Lasso(NamedTuple):
    """One dataset's problem, with `coef = loc + size · unit · v`."""

    system: Scaled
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

    def violations(self, v: Array, pull: Array) -> Array:
        """How far each optimality condition fails, where `pull = b - A v`."""
        at_loc = jnp.maximum(excess(pull, self.l1, self.positive), 0)
        return jnp.where(v == 0, at_loc, pull - self.l1 * jnp.sign(v))

    def finish(self, v: Array, pull: Array, gap: Array, steps: Array) -> Solution:
        """The answer, trusted if `gap` bounds its objective's excess well within the promise."""
        loc = self.target.loc
        coef = jnp.where(v == 0, loc, loc + self.size * self.system.unit * v)
        optimality = jnp.abs(self.violations(v, pull)).max()
        trusted = (gap <= promised_gap(v) * self.baseline / 8) | (self.size == 0)
        trusted &= self.usable & jnp.isfinite(coef).all()
        status = quick_status(trusted, optimality, self.target)
        intercept = self.response.intercept(self.system.moments, coef)
        return solution(coef, intercept, status, steps, optimality, self.valid)


def pose(system: Scaled, target: Target, positive: bool) -> Lasso:
    """Bring in y and `loc`."""
    moments, unit, loc = system.moments, system.unit, target.loc
    response = respond(moments, target.y)
    size = jnp.sqrt(response.energy) + norm(loc * jnp.sqrt(moments.squares))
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
