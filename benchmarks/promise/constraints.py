"""Awkward data under bounds, a total or groups, judged by descents with extra digits."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.linalg import norm

import jaxmap as jm
from benchmarks.promise.outputs import Verdict, judged
from benchmarks.promise.problems import Batch
from benchmarks.promise.truth import Rows, condition_number


def _newton_step(system: np.ndarray, descent: np.ndarray) -> np.ndarray:
    """The least step that solves `systemᵀ system step = descent`, with the columns scaled."""
    lengths = np.where(system.any(0), norm(system, axis=0), 1)
    _, values, axes = np.linalg.svd(system / lengths, full_matrices=False)
    axes, values = axes[values > 1e-12], values[values > 1e-12]
    return axes @ (descent / lengths).astype(float) / values**2 @ axes / lengths


def _bounded_minimiser(
    system: np.ndarray, side: np.ndarray, start: np.ndarray, lower: Any, upper: Any, total: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Where an active-set descent from `start` ends, and which coefficients are free there."""
    coef, lengths = np.clip(start, lower, upper).astype(np.longdouble), norm(system, axis=0)
    if total is not None:
        for k in np.lexsort((lengths, (coef == lower) | (coef == upper))):
            coef[k] = np.clip(coef[k] + total - coef.sum(), lower[k], upper[k])
    free = (lower < coef) & (coef < upper)
    if total is not None and not free.any():
        free[np.argmax(lower < upper)] = True
    for _ in range(30 * len(coef)):
        # Under a total, the shortest free column makes up for the others.
        moves, moving = np.eye(len(coef)), free.copy()
        if total is not None:
            pivot = np.where(free, lengths, np.inf).argmin()
            moves[pivot] -= 1
            moving[pivot] = False
        descent = (side - system @ coef) @ system @ moves
        step = moves[:, moving] @ _newton_step(system @ moves[:, moving], descent[moving])
        ends = np.where(step > 0, upper, lower)
        room = np.where(step != 0, (ends - coef) / step, np.inf)
        coef += min(room.min(), 1) * step
        if room.min() < 1:
            coef[room.argmin()], free[room.argmin()] = ends[room.argmin()], False
        elif norm(lengths * step) <= 1e-9 * max(norm(lengths * coef.astype(float)), norm(side)):
            descent = (side - system @ coef) @ system @ moves
            may_move = ~free & np.where(descent > 0, coef < upper, coef > lower)
            excess = may_move * np.abs(descent) / np.maximum(norm(system @ moves, axis=0), 1e-300)
            if excess.max() <= 3e-16 * norm(side):
                return coef.astype(float), free
            free[excess.argmax()] = True
    raise ArithmeticError("float64 cannot settle this problem")


def _group_minimiser(
    rows: Rows, start: np.ndarray, groups: np.ndarray, strength: float
) -> np.ndarray:
    """Groups enter and leave one at a time, between damped Newton steps on those that are in."""
    Z, coef = rows.Z.astype(np.longdouble), start.astype(np.longdouble)
    same = groups[:, None] == groups

    def objective(coef: np.ndarray) -> Any:
        return norm(rows.b - Z @ coef) ** 2 / 2 + strength * np.sum(
            np.sqrt(same @ coef**2) / same.sum(0)
        )

    for _ in range(200):
        before = coef != 0
        for own in np.unique(same, axis=0):
            descent = (rows.b - Z @ (coef * ~own)) @ Z[:, own]
            excess = norm(descent) - strength
            if excess <= 3e-16 * norm(rows.b) * norm(rows.lengths[own]):
                coef[own] = 0
            elif not coef[own].any():
                coef[own] = descent * excess * norm(descent) / norm(Z[:, own] @ descent) ** 2
        sizes = np.sqrt(same @ coef**2)
        active, unit = sizes > 0, coef / np.where(sizes > 0, sizes, 1)
        bend = (np.eye(len(coef)) - same * np.outer(unit, unit)) * np.sqrt(strength / sizes)
        system = np.r_[Z, bend[active]][:, active].astype(float)
        step = np.zeros(len(coef))
        step[active] = _newton_step(system, ((rows.b - Z @ coef) @ Z - strength * unit)[active])
        if rows.error(coef + step, coef) <= 1e-7 and np.array_equal(before, coef != 0):
            return coef.astype(float)
        coef = min((coef + step / 2**k for k in range(30)), key=objective)
    raise ArithmeticError("float64 cannot settle this problem")


def _excess(rows: Rows, coef: np.ndarray, exact: np.ndarray, active: np.ndarray) -> float:
    return rows.error(coef, exact) / (1e-4 if condition_number(active) <= 1e2 else 1e-2)


def bounded(with_total: bool, batch: Batch, method: str) -> Iterator[Verdict]:
    """Half of the priors are flat. Bounds may be infinite, zero, equal or far from the answer."""
    rng = np.random.default_rng(batch.noise.view(np.uint32).ravel())
    shape = (*batch.noise.shape, batch.setting.p)
    inside = rng.normal(size=shape) * (rng.random(shape) < 0.5)
    below, above = rng.choice([0, 0.1, 1, np.inf], (2, *shape), p=[0.3, 0.1, 0.3, 0.3])
    lower, upper = (inside - below).astype("f4"), (inside + above).astype("f4")
    total = inside.sum(-1).astype("f4") if with_total else None
    scale = np.where(rng.random((*shape[:2], 1)) < 0.5, np.inf, batch.spread).astype("f4")
    prior = jm.Bounded(jm.Gaussian(scale=scale), lower, upper, total)
    fit = batch.call(jm.fit, prior=prior, method=method)

    def judge(data: Batch, found: Any) -> dict[str, float]:
        (coef, precision, *bounds, total), rows = found, Rows(data)
        bounds = [np.where(np.abs(bound) < 1e300, bound, bound * np.inf) for bound in bounds]
        system = np.r_[rows.Z, data.noise * precision * np.eye(len(coef))]
        side = np.pad(rows.b, (0, len(coef)))
        exact, free = _bounded_minimiser(system, side, coef, bounds[0], bounds[1], total)
        outside = np.any((coef < bounds[0]) | (coef > bounds[1]))
        excess = np.inf if outside else _excess(rows, coef, exact, system[:, free])
        # Centring rounds the reference's rows, which can outweigh a faint prior on tied columns.
        residual, move = side - system @ exact, coef - exact
        rounding = 1e-15 * norm(residual) * norm(rows.lengths * move)
        if 1 < excess < np.inf and norm(system @ move) ** 2 < rounding:
            raise ArithmeticError("float64 cannot settle this problem")
        return {"bounded coefficients": excess}

    return judged(batch, (fit.coef, 1 / scale, lower, upper, total), fit.converged, judge)


def group_lasso(batch: Batch, method: str) -> Iterator[Verdict]:
    """The groups are uneven, and are not contiguous."""
    groups = np.random.default_rng(0).permutation(np.sqrt(np.arange(batch.setting.p)).astype(int))
    fit = batch.call(jm.fit, prior=jm.GroupLaplace(groups, scale=batch.spread), method=method)

    def judge(data: Batch, coef: np.ndarray) -> dict[str, float]:
        rows = Rows(data)
        exact = _group_minimiser(rows, coef, groups, data.noise**2 / data.spread[0])
        return {"group lasso coefficients": _excess(rows, coef, exact, rows.Z[:, exact != 0])}

    return judged(batch, fit.coef, fit.converged, judge)
