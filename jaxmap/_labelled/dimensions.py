"""Line DataArrays up by dimension name and by coordinate."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxmap._labelled.categories import Category, Columns, check_text
from jaxmap._model.arrays import as_array
from jaxmap._model.clocks import Labels, clock_among, repeated_times
from jaxmap._model.fields import FACTORS, FEATURES, GROUPS, ROWS, Argument
from jaxmap._model.labels import (
    Axis,
    agreed_labels,
    check_one_grouping,
    feature_axis,
    listed,
    row_axis,
)
from jaxmap._model.row_groups import NO_LABEL, label_codes
from jaxmap._model.time_steps import ABSENT, with_absent_rows
from jaxmap._model.times import as_times

# Float labels are the same if they differ by no more than this share of their size, as float32's
# rounding makes them, and by no more than this share of the closest two's distance.
_ROUNDING, _CLOSE = 1e-6, 0.01
_ENCODINGS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def is_text(value: xr.DataArray) -> bool:
    """Whether an array holds text or categories."""
    if value.dtype.kind != "O" or not isinstance(value.dtype, np.dtype):
        return value.dtype.kind in "USTO"
    return any(isinstance(x, str) for x in value.values.flat)


def levels_of(name: Hashable, value: xr.DataArray) -> list[Any]:
    """The distinct values of such an array, in order."""
    found = {x for x in np.asarray(value.values, object).flat if x is not None and x == x}
    if hasattr(value.dtype, "categories"):
        return [x for x in value.dtype.categories if x in found]
    check_text(f"Variable {name!r} of X", levels := sorted(found))
    return levels


def dummies(value: xr.DataArray, category: Category) -> dict[str, xr.DataArray]:
    """A category's dummy columns, which are NaN for a level that the category lacks."""
    text = value.copy(data=np.asarray(value.values, object).astype(str)).drop_attrs(deep=False)
    known, own = text.isin(category.levels), category.levels[category.has_reference :]
    return {
        label: (text == level).astype(np.float32).where(known)
        for label, level in zip(category.labels, own, strict=True)
    }


def _side_by_side(X: xr.Dataset, fit_intercept: bool) -> tuple[xr.DataArray, Columns]:
    columns = Columns.of(
        {k: levels_of(k, x) if is_text(x) else None for k, x in X.items()}, fit_intercept
    )
    parts = {k: _numbers(f"Variable {k!r} of X", x) for k, x in X.items() if not is_text(x)}
    for category in columns.categories:
        parts.update(dummies(X[category.name], category).items())
    ordered = xr.Dataset({label: parts[label] for label in columns.labels}, X.coords)
    return ordered.to_dataarray("feature").drop_attrs(deep=False), columns


def design(X: Any, y: Any, dim: Hashable, fit_intercept: bool) -> tuple[xr.DataArray, Columns]:
    """Check X and y, and give X a dimension of features if it has none."""
    for name, value, kinds in (("X", X, (xr.DataArray, xr.Dataset)), ("y", y, xr.DataArray)):
        if not isinstance(value, kinds):
            raise TypeError(
                f"{name} must be an xarray.DataArray, but is a {type(value).__name__}. For plain "
                "arrays, use jaxmap.fit. Of a Dataset, give one variable as y."
            )
        if dim not in value.dims:
            raise ValueError(f"dim is {dim!r}, but {name} has the dimensions {tuple(value.dims)}.")
        if not value.sizes[dim]:
            raise ValueError(f"{name} has length 0 along {dim!r}, so there is nothing to fit.")
    if isinstance(X, xr.DataArray) and set(X.dims) <= set(y.dims):
        name = str("x" if X.name is None else X.name)
        X = (
            xr.Dataset({name: X.drop_vars(name, errors="ignore")})
            if is_text(X)
            else X.expand_dims(feature=[name])
        )
    X, columns = _side_by_side(X, fit_intercept) if isinstance(X, xr.Dataset) else (X, None)
    if len(features := [name for name in X.dims if name not in y.dims]) != 1:
        raise ValueError(
            f"X must have one dimension that y lacks, for its features, but has {features}. "
            "Stack them into one, or broadcast y along the others."
        )
    labels = list(X.indexes.get(features[0], range(X.sizes[features[0]])))
    return X, columns or Columns(labels, list(range(len(labels))), ())


