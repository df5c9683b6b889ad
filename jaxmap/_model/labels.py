"""The labels of pandas, Polars and xarray objects, which must agree, as values pair by position.

Labels that have nothing to do with each other, such as dates and a reset index, say nothing about
the order. The same labels in two orders do, and nothing can tell which order is meant.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_SHOWN = 4

# What each argument's last axes run over. Before them come batch axes.
_ROWS, _FEATURES = "rows", "features"
_ROLES = {
    **dict.fromkeys(("X", "X_new"), (_ROWS, _FEATURES)),
    **dict.fromkeys(("y", "sample_weight", "offset", "folds", "groups"), (_ROWS,)),
    **dict.fromkeys(("noise_scale", "intercept", "tol", "autocorrelation"), ()),
    **dict.fromkeys(("unknown_scale", "unknown_dof", "threshold", "dispersion", "total"), ()),
    "contrast": ("contrasts", _FEATURES),
    **dict.fromkeys(("cov", "precision"), (_FEATURES, _FEATURES)),
    "scales": ("factors",),
    "group_scale": ("groups",),
}


class Axis(NamedTuple):
    """One labelled axis of an argument or of a result."""

    owner: str
    role: str
    dimension: str | None  # xarray's name for it
    labels: Any


def _axes(name: str, value: Any) -> list[Axis]:
    found: list[tuple[str | None, Any]]
    if hasattr(value, "indexes") and hasattr(value, "dims"):
        found = [(str(dimension), value.indexes.get(dimension)) for dimension in value.dims]
    elif hasattr(value, "iloc"):
        found = [(None, labels) for labels in value.axes]
    elif hasattr(value, "schema") and hasattr(value, "columns"):
        found = [(None, None), (None, getattr(value, "column_names", None) or value.columns)]
    else:
        return []
    roles = [
        *(f"datasets (axis {-k})" for k in range(len(found), 0, -1)),
        *_ROLES.get(name, [_FEATURES]),
    ]
    return [
        Axis(name, role, *axis) for role, axis in zip(roles[-len(found) :], found, strict=False)
    ]


def _is_reordered(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or len(ours) != len(theirs) or len(ours) < 2:
        return False
    # These spare two long pandas indexes a comparison in Python.
    is_index = hasattr(ours, "equals") and hasattr(theirs, "equals")
    if is_index and (
        ours.equals(theirs) or not theirs[:1].isin(ours)[0] & ours[:1].isin(theirs)[0]
    ):
        return False
    ours, theirs = list(map(str, ours)), list(map(str, theirs))
    return ours != theirs and Counter(ours) == Counter(theirs)


def _compare(ours: Axis, theirs: Axis) -> None:
    if ours.dimension and ours.dimension == theirs.dimension and ours.role != theirs.role:
        raise ValueError(
            f"The dimension {ours.dimension!r} is the {ours.role} of {ours.owner}, but the "
            f"{theirs.role} of {theirs.owner}. Transpose one: batch dimensions come first."
        )
    if ours.role != theirs.role or not _is_reordered(ours.labels, theirs.labels):
        return
    pairs = enumerate(zip(ours.labels, theirs.labels, strict=True))
    first = next(k for k, (a, b) in pairs if str(a) != str(b))
    shown = [", ".join(map(str, x.labels[first : first + _SHOWN])) for x in (ours, theirs)]
    raise ValueError(
        f"The {ours.role} of {ours.owner} and of {theirs.owner} have the same labels in different "
        f"orders: from position {first}, [{shown[0]}] and [{shown[1]}]. jaxmap pairs values by "
        "position. Put them in one order, as y.loc[X.index] or X_new[X.columns] does; or, if the "
        "positions are right, drop the labels with .to_numpy()."
    )


def agreed_labels(arguments: Mapping[str, Any], earlier: Sequence[Axis] = ()) -> list[Axis]:
    """Check the arguments against each other and earlier labels; return those for a result."""
    axes = [*earlier, *(axis for name, value in arguments.items() for axis in _axes(name, value))]
    for k, ours in enumerate(axes):
        for theirs in axes[k + 1 :]:
            _compare(ours, theirs)
    lasting = (
        x for x in reversed(axes) if x.role not in (_ROWS, "factors") and x.labels is not None
    )
    return list({x.role: x._replace(owner="the earlier data") for x in lasting}.values())


def labels_of(result: Any) -> Sequence[Axis]:
    """What `labelled` gave it."""
    return getattr(result, "_labels", ())


def feature_axis(owner: str, names: Sequence[Any] | None) -> Axis:
    """The axis of features with these names."""
    return Axis(owner, _FEATURES, None, names)


def row_axis(owner: str, names: Sequence[Any] | None) -> Axis:
    """The axis of rows with these names."""
    return Axis(owner, _ROWS, None, names)


def features_of(labels: Sequence[Axis]) -> list[Axis]:
    """Those that hold whatever the batch is."""
    return [axis for axis in labels if axis.role == _FEATURES]


def labelled(result: T, labels: Sequence[Axis]) -> T:
    """The result, remembering these. They are no part of its pytree, so they compile nothing."""
    if labels:
        object.__setattr__(result, "_labels", labels)
    return result
