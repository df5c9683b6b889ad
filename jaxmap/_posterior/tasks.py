"""Condition a batch of priors, or of posteriors, on rows. What datasets share is stored once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxmap._batching.chunks import Stage
from jaxmap._batching.stages import count, map_stages
from jaxmap._data.problem import Options, Problem, decomposed
from jaxmap._data.rows import block_of
from jaxmap._linalg.digits import widened
from jaxmap._linalg.pairs import Pair
from jaxmap._posterior.design import Design, Rows, Scatter, matrix_of, merge, scatter_of
from jaxmap._posterior.estimate import Estimate, ResidualSums, estimate, settled
from jaxmap._posterior.system import System, system_stages
from jaxmap._solvers.cascade import Solver, Task, blank, on_lowering, staged
from jaxmap._solvers.kernels import call as kernels


class History(NamedTuple):
    """The `extra` of a posterior's problem."""

    design: Design  # of all the rows, the problem's included
    before: Design | None = None
    old: Estimate | None = None


def map_widely(pipeline: Callable, options: Options, tree: Any, rank: int, shapes: Any) -> Any:
    """Run `pipeline(tree, options)` with more digits, differentiably; see `on_lowering`."""

    def run(tree: Any, options: Options) -> Any:
        stages = widened(pipeline(tree, options), options.platform, options.dtype)
        return map_stages(stages, rank, options.chunking)

    return on_lowering(run, options, tree, rank, shapes)


def as_triangles(options: Options, design: Design, more: Rows | None = None) -> Scatter:
    """A design's triangles, with some more rows if those are given."""
    matrix = matrix_of(design)
    (n, p), dtype = matrix.shape[-2:], matrix.dtype

    def pipeline(tree: tuple[Design, Rows | None], options: Options) -> list[Stage]:
        def extended(old: Scatter, rows: Rows | None) -> Scatter:
            centre = options.fit_intercept
            return old if rows is None else merge(old, block_of(*rows, centre), centre)

        return [
            Stage(lambda _, x: scatter_of(x, options.fit_intercept).squared(), tree[0], 3 * n * p),
            Stage(extended, tree[1], 3 * p * (p + (0 if more is None else more.X.shape[-2]))),
        ]

    square, row, number = (Pair(*[blank(dtype, *shape)] * 2) for shape in ((p, p), (p,), ()))
    shapes = Scatter(square, square.high, row, number, number, number)
    return map_widely(pipeline, options, (design, more), matrix.ndim - 2, shapes)


def design_of(options: Options, problem: Problem) -> Design:
    """The rows or their triangles, whichever take less room."""
    rows, p = Rows(*problem.design), problem.X.shape[-1]
    if sum(x.size for x in rows if x is not None) > 3 * p * p * count(rows, problem.rank):
        return as_triangles(options, rows)
    return rows._replace(X=rows.X.copy())  # the caller's array may be changed, or donated


def _stages(problem: Problem, options: Options) -> list[Stage]:
    (n, p), (design, before, old) = problem.X.shape[-2:], problem.extra

    def add_rows(system: System, arguments: tuple[Rows, Design | None]) -> tuple:
        rows, before = arguments
        before = before and scatter_of(before, options.fit_intercept).squared()
        return system, block_of(*rows, options.fit_intercept), before

    return [
        *system_stages(design, problem.penalty, options),
        Stage(add_rows, (Rows(*problem.design), before), 2 * n * p),
        Stage(partial(estimate, options.fit_intercept), (problem.target, old), 3 * n + 8 * p),
    ]


def _by_kernel(problem: Problem, options: Options, _: None) -> Estimate:
    p = problem.X.shape[-1]
    found = kernels.solve_with({"spread": p, "slope": p, "sums": 5}, problem, options)
    mean, intercept, status, _steps, _optimality, std, slope, sums = found
    level, misfit = Pair(sums[..., 0], sums[..., 1]), Pair(sums[..., 2], sums[..., 3])
    residual_sums = ResidualSums(level, slope, misfit)
    return settled(Estimate(mean, intercept, status, sums[..., 4], std, residual_sums))


def _solvers(problem: Problem, options: Options) -> list[Solver]:
    n, p = problem.X.shape[-2:]
    quick = problem.extra.old is None and p <= n and kernels.serve(problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem, _: Options) -> Estimate:
    number, row = blank(problem.X.dtype), blank(problem.X.dtype, problem.X.shape[-1])
    sums = ResidualSums(Pair(number, number), row, Pair(number, number))
    return Estimate(row, number, blank(np.int32), number, row, sums)


def _smooth(moving: Problem, _standing: Problem, _answers: Estimate, options: Options) -> dict:
    def pipeline(problem: Problem, options: Options) -> list[Stage]:
        return _stages(problem._replace(penalty=decomposed(problem.penalty, options)), options)

    found = map_widely(pipeline, options, moving, moving.rank, _shapes(moving, options))
    return {name: value for name, value in found._asdict().items() if name != "status"}


CONDITION = Task(_solvers, _shapes, _smooth)
