"""Line DataArrays up by dimension name and by coordinate."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxmap._api.arguments import core_axes
from jaxmap._model.arrays import as_array
from jaxmap._model.labels import Axis, agreed_labels, feature_axis, row_axis

_SHOWN = 4


def design(X: Any, y: Any, dim: Hashable) -> xr.DataArray:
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
    if isinstance(X, xr.Dataset):
        for key, column in X.items():
            _check_numbers(f"Variable {key!r} of X", column)
        X = X.to_dataarray("feature")
    elif set(X.dims) <= set(y.dims):
        X = X.expand_dims(feature=[str("x" if X.name is None else X.name)])
    if len(features := [name for name in X.dims if name not in y.dims]) != 1:
        raise ValueError(
            f"X must have one dimension that y lacks, for its features, but has {features}. "
            "Stack them into one, or broadcast y along the others."
        )
    return X


def _check_numbers(name: str, value: xr.DataArray) -> None:
    # Dates of other calendars are objects, so one value has to be seen.
    seen = value.dtype == object and value.chunks is None
    as_array(name, value.values.flat[:1] if seen else np.zeros(1, value.dtype))


class Dimensions:
    """Those of a call. The first argument to have one decides its labels: y, then X."""

    def __init__(self, X: xr.DataArray, y: xr.DataArray, rows: Hashable) -> None:
        self.rows, self.features = rows, next(d for d in X.dims if d not in y.dims)
        self.batch: dict[Hashable, int] = {}
        self._known = {self.features, *y.dims}
        self._owners = dict.fromkeys(y.dims, ("y", y)) | {self.features: ("X", X)}

    def check_plain(self, arguments: dict[str, Any], earlier: Sequence[Axis]) -> None:
        """What is no DataArray pairs by position, so its labels must be in order already."""
        rows, features = (self._owners[d][1].indexes.get(d) for d in (self.rows, self.features))
        plain = {name: x for name, x in arguments.items() if not isinstance(x, xr.DataArray)}
        agreed_labels(plain, [row_axis("y", rows), feature_axis("X", features), *earlier])

    def arranged(self, name: str, value: Any) -> Any:
        """A variable with its own axes last, or a plain value that all datasets share."""
        axes = core_axes(name)
        if not isinstance(value, xr.DataArray):
            if np.ndim(value) > len(axes):
                raise TypeError(
                    f"{name} has shape {np.shape(value)}, so it differs between datasets. Give it "
                    "as a DataArray, to say along which dimensions."
                )
            return value
        _check_numbers(name, value)
        core = [self.rows if axis == "n" else self.features for axis in axes]
        if axes in (("p", "p"), ("groups",)):
            core[-1] = next((d for d in reversed(value.dims) if d not in self._known), "")
        if stray := {self.rows, self.features}.intersection(value.dims).difference(core):
            raise ValueError(
                f"{name} cannot vary along {stray.pop()!r}. For noise that differs between rows, "
                "give sample_weight."
            )
        value = self.aligned(name, value, core[-1] if axes == ("p", "p") else None)
        self.batch |= {d: size for d, size in value.sizes.items() if d not in core}
        sizes = {"n": self._size(self.rows), "p": self._size(self.features)}
        lacking = {d: sizes.get(axis, 1) for d, axis in zip(core, axes, strict=True)}
        return value.variable.set_dims(lacking | dict(value.sizes)).transpose(..., *core)

    def in_order(self, name: str, variable: xr.Variable) -> Any:
        """The values of an arranged variable, with length 1 along the dimensions that it lacks."""
        core = variable.dims[variable.ndim - len(core_axes(name)) :]
        return variable.set_dims([*self.batch, *core]).data

    def aligned(self, name: str, value: xr.DataArray, twin: Hashable = None) -> xr.DataArray:
        """With its labels in order. Its dimension `twin` runs over the features too."""
        for dim in value.dims:
            own = self.features if dim == twin else dim
            owner, source = self._owners.setdefault(own, (name, value))
            wanted, found = source.indexes.get(own), value.indexes.get(dim)
            if wanted is not None and found is not None:
                if not found.equals(wanted):
                    value = self._reordered(name, value, dim, owner, wanted)
            elif value.sizes[dim] != source.sizes[own]:
                raise ValueError(
                    f"Along {dim!r}, {name} has length {value.sizes[dim]} and {owner} has "
                    f"{source.sizes[own]}, and there are no coordinates to match them by."
                )
        return value

    def _reordered(
        self, name: str, value: xr.DataArray, dim: Hashable, owner: str, wanted: Any
    ) -> xr.DataArray:
        """A row that the value lacks is absent. Any other label that it lacks is an error."""
        if not value.indexes[dim].is_unique:
            raise ValueError(
                f"{name} repeats labels along {dim!r}, so it cannot be matched with {owner}."
            )
        places = value.indexes[dim].get_indexer(wanted)
        if (found := places >= 0).all():
            return value.isel({dim: places})
        if dim != self.rows or not found.any():
            lacking = ", ".join(map(str, wanted[~found][:_SHOWN]))
            raise ValueError(f"Along {dim!r}, {name} lacks labels of {owner}, such as {lacking}.")
        filler = -1 if name == "folds" else np.nan
        return value.isel({dim: places}).where(xr.Variable([dim], found), filler)

    def _size(self, dim: Hashable) -> int:
        return self._owners[dim][1].sizes[dim]

    def with_coordinates(self, result: xr.Dataset) -> xr.Dataset:
        """Those of its dimensions, and y's scalar ones."""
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
