"""Fits and posteriors from sums of products, by way of rows that have the same likelihood."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.equivalent_rows import EquivalentRows, intercept, is_steady
from jaxmap._data.summary import Means, Sums
from jaxmap._linalg.elementwise import square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import roundoff
from jaxmap._model.arrays import is_concrete
from jaxmap._model.labels import labelled, labels_of
from jaxmap._model.model import Noise
from jaxmap._model.priors.base import Opaque
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, status_of
from jaxmap._posterior.design import Rows, Scatter, as_triangles
from jaxmap._posterior.estimate import Arrival
from jaxmap._posterior.memory import own_copy
from jaxmap._posterior.posterior import Conditioning
from jaxmap._posterior.queries import with_rank
from jaxmap._posterior.results import Posterior, assembled
from jaxmap._posterior.tasks import History, condition
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.program import program
from jaxmap._runtime.stages import map_stages
from jaxmap._solvers.call import Call
from jaxmap._solvers.cascade import as_posed
from jaxmap._solvers.causes import entry
from jaxmap._solvers.undetermined import Answer, BlurredRows, judged


def answer(sums: Sums, rows: EquivalentRows, call: Call) -> Fit | Posterior:
    """Return the result of a call whose data are these rows."""
    if isinstance(call.goal, Conditioning):
        result: Fit | Posterior = _posterior(sums, rows, call)
    else:
        fit = (centred := _centred(call)).answer()
        curvature = _on_active_set(centred, fit.coef)
        result = _judged(call, sums, rows, fit, curvature.answer().std, curvature.model.noise.scale)
    status = _beside_rounding(call, sums, result._estimates()[1], result.status)
    return replace(result, status=status)


def cause(sums: Sums, call: Call, status: Status, index: list[int]) -> str | None:
    """Say why a dataset of such a call failed."""
    if not is_concrete(sums):
        return None
    x, y = entry(sums.x.valid, index), entry(sums.y.valid, index)
    if x and y:
        return _centred(call).cause(status, index)
    where = "y" if x else "X" if y else "sample_weight, or of both X and y,"
    return f"In the rows that were summarized, some value of {where} was not valid."


def _centred(call: Call) -> Call:
    """The rows are centred already, so their fit has no intercept."""
    options = call.options._replace(fit_intercept=False)
    return labelled(replace(call, options=options), labels_of(call))


@program()
def _on_active_set(call: Call, coef: Array) -> Call:
    """Return the call for a Gaussian posterior whose objective has the fit's Hessian."""
    call, coef = lax.stop_gradient((call, coef))
    problem = call.problem()
    penalty = problem.penalty.on_active_set(
        jnp.sign(coef - problem.target.loc), call.options.positive
    )
    scale = jnp.inf if isinstance(penalty.other, Opaque) else penalty.gaussian_scale
    prior = Gaussian(0.0, scale, cov=penalty.cov, precision=penalty.precision)
    plain = replace(call, options=call.options._replace(method="auto", positive=False))
    return plain.toward(Conditioning(), prior=prior, noise=Noise(penalty.noise))


@program()
def _judged(
    call: Call, sums: Sums, rows: EquivalentRows, fit: Fit, std: Array, noise: Array
) -> Fit:
    steady = is_steady(rows, fit.coef, lax.broadcast_to_rank(std / noise[..., None], fit.coef.ndim))
    fit = replace(fit, status=jnp.where(fit.converged, status_of(steady), fit.status))
    return replace(fit, intercept=intercept(sums, fit)) if call.options.fit_intercept else fit


@program()
def _beside_rounding(call: Call, sums: Sums, coef: Array, status: Array) -> Array:
    """Return the statuses, flagged where the coefficients fit the rounding of a float32 X."""
    problem, options = call.problem(), call.options
    if problem.penalty.cov is not None or not status.size:
        return status
    sums = with_rank(sums, sums.y.valid.ndim, problem.rank)
    levels = (sums.x.anchor + sums.x.offset.high) * square_root(sums.total.high)
    rounding = jnp.maximum(sums.x_rounding, roundoff(np.float32) * options.from_floats)
    design = problem.X, levels * float(options.fit_intercept), rounding
    answer = Answer(problem.target.y, problem.penalty, problem.target.loc, coef, status)
    n, p = problem.X.shape[-2:]
    stages = [Stage(lambda _, x: BlurredRows.of(*x), design, n * p), Stage(judged, answer, p)]
    return map_stages(stages, problem.rank, options.chunking)


@program()
def _posterior(sums: Sums, rows: EquivalentRows, call: Call) -> Posterior:
    problem, model, options = call.problem(), own_copy(aligned(call).model), call.options
    sums, rounding = with_rank((sums, rows.rounding[..., 0]), sums.y.valid.ndim, problem.rank)

    def mean_of(columns: Means) -> Pair:
        mean = Pair.of(columns.anchor) + columns.offset
        return mean if options.fit_intercept else jax.tree.map(jnp.zeros_like, mean)

    # The rows are centred already, but there are fewer of them, and they have no weights.
    triangles = as_triangles(options._replace(fit_intercept=False), Rows(problem.X, None))
    counted = jnp.isfinite(sums.rows.high)
    totals = (x.where(counted)[..., 0] for x in (sums.total, sums.rows, sums.log_weights))
    scatter = Scatter(triangles.root, triangles.tangent, mean_of(sums.x), *totals)
    target = problem.target._replace(y=jnp.where(counted, problem.target.y, jnp.nan))
    summary = mean_of(sums.y)[..., 0], lax.stop_gradient(rounding)
    history = History(Arrival(noise=model.noise.unknown, summary=summary), scatter)
    problem = problem._replace(target=target, extra=history)
    return assembled(*condition(as_posed, options, problem), scatter, model, options)
