"""Derivatives of a search. Its criterion is written out again, at the point that was chosen.

The evidence's maximum moves as one Newton step from it does. A grid's choice stays where it is.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._data.problem import Options, Problem, blank, decomposed
from jaxmap._data.rows import by_row, present_rows, shifted
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.elimination import log_product
from jaxmap._linalg.products import apply, dot, row_dot
from jaxmap._model.status import is_valid
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers import cascade
from jaxmap._solvers.derivatives import FIT
from jaxmap._tuning import refitting
from jaxmap._tuning.choice import Choice, Curve
from jaxmap._tuning.request import Settings
from jaxmap.core.derivatives import inverse_root

# Along a direction with less curvature than this, the evidence has levelled off and nothing moves.
_LEAST_CURVATURE = 1e-7


class _Solved(NamedTuple):
    log_determinant: Array
    energy: Array
    residual: Array
    slack: Array  # one minus each row's leverage
    settled: Array  # how many flat directions the rows settle


def _solved(Z: Array, gains: Array, flat: Array, y: Array) -> _Solved:
    """Fit y by the columns times their gains, under priors that are flat or standard normal."""
    n, p = Z.shape
    if p > 2 * n:
        penalised = jnp.where(flat[None], 0, Z * gains[None])
        root, pivots = inverse_root(jnp.eye(n, dtype=Z.dtype) + dot(penalised, penalised.T))
        kept = jnp.argsort(~(flat & Z.any(0)))[:n]
        columns = row_dot(root, jnp.where(flat[None], Z, 0)[:, kept])
        inner, y = inverse_root(row_dot(columns, columns)), row_dot(root, y)
        basis = dot(columns, inner[0])
        rest = y - apply(basis, row_dot(y, basis))
        slack = jnp.sum(root**2, 1) - jnp.sum(dot(root, basis) ** 2, 1)
        volume, settled = log_product(pivots) + log_product(inner[1]), jnp.sum(inner[1] > 0)
        return _Solved(volume, dot(rest, rest), apply(root, rest), slack, settled)
    hessian = row_dot(Z, Z) * gains[:, None] * gains[None] + jnp.diag((~flat).astype(Z.dtype))
    root, pivots = inverse_root(hessian)
    coef = apply(root, row_dot(row_dot(y, Z) * gains, root))
    residual, slack = y - apply(Z, gains * coef), 1 - jnp.sum(dot(Z, by_row(gains, root)) ** 2, 1)
    energy = dot(residual, residual) + jnp.sum(jnp.where(flat, 0, coef) ** 2)
    return _Solved(log_product(pivots), energy, residual, slack, jnp.sum(flat & (pivots > 0)))


def _ridge(options: Options, one: Problem, gains: Array) -> tuple[_Solved, Array]:
    """Return the fit with each prior scale times its gain, at noise 1; and the rows' weights."""
    (n, p), y = one.X.shape, one.target.y
    weights = jnp.ones(n, y.dtype) if one.weights is None else one.weights
    axes, flat = one.penalty.independent(p)
    Z = dot(one.X, axes) if axes.ndim == 2 else one.X * axes[None]
    y = shifted(y, one.weights, options.fit_intercept)[0]
    y, gains = y - apply(one.X, jnp.broadcast_to(one.target.loc, p)), jnp.where(flat, 1, gains)
    if options.fit_intercept:
        Z = jnp.pad(Z, ((0, 0), (0, 1)), constant_values=1)
        gains, flat = (jnp.pad(x, (0, 1), constant_values=1) for x in (gains, flat))
    roots = square_root(weights)
    return _solved(by_row(roots, Z), gains, flat, roots * y), weights


def _neg_log_evidence(options: Options, one: Problem, factor: Array, noise: Array) -> Array:
    fit, weights = _ridge(options, one, factor / noise)
    freedom = jnp.sum(weights > 0, dtype=noise.dtype) - fit.settled.astype(noise.dtype)
    rest = fit.log_determinant + fit.energy / noise**2 - log_product(weights)
    return freedom * jnp.log(noise) + rest / 2


def _by_evidence(
    settings: Settings, options: Options, both: list[Problem], at: Choice, continuous: bool
) -> tuple[Array, Array, Array]:
    """Return the factor, the noise and the score. What was searched moves by its logarithm."""
    labels = np.array(settings.groups or range(both[0].X.shape[1] if settings.per_feature else 1))

    def moved(one: Problem, logs: Array) -> tuple[Array, Array]:
        # At an edge, what stays is the prior's scale over the noise.
        shift = logs[-1] * float(settings.tunes_noise)
        noise = at.noise * jnp.exp(shift) if settings.tunes_noise else one.penalty.noise
        free = settings.finds_scales | ~at.at_edge
        factor = jnp.exp(jnp.where(free, logs[labels], 0) + shift) if continuous else 1.0
        return at.factor * factor, noise

    def cost(one: Problem, logs: Array) -> Array:
        return _neg_log_evidence(options, one, *moved(one, logs))

    zeros = jnp.zeros(labels.max() + 2, at.noise.dtype)
    hessian = jax.jacfwd(jax.grad(cost, 1), 1)(both[1], zeros)
    root = inverse_root(hessian, zeros + _LEAST_CURVATURE)[0]
    score, gradient = jax.value_and_grad(cost, 1)(both[0], zeros)
    step = dot(root, row_dot(root, jax.grad(cost, 1)(both[1], zeros) - gradient))
    return *moved(both[0], step), score


