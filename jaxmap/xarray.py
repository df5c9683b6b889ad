"""A regression along one dimension of a cube, for every position on the others.

This needs the `xarray` extra. Arguments are matched by dimension name and by coordinate, in any
order. A cube that Dask holds gives lazy results.
"""

from collections.abc import Hashable
from typing import Any

import xarray as xr

from jaxmap._labelled.cubes import over_cube
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian

__all__ = ["fit", "posterior", "tune"]


def fit(
    X: xr.DataArray | xr.Dataset,
    y: xr.DataArray,
    prior: Prior,
    *,
    dim: Hashable,
    min_rows: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """`jaxmap.fit` along `dim`: the fields of a `Fit` as variables, and `num_rows`.

    A row with NaN in X, y, its weight or its offset is absent, and so is one whose label along
    `dim` they do not all have. `autocorrelation` follows the times along `dim`. The work is in
    float64 unless float32 holds y, X and the offset as they are.

    Args:
        X: It has `dim`, one dimension of features that y lacks, and any of y's others. The
            variables of a Dataset are its features, and a DataArray with no such dimension is one.
        y: The cube.
        prior: Any. Its arrays may be DataArrays.
        dim: The dimension of the rows.
        min_rows: A dataset with fewer is `INVALID_INPUT` and NaN, with no warning. The default is
            one for the intercept and each flat Gaussian coefficient, and at least 1.
        **options: Those of `jaxmap.fit`. Whatever differs between datasets is a DataArray. The
            `groups` of a `RandomEffect` may name a coordinate.

    Examples:
        >>> import jaxmap as jm, jaxmap.xarray, xarray as xr
        >>> y = xr.DataArray([[1, 0], [3, None], [5, -2]], dims=["time", "site"]).astype(float)
        >>> X, flat = xr.DataArray([0, 1, 2], dims="time"), jm.Gaussian(scale=float("inf"))
        >>> result = jm.xarray.fit(X, y, flat, dim="time", fit_intercept=True)
        >>> result["coef"].round(3).values.tolist(), result["num_rows"].values.tolist()
        ([[2.0], [-1.0]], [3, 2])
    """
    return over_cube("fit", X, y, prior, dim, min_rows, options)


def posterior(
    X: xr.DataArray | xr.Dataset,
    y: xr.DataArray,
    prior: Gaussian,
    *,
    dim: Hashable,
    min_rows: int | None = None,
    contrast: Any = None,
    **options: Any,
) -> xr.Dataset:
    """`jaxmap.posterior` along `dim`, with arguments as for `fit`.

    The variables are `mean`, `std`, `intercept`, `intercept_std`, `status`, `log_evidence`,
    `noise_scale`, `dof`, `autocorrelation`, `random_scale` and `num_rows`; and of a t test of each
    coefficient, `statistic`, `p_value` and `log_p_value`.

    Args:
        contrast: Weights along the features, with at most one other dimension. The test is then of
            these, and has an `effect` and an `effect_std`.
    """
    return over_cube("posterior", X, y, prior, dim, min_rows, options, contrast)


def tune(
    X: xr.DataArray | xr.Dataset,
    y: xr.DataArray,
    prior: Prior,
    *,
    dim: Hashable,
    min_rows: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """`jaxmap.tune` along `dim`, with arguments as for `fit`. All datasets share `scales`.

    The variables are `coef`, `intercept`, `noise_scale`, `score`, `status`, `at_edge`, `num_rows`
    and the tuned prior's scale or matrix under its own name, such as `scale`.
    """
    return over_cube("tune", X, y, prior, dim, min_rows, options)
