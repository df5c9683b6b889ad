"""The benchmark's problems: their shapes, their seeded data and their size on an accelerator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

Prior = Literal["gaussian", "laplace"]
# separate: X and y vary. shared: only y. masked: y and the absent rows. scaled: y and the prior's
# scale. one-y: only X. grouped: each task has one X and many targets.
Layout = Literal["separate", "shared", "masked", "scaled", "one-y", "grouped"]

NONZERO_SHARE = 0.15
NOISE = 0.5
ABSENT_SHARE = 0.3
TINY_DATASETS, TINY_COLUMNS = 32, 128
# Peers hold several temporaries as large as their inputs, and PyTorch keeps its own pool.
CARD_SHARE = 1 / 8


@dataclass(frozen=True)
class Problem:
    """A batch of regressions with unit noise, in the shapes that `jaxmap.fit` broadcasts."""

    prior: Prior
    layout: Layout
    X: Any  # (..., n, p)
    y: Any  # (..., n)
    scale: Any  # () or (..., 1)
    weight: Any = None  # (..., n)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.X.shape[:-2], self.y.shape[:-1])

    @property
    def arrays(self) -> tuple[Any, Any, Any, Any]:
        return self.X, self.y, self.scale, self.weight

    def split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays that differ between datasets, and those that are shared, by name."""
        each: dict[str, Any] = {}
        shared: dict[str, Any] = {}
        for name, core_axes in {"X": 2, "y": 1, "scale": 1, "weight": 1}.items():
            if (array := getattr(self, name)) is not None:
                (each if np.ndim(array) > core_axes else shared)[name] = array
        return each, shared

    def convert(self, to_array: Callable[[Any], Any]) -> "Problem":
        """The same problem in another array type or dtype."""
        return Problem(self.prior, self.layout, *jax.tree.map(to_array, self.arrays))

    def take(self, indices: np.ndarray | slice) -> "Problem":
        """Select along the first batch axis, leaving shared arrays shared."""
        return replace(self, **{name: array[indices] for name, array in self.split()[0].items()})

    def each(self) -> Iterator[tuple[np.ndarray, np.ndarray, float, np.ndarray | None]]:
        """Every dataset's `(X, y, scale, weight)`, in row-major order."""
        batch = self.batch_shape
        X = np.broadcast_to(self.X, (*batch, *self.X.shape[-2:]))
        y = np.broadcast_to(self.y, (*batch, self.y.shape[-1]))
        scale = np.broadcast_to(self.scale, (*batch, 1))
        for at in np.ndindex(batch):
            yield X[at], y[at], scale[at].item(), None if self.weight is None else self.weight[at]


@dataclass(frozen=True)
class Workload:
    """A recipe for a `Problem`. Vary one with `dataclasses.replace`."""

    prior: Prior
    layout: Layout
    datasets: int
    n: int
    p: int
    correlation: float = 0.0  # of neighbouring columns
    penalty_share: float = 0.1  # Laplace: 1/scale over the batch's median of max |Xᵀy|
    targets: int = 1  # grouped: the datasets that share one X

    def __str__(self) -> str:
        return f"{self.datasets:,} × {self.n:,} × {self.p:,}"

    def sized(self, tiny: bool) -> "Workload":
        datasets = min(self.datasets, max(TINY_DATASETS, 2 * self.targets))
        return replace(self, datasets=datasets, p=min(self.p, TINY_COLUMNS)) if tiny else self

    def generate(self, seed: int = 0) -> Problem:
        """Draw the problem as float32 NumPy arrays."""
        rng = np.random.default_rng(seed)
        batch: tuple[int, ...] = (self.datasets,)
        X_batch: tuple[int, ...] = batch if self.layout in ("separate", "one-y") else ()
        if self.layout == "grouped":
            tasks = self.datasets // self.targets
            batch, X_batch = (tasks, self.targets), (tasks, 1)

        X = rng.standard_normal((*X_batch, self.n, self.p), np.float32)
        if self.correlation:
            lags = np.abs(np.subtract.outer(np.arange(self.p), np.arange(self.p)))
            X = X @ np.linalg.cholesky(self.correlation**lags).T.astype(np.float32)
        truth = rng.standard_normal((*batch, self.p), np.float32)
        truth *= rng.random(truth.shape) < NONZERO_SHARE
        y = _row_times(truth, X.mT) + NOISE * rng.standard_normal((*batch, self.n), np.float32)
        if self.layout == "one-y":
            y = y[0]

        scale: Any = 1.0
        if self.prior == "laplace":
            scale = 1 / (self.penalty_share * np.median(np.abs(_row_times(y, X)).max(-1)))
        if self.layout == "scaled":
            scale = scale * 10 ** rng.uniform(-1, 1, (*batch, 1))
        weight = None
        if self.layout == "masked":
            weight = (rng.random(y.shape) >= ABSENT_SHARE).astype(np.float32)
        return Problem(self.prior, self.layout, X, y, np.asarray(scale, np.float32), weight)

    def copies_to_fill(self, card_bytes: int) -> int:
        """How many repeats of the batch a card holds, with room for the peers' work."""
        design = self.n * self.p if self.layout not in ("shared", "scaled") else 0
        gram = self.p**2 if self.layout != "shared" else 0
        floats = self.n + self.p + (design + gram) / self.targets
        return max(1, int(CARD_SHARE * card_bytes / (4 * floats * self.datasets)))


def _row_times(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return rows @ matrices if matrices.ndim == 2 else (rows[..., None, :] @ matrices)[..., 0, :]


WORKLOADS = {
    "gauss-tiny": Workload("gaussian", "separate", 131072, 32, 4),
    "gauss-small": Workload("gaussian", "separate", 32768, 128, 16),
    "gauss-32": Workload("gaussian", "separate", 8192, 256, 32),
    "gauss-medium": Workload("gaussian", "separate", 1024, 512, 128),
    "gauss-shared": Workload("gaussian", "shared", 20000, 1000, 200),
    "gauss-masked": Workload("gaussian", "masked", 65536, 200, 8),
    "lasso-small": Workload("laplace", "separate", 16384, 64, 16, 0.5, 0.1),
    "lasso-medium": Workload("laplace", "separate", 4096, 128, 64, 0.5, 0.1),
    "lasso-hard": Workload("laplace", "separate", 4096, 128, 64, 0.95, 0.02),
    "lasso-shared": Workload("laplace", "shared", 16384, 256, 64, 0.5, 0.1),
    "lasso-shared-hard": Workload("laplace", "shared", 16384, 256, 64, 0.95, 0.02),
    "lasso-shared-wide": Workload("laplace", "shared", 4096, 64, 256, 0.5, 0.1),
    "gauss-scales": Workload("gaussian", "scaled", 16384, 256, 64),
    "gauss-one-y": Workload("gaussian", "one-y", 32768, 128, 16),
    "gauss-tasks": Workload("gaussian", "grouped", 32768, 256, 32, targets=64),
    # Nothing to batch and almost every column idle: the ground of the working-set solvers.
    "lasso-one-wide": Workload("laplace", "separate", 1, 100, 5000, 0.5, 0.5),
}
