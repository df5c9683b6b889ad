"""Answer a request for every group of a long table."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._labelled.columns import Groups, codes, column_names, numbers, selected
from jaxmap._labelled.request import Request
from jaxmap._labelled.table_order import in_time_order
from jaxmap._labelled.times import ABSENT
from jaxmap._labelled.variables import FEATURE, NUM_ROWS, STATUS, TESTS, Variable
from jaxmap._model.arrays import as_array
from jaxmap._model.fields import ROWS, Argument
from jaxmap._model.labels import Axis, agreed_labels, feature_axis, row_axis
from jaxmap._model.priors.base import Prior
from jaxmap._model.row_groups import groups_rows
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
    layout = _layout(entry, features, options.get("random_effect") is not None and not window)
    if repeated := [k for k, n in Counter([*by, *(x[0] for x in layout)]).items() if n > 1]:
        raise ValueError(
            f"The result would have two columns named {repeated[0]!r}. Rename that feature or key."
        )
    if isinstance(rho := options.get("autocorrelation"), str) and rho != "estimate":
        options = options | {"autocorrelation": Autocorrelation(rho)}  # the name of a column
    request, given, earlier = Request.of(entry, prior, options, min_rows, window)
    names, rows = feature_axis("features", features), row_axis("table", nw.maybe_get_index(table))
    agreed_labels(*given.values(), earlier=[names, rows, *earlier])

    keys = selected(table, by or [target])
    groups, data = Groups.of(keys, by), [numbers(table, name) for name in (*features, target)]
    shared, of_rows, of_groups = _split(table, groups, given, [*features, target])
    request = request.for_dtypes(*(x.dtype for x in data), unrounded=[of_rows.get("offset")])
    series = groups
    if window is not None or rho is not None:
        series = in_time_order(table, groups, "window" if rho is None else "autocorrelation")
    if not (len(table) or by or window):
        series, data = Groups(np.array([1]), np.array([ABSENT])), [_one_row(x) for x in data]
        of_rows = {name: _one_row(x) for name, x in of_rows.items()}
    of_rows |= {"X": np.stack(data[:-1], -1), "y": data[-1]}
    arrays_of = partial(_arrays, series, shared, of_rows, of_groups)
    found = _answers(request, series, len(data[-1]), arrays_of)
    fewest = request.fewest_rows(shared | of_groups, len(features))
    explain = partial(_cause, request, series, arrays_of, names)
    warn_of_unexpected(found[STATUS], found[NUM_ROWS], fewest, explain)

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
    return np.ones((1,) * empty.ndim, empty.dtype)


def _layout(
    entry: str, features: Sequence[Any], has_effect: bool
) -> list[tuple[Any, Variable, Any]]:
    """Each result column's name, its variable, and its place in that."""
    estimate = Variable("coef" if entry == "fit" else "mean", (FEATURE,))
    layout: list[Any] = [(name, estimate, np.s_[:, k]) for k, name in enumerate(features)]
    layout += [(name, Variable(name), ...) for name in ("intercept", "status", "num_rows")]
    if entry == "fit":
        return layout
    for k, feature in enumerate(features):
        for name in ("std", *TESTS):
            layout.append((f"{feature}_{name}", Variable(name, (FEATURE,)), np.s_[:, k]))
    last = ["intercept_std", "noise_scale", "dof", *["random_scale"] * has_effect]
    return layout + [(name, Variable(name), ...) for name in last]


