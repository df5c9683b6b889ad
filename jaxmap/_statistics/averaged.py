"""Tests and intervals under an estimated ρ or τ: the tail, averaged over its posterior.

At each value of the parameter an effect's posterior is Student's t. The average is a sum over
Gauss and Legendre's points, which span all the values that a p-value above 1e-30 can rest on.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from jaxmap._data.problem import Options
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.distributions import log_t_density
from jaxmap._model.significance import on_one_side
from jaxmap._posterior.design import Rows
from jaxmap._posterior.queries import Belief
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers.cascade import map_widely
from jaxmap._statistics import tails
from jaxmap._statistics.basis import independent_contrasts
from jaxmap._statistics.noise_shape import Design, design_stages
from jaxmap._statistics.nuisance import (
    GRID,
    Nodes,
    Nuisance,
    ThreePoints,
    lowered_dof,
    variance_over,
)
from jaxmap.core.derivatives import inverse_root

_POINTS, _CROWDED_SHARE = 32, 1 / 6
# The points end where the log density has fallen by this much, or at the last of these distances.
_DEPTH, _DISTANCES = 75.0, np.geomspace(0.3, 30, 20)
_LARGEST_DOF = 1e12
# A variance that grows more slowly than this with τ² has no part between groups.
_LEAST_BETWEEN = 1e-4
# At an edge, a test is lost if the log density and its log variance still rise this steeply.
_RISING_DENSITY, _RISING_VARIANCE = 2.0, 0.5
# A move of the effect counts this many times in the dof, which is twice Kenward and Roger's.
_MOVEMENT = 4
_QUANTILE_STEPS = 8


class _AtNodes(NamedTuple):
    """One design's contrasts. Taken jointly, each is what is left of it by those before."""

    design: Design
    contrasts: Array | None
    log_variances: Array  # (nodes, m); 0 for one that does not count
    counts: Array
    to_independent: Array | None  # (nodes, m, m)


class _Mixture(NamedTuple):
    """One dataset's points, along the first axis. Each is compared with the estimate."""

    log_weights: Array
    log_variances: Array  # of each contrast, with the noise's
    shares: Array  # takes values at the nodes to the estimate, and then to the points
    is_lost: Array  # for each contrast


def _at_nodes(jointly: bool, design: Design, contrasts: Array | None) -> _AtNodes:
    along, unseen = design.basis.along(contrasts), design.basis.unseen(contrasts, jointly)
    images, to_independent = dot(along, design.roots), None
    if jointly:
        first = independent_contrasts(dot(along, along.T) + unseen)[0]
        covs = dot(first.T, dot(dot(images, images.mT) + (unseen + 0 * first)[None], first))
        roots, variances = jax.vmap(inverse_root)(covs)
        to_independent = dot(
            first, roots * jnp.sqrt(jnp.where(variances > 0, variances, 1))[:, None]
        )
    else:
        variances = jnp.sum(images * images, -1) + (unseen + 0 * along[:, 0])[None]
    counts = jnp.all((variances > 0) & jnp.isfinite(variances), 0)
    logs = jnp.log(jnp.where(counts[None], variances, 1))
    return _AtNodes(design, contrasts, logs, counts, to_independent)


