"""Tests and intervals under an estimated ρ or τ: the tail, averaged over its posterior.

At each value of the parameter an effect's posterior is Student's t. The dof that is reported is
that at which χ² would make the logarithm of the variance vary as much as the parameter does.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp

from jaxmap._data.problem import Options
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot
from jaxmap._model.distributions import log_t_density
from jaxmap._model.significance import on_one_side
from jaxmap._posterior.design import Rows
from jaxmap._posterior.queries import Belief
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers.cascade import map_widely
from jaxmap._statistics import tails
from jaxmap._statistics.mixture import (
    POINTS,
    AtNodes,
    Mixture,
    at_nodes,
    mixture_of,
    mixture_of_three,
)
from jaxmap._statistics.noise_shape import design_stages
from jaxmap._statistics.nuisance import Nodes, Nuisance, ThreePoints, lowered_dof, variance_over

# In the dof of a posterior from format 2, a move of the effect counts this many times.
_MOVEMENT = 4
_QUANTILE_STEPS = 8


class _Effects(NamedTuple):
    """One dataset's contrasts over the points, in units of their errors at the estimate."""

    mixture: Mixture
    moves: Array
    doubts: Array  # for each contrast, how much variance the parameter adds to its log variance
    shifts: Array  # the moves at the nodes, in the contrasts' own units


def _effects(nodes: Nodes, given: AtNodes, nuisance: Any, dof: Array, std: Array) -> _Effects:
    if isinstance(nuisance, Nuisance):
        mixture = mixture_of(nodes, given, nuisance, dof)
    else:
        mixture = mixture_of_three(nodes, given, nuisance)
    shifts, contrasts = nuisance.shifts, given.contrasts
    shifts = (
        shifts[:, :-1] if contrasts is None else dot(shifts[:, : contrasts.shape[1]], contrasts.T)
    )
    found, usable = dot(mixture.shares, shifts), (std > 0) & jnp.isfinite(std)
    moves = jnp.where(usable[None], found[1:] - found[:1], 0) / jnp.where(usable, std, 1)[None]
    weights = jnp.exp(mixture.log_weights)
    doubts = variance_over(weights[None], mixture.log_variances.T)
    if isinstance(nuisance, ThreePoints):
        doubts += _MOVEMENT * dot(weights, moves**2)
    return _Effects(mixture, moves, jnp.where(given.counts, doubts, 0), shifts - found[:1])


def _log_tails(
    options: Options, statistics: Array, rank: Array, dof: Array, most: int = 1
) -> Array:
    """Return `log P(F > statistic)` for one dataset's points, with no more digits than it needs."""
    values, *dofs = (x.astype(options.dtype) for x in (statistics.ravel(), rank[None], dof[None]))
    found = tails.log_f_tail(options, values, dofs[0], dofs[1], most)
    return found.astype(statistics.dtype).reshape(statistics.shape)


def _standardised(effects: _Effects, statistic: Array) -> Array:
    return (statistic[None] + effects.moves) * jnp.exp(-effects.mixture.log_variances / 2)


def _averaged(mixture: Mixture, logs: Array) -> Array:
    return jnp.minimum(logsumexp(mixture.log_weights[:, None] + logs, 0), 0)


def _t_tests(side: int, options: Options, nodes: Nodes, given: AtNodes, own: tuple) -> tuple:
    nuisance, dof, std, statistic = own
    effects = _effects(nodes, given, nuisance, dof, std)
    points = _standardised(effects, statistic)
    logs = _log_tails(options, points * points, jnp.ones_like(dof), dof)
    sides = [
        _averaged(effects.mixture, on_one_side(k, points, logs)) for k in {side or 1, side or -1}
    ]
    log_p = sides[0] if side else jnp.minimum(jnp.minimum(*sides) + math.log(2), 0)
    return jnp.where(effects.mixture.is_lost, 0, lowered_dof(dof, effects.doubts)), log_p


def _f_test(options: Options, nodes: Nodes, given: AtNodes, own: tuple) -> tuple:
    nuisance, dof, std, (effect, scale, wald, rank) = own
    effects = _effects(nodes, given, nuisance, dof, std)
    mixture, doubt = effects.mixture, ratio(effects.doubts.sum(), given.counts.sum(dtype=dof.dtype))
    lowered = jnp.where((mixture.is_lost & given.counts).any(), 0, lowered_dof(dof, doubt))
    if isinstance(nuisance, ThreePoints):
        return lowered, lowered
    shares, unit = mixture.shares, scale * given.design.basis.sigma
    sizes = jnp.where(given.counts, jnp.exp(-dot(shares[0], given.log_variances) / 2) / unit, 0)
    assert given.to_independent is not None
    whitening = given.to_independent * sizes[None, None]
    parts = jnp.einsum("ki,kij->kj", effect[None] + effects.shifts, whitening, precision="highest")
    parts = dot(shares, parts)
    walds = jnp.sum(parts[1:] ** 2 * jnp.exp(-mixture.log_variances), 1)
    # The posterior's own statistic has more digits, and knows what lies beyond the nodes.
    walds *= (wald + 1e-6) / (jnp.sum(parts[0] ** 2) + 1e-6)
    # The effects' moves add to F, but should count twice against it (Kenward and Roger).
    whitening = jnp.tensordot(shares[0], whitening, 1, precision="highest")
    moves = jnp.sum(dot(effects.moves * std[None], whitening) ** 2, 1)
    walds /= 1 + 2 * dot(jnp.exp(mixture.log_weights), moves) / rank
    logs = _log_tails(options, walds[:, None] / rank, rank, dof, len(std))
    return lowered, _averaged(mixture, logs)[0]


