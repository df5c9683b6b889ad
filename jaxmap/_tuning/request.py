"""The settings of a call of `tune`, and their checks."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmap._model import combinations
from jaxmap._model.arrays import group_labels, is_concrete, whole_number
from jaxmap._model.model import Model
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._tuning.folds import as_labels
from jaxmap._tuning.grids import check_scalable

DEFAULT_FOLDS = 5


class Settings(NamedTuple):
    """The choices that are fixed at compile time."""

    criterion: str
    tunes_noise: bool
    per_feature: bool = False
    folds: int = 0
    groups: tuple[int, ...] = ()
    largest_fold: int = 0  # no fold of the given labels has more rows; 0 if that is not known
    within_one_error: bool = False  # for "cv_1se", whose criterion is "cv"
    maybe_flat: bool = False  # whether some coefficient may have no Laplace penalty

    @property
    def finds_scales(self) -> bool:
        """Whether the search gives each feature's scale, and not one factor."""
        return self.per_feature or bool(self.groups)


class Candidates(NamedTuple):
    """The `extra` of a search's problem: any factors to choose among, and any fold labels."""

    scales: Array | None
    labels: Array | None


def checked_settings(
    model: Model,
    criterion: str | None = None,
    scales: Any = None,
    folds: Any = DEFAULT_FOLDS,
    per_feature: bool = False,
    groups: Any = None,
) -> Settings:
    """The settings for these options of `tune`."""
    check_scalable(prior := model.prior)
    if per_feature and groups is not None:
        raise ValueError("Give per_feature=True or groups, but not both.")
    within_one_error = criterion == "cv_1se"
    criterion = "cv" if within_one_error else criterion
    option = "per_feature=True" if per_feature else "" if groups is None else "groups"
    features = {
        combinations.MANY_SCALES: option,
        combinations.GRID: scales is not None,
        combinations.ONE_ERROR: within_one_error,
        combinations.NOT_CV: criterion not in (None, "cv"),
    }
    model.check_combination([feature for feature, has in features.items() if has], option)
    if criterion is None:
        criterion = prior._criteria[0] if model.likelihood is None else "cv"
    if criterion not in prior._criteria:
        raise ValueError(
            f"For a {type(prior).__name__} prior, criterion must be one of "
            f"{(*prior._criteria, 'cv_1se')}, not {criterion!r}."
        )
    criteria = ("evidence",) if per_feature else ("evidence", "cv")
    if option and not (isinstance(prior, Gaussian) and criterion in criteria):
        raise ValueError(
            f"{option} needs a Gaussian prior and criterion {' or '.join(map(repr, criteria))}, "
            f"but got a {type(prior).__name__} prior and {criterion!r}."
        )
    tunes_noise = model.noise.unknown is not None and model.likelihood is None
    settings = Settings(
        criterion, tunes_noise, bool(per_feature), within_one_error=within_one_error
    )
    return _with_folds(
        settings._replace(groups=() if groups is None else group_labels(groups)), folds
    )


def _with_folds(settings: Settings, folds: Any) -> Settings:
    if settings.criterion != "cv":
        if not (isinstance(folds, int) and folds == DEFAULT_FOLDS):
            raise ValueError(
                f"folds has no part in criterion {settings.criterion!r}. Pass criterion='cv' to "
                "use it."
            )
        return settings
    if not np.ndim(folds):
        return settings._replace(folds=whole_number("folds", folds, 2))
    if not settings.groups:
        if np.ndim(folds) > 1 or isinstance(folds, Array):
            return settings
        labels = as_labels(folds)
        largest = int(np.bincount(labels[labels >= 0]).max(initial=1))
        # As a power of two, it lets similar labels share a program.
        return settings._replace(largest_fold=1 << (largest - 1).bit_length())
    # The number and the sizes of the folds fix those of this search's program.
    if not is_concrete(folds):
        raise TypeError("With groups, fold labels are fixed at compile time: close over them.")
    count = max(int((labels := as_labels(folds)).max(initial=0)) + 1, 1)
    largest = max(int((labels == fold).sum(-1).max(initial=1)) for fold in range(count))
    return settings._replace(folds=count, largest_fold=largest)
