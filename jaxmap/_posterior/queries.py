"""Read spreads, predictions and draws from a batch of posteriors.

A spread is worked out once for the datasets that share it, and broadcast afterward.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.memory import require_memory
from jaxmap._data.problem import Options, decomposed
from jaxmap._eager.program import program
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._model.likelihoods.base import INVERSE_LINKS, Likelihood
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.covariance import Dense
from jaxmap._posterior.design import Design
from jaxmap._posterior.estimate import Estimate
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.system import System, system_stages, width_of
from jaxmap._solvers.cascade import blank, map_widely


class Belief(NamedTuple):
    """A batch of posteriors. Each part has batch axes of length 1 where it is shared."""

    penalty: Penalty
    design: Design
    estimate: Estimate
    loc: Array
    # Minus the data term's gradient at the stored mean, where the objective is quadratic.
    slope: Array | None

    @property
    def centre(self) -> tuple[Array, Pair]:
        """The mean, and the fit at the mean row. No NaN must reach a shared array's gradient."""
        valid = is_valid(self.estimate.status)[..., None]
        return jnp.where(valid, self.estimate.mean, 0), self.estimate.sums.level

    def read(self, options: Options, shapes: Any, *steps: tuple[Callable, Any]) -> Any:
        """Each dataset's `System`, taken through functions that have arguments of their own."""
        rank, mean = self.estimate.status.ndim, self.estimate.mean
        functions, arguments = zip(*steps, strict=True)
        floats = 3 * sum(x.size for x in jax.tree.leaves(shapes))

        def pipeline(tree: tuple, options: Options) -> list[Stage]:
            first = system_stages(tree[1], decomposed(tree[0], options), options)
            sizes = [sum(math.prod(x.shape[rank:]) for x in jax.tree.leaves(a)) for a in tree[2]]
            rest = zip(functions, tree[2], sizes, strict=True)
            return [*first, *(Stage(run, given, floats + 3 * size) for run, given, size in rest)]

        found = map_widely(pipeline, options, (self.penalty, self.design, arguments), rank, shapes)
        require_memory(
            [blank(mean.dtype, *mean.shape[:-1], *x.shape) for x in jax.tree.leaves(shapes)]
        )
        return jax.tree.map(partial(blanked, valid=is_valid(self.estimate.status)), found)

    def blank(self, *shape: int) -> Any:
        """Stands for an array of one dataset."""
        return blank(self.estimate.mean.dtype, *shape)


def with_rank(tree: Any, rank: int, wanted: int) -> Any:
    """Give leaves that have `rank` batch axes more, of length 1, in front."""
    return jax.tree.map(lambda leaf: lax.expand_dims(leaf, range(wanted - rank)), tree)


@program(static=1)
def std(options: Options, belief: Belief) -> Array:
    """Each coefficient's standard deviation."""
    shape = belief.blank(belief.estimate.mean.shape[-1])
    return belief.read(options, shape, (lambda system, _: system.std, None))


def _cov(system: System, _: None) -> Array:
    spread, like = system.spread, system.scatter.rows
    identity = jnp.eye(like.shape[1], dtype=like.dtype)
    root = spread.inverse.root if isinstance(spread, Dense) else spread.project(identity)
    cov = row_dot(root.T, root.T)
    cov = cov if system.gains is None else with_derivative(cov, system.gains[0].cov)
    null = lax.stop_gradient(spread.null_space())
    null = ratio(null, norm(null, 1)[:, None])
    cosines = dot(null, null.T) + jnp.diag(spread.marginals()[1].astype(cov.dtype))
    infinite = jnp.abs(cosines) > math.sqrt(roundoff(system.model.dtype))
    return jnp.where(infinite, jnp.copysign(jnp.inf, cosines), cov / 2 + cov.T / 2)


@program(static=1)
def cov(options: Options, belief: Belief) -> Array:
    """The coefficients' covariance."""
    found = belief.read(options, belief.blank(*belief.estimate.mean.shape[-1:] * 2), (_cov, None))
    spread = belief.estimate.noise.spread
    return jnp.where(found < 0, -spread(spread(-found)), spread(spread(found)))


def _level_std(system: System) -> Array:
    """The spread of the fitted value at the mean row, if there are any rows."""
    return ratio(system.model.noise, square_root(system.scatter.weight.value))


def _at_rows(fit_intercept: bool, noisy: bool, system: System, X: Array) -> tuple[Array, Array]:
    """The rows about the mean row, where a large offset has cancelled; and their spreads."""
    X = (X - system.scatter.mean.high[None]) - system.scatter.mean.low[None]
    own = [_level_std(system)] * fit_intercept + [system.model.noise] * noisy
    std = length(jnp.stack(jnp.broadcast_arrays(length(system.spread.project(X), 1), *own)), 0)
    if system.gains is not None:
        variance = jnp.sum(dot(X, system.gains[0].cov) * X, 1) + sum(part * part for part in own)
        std = square_root(with_derivative(std * std, variance))
    unbounded = system.spread.is_unbounded(X) | (~system.scatter.has_rows & fit_intercept)
    return X, jnp.where(unbounded, jnp.inf, std)


