"""What `path` and `tune` return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._model.arrays import broadcast_batches, gathered, is_concrete, new_offset, new_rows
from jaxmap._model.doubles import entry_point
from jaxmap._model.labels import Axis, features_of, labelled
from jaxmap._model.priors.base import Prior
from jaxmap._model.results import Fit, Result, predicted
from jaxmap._model.status import Status
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree


def _has_values(leaf: object) -> bool:
    return (
        isinstance(leaf, Array | np.ndarray)
        and is_concrete(leaf)
        and getattr(leaf, "is_fully_addressable", True)
    )


@program()
def _along_path(fit: Fit, X: Array, offset: Array) -> Array:
    return predicted(fit, X[..., None, :, :], offset[..., None, :])


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Path(Result):
    """The MAP estimates of a batch of datasets, at each of k factors on the prior's scale.

    Attributes:
        scales: `(..., k)`, the factors.
        fit: A `Fit` with batch shape `(..., k)`, so that `coef` is `(..., k, p)`.
    """

    scales: Array
    fit: Fit

    @property
    def status(self) -> Array:  # type: ignore[override]
        """`(..., k)`, each point's `Status` as int32."""
        return self.fit.status

    def _estimates(self) -> tuple[str, Array]:
        return "fit.coef", self.fit.coef

    def _remembering(self, labels: Sequence[Axis], causes: dict[Status, str | None]) -> Self:
        self.fit._remembering(features_of(labels), causes)
        return super()._remembering(labels, causes)

    @entry_point
    def predict(self, X_new: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """Predict `(..., k, m)` from `X_new` of shape `(..., m, p)`; batch axes broadcast."""
        X = new_rows("X_new", X_new, self.fit.coef, self)
        batch = broadcast_batches({"the path": self.scales.shape[:-1], "X_new": X.shape[:-2]})
        return _along_path(self.fit, X, new_offset(offset, X, batch))

    def __repr__(self) -> str:
        if not _has_values(self.scales):
            return f"Path(scales={self.scales!r}, fit={self.fit!r})"
        return f"Path(scales={self.scales.dtype}{list(self.scales.shape)}, fit={self.fit!r})"


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Tuned(Result):
    """Each dataset's best prior and noise, and its fit under them.

    Attributes:
        prior: The given prior, with a scale for each dataset. It holds `noise_scale` too, so a
            call that is given this prior and no noise takes that one.
        noise_scale: `(...)`, as tuned or as given.
        score: `(...)`, the criterion at the optimum. Lower is better.
        status: `(...)`, the worse of the search's `Status` and the fit's, as int32.
        at_edge: `(...)`, whether an end of the range that was searched is as good as any point.
        fit: What `fit` gives with this `prior` and `noise_scale`.
        scales: `(..., k)`, the factors of a search over a grid; None for any other.
        scores: `(..., k)`, the criterion at each, or NaN where that point failed.
    """

    prior: Prior
    noise_scale: Array
    score: Array
    status: Array
    at_edge: Array
    fit: Fit
    scales: Array | None = None
    scores: Array | None = None

    def _estimates(self) -> tuple[str, Array]:
        return "fit.coef", self.fit.coef

    def _remembering(self, labels: Sequence[Axis], causes: dict[Status, str | None]) -> Self:
        labelled(self.fit, labels)
        labelled(self.prior, features_of(labels))
        return super()._remembering((), causes)

    def _details(self) -> list[str]:
        return [f"Optima at the edge of the search: {gathered(self.at_edge).sum()}."]

    def _listing(self) -> list[str]:
        return self.fit._listing()

    def __repr__(self) -> str:
        if not (_has_values(self.status) and _has_values(self.at_edge)):
            return f"Tuned(score={self.score!r}, status={self.status!r})"
        status = np.asarray(self.status)
        parts = [type(self.prior).__name__, f"score={self.score.dtype}{list(self.score.shape)}"]
        parts += [f"{n} {s.name}" for s in Status if (n := np.count_nonzero(status == s))]
        return f"Tuned({', '.join(parts)}, {np.count_nonzero(self.at_edge)} at_edge)"
