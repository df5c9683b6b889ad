"""Categorical features as columns, and the levels of them that a dataset lacks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmap._model.named_contrasts import by_position
from jaxmap._model.times import SPELT_NUMBER

MOST_LEVELS = 999
_CODE = re.compile(r"-?\d+")
_NO_VALUE = re.compile(r"(?i)\W*(n[./]?a|nan|null|none|missing|#.*)?\W*")


def check_text(name: str, levels: Sequence[Any]) -> None:
    """Raise if text is mostly numbers that a reader failed to parse. Plain digits may be codes."""
    texts = [str(level) for level in levels]
    blanks = [x for x in texts if _NO_VALUE.fullmatch(x)]
    numbers = [x for x in texts if SPELT_NUMBER.fullmatch(x)]
    odd = [x for x in numbers if not _CODE.fullmatch(x)] + blanks
    if odd and len(numbers) > (len(texts) - len(blanks)) / 2:
        others = blanks + [x for x in texts if not SPELT_NUMBER.fullmatch(x)]
        shown = ", ".join(map(repr, dict.fromkeys([*others[:1], *odd[:1], numbers[-1]])))
        raise ValueError(
            f"{name} is text, but seems to hold numbers, such as {shown}. Convert it, or read the "
            "file with its decimal mark, its thousands separator and its mark for a missing value. "
            "If a feature's values are levels, give it a categorical dtype."
        )


class Category(NamedTuple):
    """A feature's levels. Without a column of its own, the first is the reference."""

    name: Any
    levels: tuple[str, ...]
    start: int  # its first column
    has_reference: bool

    @property
    def labels(self) -> list[str]:
        """The names of the category's columns."""
        return [f"{self.name}[{level}]" for level in self.levels[self.has_reference :]]

    @property
    def columns(self) -> slice:
        """The places of the category's columns in X."""
        return slice(self.start, self.start + len(self.labels))


class Columns(NamedTuple):
    """The columns that some features make."""

    labels: list[Any]
    owners: list[int]  # each one's feature
    categories: tuple[Category, ...]

    @staticmethod
    def of(features: Mapping[Any, Sequence[Any] | None], fit_intercept: bool) -> "Columns":
        """From the levels of each feature, or None for numbers.

        Without an intercept the first category takes its place, and so keeps all its levels.
        """
        labels: list[Any] = []
        owners: list[int] = []
        categories: list[Category] = []
        for k, (name, levels) in enumerate(features.items()):
            if levels is not None:
                if len(levels) > MOST_LEVELS:
                    raise ValueError(
                        f"{name!r} has {len(levels):,} levels, but a feature may have at most "
                        f"{MOST_LEVELS}. Fit a group for each, or make it a RandomEffect's groups."
                    )
                has_reference = bool(fit_intercept or categories)
                categories.append(
                    Category(name, tuple(map(str, levels)), len(labels), has_reference)
                )
            own = [name] if levels is None else categories[-1].labels
            labels, owners = labels + own, owners + [k] * len(own)
        if not labels:
            raise ValueError("The features make no column. A category needs two levels or more.")
        return Columns(labels, owners, tuple(x for x in categories if x.labels))

    def joint(self, names: Any) -> list[dict] | None:
        """The contrasts of an F test, in which a category's name stands for all its columns."""
        if names is None:
            return None
        wholes = {x.name: x.labels for x in self.categories}
        names = [names] if isinstance(names, str | dict) else list(names)
        parts = [
            x
            for name in names
            for x in ([name] if isinstance(name, dict) else wholes.get(name, [name]))
        ]
        if not parts:
            raise ValueError("f_test names no feature.")
        return by_position(parts, self.labels, len(self.labels))


class Lacking(NamedTuple):
    """For each dataset, what its rows leave undefined. The last of `unknown` is the intercept."""

    unknown: np.ndarray
    pinned: np.ndarray  # flat coefficients to hold, so that they spoil no others


def lacking(
    categories: Sequence[Category], X: np.ndarray, weights: np.ndarray, flat: np.ndarray
) -> Lacking:
    """With no row of its reference, a flat category has only its differences settled."""
    present, p = (weights > 0).astype(np.float32), X.shape[-1]
    batch = np.broadcast_shapes(X.shape[:-2], weights.shape[:-1], flat.shape[:-1])
    unknown, pinned = np.zeros((*batch, p + 1), bool), np.zeros((*batch, p), bool)
    flat = np.broadcast_to(flat, pinned.shape)
    baseline = slice(p, None) if categories[0].has_reference else categories[0].columns
    for category in categories:
        own = category.columns
        counts = (present[..., None, :] @ (X[..., own] == 1))[..., 0, :]
        unknown[..., own] |= counts == 0
        pinned[..., own] = (counts == 0) & flat[..., own]
        if category.has_reference:
            adrift = ((counts.sum(-1) == present.sum(-1)) & flat[..., own].all(-1))[..., None]
            pinned[..., own] |= adrift & (np.cumsum(counts > 0, -1) == 1) & (counts > 0)
            unknown[..., own] |= adrift
            unknown[..., baseline] |= adrift
    return Lacking(unknown, pinned)