def new_columns(
    X: Any, coef: xr.DataArray, features: Hashable, categories: Sequence[Category]
) -> list[xr.DataArray]:
    """The column of some new rows that goes with each coefficient."""
    if not isinstance(X, xr.DataArray | xr.Dataset):
        raise TypeError(f"X must be a DataArray or a Dataset, but is a {type(X).__name__}.")
    labels, p = coef.indexes.get(features), coef.sizes[features]
    found: dict[Any, xr.DataArray]
    if isinstance(X, xr.Dataset):
        found = dict(X.items())
    elif features not in X.dims:
        found = {categories[0].name if categories else coef[features].values[0]: X}
    else:
        is_labelled = labels is not None and features in X.indexes
        if not is_labelled and X.sizes[features] != p:
            raise ValueError(f"X has {X.sizes[features]} features, but the result has {p}.")
        labels, names = (labels, X.indexes[features]) if is_labelled else (range(p), range(p))
        found = {name: X.isel({features: k}, drop=True) for k, name in enumerate(names)}
    for category in categories:
        found |= dummies(found[category.name], category) if category.name in found else {}
    labels = range(p) if labels is None else labels
    if missing := [label for label in labels if label not in found]:
        raise ValueError(f"X lacks features that the result has, such as {listed(missing)}.")
    return [_numbers(f"Feature {label!r} of X", found[label]) for label in labels]


def _numbers(name: str, value: xr.DataArray) -> xr.DataArray:
    """What the array stands for, if it is still encoded as the CF conventions store it."""
    # Dates of other calendars are objects, so one value has to be seen.
    seen = value.dtype == object and value.chunks is None
    as_array(name, value.values.flat[:1] if seen else np.zeros(1, value.dtype))
    attrs = {key: value.attrs[key] for key in _ENCODINGS if key in value.attrs}
    if attrs.get("scale_factor", 1) == 1 and attrs.get("add_offset", 0) == 0:
        attrs = {key: x for key, x in attrs.items() if key not in ("scale_factor", "add_offset")}
    elif value.dtype.kind not in "iu":
        raise ValueError(
            f"{name} has a scale_factor or an add_offset in its attrs, but holds floats, so it may "
            "have been unpacked already. If so, drop those attrs; if not, use xarray.decode_cf."
        )
    if not attrs:
        return value
    if value.dtype.kind == "f":  # 1e20 in float32 is not the 1e20 of a float64 attribute
        attrs = {key: np.array(x, value.dtype) for key, x in attrs.items() if key != "_Unsigned"}
    stored = xr.Dataset({"stored": (value.dims, value.data, attrs)})
    return xr.DataArray(xr.decode_cf(stored)["stored"].data, value.coords, value.dims)


def _places(labels: Any, wanted: Any) -> np.ndarray:
    """Where each wanted label is among these, give or take rounding; or `ABSENT`."""
    kinds = {labels.dtype.kind, wanted.dtype.kind}
    if "f" not in kinds or not kinds <= set("iuf") or not len(labels) or labels.hasnans:
        return labels.get_indexer(wanted)
    ours, theirs = np.asarray(labels, np.float64), np.asarray(wanted, np.float64)
    closest = min(np.fmin.reduce(np.diff(np.unique(x)), initial=np.inf) for x in (ours, theirs))
    tolerance = float(
        min(_ROUNDING * np.abs(ours[np.isfinite(ours)]).max(initial=0), _CLOSE * closest)
    )
    order = np.argsort(ours)
    places: Any = np.searchsorted(ours[order], theirs - tolerance)
    near = order[places.clip(max=len(ours) - 1)]
    return np.where(np.isclose(ours[near], theirs, 0, tolerance), near, ABSENT)


def _times(value: xr.DataArray, dim: Hashable, option: str) -> np.ndarray | None:
    """An array's times along `dim`. A coordinate of dates outranks an index of numbers."""
    title, index = f"the coordinate {dim!r}", None
    if dim in value.coords:
        index = as_times(title, value.indexes.get(dim, value[dim]))
    if index is not None and index.dtype.kind in "Mm":
        return index
    others = [
        Labels(f"the coordinate {name!r}", name, x.values)
        for name, x in value.coords.items()
        if x.dims == (dim,) and name != dim
    ]
    # An index of numbers is the time under any name.
    others += [Labels(title, "time", index, True)] * (index is not None)
    rows = np.arange(value.sizes[dim])
    clock = clock_among(option, others, rows, np.zeros_like(rows))
    return index if clock is None else clock.times


