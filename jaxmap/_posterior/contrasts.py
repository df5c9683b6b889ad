"""The effect and the covariance of some combinations of each dataset's coefficients."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import when
from jaxmap._batching.stages import count
from jaxmap._data.condensed_rows import Condensed, condensed, repays
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.elementwise import length, square_root
from jaxmap._linalg.products import apply, dot, row_dot
from jaxmap._linalg.semidefinite import pseudo_inverse, symmetrised
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, blanked, is_valid
from jaxmap._posterior.design import Rows
from jaxmap._posterior.model import Covariance, Scales
from jaxmap._posterior.queries import Belief
from jaxmap._posterior.rules import with_derivative
from jaxmap._posterior.system import System, system_stages
from jaxmap._solvers import cascade
from jaxmap._solvers.kernels import call as kernels
from jaxmap._solvers.routes import SOLVE


class _Spread(NamedTuple):
    """Of m contrasts c, under a posterior covariance C."""

    gains: Array  # c C
    std: Array  # inf for one that cannot be estimated
    cov: Array | None  # c C cᵀ, for a joint test


class Effects(NamedTuple):
    """At the given noise, or at 1."""

    effect: Array
    std: Array
    wald: Array | None = None
    rank: Array | None = None


def _spread(jointly: bool, system: System, contrasts: Array) -> _Spread:
    root = system.spread.project(contrasts)
    std, cov = length(root, 1), row_dot(root.T, root.T) if jointly else None
    if system.gains is not None:
        smooth = dot(contrasts, system.gains[0].cov)
        std = square_root(with_derivative(std * std, jnp.sum(smooth * contrasts, 1)))
        cov = None if cov is None else with_derivative(cov, dot(smooth, contrasts.T))
    std = jnp.where(system.spread.is_unbounded(contrasts), jnp.inf, std)
    return _Spread(system.spread.colour(root), std, cov)


def _effects(spread: _Spread, effect: Array, correction: Array | float = 0.0) -> Effects:
    # The stored mean is rounded, which a small difference of large coefficients would show.
    effect += lax.stop_gradient(correction)
    if spread.cov is None:
        return Effects(effect, spread.std)
    inverse = pseudo_inverse(symmetrised(spread.cov))
    return Effects(effect, spread.std, dot(effect, dot(inverse.inverse, effect)), inverse.rank)


def _of_system(prepared: tuple[System, Array, _Spread], arguments: tuple) -> Effects:
    (system, contrasts, spread), (mean, slope, loc) = prepared, arguments
    if slope is None:
        return _effects(spread, apply(contrasts, mean))
    if isinstance(prior := system.model.prior, Covariance):
        correction = apply(contrasts, system.newton(slope, mean - loc)[0])
    else:
        correction = apply(spread.gains, slope - prior.gradient(mean - loc)[0])
    return _effects(spread, apply(contrasts, mean), correction)


def _condenses(rows: Rows, penalty: Penalty, options: Options) -> bool:
    zero = jnp.zeros_like(rows.X[..., 0, :1])
    return repays(*rows) and kernels.serve(
        Problem(rows.X, None, penalty, Target(zero, zero)), options
    )


def _by_solves(jointly: bool, tree: tuple, options: Options) -> list[Stage]:
    """Where each dataset has rows of its own, a tilted fit is far quicker than a `System`."""
    stages, (n, p) = system_stages(tree[1], tree[0], options), tree[1].X.shape[-2:]
    task = SOLVE._replace(solvers=lambda *given: SOLVE.solvers(*given)[:1])

    condenses = _condenses(tree[1], tree[0], options)

    def prepare(_: None, X: Array) -> Condensed | None:
        return condensed(lax.stop_gradient(X), options.fit_intercept) if condenses else None

    def one(shared: Condensed | None, arguments: tuple) -> Effects:
        penalty, rows, contrasts, (mean, slope, loc), doubtful = arguments
        (X, weights, correlation), penalty_now = lax.stop_gradient((rows, penalty))
        if shared is not None:
            X, weights = shared.X, shared.weights(correlation.rho)
        elif correlation is not None:
            X, whitening = correlation._whitened(X, weights, options.fit_intercept)
            weights = whitening.weights

        def solve(tilt: Array) -> tuple[Array, Array]:
            target = Target(
                jnp.zeros_like(X[:, 0]), 0 * tilt[:1], tilt=tilt, intercept_tilt=0 * tilt[0]
            )
            found = cascade.run(task, options, Problem(X, weights, penalty_now, target))
            return found.coef * penalty_now.noise**2, found.status

        def carefully(_: object = None) -> _Spread:
            system = stages[1].run(stages[0].run(None, rows), (penalty, None))
            return _spread(jointly, system, contrasts)

        gains, status = jax.vmap(solve)(lax.stop_gradient(contrasts))
        cov = dot(gains, contrasts.T) if jointly else None
        quick = _Spread(gains, jnp.sqrt(jnp.sum(gains * contrasts, 1)), cov)
        unsure = is_valid(status).all() & (doubtful | (status != Status.CONVERGED.value).any())
        found = lax.stop_gradient(when(unsure, carefully, quick))
        spread = jax.tree.map(
            lambda x, smooth: with_derivative(jnp.where(jnp.isnan(x), 0, x), smooth),
            found,
            carefully(),
        )
        if slope is None:
            return _effects(spread, apply(contrasts, mean))
        descent = slope - Scales(penalty.scales[0]).gradient(mean - loc)[0]
        return _effects(spread, apply(contrasts, mean), apply(spread.gains, descent))

    copies_rows = tree[1].correlation is not None and not condenses
    return [Stage(prepare, tree[1].X, 0), Stage(one, tree, n * (p if copies_rows else 4))]


def effects(options: Options, belief: Belief, contrasts: Array, jointly: bool) -> Effects:
    """For `(..., m, p)` finite contrasts with the belief's number of batch axes."""
    (penalty, design, estimate, loc, slope), rank = belief, belief.estimate.status.ndim
    point = belief.centre[0], slope, jnp.where(jnp.isfinite(loc), loc, 0)
    shapes = Effects(*[belief.blank(contrasts.shape[-2])] * 2, *[belief.blank()] * 2 * jointly)
    own_rows = isinstance(design, Rows) and 1 < count(design, rank) == estimate.status.size
    if not (own_rows and penalty.scales and design.X.shape[-2] >= design.X.shape[-1]):  # type: ignore[union-attr]

        def prepare(system: System, contrasts: Array) -> tuple:
            return system, contrasts, _spread(jointly, system, contrasts)

        return belief.read(options, shapes, (prepare, contrasts), (_of_system, point))
    doubtful = (estimate.status == Status.ILL_CONDITIONED.value) | jnp.isinf(estimate.std).any(-1)  # type: ignore[arg-type]
    tree = (penalty, design, contrasts, point, doubtful)
    found = cascade.map_widely(partial(_by_solves, jointly), options, tree, rank, shapes)
    return jax.tree.map(partial(blanked, valid=is_valid(estimate.status)), found)
