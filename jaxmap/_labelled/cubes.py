"""Answer a request for every dataset of a cube."""

import json
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxmap._labelled.categories import Category
from jaxmap._labelled.dimensions import Dimensions, design, new_columns
from jaxmap._labelled.request import Request
from jaxmap._labelled.scores import MEANS
from jaxmap._labelled.variables import (
    CONTRAST,
    FEATURE,
    GROUP,
    NUM_ROWS,
    OTHER_FEATURE,
    STATUS,
    Tests,
)
from jaxmap._model.fields import FEATURES, ROWS, Argument
from jaxmap._model.labels import feature_axis
from jaxmap._model.named_contrasts import by_position, is_named
from jaxmap._model.priors.base import Prior
from jaxmap._model.row_groups import groups_rows
from jaxmap._model.status import Status, warn_of_unexpected

# The CF conventions' way to say what the codes mean.
_FLAGS = {
    "flag_values": np.array(list(Status), np.int32),
    "flag_meanings": " ".join(status.name for status in Status),
}


def over_cube(
    entry: str,
    X: Any,
    y: Any,
    prior: Prior,
    dim: Hashable,
    min_rows: int | None,
    options: dict[str, Any],
    contrast: Any = None,
    f_test: Any = None,
    alternative: str = "two-sided",
) -> xr.Dataset:
    """The variables of `entry`'s result, which are lazy if any argument is."""
    X, columns = design(X, y, dim, options.get("fit_intercept", False))
    dims = Dimensions(X, y, dim)
    names = {FEATURE: dims.features, OTHER_FEATURE: f"{dims.features}_2", GROUP: "group"}
    if isinstance(options.get("groups"), xr.DataArray):
        options = options | {"groups": dims.aligned("groups", options["groups"]).values}
    named = (
        by_position(contrast, columns.labels, len(columns.labels)) if is_named(contrast) else None
    )
    contrast = None if named is not None else contrast
    if np.ndim(options.get("scales", 0)) > 1 or np.ndim(contrast) > 2:
        raise ValueError("All datasets share scales and contrast, so give them no batch dimension.")
    names[CONTRAST] = "contrast"
    if isinstance(contrast, xr.DataArray):
        contrast = dims.aligned("contrast", contrast).transpose(..., dims.features)
        names[CONTRAST] = contrast.dims[0]

    request, given, earlier = Request.of(entry, prior, options, min_rows)
    given |= {k: dims.with_labels(x) for k, x in given.items() if groups_rows(x)}
    dims.check_plain(
        [*given.values(), Argument("contrast", contrast, (CONTRAST, FEATURES))], earlier
    )
    given = {"y": request.argument("y", y), "X": request.argument("X", X)} | given
    arrays = {name: dims.arranged(argument) for name, argument in given.items()}
    if option := request.ordering_option:
        of_rows = [k for k, x in given.items() if ROWS in x.axes]
        arrays = dims.in_time_order(arrays, of_rows, X, option, request.lags)
    tests = Tests(
        named if contrast is None else np.asarray(contrast), columns.joint(f_test), alternative
    )
    request = request._replace(tests=tests, categories=columns.categories)
    varying = {
        k: dims.in_order(x, given[k].axes) for k, x in arrays.items() if isinstance(x, xr.Variable)
    }
    plain = {name: x for name, x in arrays.items() if name not in varying}
    # A design that float32 holds exactly, such as a count of days, need not widen the cube.
    dtypes = arrays["y"].dtype, *[arrays["X"].dtype] * jax.config.jax_enable_x64
    request = request.for_dtypes(*dtypes, unrounded=[varying["X"], (varying | plain).get("offset")])
    found: dict[Any, Any]
    if all(dims.batch.values()) and any(arrays[name].chunks is not None for name in varying):
        from jaxmap._labelled.graph import lazy_answer  # Dask is no part of the extra

        found = lazy_answer(request, varying, plain, len(dims.batch))
    else:
        found = {name: np.array(x) for name, x in request.answer(varying | plain).items()}
        fewest = request.fewest_rows(varying | plain, X.sizes[dims.features])
        features = feature_axis("X", X.indexes.get(dims.features))
        explain = partial(request.cause, varying | plain, features)
        warn_of_unexpected(found[STATUS], found[NUM_ROWS], fewest, explain)

    result = xr.Dataset()
    for (name, axes), values in found.items():
        if name in dims.batch or name == dims.features:
            raise ValueError(
                f"A dimension is named {name!r}, as a variable of the result is. Rename it."
            )
        result[name] = [*dims.batch, *(names[axis] for axis in axes)], values
    result["status"].attrs = dict(_FLAGS)
    # What `predicted` needs, in forms that NetCDF and Zarr keep.
    notes = {
        "link": request.call.model.link,
        "categories": columns.categories and json.dumps(columns.categories),
    }
    result.attrs = {name: text for name, text in notes.items() if text}
    return dims.with_coordinates(result)


def predicted(result: xr.Dataset, X: Any, offset: Any) -> xr.DataArray:
    """The mean of y, in xarray's own operations, which are lazy if their operands are."""
    if not isinstance(result, xr.Dataset) or not {"coef", "mean"} & set(result):
        raise TypeError("result must be a Dataset from jaxmap.xarray, with its coef or mean.")
    coef = result["coef" if "coef" in result else "mean"]
    if len(features := [d for d in coef.dims if d not in result["intercept"].dims]) != 1:
        raise ValueError("The result's coefficients must still have their dimension of features.")
    categories = [Category(*x) for x in json.loads(result.attrs.get("categories", "[]"))]
    total = result["intercept"] if offset is None else result["intercept"] + offset
    for k, column in enumerate(new_columns(X, coef, features[0], categories)):
        # A level that a dataset lacks spoils only the rows that have it.
        term = coef.isel({features[0]: k}, drop=True) * column
        total = total + term.where(column.reindex_like(term) != 0, 0)
    return MEANS[result.attrs.get("link")](total).rename("prediction")
