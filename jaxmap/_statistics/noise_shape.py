"""Estimate a correlation's parameter by the evidence, which under a flat prior is REML.

The rows' precision is diagonal in a basis that the parameter does not change, so the design is
factorised once for each node, and those factors serve every y.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.problem import Options, Problem, Solver, blank, decomposed, takes_whole_batch
from jaxmap._data.random_effect import RandomEffect
from jaxmap._data.rows import present_weights, shifted
from jaxmap._kernels import call as kernels
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.elimination import log_product
from jaxmap._linalg.products import apply, dot, norm, roundoff, row_dot
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Correlation, Precisions
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import status_of
from jaxmap._posterior.noise import INPUT_ROUNDINGS
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers.cascade import Task, map_widely, staged
from jaxmap._statistics.basis import Basis, basis_of
from jaxmap._statistics.nuisance import Nodes, Nuisance
from jaxmap.core.derivatives import inverse_root

# A ratio of variances is followed this far beyond its span, in its logarithm.
_FURTHEST = 10.0
# In float32, no more than this is left within groups of a column of length 1 that lies between.
_FAINT_COLUMN = 2e-5


class Shaped(NamedTuple):
    """One dataset's estimate. For invalid input it is harmless, and the fit will flag that."""

    parameter: Array
    inflation: Array  # of σ, where the search has put a floor under it
    nuisance: Nuisance | None
    status: Array


class _Noise(NamedTuple):
    correlation: Correlation
    given: Array | None  # the weights
    weights: Array
    precisions: Precisions


class Design(NamedTuple):
    """One design, factorised at each node."""

    noise: _Noise
    basis: Basis
    blocks: list[Array]
    roots: Array  # of the inverse Hessian at each node
    log_volumes: Array  # the part of the log evidence that y has no say in


def _noise(nodes: Nodes, n: int, dtype: np.dtype, _: None, given: tuple) -> _Noise:
    weights, correlation = given
    whole = jnp.ones(n, dtype) if weights is None else present_weights(weights)[0]
    parameters = correlation._parameters(coordinates := nodes.coordinates(dtype), weights)
    prepared = correlation._prepared(weights, dtype)
    precisions = prepared._precisions(coordinates, parameters, whole, weights is not None)
    return _Noise(correlation, weights, whole, precisions)


def _grams(block: Array, weights: Array) -> Array:
    """The block's Gram matrix at each node."""
    (rows, size), count = block.shape, len(weights)
    if weights.ndim == 1:
        return weights[:, None, None] * row_dot(block, block)[None]
    if size > count:
        return lax.map(lambda own: row_dot(own[:, None] * block, block), weights)
    products = (block[:, :, None] * block[:, None]).reshape(rows, -1)
    return dot(weights, products).reshape(count, size, size)


def _design(options: Options, state: tuple[_Noise, Array], penalty: Penalty) -> Design:
    noise, basis = state[0], basis_of(options, state[1], state[0].weights, penalty)
    blocks, weights = noise.precisions.blocks(basis.Z), noise.precisions.weights
    if noise.correlation._is_log_ratio and basis.Z.dtype == np.float32:
        # At the last nodes, directions between groups are fainter than the others' rounding. They
        # keep their digits only as coordinates of their own, with exact zeros within the groups.
        last = sum(_grams(x, own[-1:])[0] for x, own in zip(blocks, weights, strict=True))
        unused = jnp.diag(jnp.where(basis.to_coef.any(0), 0, 2).astype(np.float32))
        basis = basis.turned(lapack.eigh(lax.stop_gradient(last + basis.prior + unused))[1])
        blocks = noise.precisions.blocks(basis.Z)
        blocks = [
            jnp.where(norm(lax.stop_gradient(x), 0)[None] > _FAINT_COLUMN, x, 0) for x in blocks
        ]
    hessians = sum(map(_grams, blocks, weights)) + basis.prior[None]
    roots, pivots = jax.vmap(inverse_root)(hessians)
    log_volumes = (noise.precisions.log_determinants - log_product(pivots)) / 2
    return Design(noise, basis, blocks, roots, log_volumes)


