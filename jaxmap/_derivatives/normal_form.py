"""`dw = A⁻¹ ∂F`, where `F(θ, w) = 0` are the conditions on the coefficients. For p <= n.

Every stage takes its arguments twice: as they move, for F, and as they stand, for A. A higher
derivative moves both.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching import Stage, count
from jaxmap._control import fori_loop, linear_solve, when
from jaxmap._linalg import augmented
from jaxmap._linalg.products import norm
from jaxmap._moments import Design, Moments, centred, moment_stages, quick_tolerance, typical_row
from jaxmap._priors import reciprocal
from jaxmap._problem import Options, Penalty, Problem, Solution
from jaxmap._results import Status
from jaxmap._solvers.normal_equations import Normal, normal_form, penalise, ridge_of

_CAREFUL_SOLVES = 2
# The error bound is pessimistic, and a derivative may have this many times a fit's.
_LOOSER = 4


class _Model(NamedTuple):
    """The terms of F that do not involve y, finite whatever the input."""

    design: Design
    ridge: Array
    slope: Array

    def pull(self, residual: Array, offset: Array) -> Array:
        """Minus the gradient of the smooth part, at the best intercept."""
        design = self.design
        data = design.sum_rows(design.weigh(residual - design.average(residual)))
        return data - penalise(self.ridge, offset)


def _clean_design(rows: tuple[Array, Array | None], weights: Array | None, like: Design) -> Design:
    X, finite = rows
    if finite is None:
        X = jnp.where(jnp.isfinite(X), X, 0)
    if weights is not None:
        weights = jnp.where((weights > 0) & jnp.isfinite(weights), weights, 0)
    return centred(X, finite, weights, like.shift is not None, like.own)


def _model(design: Design, penalty: Penalty) -> _Model:
    valid = penalty.valid()
    arrays = jax.tree.map(lambda x: jnp.where(valid, x, 1), penalty._replace(spectrum=None))
    p = design.X.shape[1]
    slope = jnp.zeros(p, design.X.dtype)
    if arrays.laplace_scale is not None:
        slope += arrays.noise * reciprocal(arrays.laplace_scale) * arrays.noise
    return _Model(design, ridge_of(arrays, p), slope)


class _Support(NamedTuple):
    """A, for the coefficients that are not held at `loc`."""

    model: _Model
    penalty: Penalty
    system: Normal
    held: Array
    valid: Array

    def multiply(self, x: Array) -> Array:
        x = jnp.where(self.held, 0, x)
        return jnp.where(self.held, 0, self.model.pull(self.model.design.predict(x), -x))

    def solve(self, side: Array) -> Array:
        system = self.system
        scaled, _, inverse_norm = system.solve(system.unit * side)
        trusted = system.contraction(inverse_norm) <= _LOOSER * quick_tolerance(side)
        careful = self.valid & ~(trusted & jnp.isfinite(norm(scaled)))
        x = when(careful, lambda _: self._solve_by_qr(side), system.unit * scaled)
        return jnp.where(self.valid, x, 0)

    def _solve_by_qr(self, side: Array) -> Array:
        design, penalty = self.model.design, self.penalty
        root_weights = jnp.sqrt(design.weigh(jnp.ones_like(design.X[:, 0])))
        rows = (design.X - jax.vmap(design.average, 1)(design.X)[None]) * root_weights[:, None]
        root_ridge = jnp.zeros_like(side)
        if penalty.spectrum is None:
            root_ridge = jnp.sqrt(self.model.ridge)
        else:
            rows = jnp.concatenate([rows, penalty.noise * penalty.spectrum.root.T])
        factor = augmented.factorise(rows, root_ridge, ~self.held)

        def refine(_: int, x: Array) -> Array:
            return x + factor.solve(jnp.zeros_like(rows[:, 0]), side - self.multiply(x))[1]

        return fori_loop(_CAREFUL_SOLVES, refine, jnp.zeros_like(side))


class _Prepared(NamedTuple):
    moving: _Model
    standing: _Model
    penalty: Penalty
    moments: Moments
    system: Normal | None  # None if it depends on the support


def _newton_step(options: Options, prepared: _Prepared, arguments: tuple) -> tuple[Array, Array]:
    moving, standing, penalty, moments, system = prepared
    y, loc, coef, valid = arguments
    design = moving.design
    present = valid if design.weights is None else valid & (design.weights > 0)
    y, loc, coef = jnp.where(present, y, 0), jnp.where(valid, loc, 0), jnp.where(valid, coef, 0)
    signs = jnp.sign(lax.stop_gradient(coef - loc))
    held = penalty.pinned(len(coef))
    if system is None:
        held |= (signs == 0) & ((standing.slope > 0) | options.positive)
    # Neither the data nor the prior say anything of an empty column under a flat prior.
    ridge = standing.ridge if standing.ridge.ndim == 1 else jnp.diag(standing.ridge)
    held |= (moments.squares == 0) & (ridge == 0)
    if system is None:
        system = normal_form(moments, penalty, held)
    coef = jnp.where(held, loc, coef)

    shift = 0 if design.shift is None else typical_row(y, design.weights)
    residual = jnp.where(present, y - shift - design.predict(coef), 0)
    misfit = jnp.where(held, 0, moving.pull(residual, coef - loc) - moving.slope * signs)

    step = linear_solve(
        _Support.multiply, _Support.solve, _Support(standing, penalty, system, held, valid), misfit
    )
    intercept = jnp.zeros_like(step[0])
    if design.shift is not None:
        intercept = design.average(residual) - standing.design.average(
            standing.design.predict(step)
        )
        intercept -= jnp.sum(design.shift * (coef + step))
    return jnp.where(valid, coef + step, 0), jnp.where(valid, intercept, 0)


def stages(moving: Problem, standing: Problem, result: Solution, options: Options) -> list[Stage]:
    """The pipeline for any prior but one given by a covariance."""
    n, p = standing.X.shape[-2:]
    clean, measure = moment_stages(standing, options)
    sparse = standing.penalty.laplace_scale is not None
    reused = count(standing, standing.rank) > count(standing[:3], standing.rank)

    def rows(_: None, pair: tuple[Array, Array]) -> list:
        return [clean.run(None, X) for X in pair]

    def designs(
        rows: list, pair: tuple[Array | None, Array | None]
    ) -> tuple[list[Design], Moments]:
        moments = measure.run(*lax.stop_gradient((rows[1], pair[1])))
        return [
            _clean_design(*both, moments.design) for both in zip(rows, pair, strict=True)
        ], moments

    def models(state: tuple[list[Design], Moments], pair: tuple[Penalty, Penalty]) -> _Prepared:
        moments, penalty = state[1], lax.stop_gradient(pair[1])
        system = None if sparse else normal_form(moments, penalty)
        if system is not None and reused:
            system = system.factorised()
        moving, standing = map(_model, state[0], pair)
        return _Prepared(moving, standing, penalty, moments, system)

    valid = result.status != Status.INVALID_INPUT.value
    ends = (moving.target.y, moving.target.loc, result.coef, valid)
    return [
        Stage(rows, (moving.X, standing.X), clean.floats),
        Stage(designs, (moving.weights, standing.weights), measure.floats),
        Stage(models, (moving.penalty, standing.penalty), p if sparse else 2 * p * p),
        Stage(partial(_newton_step, options), ends, n + 2 * p + 2 * p * p * sparse),
    ]
