"""A covariance type: a step after the fit, which replaces a posterior's covariance.

The posterior then keeps the prior and the one row that would give it that covariance. So its
standard errors, predictions and their derivatives need no code of their own. Weights that decay
take this step too, since the inverse Hessian would count the old rows as noisier than they are.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Solver, blank, takes_whole_batch
from jaxmap._data.rows import kept_shares
from jaxmap._kernels import call as kernels
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import apply, dot, roundoff, row_dot
from jaxmap._model.likelihoods.base import Observed
from jaxmap._model.likelihoods.gaussian import GaussianNoise
from jaxmap._model.model import Model, Noise
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, blanked, is_valid, status_of
from jaxmap._posterior.design import KeptDesign, Rows
from jaxmap._posterior.memory import Memory
from jaxmap._posterior.noise import INPUT_ROUNDINGS, NoiseEstimate
from jaxmap._posterior.queries import reading_stages
from jaxmap._posterior.results import Posterior
from jaxmap._posterior.roots import CovarianceFactor, DenseRoot
from jaxmap._posterior.system import layout
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.program import program
from jaxmap._solvers import cascade
from jaxmap._solvers.call import Call
from jaxmap._solvers.cascade import Task, map_widely, staged
from jaxmap._statistics import decay
from jaxmap._statistics.corrected import SandwichDesign
from jaxmap._statistics.moments import Pairs
from jaxmap.core.derivatives import inverse_root

# A leverage within this many of the input's roundings of 1 leaves its row no residual.
_ROUNDINGS = 16
# A share of a variance under this is taken for rounding.
_NEGLIGIBLE = 1e-9


class Influence(NamedTuple):
    """What each of one dataset's rows does to its fit. Absent rows have zeros."""

    moves: Array  # to first order, of the coefficients and then of the level
    leverage: Array
    present: Array


@dataclass(frozen=True, eq=False)
class CovarianceType:
    """A way to estimate the covariance. Its fields are arrays that declare their axes."""

    _is_corrected: ClassVar = False  # whether it has `_pairs`, by which tests correct it

    @property
    def _follows_time(self) -> bool:
        return False

    @property
    def _operands(self) -> dict[str, Any] | None:
        """The operands of the sandwich's kernel, if it can find this covariance."""
        return None

    def _check(self) -> None:
        """Raise if the fields do not go together."""

    def _independent(self, rows: Influence) -> tuple[Array, Array]:
        """Moves whose products add up to the covariance; and its dof, or NaN if it is invalid."""
        raise NotImplementedError

    def _pairs(self, leverage: Array, present: Array) -> Pairs:
        """How much the product of each two rows' moves counts in the covariance."""
        raise NotImplementedError

    def _shared_noise(self, pulls: Array, weights: Array) -> Array:
        """The share of the variance of a cluster's mean that is common to its rows."""
        return jnp.zeros_like(pulls[0])


class _Bread(NamedTuple):
    """The inverse Hessian, with the level last; and the centred rows, alone and times that."""

    factor: CovarianceFactor
    inverse: Array
    rows: Array
    responses: Array


class _Found(NamedTuple):
    cov: Array
    directions: Pair
    unbounded: Array  # this and the next as floats
    unknown: Array
    slack: Array
    std: Array
    row: Pair
    level: Pair
    level_variance: Array
    dof: Array
    noise_scale: Array  # as the posterior is to report it
    shared_noise: Array
    status: Array


def _bread(fit_intercept: bool, factor: CovarianceFactor, X: Array) -> _Bread:
    X = (X - factor.mean_row.high[None]) - factor.mean_row.low[None]
    rows = jnp.pad(jnp.where(jnp.isfinite(X), X, 0), ((0, 0), (0, 1)), constant_values=1)
    inverse = jnp.pad(factor.cov(jnp.eye(X.shape[1], dtype=X.dtype)), (0, 1))
    inverse = inverse.at[-1, -1].set(factor.level_std**2 * float(fit_intercept))
    return _Bread(factor, inverse, rows, dot(rows, inverse))


