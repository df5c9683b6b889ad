"""Find the times of some rows among the indexes and columns that come with them.

Whatever might be those times is followed, or agrees with what is, or is named in an error.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmap._model.times import PROBED, as_times

# Numbers are times under one of these names.
_NAMES = re.compile("time|timestamp|date|datetime|year")
# Under a name with one of these words they might be, but might as well be a season or a delay.
_WORDS = re.compile(
    rf"(?<![a-z])(?:t|ts|unix|epoch|period|quarter|month|week|day|hour|{_NAMES.pattern})s?(?![a-z])"
)
# Under any name, so might years; and from this size up, a spreadsheet's days, 201231 or Unix times.
_YEARS, _LEAST_STAMP = (1800, 2200), 15_000
# But prices are as large, so such numbers count only if they fall this often and never rise.
_CONVINCING_FALLS = 12


class Labels(NamedTuple):
    """An index, one of its levels, a column or a coordinate."""

    title: str  # for messages
    name: Hashable
    values: Any  # which an array of positions can index
    is_index: bool = False

    @property
    def words(self) -> str:
        """The labels' name in lower case, with a space at each hump."""
        return re.sub("(?<=[a-z])(?=[A-Z])", " ", str(self.name)).strip().lower()

    @property
    def is_named(self) -> bool:
        """Whether its name says that it holds the times."""
        return bool(_NAMES.fullmatch(self.words.replace(" ", "")))


class Clock(NamedTuple):
    """Labels that might be the times of the rows."""

    labels: Labels
    times: np.ndarray
    error: ValueError | None = None  # with one, the times only say which rows are alike

    @property
    def is_dated(self) -> bool:
        """Whether its values say that it holds times."""
        kinds = "Mm" if self.labels.is_index else "M"
        return self.error is not None or self.times.dtype.kind in kinds

    def moves(self, members: np.ndarray, order: Any = ...) -> tuple[np.ndarray, np.ndarray]:
        """The group of each rise and of each fall, for the rows in this order that have a time."""
        times = self.times[order]
        times, members = times[known := times == times], members[known]
        before, after, inside = times[:-1], times[1:], members[1:] == members[:-1]
        return members[1:][inside & (after > before)], members[1:][inside & (after < before)]


def index_labels(index: Any, owner: str = "") -> list[Labels]:
    """Each level of a pandas index."""
    return [
        Labels(f"{f'level {k} of ' * (index.nlevels > 1)}the index{owner}", name, values, True)
        for k, name in enumerate(index.names)
        for values in [index.get_level_values(k)]
    ]


def clock_among(
    option: str, candidates: Iterable[Labels], rows: np.ndarray, members: np.ndarray
) -> Clock | None:
    """The times of these rows, which lie group after group, for an option that follows time."""
    found = (_read(labels, rows) for labels in candidates if _might_be_times(labels))
    known = _with_parts_joined([x for x in found if x is not None])
    moving = [(x, n) for x in known if (n := sum(map(len, x.moves(members))))]

    def precedence(entry: tuple[Clock, int]) -> tuple:
        # The finest decides, since a year in order says nothing of its days.
        clock, changes = entry
        is_index, is_named = clock.labels.is_index, clock.labels.is_named
        return clock.is_dated, is_index, changes, is_named, clock.error is None

    clocks = [x for x, _ in sorted(moving, key=precedence, reverse=True)]
    chosen = next((x for x in clocks if x.is_dated or x.labels.is_named), None)
    if chosen is not None and chosen.error is not None:
        raise chosen.error
    others = [x for x in clocks if x is not chosen and x.error is None]
    if others and (rival := _rival(chosen, others, members)):
        beside = "" if chosen is None else f" than {chosen.labels.title} does"
        raise ValueError(
            f"{option} follows time, and {rival.labels.title} might be the times, but it puts the "
            f"rows in another order{beside}. In a table, name the times in time. Otherwise sort "
            "by them, and drop or rename whatever only looks like them."
        )
    return chosen


