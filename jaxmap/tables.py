"""A regression for each group of a long table, or for each rolling window in each group.

This needs the `tables` extra. It takes a pandas, Polars or Arrow table, and returns the same kind.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

from jaxmap._labelled.frames import over_table
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian

__all__ = ["fit", "posterior"]

_Table = TypeVar("_Table")


def fit(
    table: _Table,
    target: str,
    features: str | Sequence[str],
    prior: Prior,
    *,
    by: str | Sequence[str] | None = None,
    weight: str | None = None,
    window: int | str | timedelta | None = None,
    min_rows: int | None = None,
    time: str | None = None,
    halflife: float | str | timedelta | None = None,
    **options: Any,
) -> _Table:
    """`jaxmap.fit` for each group, in the order of the keys.

    The result has the `by` columns, a column for each feature, and `intercept`, `status`,
    `num_rows`, `rmse` and `r2`. A row with a null or NaN in any column that is used is absent. The
    work is in float64 unless the target and the features are all float32.

    Args:
        table: One row an observation, with the groups in any order.
        target: The column of y.
        features: The columns of X. One of categories or text becomes columns `feature[level]`,
            without the first level if there is an intercept.
        prior: Any.
        by: The columns whose values name a group. With none, the table is one group.
        weight: The column of `sample_weight`.
        window: Fit each row with those before it in its group: this many rows, or those within a
            duration such as `"365D"`. The result then has the table's rows, in their order.
        min_rows: A fit with fewer is `INVALID_INPUT` and NaN, with no warning. The default is the
            whole of a window of rows; or else one for the intercept and each flat Gaussian
            coefficient, and at least 1.
        time: The column or the index that orders the rows. A window holds all the rows of each of
            its instants. By default, any dates that the table has; or else the rows' own order.
        halflife: In place of `window`: all the rows so far, with weights that halve with each so
            many rows, or with each such duration.
        **options: Those of `jaxmap.fit`. `offset`, `groups` and `clusters` name columns. Any number
            here, in the prior or in the likelihood may instead name a column that is constant
            within each group.

    Examples:
        >>> import jaxmap as jm, jaxmap.tables, pandas as pd
        >>> table = pd.DataFrame({"site": list("baab"), "x": [1, 1, 2, 3], "y": [3, 2, 4, None]})
        >>> jm.tables.fit(table, "y", ["x"], jm.Gaussian(scale=float("inf")), by="site").iloc[:, :5]
          site    x  intercept  status  num_rows
        0    a  2.0        0.0       0         2
        1    b  3.0        0.0       0         1
    """
    return over_table("fit", **locals())


def posterior(
    table: _Table,
    target: str,
    features: str | Sequence[str],
    prior: Gaussian,
    *,
    by: str | Sequence[str] | None = None,
    weight: str | None = None,
    window: int | str | timedelta | None = None,
    min_rows: int | None = None,
    time: str | None = None,
    halflife: float | str | timedelta | None = None,
    f_test: Sequence[str] | None = None,
    alternative: str = "two-sided",
    **options: Any,
) -> _Table:
    """`jaxmap.posterior` for each group, with the arguments and the columns of `fit`.

    A feature `x` also gets `x_std`, `x_statistic`, `x_p_value` and `x_log_p_value`. Then come
    `intercept_std`, `noise_scale`, `dof`, and with a random effect `random_scale`.

    Args:
        f_test: Features to test all at once, which adds `f_statistic` and `f_p_value`. A
            category's name stands for all its columns.
        alternative: That of the t tests: `"two-sided"`, `"greater"` or `"less"`.
    """
    return over_table("posterior", **locals())
