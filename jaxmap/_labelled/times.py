"""Read labels as times, and give each step of time a row."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

ABSENT = -1  # in a list of rows, a step of time that has none

_DATE = re.compile(r"(\d{1,4})[-/.](\d\d?)(?:[-/.](\d{1,4}))?([ T].*)?")
# Where the year, the month and the day may stand in it.
_DATE_ORDERS = (0, 1, 2), (2, 0, 1), (2, 1, 0)
# Gaps up to this many times the shortest are one step, as months of 28 and of 31 days are.
_ONE_STEP = 1.75
# A longer gap may miss a whole number of steps by this much, and by this much more for each.
_SLACK, _SLACK_PER_STEP = 0.25, 0.02
# Absent rows may make the data this many times as long, or this long.
_ALLOWED_GROWTH, _ALWAYS_ALLOWED_ROWS = 20, 1000
_DAYLIGHT_SAVING = 0.05  # of a day


def as_times(labels: Any) -> np.ndarray | None:
    """The labels as dates, durations or numbers; or None if they are none of those."""
    if getattr(labels, "nlevels", 1) > 1:
        return None
    labels = getattr(labels, "array", labels)
    if hasattr(labels, "to_timestamp"):
        labels = labels.to_timestamp()
    if getattr(labels, "tz", None) is not None:
        labels = labels.tz_convert(None)
    values = np.asarray(labels)
    if values.dtype.kind in "iu":
        return _from_digits(values.astype(np.int64))
    if values.dtype.kind in "Mmf":
        return values
    if values.size and hasattr(values[0], "calendar"):  # cftime's dates, which NumPy lacks
        return (values - values[0]).astype("timedelta64[us]")
    seen: dict[Any, int] = {}
    places = [seen.setdefault(x, len(seen)) if isinstance(x, str | date) else -1 for x in values]
    readings = []
    for order in _DATE_ORDERS if seen else ():
        with suppress(ValueError):
            readings.append(np.array([*(_moment(x, order) for x in seen), None], "M8[us]"))
    # Where day and month could be swapped, the evener reading is the right one.
    return min(readings, key=_unevenness)[places] if readings else None


def _moment(label: str | date, order: tuple[int, ...]) -> date | None:
    """A date that NumPy takes, or a ValueError for text that is none in this order."""
    if not label or label != label:
        return None
    if isinstance(label, str):
        if not (parts := _DATE.fullmatch(label)) or ("." in label and not parts[3]):
            raise ValueError(label)
        year, month, day = (parts[k + 1] or "1" for k in order)
        label = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{parts[4] or ''}")
    if isinstance(label, datetime) and label.tzinfo is not None:
        return label.astimezone(UTC).replace(tzinfo=None)
    return label


def _unevenness(dates: np.ndarray) -> float:
    gaps = np.diff(np.unique(dates[~np.isnat(dates)])).astype(np.float64)
    return gaps.max() / gaps.min() if len(gaps) else 1.0


def _from_digits(numbers: np.ndarray) -> np.ndarray:
    """Dates, if these are all such as 202012 or 20201231, which jump at the end of a year."""
    for months, days in (numbers, np.ones_like(numbers)), np.divmod(numbers, 100):
        year, month = np.divmod(months, 100)
        if np.all((abs(year - 2000) < 200) & (month >= 1) & (month <= 12) & (abs(days - 16) < 16)):
            return ((year - 1970) * 12 + month - 1).astype("M8[M]") + (days - 1).astype("m8[D]")
    return numbers


def with_absent_rows(
    name: str, times: np.ndarray, rows: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of some series with `ABSENT` for each step that they skip, and their new lengths.

    The series, of these lengths, come one after another, and the times rise within each.
    """
    ends, steps = np.cumsum(lengths) - 1, np.ones(len(rows))
    inside = np.delete(np.arange(len(rows)), ends - lengths + 1)
    if not len(inside):
        return rows, lengths
    times = _without_weekends(times, inside)
    gaps = (times[inside] - times[inside - 1]).astype(np.float64)
    single = gaps < _ONE_STEP * gaps.min()
    counted = np.where(single, 1, gaps / gaps[single].mean())
    steps[inside] = whole = np.round(counted)
    is_uneven = (abs(counted - whole) > _SLACK + _SLACK_PER_STEP * whole).any()
    if is_uneven or steps.sum() > max(_ALLOWED_GROWTH * len(rows), _ALWAYS_ALLOWED_ROWS):
        raise ValueError(
            f"autocorrelation needs even steps of time, most of them present, but {name} has gaps "
            f"of up to {gaps.max() / gaps.min():.3g} times its shortest. Resample the data; or, to "
            f"count each row as one step, sort the rows and drop {name}."
        )
    places = np.cumsum(steps).astype(np.int64) - 1
    spaced = np.full(places[-1] + 1, ABSENT)
    spaced[places] = rows
    return spaced, np.diff(places[ends], prepend=-1)


def _without_weekends(times: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """A count of working days, if these are days from a week of five."""
    if times.dtype.kind != "M":
        return times
    elapsed = (times - times[0]) / np.timedelta64(1, "D")
    weeks, days = np.divmod(np.round(elapsed).astype(np.int64), 7)
    off = np.bincount(days, minlength=7) == 0
    has_weekend = off.sum() == 2 and (off & np.roll(off, 1)).any()
    is_daily = abs((elapsed[inside] - elapsed[inside - 1]).min() - 1) < _DAYLIGHT_SAVING
    return 5 * weeks + np.cumsum(~off)[days] if has_weekend and is_daily else times
