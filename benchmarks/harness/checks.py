"""A check judges a solver's answer without using jaxmap."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Verdict(NamedTuple):
    right: bool
    note: str


Check = Callable[[Any], Verdict]


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def matches(
    reference: Callable[[int], ArrayLike],
    tolerance: float = 1e-3,
    *,
    floor: float = 1e-30,
    sample: int = 64,
) -> Check:
    """Check `answer[k]` against `reference(k)`, for a sample of the datasets.

    An error is relative to the reference's largest value, or to `floor` if that is larger. Where
    the reference is NaN, the answer must be NaN too.
    """
    expected = cache(lambda k: np.ravel(reference(k)))

    def check(answer: ArrayLike) -> Verdict:
        values = np.asarray(answer, np.float64)
        chosen = spread(len(values), sample)
        found, exact = values[chosen], np.array([expected(k) for k in chosen.tolist()])
        if found.size != exact.size:
            return Verdict(False, f"{found[0].size} values a dataset, not {exact[0].size}")
        found = found.reshape(exact.shape)
        differences = np.where(np.isnan(found) & np.isnan(exact), 0, np.abs(found - exact))
        error = np.max(differences.max(1) / np.fmax(np.abs(exact).max(1), floor))
        return Verdict(bool(error <= tolerance), f"error {error:.0e}{unanswered(values)}")

    return check


def unanswered(answer: np.ndarray) -> str:
    """A remark on the datasets that hold a NaN, which a sample may have missed."""
    count = np.isnan(answer).reshape(len(answer), -1).any(1).sum()
    return f", {count:,} with no answer" if count else ""
