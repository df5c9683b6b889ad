"""Read the numbers and the groups of a table of any kind."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._labelled.categories import check_text
from jaxmap._model.arrays import as_array
from jaxmap._model.row_groups import NO_LABEL

if TYPE_CHECKING:
    import pyarrow as pa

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
    return _in_plain_layout(table.get_column(name))


def _in_plain_layout(series: nw.Series) -> nw.Series:
    """The column as its library can group and take it, which is not so in every layout."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        native = _without_views(native)
    elif hasattr(native.dtype, "pyarrow_dtype"):
        arrow = _without_views(native.array.__arrow_array__())
        is_coded = hasattr(arrow.type, "index_type")
        values = arrow.to_pandas().array if is_coded else type(native.array)(arrow)
        native = type(native)(values, native.index, name=native.name)
    elif isinstance(native.dtype, np.dtype):
        native = native.astype(native.dtype.newbyteorder("="))
    return nw.from_native(native, series_only=True).alias(series.name)


def _without_views(chunks: "pa.ChunkedArray") -> "pa.ChunkedArray":
    """Arrow's views as plain text or bytes, and any dictionaries as one."""
    import pyarrow as pa  # no part of the extra

    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if not pa.types.is_dictionary(kind := chunks.type):
        return chunks.cast(plain.get(kind, kind))
    kind = pa.dictionary(pa.int32(), plain.get(kind.value_type, kind.value_type), kind.ordered)
    return chunks.cast(kind).unify_dictionaries()


def selected(table: nw.DataFrame, names: Sequence[Any]) -> nw.DataFrame:
    """The named columns of a table."""
    return nw.from_dict({name: column(table, name) for name in names})


def numbers(table: nw.DataFrame, name: Any) -> np.ndarray:
    """A column, with NaN for each null."""
    series = column(table, name)
    if _is_text(series):
        check_text(f"Column {name!r}", series.drop_nulls().unique().to_list())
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
    groups, found = Groups.of(table, [name]), np.full(len(table), NO_LABEL, "i4")
    found[groups.order] = groups.members
    return found


def _is_text(series: nw.Series) -> bool:
    if series.dtype == nw.Object:
        return any(isinstance(x, str) for x in series.drop_nulls()[:1].to_list())
    return series.dtype == nw.String


def is_category(table: nw.DataFrame, name: Any) -> bool:
    """Whether a column holds categories or text."""
    return _is_text(series := column(table, name)) or series.dtype in (nw.Categorical, nw.Enum)


def levels(table: nw.DataFrame, name: Any, found: np.ndarray) -> list[Any]:
    """The values that a feature's `codes` stand for."""
    series, (distinct, rows) = column(table, name), np.unique(found, return_index=True)
    values = series[rows[distinct != NO_LABEL]].to_list()
    if _is_text(series):
        check_text(f"Column {name!r}", values)
    return values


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
    def members(self) -> np.ndarray:
        """The group of each entry of `order`."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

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
