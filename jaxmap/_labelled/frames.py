"""Answer a request for every group of a long table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.problem import blank
from jaxmap._labelled import spans
from jaxmap._labelled.categories import Columns
from jaxmap._labelled.columns import (
    Groups,
    codes,
    column_names,
    is_category,
    levels,
    numbers,
    selected,
)
from jaxmap._labelled.request import Request
from jaxmap._labelled.spans import Batch, Spans
from jaxmap._labelled.table_order import Series, by_time, in_time_order
from jaxmap._labelled.variables import (
    FEATURE,
    NUM_ROWS,
    OF_AN_F_TEST,
    SCORES,
    STATUS,
    TESTS,
    Tests,
    Variable,
)
from jaxmap._model.arrays import as_array
from jaxmap._model.clocks import repeated_times
from jaxmap._model.fields import FEATURES, ROWS, Argument
from jaxmap._model.labels import Axis, agreed_labels, feature_axis, row_axis
from jaxmap._model.priors.base import Prior
from jaxmap._model.row_groups import NO_LABEL, groups_rows
from jaxmap._model.status import Status, warn_of_unexpected
from jaxmap._model.time_steps import ABSENT, with_absent_rows
from jaxmap._runtime.chunks import require_memory
from jaxmap._streaming.windows import Windows, check_decay

_BLANKS = {STATUS: Status.INVALID_INPUT}  # for rows that are in no group


def over_table(
    entry: str,
    table: Any,
    target: Any,
    features: Any,
    prior: Prior,
    by: Any,
    weight: Any,
    time: Any,
    window: Any,
    halflife: Any,
    min_rows: int | None,
    options: dict[str, Any],
    f_test: Any = None,
    alternative: str = "two-sided",
) -> Any:
    """A table of the caller's kind, with a row for each group or for each window."""
    if not isinstance(table := nw.from_native(table), nw.DataFrame):
        raise TypeError("table is lazy, but its rows are needed. Collect it first.")
    features, by = column_names("features", features), column_names("by", by)
    column_names("target", [target])
    if not features:
        raise ValueError("features names no column.")
    request, given, earlier = Request.of(entry, prior, _with(weight, options), min_rows)
    request, rolls = _for_windows(request, window, halflife), (window, halflife) != (None, None)
    columns, X = _design(table, features, request.call.options.fit_intercept)
    tests = Tests(None, columns.joint(f_test), alternative)
    request = request._replace(tests=tests, categories=columns.categories)
    layout = _layout(entry, columns.labels, tests, options.get("random_effect") is not None)
    if repeated := [k for k, n in Counter([*by, *(x[0] for x in layout)]).items() if n > 1]:
        raise ValueError(
            f"The result would have two columns named {repeated[0]!r}. Rename that feature or key."
        )
    names, rows = (
        feature_axis("features", columns.labels),
        row_axis("table", nw.maybe_get_index(table)),
    )
    given = {name: _by_column(x, features, columns) for name, x in given.items()}
    agreed_labels(*given.values(), earlier=[names, rows, *earlier])

    keys, y = selected(table, by or [target]), numbers(table, target)
    groups = Groups.of(keys, by)
    shared, of_rows, of_groups = _split(table, groups, given, [*features, target])
    request = request.for_dtypes(X.dtype, y.dtype, unrounded=[of_rows.get("offset")])
    if time is not None:
        ordered = by_time(table, groups, time)
    elif option := request.ordering_option or "window" * rolls:
        ordered = in_time_order(table, groups, option, target, by)
    else:
        ordered = Series(groups)
    series, windows = _series(request, ordered, time is not None, window, halflife)
    arrays = _Arrays(series, windows, shared, of_rows | {"X": X, "y": y}, of_groups)
    fewest = request.fewest_rows(shared | of_groups, len(columns.labels))
    least = np.min(fewest) if np.size(fewest) else 0
    found, ends = _answers(request, arrays, _batches(request, arrays, window), int(least)), None
    if rolls:
        ends, fewest = _positions(arrays, len(table)), np.max(fewest, initial=0)
        found = {variable: found[variable].take(ends, 0) for variable in {x[1] for x in layout}}
    explain = partial(_cause, request, arrays, names, ends)
    warn_of_unexpected(found[STATUS], found[NUM_ROWS], fewest, explain)

    backend = table.implementation
    results = [
        nw.new_series(name, np.ascontiguousarray(found[variable][place]), backend=backend)
        for name, variable, place in layout
    ]
    if not (rolls or by):
        return nw.from_dict({x.name: x for x in results}).to_native()
    keys = keys if rolls else nw.maybe_reset_index(keys[groups.first_rows])
    spare = [] if by or target in (x.name for x in results) else [target]
    return keys.with_columns(results).drop(spare).to_native()