def _estimate(dtype: Any, bread: _Bread, given: tuple) -> _Found:
    kind, data, likelihood, coef, level, noise, unknown_noise = given
    factor, likelihood = bread.factor, likelihood or GaussianNoise()
    weights = jnp.ones_like(data.y) if data.sample_weight is None else data.sample_weight
    offset = 0 if data.offset is None else data.offset
    present = (weights > 0) & jnp.isfinite(data.y + weights + offset)
    point = jnp.append(coef.value, level.value)
    predictor = jnp.where(present, apply(bread.rows, point) + offset, 0)
    y = jnp.where(present, data.y, likelihood._stand_in)
    seen = Observed(y, jnp.where(present, weights, 0), factor.noise)
    pulls, curvatures = (
        likelihood._gradient(seen, predictor),
        likelihood._curvature(seen, predictor),
    )
    leverage = curvatures * jnp.sum(bread.responses * bread.rows, 1)
    scale, most_dof = noise.scale, jnp.full_like(noise.scale, jnp.inf)
    if data.age is not None:
        kept = jnp.where(present, kept_shares(data.age), 0)
        scale, most_dof = decay.noise_of(kept, leverage, noise, unknown_noise)
    if kind is None:
        joint = decay.covariance(kept, curvatures, bread.responses, bread.inverse)
        joint *= noise._replace(scale=scale).tested_scale ** 2
        none = jnp.zeros(len(coef.high), bool)
        return _factorised(factor, joint, none, coef, level, most_dof, scale, jnp.zeros_like(scale))
    # The residual of a row that fits itself says nothing of what that row alone decides.
    exact = leverage > 1 - _ROUNDINGS * roundoff(dtype)
    moves = jnp.where(exact, 0, pulls)[:, None] * bread.responses
    independent, dof = kind._independent(Influence(moves, leverage, present))
    joint, variances = row_dot(independent, independent), jnp.diag(bread.inverse)
    unknown = row_dot(jnp.where(exact, curvatures, 0), bread.responses**2) > _NEGLIGIBLE * variances
    # Nor do residuals that must cancel, as within the only cluster that has some column.
    unknown |= (jnp.diag(joint) < _NEGLIGIBLE * row_dot(pulls**2, bread.responses**2)) | ~(
        dof > 0.5
    )

    # Of a perfect fit, all that can be said is that its errors are below the rounding.
    terms = predictor**2 + jnp.sum((factor.mean_row.high * coef.high) ** 2)
    rounding = (INPUT_ROUNDINGS * roundoff(dtype)) ** 2 * lax.stop_gradient(dot(curvatures, terms))
    is_perfect = jnp.sum(ratio(pulls**2, curvatures)) <= rounding
    joint += jnp.where(is_perfect, rounding, 0) * bread.inverse
    shared = kind._shared_noise(pulls, seen.weights if likelihood._has_noise else curvatures)
    dof = jnp.minimum(jnp.where(dof <= 0.5, 0, dof), most_dof)
    unknown = unknown[:-1] & (variances[:-1] > 0)
    return _factorised(factor, joint, unknown, coef, level, dof, scale, shared)


def _factorised(
    old: CovarianceFactor, joint: Array, unknown: Array, coef: Pair, level: Pair, *noise: Array
) -> _Found:
    root = old.root
    assert isinstance(root, DenseRoot)
    cov, across = joint[:-1, :-1], joint[:-1, -1]
    whitening, pivots = inverse_root(cov)
    # At this row the fit is independent of the coefficients.
    shift = -apply(whitening, row_dot(whitening, across))
    variance = jnp.maximum(joint[-1, -1] + dot(shift, across), roundoff(cov) * joint[-1, -1])
    # The directions of infinite variance keep their rows, of which the new root has as many spare.
    directions = row_dot(whitening, cov)[
        jnp.argsort(pivots == 0)[jnp.argsort(jnp.argsort(root.unbounded))]
    ]
    directions = jnp.where(root.unbounded[:, None], root.directions.value, directions)
    std = jnp.where(unknown, jnp.nan, square_root(jnp.diag(cov)))
    unbounded, unknown = (x.astype(cov.dtype) for x in (root.unbounded, unknown | root.untouched))
    std = jnp.where(root.marginals()[1], jnp.inf, std)
    row, level = old.mean_row.plus(shift), level.plus(dot(shift, coef.value))
    parts = cov, Pair.of(directions), unbounded, unknown, root.slack, std, row, level, variance
    return _Found._make([*parts, *noise, jnp.int32(Status.CONVERGED.value)])


class _Fitted(NamedTuple):
    """The `extra` of the problem."""

    factor: CovarianceFactor | None
    system: tuple[KeptDesign, Penalty]
    given: tuple  # as `_estimate` takes it


def _pose(call: Call, belief: Posterior) -> Problem[_Fitted]:
    problem, call, old, own = call.problem(), aligned(call), belief._memory, belief._belief
    n, p = call.data.X.shape[-2:]
    if layout(own.design, own.penalty)[2] or not n:
        raise ValueError(f"Sandwich errors need more rows than columns, but X has {n} and {p}.")
    point = jax.tree.map(
        jnp.nan_to_num, (Pair(own.mean, lax.stop_gradient(old.remainder)), old.sums.level)
    )
    given = call.goal.errors, replace(call.data, X=None), old.model.likelihood, *point
    given += old.noise, old.model.noise.unknown
    return problem._replace(extra=_Fitted(own.factor, (own.design, own.penalty), given))


def _stages(problem: Problem[_Fitted], options: Options, is_smooth: bool = False) -> list[Stage]:
    (n, p), (factor, system, given) = problem.X.shape[-2:], problem.extra
    steps = partial(_bread, options.fit_intercept), partial(_estimate, options.dtype)
    tree = factor, system if is_smooth or not factor else None, (problem.X, given)
    return reading_stages(steps, problem.rank, 6 * n * p + 9 * p * p, tree, options)


