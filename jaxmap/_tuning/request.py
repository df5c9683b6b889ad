"""What a call of `path` or `tune` asks for, beside its `Problem`."""

from typing import NamedTuple

from jax import Array


class Settings(NamedTuple):
    """The choices that are fixed at compile time."""

    maybe_flat: bool  # False if it is known that every coefficient has a Laplace penalty
    criterion: str = ""
    tunes_noise: bool = False
    per_feature: bool = False
    folds: int = 0
    groups: tuple[int, ...] = ()
    largest_fold: int = 0  # of the labels that were given with groups

    @property
    def finds_scales(self) -> bool:
        """Whether the search gives each feature's scale, and not one factor."""
        return self.per_feature or bool(self.groups)


class Given(NamedTuple):
    """The `extra` of such a problem."""

    scales: Array | None
    labels: Array | None
