"""Read the numbers and the groups of a table of any kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._model.arrays import as_array
from jaxmap._model.row_groups import NO_LABEL

# Padding this many rows costs less than compiling for another shape.
_CHEAP_PADDING = 2**18


def column_names(option: str, given: Any) -> list[Any]:
    """The names in an argument that takes one, several or None."""
    if given is None:
        return []
    is_several = np.iterable(given) and not isinstance(given, str)
    names = list(given) if is_several else [given]
    # A Series may list the features. As a key it is values, as it is to groupby.
    is_values = option == "by" and nw.dependencies.is_into_series(given)
    is_values |= getattr(given, "ndim", 0) == 1 and len(set(names)) < len(names)
    if is_values or any(np.iterable(x) and not isinstance(x, str | tuple) for x in names):
        raise TypeError(
            f"{option} takes names of columns, and not their values. Add those to the table as a "
            "column, and give its name."
        )
    return names


def column(table: nw.DataFrame, name: Any) -> nw.Series:
    """The one with this name."""
    if name not in table.columns:
        indexed = name in getattr(nw.maybe_get_index(table), "names", ())
        mend = f"It is in the index: call reset_index({name!r})"
        hint = mend if indexed else f"It has {table.columns}"
        raise ValueError(f"The table has no column {name!r}. {hint}.")
    return table.get_column(name)


def selected(table: nw.DataFrame, names: Sequence[Any]) -> nw.DataFrame:
    """These columns, as their library can group them: in one dictionary, or native byte order."""
    part = table[:, [table.columns.index(column(table, name).name) for name in names]]
    if part.implementation.is_pyarrow():
        return nw.from_native(part.to_native().unify_dictionaries(), eager_only=True)
    if not part.implementation.is_pandas():
        return part
    dtypes = part.to_native().dtypes.items()
    native = {k: x.newbyteorder("=") for k, x in dtypes if isinstance(x, np.dtype)}
    return nw.from_native(part.to_native().astype(native), eager_only=True)


def numbers(table: nw.DataFrame, name: Any) -> np.ndarray:
    """A column, with NaN for each null."""
    series = column(table, name)
    if series.dtype in (nw.Object, nw.Unknown):
        return as_array(f"Column {name!r}", series.to_native())
    if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        raise TypeError(
            f"Column {name!r} has dtype {series.dtype}, and not numbers. Turn a date into days or "
            "years from an origin. A category may only be a feature."
        )
    return (series if series.dtype.is_float() else series.cast(nw.Float64)).to_numpy()


def codes(table: nw.DataFrame, name: Any) -> np.ndarray:
    """A column of labels, as whole numbers."""
    groups, found = Groups.of(selected(table, [name]), [name]), np.full(len(table), NO_LABEL, "i4")
    found[groups.order] = np.repeat(np.arange(len(groups.lengths)), groups.lengths)
    return found


def is_category(table: nw.DataFrame, name: Any) -> bool:
    """Whether a column holds categories or text."""
    series = column(table, name)
    if series.dtype == nw.Object:
        return any(isinstance(x, str) for x in series.drop_nulls()[:1].to_list())
    return series.dtype in (nw.String, nw.Categorical, nw.Enum)


def levels(table: nw.DataFrame, name: Any, found: np.ndarray) -> list[Any]:
    """The values that a column's `codes` stand for."""
    distinct, rows = np.unique(found, return_index=True)
    return column(table, name)[rows[distinct != NO_LABEL]].to_list()


class Groups(NamedTuple):
    """In the order of their keys. A row with a null in a key is in none."""

    lengths: np.ndarray
    order: np.ndarray  # the rows, one group after another, each in the table's order or in time's

    @staticmethod
    def of(table: nw.DataFrame, by: Sequence[Any]) -> "Groups":
        """With no keys, the whole table is one."""
        rows = np.arange(len(table))
        if not by or not len(table):
            return Groups(np.array([] if by else [len(table)], int), rows)
        names = [f"key {k}" for k in range(len(by))]
        keys = {new: column(table, old) for new, old in zip(names, by, strict=True)}
        keyed = nw.from_dict(keys).with_row_index("row")
        floats = [name for name in names if keys[name].dtype.is_float()]
        keyed = keyed.with_columns(nw.col(name).fill_nan(None) for name in floats).drop_nulls()
        # The table's own library hashes the keys. Only the distinct ones are sorted.
        first = keyed.select(nw.col("row").min().over(names)).get_column("row").to_numpy()
        rows = keyed.get_column("row").to_numpy().astype(np.int64)
        distinct = keyed[np.flatnonzero(first == rows)]
        distinct = distinct.with_columns(_sortable(distinct.get_column(name)) for name in names)
        try:
            distinct = distinct.sort(names)
        except TypeError as error:
            raise TypeError(f"The keys in {by} cannot be sorted: give each one type.") from error
        places = np.zeros(len(table), np.int64)
        places[distinct.get_column("row").to_numpy()] = np.arange(len(distinct))
        members = places[first]
        # NumPy has a radix sort only for numbers of 16 bits.
        shifts = range(0, max(len(distinct).bit_length(), 1), 16)
        order = np.lexsort([(members >> shift).astype(np.uint16) for shift in shifts])
        return Groups(np.bincount(members), rows[order])

    @property
    def first_rows(self) -> np.ndarray:
        """One for each group."""
        return self.order[np.cumsum(self.lengths) - self.lengths]

    def buckets(self) -> Iterator[np.ndarray]:
        """Groups that are worth padding to one length. There is always one bucket."""
        octaves = np.frexp(np.maximum(self.lengths - 1, 0))[1]
        counts, top = np.bincount(octaves), octaves.max(initial=0)
        for octave in np.flatnonzero(counts)[::-1][1:]:
            if counts[octave] << top > _CHEAP_PADDING:
                yield np.flatnonzero((octave < octaves) & (octaves <= top))
                top = octave
        yield np.flatnonzero(octaves <= top)


def _sortable(key: nw.Series) -> nw.Series:
    """Arrow cannot sort by categories, whose order is that of their dictionary."""
    if not (key.implementation.is_pyarrow() and key.dtype == nw.Categorical):
        return key
    codes = key.to_arrow().indices.to_numpy()
    return nw.new_series(key.name, codes, backend=key.implementation)
