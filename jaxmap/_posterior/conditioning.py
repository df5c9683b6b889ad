"""Condition a batch of priors, or of posteriors, on rows. What datasets share is stored once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Chunking, Stage
from jaxmap._batching.stages import batch_shape, map_stages
from jaxmap._data.problem import Options, Problem
from jaxmap._data.rows import block_of
from jaxmap._linalg import augmented
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._posterior.location import (
    Arrival,
    Estimate,
    estimate_from_fit,
    estimate_from_update,
    system_of,
)
from jaxmap._posterior.prior_form import Model, prepare_prior
from jaxmap._posterior.scatter import Scatter, merge, scatter_of
from jaxmap._posterior.spread import Spread, factorise


class Factors(NamedTuple):
    """What does not depend on y. Each part has batch axes of length 1 where it is shared."""

    scatter: Scatter
    model: Model
    spread: Spread


def over_batch(stages: Sequence[Stage], rank: int, chunking: Chunking) -> Any:
    """Run a pipeline in bounded memory, forward or in reverse, even on an empty batch."""
    groups = [stage.arguments for stage in stages]
    batch = batch_shape(groups, rank)
    if math.prod(batch):
        return map_stages(stages, rank, chunking, checkpoint=True)

    def one_dataset() -> Any:
        state = None
        for stage in stages:
            blank = jax.tree.map(lambda x: jnp.zeros(x.shape[rank:], x.dtype), stage.arguments)
            state = stage.run(state, blank)
        return state

    shapes = jax.eval_shape(one_dataset)
    return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), shapes)


_Parts = dict[str, Any]
# The name of a part, and the stages that add it to those before.
_Section = tuple[str, list[Stage]]


def _each_on_its_own_batch(sections: Sequence[_Section], rank: int, chunking: Chunking) -> _Parts:
    """Each section's part, with the batch of the arguments that it depends on.

    Parts with the same batch come from one pass. A later pass works the earlier parts out again,
    so that a part that nobody reads is never held for the whole batch.
    """
    passes: dict[tuple[int, ...], tuple[list[str], list[Stage]]] = {}
    stages: list[Stage] = []
    for name, more in sections:
        stages = [*stages, *more]
        batch = batch_shape([stage.arguments for stage in stages], rank)
        passes[batch] = ([*passes.get(batch, ([], []))[0], name], stages)

    def keep(names: list[str]) -> Stage:
        return Stage(lambda parts, _: {name: parts[name] for name in names}, None, 0)

    results = [over_batch([*run, keep(names)], rank, chunking) for names, run in passes.values()]
    return {name: part for result in results for name, part in result.items()}


def _adding(function: Callable[[_Parts, Any], _Parts], arguments: Any, floats: int) -> Stage:
    return Stage(lambda parts, one: (parts or {}) | function(parts, one), arguments, floats)


def _spread_section(model: Model, floats: int) -> _Section:
    def prepare(parts: _Parts, model: Model) -> _Parts:
        spread = factorise(parts["scatter"], model)
        return {"spread": spread, "system": system_of(parts["scatter"], model, spread)}

    return "spread", [_adding(prepare, model, floats)]


def _models(problem: Problem, chunking: Chunking) -> Model:
    """Prepare the priors. Their matrices stay shared among datasets that differ in the noise."""
    penalty = problem.penalty
    scale, cov, precision = penalty.gaussian_scale, penalty.cov, penalty.precision
    p = problem.X.shape[-1]
    stage = Stage(
        lambda _, given: prepare_prior(*given),
        (scale, cov, precision),
        8 * p * p if scale is None else p,
    )
    noise = jnp.where(GaussianNoise(penalty.noise).is_valid(), penalty.noise, 1)
    return Model(noise, over_batch([stage], problem.rank, chunking))


def condition(
    options: Options, problem: Problem, coef: Array, status: Array
) -> tuple[Estimate, Factors]:
    """The posterior of a batch of regressions, given their fits."""
    (n, p), rank = problem.X.shape[-2:], problem.rank
    wide = problem.penalty.gaussian_scale is not None and augmented.is_wide(n, p)
    floats = 4 * p * (n if wide else p)

    def summarise(parts: _Parts, weights: Array | None) -> _Parts:
        block = block_of(parts["X"], weights, options.fit_intercept)
        scatter = scatter_of(block)
        return {"block": block, "scatter": scatter if wide else scatter.squared()}

    def locate(parts: _Parts, target: tuple[Array, Array, Array, Array]) -> _Parts:
        system, block = parts["system"], parts["block"]
        return {"estimate": estimate_from_fit(system, block, *target, options.fit_intercept)}

    model = _models(problem, options.chunking)
    design = _adding(lambda _, X: {"X": X}, problem.X, 0)
    target = (problem.target.y, problem.target.loc, coef, status)
    sections = [
        ("scatter", [design, _adding(summarise, problem.weights, 3 * n * p)]),
        _spread_section(model, floats),
        ("estimate", [_adding(locate, target, 3 * n + 4 * p)]),
    ]
    parts = _each_on_its_own_batch(sections, rank, options.chunking)
    return parts["estimate"], Factors(parts["scatter"], model, parts["spread"])


def absorb(
    options: Options, old: Estimate, factors: Factors, loc: Array, rows: Problem
) -> tuple[Estimate, Factors]:
    """The posterior after some more rows. All arguments have the same number of batch axes."""
    n, p = rows.X.shape[-2:]

    def summarise(parts: _Parts, new: tuple[Array, Array | None]) -> _Parts:
        block = block_of(*new, options.fit_intercept)
        scatter, gained = merge(parts["before"], block, options.fit_intercept)
        return {"scatter": scatter, "arrival": Arrival(parts["before"], block, gained)}

    def locate(parts: _Parts, target: tuple[Array, Array, Estimate]) -> _Parts:
        system, arrival = parts["system"], parts["arrival"]
        return {"estimate": estimate_from_update(system, arrival, *target, options.fit_intercept)}

    before = _adding(lambda _, scatter: {"before": scatter.updatable()}, factors.scatter, p * p)
    sections = [
        ("scatter", [before, _adding(summarise, (rows.X, rows.weights), 3 * (n + p) * p)]),
        _spread_section(factors.model, 4 * p * p),
        ("estimate", [_adding(locate, (rows.target.y, loc, old), 3 * n + 8 * p)]),
    ]
    parts = _each_on_its_own_batch(sections, rows.rank, options.chunking)
    return parts["estimate"], Factors(parts["scatter"], factors.model, parts["spread"])


def in_square_form(factors: Factors, chunking: Chunking) -> Factors:
    """The same factors, with the structure that `absorb` gives."""
    scatter, model, spread = factors
    rank, p = model.noise.ndim, scatter.rows.shape[-1]
    square = _adding(lambda _, one: {"scatter": one.updatable()}, scatter, 2 * p * p)
    sections = [("scatter", [square])]
    if scatter.is_wide:
        sections.append(_spread_section(model, 4 * p * p))
    parts = _each_on_its_own_batch(sections, rank, chunking)
    return Factors(parts["scatter"], model, parts.get("spread", spread))
