"""Answer a request for every group of a long table."""

from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._api.arguments import core_axes
from jaxmap._labelled.columns import Groups, column_names, numbers, selected
from jaxmap._labelled.request import Request
from jaxmap._labelled.table_order import in_time_order
from jaxmap._labelled.times import ABSENT
from jaxmap._labelled.variables import FEATURE, NUM_ROWS, STATUS, TESTS, Variable
from jaxmap._model.labels import agreed_labels, feature_axis, labels_of
from jaxmap._model.priors.base import Prior
from jaxmap._model.status import Status, warn_of_unexpected
from jaxmap._streaming.ragged import padded_rows

_BLANKS = {STATUS: Status.INVALID_INPUT}  # for rows that are in no group


def over_table(
    entry: str,
    native: Any,
    target: Any,
    features: Any,
    prior: Prior,
    by: Any,
    window: int | None,
    min_rows: int | None,
    options: dict[str, Any],
) -> Any:
    """A table of the caller's kind, with a row for each group or for each window."""
    table = nw.from_native(native)
    if not isinstance(table, nw.DataFrame):
        raise TypeError("table is lazy, but its rows are needed. Collect it first.")
    features, by = column_names("features", features), column_names("by", by)
    column_names("target", [target])
    if not features:
        raise ValueError("features names no column.")
    layout = _layout(entry, features)
    if repeated := [k for k, n in Counter([*by, *(x[0] for x in layout)]).items() if n > 1]:
        raise ValueError(
            f"The result would have two columns named {repeated[0]!r}. Rename that feature or key."
        )
    request, given = Request.of(entry, prior, options, min_rows, window)
    agreed_labels(given, [feature_axis("features", features), *labels_of(prior)])

    keys = selected(table, by or [target])
    groups, data = Groups.of(keys, by), [numbers(table, name) for name in (*features, target)]
    shared, of_rows, of_groups = _split(table, groups, given, [*features, target])
    request = request.for_dtypes(*(x.dtype for x in data), unrounded=[of_rows.get("offset")])
    series = groups
    if window is not None or options.get("autocorrelation") is not None:
        series = in_time_order(table, groups, "autocorrelation" if window is None else "window")
    if not (len(table) or by or window):
        series, data = Groups(np.array([1]), np.array([ABSENT])), [_one_row(x) for x in data]
        of_rows = {name: _one_row(x) for name, x in of_rows.items()}
    found = _answers(request, series, data, shared, of_rows, of_groups)
    fewest = request.fewest_rows(shared | of_groups, len(features))
    warn_of_unexpected(found[STATUS], found[NUM_ROWS], fewest, stacklevel=2)

    backend = table.implementation
    columns = [
        nw.new_series(name, np.ascontiguousarray(found[variable][place]), backend=backend)
        for name, variable, place in layout
    ]
    if window is None and not by:
        return nw.from_dict({x.name: x for x in columns}).to_native()
    keys = keys if window else nw.maybe_reset_index(keys[groups.first_rows])
    spare = [] if by or target in (x.name for x in columns) else [target]
    return keys.with_columns(columns).drop(spare).to_native()


def _one_row(empty: np.ndarray) -> np.ndarray:
    """A dataset is marked as too short by the weights of its rows, so it needs one."""
    return np.ones(1, empty.dtype)


def _layout(entry: str, features: Sequence[Any]) -> list[tuple[Any, Variable, Any]]:
    """Each result column's name, its variable, and its place in that."""
    estimate = Variable("coef" if entry == "fit" else "mean", (FEATURE,))
    layout: list[Any] = [(name, estimate, np.s_[:, k]) for k, name in enumerate(features)]
    layout += [(name, Variable(name), ...) for name in ("intercept", "status", "num_rows")]
    if entry == "fit":
        return layout
    for k, feature in enumerate(features):
        for name in ("std", *TESTS):
            layout.append((f"{feature}_{name}", Variable(name, (FEATURE,)), np.s_[:, k]))
    return layout + [
        (name, Variable(name), ...) for name in ("intercept_std", "noise_scale", "dof")
    ]


def _split(
    table: nw.DataFrame, groups: Groups, given: dict[str, Any], fitted: Sequence[Any]
) -> tuple[dict, dict, dict]:
    """The arguments that all groups share, those with a value a row, and with one a group."""
    shared, of_rows, of_groups = {}, {}, {}
    for name, value in given.items():
        axes = core_axes(name)
        is_numbered = axes == ("n",) and isinstance(value, Integral) and value in table.columns
        if is_numbered and name == "offset" and value in fitted:
            raise ValueError(
                f"offset={value} names a column that is fitted. For a constant, write {value}.0; "
                "for that column, add a copy of it under another name."
            )
        if not (isinstance(value, str) or is_numbered or name == "sample_weight"):
            if np.ndim(value) > len(axes) * (axes != ("n",)):
                raise TypeError(
                    f"{name} has shape {np.shape(value)}. For a value that differs between rows "
                    "or groups, give the name of a column."
                )
            shared[name] = value
        elif axes == ("n",):
            of_rows[name] = numbers(table, value)
        else:
            of_groups[name] = _constant(name, value, numbers(table, value), groups)[
                (..., *[None] * len(axes))
            ]
    return shared, of_rows, of_groups


def _constant(name: str, label: str, values: np.ndarray, groups: Groups) -> np.ndarray:
    """Each group's one value. Nulls have no say."""
    if not len(groups.order):
        return np.full(len(groups.lengths), np.nan)
    values, starts = values[groups.order], np.cumsum(groups.lengths) - groups.lengths
    least, most = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    if (least < most).any():
        raise ValueError(f"Column {label!r} varies within a group, but each has one {name}.")
    return least


def _answers(
    request: Request,
    groups: Groups,
    data: list[np.ndarray],
    shared: dict[str, Any],
    of_rows: dict[str, np.ndarray],
    of_groups: dict[str, np.ndarray],
) -> dict[Variable, np.ndarray]:
    """A bucket of groups at a time, each variable in the order of the result's rows."""
    X, y = np.stack(data[:-1], -1), data[-1]
    found: dict[Variable, np.ndarray] = {}
    for members in groups.buckets():
        rows, padding = padded_rows(groups.order, groups.lengths, members)
        arrays = {name: x.take(rows, 0) for name, x in ({"X": X, "y": y} | of_rows).items()}
        arrays["y"][padding | (rows == ABSENT)] = np.nan
        answers = request.answer(arrays | shared | {k: x[members] for k, x in of_groups.items()})
        places, count = (
            (rows[~padding], len(y)) if request.window else (members, len(groups.lengths))
        )
        for variable, values in answers.items():
            values = values[~padding] if request.window else values
            if variable not in found:
                blank = np.nan if values.dtype.kind == "f" else _BLANKS.get(variable, 0)
                found[variable] = np.full((count, *values.shape[1:]), blank, values.dtype)
            found[variable][places] = values
    return found
