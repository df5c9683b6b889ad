"""Find roughly the support of a Laplace fit, by driving `fista` on the standard form."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxmap._batching.control import fori_loop, select, while_loop
from jaxmap._data.certify import optimality_of
from jaxmap._data.standard_form import Shrinkage, Standard
from jaxmap._linalg.cholesky import probe
from jaxmap._linalg.products import dot, norm, row_dot
from jaxmap._model.priors.separable import soft_threshold, violations
from jaxmap._solvers.fista import fista, fista_params

# Power iteration approaches the Lipschitz constant from below; the margin covers what is left.
_POWER_STEPS = 20
_LIPSCHITZ_MARGIN = 1.1
# On an accelerator each test of the loop waits for the host.
_STEPS_PER_TEST = 8


class Metric(NamedTuple):
    """Units in which every column has length 1, and the step that is safe in them."""

    unit: Array
    step_size: Array


def metric(prior: Shrinkage) -> Metric:
    """Measure the design. This does not depend on y."""
    design = prior.columns.weighted
    unit = 1 / jnp.where(prior.columns.seen, norm(design, 0), 1)

    def iterate(_: int, x: Array) -> Array:
        return unit * row_dot(dot(design, unit * x / (norm(x) + jnp.finfo(x.dtype).tiny)), design)

    largest = norm(fori_loop(_POWER_STEPS, iterate, probe(unit) * unit))
    return Metric(unit, 1 / (_LIPSCHITZ_MARGIN * jnp.maximum(largest, 1)))


def optimality(standard: Standard, offset: Array, neg_gradient: Array) -> Array:
    """The optimality measure at `centre + offset`, from minus the smooth part's gradient."""
    failing = violations(offset, neg_gradient, standard.l1, standard.prior.one_sided)
    return optimality_of(standard.column_units * failing, standard.size)


def descend(
    standard: Standard, scaling: Metric, start: Array, tol: Array | float, max_steps: Array
) -> tuple[Array, Array]:
    """Step from `start` until the optimality measure is within `tol`; return x and the steps."""
    prior, unit = standard.prior, scaling.unit
    Z, omega = prior.columns.Z, prior.columns.omega
    target, ridge = standard.residual(standard.centre), prior.root_ridge**2

    def prox(params: Array, step_size: Array) -> Array:
        moved = soft_threshold(params, step_size * standard.l1 * unit, prior.one_sided)
        return jnp.where(prior.movable, moved / (1 + step_size * ridge * unit**2), 0)

    def correlations(params: Array) -> Array:
        return row_dot(omega * (target - dot(Z, unit * params)), Z)

    def objective(params: Array) -> Array:
        offset = unit * params
        penalty = jnp.sum(standard.l1 * jnp.abs(offset) + ridge * offset**2 / 2)
        return standard.length(target - dot(Z, offset)) ** 2 / 2 + penalty

    optimiser = fista(prox, scaling.step_size)

    def step(_: int, loop: tuple) -> tuple:
        params, state, steps = loop
        updates, state = optimiser.update(-unit * correlations(params), state, params)
        return select(
            steps < max_steps, (optax.apply_updates(params, updates), state, steps + 1), loop
        )

    def unfinished(loop: tuple) -> Array:
        params = fista_params(loop[1])
        neg_gradient = correlations(params) - ridge * unit * params
        return (optimality(standard, params, neg_gradient) > tol) & (loop[2] < max_steps)

    first = (start - standard.centre) / unit
    _, state, steps = while_loop(
        unfinished,
        lambda loop: fori_loop(_STEPS_PER_TEST, step, loop),
        (first, optimiser.init(first), jnp.int32(0)),
    )
    last = fista_params(state)
    improved = objective(last) < objective(first)
    return jnp.where(improved, standard.centre + unit * last, start), steps
