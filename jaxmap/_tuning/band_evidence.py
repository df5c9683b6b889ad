"""Maximise the evidence over a scale for each group, as restricted maximum likelihood does.

With `C = I + Σ τ_g K_g` and `α = C⁻¹r`, the gradient of `-2 log p` in log τ_g is `γ_g - q_g`, where
`γ_g = τ_g trace(C⁻¹K_g)` and `q_g = τ_g αᵀK_g α / σ²`. Steps use the average information (Gilmour,
Thompson and Cullis 1995), scaled so that one step is exact for a group with equal eigenvalues.
C is min(n, p) square, in the basis of `directions`.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import select, while_loop
from jaxmap._tuning import bands
from jaxmap._tuning.bands import Bands, mixed
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.evidence import LEAST_NOISE_FREEDOM, Evidence
from jaxmap._tuning.request import Settings

_MOST_STEPS = 200
# The search ends when a step promises less than this, in -2 log p.
_LEAST_GAIN = 2e-3
# A step multiplies each τ by a factor within these.
_FACTORS = 1e-2, 1e3
# After this many halvings of a step that does no good, rounding has taken over.
_MOST_HALVINGS = 8
# Added to the information's unit diagonal, for groups that cannot be told apart.
_DAMPING = 1e-3


class _Point(NamedTuple):
    tau: Array
    cost: Array
    log_determinant: Array
    unexplained: Array
    freedom: Array  # that the groups use
    step: Array  # in log τ
    gain: Array


def _step(q: Array, gamma: Array, information: Array, at_top: Array) -> tuple[Array, Array]:
    """Return the step in log τ, and the gain that it promises."""
    balance = jnp.sqrt(ratio(gamma, q))
    information = information * balance[:, None] * balance[None]
    own, neg_gradient = jnp.diag(information), jnp.where(at_top & (q > gamma), 0, q - gamma)
    # A group on its way to 0 cannot take the step that the others would count on.
    falls, still = neg_gradient < -own, (own <= 0) | (neg_gradient == 0)
    unit = jnp.where(falls | still, 0, ratio(1.0, jnp.sqrt(own)))
    matrix = information * unit[:, None] * unit[None] + jnp.diag(jnp.where(unit == 0, 1, _DAMPING))
    change = jnp.where(falls, -1, jnp.maximum(unit * lapack.solve(matrix, unit * neg_gradient), -1))
    # If that bound has turned the step uphill, each group goes its own way.
    alone = jnp.where(falls, -1, unit * unit * neg_gradient)
    change = jnp.where(
        dot(neg_gradient, jnp.log(jnp.clip(1 + change, *_FACTORS))) > 0, change, alone
    )
    gain = jnp.maximum(dot(neg_gradient, change), dot(neg_gradient, alone))
    return jnp.log(jnp.clip(1 + change, *_FACTORS)), gain


def _search(
    settings: Settings, prepared: tuple[Bands, Array], arguments: tuple[Penalty, Target]
) -> Choice:
    (groups, kernels), (penalty, target) = prepared, arguments
    design, top = groups.design, groups.largest_tau
    evidence = Evidence.of(settings, design, penalty, target)
    side, identity = evidence.coordinates, jnp.eye(len(design.flat), dtype=top.dtype)

    def evaluate(tau: Array) -> _Point:
        lower = lapack.cholesky(identity + mixed(tau, kernels))
        root = lapack.solve_lower(lower, identity)
        inverse, whitened = row_dot(root, root), dot(root, side)
        alpha, unexplained = row_dot(whitened, root), jnp.sum(whitened**2)
        variance, log_determinant = evidence.variance(unexplained), lapack.log_determinant(lower)
        parts = tau[:, None] * dot(kernels, alpha)
        gamma = tau * jnp.tensordot(kernels, inverse, 2, precision="highest")
        q, information = dot(parts, alpha) / variance, dot(parts, dot(inverse, parts.T)) / variance
        if settings.tunes_noise:
            follows = variance > evidence.response.floor**2
            information -= jnp.where(follows, jnp.outer(q, q) / jnp.maximum(design.freedom, 1), 0)
        cost = evidence.cost(log_determinant, unexplained, jnp.log(variance))
        step, gain = _step(q, gamma, information, tau >= top)
        return _Point(tau, cost, log_determinant, unexplained, gamma.sum(), step, gain)

    def goes_on(state: tuple[_Point, Array, Array]) -> Array:
        best, halvings, steps = state
        has_room = (halvings < _MOST_HALVINGS) & (steps < _MOST_STEPS)
        return evidence.valid & (best.gain > _LEAST_GAIN) & has_room

    def advance(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        best, halvings, steps = state
        trial = evaluate(
            jnp.minimum(best.tau * jnp.exp(best.step * 0.5 ** halvings.astype(top.dtype)), top)
        )
        better = trial.cost < best.cost
        return select(better, trial, best), jnp.where(better, 0, halvings + 1), steps + 1

    start, far = jnp.full_like(groups.units, 1 / len(kernels)), jnp.full_like(top, jnp.inf)
    first = _Point(start, far, far, far, far, 0 * start, far), jnp.int32(0), jnp.int32(0)
    found, _, steps = while_loop(goes_on, advance, first)

    choice = evidence.choice(found.log_determinant, found.unexplained)
    at_edge = (found.tau >= top).any() | (found.freedom < _LEAST_GAIN * len(kernels))
    at_edge |= settings.tunes_noise & (design.freedom - found.freedom < LEAST_NOISE_FREEDOM)
    scales = groups.scales(found.tau, choice.noise, penalty)
    return choice.qualified(scales, ~design.loses_column, at_edge, steps < _MOST_STEPS)


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for `groups` and `"evidence"`."""
    n, rank, count = problem.X.shape[-2], min(problem.X.shape[-2:]), max(settings.groups) + 1

    def prepare(groups: Bands, _: None) -> tuple[Bands, Array]:
        columns = groups.design.coordinates(groups.columns)
        return groups, groups.kernels(columns, columns)

    return [
        *bands.stages(settings.groups, problem, options),
        Stage(prepare, None, count * rank**2),
        Stage(partial(_search, settings), (problem.penalty, problem.target), n + 4 * rank**2),
    ]
