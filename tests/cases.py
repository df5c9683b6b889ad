"""Regression problems held as plain NumPy arrays, and seeded ways to make them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

# Most tests use this one shape, since compiling costs far more than fitting.
BATCH, N, P = 16, 40, 6

GAUSSIAN_KINDS = ("gaussian", "cov", "precision")
SPARSE_KINDS = ("laplace", "positive", "elastic")
ALL_KINDS = GAUSSIAN_KINDS + SPARSE_KINDS
MAIN_KINDS = ("gaussian", "laplace", "elastic")

CORE_RANK = {
    "X": 2,
    "y": 1,
    "sample_weight": 1,
    "noise_scale": 0,
    "loc": 1,
    "scale": 1,
    "gaussian_scale": 1,
    "matrix": 2,
}


@dataclass(frozen=True)
class Case:
    """The arguments of a fit. Of an elastic net, `scale` is the Laplace factor's."""

    kind: str
    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray | None = None
    noise_scale: np.ndarray | float = 1.0
    loc: np.ndarray | float = 0.0
    scale: np.ndarray | float | None = None
    gaussian_scale: np.ndarray | float | None = None
    matrix: np.ndarray | None = None
    fit_intercept: bool = True

    def but(self, **changes):
        return replace(self, **changes)

    def with_entry(self, name, index, value):
        array = np.array(getattr(self, name))
        array[index] = value
        return self.but(**{name: array})

    def with_scales(self, scale):
        """Give every factor of the prior this scale: inf is then flat, and 0 pinned."""
        scale = np.broadcast_to(scale, self.X.shape[-1:]).astype(float)
        return self.but(scale=scale, gaussian_scale=scale if self.kind == "elastic" else None)

    @property
    def arrays(self):
        return {k: np.asarray(v) for k in CORE_RANK if (v := getattr(self, k)) is not None}

    @property
    def batch_shape(self):
        shapes = (a.shape[: max(a.ndim - CORE_RANK[k], 0)] for k, a in self.arrays.items())
        return np.broadcast_shapes(*shapes)

    def astype(self, dtype):
        return self.but(**{k: a.astype(dtype) for k, a in self.arrays.items()})

    def member(self, index=()):
        """One dataset of the batch, in float64, with every array at its full shape."""
        n, p = self.X.shape[-2:]
        core = {"X": (n, p), "y": (n,), "sample_weight": (n,), "noise_scale": (), "matrix": (p, p)}
        batch, member = self.batch_shape, {}
        for name, array in ({"sample_weight": np.ones(n)} | self.arrays).items():
            full = np.broadcast_to(array, batch + core.get(name, (p,)))
            member[name] = np.array(full[index], np.float64)
        return self.but(**member)


def stack(cases):
    arrays = [case.arrays for case in cases]
    return cases[0].but(**{name: np.stack([a[name] for a in arrays]) for name in arrays[0]})


def random_case(kind, seed=0, n=N, p=P, *, correlation=0.3, fit_intercept=True):
    """An ordinary problem, whose Laplace factor leaves some coefficients at `loc` and some not."""
    rng = np.random.default_rng(seed)
    common = np.sqrt(correlation) * rng.normal(size=(n, 1))
    X = 0.5 + common + np.sqrt(1 - correlation) * rng.normal(size=(n, p))
    loc = 0.3 * rng.normal(size=p)
    signal = np.zeros(p)
    signal[:3] = (np.array([2.0, -1.5, 1.0]) * rng.uniform(0.7, 1.3, 3))[:p]
    y = X @ (loc + signal) + 2.0 * fit_intercept + 0.3 * rng.normal(size=n)
    weights, noise = rng.uniform(0.5, 2, n), rng.uniform(0.5, 1.5)
    case = Case(kind, X, y, weights, noise, loc, fit_intercept=fit_intercept)
    spread = rng.uniform(0.5, 2, p)
    if kind == "gaussian":
        return case.but(scale=spread)
    if kind in GAUSSIAN_KINDS:
        root = rng.normal(size=(p, 2 * p))
        matrix = root @ root.T / (2 * p)
        return case.but(matrix=(matrix + matrix.T) / 2)
    gaussian_scale = rng.uniform(0.5, 2, p) if kind == "elastic" else None
    return case.but(scale=spread * noise**2 / (0.2 * max(n, 1)), gaussian_scale=gaussian_scale)


def random_batch(kind, size=BATCH, **options):
    return stack([random_case(kind, seed, **options) for seed in range(size)])


def broadcast_case(kind, batches, seed=0, **options):
    """Each argument named in `batches` gets that batch shape, and the rest are shared."""
    base = random_case(kind, seed, **options)
    rng, changes = np.random.default_rng(seed), {}
    for name, shape in batches.items():
        array = base.arrays[name]
        varied = (1, 1) if name == "matrix" else array.shape
        changes[name] = array * rng.uniform(0.7, 1.3, shape + varied)
    return base.but(**changes)


def conditioned_case(kind, condition, seed=0, n=N, p=P, *, residual=0.1):
    """A design with this condition number, under a prior too weak to lower it by much."""
    rng, rank = np.random.default_rng(seed), min(n, p)
    left = np.linalg.qr(rng.normal(size=(n, rank)))[0]
    right = np.linalg.qr(rng.normal(size=(p, rank)))[0]
    X = left * np.geomspace(1, 1 / condition, rank) @ right.T
    y = X @ rng.normal(size=p) + residual / condition * rng.normal(size=n) / np.sqrt(n)
    case = Case(kind, X, y, np.ones(n), 1.0, np.zeros(p), fit_intercept=False)
    # A wide design has null directions, in which the prior alone sets the condition number.
    return case.with_scales(condition * (10.0 if n > p else 1.0))


def rescaled(case, columns=1.0, response=1.0):
    """The same problem in other units: its coefficients are multiplied by `response / columns`."""
    unit = np.broadcast_to(response / np.asarray(columns), case.loc.shape)
    changes = {k: a * unit for k, a in case.arrays.items() if k in ("scale", "gaussian_scale")}
    if case.matrix is not None:
        changes["matrix"] = case.matrix * np.outer(unit, unit) ** (1 if case.kind == "cov" else -1)
    return case.but(
        X=case.X * columns,
        y=case.y * response,
        noise_scale=case.noise_scale * response,
        loc=case.loc * unit,
        **changes,
    )


def take_rows(case, rows):
    return case.but(X=case.X[rows], y=case.y[rows], sample_weight=case.sample_weight[rows])


def data_file(name):
    """A file of public reference data, kept beside the checkout. The test skips without it."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data file {name} is absent")
    return path


def gasoline_case(kind, fractions):
    """Almost parallel spectra, with penalties at these fractions of the largest useful one."""
    table = np.loadtxt(data_file("gasoline.csv"), delimiter=",", skiprows=1)
    y, X = table[:, 0], table[:, 1:]
    pull = (X - X.mean(0)).T @ (y - y.mean())
    largest = (pull if kind == "positive" else np.abs(pull)).max()
    scale = 1 / (np.asarray(fractions)[:, None] * largest)
    return Case(kind, X, y, scale=scale, gaussian_scale=100.0 if kind == "elastic" else None)