def _mixture(nodes: Nodes, given: _AtNodes, nuisance: Nuisance, dof: Array) -> _Mixture:
    noise, dof = given.design.noise, jnp.clip(dof, 1e-3, _LARGEST_DOF)
    (last, gap), estimate, misfits = nodes.last_two, nuisance.estimate, nuisance.misfits
    extends, dtype = noise.correlation._is_log_ratio, misfits.dtype
    # A perfect fit says nothing of the parameter, and is tested as if the rows were independent.
    evidence = jnp.where(misfits.any(), nuisance.evidence, -_DEPTH * nodes.coordinates(dtype) ** 2)
    density, logs = evidence + noise.precisions.log_prior, given.log_variances

    # Beyond the last node, variances between groups grow as λ, and their energy falls as 1 / λ.
    between = jnp.clip(jnp.expm1(misfits[-2] / dof) / math.expm1(gap), 0, 1 - 2 * roundoff(dtype))
    decay = jnp.maximum((density[-2] + misfits[-2] / 2 - density[-1]) / gap, 0)
    growth = jnp.minimum(jnp.expm1(logs[-2] - logs[-1]) / math.expm1(-gap), 1)
    growth = jnp.where(growth > _LEAST_BETWEEN, growth, 0)

    def beyond(points: Array) -> tuple[Array, Array]:
        """Return what the log density and log σ² gain beyond the last node."""
        distances = jnp.maximum(points - last, 0) * float(extends)
        fall = jnp.log1p(between * jnp.expm1(-distances))
        return -decay * distances - dof / 2 * fall, fall

    def weights_at(points: Array) -> Array:
        return nodes.interpolation(jnp.minimum(points, last) if extends else points)

    places, heights = nodes.grid(dtype), nodes.on_grid(density)
    if extends:
        far = jnp.maximum(estimate, last) + jnp.asarray(np.r_[-_DISTANCES, _DISTANCES], dtype)
        far = jnp.maximum(far, last)
        places = jnp.concatenate([places, far])
        heights = jnp.concatenate([heights, density[-1] + beyond(far)[0]])
    drops = dot(weights_at(estimate), density) + beyond(estimate)[0] - heights
    # A point that lies too deep shows where the depth is reached: near by, as for a parabola.
    offsets, step = places - estimate, (nodes.high - nodes.low) / (GRID - 1)
    powers = jnp.clip(jnp.abs(offsets) / (4 * step) + 0.25, 0.5, 1)
    reaches = offsets * jnp.exp(powers * jnp.log(_DEPTH / jnp.maximum(drops, _DEPTH)))
    low, high = estimate + reaches.min(), estimate + reaches.max()
    low = jnp.where(noise.precisions.is_even, jnp.maximum(low, 0), low)

    places, sizes = (jnp.asarray(x, dtype) for x in np.polynomial.legendre.leggauss(_POINTS))
    # The points crowd about the estimate, since ordinary p-values need more digits than the rest.
    unit = (high - low) * _CROWDED_SHARE
    low, high = (jnp.arcsinh((end - estimate) / unit) for end in (low, high))
    places = low + (high - low) * (places + 1) / 2
    points, sizes = estimate + unit * jnp.sinh(jnp.pad(places, (1, 0))), sizes * jnp.cosh(places)
    shares, (gain, fall) = weights_at(points), beyond(points)
    own = dot(shares, ends := jnp.column_stack([density, logs + (misfits / dof)[:, None]]))
    log_weights, variances = (own[:, 0] + gain)[1:] + jnp.log(sizes), own[:, 1:] + fall[:, None]
    if extends:
        variances += jnp.log1p(jnp.expm1(jnp.maximum(points - last, 0))[:, None] * growth[None])
    slopes = jnp.stack([ends[0] - ends[1], ends[-1] - ends[-2]]) / gap
    is_lost = ((slopes[:, :1] > _RISING_DENSITY) & (slopes[:, 1:] > _RISING_VARIANCE)).any(0)
    log_weights -= logsumexp(log_weights)
    return _Mixture(log_weights, variances[1:] - variances[:1], shares, is_lost & (not extends))


def _of_three(nodes: Nodes, given: _AtNodes, points: ThreePoints) -> _Mixture:
    logs = dot(nodes.interpolation(points.coordinates), given.log_variances)
    logs += points.log_variances[:, None]
    shares = jnp.eye(4, 3, -1, logs.dtype)  # its shifts are at the points already
    return _Mixture(jnp.log(points.weights), logs, shares, jnp.zeros_like(given.counts))


