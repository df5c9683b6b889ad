"""Seeded batches of awkward regressions. Each dataset draws its own kind of trouble."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import jaxmap as jm

GAUSSIAN = ("scale", "cov", "precision")
SPARSE = ("lasso", "non-negative", "elastic net")
# How many datasets share a design, unless each has its own.
GROUP = 32


class Setting(NamedTuple):
    """What is fixed at compile time."""

    prior: str
    n: int
    p: int
    shares: str  # "nothing", "X", or "X and weights"
    fit_intercept: bool


class Batch(NamedTuple):
    """Float32 arrays with two batch axes, the second of length 1 where they are shared."""

    setting: Setting
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    spread: np.ndarray  # the prior's scales or matrix

    @property
    def prior(self) -> Any:
        kind = self.setting.prior
        if kind == "elastic net":
            return jm.ElasticNet(0.0, self.spread[..., :1], self.spread[..., 1:])
        if kind in SPARSE:
            return jm.Laplace(scale=self.spread, positive=kind == "non-negative")
        return jm.Gaussian(**{kind: self.spread})

    def call(self, function: Any, *arguments: Any, prior: Any = None, **options: Any) -> Any:
        """`fit`, or one of its siblings, under this batch's prior unless another is given."""
        model = {"noise_scale": self.noise, "fit_intercept": self.setting.fit_intercept}
        given = (self.X, self.y, prior or self.prior, *arguments)
        return function(*given, sample_weight=self.weights, **model | options)

    def each(self) -> Iterator[tuple[tuple[int, ...], "Batch"]]:
        """Each dataset's index, and its arrays in float64."""
        for i, j in np.ndindex(self.y.shape[:2]):
            arrays = (np.asarray(a[i, j % a.shape[1]], np.float64) for a in self[1:])
            yield (i, j), Batch(self.setting, *arrays)


def _design(rng: Generator, n: int, p: int) -> np.ndarray:
    X, x = rng.normal(size=(n, p)), rng.random((n, 1))
    match rng.integers(8):
        case 0:  # singular values down to 1e-6
            left, _, right = np.linalg.svd(X, full_matrices=False)
            X = left * np.geomspace(1, 10 ** -rng.uniform(0, 6), min(n, p)) @ right
        case 1:  # a polynomial basis
            X[:, :7] = (x + rng.choice([0, 0, 1])) ** np.arange(1, min(p, 7) + 1)
        case 2:  # dummy columns, which sum to the intercept's
            X[:, :3], X[:, 3:5] = (np.eye(k)[rng.permutation(n) % k] for k in (3, 2))
        case 3:  # a row of high leverage
            X[rng.integers(n)] *= 10 ** rng.uniform(1, 4)
        case 4:  # smooth bumps
            X = np.exp(-((x - np.linspace(0, 1, p)) ** 2) * p * p * 10 ** rng.uniform(-1.3, 0))
        case 5:  # a heavy row of ones, which makes the coefficients sum to a total
            X = np.r_[rng.random((n - 1, p)), np.full((1, p), 10 ** rng.uniform(1, 6))]
        case 6:  # columns that are correlated, far from 0, and in their own units
            X = X + rng.uniform(0, 10) * rng.normal(size=(n, 1)) + 10 ** rng.uniform(0, 3)
            X *= 10 ** rng.uniform(-2, 2, p)
    return X


def _weights(rng: Generator, n: int) -> np.ndarray:
    weights = np.ones(n)
    match rng.integers(5):
        case 0:
            weights[rng.choice(n, n // 4, replace=False)] = 0
        case 1:
            weights[rng.choice(n, 2)] = 10 ** rng.uniform(2, 8)
        case 2:
            weights = 10 ** rng.uniform(0, rng.uniform(0, 6), n)
    return weights


def _matrix(rng: Generator, kind: str, p: int) -> np.ndarray:
    """One that rounding leaves definite, or leaves exactly singular."""
    lags = np.abs(np.arange(p)[:, None] - np.arange(p))
    match rng.integers(3):
        case 0:
            return rng.uniform(0, 0.999) ** lags
        case 1:
            return np.exp(-((lags / rng.uniform(0.5, 4)) ** 2)) + 1e-4 * np.eye(p)
    if kind == "precision":
        differences = np.diff(np.eye(p), int(rng.integers(1, 3)), axis=0)
        return differences.T @ differences
    factor = rng.integers(-3, 4, (p, p // 2))
    return factor @ factor.T


def generate(setting: Setting, groups: int, rng: Generator) -> Batch:
    """`groups` times `GROUP` datasets."""
    kind, n, p, shares, fit_intercept = setting

    def drawn(function: Any, own: bool) -> np.ndarray:
        count = GROUP if own else 1
        return np.array([[function() for _ in range(count)] for _ in range(groups)], np.float32)

    X = drawn(lambda: _design(rng, n, p), shares == "nothing")
    weights = drawn(lambda: _weights(rng, n), shares != "X and weights")
    batch = (groups, GROUP)
    truth = rng.normal(size=(*batch, p)) * (rng.random((*batch, p)) < min(0.7, n / p / 2))
    truth = np.abs(truth) if kind == "non-negative" else truth
    signal = np.einsum("...np,...p->...n", X, truth) + 3 * fit_intercept
    noise = 10 ** np.where(rng.random(batch) < 0.5, rng.uniform(-6, 0, batch), rng.uniform(-1, 1))
    # In half, the heavy rows are no more precise than the others.
    precision = np.where(rng.random((*batch, 1)) < 0.5, np.maximum(weights, 1), 1)
    y = signal + noise[..., None] * rng.normal(size=(*batch, n)) / np.sqrt(precision)
    if kind in SPARSE:
        centred = y - fit_intercept * y.mean(-1, keepdims=True)
        largest = np.abs(np.einsum("...np,...n->...p", X, weights * centred)).max(-1)
        spread = (noise**2 / largest * 10 ** rng.uniform(0, 7, batch))[..., None]
        if kind == "non-negative":
            spread[rng.random(batch) < 0.5] = np.inf
        if kind == "elastic net":
            spread = np.concatenate(
                [spread, np.repeat(10 ** rng.uniform(-1, 3, (*batch, 1)), p, -1)], -1
            )
    else:
        shape = (lambda: np.ones(1)) if kind == "scale" else lambda: _matrix(rng, kind, p)
        spread = drawn(lambda: shape() * 2.0 ** rng.integers(-8, 9), shares == "nothing")
    return Batch(setting, X, *(a.astype(np.float32) for a in (y, weights, noise, spread)))