def _split(
    table: nw.DataFrame, groups: Groups, given: dict[str, Argument], fitted: Sequence[Any]
) -> tuple[dict, dict, dict]:
    """The arguments that all groups share, those with a value a row, and with one a group."""
    shared, of_rows, of_groups = {}, {}, {}
    for name, value, axes, *_ in given.values():
        if axes == (ROWS, ROWS):
            of_rows[name] = _between_rows(name, value, len(table))
            continue
        is_numbered = axes == (ROWS,) and isinstance(value, Integral) and value in table.columns
        if is_numbered and name == "offset" and value in fitted:
            raise ValueError(
                f"offset={value} names a column that is fitted. For a constant, write {value}.0; "
                "for that column, add a copy of it under another name."
            )
        if not (isinstance(value, str) or is_numbered or name == "sample_weight"):
            if np.ndim(value) > len(axes) * (axes != (ROWS,)):
                raise TypeError(
                    f"{name} has shape {np.shape(value)}. For a value that differs between rows "
                    "or groups, give the name of a column."
                )
            shared[name] = value
        elif axes == (ROWS,):
            of_rows[name] = (codes if groups_rows(given[name]) else numbers)(table, value)
        else:
            of_groups[name] = _constant(name, value, numbers(table, value), groups)[
                (..., *[None] * len(axes))
            ]
    return shared, of_rows, of_groups


def _between_rows(name: str, value: Any, count: int) -> np.ndarray:
    if np.shape(value) != (count, count):
        raise ValueError(
            f"{name} must have a row and a column for each of the table's {count} rows, but has "
            f"shape {np.shape(value)}. For one matrix that all groups share, use jaxmap.xarray."
        )
    return np.asarray(as_array(name, value))


def _constant(name: str, label: str, values: np.ndarray, groups: Groups) -> np.ndarray:
    """Each group's one value. Nulls have no say."""
    if not len(groups.order):
        return np.full(len(groups.lengths), np.nan)
    values, starts = values[groups.order], np.cumsum(groups.lengths) - groups.lengths
    least, most = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    if (least < most).any():
        raise ValueError(f"Column {label!r} varies within a group, but each has one {name}.")
    return least


def _arrays(
    groups: Groups,
    shared: dict[str, Any],
    of_rows: dict[str, np.ndarray],
    of_groups: dict[str, np.ndarray],
    members: np.ndarray,
) -> tuple[dict[str, Any], np.ndarray]:
    """The arrays of some groups, padded to one length; and the table's row in each place."""
    rows, padding = padded_rows(groups.order, groups.lengths, members)
    arrays = {
        name: x.take(rows, 0) if x.ndim == 1 or name == "X" else x[rows[..., None], rows[:, None]]
        for name, x in of_rows.items()
    }
    rows[padding] = ABSENT
    arrays["y"][rows == ABSENT] = np.nan
    return arrays | shared | {name: x[members] for name, x in of_groups.items()}, rows


def _answers(
    request: Request, groups: Groups, num_rows: int, arrays_of: Callable
) -> dict[Variable, np.ndarray]:
    """A bucket of groups at a time, each variable in the order of the result's rows."""
    found: dict[Variable, np.ndarray] = {}
    for members in groups.buckets():
        arrays, rows = arrays_of(members)
        real = rows != ABSENT if request.windows else ...
        places, count = (
            (rows[real], num_rows) if request.windows else (members, len(groups.lengths))
        )
        for variable, values in request.answer(arrays).items():
            values = values[real]
            if variable not in found:
                blank = np.nan if values.dtype.kind == "f" else _BLANKS.get(variable, 0)
                found[variable] = np.full((count, *values.shape[1:]), blank, values.dtype)
            found[variable][places] = values
    return found


def _cause(
    request: Request,
    groups: Groups,
    arrays_of: Callable,
    features: Axis,
    status: Status,
    index: list[int],
) -> str | None:
    """Why this row of the result has this status."""
    member, place = index[0], []
    if request.windows:
        if not len(found := np.flatnonzero(groups.order == index[0])):
            return "The row is in no group."
        member = int(np.searchsorted(ends := np.cumsum(groups.lengths), found[0], "right"))
        place = [int(found[0] - ends[member] + groups.lengths[member])]
    return request.cause(arrays_of(np.array([member]))[0], features, status, [0, *place])
