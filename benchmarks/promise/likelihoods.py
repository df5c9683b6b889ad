"""Awkward data under each likelihood, judged by Newton's method on the float64 references."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy.special import expit

import jaxmap as jm
from benchmarks.promise.outputs import Verdict, judged
from benchmarks.promise.problems import SPARSE, Batch
from benchmarks.promise.truth import Lasso, Ridge

THRESHOLD = float(np.float32(1.345))
# What stands for an outlier's curvature, as a share of an inlier's.
LEAST_CURVATURE = 1e-10
# Beyond this, the reference's own rounding, which grows as its square, exceeds the promise.
LARGEST_CONDITION = 1e8
# It also grows with the residual, which outliers make large: this bounds κ² ε ‖r‖ / ‖X‖‖w‖.
LARGEST_ROUNDING = 1e-3


class Extras(NamedTuple):
    offset: np.ndarray
    dispersion: np.ndarray


def observe(name: str, batch: Batch) -> tuple[Batch, Extras]:
    """The batch's designs and weights, with y from this likelihood and a prior to suit."""
    rng, shape = np.random.default_rng(batch.noise.view(np.uint32).ravel()), batch.noise.shape
    offset, dispersion = np.zeros_like(batch.y), np.zeros_like(batch.noise)

    def some(share: float, values: Any) -> np.ndarray:
        return (rng.random((*shape, 1)) < share) * values

    if name == "Huber":
        wild = 10 ** rng.uniform(0, rng.choice([2, 6, 30], (*shape, 1)), batch.y.shape)
        spoilt = rng.random(wild.shape) < rng.uniform(0, 0.2, (*shape, 1))
        y = (batch.y + spoilt * wild * batch.noise[..., None]).astype(np.float32)
        return batch._replace(y=y), Extras(offset, dispersion)
    size = np.abs(batch.y - batch.y.mean(-1, keepdims=True) * batch.setting.fit_intercept)
    gain = 10 ** rng.uniform(-1, 0.9, (*shape, 1)) / size.max(-1, keepdims=True)
    offset = some(0.3, rng.normal(size=offset.shape)) + some(0.2, rng.uniform(-30, 30, gain.shape))
    offset = offset.astype(np.float32)
    signal = gain * (batch.y - batch.y.mean(-1, keepdims=True) * batch.setting.fit_intercept)
    predictor = signal + offset - offset.mean(-1, keepdims=True)
    if name == "Bernoulli":
        y = rng.binomial(trials := rng.choice([1, 1, 20], gain.shape), expit(predictor)) / trials
    else:
        dispersion = some(0.6, 10 ** rng.uniform(-6, 1, gain.shape)).astype(np.float32)[..., 0]
        spread = np.maximum(dispersion[..., None], 1e-12)
        mean = np.exp(predictor + rng.uniform(-2, rng.choice([4, 16], gain.shape)))
        y = rng.poisson(rng.gamma(1 / spread, spread * mean))
    spreads: Any = batch.spread
    if batch.setting.prior in SPARSE:
        scale = gain * 10 ** rng.uniform(-3, 1, gain.shape)
        spreads = np.float32(np.concatenate([scale, spreads[..., 1:]], -1))
    batch = batch._replace(y=np.asarray(y, "f4"), noise=np.ones_like(batch.noise), spread=spreads)
    return batch, Extras(offset, dispersion)


def _slopes(name: str, data: Batch, predictor: np.ndarray, alpha: float) -> tuple[np.ndarray, ...]:
    """Minus the gradient and the curvature of each row's loss, over its weight and times σ²."""
    if name == "Huber":
        bend, residual = THRESHOLD * data.noise / np.sqrt(data.weights), data.y - predictor
        return np.clip(residual, -bend, bend), np.maximum(np.abs(residual) <= bend, LEAST_CURVATURE)
    if name == "Bernoulli":
        up, down = expit(predictor), expit(-predictor)
        return data.y * down - (1 - data.y) * up, up * down
    mean = np.exp(predictor)
    return (data.y - mean) / (1 + alpha * mean), mean * (1 + alpha * data.y) / (
        1 + alpha * mean
    ) ** 2


def _mode(name: str, data: Batch, extras: Extras, coef: np.ndarray, intercept: float) -> tuple:
    """The mode near this point, and the reference for the weighted fit there."""
    linear = data.X @ coef + intercept
    for _ in range(40):
        descent, curvature = _slopes(name, data, linear + extras.offset, float(extras.dispersion))
        curvature = np.maximum(curvature, 1e-12 * np.abs(descent) * (name != "Huber") + 1e-300)
        working = data._replace(y=linear + descent / curvature, weights=data.weights * curvature)
        if not np.isfinite(working.y).all():
            break
        truth: Any = Lasso(working) if data.setting.prior in SPARSE else Ridge(working)
        if isinstance(truth, Ridge) and truth.condition() > LARGEST_CONDITION:
            break
        coef = truth.coef(coef if isinstance(truth, Lasso) else 1 / data.noise)
        last, linear = linear, data.X @ coef
        linear += (
            np.average(working.y - linear, weights=working.weights) * data.setting.fit_intercept
        )
        if (
            np.abs((linear - last) * np.sqrt(data.weights) ** (name == "Huber"))[
                data.weights > 0
            ].max()
            < 1e-6 * data.noise + 1e-12 * np.abs(linear).max()
        ):
            return (
                coef,
                truth,
                norm(np.sqrt(curvature * (data.weights if name != "Huber" else data.weights > 0)))
                * data.noise,
            )
    raise ArithmeticError


def fits(name: str, batch: Batch, method: str) -> Iterator[Verdict]:
    """The coefficients; and under a Gaussian prior by the default method, their errors."""
    batch, extras = observe(name, batch)
    likelihood = {"Huber": jm.Huber(THRESHOLD), "Bernoulli": jm.Bernoulli()}.get(name)
    model = {
        "likelihood": likelihood or jm.NegativeBinomial(extras.dispersion),
        "offset": extras.offset,
    }
    model |= {} if name == "Huber" else {"noise_scale": 1.0}
    fit = batch.call(jm.fit, method=method, **model)
    belief = (
        None
        if method == "jax" or batch.setting.prior in SPARSE
        else batch.call(jm.posterior, **model)
    )

    def judge(data: Batch, found: Any) -> dict[str, float]:
        coef, truth, resolution = _mode(name, data, found[2], *found[:2])
        condition = truth.condition(coef) if isinstance(truth, Lasso) else truth.condition()
        size = max(norm(truth.lengths * coef), 0.1 * resolution)
        rounding = condition**2 * np.finfo(float).eps * norm(truth.b - truth.Z @ coef) / size
        if isinstance(truth, Ridge) and rounding > LARGEST_ROUNDING:
            return {}
        error = norm(truth.lengths * (found[0] - coef)) / size
        errors = {f"{name} coefficients": error / (1e-4 if condition <= 1e2 else 1e-2)}
        if found[3] is not None and found[4] and name != "Huber":
            exact = norm(truth.cov_root(), axis=1)
            errors[f"{name} standard errors"] = (
                np.max(np.abs(found[3] - exact) / np.maximum(exact, 1e-12 * exact.max())) / 0.01
            )
        return errors

    found = fit.coef, fit.intercept, extras, belief and belief.std, belief and belief.converged
    return judged(batch, found, fit.converged, judge)
