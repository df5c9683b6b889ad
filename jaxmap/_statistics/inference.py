"""t and F tests, and intervals, for a batch of posteriors."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp
from jax.typing import ArrayLike

from jaxmap._data.problem import Options
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import apply, dot, roundoff
from jaxmap._model.significance import Significance, on_one_side
from jaxmap._model.status import blanked, is_valid
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.queries import Belief
from jaxmap._posterior.roots import CovarianceFactor
from jaxmap._runtime.program import program
from jaxmap._statistics import averaged, tails
from jaxmap._statistics.basis import independent_contrasts
from jaxmap._statistics.corrected import Correction, correction
from jaxmap._statistics.nuisance import Nuisance


def _errors(jointly: bool, factor: CovarianceFactor, contrasts: Array) -> tuple:
    rows, joint = contrasts, None
    if jointly:
        joint = independent_contrasts(factor.cov(contrasts))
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
    """Return the two aligned; each effect and its error; and any Wald statistic and its rank."""
    belief, contrasts, finite = belief.against(contrasts)
    contrasts = jnp.where(finite[..., None], contrasts, 0)
    mean: tuple = belief.mean, lax.stop_gradient(belief.estimate.remainder)
    if contrasts.shape[-1] > belief.mean.shape[-1]:  # the level stands in the intercept's place
        mean = tuple(
            jnp.concatenate([x, jnp.nan_to_num(level)[..., None]], -1)
            for x, level in zip(mean, belief.estimate.sums.level, strict=True)
        )
    shapes = (belief.blank(contrasts.shape[-2]),) * 2 + (belief.blank(),) * 2 * jointly
    steps = (partial(_errors, jointly), contrasts), (_effects, mean)
    effect, std, *more = belief.read(options, shapes, *steps)
    return belief, contrasts, effect, jnp.where(finite, std, jnp.nan), *more


def _times(std: Array, factor: Array) -> Array:
    finite = jnp.isfinite(std)
    return jnp.where(finite, jnp.where(finite, std, 0) * factor[..., None], jnp.nan)


def _corrected(options: Options, belief: Belief, contrasts: Array | None) -> tuple[Array, Array]:
    """Return the factor on each t under a sandwich, and its dof."""
    assert belief.sandwich is not None
    if contrasts is None:
        eye = jnp.eye(belief.mean.shape[-1], dtype=belief.mean.dtype)
        contrasts = lax.broadcast_to_rank(eye, belief.mean.ndim + 1)
    found, own = (
        correction(options, belief.sandwich, contrasts[..., None, :]),
        belief.estimate.noise.dof,
    )
    usable = (found.rank > 0) & (found.doubt > 0) & (found.bias > 0) & (own[..., None] > 0)
    dof = jnp.where(usable, ratio(1.0, found.doubt), 0 * jnp.minimum(own, 1)[..., None])
    return square_root(jnp.where(usable, found.bias, 1)), dof


def _t_test(
    options: Options,
    side: int,
    effect: Array,
    std: Array,
    noise: NoiseEstimate,
    belief: Belief | None = None,
    contrasts: Array | None = None,
) -> Significance:
    """Test effects whose standard errors are those at the given noise, or at 1."""
    std, dof = _times(std, noise.tested_scale), noise.dof[..., None]
    estimable, has_dof = jnp.isfinite(std), dof > 0
    # An effect with no error is pinned by the prior, or y is all zero. Neither is a discovery.
    defined = estimable & (std > 0) & has_dof
    statistic = jnp.where(defined, effect, 0) / jnp.where(defined, std, 1)
    if belief and belief.sandwich:
        factor, dof = _corrected(options, belief, contrasts)
        statistic *= factor
    elif belief and belief.nuisance:
        dof, log_p = averaged.t_tests(options, side, belief, contrasts, std, statistic)
    if not (belief and isinstance(belief.nuisance, Nuisance)):
        log_p = tails.log_f_tail(options, statistic * statistic, jnp.ones_like(dof), dof)
        log_p = on_one_side(side, statistic, log_p) if side else log_p
    statistic, log_p = (jnp.where(defined & (dof > 0), x, jnp.nan) for x in (statistic, log_p))
    effect, std = jnp.where(estimable, effect, jnp.nan), jnp.where(has_dof, std, jnp.nan)
    return Significance(effect, std, statistic, jnp.broadcast_to(dof, effect.shape), log_p, 1)


of_coefficients = program(static=2)(_t_test)


@program(static=2)
def t_test(options: Options, side: int, belief: Belief, contrasts: Array) -> Significance:
    """Test each of `(..., m, p)` contrasts, or one of shape `(p,)`."""
    belief, rows, effect, std = _read(options, belief, jnp.atleast_2d(contrasts), jointly=False)
    found = _t_test(options, side, effect, std, belief.estimate.noise, belief, rows)
    if contrasts.ndim > 1:
        return found
    return Significance(*(x[..., 0] for x in jax.tree.leaves(found)))  # type: ignore[call-arg]


def _hotelling(options: Options, found: Correction, wald: Array, most: int) -> tuple[Array, ...]:
    """Return F, its dof and its log p-value, for a sandwich's Wald statistic."""
    usable = (found.rank > 0) & (found.doubt > 0) & (found.doubt * (found.rank - 1) < 1)
    rank, doubt, bias = (jnp.where(usable, x, 1) for x in (found.rank, found.doubt, found.bias))
    wald, whole = wald[..., None] * bias, 1 / doubt
    dof = whole - rank + 1
    statistic = wald * dof / (whole * rank)
    log_p = tails.log_f_tail(options, statistic, rank, dof, most)
    # A direction that few rows decide has a heavier tail of its own, which may be the larger.
    own = 1 / jnp.maximum(found.own_doubts[..., 0, :], doubt)
    dofs = jnp.concatenate([whole, own], -1)
    alone = jnp.maximum(wald - (rank - 1) * whole / dof, 0) + 0 * dofs
    logs = tails.log_f_tail(options, alone, jnp.ones_like(dofs), dofs)
    shares = -jnp.expm1(jnp.minimum(logs[..., :1] - logs[..., 1:], -roundoff(logs)))
    log_p = jnp.maximum(log_p[..., 0], logsumexp(logs[..., 1:] + jnp.log(shares), -1))
    return statistic[..., 0], jnp.where(usable, dof, 0)[..., 0], jnp.minimum(log_p, 0)


