"""The degrees of freedom of tests under a correlation whose parameter was estimated."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.problem import Options
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, roundoff
from jaxmap._posterior.design import Rows
from jaxmap._posterior.queries import Belief
from jaxmap._posterior.system import System, system_stages
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.stages import count, vmap_batch_axes
from jaxmap._solvers.cascade import map_widely
from jaxmap._statistics.nuisance import POINTS, Nodes, lowered_dof, variance_over
from jaxmap.core.derivatives import inverse_root

# An effect that moves with the parameter is less certain too. To first order its movement counts
# twice (Kenward and Roger). A slow wave over few rows needs this much to keep its null rate.
_MOVEMENT = 4


def dof_of(
    options: Options, belief: Belief, contrasts: Array | None, std: Array, jointly: bool = False
) -> Array:
    """Return `(..., m)` for each of some aligned contrasts, or for None each coefficient.

    `std` has their standard errors at the given noise or at 1. A joint test gets `(..., 1)`.
    """
    noise, nuisance = belief.estimate.noise, belief.nuisance
    if nuisance is None:
        return noise.dof[..., None]
    logs, counts = _log_variances(options, belief, contrasts, jointly)
    weights, shifts = nuisance.weights[..., None, :], nuisance.shifts.mT
    doubt = variance_over(weights, logs.mT + nuisance.log_variances[..., None, :])
    std = std * noise.tested_scale[..., None]
    moves = (
        shifts[..., :-1, :]
        if contrasts is None
        else dot(contrasts, shifts[..., : contrasts.shape[-1], :])
    )
    usable = (std > 0) & jnp.isfinite(std)
    moves = jnp.where(usable[..., None], moves, 0) / jnp.where(usable, std, 1)[..., None]
    doubt = jnp.where(counts, doubt + _MOVEMENT * jnp.sum(weights * moves**2, -1), 0)
    if jointly:
        doubt = ratio(doubt.sum(-1, keepdims=True), counts.sum(-1, doubt.dtype, keepdims=True))
    return lowered_dof(noise.dof[..., None], doubt)


def _log_variances(
    options: Options, belief: Belief, contrasts: Array | None, jointly: bool
) -> tuple[Array, Array]:
    """Return `(..., 3, m)` at the points of the nuisance, and `(..., m)`, which of them count.

    Taken jointly, each contrast's variance is that given those before it.
    """
    design, rank = belief.design, belief.estimate.status.ndim
    assert isinstance(design, Rows) and design.correlation and belief.nuisance
    design = design._replace(correlation=design.correlation._at(None))
    points = belief.nuisance.coordinates
    nodes = Nodes.over(design.correlation._span, points.dtype)  # type: ignore[union-attr]
    # Where datasets share a design, the nodes are fewer than all their points.
    tree: Any = design, belief.penalty, contrasts
    shares = count(tree, rank) * nodes.number < count((tree, points), rank) * POINTS
    places = nodes.coordinates(points.dtype)[(None,) * rank] if shares else points
    parameters = vmap_batch_axes(lambda x: x[0]._parameters(*x[1:]), rank)(
        (design.correlation, places, design.weights)
    )
    design, penalty, contrasts = jax.tree.map(partial(jnp.expand_dims, axis=rank), tree)
    design = design._replace(correlation=design.correlation._at(parameters))

    def variances(system: System, contrasts: Array | None) -> Array:
        if contrasts is None:
            found = system.std**2
        elif jointly:
            cov = system.factor.cov(contrasts)
            found = inverse_root(cov, roundoff(options.dtype) ** 0.5 * 1e-2 * jnp.diag(cov))[1]
        else:
            found = system.factor.std(contrasts) ** 2
        usable = (found > 0) & jnp.isfinite(found)
        return jnp.where(usable, jnp.log(jnp.where(usable, found, 1)), jnp.inf)

    def pipeline(tree: tuple, options: Options) -> list[Stage]:
        return [*system_stages(tree[0], tree[1], options, True), Stage(variances, tree[2], size)]

    size = belief.mean.shape[-1] if contrasts is None else contrasts.shape[-2]
    logs = map_widely(pipeline, options, (design, penalty, contrasts), rank + 1, belief.blank(size))
    counts = jnp.isfinite(logs).all(-2)
    logs = jnp.where(counts[..., None, :], logs, 0)
    return dot(nodes.interpolation(points), logs) if shares else logs, counts
