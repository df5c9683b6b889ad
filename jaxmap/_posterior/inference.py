"""t and F tests, and intervals, for a batch of posteriors."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options
from jaxmap._eager.program import program
from jaxmap._linalg.elementwise import ratio
from jaxmap._model.distributions import log_f_tail, t_quantile
from jaxmap._model.significance import Significance
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.contrasts import Effects, effects
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.queries import Belief, with_rank


def _read(
    options: Options, belief: Belief, contrasts: Array, jointly: bool
) -> tuple[NoiseEstimate, Effects]:
    rank = max(contrasts.ndim - 2, belief.estimate.status.ndim)
    belief = with_rank(belief, belief.estimate.status.ndim, rank)
    contrasts = lax.broadcast_to_rank(contrasts, rank + 2)
    finite = jnp.isfinite(contrasts).all(-1)
    found = effects(options, belief, jnp.where(finite[..., None], contrasts, 0), jointly)
    return belief.estimate.noise, found._replace(std=jnp.where(finite, found.std, jnp.nan))


def _tested_scale(noise: NoiseEstimate) -> Array:
    """What turns a spread at the given noise, or at 1, into a test's; 1 if nothing can."""
    if noise.least_scale is None:
        return jnp.ones_like(noise.scale)
    return jnp.where(jnp.isfinite(noise.scale), jnp.maximum(noise.scale, noise.least_scale), 1)


def _t_test(effect: Array, std: Array, dof: Array) -> Significance:
    dof, estimable = dof[..., None], jnp.isfinite(std)
    # An effect with no spread is pinned by the prior, or y is all zero. Neither is a discovery.
    defined = estimable & (std > 0) & (dof > 0)
    statistic = jnp.where(defined, effect, 0) / jnp.where(defined, std, 1)
    log_p = log_f_tail(statistic * statistic, jnp.ones_like(dof), dof)
    statistic, log_p = (jnp.where(defined, x, jnp.nan) for x in (statistic, log_p))
    effect, std = (jnp.where(estimable, x, jnp.nan) for x in (effect, std))
    return Significance(
        effect,
        jnp.where(dof > 0, std, jnp.nan),
        statistic,
        jnp.broadcast_to(dof, effect.shape),
        log_p,
    )


def _scaled(std: Array, factor: Array) -> Array:
    finite = jnp.isfinite(std)
    return jnp.where(finite, jnp.where(finite, std, 0) * factor[..., None], jnp.nan)


@program()
def of_coefficients(mean: Array, std: Array, noise: NoiseEstimate) -> Significance:
    """A t test of each coefficient, from the spreads that are stored."""
    if noise.least_scale is not None:
        ordinary = (noise.scale > 0) & jnp.isfinite(noise.scale)
        factor = ratio(_tested_scale(noise), jnp.where(ordinary, noise.scale, 1))
        std = _scaled(std, factor)
    return _t_test(mean, std, noise.dof)


@program(static=1)
def t_test(options: Options, belief: Belief, contrasts: Array) -> Significance:
    """One for each of `(..., m, p)` contrasts."""
    noise, (effect, std, _, _) = _read(options, belief, contrasts, jointly=False)
    return _t_test(effect, _scaled(std, _tested_scale(noise)), noise.dof)


@program(static=1)
def f_test(options: Options, belief: Belief, contrasts: Array) -> Significance:
    """One for all of `(..., q, p)` contrasts."""
    noise, (effect, std, wald, rank) = _read(options, belief, contrasts, jointly=True)
    assert wald is not None and rank is not None
    scale, dof = _tested_scale(noise), jnp.broadcast_to(noise.dof, wald.shape)
    each = _t_test(effect, _scaled(std, scale), dof)
    defined = jnp.isfinite(std).all(-1) & (scale > 0) & (dof > 0) & (rank > 0)
    scale, rank = (jnp.where(defined, x, 1) for x in (scale, rank))
    statistic = jnp.maximum(jnp.where(defined, wald, 0), 0) / scale / scale / rank
    log_p = log_f_tail(statistic, rank, dof, contrasts.shape[-2])
    return Significance(
        each.effect, each.std, blanked(statistic, defined), dof, blanked(log_p, defined)
    )


@program()
def interval(
    mean: Array, std: Array, dof: Array, status: Array, level: Array
) -> tuple[Array, Array]:
    """The central one that holds each coefficient with this probability."""
    quantile = t_quantile(jnp.asarray(level, mean.dtype), jnp.where(dof > 0, dof, 1))
    reach = jnp.where(jnp.isposinf(std), jnp.inf, _scaled(std, quantile))
    return blanked(mean - reach, is_valid(status)), blanked(mean + reach, is_valid(status))