class _Effects(NamedTuple):
    """One dataset's contrasts over the points, in units of their errors at the estimate."""

    mixture: _Mixture
    moves: Array
    doubts: Array  # for each contrast, how much variance the parameter adds to its log variance
    shifts: Array  # the moves at the nodes, in the contrasts' own units


def _effects(nodes: Nodes, given: _AtNodes, nuisance: Any, dof: Array, std: Array) -> _Effects:
    if isinstance(nuisance, Nuisance):
        mixture = _mixture(nodes, given, nuisance, dof)
    else:
        mixture = _of_three(nodes, given, nuisance)
    shifts, contrasts = nuisance.shifts, given.contrasts
    shifts = (
        shifts[:, :-1] if contrasts is None else dot(shifts[:, : contrasts.shape[1]], contrasts.T)
    )
    found, usable = dot(mixture.shares, shifts), (std > 0) & jnp.isfinite(std)
    moves = jnp.where(usable[None], found[1:] - found[:1], 0) / jnp.where(usable, std, 1)[None]
    weights = jnp.exp(mixture.log_weights)
    doubts = variance_over(weights[None], mixture.log_variances.T) + _MOVEMENT * dot(
        weights, moves**2
    )
    return _Effects(mixture, moves, jnp.where(given.counts, doubts, 0), shifts - found[:1])


def _log_tails(
    options: Options, statistics: Array, rank: Array, dof: Array, most: int = 1
) -> Array:
    """Return `log P(F > statistic)` for one dataset's points, with no more digits than it needs."""
    given = (x.astype(options.dtype) for x in (statistics.ravel(), rank[None], dof[None]))
    found = tails.log_f_tail(options, *given, most)
    return found.astype(statistics.dtype).reshape(statistics.shape)


def _standardised(effects: _Effects, statistic: Array) -> Array:
    return (statistic[None] + effects.moves) * jnp.exp(-effects.mixture.log_variances / 2)


def _averaged(mixture: _Mixture, logs: Array) -> Array:
    return jnp.minimum(logsumexp(mixture.log_weights[:, None] + logs, 0), 0)


def _t_tests(side: int, options: Options, nodes: Nodes, given: _AtNodes, own: tuple) -> tuple:
    nuisance, dof, std, statistic = own
    effects = _effects(nodes, given, nuisance, dof, std)
    points = _standardised(effects, statistic)
    logs = _log_tails(options, points * points, jnp.ones_like(dof), dof)
    sides = [
        _averaged(effects.mixture, on_one_side(k, points, logs)) for k in {side or 1, side or -1}
    ]
    log_p = sides[0] if side else jnp.minimum(jnp.minimum(*sides) + math.log(2), 0)
    return jnp.where(effects.mixture.is_lost, 0, lowered_dof(dof, effects.doubts)), log_p


def _f_test(options: Options, nodes: Nodes, given: _AtNodes, own: tuple) -> tuple:
    nuisance, dof, std, (effect, scale, wald, rank) = own
    effects = _effects(nodes, given, nuisance, dof, std)
    mixture, doubt = effects.mixture, ratio(effects.doubts.sum(), given.counts.sum(dtype=dof.dtype))
    lowered = jnp.where((mixture.is_lost & given.counts).any(), 0, lowered_dof(dof, doubt))
    if isinstance(nuisance, ThreePoints):
        return lowered, lowered
    shares, unit = mixture.shares, scale * given.design.basis.sigma
    sizes = jnp.where(given.counts, jnp.exp(-dot(shares[0], given.log_variances) / 2) / unit, 0)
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


def _reaches(options: Options, nodes: Nodes, given: _AtNodes, own: tuple) -> tuple:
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
        floats = nodes.number * (size + 2 * _POINTS + 8 * m)
        return [
            *design_stages(nodes, *tree[:2], options),
            Stage(partial(_at_nodes, use is _f_test), tree[2], 2 * nodes.number * m * size),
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
