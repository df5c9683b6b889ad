"""The labels of pandas, Polars and xarray objects, which must agree, as values pair by position.

Labels that have nothing to do with each other, such as dates and a reset index, say nothing about
the order. Labels that match in another order, or in part, do; and nothing can tell what is meant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxmap._model.clocks import clock_among, index_labels, repeated_times
from jaxmap._model.fields import FACTORS, FEATURES, ROWS, Argument, arguments_of, parts_of
from jaxmap._model.row_groups import groups_rows

T = TypeVar("T")
_SHOWN = 4
# About this many labels, spread evenly, decide whether two long indexes are related.
_SAMPLED = 2000


class Axis(NamedTuple):
    """One labelled axis of an argument or of a result."""

    owner: str
    role: str
    dimension: str | None  # xarray's name for it
    labels: Any


def batch_role(place: int) -> str:
    """The role of the batch axis that is this far from the end of the batch."""
    return f"datasets (axis {-place})"


def _axes(argument: Argument) -> list[Axis]:
    name, value = argument.name, argument.value
    found: list[tuple[str | None, Any]]
    if hasattr(value, "indexes") and hasattr(value, "dims"):
        found = [(str(dimension), value.indexes.get(dimension)) for dimension in value.dims]
    elif hasattr(value, "iloc"):
        found = [(None, labels) for labels in value.axes]
    elif hasattr(value, "schema") and hasattr(value, "columns"):
        found = [(None, None), (None, getattr(value, "column_names", None) or value.columns)]
    else:
        return []
    roles = [*map(batch_role, range(len(found), 0, -1)), *argument.axes]
    return [
        Axis(name, role, *axis) for role, axis in zip(roles[-len(found) :], found, strict=False)
    ]


def _is_index(labels: Any) -> bool:
    return hasattr(labels, "nlevels")


def _same(ours: Any, theirs: Any) -> bool:
    return ours.equals(theirs) if _is_index(ours) else np.array_equal(ours, theirs)


def _among(labels: Any, others: Any) -> np.ndarray:
    if _is_index(labels):
        return labels.isin(others)
    return np.fromiter(map(set(others).__contains__, labels), bool, len(labels))


def _held(few: Any, labels: Any) -> np.ndarray:
    """Which of a few labels are among these. Only the few are hashed."""
    return _among(few, labels[_among(labels, few)])


def _kind(labels: Any) -> tuple[int, bool]:
    """Labels of two kinds never match: their number of levels, and whether they may be text."""
    if not _is_index(labels):
        return 1, True
    values = getattr(labels, "categories", labels)
    return labels.nlevels, values.inferred_type.startswith(("string", "mixed"))


def _comparable(ours: Any, theirs: Any) -> tuple[Any, Any]:
    """Two pandas indexes, which compare quickly, or else two arrays of text."""
    if not (_is_index(ours) and _is_index(theirs)):
        return np.array(list(map(str, ours)), object), np.array(list(map(str, theirs)), object)
    return _spelt_like(ours, theirs), _spelt_like(theirs, ours)


def _spelt_like(index: Any, other: Any) -> Any:
    """Numbers or dates as text, if the other index has them so, as the header of a file does."""
    if index.dtype.kind in "iufM" and other.inferred_type == "string":
        return index.astype(str) if other.isin(_sample(index).astype(str)).any() else index
    return index


def _sample(labels: Any) -> Any:
    return labels[:: len(labels) // _SAMPLED + 1]


def _is_numbering(labels: Any) -> bool:
    """Whether these are 0, 1, 2 and so on, which meet other whole numbers by chance."""
    return all(str(labels[k]) == str(k) for k in _sample(range(len(labels))))


def _are_related(ours: Any, theirs: Any) -> bool:
    """Whether each holds half of the other's labels, or one that is in another place."""
    sample, beside = _sample(ours), _sample(theirs)
    shared = _held(sample, theirs)
    if not shared.any():
        return False
    if min(shared.mean(), _held(beside, ours).mean()) >= 0.5:
        return True
    moved = not _same(sample[shared], beside[shared])
    return moved and not (_is_numbering(ours) or _is_numbering(theirs))


def listed(labels: Any) -> str:
    """The first few of these labels, for a message."""
    # To iterate over a MultiIndex, however short, would make objects of all its levels.
    return f"[{', '.join(str(labels[k]) for k in range(min(len(labels), _SHOWN)))}]"


