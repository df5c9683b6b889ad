"""A regression for each group of a long table, or for each rolling window in each group.

This needs the `tables` extra. It takes a pandas, Polars or Arrow table, and returns the same kind.
"""

from collections.abc import Sequence
from numbers import Integral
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
    window: int | None = None,
    min_rows: int | None = None,
    **options: Any,
) -> _Table:
    """`jaxmap.fit` for each group, in the order of the keys.

    The result has the `by` columns, a column for each feature, and `intercept`, `status` and
    `num_rows`. A row with a null or NaN in any column that is used is absent. The work is in
    float64 unless the target and the features are all float32.

    Args:
        table: One row an observation, with the groups in any order.
        target: The column of y.
        features: The columns of X.
        prior: Any.
        by: The columns whose values name a group. With none, the table is one group.
        weight: The column of `sample_weight`.
        window: Fit each row with the `window - 1` before it in its group, as `rolling` does. The
            result then has the table's rows, in their order. A window and `autocorrelation` follow
            the times in the index or in a column, or with none, the order of the rows.
        min_rows: A fit with fewer is `INVALID_INPUT` and NaN, with no warning. The default is the
            whole window; or one for the intercept and each flat Gaussian coefficient, at least 1.
        **options: Those of `jaxmap.fit`. `offset` and the `groups` of a `RandomEffect` name
            columns. Any number here, in the prior or in the likelihood may instead name a column
            that is constant within each group.

    Examples:
        >>> import jaxmap as jm, jaxmap.tables, pandas as pd
        >>> table = pd.DataFrame({"site": list("baab"), "x": [1, 1, 2, 3], "y": [3, 2, 4, None]})
        >>> jm.tables.fit(table, "y", ["x"], jm.Gaussian(scale=float("inf")), by="site").round(3)
          site    x  intercept  status  num_rows
        0    a  2.0        0.0       0         2
        1    b  3.0        0.0       0         1
    """
    return over_table(
        "fit", table, target, features, prior, by, window, min_rows, _with(weight, options)
    )


def posterior(
    table: _Table,
    target: str,
    features: str | Sequence[str],
    prior: Gaussian,
    *,
    by: str | Sequence[str] | None = None,
    weight: str | None = None,
    window: int | None = None,
    min_rows: int | None = None,
    **options: Any,
) -> _Table:
    """`jaxmap.posterior` for each group, with the arguments and the columns of `fit`.

    A feature `x` also gets `x_std`, `x_statistic`, `x_p_value` and `x_log_p_value`. Last come
    `intercept_std`, `noise_scale` and `dof`; and a random effect's `random_scale`, outside windows.
    """
    options = _with(weight, options)
    return over_table("posterior", table, target, features, prior, by, window, min_rows, options)


def _with(weight: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if "sample_weight" in options or not isinstance(weight, str | Integral | None):
        raise TypeError("Give the weights as the name of a column, in weight.")
    return options | {"sample_weight": weight}