def _might_be_times(labels: Labels) -> bool:
    """Judge by a sample, since most columns are no times and are slow to read in full."""
    count = len(labels.values)
    sample = labels.values[np.arange(0, count, count // PROBED + 1)]
    try:
        times = as_times(labels.title, sample, is_named=labels.is_named)
    except ValueError:
        return True
    if times is None:
        return False
    if times.dtype.kind in "Mm" or labels.is_named or _WORDS.search(labels.words):
        return True
    known = times[times == times]
    return bool(np.all(known >= _LEAST_STAMP) or np.all((known > _YEARS[0]) & (known < _YEARS[1])))


def _read(labels: Labels, rows: np.ndarray) -> Clock | None:
    try:
        times = as_times(labels.title, labels.values, is_named=labels.is_named)
    except ValueError as error:
        text = np.asarray(labels.values).astype(str)
        return Clock(labels, np.unique(text, return_inverse=True)[1][rows], error)
    return None if times is None else Clock(labels, times[rows])


def _with_parts_joined(clocks: list[Clock]) -> list[Clock]:
    """Put one clock of dates in the place of a year, with its quarter or its month and day."""
    parts = {x.labels.words: x for x in clocks if x.times.dtype.kind in "if"}
    finer = ["quarter"] if "month" not in parts else ["month", "day"]
    used = [parts[name] for name in ("year", *finer) if name in parts]
    if "year" not in parts or finer[0] not in parts:
        return clocks
    year, part, day = [x.times.astype(float) for x in used] + [1] * (3 - len(used))
    month = part if finer[0] == "month" else 3 * part
    dates = as_times("", 10**4 * year + 100 * month + day)
    if dates is None or dates.dtype.kind != "M":
        return clocks
    title = f"the date in {' and '.join(x.labels.title for x in used)}"
    joined = Clock(Labels(title, "year", dates, used[0].labels.is_index), dates)
    others = [x for x in clocks if not any(x is one for one in used)]
    # Whole dates say more than their parts do.
    return clocks if any(x.is_dated for x in others) else [*others, joined]


def _rival(chosen: Clock | None, others: list[Clock], members: np.ndarray) -> Clock | None:
    """Another clock that would run backwards, with the rows in the chosen one's order."""
    order, instants, is_declared = np.arange(len(members)), members, False
    if chosen is not None:
        times = chosen.times[order := np.lexsort((chosen.times, members))]
        instants = np.cumsum(np.r_[0, (times[1:] != times[:-1]) | (members[1:] != members[:-1])])
        is_declared = chosen.labels.is_index or chosen.labels.is_named
    for other in others:
        # Most have a say only among the rows that the chosen one leaves in no order.
        among = members if other.is_dated and not is_declared else instants
        rises, falls = other.moves(among, order)
        if not len(falls):
            continue
        is_likely = other.times.dtype.kind == "m" or _WORDS.search(other.labels.words)
        only_falls = not len(rises) and (is_likely or len(falls) >= _CONVINCING_FALLS)
        if other.is_dated or other.labels.is_named or only_falls:
            return other
        # A season comes round again, and a time does not.
        once = sum(map(len, other.moves(among, order[np.lexsort((other.times[order], among))])))
        if _WORDS.fullmatch(other.labels.words) and once == np.sum(among[1:] == among[:-1]):
            return other
    return None


def repeated_times(option: str, title: str) -> ValueError:
    """The error for an option that needs one series, where two rows have the same time."""
    pooled = "Sandwich(clusters=...)" if option == "lags" else "RandomEffect(groups=...)"
    return ValueError(
        f"{option} needs one series, with one row for each time, but {title} repeats some. To fit "
        "several series apart, name their key in by, in a table, or give them a dimension. To fit "
        f"them together, give that key to {pooled} in place of {option}. If the rows are one "
        "series, give them finer times, such as a column of dates."
    )