def _along(
    settings: Settings, options: Options, both: list[Problem], at: Choice, factors: Array
) -> Curve:
    """The noise and the score at some factors, where `at` has the noises that were found."""
    one = both[0]

    def by_evidence(factor: Array, noise: Array) -> tuple[Array, ...]:
        point = at._replace(factor=factor, noise=noise)
        return _by_evidence(settings, options, both, point, continuous=False)[1:]

    def left_out(factor: Array, _: Array) -> tuple[Array, ...]:
        fit, weights = _ridge(options, one, factor / one.penalty.noise)
        errors = jnp.where(weights > 0, ratio(fit.residual, fit.slack), 0)
        score = ratio(dot(errors, errors), jnp.sum(weights > 0, dtype=errors.dtype))
        return square_root(score), score

    if closed_form := {"evidence": by_evidence, "loo": left_out}.get(settings.criterion):
        return Curve(factors, *jax.vmap(closed_form)(factors, at.noise))
    fit = partial(cascade.differentiable, FIT, options)
    one = one._replace(extra=one.extra._replace(scales=factors))
    found, _, unit = refitting.scored(settings, options, fit, one, smooth=True)
    return Curve(factors, found.noise, found.score * unit * unit)


def _cleaned(options: Options, one: Problem) -> Problem:
    """One dataset with its rows centred, and with nothing in it that is not a number."""
    X, weights, _ = present_rows(one.X, one.weights)
    X = shifted(X, weights, options.fit_intercept)[0]
    y, loc = (jnp.where(jnp.isfinite(x), x, 0) for x in one.target[:2])
    penalty, valid = one.penalty, one.penalty.valid()
    names = ("noise", "gaussian_scale", "laplace_scale")
    usable = jax.tree.map(lambda x: jnp.where(valid, x, 1), {k: getattr(penalty, k) for k in names})
    given, target = None if one.weights is None else weights, one.target._replace(y=y, loc=loc)
    return one._replace(X=X, weights=given, target=target, penalty=penalty._replace(**usable))


def _curve(settings: Settings, options: Options, both: list[Problem], at: Choice) -> Curve:
    assert at.curve is not None
    sound = jnp.isfinite(at.curve.scores)
    scales = at.curve.scales if both[0].extra.scales is None else both[0].extra.scales
    scales, noises = (jnp.where(sound, x, 1) for x in (scales, at.curve.noises))
    found = _along(settings, options, both, at._replace(noise=noises), scales)
    return jax.tree.map(lambda x: jnp.where(sound, x, 0), found)


def _chosen(settings: Settings, options: Options, both: list[Problem], at: Choice) -> tuple:
    if settings.finds_scales:
        return _with_scales(settings, options, both, at)
    if at.curve is None:
        factor, *rest = _by_evidence(settings, options, both, at, continuous=True)
        return factor[0], *rest
    factor, (moving, standing) = at.factor, (x.extra.scales for x in both)
    if moving is not None:
        factor += (moving - standing)[jnp.argmin(jnp.abs(standing - factor))]
    found = _along(settings, options, both, at._replace(noise=at.noise[None]), factor[None])
    return tuple(x[0] for x in found)


def _with_scales(settings: Settings, options: Options, both: list[Problem], at: Choice) -> tuple:
    """For a search that finds each feature's scale. Within a group they follow the given ones."""
    given = [x.penalty.scales[0] for x in both]
    tuned = (at.factor < jnp.inf) & (given[1] > 0) & (given[1] < jnp.inf)
    shares = [jnp.where(tuned, x, 1) / jnp.where(tuned, given[1], 1) for x in given]
    scales = [jnp.where(tuned, jnp.where(tuned, at.factor, 0) * x, at.factor) for x in shares]
    noise, one = both[0].penalty.noise, jnp.ones_like(at.noise)
    both = [
        x._replace(penalty=x.penalty._replace(gaussian_scale=scale))
        for x, scale in zip(both, scales, strict=True)
    ]
    if settings.criterion == "evidence":
        factor, noise, score = _by_evidence(settings, options, both, at._replace(factor=one), True)
    else:
        both[0] = both[0]._replace(penalty=both[0].penalty._replace(noise=at.noise))
        _, rms, score = (x[0] for x in _along(settings, options, both, at, one[None]))
        noise = rms if settings.tunes_noise else noise
        factor = noise / at.noise
    return jnp.where(tuned, scales[0], 0) * factor, noise, score


def smooth(
    settings: Settings, moving: Problem, standing: Problem, found: Choice, options: Options
) -> dict[str, Any]:
    """The `smooth` of a search. The curve is a call of its own, and costs nothing if unused."""
    (n, p), rank = moving.X.shape[-2:], moving.rank

    def evaluated(function: Any, answers: Any, points: int) -> Any:
        def run(options: Options, _: None, tree: tuple) -> Any:
            valid, at = is_valid(tree[1].status), tree[1]
            factor, noise = (jnp.where(valid, x, 1) for x in at[:2])
            both = [_cleaned(options, x) for x in tree[0]]
            values = function(settings, options, both, at._replace(factor=factor, noise=noise))
            return jax.tree.map(lambda x: jnp.where(valid, x, 0), values)

        def pipeline(tree: tuple, options: Options) -> list[Stage]:
            both = [x._replace(penalty=decomposed(x.penalty, options)) for x in tree[0]]
            return [Stage(partial(run, options), (both, tree[1]), 4 * points * n * p)]

        shapes = jax.tree.map(lambda x: blank(x.dtype, *x.shape[rank:]), answers)
        return cascade.map_widely(pipeline, options, ((moving, standing), found), rank, shapes)

    factor, noise, score = evaluated(_chosen, tuple(found[:3]), 1)
    curve = found.curve and evaluated(_curve, found.curve, found.curve.scales.shape[-1])
    return {"factor": factor, "noise": noise, "score": score, "curve": curve}
