"""For each output, call jaxmap on a batch and measure each dataset's error."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.linalg import norm

import jaxmap as jm
from benchmarks.promise.problems import SPARSE, Batch, Setting
from benchmarks.promise.truth import Lasso, Ridge

FOLDS = 4
LASSO_FACTORS = np.array([0.1, 1, 10, 100], np.float32)
# A tuned noise is at least this share of y's RMS.
NOISE_FLOOR = 2.0**-18


class Verdict(NamedTuple):
    output: str
    dataset: tuple[int, ...]
    flagged: bool
    excess: float  # the error over what the promise allows


Judge = Callable[[Batch, Any], dict[str, float]]


def judged(batch: Batch, found: Any, converged: Any, judge: Judge) -> Iterator[Verdict]:
    """Judge each dataset's part of what was found."""
    found, converged = jax.tree.map(lambda x: np.asarray(x, np.float64), (found, converged))
    for index, data in batch.each():
        # A problem that float64 cannot settle has no reference, and is not counted.
        with suppress(ArithmeticError), np.errstate(all="ignore"):
            own = jax.tree.map(lambda x, index=index: np.nan_to_num(x[index]), found)
            for output, excess in judge(data, own).items():
                yield Verdict(output, index, not converged[index], float(excess))


def _ridge(data: Batch) -> Ridge:
    if (truth := Ridge(data)).singular:
        raise ArithmeticError
    return truth


def _relative(found: np.ndarray, exact: np.ndarray) -> float:
    return float(norm(found - exact) / max(norm(exact), 1e-300))


def _coefficients(data: Batch, coef: np.ndarray) -> float:
    if data.setting.prior in SPARSE:
        lasso = Lasso(data)
        exact = lasso.nearest(coef, lasso.coef(coef))
        return lasso.error(coef, exact) / (1e-4 if lasso.condition(exact) <= 1e2 else 1e-2)
    truth = _ridge(data)
    exact, condition = truth.coef(1 / data.noise), truth.condition()
    small_residual = condition * norm(truth.b - truth.Z @ exact) <= norm(truth.lengths * exact)
    limit = 1e-4 if condition <= (1e3 if small_residual else 1e2) else 1e-2
    return truth.error(coef, exact) / limit


def coefficients(batch: Batch, method: str) -> Iterator[Verdict]:
    fit, kind = batch.call(jm.fit, method=method), batch.setting.prior
    output = f"{kind if kind in SPARSE else 'ridge'} coefficients"
    return judged(batch, fit.coef, fit.converged, lambda *x: {output: _coefficients(*x)})


def posterior(batch: Batch, _: str) -> Iterator[Verdict]:
    def judge(data: Batch, found: Any) -> dict[str, float]:
        (mean, std, function_std, evidence), truth = found, _ridge(data)
        root, exact = truth.cov_root(), truth.log_evidence(1 / data.noise, data.noise)
        level = data.setting.fit_intercept * data.noise**2 / data.weights.sum()
        spreads = (
            norm(root, axis=1),
            np.sqrt(norm(truth.centred[:, :-1] @ root, axis=1) ** 2 + level),
        )
        sizes = np.maximum(np.concatenate(spreads), 1e-12 * spreads[0].max())
        return {
            "posterior mean": _coefficients(data, mean),
            "standard errors": np.max(np.abs(np.r_[std, function_std] - np.r_[spreads]) / sizes)
            / 0.01,
            "evidence": abs(evidence - exact) / max(0.05, 1e-4 * abs(exact)),
        }

    belief = batch.call(jm.posterior)
    found = belief.mean, belief.std, belief.predictive(batch.X, noise=False)[1], belief.log_evidence
    return judged(batch, found, belief.converged, judge)


@partial(jax.jit, static_argnums=(0, 1))
def _gradients(setting: Setting, method: str, probe: Any, X: Any, y: Any, *rest: Any) -> Any:
    def readout(X: Any, y: Any) -> Any:
        fit = Batch(setting, X, y, *rest).call(jm.fit, method=method)
        return (fit.coef * probe).sum(), fit

    return jax.grad(readout, (0, 1), has_aux=True)(X, y)


def gradients(batch: Batch, method: str) -> Iterator[Verdict]:
    """Those of one combination of the coefficients, in y and, if it is not shared, in X."""
    own_X, probe = batch.X.shape[1] > 1, np.float32(np.arange(batch.setting.p) % 3 == 0)

    def judge(data: Batch, found: Any) -> dict[str, float]:
        truth: Any = Lasso(data) if data.setting.prior in SPARSE else _ridge(data)
        if isinstance(truth, Lasso):
            coef = truth.coef(found[0])
            if np.any((coef == 0) != (found[0] == 0)):
                return {}  # a coefficient is about to enter or leave, so there is no derivative
            root, condition = truth.cov_root(coef), truth.condition(coef)
        else:
            coef, root, condition = truth.coef(1 / data.noise), truth.cov_root(), truth.condition()
        if condition > 1e4:
            return {}
        whitened = root.T @ probe / data.noise**2
        in_y, residual = truth.roots * (truth.Z @ root @ whitened), truth.b - truth.Z @ coef
        in_X = np.outer(truth.roots * residual, root @ whitened) - np.outer(in_y, coef)
        if norm(whitened) * data.noise**2 < 1e-6 * norm(root):
            return {}  # the prior pins this combination
        errors = (
            _relative(found[1], in_y),
            _relative(found[2] * truth.lengths, in_X * truth.lengths) if own_X else 0,
        )
        return {"gradients": max(errors) / 0.01}

    (in_X, in_y), fit = _gradients(batch.setting, method, probe, *batch[1:])
    return judged(batch, (fit.coef, in_y, in_X if own_X else in_y), fit.converged, judge)