def _mismatch(ours: Axis, theirs: Axis) -> str:
    """Where two related axes part, and how to go on."""
    a, b = ours.labels, theirs.labels
    first, last = 0, len(a)
    while first < last:
        part = slice(first, middle := (first + last) // 2 + 1)
        first, last = (middle, last) if _same(a[part], b[part]) else (first, middle - 1)
    own, end = "", first + _SAMPLED
    for owner, few, others in (ours.owner, a[first:end], b), (theirs.owner, b[first:end], a):
        if len(strays := few[~_held(few, others)]):
            own += f" Only {owner} has {listed(strays)}."
    # Among very many labels, one that the other lacks may lie beyond those that were sought.
    fault = f"{'the same ' * (len(a) <= end)}labels in different orders"
    fault = "labels that match only in part" if own else fault
    return (
        f"The {ours.role} of {ours.owner} and of {theirs.owner} have {fault}: from position "
        f"{first}, {listed(a[first:])} and {listed(b[first:])}.{own} jaxmap pairs values by "
        "position. Give both the same labels in one order, as y.loc[X.index] or X_new[X.columns] "
        "does; or, if the positions are right, as when one is lagged on purpose, drop the labels "
        "of one with .to_numpy()."
    )


def _compare(ours: Axis, theirs: Axis) -> None:
    if ours.dimension and ours.dimension == theirs.dimension and ours.role != theirs.role:
        raise ValueError(
            f"The dimension {ours.dimension!r} is the {ours.role} of {ours.owner}, but the "
            f"{theirs.role} of {theirs.owner}. Transpose one: batch dimensions come first."
        )
    a, b = ours.labels, theirs.labels
    if ours.role != theirs.role or a is None or b is None or a is b:
        return
    if len(a) != len(b):
        # Other lengths are an error of shape, but the value for one feature would spread to all.
        one, every = sorted((a, b), key=len)
        is_named = ours.role == FEATURES and len(one) == 1 and not _is_numbering(one)
        if not (is_named and str(one[0]) in map(str, every)):
            return
    a, b = _comparable(a, b)
    if _kind(a) != _kind(b) or _same(a, b):
        return
    if len(a) != len(b) or _are_related(a, b):
        raise ValueError(_mismatch(ours._replace(labels=a), theirs._replace(labels=b)))


def agreed_labels(*given: Any, earlier: Sequence[Axis] = ()) -> list[Axis]:
    """Check the labels of arguments, or of trees of them, and return those for a result."""
    axes = list(earlier)
    for one in given:
        axes += [] if isinstance(one, Argument) else labels_within(one)
        for argument in [one] if isinstance(one, Argument) else arguments_of(one).values():
            check_one_grouping(argument)
            axes += _axes(argument)
    for k, ours in enumerate(axes):
        for theirs in axes[k + 1 :]:
            _compare(ours, theirs)
    lasting = (x for x in reversed(axes) if x.role not in (ROWS, FACTORS) and x.labels is not None)
    return list({x.role: x._replace(owner="the earlier data") for x in lasting}.values())


def check_one_grouping(argument: Argument) -> None:
    """Raise if the labels of the rows' groups look like several groupings, to be used at once."""
    if not groups_rows(argument):
        return
    if isinstance(value := argument.value, list | tuple):
        are_names = len(value) == 2 and all(isinstance(x, str) for x in value)
        are_several = are_names or (len(value) > 1 and all(map(np.ndim, value)))
    else:
        shape: tuple[int, ...] = getattr(value, "shape", ())
        are_several = len(shape) == 2 and shape[0] > shape[1] == 2 and not hasattr(value, "dims")
    if are_several:
        raise ValueError(
            f"{argument.name} seems to hold several groupings of the rows, but takes one: two-way "
            "clusters and crossed groups are not supported. Give one of them, or one label for "
            "each combination. For a batch, with a fit for each grouping, stack them into one "
            "array of shape (..., n), as np.stack does."
        )


def check_time_order(tree: Any, option: str, *, either_way: bool = False) -> None:
    """Raise if some argument's rows are labelled by times that are out of order.

    An option that works `either_way` counts each row as a step of time, so no time may repeat.
    """
    for owner, role, _, index in (axis for x in arguments_of(tree).values() for axis in _axes(x)):
        if role != ROWS or not _is_index(index):
            continue
        rows, members = np.arange(len(index)), np.zeros(len(index), int)
        if not (clock := clock_among(option, index_labels(index, f" of {owner}"), rows, members)):
            continue
        (rises, falls), times = clock.moves(members), clock.times
        if either_way and len(np.unique(times, equal_nan=False)) < len(times):
            raise repeated_times(option, clock.labels.title)
        if (len(falls) and (len(rises) or not either_way)) or (times != times).any():
            raise ValueError(
                f"{option} follows time, but the rows of {owner} are not in the order of their "
                f"dates, which begin {listed(index)}. Sort them by date, oldest first, and drop "
                "any that have none; or use jaxmap.tables, which goes by the dates."
            )


def labels_of(result: Any) -> Sequence[Axis]:
    """What `labelled` gave it."""
    return getattr(result, "_labels", ())


def labels_within(tree: Any) -> list[Axis]:
    """The labels that a dataclass and its parts remember, apart from those of their arrays."""
    return [axis for part in parts_of(tree) for axis in labels_of(part)]


def feature_axis(owner: str, names: Sequence[Any] | None) -> Axis:
    """The axis of features with these names."""
    return Axis(owner, FEATURES, None, names)


def row_axis(owner: str, names: Sequence[Any] | None) -> Axis:
    """The axis of rows with these names."""
    return Axis(owner, ROWS, None, names)


def features_of(labels: Sequence[Axis]) -> list[Axis]:
    """The labels of the features, which hold whatever the batch is."""
    return [axis for axis in labels if axis.role == FEATURES]


def labelled(result: T, labels: Sequence[Axis]) -> T:
    """The result, remembering these. They are no part of its pytree, so they compile nothing."""
    if labels:
        object.__setattr__(result, "_labels", labels)
    return result
