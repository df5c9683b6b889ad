"""Read labels as times. pandas parses any text, and what it would have to guess is an error."""

import re
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# A number as a spreadsheet or a report may spell it, such as 1.234,5 or $1,200 or 3.5% or 1.2M.
SPELT_NUMBER = re.compile(
    r"[\s(+\-−$€£¥]*(?=[.,]?\d)\d*([,.'\s]\d{3})*([.,]\d+[kKMB]?)?([eE][-+]?\d+)?[\s)%$€£¥-]*"
)
_DAY_AND_MONTH = r"(?<![\d:/.-])(\d\d?)([-/. ])(\d\d?)\2(?:\d\d){1,2}(?![\d:])"
_YEAR = r"(?<![\d.,])(?:1[89]|2[01])\d\d(?:[01]\d(?:[0-3]\d)?)?(?![.,]?\d)"
_TIME_OF_DAY = r"(?i)\d\d?:\d\d[\d:.]*\s*(?:[ap]m)?"
PROBED = 200  # values, spread evenly, which say whether all are worth parsing
# A year of two digits is put within this many years of today.
_HALF_A_CENTURY = 50


def _unclear(fault: str) -> ValueError:
    """The error for text that seems to be dates, but does not say which."""
    return ValueError(
        f"{fault[0].upper()}{fault[1:]} Convert it first, as pandas.to_datetime(text, format=...) "
        "does; or, if it does not hold the times of the rows, drop it."
    )


def as_times(name: str, labels: Any, *, is_named: bool = False) -> np.ndarray | None:
    """The labels as dates, durations or numbers; or None if they are none of those.

    If they are named as times, any text with digits must be readable.
    """
    if getattr(labels, "nlevels", 1) > 1:
        return None
    labels = getattr(labels, "array", labels)
    if hasattr(labels, "to_timestamp"):
        labels = labels.to_timestamp()
    if getattr(labels, "tz", None) is not None:
        labels = labels.tz_convert(None)
    values = np.asarray(labels)
    if values.dtype.kind in "iuf":
        return _from_numbers(name, values)
    if values.dtype.kind in "Mm":
        return values
    if values.size and hasattr(values[0], "calendar"):  # cftime's dates, which NumPy lacks
        return (values - values[0]).astype("timedelta64[us]")
    return _from_objects(name, values, is_named) if values.dtype.kind in "OUST" else None


