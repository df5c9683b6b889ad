"""Solve the equations of `unknowns` from the Gram matrix, for p <= n and no covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import fori_loop, when
from jaxmap._batching.stages import count
from jaxmap._data.moments import Moments, moment_stages, respond
from jaxmap._data.problem import Options, Problem
from jaxmap._linalg import augmented
from jaxmap._linalg.products import norm
from jaxmap._model.accuracy import promised_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.derivatives.unknowns import Unknowns
from jaxmap._solvers.gaussian.normal_equations import Normal, normal_form, penalise

_CAREFUL_SOLVES = 2
# The error bound is pessimistic, and a derivative may have this many times a fit's.
_LOOSER = 4


class _System(NamedTuple):
    """`A = XᵀWX + R`, about the means, for the coefficients that are not held."""

    normal: Normal
    penalty: Penalty
    held: Array

    def centred_fit(self, x: Array) -> Array:
        design = self.normal.moments.design
        fitted = design.predict(x)
        return fitted - design.average(fitted)

    def solve(self, side: Array) -> Array:
        normal = self.normal
        scaled, _, inverse_norm = normal.solve(normal.unit * side)
        trusted = normal.contraction(inverse_norm) <= _LOOSER * promised_error(side)
        careful = normal.valid & ~(trusted & jnp.isfinite(norm(scaled)))
        return when(careful, lambda _: self._solve_by_qr(side), normal.unit * scaled)

    def _solve_by_qr(self, side: Array) -> Array:
        design, penalty, ridge = self.normal.moments.design, self.penalty, self.normal.ridge
        root_weights = jnp.sqrt(design.row_weights)
        rows = (design.X - jax.vmap(design.average, 1)(design.X)[None]) * root_weights[:, None]
        root_ridge = jnp.zeros_like(side)
        if penalty.spectrum is None:
            root_ridge = jnp.sqrt(ridge)
        else:
            rows = jnp.concatenate([rows, penalty.noise * penalty.spectrum.root.T])
        factor = augmented.factorise(rows, root_ridge, ~self.held)

        def refine(_: int, x: Array) -> Array:
            misfit = side - design.sum_rows(design.weigh(self.centred_fit(x))) - penalise(ridge, x)
            return x + factor.solve(jnp.zeros_like(rows[:, 0]), misfit)[1]

        return fori_loop(_CAREFUL_SOLVES, refine, jnp.zeros_like(side))


def _solve(system: _System, side: Unknowns) -> Unknowns:
    moments = system.normal.moments
    design, response = moments.design, respond(moments, side.u)
    tilt, level = -side.x, jnp.zeros_like(side.b)
    if design.shift is not None:
        tilt += (design.shift + moments.mean) * side.b
        level = -side.b / design.total
    x = system.solve(response.correlations + tilt)
    residual = response.y - response.mean - system.centred_fit(x) - level
    return Unknowns(design.weigh(residual), x, response.intercept(moments, x) + level, None)


def stages(problem: Problem, side: Unknowns, options: Options) -> list[Stage]:
    """The pipeline for a Gaussian prior given by scales or by a precision."""
    n, p = problem.X.shape[-2:]
    reused = count(side, problem.rank) > count(problem.system, problem.rank)

    def prepare(moments: Moments, penalty: Penalty) -> _System:
        ridge = penalty.ridge(p)
        # Neither the data nor the prior say anything of an empty column under a flat prior.
        silent = (moments.squares == 0) & ((ridge if ridge.ndim == 1 else jnp.diag(ridge)) == 0)
        held = penalty.pinned(p) | silent
        normal = normal_form(moments, penalty, held)
        return _System(normal.factorised() if reused else normal, penalty, held)

    return [
        *moment_stages(problem, options),
        Stage(prepare, problem.penalty, 2 * p * p),
        Stage(_solve, side, 2 * (n + p)),
    ]
