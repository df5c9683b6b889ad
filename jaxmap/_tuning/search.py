"""A search as a task of the cascade: in the data's floats, and for hard datasets in the widest."""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np

from jaxmap._data.problem import LeftOut, Options, Problem, Solver, blank
from jaxmap._model.status import UNFINISHED, Status
from jaxmap._solvers.cascade import Task, staged
from jaxmap._tuning import band_evidence, band_folds, evidence, leave_one_out, refitting, relevance
from jaxmap._tuning.choice import Choice, Curve
from jaxmap._tuning.derivatives import smooth
from jaxmap._tuning.grids import GRID_POINTS
from jaxmap._tuning.request import Settings


def _run(solver: Solver, problem: Problem, options: Options, previous: Choice | None) -> Choice:
    choice = solver(problem, options, previous)
    if problem.weights is None or choice.factor.ndim > problem.rank:
        return choice
    informed = problem.weights.any(-1)  # a dataset with no rows keeps its prior
    factor, noise = (jnp.where(informed, x, 1) for x in (choice.factor, choice.noise))
    return choice._replace(factor=factor, noise=noise)


def _solvers(settings: Settings, problem: Problem, options: Options) -> list[Solver]:
    if settings.groups and settings.criterion == "evidence":
        return [staged(partial(band_evidence.stages, settings), wide=True)]
    can_widen = problem.X.dtype == np.float32 and options.platform.has_float64
    if settings.groups:
        first, last = (partial(band_folds.stages, settings, quick=x) for x in (True, False))
        return [*[staged(first, wide=True)] * can_widen, staged(last, wide=True)]
    module = {"evidence": evidence, "loo": leave_one_out}.get(settings.criterion, refitting)
    quick = careful = partial((relevance if settings.per_feature else module).stages, settings)
    # Some BIC of a path is often near 0, where it needs more digits. A CPU has them cheaply.
    on_cpu = can_widen and options.platform.name == "cpu"
    if problem.observation is not None or (settings.criterion == "bic" and on_cpu):
        return [partial(_run, staged(careful, wide=True))]
    if module is refitting:
        quick = partial(refitting.stages, settings, turn=0)
    elif not can_widen:
        return [partial(_run, staged(careful))]

    def hand_on_doubts(problem: Problem, options: Options, _: None) -> Choice:
        choice = _run(staged(quick), problem, options, None)
        doubtful = choice.status == Status.ILL_CONDITIONED.value
        return choice._replace(status=jnp.where(doubtful, UNFINISHED, choice.status))

    return [hand_on_doubts, partial(_run, staged(careful, wide=True))]


def _shapes(settings: Settings, problem: Problem, _: Options) -> Choice:
    number = blank(problem.X.dtype)
    factor = blank(number.dtype, problem.X.shape[-1]) if settings.finds_scales else number
    scales = problem.extra.scales
    points = blank(number.dtype, GRID_POINTS if scales is None else scales.shape[-1])
    has_grid = not settings.finds_scales and (
        settings.criterion != "evidence" or scales is not None
    )
    curve = Curve(points, points, points) if has_grid else None
    return Choice(factor, number, number, blank(np.int32), blank(np.bool_), curve)


def _unwhitened(settings: Settings, choice: Choice, left_out: LeftOut) -> Choice:
    """Add the Jacobian of the whitening to a score that is a log density."""
    share = {"evidence": 0.5, "bic": 1.0}.get(settings.criterion, 0.0)
    return choice.rescored(lambda score: score - share * left_out.log_weights)


@cache
def search(settings: Settings) -> Task:
    """A search as a task. Equal settings give one task, so that it is compiled once."""
    solvers, shapes = partial(_solvers, settings), partial(_shapes, settings)
    return Task(solvers, shapes, partial(smooth, settings), partial(_unwhitened, settings))
