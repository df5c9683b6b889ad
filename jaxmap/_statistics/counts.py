"""What each dataset of counts says of its dispersion. The problem's `extra` is a pilot fit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._data.problem import Options, Problem, Solution, Solver, blank, takes_whole_batch
from jaxmap._data.rows import shifted
from jaxmap._kernels import call as kernels
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.elimination import log_product
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.likelihoods.negative_binomial import NegativeBinomial
from jaxmap._model.status import Status, is_valid
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers.cascade import Task, map_widely, staged
from jaxmap._solvers.reweighting import working
from jaxmap._statistics.nuisance import Nodes
from jaxmap.core.derivatives import inverse_root

# Over the logarithm of the dispersion. `dispersions.h` has as many.
DISPERSIONS = Nodes(-10.0, 4.0, 14)


class Counts(NamedTuple):
    """One dataset's."""

    evidence: Array  # its logarithm, at the nodes of `DISPERSIONS`
    log_mean: Array
    start: Array  # a rough log dispersion
    usable: Array
    status: Array


def _counts(options: Options, data: working.Dataset, pilot: Solution) -> Counts:
    """The evidence at the pilot's means, which is the adjusted likelihood of Cox and Reid."""
    rows, valid = data.rows, data.valid & is_valid(pilot.status)
    coef, intercept = (jnp.where(valid, x, 0) for x in pilot[:2])
    predictor = jnp.where(data.present, data.linear(coef, intercept) + data.offset, 0)
    mean, X = jnp.exp(predictor), shifted(data.X, None, options.fit_intercept)[0]
    X = jnp.pad(X, ((0, 0), (0, options.fit_intercept)), constant_values=1)
    root, pivots = inverse_root(jax.lax.stop_gradient(row_dot(rows.weights[:, None] * X, X)))
    X = dot(X, root)

    def evidence(dispersion: Array) -> Array:
        weights = rows.weights * mean / (1 + dispersion * mean)
        volume = log_product(inverse_root(row_dot(weights[:, None] * X, X))[1])
        return -NegativeBinomial(dispersion)._neg_log_density(rows, predictor) - volume / 2

    values = jax.vmap(evidence)(jnp.exp(DISPERSIONS.coordinates(mean.dtype)))
    freedom = data.present.sum(dtype=mean.dtype) - jnp.sum(pivots > 0, dtype=mean.dtype)
    usable = valid & rows.y.any() & (freedom > 0) & jnp.isfinite(values).all()
    total = dot(rows.weights, mean)
    excess = dot(rows.weights, (rows.y - mean) ** 2) * ratio(rows.weights.sum(), freedom) - total
    rough = jnp.clip(ratio(excess, dot(rows.weights, mean * mean)), 0.01, 10)
    log_mean = jnp.log(jnp.where(valid & (total > 0), ratio(total, rows.weights.sum()), 1))
    values = jnp.where(usable, values - jax.lax.stop_gradient(values.max()), 0)
    start = jnp.log(jnp.where(usable, rough, 1))
    return Counts(values, log_mean, start, usable, jnp.int32(Status.CONVERGED.value))


def _stages(problem: Problem[Solution], options: Options) -> list[Stage]:
    *stages, last = working.stages([problem], problem.extra, partial(_counts, options))
    return [*stages, last._replace(floats=last.floats * DISPERSIONS.number // 4)]


@takes_whole_batch
def _by_kernel(problem: Problem[Solution], options: Options, _: None) -> Counts:
    assert problem.observation is not None
    pilot, dtype = problem.extra, problem.X.dtype
    given: dict[str, Any] = {"init": pilot.coef, "parameter": pilot.intercept}
    given |= {
        "offset": problem.observation.offset,
        "lower": DISPERSIONS.low,
        "upper": DISPERSIONS.high,
    }
    shapes = {"coef": blank(dtype, DISPERSIONS.number), "sums": blank(dtype, 3)}
    problem = kernels.operands(problem._replace(observation=None), **given)
    found = kernels.run("Dispersions", problem, options, shapes | {"status": blank(np.int32)})
    log_mean, start, usable = jnp.unstack(found["sums"], axis=-1)
    return Counts(found["coef"], log_mean, start, usable > 0, found["status"])


def _solvers(problem: Problem, options: Options) -> list[Solver]:
    quick = kernels.has_basis("Dispersions", problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem, _: Options) -> Counts:
    number = blank(problem.X.dtype)
    return Counts(
        blank(number.dtype, DISPERSIONS.number), number, number, blank(bool), blank(np.int32)
    )


def _smooth(moving: Problem, _standing: Problem, _answers: Counts, options: Options) -> dict:
    found = map_widely(_stages, options, moving, moving.rank, _shapes(moving, options))
    return {"evidence": found.evidence, "log_mean": found.log_mean, "start": found.start}


COUNTS = Task(_solvers, _shapes, _smooth)
