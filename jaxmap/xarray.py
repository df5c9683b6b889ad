"""A regression along one dimension of a cube, for every position on the others.

This needs the `xarray` extra. Arguments are matched by dimension name and by coordinate, in any
order. A cube that Dask holds gives lazy results.
"""

from collections.abc import Hashable
from typing import Any

import xarray as xr

from jaxmap._labelled.cubes import over_cube, predicted
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian

__all__ = ["fit", "posterior", "predict", "tune"]


def fit(
    X: xr.DataArray | xr.Dataset,
    y: xr.DataArray,
    prior: Prior,
    *,
    dim: Hashable,
    min_rows: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """`jaxmap.fit` along `dim`: the fields of a `Fit` as variables; `rmse`, `r2`, `num_rows`.

    A row with NaN in X, y, its weight or its offset is absent, and so is one whose label along
    `dim` they do not all have. `autocorrelation` and `lags` follow the times along `dim`. The work
    is in float64 unless float32 holds y, X and the offset as they are.

    Args:
        X: It has `dim`, one dimension of features that y lacks, and any of y's others. The
            variables of a Dataset are its features, and a DataArray with no such dimension is one.
            A feature of text becomes columns `feature[level]`.
        y: The cube.
        prior: Any. Its arrays may be DataArrays.
        dim: The dimension of the rows.
        min_rows: A dataset with fewer is `INVALID_INPUT` and NaN, with no warning. The default is
            one for the intercept and each flat Gaussian coefficient, and at least 1.
        **options: Those of `jaxmap.fit`. Whatever differs between datasets is a DataArray. The
            `groups` of a `RandomEffect` and the `clusters` of a `Sandwich` may name a coordinate.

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
    f_test: Any = None,
    alternative: str = "two-sided",
    **options: Any,
) -> xr.Dataset:
    """`jaxmap.posterior` along `dim`, with arguments as for `fit`.

    The variables are `mean`, `std`, `intercept`, `intercept_std`, `status`, `log_evidence`,
    `noise_scale`, `dof`, `autocorrelation`, `random_scale`, `rmse`, `r2` and `num_rows`; and of a
    t test of each coefficient, `statistic`, `p_value` and `log_p_value`.

    Args:
        contrast: Weights along the features, with at most one other dimension; or names, as for
            `Posterior.t_test`. The test is then of these, and has an `effect` and an `effect_std`.
        f_test: Features to test all at once, which adds `f_statistic` and `f_p_value`.
        alternative: That of the t tests: `"two-sided"`, `"greater"` or `"less"`.
    """
    return over_cube(
        "posterior", X, y, prior, dim, min_rows, options, contrast, f_test, alternative
    )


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

    The variables are `coef`, `intercept`, `noise_scale`, `score`, `status`, `at_edge`, `rmse`,
    `r2`, `num_rows` and the tuned prior's scale or matrix under its own name, such as `scale`.
    """
    return over_cube("tune", X, y, prior, dim, min_rows, options)


def predict(
    result: xr.Dataset, X: xr.DataArray | xr.Dataset, *, offset: Any = None
) -> xr.DataArray:
    """The mean of y at the rows of X, under each dataset's fit. It is lazy if either argument is.

    Args:
        result: From `fit`, `posterior` or `tune`, or a selection of that along the batch.
        X: As for `fit`, with the same features in any order.
        offset: Added to the predictor.
    """
    return predicted(result, X, offset)
