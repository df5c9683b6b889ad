"""A Laplace fit in terms of moments: minimise `½ vᵀA v - bᵀv + Σ l1 |v|`, A with unit diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching import Stage
from jaxmap._linalg.products import norm
from jaxmap._moments import Moments, Response, in_range, moment_stages, respond
from jaxmap._priors import reciprocal
from jaxmap._problem import Options, Penalty, Problem, Solution, Target, quick_status, solution

# The Gram matrix is formed unless it is this many times the size of X.
_WIDEST_GRAM = 4


def promised_gap(like: Array) -> float:
    """How far the objective may lie above its minimum, relative to the objective at `loc`."""
    return 1e-6 if like.dtype == jnp.float32 else 1e-12


class Scaled(NamedTuple):
    """The matrix A, applied on demand so that a shared Gram matrix stays shared."""

    moments: Moments
    ridge: Array
    unit: Array
    l1: Array
    movable: Array
    in_range: Array
    valid: Array

    def matrix(self) -> Array:
        """A itself."""
        assert self.moments.gram is not None
        scaled = self.moments.gram * self.unit[:, None] * self.unit[None]
        return jnp.where(jnp.eye(len(self.unit), dtype=bool), 1, scaled)

    def multiply(self, v: Array) -> Array:
        """`A v`."""
        return self.unit * (self.moments.multiply(self.unit * v) + self.ridge * self.unit * v)

    def row(self, index: Array) -> Array:
        """One row of A."""
        moments = self.moments
        row = (
            moments.correlate(moments.X[:, index])[0]
            if moments.gram is None
            else moments.gram[index]
        )
        return jnp.where(jnp.arange(len(row)) == index, 1, row * self.unit * self.unit[index])


def _scale(moments: Moments, penalty: Penalty) -> Scaled:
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


class Lasso(NamedTuple):
    """One dataset's problem, with `coef = loc + size · unit · v`."""

    system: Scaled
    response: Response
    loc: Array
    size: Array
    correlations: Array  # b
    l1: Array
    baseline: Array  # at most twice the objective at `loc`
    start: Array
    positive: Array
    usable: Array  # False if moments cannot settle this dataset
    valid: Array

    @property
    def kinked(self) -> Array:
        """The coefficients that can rest at `loc`."""
        return (self.l1 > 0) | self.positive

    def excess(self, pull: Array) -> Array:
        """By how much each correlation exceeds what would keep its coefficient at `loc`."""
        return jnp.where(self.positive, pull, jnp.abs(pull)) - self.l1

    def noise(self, v: Array) -> Array:
        """The rounding error in each entry of `b - A v`."""
        return self.system.moments.rounding * (1 + norm(v)) / 2

    def violations(self, v: Array, pull: Array) -> Array:
        """How far each optimality condition fails, where `pull = b - A v`."""
        failing = jnp.where(v == 0, jnp.maximum(self.excess(pull), 0), pull - self.l1 * jnp.sign(v))
        return jnp.where(self.system.movable, failing, 0)

    def finish(
        self, v: Array, pull: Array, sound: Array, gap: Array, steps: Array, target: Target
    ) -> Solution:
        """The answer, trusted if `gap` bounds its objective's excess well within the promise."""
        coef = jnp.where(v == 0, self.loc, self.loc + self.size * self.system.unit * v)
        optimality = jnp.abs(self.violations(v, pull)).max()
        trusted = self.usable & sound & (gap <= promised_gap(v) * self.baseline / 8)
        trusted |= self.usable & (self.size == 0)
        status = quick_status(trusted & jnp.isfinite(coef).all(), optimality, target)
        intercept = self.response.intercept(self.system.moments, coef)
        return solution(coef, intercept, status, steps, optimality, self.valid)


def pose(system: Scaled, target: Target, options: Options) -> Lasso:
    """Bring in y and `loc`."""
    moments, unit = system.moments, system.unit
    response = respond(moments, target.y, options.fit_intercept)
    loc = jnp.broadcast_to(target.loc, unit.shape)
    explained = moments.multiply(loc)
    size = jnp.sqrt(response.energy) + norm(loc * jnp.sqrt(moments.squares))
    shrink = 1 / jnp.where(size > 0, size, 1)
    correlations = response.correlations - explained
    baseline = response.energy - moments.total * response.mean**2
    baseline -= jnp.sum(loc * (response.correlations + correlations))
    start = jnp.zeros_like(loc)
    if target.init is not None:
        start = (target.init - loc) / unit * shrink
        allowed = system.movable & jnp.isfinite(start**2) & ((start > 0) | (not options.positive))
        start = jnp.where(allowed & (size > 0), start, 0)
    valid = system.valid & target.valid() & ~jnp.isnan(response.energy)
    # An empty column with a correlation is one whose squares underflowed.
    hidden = jnp.any((unit == 0) & (jnp.abs(correlations) > system.l1))
    return Lasso(
        system,
        response,
        loc,
        size,
        unit * correlations * shrink,
        unit * system.l1 * shrink,
        baseline * shrink * shrink - moments.rounding,
        start,
        jnp.bool_(options.positive),
        valid & system.in_range & response.in_range & ~hidden,
        valid,
    )


def lasso_stages(problem: Problem, options: Options) -> list[Stage]:
    """The stages that take X, the weights and the penalty to `Scaled`."""
    n, p = problem.X.shape[-2:]
    return [*moment_stages(problem, options, p <= _WIDEST_GRAM * n), Stage(_scale, 2 * p)]