class Dimensions:
    """A call's dimensions. The first argument to have one decides its labels: y, then X."""

    def __init__(self, X: xr.DataArray, y: xr.DataArray, rows: Hashable) -> None:
        self.rows, self.features = rows, next(d for d in X.dims if d not in y.dims)
        self.batch: dict[Hashable, int] = {}
        self._fillers: dict[str, Any] = {"folds": -1}  # for absent rows, where NaN will not do
        self._known = {self.features, *y.dims}
        self._owners = dict.fromkeys(y.dims, ("y", y)) | {self.features: ("X", X)}
        self._labels = {
            d: (k, x.indexes[d]) for d, (k, x) in self._owners.items() if d in x.indexes
        }

    def check_plain(self, arguments: Sequence[Argument], earlier: Sequence[Axis]) -> None:
        """What is no DataArray pairs by position, so its labels must be in order already."""
        rows, features = (self._owners[d][1].indexes.get(d) for d in (self.rows, self.features))
        plain = [x for x in arguments if not isinstance(x.value, xr.DataArray)]
        agreed_labels(*plain, earlier=[row_axis("y", rows), feature_axis("X", features), *earlier])

    def with_labels(self, argument: Argument) -> Argument:
        """Labels of the rows' groups as codes, where a string names a coordinate of y or X."""
        check_one_grouping(argument)
        self._fillers[argument.name] = np.int32(NO_LABEL)
        if isinstance(value := argument.value, str):
            found = [x.coords[value] for _, x in self._owners.values() if value in x.coords]
            if not found:
                raise ValueError(
                    f"{argument.name} is {value!r}, but y and X have no such coordinate."
                )
            value = found[0]
        if not isinstance(value, xr.DataArray):
            return argument._replace(value=value if hasattr(value, "iloc") else label_codes(value))
        return argument._replace(value=value.copy(data=label_codes(value.values)).drop_attrs())

    def arranged(self, argument: Argument) -> Any:
        """A variable with its own axes last, or a plain value that all datasets share."""
        name, value, axes, *_ = argument
        if not isinstance(value, xr.DataArray) or axes == (FACTORS,):
            if np.ndim(value) > len(axes):
                raise TypeError(
                    f"{name} has shape {np.shape(value)}, so it differs between datasets. Give it "
                    "as a DataArray, to say along which dimensions."
                )
            return value
        value = _numbers(name, value)
        core = [self.rows if axis == ROWS else self.features for axis in axes]
        is_square = len(axes) == 2 and axes[0] == axes[1]
        if is_square or axes == (GROUPS,):
            core[-1] = next((d for d in reversed(value.dims) if d not in self._known), "")
        if stray := {self.rows, self.features}.intersection(value.dims).difference(core):
            raise ValueError(
                f"{name} cannot vary along {stray.pop()!r}. For noise that differs between rows, "
                "give sample_weight."
            )
        value = self.aligned(name, value, {core[1]: core[0]} if is_square else {})
        self.batch |= {d: size for d, size in value.sizes.items() if d not in core}
        sizes = {ROWS: self._size(self.rows)}
        sizes[FEATURES] = 1 if argument.broadcasts else self._size(self.features)
        lacking = {d: sizes.get(axis, 1) for d, axis in zip(core, axes, strict=True)}
        return value.variable.set_dims(lacking | dict(value.sizes)).transpose(..., *core)

    def in_order(self, variable: xr.Variable, axes: Sequence[str]) -> Any:
        """The values of an arranged variable, with length 1 along the dimensions that it lacks."""
        core = variable.dims[variable.ndim - len(axes) :]
        return variable.set_dims([*self.batch, *core]).data

    def aligned(self, name: str, value: xr.DataArray, twins: dict | None = None) -> xr.DataArray:
        """With its labels in order. Each of `twins` runs over the same as another dimension."""
        for dim in value.dims:
            own = (twins or {}).get(dim, dim)
            owner, source = self._owners.setdefault(own, (name, value))
            found = value.indexes.get(dim)
            if own in self._labels and found is not None:
                if not found.equals(self._labels[own][1]):
                    value = self._reordered(name, value, dim, *self._labels[own])
            elif value.sizes[dim] != source.sizes[own]:
                raise ValueError(
                    f"Along {dim!r}, {name} has length {value.sizes[dim]} and {owner} has "
                    f"{source.sizes[own]}, and there are no coordinates to match them by."
                )
            elif found is not None:
                self._labels[own] = name, found
        return value

    def _reordered(
        self, name: str, value: xr.DataArray, dim: Hashable, owner: str, wanted: Any
    ) -> xr.DataArray:
        """A row that the value lacks is absent, if it has none instead. Other gaps are errors."""
        if not value.indexes[dim].is_unique:
            raise ValueError(
                f"{name} repeats labels along {dim!r}, so it cannot be matched with {owner}."
            )
        places = _places(labels := value.indexes[dim], wanted)
        if (found := places != ABSENT).all():
            return value.isel({dim: places})
        lacks = f"Along {dim!r}, {name} lacks labels of {owner}, such as {listed(wanted[~found])}"
        if dim != self.rows or not found.any():
            raise ValueError(f"{lacks}.")
        if len(strays := labels.delete(np.unique(places[found]))):
            raise ValueError(
                f"{lacks}, and has others that {owner} lacks, such as {listed(strays)}. If they "
                "are meant to be the same, give both one coordinate, with assign_coords. To fit "
                'only the rows in common, use xarray.align(..., join="inner") first.'
            )
        filler = self._fillers.get(name, np.nan)
        return value.isel({dim: places}).where(xr.Variable([dim], found), filler)

    def in_time_order(
        self,
        arrays: dict[str, Any],
        of_rows: Sequence[str],
        X: xr.DataArray,
        option: str,
        lags: int,
    ) -> dict[str, Any]:
        """The arranged arrays in time order. A step of time that y lacks is an absent row."""
        rows, n = self._rows_in_time(X, option, lags), self._size(self.rows)
        if np.array_equal(rows, np.arange(n)):
            return arrays
        moved = {}
        for name, value in arrays.items():
            if name in of_rows and np.ndim(value):
                if not isinstance(value, xr.Variable):
                    value = xr.Variable([self.rows], as_array(name, value))
                if value.sizes[self.rows] != n:
                    raise ValueError(f"y has {n} rows, but {name} has {value.sizes[self.rows]}.")
                moved[name] = value.isel({self.rows: rows})
        if (rows == ABSENT).any():
            moved["y"] = moved["y"].where(xr.Variable([self.rows], rows != ABSENT))
        return arrays | moved

    def _rows_in_time(self, X: xr.DataArray, option: str, lags: int) -> np.ndarray:
        y, name = self._owners[self.rows][1], f"the coordinate of {self.rows!r}"
        rows, times = np.arange(y.sizes[self.rows]), _times(y, self.rows, option)
        ours, theirs = y.indexes.get(self.rows), X.indexes.get(self.rows)
        is_paired = ours is None or theirs is None or ours.equals(theirs)
        if times is None and is_paired:
            if (times := _times(X, self.rows, option)) is None:
                return rows
        elif times is None:
            raise ValueError(
                f"{option} follows time, but X and y differ in {name}, which holds no "
                "times. Give them the same labels, in time order."
            )
        if np.isnan(times).any():
            raise ValueError(
                f"{option} follows time, but {name} lacks times. Give each row its own; or, to "
                "take the rows as they come, drop the times."
            )
        if len(np.unique(times)) < len(times):
            raise repeated_times(option, name)
        # The steps that y skips may show only in X.
        if X.sizes[self.rows] > len(rows) and (finer := _times(X, self.rows, option)) is not None:
            rows, times = _places(ours, theirs), finer
        order = np.argsort(times)
        rows = with_absent_rows(name, times[order], rows[order], np.array([len(rows)]), lags).rows
        first, last = np.flatnonzero(rows != ABSENT)[[0, -1]]
        return rows[first : last + 1]

    def _size(self, dim: Hashable) -> int:
        return self._owners[dim][1].sizes[dim]

    def with_coordinates(self, result: xr.Dataset) -> xr.Dataset:
        """Give a result the coordinates of its dimensions, and y's scalar ones."""
        for owner, source in dict(self._owners.values()).items():
            owned = {d for d in result.dims if self._owners.get(d, (None,))[0] == owner}
            kept = {
                key
                for key, x in source.coords.items()
                if set(x.dims) <= owned and (owner == "y" or (x.dims and key not in result.coords))
            }
            if clash := kept & set(result.data_vars):
                raise ValueError(
                    f"{owner} has a coordinate {clash.pop()!r}, as a variable of the result is "
                    "named. Rename it."
                )
            result = result.assign_coords(source.drop_vars(set(source.coords) - kept).coords)
        return result
