"""Windows over the series of a table: the rows that each holds, and batches that answer for them.

All the series lie end to end, each in time order, and a position counts along them.
"""

import math
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from jaxmap._labelled.columns import Groups
from jaxmap._model.time_steps import ABSENT
from jaxmap._streaming.windows import OLDEST_AGE

_UNITS = {"w": "W", "d": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_UNITS |= {"week": "W", "day": "D", "hour": "h", "minute": "m", "second": "s"}
_TERM = r"\s*(\d+\.?\d*)?\s*([a-z]+)"
# Windows that need their own rows are gathered until they have about this many numbers.
_ENTRIES_AT_ONCE = 2**22


def _nanoseconds(unit: Any) -> int:
    step: Any = np.datetime_data(unit)
    return int(np.timedelta64(step[1], step[0]) // np.timedelta64(1, "ns"))


def duration(option: str, given: Any) -> float | None:
    """In nanoseconds, which may exceed an int64; or None if it is no duration, and counts rows."""
    length: Any
    if isinstance(given, timedelta):
        given = (
            given.to_timedelta64() if hasattr(given, "to_timedelta64") else np.timedelta64(given)
        )
    if isinstance(given, np.timedelta64):
        length = int(given.astype(np.int64)) * _nanoseconds(given.dtype)
    elif isinstance(given, str):
        # To pandas, "MS" is the start of a month, and only "ms" is a millisecond.
        is_spelt = re.fullmatch(f"({_TERM})+", given.lower()) and not re.search("M[Ss]", given)
        terms = re.findall(_TERM, given.lower()) if is_spelt else []
        units = [
            _UNITS.get(unit, _UNITS.get(unit[:-1]) if len(unit) > 3 else None) for _, unit in terms
        ]
        if not terms or None in units:
            raise ValueError(
                f"{option} is {given!r}, but a duration is written as '365D', '12h' or '1h30min'. "
                "Months and years have no fixed length."
            )
        sizes: list[Any] = [float(x) if "." in x else int(x or 1) for x, _ in terms]
        length = sum(x * _nanoseconds(f"m8[{unit}]") for x, unit in zip(sizes, units, strict=True))
    else:
        return None
    if length <= 0:
        raise ValueError(f"{option} must be a positive duration, but is {given!r}.")
    return length


class Spans(NamedTuple):
    """For each position, the first and the last that its window holds."""

    first: np.ndarray
    last: np.ndarray
    age: np.ndarray | None = None  # as in `Data`

    def moved_to(self, places: np.ndarray, count: int) -> "Spans":
        """Move the windows' rows to these places in a series of `count` positions."""
        first, last = np.arange(count), np.arange(count)
        first[places], last[places] = places[self.first], places[self.last]
        return Spans(
            first, last, None if self.age is None else np.bincount(places, self.age, count)
        )


def _ticks(option: str, times: np.ndarray | None) -> tuple[np.ndarray, int]:
    """The times as whole numbers from the earliest, and their unit in nanoseconds."""
    if times is None or times.dtype.kind not in "Mm":
        raise ValueError(f"{option} is a duration, so time must name a column of dates or times.")
    if np.datetime_data(times.dtype)[0] in "YM":
        times = times.astype("M8[D]")
    ticks = times.astype(np.int64)
    return (ticks - ticks.min(initial=2**63 - 1)).astype(np.uint64), _nanoseconds(times.dtype)


def spans_of(
    series: Groups, times: np.ndarray | None, whole_instants: bool, window: Any, halflife: Any
) -> Spans:
    """Windows of a number of rows or of a duration, or ones that decay by either."""
    option, size = ("halflife", halflife) if window is None else ("window", window)
    positions, length = np.arange(len(series.order)), duration(option, size)
    members = series.members
    starts = (np.cumsum(series.lengths) - series.lengths)[members]
    opens = np.ones(len(positions) + 1, bool)  # whether each begins an instant
    if times is not None and (whole_instants or length is not None):
        opens[1:-1] = (times[1:] != times[:-1]) | (starts == positions)[1:]
    edges, instants = np.flatnonzero(opens), np.cumsum(opens[:-1]) - 1
    last = edges[instants + 1] - 1
    if length is None and halflife is None:
        return Spans(edges[instants[np.maximum(last - (min(size, len(last)) - 1), starts)]], last)
    if length is None:
        return Spans(starts, last, np.where(opens[:-1], last + 1 - positions, 0) / float(size))
    ticks, unit = _ticks(option, times)
    if halflife is not None:
        gaps = np.where(starts == positions, 0, ticks - np.roll(ticks, 1))
        return Spans(starts, last, gaps * (unit / length))
    distinct, ranks = np.unique(ticks, return_inverse=True)
    reach = np.uint64(min(int(-(-length // unit)) - 1, 2**64 - 1))
    earliest = np.searchsorted(distinct, np.maximum(distinct, reach) - reach)[ranks]
    return Spans(
        np.searchsorted(members * len(distinct) + ranks, members * len(distinct) + earliest), last
    )


class Batch(NamedTuple):
    """Datasets of some positions, with `ABSENT` in the gaps; and which answer is for which."""

    positions: np.ndarray
    members: np.ndarray  # each dataset's series
    taken: Any  # an index into the answers
    places: np.ndarray  # for a window its last position, and for a group its number
    window: int | None = None  # if it is to be rolled over each dataset


def whole_series(
    series: Groups, window: int | None = None, members: np.ndarray | None = None
) -> Iterator[Batch]:
    """A dataset for each series, or for these."""
    starts = np.cumsum(series.lengths) - series.lengths
    for own in series.buckets() if members is None else [members]:
        positions = _runs(starts[own], series.lengths[own], series.lengths[own].max(initial=1))
        real = positions != ABSENT
        yield (
            Batch(positions, own, real, positions[real], window)
            if window
            else Batch(positions, own, ..., own)
        )


def _runs(first: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    steps = np.arange(width)
    return np.where(steps < lengths[:, None], first[:, None] + steps, ABSENT)


def _members(series: Groups, positions: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.cumsum(series.lengths), positions, "right")


def each_window(
    series: Groups, spans: Spans, ends: np.ndarray, entries: Callable[[int], int]
) -> Iterator[Batch]:
    """A dataset for each window that ends at one of these positions.

    `entries` says how many numbers a dataset of some length takes.
    """
    first = spans.first[ends]
    if spans.age is not None:
        ages = np.cumsum(np.minimum(spans.age, 2 * OLDEST_AGE))
        first = np.maximum(first, np.searchsorted(ages, ages[ends] - OLDEST_AGE))
    lengths = ends + 1 - first
    for bucket in Groups(lengths, ends).buckets():
        width = lengths[bucket].max(initial=1)
        parts = min(math.ceil(len(bucket) * entries(width) / _ENTRIES_AT_ONCE), len(bucket))
        for part in np.array_split(bucket, parts or 1):
            positions = _runs(first[part], lengths[part], width)
            yield Batch(positions, _members(series, ends[part]), ..., ends[part])


def as_even_windows(series: Groups, first: np.ndarray) -> Iterator[Batch]:
    """Windows of uneven lengths, as ones of a fixed length over datasets with gaps.

    The windows of a block all hold its first row. Its dataset has the earlier rows in one half and
    its own in the other, so placed that an earlier row is one half behind the first that lacks it.
    """
    count, starts = len(first), [0]
    following = np.searchsorted(first, np.arange(count), "right").tolist()
    while starts[-1] < count:
        starts.append(following[starts[-1]])
    begins, ends = np.array(starts[:-1]), np.array(starts[1:]) - 1
    heads, tails = (
        np.repeat(np.arange(len(begins)), x) for x in (ends + 1 - begins, begins - first[begins])
    )
    slots = np.cumsum(np.maximum(np.diff(first, prepend=0), 1))
    slots -= slots[begins][heads]
    earlier = np.arange(len(tails)) - np.searchsorted(tails, tails) + first[begins][tails]
    leaving = np.minimum(np.searchsorted(first, earlier, "right"), ends[tails])
    earlier_slots = slots[leaving] + 1 + earlier - first[leaving]
    halves = slots[ends] + 1 + begins - first[ends]
    for bucket in Groups(halves, begins).buckets():
        half, numbers = int(halves[bucket].max()), np.full(len(begins), -1)
        numbers[bucket] = np.arange(len(bucket))
        positions = np.full((len(bucket), 2 * half), ABSENT)
        own, behind = np.flatnonzero(numbers[heads] >= 0), numbers[tails] >= 0
        positions[taken := (numbers[heads[own]], half + slots[own])] = own
        positions[numbers[tails[behind]], earlier_slots[behind]] = earlier[behind]
        yield Batch(positions, _members(series, begins[bucket]), taken, own, half)
