"""Put the rows of each group of a table in time order, by its index or by a column of times."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._labelled.columns import Groups, column, numbers
from jaxmap._model.clocks import Labels, clock_among, index_labels, repeated_times
from jaxmap._model.times import as_times


class Series(NamedTuple):
    """Groups whose rows are in time order, and the times of those rows if they have any."""

    groups: Groups
    times: np.ndarray | None = None
    name: str = ""

    @property
    def repeats(self) -> bool:
        """Whether two rows of a group have the same time."""
        if self.times is None:
            return False
        members = self.groups.members
        return bool(((self.times[1:] == self.times[:-1]) & (members[1:] == members[:-1])).any())


def by_time(table: nw.DataFrame, groups: Groups, time: Hashable) -> Series:
    """In the order of the column or the index of this name."""
    index, name = nw.maybe_get_index(table), f"column {time!r}"
    is_level = time not in table.columns and time in getattr(index, "names", ())
    labels = index.get_level_values(time) if is_level else _values(column(table, time))  # type: ignore[union-attr]
    times = as_times(name, labels, is_named=True) if len(table) else np.zeros(0, "M8[s]")
    if times is None:
        raise TypeError(f"time is {time!r}, which holds no dates, durations or numbers.")
    return _sorted(groups, times[groups.order], name)


def in_time_order(
    table: nw.DataFrame, groups: Groups, option: str, target: Hashable, by: Sequence[Hashable]
) -> Series:
    """In the order of whatever times the table has, for an option that depends on time."""
    members = groups.members
    clock = clock_among(option, _candidates(table, [target, *by]), groups.order, members)
    if clock is None:
        return Series(groups)
    (name, _, _, is_index), (rises, falls) = clock.labels, clock.moves(members)
    found, needs = _sorted(groups, clock.times, name), f"{option} follows time, but {name}"
    if found.repeats and option != "window":
        raise repeated_times(option, name)
    # A column in no order may hold other dates than the rows' own, such as dates of birth.
    if not is_index and np.isin(falls, rises).any():
        raise ValueError(
            f"{needs} is out of order. If it holds the times of the rows, name it in time, and the "
            "key of any separate series in by. If not, drop it."
        )
    if found.repeats and len(falls):
        raise ValueError(
            f"{needs} is out of order, and repeats some times. If the table has several series, "
            "name their key in by. For windows over all of them, name the times in time."
        )
    # A row with neither a time nor a target, such as a blank line, is no loss.
    if np.isnan(numbers(table, target)[groups.order[clock.times != clock.times]]).all():
        return found
    if option != "window" or is_index or len(falls):
        raise ValueError(f"{needs} has missing times. To leave those rows out, name it in time.")
    return Series(groups)


def _sorted(groups: Groups, times: np.ndarray, name: str) -> Series:
    """A row with no time is in no group."""
    members, kept = groups.members, np.flatnonzero(times == times)
    if not ((times[1:] >= times[:-1]) | (members[1:] != members[:-1])).all():
        kept = kept[np.lexsort((times[kept], members[kept]))]
    lengths = np.bincount(members[kept], minlength=len(groups.lengths))
    return Series(Groups(lengths, groups.order[kept]), times[kept], name)


def _values(series: nw.Series) -> Any:
    return series.to_native().array if series.implementation.is_pandas() else series


def _candidates(table: nw.DataFrame, excepted: Sequence[Hashable]) -> Iterator[Labels]:
    if (index := nw.maybe_get_index(table)) is not None:
        yield from index_labels(index)
    for name, dtype in table.schema.items():
        if not (
            name in excepted or dtype.is_nested() or dtype in (nw.Binary, nw.Int128, nw.UInt128)
        ):
            yield Labels(f"column {name!r}", name, _values(column(table, name)))
