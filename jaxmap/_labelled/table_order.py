"""Put the rows of each group of a table in time order, by its index or by a column of times."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._labelled.columns import Groups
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


def in_time_order(table: nw.DataFrame, groups: Groups, option: str) -> Groups:
    """The groups for an option that depends on time. Autocorrelation also counts skipped steps."""
    members = np.repeat(np.arange(len(groups.lengths)), groups.lengths)
    inside = members[1:] == members[:-1]
    of_index = _clocks(_index_times(table), groups, inside)
    clocks = of_index or _clocks(_column_times(table), groups, inside)
    if not clocks:
        return groups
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
                "if these are not the times of the rows, drop it."
            )
        order = np.lexsort((times, members))
        rows, times = rows[order], times[order]
    is_strict = (times[1:] > times[:-1])[inside].all()
    if falls and not is_strict:
        raise ValueError(
            f"{needs} is out of order, and repeats or lacks some times. If the table has several "
            "series, name their key in by; otherwise sort it, oldest first."
        )
    if option == "autocorrelation" and is_strict:
        rows, lengths = with_absent_rows(name, times, rows, groups.lengths)
        return Groups(lengths, rows)
    return groups._replace(order=rows)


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


def _column_times(table: nw.DataFrame) -> dict[str, Any]:
    def values(column: nw.Series) -> Any:
        return column.to_native() if table.implementation.is_pandas() else column.to_numpy()

    found = {}
    for name, dtype in table.schema.items():
        if dtype.is_nested() or (dtype.is_numeric() and str(name).lower() not in _NAMES_OF_TIME):
            continue
        column = table.get_column(name)
        if _are_times(name, values(column.drop_nulls()[:_PROBED]), "M"):
            found[f"column {name!r}"] = values(column)
    return found
