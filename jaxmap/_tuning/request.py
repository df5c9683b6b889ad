"""A call of `path` or `tune`, as a `Problem` with factors and fold labels."""

from typing import NamedTuple

from jax import Array

from jaxmap._batching.stages import batch_shape
from jaxmap._data.problem import Options, Problem
from jaxmap._model.priors.base import Family


class Settings(NamedTuple):
    """The choices that are fixed at compile time."""

    options: Options
    family: Family
    maybe_flat: bool  # False if it is known that every coefficient has a Laplace penalty
    criterion: str = ""
    tunes_noise: bool = False
    per_feature: bool = False
    folds: int = 0


class Posed(NamedTuple):
    """All arrays of a call, each with the same number of batch axes."""

    problem: Problem
    scales: Array | None
    labels: Array | None

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape to which the batch axes broadcast."""
        return batch_shape(self, self.problem.rank)