def _with(weight: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options of the plain call, in which a string names a column."""
    if "sample_weight" in options or not isinstance(weight, str | Integral | None):
        raise TypeError("Give the weights as the name of a column, in weight.")
    if isinstance(rho := options.get("autocorrelation"), str) and rho != "estimate":
        options = options | {"autocorrelation": Autocorrelation(rho)}
    return options | {"sample_weight": weight}


def _for_windows(request: Request, window: Any, halflife: Any) -> Request:
    if halflife is not None:
        if window is not None:
            raise TypeError("Give one of window and halflife.")
        check_decay(request.call)
        if spans.duration("halflife", halflife) is None:
            Windows.decaying(halflife, 0)
    elif window is not None and spans.duration("window", window) is None:
        return request._replace(min_rows=Windows.checked(window, request.min_rows).min_rows)
    return request


def _design(
    table: nw.DataFrame, features: list[Any], fit_intercept: bool
) -> tuple[Columns, np.ndarray]:
    if repeated := [name for name, count in Counter(features).items() if count > 1]:
        raise ValueError(f"features has {repeated[0]!r} twice.")
    coded = {name: codes(table, name) for name in features if is_category(table, name)}
    plain = {name: numbers(table, name) for name in features if name not in coded}
    found = {k: levels(table, k, coded[k]) if k in coded else None for k in features}
    columns, dtype = Columns.of(found, fit_intercept), np.result_type(np.float32, *plain.values())
    require_memory(blank(dtype, len(table), len(columns.labels)))
    parts = {k: x[:, None] for k, x in plain.items()}
    for name, known, _, has_reference in columns.categories:
        own = coded[name][:, None]
        parts[name] = np.where(
            own == NO_LABEL, np.float32("nan"), own == np.arange(has_reference, len(known))
        )
    return columns, np.concatenate([parts[k] for k in features if k in parts], 1, dtype=dtype)


def _by_column(argument: Argument, features: list[Any], columns: Columns) -> Argument:
    """A prior's value for a categorical feature holds for all its columns."""
    is_by_feature = np.shape(argument.value) == (len(features),) != (len(columns.labels),)
    if argument.axes != (FEATURES,) or not is_by_feature:
        return argument
    agreed_labels(argument, earlier=[feature_axis("features", features)])
    return argument._replace(value=np.asarray(argument.value)[columns.owners])


def _layout(
    entry: str, features: Sequence[Any], tests: Tests, has_effect: bool
) -> list[tuple[Any, Variable, Any]]:
    """Each result column's name, its variable, and its place in that."""
    estimate = Variable("coef" if entry == "fit" else "mean", (FEATURE,))
    layout: list[Any] = [(name, estimate, np.s_[:, k]) for k, name in enumerate(features)]
    layout += [(name, Variable(name), ...) for name in ("intercept", "status", "num_rows")]
    last = [*SCORES, *OF_AN_F_TEST * (tests.joint is not None)]
    if entry == "posterior":
        for k, feature in enumerate(features):
            for name in ("std", *TESTS):
                layout.append((f"{feature}_{name}", Variable(name, (FEATURE,)), np.s_[:, k]))
        names = ["intercept_std", "noise_scale", "dof", *["random_scale"] * has_effect]
        last = [*map(Variable, names), *last]
    return layout + [(x.name, x, ...) for x in last]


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


def _series(
    request: Request, series: Series, whole_instants: bool, window: Any, halflife: Any
) -> tuple[Groups, Spans | None]:
    """The groups with any absent rows that the request needs, and any windows over them."""
    (groups, times, name), windows = series, None
    if (window, halflife) != (None, None):
        windows = spans.spans_of(groups, times, whole_instants, window, halflife)
    if times is None or (option := request.ordering_option) is None:
        return groups, windows
    if series.repeats:
        raise repeated_times(option, name)
    rows, lengths, places = with_absent_rows(
        name, times, groups.order, groups.lengths, request.lags
    )
    return Groups(lengths, rows), windows and windows.moved_to(places, len(rows))


class _Arrays(NamedTuple):
    """A table's arguments: those that all groups share, those of each row and of each group."""

    series: Groups
    windows: Spans | None
    shared: dict[str, Any]
    of_rows: dict[str, np.ndarray]
    of_groups: dict[str, np.ndarray]

    def entries(self, rows: int) -> int:
        """About how many numbers a dataset of this many rows takes, with its covariance."""
        p = self.of_rows["X"].shape[1]
        squares = sum(x.ndim == 2 for name, x in self.of_rows.items() if name != "X")
        return rows * (p + len(self.of_rows) + squares * rows) + p * min(p, rows)

    def of(self, batch: Batch) -> dict[str, Any]:
        """The arrays of a batch's datasets, by argument."""
        positions = batch.positions
        rows = np.append(self.series.order, ABSENT)[positions]
        arrays = {}
        for name, x in self.of_rows.items():
            is_square = x.ndim == 2 and name != "X"
            x = x if len(x) else np.ones((1, 1) if is_square else (1, *x.shape[1:]), x.dtype)
            arrays[name] = x[rows[..., None], rows[:, None]] if is_square else x.take(rows, 0)
        arrays["y"][rows == ABSENT] = np.nan
        if self.windows is not None and self.windows.age is not None:
            arrays["age"] = np.append(self.windows.age, 0)[positions]
        return arrays | self.shared | {name: x[batch.members] for name, x in self.of_groups.items()}


def _batches(request: Request, arrays: _Arrays, window: Any) -> Iterator[Batch]:
    series, windows = arrays[:2]
    if windows is None:
        return spans.whole_series(series)
    is_last = windows.last == np.arange(len(windows.last))
    if request.needs_rows or not len(is_last):
        ends = np.flatnonzero(is_last & (series.order != ABSENT))
        return spans.each_window(series, windows, ends, arrays.entries)
    if windows.age is not None:
        return spans.whole_series(series, len(is_last))
    if spans.duration("window", window) is None and is_last.all():
        return spans.whole_series(series, window)
    return spans.as_even_windows(series, windows.first)


def _answers(
    request: Request, arrays: _Arrays, batches: Iterator[Batch], fewest: int
) -> dict[Variable, np.ndarray]:
    """Each variable for each group, or for each position and one more, which is blank."""
    found: dict[Variable, np.ndarray] = {}
    count = len(arrays.series.lengths) if arrays.windows is None else len(arrays.series.order) + 1
    for batch in batches:
        windows = None if batch.window is None else Windows(batch.window, fewest)
        for variable, values in request._replace(windows=windows).answer(arrays.of(batch)).items():
            values = values[batch.taken]
            if variable not in found:
                filler = np.nan if values.dtype.kind == "f" else _BLANKS.get(variable, 0)
                found[variable] = np.full((count, *values.shape[1:]), filler, values.dtype)
            found[variable][batch.places] = values
    return found


def _positions(arrays: _Arrays, count: int) -> np.ndarray:
    """For each of a table's rows, the position at which its window ends, or `ABSENT`."""
    assert arrays.windows is not None
    ends = np.full(count + 1, ABSENT)
    ends[arrays.series.order] = arrays.windows.last
    return ends[:-1]


def _cause(
    request: Request, arrays: _Arrays, features: Axis, ends: Any, status: Status, index: list[int]
) -> str | None:
    """Why this row of the result has this status."""
    if arrays.windows is None:
        batch = next(spans.whole_series(arrays.series, members=np.array(index)))
    elif ends[index[0]] == ABSENT:
        return "The row is in no group, or has no time."
    else:
        batch = next(spans.each_window(arrays.series, arrays.windows, ends[index], arrays.entries))
    return request.cause(arrays.of(batch), features, status, [0])
