"""t and F tests, and intervals, for a batch of posteriors."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmap._data.problem import Options
from jaxmap._linalg.products import apply, dot, roundoff
from jaxmap._model.significance import Significance
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.queries import Belief
from jaxmap._posterior.roots import CovarianceFactor
from jaxmap._runtime.program import program
from jaxmap._statistics import tails
from jaxmap._statistics.freedom import dof_of
from jaxmap.core.derivatives import inverse_root

# A contrast depends on the others if this many roundings for each could account for what it adds.
_ROUNDINGS = 8


def _errors(jointly: bool, factor: CovarianceFactor, contrasts: Array) -> tuple:
    rows, joint = contrasts, None
    if jointly:
        cov = factor.cov(contrasts)
        joint = inverse_root(cov, _ROUNDINGS * len(cov) * roundoff(cov) * jnp.diag(cov))
    if factor.has_intercept(contrasts):
        rows = jnp.column_stack(factor.about_mean(contrasts))
    return rows, factor.std(contrasts), joint


def _effects(shared: tuple, mean: tuple[Array, Array]) -> tuple:
    contrasts, std, joint = shared
    effect = apply(contrasts, mean[0] + mean[1])
    if joint is None:
        return effect, std
    root, pivots = joint
    return effect, std, jnp.sum(dot(effect, root) ** 2), jnp.sum(pivots > 0, dtype=std.dtype)


def _read(options: Options, belief: Belief, contrasts: Array, jointly: bool) -> tuple:
    """Return the noise, the dof, each effect and its error, and any Wald statistic and its rank."""
    belief, contrasts, finite = belief.against(contrasts)
    contrasts = jnp.where(finite[..., None], contrasts, 0)
    mean: tuple = belief.mean, jax.lax.stop_gradient(belief.estimate.remainder)
    if contrasts.shape[-1] > belief.mean.shape[-1]:  # the level stands in the intercept's place
        mean = tuple(
            jnp.concatenate([x, jnp.nan_to_num(level)[..., None]], -1)
            for x, level in zip(mean, belief.estimate.sums.level, strict=True)
        )
    shapes = (belief.blank(contrasts.shape[-2]),) * 2 + (belief.blank(),) * 2 * jointly
    steps = (partial(_errors, jointly), contrasts), (_effects, mean)
    effect, std, *more = belief.read(options, shapes, *steps)
    dof = dof_of(options, belief, contrasts, std, jointly)
    return belief.estimate.noise, dof, effect, jnp.where(finite, std, jnp.nan), *more


def _times(std: Array, factor: Array) -> Array:
    finite = jnp.isfinite(std)
    return jnp.where(finite, jnp.where(finite, std, 0) * factor[..., None], jnp.nan)


def _t_test(
    options: Options, effect: Array, std: Array, noise: NoiseEstimate, dof: Array | None = None
) -> Significance:
    """Test effects whose standard errors are those at the given noise, or at 1."""
    std, dof = _times(std, noise.tested_scale), noise.dof[..., None] if dof is None else dof
    estimable = jnp.isfinite(std)
    # An effect with no error is pinned by the prior, or y is all zero. Neither is a discovery.
    defined = estimable & (std > 0) & (dof > 0)
    statistic = jnp.where(defined, effect, 0) / jnp.where(defined, std, 1)
    log_p = tails.log_f_tail(options, statistic * statistic, jnp.ones_like(dof), dof)
    statistic, log_p = (jnp.where(defined, x, jnp.nan) for x in (statistic, log_p))
    effect, std = jnp.where(estimable, effect, jnp.nan), jnp.where(dof > 0, std, jnp.nan)
    return Significance(effect, std, statistic, jnp.broadcast_to(dof, effect.shape), log_p)


of_coefficients = program(static=1)(_t_test)


@program(static=1)
def dof_of_coefficients(options: Options, belief: Belief, std: Array) -> Array:
    """Return the degrees of freedom of each coefficient's test."""
    return dof_of(options, belief, None, std)


@program(static=1)
def t_test(options: Options, belief: Belief, contrasts: Array) -> Significance:
    """Test each of `(..., m, p)` contrasts, or one of shape `(p,)`."""
    noise, dof, effect, std = _read(options, belief, jnp.atleast_2d(contrasts), jointly=False)
    found = _t_test(options, effect, std, noise, dof)
    return jax.tree.map(lambda x: x[..., 0], found) if contrasts.ndim == 1 else found


@program(static=1)
def f_test(options: Options, belief: Belief, contrasts: Array) -> Significance:
    """Test all of `(..., q, p)` contrasts at once."""
    noise, dof, effect, std, wald, rank = _read(
        options, belief, jnp.atleast_2d(contrasts), jointly=True
    )
    scale, dof = noise.tested_scale, jnp.broadcast_to(dof[..., 0], wald.shape)
    defined = jnp.isfinite(std).all(-1) & (scale > 0) & (dof > 0) & (rank > 0)
    if noise.freedom is None:  # fewer clusters than contrasts leave a sandwich singular
        defined &= (rank == std.shape[-1]) | (rank < dof)
    effect = jnp.where(jnp.isfinite(std), effect, jnp.nan)
    std = blanked(_times(std, scale), dof > 0)
    scale, rank = (jnp.where(defined, x, 1) for x in (scale, rank))
    statistic = jnp.maximum(jnp.where(defined, wald, 0), 0) / scale / scale / rank
    dofs, most = (rank[..., None], dof[..., None]), std.shape[-1]
    log_p = tails.log_f_tail(options, statistic[..., None], *dofs, most)[..., 0]
    return Significance(effect, std, blanked(statistic, defined), dof, blanked(log_p, defined))


@program(static=1)
def interval(
    options: Options,
    mean: Array,
    std: Array,
    dof: Array,
    dofs: Array | None,
    status: Array,
    level: ArrayLike,
) -> tuple[Array, Array]:
    """Return the central interval that holds each coefficient with this probability.

    `dofs` has any degrees of freedom that take the place of the noise's `dof`.
    """
    level = jnp.full((1,) * mean.ndim, level, mean.dtype)
    dofs = dof[..., None] if dofs is None else dofs
    quantile = tails.t_quantile(options, level, jnp.where(dofs > 0, dofs, 1))
    finite = jnp.isfinite(std)
    reach = jnp.where(finite, jnp.where(finite, std, 0) * quantile, std)
    reach = jnp.where((dofs > 0) | (std == 0), reach, jnp.inf)
    return blanked(mean - reach, is_valid(status)), blanked(mean + reach, is_valid(status))
