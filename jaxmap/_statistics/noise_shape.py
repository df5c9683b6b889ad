"""Estimate a correlation's parameter by the evidence, which under a flat prior is REML.

The rows' precision is diagonal in a basis that the parameter does not change, so the design is
factorised once for each node, and those factors serve every y.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.problem import Options, Problem, Solver, blank, decomposed, takes_whole_batch
from jaxmap._data.random_effect import RandomEffect
from jaxmap._data.rows import present_rows, present_weights, shifted
from jaxmap._kernels import call as kernels
from jaxmap._linalg import lapack
from jaxmap._linalg.elimination import log_product
from jaxmap._linalg.products import apply, dot, roundoff, row_dot
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Correlation, Precisions
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status
from jaxmap._posterior.noise import INPUT_ROUNDINGS
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers.cascade import Task, map_widely, staged
from jaxmap._statistics.nuisance import POINTS, Nodes, Nuisance
from jaxmap.core.derivatives import inverse_root


class Shaped(NamedTuple):
    """One dataset's estimate. For invalid input it is harmless, and the fit will flag that."""

    parameter: Array
    nuisance: Nuisance
    status: Array


class _Noise(NamedTuple):
    correlation: Correlation
    given: Array | None  # the weights
    weights: Array
    precisions: Precisions


class _Design(NamedTuple):
    """The design in coordinates that make the Hessian of independent rows the identity."""

    noise: _Noise
    X: Array  # less any shift
    Z: Array
    to_coef: Array  # and to the intercept
    blocks: list[Array]
    prior: Array  # its part of the Hessian
    inverses: Array  # of the Hessian at each node
    log_volumes: Array  # the part of the log evidence that y has no say in
    freedom: Array
    sigma: Array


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


def _independent_columns(X: Array, penalty: Penalty) -> tuple[Array, Array]:
    """Return the map to the coefficients from ones that are flat or standard normal, and which."""
    (n, p), (axes, flat) = X.shape, penalty.independent(X.shape[1])
    if axes.ndim == 2:
        return axes, flat
    if p <= 2 * n:
        return jnp.diag(axes), flat
    # The rows see at most n directions of each kind.
    seen = lapack.qr(lax.stop_gradient(jnp.where(flat[None], 0, X * axes[None])).T)[0]
    flattest = jnp.argsort(~(flat & X.any(0)))[:n]
    chosen = jax.nn.one_hot(flattest, p, dtype=X.dtype).T * flat[:, None].astype(X.dtype)
    axes = jnp.concatenate([jnp.where(flat, 0, axes)[:, None] * seen, chosen], 1)
    return axes, jnp.arange(2 * n) >= n


def _design(fit_intercept: bool, state: tuple[_Noise, Array], penalty: Penalty) -> _Design:
    noise, (X, weights, _) = state[0], present_rows(state[1], state[0].weights)
    X, shift = shifted(X, weights, fit_intercept)
    valid = penalty.valid()
    axes, flat = _independent_columns(X, penalty)
    axes, sigma = jnp.where(valid, axes, 0), jnp.where(valid, penalty.noise, 1)
    Z = dot(X, axes)
    if fit_intercept:
        Z, flat = jnp.pad(Z, ((0, 0), (0, 1)), constant_values=1), jnp.append(flat, True)
    ridge = jnp.where(flat, 0, sigma * sigma)
    gram = row_dot(weights[:, None] * Z, Z) + jnp.diag(ridge)
    root, pivots = inverse_root(lax.stop_gradient(gram))
    Z, prior = dot(Z, root), row_dot(ridge[:, None] * root, root)
    blocks = noise.precisions.blocks(Z)
    hessians = sum(map(_grams, blocks, noise.precisions.weights)) + prior[None]
    roots, at_nodes = jax.vmap(inverse_root)(hessians)
    settled = jnp.sum(pivots > 0, dtype=X.dtype) - jnp.sum(~flat, dtype=X.dtype)
    to_coef = dot(axes, root[: axes.shape[1]])
    to_intercept = 0 * root[-1] if shift is None else root[-1] - dot(shift, to_coef)
    return _Design(
        noise,
        X,
        Z,
        jnp.vstack([to_coef, to_intercept]),
        blocks,
        prior,
        dot(roots, roots.mT),
        (noise.precisions.log_determinants - log_product(at_nodes)) / 2,
        jnp.maximum(jnp.sum(weights > 0, dtype=X.dtype) - jnp.maximum(settled, 0), 0),
        sigma,
    )


