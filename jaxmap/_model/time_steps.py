"""Count the steps of time between rows, so that a step which a series skips can be an absent row.

Each series has its own calendar, which no other's times affect.
"""

from typing import NamedTuple

import numpy as np

from jaxmap._model.caller import warn_caller
from jaxmap._model.status import ConvergenceWarning

ABSENT = -1  # in a list of rows, a step of time that has none

# Whole gaps are counted exactly if the shortest is under this many times their common divisor.
_FEW_UNITS = 5
# Otherwise gaps up to this many times the shortest are one step, as 8, 10 and 11 days are.
_ONE_STEP = 1.75
# A longer gap may miss a whole number of steps by this much, and by this much more for each.
_SLACK, _SLACK_PER_STEP = 0.25, 0.02
# Absent rows may make a series this many times as long, or this long.
_ALLOWED_GROWTH, _ALWAYS_ALLOWED_ROWS = 20, 1000
# In days: the mean month; and how far a gap may be from whole months, and from whole days.
_MONTH, _MONTH_SLACK, _DAYLIGHT_SAVING = 365.2425 / 12, 5, 0.05
_A_MONDAY, _FRIDAY, _SATURDAY = np.datetime64("1970-01-05"), 4, 5
_CONVINCING_ROWS = 30  # of these, 3 series in 10,000 miss two adjacent weekdays by chance


class Spaced(NamedTuple):
    """Series that lie end to end, with a place for each step of time."""

    rows: np.ndarray  # for each place, its row or `ABSENT`
    lengths: np.ndarray
    places: np.ndarray  # of the rows that were given


class _Series:
    """Series that lie end to end. Values are given for each row but the first of each."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths, self.members = lengths, np.repeat(np.arange(len(lengths)), lengths)
        self.inside = np.flatnonzero(self.members[1:] == self.members[:-1]) + 1
        self._counts = lengths[lengths > 1] - 1

    def reduced(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """For each value, the reduction of its own series."""
        starts = np.cumsum(self._counts) - self._counts
        return np.repeat(operation.reduceat(values, starts), self._counts)

    def all(self, values: np.ndarray) -> np.ndarray:
        """For each value, whether those of its series are all true."""
        return self.reduced(np.logical_and, values)


def with_absent_rows(
    name: str, times: np.ndarray, rows: np.ndarray, lengths: np.ndarray, lags: int
) -> Spaced:
    """Some series, of these lengths and with rising times, with the steps that they skip.

    `lags` are those of a sandwich, or 0 for autocorrelation. Where a series has no even steps,
    lags count its rows, and autocorrelation has no answer.
    """
    series, steps = _Series(lengths), np.ones(len(rows), np.int64)
    gaps = _gaps(series, times)
    counted, is_even = _steps(series, gaps)
    count, total = (series.reduced(np.add, x) for x in (np.ones_like(counted), counted))
    is_dense = total < np.maximum(_ALLOWED_GROWTH * (count + 1), _ALWAYS_ALLOWED_ROWS)
    if lags:  # a gap that they do not span need not be filled, however long it is
        is_dense |= series.reduced(np.add, counted == 1) > count / 2
        counted = np.minimum(counted, lags + 1)
    has_steps = is_even & is_dense
    steps[series.inside] = np.where(has_steps, counted, 1)
    if not (lags or has_steps.all()):
        failed = np.unique(series.members[series.inside[~has_steps]])
        spread = np.max((gaps / series.reduced(np.minimum, gaps))[~has_steps])
        _report_uneven(name, len(failed), len(lengths), spread)
        rows = np.where(np.isin(series.members, failed), ABSENT, rows)
    spaced, places = np.full(steps.sum(), ABSENT), np.cumsum(steps) - 1
    spaced[places] = rows
    return Spaced(spaced, np.bincount(series.members, steps, len(lengths)).astype(int), places)


def _report_uneven(name: str, failures: int, count: int, spread: float) -> None:
    fault = (
        f"autocorrelation needs even steps of time, most of them present, but {name} has gaps of "
        f"up to {spread:.3g} times its shortest. Resample the data; or, to count each row as one "
        f"step, sort the rows and drop {name}."
    )
    if failures == count:
        raise ValueError(fault)
    warn_caller(f"{failures} of {count} groups are INVALID_INPUT: {fault}", ConvergenceWarning)


def _gaps(series: _Series, times: np.ndarray) -> np.ndarray:
    """In months, days or working days, for a series whose times are those apart."""
    gaps = times[series.inside] - times[series.inside - 1]
    if times.dtype.kind not in "Mm":  # they may be a count of days, as a spreadsheet's are
        gaps = gaps.astype(np.float64)
        return np.where(series.all(gaps % 1 == 0), _without_weekends(series, times, gaps), gaps)
    elapsed = gaps / np.timedelta64(1, "D")
    days, months = np.round(elapsed), np.round(elapsed / _MONTH)
    in_days = series.all((days > 0) & (abs(elapsed - days) < _DAYLIGHT_SAVING))
    in_months = series.all((months > 0) & (abs(elapsed - months * _MONTH) < _MONTH_SLACK))
    days = _without_weekends(series, times, days)
    return np.select([in_months, in_days], [months, days], gaps.astype(np.float64))


def _without_weekends(series: _Series, times: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Gaps of whole days as working days, for a daily series that has a week of five."""
    members, starts = series.members, np.searchsorted(series.members, series.members)
    days = np.zeros(len(members), np.int64)
    days[series.inside] = gaps % 7
    days = np.cumsum(days) - np.cumsum(days)[starts]
    if is_dated := times.dtype.kind == "M":
        days += (times[starts].astype("M8[D]") - _A_MONDAY).astype(np.int64)
    off = np.ones((len(series.lengths), 7), bool)
    off[members, days % 7] = False
    pairs = off & np.roll(off, -1, 1)  # by their first day
    # A short series may miss two days by chance, so only a usual weekend is believed of it.
    is_usual = np.isin(np.arange(7), [_FRIDAY, _SATURDAY]) & is_dated
    pairs &= is_usual | ((off.sum(1) == 2) & (series.lengths >= _CONVINCING_ROWS))[:, None]
    own = members[series.inside]
    since = (days[series.inside - 1] - pairs.argmax(1)[own]) % 7  # the last weekend began
    has_weekend = pairs.any(1)[own] & (series.reduced(np.minimum, gaps) == 1)
    return gaps - 2 * has_weekend * ((since + gaps) // 7)


def _steps(series: _Series, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many steps each gap is, and whether its series has only whole ones."""
    shortest, is_whole = series.reduced(np.minimum, gaps), (gaps % 1 == 0) & (gaps < 2**62)
    divisor = series.reduced(np.gcd, np.where(is_whole, gaps, 1).astype(np.int64))
    is_exact = series.all(is_whole) & (shortest < _FEW_UNITS * divisor)
    single = gaps < _ONE_STEP * shortest
    step = series.reduced(np.add, gaps * single) / series.reduced(np.add, single)
    counted = np.where(is_exact, gaps / divisor, np.where(single, 1, gaps / step))
    whole = np.round(counted)
    return whole, series.all(abs(counted - whole) <= _SLACK + _SLACK_PER_STEP * whole)