@program(static=1)
def intercept_std(options: Options, belief: Belief) -> Array:
    """The intercept's standard deviation."""

    def at_zero(system: System, _: None) -> Array:
        zeros = jnp.zeros_like(system.scatter.rows[:1])
        return _at_rows(options.fit_intercept, False, system, zeros)[1][0]

    return belief.estimate.noise.spread(belief.read(options, belief.blank(), (at_zero, None)))


@program(static=2)
def predictive(options: Options, noisy: bool, belief: Belief, X: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation of y at new rows."""
    rank = max(X.ndim - 2, belief.estimate.status.ndim)
    belief, X = (
        with_rank(belief, belief.estimate.status.ndim, rank),
        lax.broadcast_to_rank(X, rank + 2),
    )
    # A row that is not finite predicts NaN, and reaches no gradient.
    finite = jnp.isfinite(X).all(-1)
    rows = partial(_at_rows, options.fit_intercept, noisy), jnp.where(finite[..., None], X, 0)
    means = (lambda rows, fit: (dot(rows[0], fit[0]) + fit[1].value, rows[1])), belief.centre
    mean, std = belief.read(options, (belief.blank(X.shape[-2]),) * 2, rows, means)
    return jnp.where(finite, mean, jnp.nan), jnp.where(
        finite, belief.estimate.noise.spread(std), jnp.nan
    )


@program(static=1)
def through_link(
    link: str | None,
    linear: Array,
    std: Array,
    offset: Array,
    noise: tuple[Likelihood, Array] | None,
) -> tuple[Array, Array]:
    """The mean and the spread of y from those of the predictor, with a likelihood's own noise."""
    rank = max(linear.ndim, offset.ndim)
    linear, std, offset = jnp.broadcast_arrays(
        *(lax.broadcast_to_rank(x, rank) for x in (linear, std, offset))
    )
    mean, std = jax.jvp(INVERSE_LINKS[link], (linear + offset,), (std,))
    if noise is None:
        return mean, std
    likelihood, scale = jax.tree.map(lambda x: lax.broadcast_to_rank(x[..., None], rank), noise)
    return mean, jnp.hypot(std, square_root(likelihood._variance(mean, scale)))


def _draw(fit_intercept: bool, system: System, mean: Array, level: Pair, normals: Array) -> tuple:
    spread, scatter = system.spread, system.scatter
    coef = mean[None] + spread.colour(normals[:, :-1])
    intercept = jnp.zeros_like(coef[:, 0])
    if fit_intercept:
        intercept = level.value + _level_std(system) * normals[:, -1]
        intercept -= dot(coef, scatter.mean.value)
        unbounded = spread.is_unbounded(scatter.mean.value[None]) | ~scatter.has_rows[None]
        intercept = jnp.where(unbounded, jnp.copysign(jnp.inf, normals[:, -1]), intercept)
    infinite = jnp.copysign(jnp.inf, normals[:, : len(mean)])
    unbounded = spread.marginals()[1][None] | ~jnp.isfinite(coef)
    return jnp.where(unbounded, infinite, coef), intercept


@partial(jax.jit, static_argnums=(0, 1))
def sample(options: Options, shape: tuple[int, ...], belief: Belief, key: Array) -> tuple:
    """Joint draws of the coefficients and the intercept, independent across the batch."""
    (*batch, p), draws = belief.estimate.mean.shape, math.prod(shape)
    width = width_of(belief.design, belief.penalty) + 1
    normals = jax.random.normal(key, (*batch, draws, width), belief.estimate.mean.dtype)
    keys = jax.random.key_data(jax.random.split(jax.random.fold_in(key, 1), tuple(batch)))
    impl = jax.random.key_impl(key)

    def draw(system: System, arguments: tuple) -> tuple[Array, Array]:
        mean, level, normals, noise, own_key = arguments
        levels = noise.draw(jax.random.wrap_key_data(own_key, impl=impl), draws)
        return _draw(options.fit_intercept, system, mean, level, normals * levels[:, None])

    step = draw, (*belief.centre, normals, belief.estimate.noise, keys)
    found = belief.read(options, (belief.blank(draws, p), belief.blank(draws)), step)
    coef, intercept = (jnp.moveaxis(part, len(batch), 0) for part in found)
    return coef.reshape(*shape, *batch, p), intercept.reshape((*shape, *batch))