def _from_numbers(name: str, numbers: np.ndarray) -> np.ndarray:
    """Dates, if these are all such as 202012 or 20201231, which jump at the end of a year."""
    numbers = numbers if numbers.dtype.kind == "f" else numbers.astype(np.int64)
    if not 1e5 < np.fmax.reduce(numbers, initial=0) < 1e8:
        return numbers
    known = numbers[is_known := numbers == numbers]
    for months, days in (known, np.ones_like(known)), np.divmod(known, 100):
        year, month = np.divmod(months, 100)
        is_date = (abs(year - 2000) < 200) & (month >= 1) & (month <= 12) & (abs(days - 16) < 16)
        if np.all(is_date & (known % 1 == 0)):
            months, days = (x.astype(np.int64) for x in ((year - 1970) * 12 + month, days))
            dates = np.full(len(numbers), "NaT", "M8[D]")
            dates[is_known] = (months - 1).astype("M8[M]") + (days - 1).astype("m8[D]")
            return dates
    (first, second), year = np.divmod(known // 10**4, 100), known % 10**4
    has_month = (np.minimum(first, second) >= 1) & (np.minimum(first, second) <= 12)
    if np.all(has_month & (np.maximum(first, second) <= 31) & (abs(year - 2000) < 100)):
        raise _unclear(f"{name} seems to hold dates with the year last, such as {known[0]:08.0f}.")
    return numbers


def _from_objects(name: str, values: np.ndarray, is_named: bool) -> np.ndarray | None:
    import pandas as pd  # only tables and cubes require it

    labels = pd.Series(values, dtype=object).infer_objects()
    if labels.dtype.kind in "Mmiuf" or isinstance(labels.dtype, pd.PeriodDtype):
        return as_times(name, labels)
    if pd.api.types.infer_dtype(labels) == "bytes":
        labels = labels.str.decode("latin-1")
    places, text = pd.factorize(labels.astype("string").str.strip().replace("", None))
    if text.empty:
        return np.full(len(values), np.nan)
    text = text.astype(object)
    probe = text[:: len(text) // PROBED + 1]
    if all(x.str.fullmatch(_TIME_OF_DAY).all() for x in (probe, text)):
        times = (moments := _parsed(text)) - moments.normalize()
    elif all(pd.to_numeric(x, errors="coerce").notna().all() for x in (probe, text)):
        times = pd.to_numeric(text)
    elif _seem_to_be_dates(probe) or (is_named and probe.str.contains(r"\d").any()):
        times = _dates(name, text)
    else:
        return None
    return as_times(name, pd.Series(times).reindex(places))


def _parsed(text: "pd.Index", **order: bool) -> "pd.DatetimeIndex":
    import pandas as pd

    parse = partial(pd.to_datetime, text, errors="coerce", utc=True, **order)
    with warnings.catch_warnings(action="ignore"):  # its advice is for a call that users never see
        # One format for all is ten times as quick.
        return dates if not (dates := parse()).hasnans else parse(format="mixed")


def _seem_to_be_dates(text: "pd.Index") -> bool:
    """Whether some are dates, or most hold a year."""
    is_other = text.str.fullmatch(SPELT_NUMBER) | text.str.fullmatch(_TIME_OF_DAY)
    words = text[~is_other & text.str.contains(r"\d")]
    # With no year, pandas takes the year 1. "Nov-20" and "11/20" are dates, but not "10-20".
    years = _parsed(words).year
    is_date = (years > 1) | ((years == 1) & words.str.contains(r"[A-Za-z]{3}|^\d\d/\d\d$"))
    return bool(is_date.any() or text.str.contains(_YEAR).mean() > 0.5)


def _dates(name: str, text: "pd.Index") -> "pd.DatetimeIndex":
    dates = _parsed(text, dayfirst=_is_day_first(name, text))
    # pandas gives today's date to "now" and to a time of day.
    is_read = (dates.year > 1) & text.str.contains(r"\d") & ~text.str.fullmatch(_TIME_OF_DAY)
    if not is_read.all():
        share = "only part of it" if is_read.any() else "none of it"
        raise _unclear(
            f"{name} seems to hold dates, but {share} can be read as dates with a year: "
            f"{text[~is_read][0]!r} cannot."
        )
    if text.str.contains(r"\d{4}").all():
        return dates
    if dates.year.max() - dates.year.min() > _HALF_A_CENTURY:
        raise _unclear(
            f"The century of {name} is ambiguous: {text[dates.argmin()]!r} would be in "
            f"{dates.year.min()}, and {text[dates.argmax()]!r} in {dates.year.max()}."
        )
    if not _is_sorted(dates) and _is_sorted(_parsed(text, yearfirst=True)):
        raise _unclear(
            f"{name} is ambiguous: in dates such as {text[0]!r}, the year could be first or last."
        )
    return dates


def _is_sorted(dates: "pd.DatetimeIndex") -> bool:
    return dates.is_monotonic_increasing or dates.is_monotonic_decreasing


def _is_day_first(name: str, text: "pd.Index") -> bool:
    """Only a day after the 12th can show it. Left to itself, pandas decides date by date."""
    first, second = text.str.extract(_DAY_AND_MONTH)[[0, 2]].to_numpy(float).T
    is_day_first, is_month_first = first > 12, second > 12
    if is_day_first.any() and (others := is_month_first | np.isnan(first)).any():
        raise _unclear(
            f"Only part of {name} can be read as dates with the day first, such as "
            f"{text[is_day_first][0]!r}: {text[others][0]!r} cannot."
        )
    if not (is_day_first | is_month_first).any() and (differ := abs(first - second) > 0).any():
        raise _unclear(
            f"{name} is ambiguous: in dates such as {text[differ][0]!r}, the day and the month "
            "could be either way round."
        )
    return bool(is_day_first.any())