def _beyond(
    nodes: Nodes, design: Design, energies: Array, prior: UnknownNoise | None
) -> tuple[Array, Array, Array]:
    """Return the maximum's distance past the last node; and two energies for one that is too far.

    There the energy is a constant within groups, plus a part between them that falls as 1 / λ. The
    two are what must be added to hold the maximum in reach, and what there is without that.
    """
    gap, sigma = nodes.last_two[1], design.basis.sigma
    between = (energies[-2] - energies[-1]) / math.expm1(gap)
    groups = 2 * (design.log_volumes[-2] - design.log_volumes[-1]) / gap
    within, variance, worth = design.basis.freedom - groups, sigma**2, 0 * sigma
    if prior is not None:
        variance = prior._scale_after(jnp.maximum(energies[-1] - between, 0), within) ** 2
        worth = jnp.where(jnp.isfinite(prior.dof), prior.dof + within, 0)
    rises = (groups > 0.5) & (between > 0) & ((within > 0.5) | (prior is None))
    own = jnp.where(rises, between, 1) / jnp.where(rises, groups, 1)
    variance, least = jnp.where(rises, variance, 1), own * math.exp(-_FURTHEST)
    distance = jnp.where(variance > least, jnp.log(own / jnp.maximum(variance, least)), _FURTHEST)
    return distance, worth * jnp.maximum(least - variance, 0), worth * variance + groups * least


def _estimate(
    nodes: Nodes, with_doubt: bool, options: Options, factors: Design, given: tuple
) -> Shaped:
    (y, loc, unknown), noise, design = given, factors.noise, factors.basis
    y = jnp.where(jnp.isfinite(y) & (noise.weights > 0), y, 0)
    loc = jnp.broadcast_to(jnp.where(jnp.isfinite(loc), loc, 0), design.X.shape[1])
    rounding = (INPUT_ROUNDINGS * roundoff(options.dtype)) ** 2 * dot(noise.weights, y * y)
    y = shifted(y, noise.given, options.fit_intercept)[0] - apply(design.X, loc)
    # Taken from the fit of independent rows, no sum cancels by more than the correlation makes it.
    start = apply((noise.weights[:, None] * design.Z).T, y)
    residual, pull = y - apply(design.Z, start), apply(design.prior, start)
    slopes, energies = -pull[None], dot(start, pull)
    parts = factors.blocks, noise.precisions.blocks(residual), noise.precisions.weights
    for block, own, weights in zip(*parts, strict=True):
        if weights.ndim == 1:
            slopes += weights[:, None] * apply(block.T, own)[None]
            energies += weights * jnp.sum(own * own)
        else:
            slopes += dot(weights * own[None], block)
            energies += apply(weights, own * own)
    whitened = jnp.einsum("ki,kij->kj", slopes, factors.roots, precision="highest")
    energies -= jnp.sum(whitened * whitened, 1)

    # A perfect fit says nothing of the noise's shape.
    telling = (dot(noise.weights, residual**2) + dot(start, pull) > rounding) & (design.freedom > 0)
    telling &= jnp.isfinite(energies).all() & (energies > 0).all()
    energies = jnp.where(telling, energies, 1)
    if unknown is not None:
        unknown = jax.tree.map(lambda x: jnp.where(unknown._is_valid(), x, 1), unknown)

    def misfits_of(energies: Array) -> Array:
        if unknown is None:
            return (energies - energies[-1]) / design.sigma**2
        return unknown._misfits(energies, design.freedom)

    def evidence_of(misfits: Array) -> Array:
        evidence = factors.log_volumes - misfits / 2
        return jnp.where(telling, evidence - lax.stop_gradient(evidence.max()), 0)

    evidence, is_even = evidence_of(misfits_of(energies)), noise.precisions.is_even
    top, inflation = nodes.maximum(evidence), jnp.ones((), y.dtype)
    top = jnp.where(is_even, jnp.abs(top), top)
    if noise.correlation._is_log_ratio:
        distance, floor, left = _beyond(nodes, factors, energies, unknown)
        is_beyond = (top > nodes.last_two[0]) & (distance > 0)
        top = jnp.where(is_beyond, nodes.last_two[0] + distance, top)
        at_edge, floor = is_beyond & (distance >= _FURTHEST), jnp.where(is_beyond, floor, 0)
        energies, inflation = energies + floor, jnp.sqrt(1 + ratio(floor, left))
    else:
        top = nodes.inside(evidence, top, is_even)
        at_edge = (top <= nodes.low) | (top >= nodes.high)
    steps = jnp.einsum("kij,kj->ki", factors.roots, whitened, precision="highest")
    shifts, misfits = dot(jnp.where(telling, steps, 0), design.to_coef.T), misfits_of(energies)
    nuisance = Nuisance(top, evidence_of(misfits), misfits, shifts) if with_doubt else None
    parameter = noise.correlation._parameters(top[None], noise.given)[0]
    return Shaped(parameter, inflation, nuisance, status_of(~at_edge))