def _held_out(data: Batch, labels: np.ndarray, errors: Callable) -> np.ndarray:
    folds = (data.weights * (labels == fold) for fold in range(FOLDS))
    total = sum(errors(data._replace(weights=data.weights - held), held) for held in folds)
    return np.asarray(total) / np.count_nonzero(data.weights)


def _lasso_path(data: Batch, factors: np.ndarray) -> tuple[Lasso, np.ndarray]:
    coefs = [np.zeros(data.setting.p)]
    for factor in factors:
        coefs.append((truth := Lasso(data, factor)).coef(coefs[-1]))
        if truth.condition(coefs[-1]) > 1e7:
            raise ArithmeticError
    return truth, np.array(coefs[1:])


def _scores(criterion: str, data: Batch, factors: np.ndarray) -> np.ndarray:
    def errors(training: Batch, weights: np.ndarray) -> np.ndarray:
        if data.setting.prior in SPARSE:
            truth, coefs = _lasso_path(training, factors)
            return truth.squared_errors(coefs, weights)
        ridge = _ridge(training)
        return ridge.squared_errors(ridge.coef(factors / data.noise), weights)

    if criterion == "cv":
        return _held_out(data, np.arange(data.setting.n) % FOLDS, errors)
    if criterion == "loo":
        return _ridge(data).leave_one_out(factors / data.noise)
    (truth, coefs), weights = _lasso_path(data, factors), data.weights[data.weights > 0]
    scores = truth.squared_errors(coefs, data.weights) / data.noise**2
    scores += np.log(2 * np.pi * data.noise**2 / weights).sum()
    return scores + np.count_nonzero(coefs, axis=1) * np.log(len(weights))


def _factor(batch: Batch, tuned: jm.Tuned) -> np.ndarray:
    """What `tune` has multiplied the prior's scale by."""
    kind, prior = batch.setting.prior, tuned.prior
    name = kind if kind in ("cov", "precision") else "laplace_scale" * (kind == "elastic net")
    found, given = (np.asarray(getattr(x, name or "scale"), float) for x in (prior, batch.prior))
    found, given = (x.reshape(*x.shape[:2], -1).max(-1) for x in (found, given))
    return (found / given) ** {"cov": 0.5, "precision": -0.5}.get(kind, 1)


def grid_search(criterion: str, batch: Batch, _: str) -> Iterator[Verdict]:
    """The score is right, and the choice is as good as any on the grid."""

    def judge(data: Batch, found: Any) -> dict[str, float]:
        score, factor, grid = found
        *scores, exact = _scores(criterion, data, np.append(grid, factor or grid[0]))
        allowed = max(0.01 * abs(exact), 0.05 * (criterion == "bic"))
        return {f"tuning by {criterion}": max(abs(score - exact), exact - min(scores)) / allowed}

    scales = LASSO_FACTORS if batch.setting.prior in SPARSE else None
    folds = {"folds": np.arange(batch.setting.n) % FOLDS} if criterion == "cv" else {}
    tuned = batch.call(jm.tune, criterion=criterion, scales=scales, **folds)
    grid = batch.call(jm.path, scales).scales
    return judged(batch, (tuned.score, _factor(batch, tuned), grid), tuned.converged, judge)


def evidence_search(batch: Batch, _: str) -> Iterator[Verdict]:
    """With the noise unknown: the score is right, and no scale and noise give a better one."""

    def judge(data: Batch, found: Any) -> dict[str, float]:
        (score, factor, noise), truth = found, _ridge(data)
        values = truth.singular_values
        values = values[values > 1e-6 * values[0]]
        # Columns that can fit any y are searched only until the noise has all but vanished.
        saturated = len(truth.singular_values) == len(truth.along)
        ratios = np.geomspace(0.04 / values[0], (30 if saturated else 1e5) / values[-1], 400)
        floor = NOISE_FLOOR * norm(truth.b) / np.sqrt(truth.present.sum())
        noises = np.maximum(np.sqrt(truth.misfit(ratios) / len(truth.along)), floor)
        best, exact = (
            truth.log_evidence(ratios, noises).max(),
            truth.log_evidence(factor / noise, noise),
        )
        allowed = max(0.01 * abs(exact), 0.05)
        return {"tuning by evidence": max(abs(score + exact), best - exact) / allowed}

    tuned = batch.call(jm.tune, noise_scale=None)
    found = tuned.score, _factor(batch, tuned), tuned.noise_scale
    return judged(batch, found, tuned.converged, judge)
