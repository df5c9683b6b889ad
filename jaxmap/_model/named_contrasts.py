"""Contrasts that name the features, or the intercept, in place of listing every weight."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from jaxmap._model.arrays import as_array
from jaxmap._model.fields import FEATURES, Argument
from jaxmap._model.labels import Axis, agreed_labels, features_of, listed

INTERCEPT, CONTRASTS = "intercept", "contrasts"


def is_named(contrast: Any) -> bool:
    """Whether it is a name, a dict of names and weights, or a list of those."""
    parts = contrast if isinstance(contrast, list | tuple) else [contrast]
    return any(isinstance(part, str | Mapping) for part in parts)


def by_position(contrast: Any, names: Sequence[Any], p: int) -> Any:
    """A named contrast as dicts whose keys are positions, or `INTERCEPT`."""
    if isinstance(contrast, list | tuple):
        return [by_position(part, names, p) for part in contrast]
    labels = list(map(str, names))

    def position(name: Any) -> int | str:
        if labels.count(str(name)) == 1:
            return labels.index(str(name))
        is_position = isinstance(name, Integral) and 0 <= int(name) < p
        if str(name) not in labels and (is_position or name == INTERCEPT):
            return name
        has = f"has the features {listed(labels)}" if labels else "has no labels, so use positions"
        raise ValueError(f"A contrast names {name!r}, which is not one column of X. That {has}.")

    weights = contrast if isinstance(contrast, Mapping) else {contrast: 1.0}
    return {position(name): weight for name, weight in weights.items()}


def contrast_array(given: Any, labels: Sequence[Axis], p: int, has_intercept: bool) -> Any:
    """Any contrast as an array, which has one more weight, last, if it names the intercept."""
    if not is_named(given):
        agreed_labels(Argument("contrast", given, (CONTRASTS, FEATURES)), earlier=labels)
        contrasts = as_array("contrast", given)
        if np.shape(contrasts)[-1:] != (p,) or 0 in np.shape(contrasts)[-2:]:
            raise ValueError(
                f"A contrast has one weight for each of the {p} coefficients, and none for the "
                f"intercept, so it has shape ({p},) or (..., m, {p}), not {np.shape(contrasts)}. "
                "A dict may name the intercept, as in {'intercept': 1, 0: 2}."
            )
        return contrasts
    found = by_position(given, next((list(x.labels) for x in features_of(labels)), []), p)
    rows = found if isinstance(found, list) else [found]
    if (names_intercept := any(INTERCEPT in row for row in rows)) and not has_intercept:
        raise ValueError("A contrast names the intercept, but there is none: set fit_intercept.")
    keys = [*range(p), *[INTERCEPT] * names_intercept]
    contrasts = np.array([[row.get(key, 0) for key in keys] for row in rows], float)
    return contrasts if rows is found else contrasts[0]


def _in_words(contrast: Any) -> str:
    weights = contrast if isinstance(contrast, Mapping) else {contrast: 1}
    terms = (
        f"{'-' if x < 0 else '+'} {f'{abs(x):g}*' * bool(abs(x) != 1)}{name}"
        for name, x in weights.items()
    )
    return " ".join(terms).removeprefix("+ ")


def labels_of_tests(contrasts: Any, labels: Sequence[Axis]) -> list[Axis]:
    """The labels of the tests of these contrasts, or for None of each coefficient."""
    if contrasts is None:
        return list(labels)
    names = contrasts.index if hasattr(contrasts, "iloc") and contrasts.ndim == 2 else None
    if isinstance(contrasts, list | tuple) and is_named(contrasts):
        names = list(map(_in_words, contrasts))
    own = [] if names is None else [Axis("contrast", CONTRASTS, None, names)]
    return [axis for axis in labels if axis.role != FEATURES] + own