def _estimate(nodes: Nodes, options: Options, design: _Design, given: tuple) -> Shaped:
    (y, loc, unknown), noise = given, design.noise
    y = jnp.where(jnp.isfinite(y) & (noise.weights > 0), y, 0)
    loc = jnp.broadcast_to(jnp.where(jnp.isfinite(loc), loc, 0), design.X.shape[1])
    rounding = (INPUT_ROUNDINGS * roundoff(options.dtype)) ** 2 * dot(noise.weights, y * y)
    y = shifted(y, noise.given, options.fit_intercept)[0] - apply(design.X, loc)
    # Taken from the fit of independent rows, no sum cancels by more than the correlation makes it.
    start = apply((noise.weights[:, None] * design.Z).T, y)
    residual, pull = y - apply(design.Z, start), apply(design.prior, start)
    slopes, energies = -pull[None], dot(start, pull)
    parts = design.blocks, noise.precisions.blocks(residual), noise.precisions.weights
    for block, own, weights in zip(*parts, strict=True):
        if weights.ndim == 1:
            slopes += weights[:, None] * apply(block.T, own)[None]
            energies += weights * jnp.sum(own * own)
        else:
            slopes += dot(weights * own[None], block)
            energies += apply(weights, own * own)
    steps = jnp.einsum("kj,kij->ki", slopes, design.inverses, precision="highest")
    energies -= jnp.sum(slopes * steps, 1)

    # A perfect fit says nothing of the noise's shape.
    telling = (dot(noise.weights, residual**2) + dot(start, pull) > rounding) & (design.freedom > 0)
    telling &= jnp.isfinite(energies).all() & (energies > 0).all()
    energies = jnp.where(telling, energies, 1)
    evidence, log_variances = -energies / design.sigma**2 / 2, jnp.zeros_like(energies)
    if unknown is not None:
        prior = UnknownNoise(
            *(jnp.where(unknown._is_valid(), x, 1) for x in (unknown.scale, unknown.dof))
        )
        evidence, log_variances = prior._profile(energies, design.freedom)
    evidence += design.log_volumes
    evidence = jnp.where(telling, evidence - lax.stop_gradient(evidence.max()), 0)

    top, curvature = nodes.maximum(evidence)
    density, is_even = evidence + noise.precisions.log_prior, noise.precisions.is_even
    top = jnp.where(is_even, jnp.abs(top), top)
    points, weights = nodes.quadrature(density, top, curvature, is_even)
    shares = nodes.interpolation(jnp.append(points, top))
    shifts = dot(dot(shares[:-1] - shares[-1:], jnp.where(telling, steps, 0)), design.to_coef.T)
    nuisance = Nuisance(points, weights, dot(shares[:-1] - shares[-1:], log_variances), shifts)
    parameter = noise.correlation._parameters(top[None], noise.given)[0]
    return Shaped(parameter, nuisance, jnp.int32(Status.CONVERGED.value))


def _stages(problem: Problem[UnknownNoise | None], options: Options) -> list[Stage]:
    assert problem.correlation is not None
    (n, p), nodes = problem.X.shape[-2:], Nodes.over(problem.correlation._span, options.dtype)
    dtype, size = (
        np.dtype("f8" if options.platform.has_float64 else options.dtype),
        min(p, 2 * n) + 1,
    )
    rest = problem.target.y, problem.target.loc, problem.extra
    by_row = problem.weights is not None or not problem.correlation._follows_time
    return [
        Stage(
            partial(_noise, nodes, n, dtype),
            (problem.weights, problem.correlation),
            n * nodes.number,
        ),
        Stage(lambda noise, X: (noise, X), problem.X, n * p),
        Stage(
            partial(_design, options.fit_intercept),
            decomposed(problem.penalty, options),
            size * (4 * n + (n * by_row + 3 * size) * min(size, nodes.number)),
        ),
        Stage(
            partial(_estimate, nodes, options),
            rest,
            n * (4 + nodes.number * by_row) + 3 * nodes.number * size,
        ),
    ]


@takes_whole_batch
def _by_kernel(problem: Problem[UnknownNoise | None], options: Options, _: None) -> Shaped:
    assert problem.correlation is not None
    (low, high), unknown, dtype = problem.correlation._span, problem.extra, problem.X.dtype
    prior = {"sigma": unknown.scale, "sigma_dof": unknown.dof} if unknown else {}
    labels = getattr(problem.correlation, "groups", None)
    problem = kernels.operands(problem, lower=low, upper=high, labels=labels, **prior)
    shapes = {"coef": blank(dtype, POINTS, problem.X.shape[-1] + 1), "status": blank(np.int32)}
    shapes |= {"sums": blank(dtype, 3, POINTS), "sigma_found": blank(dtype)}
    found = kernels.run("NoiseShape", problem, options, shapes)
    nuisance = Nuisance._make([*jnp.unstack(found["sums"], axis=-2), found["coef"]])
    return Shaped(found["sigma_found"], nuisance, found["status"])


def _solvers(problem: Problem, options: Options) -> list[Solver]:
    kind = problem.correlation
    is_known = type(kind) is Autocorrelation or (type(kind) is RandomEffect and kind.cov is None)
    quick = is_known and kernels.has_basis("NoiseShape", problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem, _: Options) -> Shaped:
    dtype, p = problem.X.dtype, problem.X.shape[-1]
    nuisance = Nuisance(points := blank(dtype, POINTS), points, points, blank(dtype, POINTS, p + 1))
    return Shaped(blank(dtype), nuisance, blank(np.int32))


def _smooth(moving: Problem, _standing: Problem, _answers: Shaped, options: Options) -> dict:
    found = map_widely(_stages, options, moving, moving.rank, _shapes(moving, options))
    return {"parameter": found.parameter, "nuisance": found.nuisance}


# The problem's `extra` is the prior on σ, or None if that is known.
SEARCH = Task(_solvers, _shapes, _smooth)