@program(static=1)
def f_test(options: Options, belief: Belief, contrasts: Array) -> Significance:
    """Test all of `(..., q, p)` contrasts at once."""
    belief, contrasts, effect, std, wald, rank = _read(
        options, belief, jnp.atleast_2d(contrasts), jointly=True
    )
    noise, most = belief.estimate.noise, std.shape[-1]
    scale, dof = noise.tested_scale, jnp.broadcast_to(noise.dof, wald.shape)
    if most == 1 and (belief.sandwich or belief.nuisance):
        one = _t_test(options, 0, effect, std, noise, belief, contrasts)
        parts = one.statistic**2, one.dof, one.log_p_value
        return Significance(one.effect, one.std, *(x[..., 0] for x in parts))  # type: ignore[arg-type]
    defined = jnp.isfinite(std).all(-1) & (scale > 0) & (dof > 0) & (rank > 0)
    if noise.freedom is None:  # fewer clusters than contrasts leave a sandwich singular
        defined &= (rank == most) | (rank < dof)
    effect = jnp.where(jnp.isfinite(std), effect, jnp.nan)
    std = blanked(_times(std, scale), dof > 0)
    scale, rank = (jnp.where(defined, x, 1) for x in (scale, rank))
    wald = jnp.maximum(jnp.where(defined, wald, 0), 0) / scale / scale
    statistic = wald / rank
    if belief.sandwich:
        found = correction(options, belief.sandwich, contrasts[..., None, :, :])
        found = found._replace(rank=jnp.where(found.rank > 0, rank[..., None], 0))
        statistic, own, log_p = _hotelling(options, found, wald, most)
        dof = jnp.where(dof > 0, jnp.where(defined, own, 0), dof)
    elif belief.nuisance:
        dof, log_p = averaged.f_test(options, belief, contrasts, std, effect, scale, wald, rank)
    if not (belief.sandwich or isinstance(belief.nuisance, Nuisance)):
        dofs = rank[..., None], dof[..., None]
        log_p = tails.log_f_tail(options, statistic[..., None], *dofs, most)[..., 0]
    statistic, log_p = (jnp.where(defined & (dof > 0), x, jnp.nan) for x in (statistic, log_p))
    return Significance(effect, std, statistic, dof, log_p)


@program(static=1)
def interval(
    options: Options,
    mean: Array,
    std: Array,
    dof: Array,
    status: Array,
    level: ArrayLike,
    belief: Belief | None,
) -> tuple[Array, Array]:
    """Return the central interval that holds each coefficient with this probability."""
    level, dof = jnp.full((1,) * mean.ndim, level, mean.dtype), dof[..., None]
    factor = jnp.ones_like(level)
    if belief and belief.sandwich:
        factor, dof = _corrected(options, belief, None)
    elif belief and belief.nuisance:
        dof, *reaches = averaged.reaches(options, belief, std, level)
    if not (belief and isinstance(belief.nuisance, Nuisance)):
        reaches = [tails.t_quantile(options, level, jnp.where(dof > 0, dof, 1)) / factor] * 2

    def end(sign: int, errors: Array) -> Array:
        finite = jnp.isfinite(std)
        reach = jnp.where(finite, jnp.where(finite, std, 0) * errors, std)
        reach = jnp.where((dof > 0) | (std == 0), reach, jnp.inf)
        return blanked(mean + sign * reach, is_valid(status))

    return end(-1, reaches[0]), end(1, reaches[1])