def design_stages(
    nodes: Nodes, rows: tuple[Array, Array | None, Any], penalty: Penalty, options: Options
) -> list[Stage]:
    """The stages that take X, the weights, a correlation and a prior to a `Design`."""
    X, weights, correlation = rows
    (n, p), dtype = X.shape[-2:], np.dtype("f8" if options.platform.has_float64 else options.dtype)
    size, by_row = min(p, 2 * n) + 1, weights is not None or not correlation._follows_time
    floats = size * (4 * n + (n * by_row + 3 * size) * min(size, nodes.number))
    return [
        Stage(partial(_noise, nodes, n, dtype), (weights, correlation), n * nodes.number),
        Stage(lambda noise, X: (noise, X), X, n * p),
        Stage(partial(_design, options), decomposed(penalty, options), floats),
    ]


def _nodes(problem: Problem) -> Nodes:
    assert problem.correlation is not None
    return Nodes.over(problem.correlation._span, problem.X.dtype)


def _stages(with_doubt: bool, problem: Problem, options: Options) -> list[Stage]:
    assert problem.correlation is not None
    (n, p), nodes = problem.X.shape[-2:], _nodes(problem)
    by_row = problem.weights is not None or not problem.correlation._follows_time
    floats = n * (4 + nodes.number * by_row) + 3 * nodes.number * (p + 1)
    rows, rest = (*problem.design, problem.correlation), (*problem.target[:2], problem.extra)
    last = Stage(partial(_estimate, nodes, with_doubt, options), rest, floats)
    return [*design_stages(nodes, rows, problem.penalty, options), last]


def _by_kernel(with_doubt: bool, problem: Problem, options: Options, _: None) -> Shaped:
    nodes, unknown, dtype = _nodes(problem), problem.extra, problem.X.dtype
    prior = {"sigma": unknown.scale, "sigma_dof": unknown.dof} if unknown else {}
    labels = getattr(problem.correlation, "groups", None)
    problem = kernels.operands(problem, lower=nodes.low, upper=nodes.high, labels=labels, **prior)
    shapes = {"sigma_found": blank(dtype), "status": blank(np.int32)}
    names = "optimality", "sums", "slope", "coef"
    if (nuisance := _shapes(with_doubt, problem, options).nuisance) is not None:
        shapes |= zip(names, nuisance, strict=True)
    found = kernels.run("NoiseShape", problem, options, shapes)
    nuisance = nuisance and Nuisance._make(map(found.get, names))
    parameter = found["sigma_found"]
    return Shaped(parameter, jnp.ones_like(parameter), nuisance, found["status"])


def _shapes(with_doubt: bool, problem: Problem, _: Options) -> Shaped:
    number, nodes = blank(dtype := problem.X.dtype), blank(dtype, _nodes(problem).number)
    nuisance = Nuisance(number, nodes, nodes, blank(dtype, *nodes.shape, problem.X.shape[-1] + 1))
    return Shaped(number, number, nuisance if with_doubt else None, blank(np.int32))


@cache
def search_task(with_doubt: bool) -> Task:
    """The search. The problem's `extra` is the prior on σ, or None if that is known."""
    stages, shapes = partial(_stages, with_doubt), partial(_shapes, with_doubt)
    by_kernel = takes_whole_batch(partial(_by_kernel, with_doubt))

    def solvers(problem: Problem, options: Options) -> list[Solver]:
        kind = problem.correlation
        known = type(kind) is Autocorrelation or (type(kind) is RandomEffect and kind.cov is None)
        quick = known and kernels.has_basis("NoiseShape", problem, options)
        return [*[by_kernel] * quick, staged(stages, wide=True)]

    def smooth(moving: Problem, _standing: Problem, _answers: Shaped, options: Options) -> dict:
        found = map_widely(stages, options, moving, moving.rank, shapes(moving, options))
        return {name: value for name, value in found._asdict().items() if name != "status"}

    return Task(solvers, shapes, smooth)
