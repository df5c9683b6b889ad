"""Put the rows of each group of a table in time order, by its index or by a column of times."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._labelled.columns import Groups, column
from jaxmap._labelled.times import as_times, with_absent_rows

# Plain numbers are times only under one of these names.
_NAMES_OF_TIME = ("time", "timestamp", "date", "year")
_PROBED = 100  # rows, which say whether a column is worth reading as times


class _Clock(NamedTuple):
    """Times that may be those of the rows, in the groups' order; and how often they move."""

    name: str
    times: np.ndarray
    rises: int
    falls: int


class Series(NamedTuple):
    """Groups whose rows are in time order, and the times of those rows if they have any."""

    groups: Groups
    times: np.ndarray | None = None
    name: str = ""

    @property
    def repeats(self) -> bool:
        """Whether the times fail to rise somewhere within a group."""
        members = np.repeat(np.arange(len(self.groups.lengths)), self.groups.lengths)
        assert self.times is not None
        return not (self.times[1:] > self.times[:-1])[members[1:] == members[:-1]].all()

    def in_even_steps(self) -> Groups:
        """The groups with an absent row for each step of time that they skip."""
        if self.times is None or self.repeats:
            return self.groups
        lengths, rows = self.groups
        return Groups(*with_absent_rows(self.name, self.times, rows, lengths)[::-1])


def by_time(table: nw.DataFrame, groups: Groups, time: Any) -> Series:
    """In the order of the column or the index of this name. A row with no time is in no group."""
    index = nw.maybe_get_index(table)
    is_level = time not in table.columns and time in getattr(index, "names", ())
    labels = index.get_level_values(time) if is_level else _values(column(table, time))  # type: ignore[union-attr]
    if getattr(labels.dtype, "kind", "") in "iuf" and not isinstance(labels.dtype, np.dtype):
        labels = labels.astype(float)  # pandas' nullable numbers
    if (times := as_times(labels) if len(table) else np.zeros(0, "M8[s]")) is None:
        raise TypeError(f"time is {time!r}, which holds no dates, durations or numbers.")
    members, times = np.repeat(np.arange(len(groups.lengths)), groups.lengths), times[groups.order]
    kept = np.flatnonzero(times == times)
    if not ((times[1:] >= times[:-1]) | (members[1:] != members[:-1])).all():
        kept = kept[np.lexsort((times[kept], members[kept]))]
    lengths = np.bincount(members[kept], minlength=len(groups.lengths))
    return Series(Groups(lengths, groups.order[kept]), times[kept], f"column {time!r}")


def in_time_order(table: nw.DataFrame, groups: Groups, option: str) -> Series:
    """In the order of whatever times the table has, for an option that depends on time."""
    members = np.repeat(np.arange(len(groups.lengths)), groups.lengths)
    inside = members[1:] == members[:-1]
    of_index = _clocks(_index_times(table), groups, inside)
    clocks = of_index or _clocks(_column_times(table), groups, inside)
    if not clocks:
        return Series(groups)
    # The finest decides, since a year in order says nothing of its days. Of equals, one in order.
    name, times, rises, falls = min(clocks, key=lambda x: (-x.rises - x.falls, x.falls, x.rises))
    rows, needs = groups.order, f"{option} follows time, but {name}"
    if of_index and (times != times).any():
        raise ValueError(f"{needs} has missing times. Drop those rows.")
    if falls:
        # A column in no order may hold other dates than the rows' own, such as dates of birth.
        if rises and len(of_index) != 1:
            raise ValueError(
                f"{needs} is out of order. Sort the table by it, and name any groups in by; or, "
                "if these are not the times of the rows, drop it. Or name the times in time."
            )
        order = np.lexsort((times, members))
        rows, times = rows[order], times[order]
    found = Series(groups._replace(order=rows), times, name)
    if falls and found.repeats:
        raise ValueError(
            f"{needs} is out of order, and repeats or lacks some times. If the table has several "
            "series, name their key in by; otherwise sort it, oldest first."
        )
    return found


def _clocks(found: dict[str, Any], groups: Groups, inside: np.ndarray) -> list[_Clock]:
    """Those of these labels that are times, and that move within a group."""
    clocks = []
    for name, labels in found.items():
        if (times := as_times(labels)) is not None:
            before, after = (times := times[groups.order])[:-1], times[1:]
            moves = (int((x & inside).sum()) for x in (after > before, after < before))
            clocks.append(_Clock(name, times, *moves))
    return [clock for clock in clocks if clock.rises or clock.falls]


def _are_times(name: Any, labels: Any, kinds: str) -> bool:
    """Whether the first labels are times of these kinds of NumPy's, or are named as times."""
    times = as_times(labels)
    is_named = str(name).lower() in _NAMES_OF_TIME
    is_number = labels.dtype.kind in "iuf"
    return times is not None and (is_named or (not is_number and times.dtype.kind in kinds))


def _index_times(table: nw.DataFrame) -> dict[str, Any]:
    if (index := nw.maybe_get_index(table)) is None:
        return {}
    return {
        "the index" if index.nlevels == 1 else f"level {k} of the index": index.get_level_values(k)
        for k, name in enumerate(index.names)
        if _are_times(name, getattr(index, "levels", [index])[k][:_PROBED], "Mm")
    }


def _values(series: nw.Series) -> Any:
    return series.to_native() if series.implementation.is_pandas() else series.to_numpy()


def _column_times(table: nw.DataFrame) -> dict[str, Any]:
    found = {}
    for name, dtype in table.schema.items():
        if dtype.is_nested() or (dtype.is_numeric() and str(name).lower() not in _NAMES_OF_TIME):
            continue
        series = table.get_column(name)
        if _are_times(name, _values(series.drop_nulls()[:_PROBED]), "M"):
            found[f"column {name!r}"] = _values(series)
    return found
