"""The posterior of ρ or τ as weighted points, with each contrast's variance at those.

They are Gauss and Legendre's, and span all the values that a p-value above 1e-30 can rest on.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp

from jaxmap._linalg.products import dot, roundoff
from jaxmap._statistics.basis import independent_contrasts
from jaxmap._statistics.noise_shape import Design
from jaxmap._statistics.nuisance import GRID, Nodes, Nuisance, ThreePoints
from jaxmap.core.derivatives import inverse_root

POINTS, _CROWDED_SHARE = 32, 1 / 6
# The points end where the log density has fallen by this much, or at the last of these distances.
_DEPTH, _DISTANCES = 75.0, np.geomspace(0.3, 30, 20)
_LARGEST_DOF = 1e12
# A variance that grows more slowly than this with τ² has no part between groups.
_LEAST_BETWEEN = 1e-4
# At an edge, a test is lost if the log density and its log variance still rise this steeply.
_RISING_DENSITY, _RISING_VARIANCE = 2.0, 0.5


class AtNodes(NamedTuple):
    """One design's contrasts. Taken jointly, each is what is left of it by those before."""

    design: Design
    contrasts: Array | None
    log_variances: Array  # (nodes, m); 0 for one that does not count
    counts: Array
    to_independent: Array | None  # (nodes, m, m)


class Mixture(NamedTuple):
    """One dataset's points, along the first axis. Each is compared with the estimate."""

    log_weights: Array
    log_variances: Array  # of each contrast, with the noise's
    shares: Array  # takes values at the nodes to the estimate, and then to the points
    is_lost: Array  # for each contrast


def at_nodes(jointly: bool, design: Design, contrasts: Array | None) -> AtNodes:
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
    return AtNodes(design, contrasts, logs, counts, to_independent)


def mixture_of(nodes: Nodes, given: AtNodes, nuisance: Nuisance, dof: Array) -> Mixture:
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

    places, sizes = (jnp.asarray(x, dtype) for x in np.polynomial.legendre.leggauss(POINTS))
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
    return Mixture(log_weights, variances[1:] - variances[:1], shares, is_lost & (not extends))


def mixture_of_three(nodes: Nodes, given: AtNodes, points: ThreePoints) -> Mixture:
    logs = dot(nodes.interpolation(points.coordinates), given.log_variances)
    logs += points.log_variances[:, None]
    shares = jnp.eye(4, 3, -1, logs.dtype)  # its shifts are at the points already
    return Mixture(jnp.log(points.weights), logs, shares, jnp.zeros_like(given.counts))