def _reaches(options: Options, nodes: Nodes, given: AtNodes, own: tuple) -> tuple:
    """Return the dof, and how many errors lie between each mean and the ends of its interval."""
    nuisance, dof, std, level = own
    effects = _effects(nodes, given, nuisance, dof, std)
    lowered = jnp.where(effects.mixture.is_lost, 0, lowered_dof(dof, effects.doubts))
    both = jnp.concatenate([effects.moves, -effects.moves], 1)
    mixture = effects.mixture._replace(
        log_variances=jnp.tile(effects.mixture.log_variances, (1, 2))
    )
    effects = effects._replace(mixture=mixture, moves=both)

    # Newton's method, for the inverse hyperbolic sine, in which a heavy tail is nearly straight.
    def step(place: Array, _: None) -> tuple[Array, None]:
        points = _standardised(effects, jnp.sinh(place))
        logs = _log_tails(options, points * points, jnp.ones_like(dof), dof)
        tail = _averaged(mixture, on_one_side(1, points, logs))
        densities = log_t_density(points, dof) - mixture.log_variances / 2
        slope = jnp.exp(logsumexp(mixture.log_weights[:, None] + densities, 0) - tail)
        move = (tail - jnp.log((1 - level) / 2)) / (slope * jnp.cosh(place))
        return place + jnp.clip(move, -1, 4), None

    place = lax.scan(step, 1.5 + 0 * both[0] * level, length=_QUANTILE_STEPS)[0]
    return lowered, *jnp.split(jnp.sinh(place), 2)


def _for_each(
    use: Callable,
    options: Options,
    belief: Belief,
    contrasts: Array | None,
    own: tuple,
    shapes: Any,
) -> Any:
    """Run `use` on each dataset, with its design's contrasts and with these arrays of its own."""
    design, nuisance, noise = belief.design, belief.nuisance, belief.estimate.noise
    assert isinstance(design, Rows) and design.correlation and nuisance
    nodes = Nodes.over(design.correlation._span, own[0].dtype)
    if isinstance(nuisance, Nuisance):
        nodes = nodes._replace(number=nuisance.evidence.shape[-1])
    m, size = own[0].shape[-1], min(design.X.shape[-1], 2 * design.X.shape[-2])

    def pipeline(tree: tuple, options: Options) -> list[Stage]:
        floats = nodes.number * (size + 2 * POINTS + 8 * m)
        return [
            *design_stages(nodes, tree[0], tree[1], options),
            Stage(partial(at_nodes, use is _f_test), tree[2], 2 * nodes.number * m * size),
            Stage(partial(use, options, nodes), tree[3], floats),
        ]

    rows = design.X, design.weights, design.correlation._at(None)
    dof = jnp.where(noise.dof > 0, noise.dof, 1)
    given = nuisance, dof, *jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), own)
    tree = rows, belief.penalty, contrasts, given
    lowered, *rest = map_widely(pipeline, options, tree, dof.ndim, shapes)
    has_dof = jnp.expand_dims(noise.dof, range(dof.ndim, lowered.ndim))
    return jnp.where(has_dof > 0, lowered, has_dof), *rest


def t_tests(
    options: Options, side: int, belief: Belief, contrasts: Array | None, std: Array, t: Array
) -> tuple[Array, Array]:
    """Return the dof and the log p-values of aligned contrasts, or for None of each coefficient."""
    shapes = (belief.blank(std.shape[-1]),) * 2
    return _for_each(partial(_t_tests, side), options, belief, contrasts, (std, t), shapes)


def f_test(
    options: Options, belief: Belief, contrasts: Array, std: Array, *test: Array
) -> tuple[Array, Array]:
    """Return the dof and the log p-value, given the effects, σ, Wald's statistic and its rank."""
    return _for_each(_f_test, options, belief, contrasts, (std, test), (belief.blank(),) * 2)


def reaches(options: Options, belief: Belief, std: Array, level: Array) -> tuple[Array, ...]:
    """Return each coefficient's dof, and its errors down and up to the ends of its interval."""
    shapes = (belief.blank(std.shape[-1]),) * 3
    return _for_each(_reaches, options, belief, None, (std, level[..., 0]), shapes)
