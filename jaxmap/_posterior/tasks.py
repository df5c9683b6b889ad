"""Condition a batch of priors, or of posteriors, on rows. What datasets share is stored once."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.stages import count
from jaxmap._data.problem import Options, Problem, Target, decomposed
from jaxmap._linalg.digits import narrowed, widest
from jaxmap._linalg.pairs import Pair
from jaxmap._model.model import Model
from jaxmap._model.status import UNFINISHED, Status
from jaxmap._posterior.design import Design, Rows, Scatter, matrix_of, merge, scatter_of
from jaxmap._posterior.estimate import (
    Arrival,
    Estimate,
    ResidualSums,
    completed,
    estimate,
    flag_unsettled,
)
from jaxmap._posterior.noise import NoiseEstimate, Terms
from jaxmap._posterior.system import System, system_stages
from jaxmap._solvers import cascade
from jaxmap._solvers.cascade import Solver, Task, blank, map_widely, staged
from jaxmap._solvers.kernels import call as kernels


class History(NamedTuple):
    """The `extra` of a posterior's problem."""

    arrival: Arrival
    design: Design | None = None  # of all the rows, if the problem's own will not do
    before: Design | None = None


def as_triangles(options: Options, design: Design, more: Rows | None = None) -> Scatter:
    """A design's triangles, with some more rows if those are given."""
    matrix = matrix_of(design)
    (n, p), dtype = matrix.shape[-2:], matrix.dtype

    def pipeline(tree: tuple[Design, Rows | None], options: Options) -> list[Stage]:
        def extended(old: Scatter, rows: Rows | None) -> Scatter:
            centre = options.fit_intercept
            return old if rows is None else merge(old, rows.block(centre), centre)

        return [
            Stage(lambda _, x: scatter_of(x, options.fit_intercept).squared(), tree[0], 3 * n * p),
            Stage(extended, tree[1], 3 * p * (p + (0 if more is None else more.X.shape[-2]))),
        ]

    square, row, number = (Pair(*[blank(dtype, *shape)] * 2) for shape in ((p, p), (p,), ()))
    shapes = Scatter(square, square.high, row, number, number, number)
    return map_widely(pipeline, options, (design, more), matrix.ndim - 2, shapes)


def design_of(options: Options, rows: Rows) -> Design:
    """The rows or their triangles, whichever take less room. Correlated rows are always kept."""
    room = 3 * rows.X.shape[-1] ** 2 * count(rows, rows.X.ndim - 2)
    if rows.correlation is None and sum(x.size for x in jax.tree.leaves(rows)) > room:
        return as_triangles(options, rows)
    return jax.tree.map(jnp.copy, rows)  # the caller's arrays may be changed, or donated


def _stages(problem: Problem[History], options: Options) -> list[Stage]:
    (n, p), (arrival, design, before) = problem.X.shape[-2:], problem.extra
    rows, centres = Rows(*problem.design), options.fit_intercept and arrival.summary is None

    def add_rows(system: System, arguments: tuple[Rows, Design | None]) -> tuple:
        before = arguments[1] and scatter_of(arguments[1], options.fit_intercept).squared()
        return system, arguments[0].block(centres), before

    return [
        *system_stages(design or rows, problem.penalty, options),
        Stage(add_rows, (rows, before), 2 * n * p),
        Stage(partial(estimate, options.fit_intercept), (problem.target, arrival), 3 * n + 8 * p),
    ]


def _by_kernel(problem: Problem[History], options: Options, _: None) -> Estimate:
    p, count = problem.X.shape[-1], 4 + len(Terms._fields)
    results = kernels.solve_with({"spread": p, "slope": p, "sums": count}, problem, options)
    mean, intercept, status, _steps, _optimality, std, slope, packed = results
    numbers = [packed[..., k] for k in range(count)]
    sums = ResidualSums(Pair(*numbers[:2]), slope, Pair(*numbers[2:4]))
    terms = Terms(*numbers[4:]).including(problem.target.left_out, problem.penalty.noise)
    given = std, sums, terms, problem.penalty.noise, problem.extra.arrival.noise
    found = completed(mean, intercept, status, *widest(given, options.platform), options.dtype)
    status = jnp.where(found.status == Status.ILL_CONDITIONED.value, UNFINISHED, found.status)
    return narrowed(flag_unsettled(found._replace(status=status), std), options.dtype)


def _solvers(problem: Problem[History], options: Options) -> list[Solver]:
    n, p = problem.X.shape[-2:]
    old, _, summary = problem.extra.arrival
    quick = old is None and summary is None and p <= n and kernels.serve(problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem[History], _: Options) -> Estimate:
    number, row = blank(problem.X.dtype), blank(problem.X.dtype, problem.X.shape[-1])
    sums = ResidualSums(Pair(number, number), row, Pair(number, number))
    noise = NoiseEstimate(*[number] * (3 if problem.extra.arrival.noise is None else 6))
    return Estimate(row, number, blank(np.int32), number, row, sums, noise)


def _smooth(moving: Problem, _standing: Problem, _answers: Estimate, options: Options) -> dict:
    def pipeline(problem: Problem[History], options: Options) -> list[Stage]:
        return _stages(problem._replace(penalty=decomposed(problem.penalty, options)), options)

    found = map_widely(pipeline, options, moving, moving.rank, _shapes(moving, options))
    return {name: value for name, value in found._asdict().items() if name != "status"}


CONDITION = Task(_solvers, _shapes, _smooth)


class Curvature(NamedTuple):
    """All of a posterior that does not depend on y."""

    std: Array
    log_normaliser: Array  # the log evidence of a y that `loc` fits exactly
    status: Array


def curvature_of(options: Options, rows: Rows, model: Model) -> Curvature:
    """That of these rows under a Gaussian prior and a known noise, by the quickest solver."""
    found = cascade.solve(CONDITION, _perfect_fit, options, rows, model)
    return Curvature(found.std, found.log_evidence, found.status)


def _perfect_fit(rows: Rows, model: Model) -> Problem[History]:
    zeros = jnp.zeros((*(1,) * (rows.X.ndim - 2), rows.X.shape[-2]), rows.X.dtype)
    penalty, target = model.prior._penalty(model.noise.scale), Target(zeros, zeros[..., :1])
    return Problem(rows.X, rows.weights, penalty, target, extra=History(Arrival()))
