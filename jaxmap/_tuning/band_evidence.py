"""Maximise the evidence over a scale for each group, as restricted maximum likelihood does.

With `C = I + Σ τ_g K_g` and `α = C⁻¹r`, the slope of `-2 log p` in log τ_g is `γ_g - q_g`, where
`γ_g = τ_g trace(C⁻¹K_g)` and `q_g = τ_g αᵀK_g α / σ²`. Steps use the average information (Gilmour,
Thompson and Cullis 1995), scaled so that one step is exact for a group with equal eigenvalues.
C is min(n, p) square, in the basis of `directions`.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import select, while_loop
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._tuning import bands, evidence
from jaxmap._tuning.bands import Bands
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.directions import project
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
# With fewer degrees of freedom than this left to the noise, it is on its way to 0.
_LEAST_NOISE_FREEDOM = 2


class _Point(NamedTuple):
    tau: Array
    cost: Array
    log_determinant: Array
    unexplained: Array
    freedom: Array  # that the groups use
    step: Array  # in log τ
    gain: Array


def _step(q: Array, gamma: Array, information: Array, at_top: Array) -> tuple[Array, Array]:
    """The step in log τ, and the gain that it promises."""
    balance = jnp.sqrt(ratio(gamma, q))
    information = information * balance[:, None] * balance[None]
    own, slope = jnp.diag(information), jnp.where(at_top & (q > gamma), 0, q - gamma)
    # A group on its way to 0 cannot take the step that the others would count on.
    falls, still = slope < -own, (own <= 0) | (slope == 0)
    unit = jnp.where(falls | still, 0, ratio(1.0, jnp.sqrt(own)))
    matrix = information * unit[:, None] * unit[None] + jnp.diag(jnp.where(unit == 0, 1, _DAMPING))
    change = jnp.where(falls, -1, jnp.maximum(unit * lapack.solve(matrix, unit * slope), -1))
    # If that bound has turned the step uphill, each group goes its own way.
    alone = jnp.where(falls, -1, unit * unit * slope)
    change = jnp.where(dot(slope, jnp.log(jnp.clip(1 + change, *_FACTORS))) > 0, change, alone)
    gain = jnp.maximum(dot(slope, change), dot(slope, alone))
    return jnp.log(jnp.clip(1 + change, *_FACTORS)), gain


def _search(
    tunes_noise: bool, prepared: tuple[Bands, Array], arguments: tuple[Penalty, Target]
) -> Choice:
    (groups, kernels), (penalty, target) = prepared, arguments
    design, top = groups.design, groups.largest_tau
    response = project(design, target)
    fitted, valid = evidence.summarise(design, response), response.valid & penalty.valid()
    side = jnp.where(design.flat, 0, response.along)
    identity = jnp.eye(len(side), dtype=side.dtype)

    def variance_at(unexplained: Array) -> Array:
        return fitted.variance(unexplained) if tunes_noise else (penalty.noise / response.size) ** 2

    def evaluate(tau: Array) -> _Point:
        lower = lapack.cholesky(identity + jnp.tensordot(tau, kernels, 1, precision="highest"))
        root = lapack.solve_lower(lower, identity)
        inverse, whitened = row_dot(root, root), dot(root, side)
        alpha, unexplained = row_dot(whitened, root), jnp.sum(whitened**2)
        variance, log_determinant = variance_at(unexplained), 2 * jnp.log(jnp.diag(lower)).sum()
        parts = tau[:, None] * dot(kernels, alpha)
        gamma = tau * jnp.tensordot(kernels, inverse, 2, precision="highest")
        q, information = dot(parts, alpha) / variance, dot(parts, dot(inverse, parts.T)) / variance
        if tunes_noise:
            follows = variance > fitted.least_variance
            information -= jnp.where(follows, jnp.outer(q, q) / jnp.maximum(design.freedom, 1), 0)
        cost = (
            log_determinant
            + design.freedom * jnp.log(variance)
            + (fitted.rest + unexplained) / variance
        )
        return _Point(
            tau,
            cost,
            log_determinant,
            unexplained,
            gamma.sum(),
            *_step(q, gamma, information, tau >= top),
        )

    def goes_on(state: tuple[_Point, Array, Array]) -> Array:
        return (
            valid
            & (state[0].gain > _LEAST_GAIN)
            & (state[1] < _MOST_HALVINGS)
            & (state[2] < _MOST_STEPS)
        )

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

    variance, noise = variance_at(found.unexplained), penalty.noise
    at_edge = (found.tau >= top).any() | (found.freedom < _LEAST_GAIN * len(kernels))
    if tunes_noise:
        noise = jnp.where(design.freedom > 0, jnp.sqrt(variance) * response.size, 1)
        at_edge |= (variance <= fitted.least_variance) | (
            design.freedom - found.freedom < _LEAST_NOISE_FREEDOM
        )
    misfit = (fitted.rest + found.unexplained) / variance
    score = evidence.neg_log_evidence(design, noise, found.log_determinant, misfit)
    status = status_of(design.sound & ~design.loses_column & jnp.isfinite(score), valid)
    status = jnp.maximum(status, status_of(steps < _MOST_STEPS, otherwise=Status.MAX_STEPS))
    return Choice(groups.scales(found.tau, noise, penalty), noise, score, status, at_edge)


def stages(settings: Settings, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline for `groups` and `"evidence"`."""
    (n, p), count = problem.X.shape[-2:], max(settings.groups) + 1

    def prepare(groups: Bands, _: None) -> tuple[Bands, Array]:
        design = groups.design
        columns = jnp.where(design.flat[:, None], 0, row_dot(design.basis, groups.columns))
        return groups, groups.kernels(columns, columns)

    return [
        *bands.stages(settings.groups, problem, options),
        Stage(prepare, None, count * min(n, p) ** 2),
        Stage(
            partial(_search, settings.tunes_noise),
            (problem.penalty, problem.target),
            n + 4 * min(n, p) ** 2,
        ),
    ]