@takes_whole_batch
def _by_kernel(problem: Problem[_Fitted], options: Options, _: None) -> _Found:
    p, dtype = problem.X.shape[-1], problem.X.dtype
    shapes = dict.fromkeys(("root", "inverse", "inverse_low"), blank(dtype, p, p))
    shapes |= {"std": blank(dtype, p), "mean_row": blank(dtype, 2, p), "sums": blank(dtype, 5)}
    given = problem.extra.given
    problem = kernels.operands(problem, **given[0]._operands)
    found = kernels.run("Sandwich", problem, options, shapes | {"status": blank(np.int32)})
    (high, low, variance, dof, shared), zeros = (
        jnp.unstack(found["sums"], axis=-1),
        jnp.zeros_like(found["std"]),
    )
    root = found["root"], Pair(found["inverse"], found["inverse_low"]), zeros, zeros, zeros
    row = Pair(*jnp.unstack(found["mean_row"], axis=-2))
    noise = dof, given[5].scale, shared
    return _Found(*root, found["std"], row, Pair(high, low), variance, *noise, found["status"])


def _solvers(problem: Problem[_Fitted], options: Options) -> list[Solver]:
    kind, data, likelihood, *_ = problem.extra.given
    is_known = likelihood is None and data.age is None and kind._operands is not None
    quick = is_known and kernels.has_basis("Sandwich", problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem, _: Options) -> _Found:
    number, row, square = (blank(problem.X.dtype, *problem.X.shape[-1:] * k) for k in range(3))
    root, pairs = (
        (square, Pair(square, square), row, row, row),
        (Pair(row, row), Pair(number, number)),
    )
    return _Found(*root, row, *pairs, number, number, number, number, blank(np.int32))


def _smooth(
    moving: Problem[_Fitted], _standing: Problem, _answers: _Found, options: Options
) -> dict:
    found = map_widely(
        partial(_stages, is_smooth=True), options, moving, moving.rank, _shapes(moving, options)
    )
    return {name: value for name, value in found._asdict().items() if name != "status"}


_TASK = Task(_solvers, _shapes, _smooth)


def with_covariance(call: Call, belief: Posterior, curvatures: Array | None) -> Posterior:
    """The posterior with the covariance that the call's `errors`, or its decay, ask for."""
    found = cascade.solve(_TASK, _pose, call.options, call, belief)
    design = None
    if call.goal.errors is not None and call.goal.errors._is_corrected:
        design = _kept_design(call, curvatures, belief._memory.model, found.shared_noise)
    return _replaced(call.options, belief, found, design)


@program()
def _kept_design(
    call: Call, curvatures: Array | None, model: Model, shared_noise: Array
) -> SandwichDesign:
    data, errors = (call := aligned(call)).data, call.goal.errors
    weights = data.sample_weight if curvatures is None else curvatures
    X, weights, errors = jax.tree.map(jnp.copy, (data.X, weights, errors))
    kept = None if data.age is None else kept_shares(data.age)
    model = Model(model.prior, None, Noise(model.noise.scale))
    return SandwichDesign(X, weights, kept, errors, model, jnp.nan_to_num(shared_noise))


@program(static=1)
def _replaced(
    options: Options, belief: Posterior, found: _Found, sandwich: SandwichDesign | None
) -> Posterior:
    old, own = belief._memory, belief._belief
    floats = jax.tree.map(partial(blanked, valid=is_valid(belief.status)), found[:-1])
    found = _Found._make([*floats, found.status])
    # With no degrees of freedom, the model's own errors are unknown too, and that is no failure.
    status = status_of(~jnp.isnan(found.std).any(-1) | (old.noise.dof == 0), ~jnp.isnan(found.dof))
    valid = is_valid(status := jnp.maximum(belief.status, status))
    scale = jnp.where(valid & (belief.noise_scale > 0), jnp.minimum(belief.noise_scale, 1e18), 1)
    tiny = jnp.finfo(scale.dtype).eps ** 2 * scale**2
    weight = scale**2 / jnp.where(valid, jnp.maximum(found.level_variance, tiny), 1)
    weight *= float(options.fit_intercept)
    root = DenseRoot(found.directions, found.unbounded > 0, found.slack, found.unknown > 0)
    factor = lax.stop_gradient(CovarianceFactor(root, found.row, weight, scale))
    design = Rows(found.row.high[..., None, :], weight[..., None])
    model = Model(Gaussian(own.mean, cov=found.cov), old.model.likelihood, Noise(scale))
    # Where the fit had no degrees of freedom or no maximum, it has none now.
    dof = jnp.where(old.noise.dof > 0, found.dof, 0)
    noise = NoiseEstimate(*(blanked(x, valid) for x in (found.noise_scale, dof, old.noise.rows)))
    sums = old.sums._replace(level=found.level)
    std = jnp.where(jnp.isinf(found.noise_scale)[..., None] & (found.std > 0), jnp.inf, found.std)
    memory = Memory(old.remainder, sums, noise, std, factor, design, model, None, sandwich)
    public = belief.mean, belief.intercept, belief.log_evidence
    mean, intercept, log_evidence = (blanked(x, valid) for x in public)
    settings = belief._settings._replace(has_sandwich=True)
    return Posterior(mean, intercept, status, log_evidence, memory, settings)
