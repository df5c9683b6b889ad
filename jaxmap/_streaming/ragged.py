"""Datasets of different lengths, padded with absent rows to one shape."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmap._model.arrays import as_array
from jaxmap._model.fields import ROWS, Argument
from jaxmap._model.labels import agreed_labels
from jaxmap._model.model import Data

# By default padding may take this much memory, or this many times what the rows themselves take.
_ALWAYS_ALLOWED_BYTES = 2**30
_ALLOWED_GROWTH = 4


class Padded(NamedTuple):
    """Datasets of one length, as NumPy arrays that `fit` takes.

    Attributes:
        X: `(datasets, n, p)`, each dataset's rows in their given order, and then zeros.
        y: `(..., datasets, n)`.
        sample_weight: `(..., datasets, n)`, 0 in the padding.
        labels: `(datasets,)`, ascending: the group labels, or the positions in the list.
    """

    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    labels: np.ndarray


def padded_rows(
    order: np.ndarray, lengths: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of some datasets, each repeating its last to one length; and which are repeats.

    `order` has the rows of one dataset after another.
    """
    own = lengths[members, None]
    starts, places = np.cumsum(lengths)[members, None] - own, np.arange(own.max(initial=0))
    return order[starts + np.minimum(places, own - 1)], places >= own


class _Table(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray
    order: np.ndarray  # the rows, one dataset after another

    def pad(self, members: np.ndarray) -> Padded:
        rows, absent = padded_rows(self.order, self.lengths, members)
        X, y, weights = self.X[rows], self.y[..., rows], self.weights[..., rows]
        X[absent] = y[..., absent] = weights[..., absent] = 0
        return Padded(X, y, weights, self.labels[members])


def pad_datasets(
    X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None, max_bytes: float | None = None
) -> Padded:
    """Pad datasets of different lengths to the longest, with rows of weight 0.

    Args:
        X: A list of `(rows, p)` arrays, or with `groups`, one long `(rows, p)` table. Labelled
            rows and columns must come in one order.
        y: Likewise, a list of `(..., rows)` arrays or a single one.
        groups: `(rows,)`, the label of each row's dataset. Rows may come in any order.
        sample_weight: Shaped like `y`. The default is 1 for every row.
        max_bytes: Raise `MemoryError` rather than return more. The default is 1 GiB, or four
            times the size of the data if that is more.

    Examples:
        >>> import jaxmap as jm
        >>> padded = jm.pad_datasets([[1.0], [2.0], [3.0]], [4.0, 5.0, 6.0], groups=["b", "a", "b"])
        >>> padded.labels.tolist(), padded.y.tolist(), padded.sample_weight.tolist()
        (['a', 'b'], [[5.0, 0.0], [4.0, 6.0]], [[1.0, 0.0], [1.0, 1.0]])
    """
    table = _read(X, y, groups, sample_weight)
    held = table.X.nbytes + table.y.nbytes + table.weights.nbytes
    count, longest = len(table.lengths), int(table.lengths.max(initial=0))
    needed = held * count * longest // max(len(table.X), 1)
    if max_bytes is None:
        max_bytes = max(_ALWAYS_ALLOWED_BYTES, _ALLOWED_GROWTH * held)
    if needed > max_bytes:
        raise MemoryError(
            f"Padding {count:,} datasets to the {longest:,} rows of dataset "
            f"{table.labels[table.lengths.argmax()]} needs {_in_units(needed)}, above the limit of "
            f"{_in_units(max_bytes)}; the rows themselves take {_in_units(held)}. Use "
            "jaxmap.bucket_datasets, which pads like lengths together, or raise max_bytes."
        )
    return table.pad(np.arange(count))


def bucket_datasets(
    X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None
) -> list[Padded]:
    """As `pad_datasets`, but in buckets of like length, the shortest first.

    Lengths within a bucket differ by less than a factor of two, so padding never doubles the data.
    """
    table = _read(X, y, groups, sample_weight)
    octaves = np.ceil(np.log2(np.maximum(table.lengths, 0.5)))
    return [table.pad(np.flatnonzero(octaves == octave)) for octave in np.unique(octaves)]


def _in_units(size: float) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(size, 1), 1024)), len(units) - 1)
    return f"{size / 1024**power:,.1f} {units[power]}"


def _read(X: Any, y: Any, groups: Any, sample_weight: Any) -> _Table:
    if groups is None:
        return _from_list(X, y, sample_weight)
    agreed_labels(Data(X, y, sample_weight), Argument("groups", groups, (ROWS,)))
    X, y, weights = _rows(X, y, sample_weight)
    labels, members = _factorise(groups, len(X))
    lengths = np.bincount(members, minlength=len(labels))
    return _Table(X, y, weights, labels, lengths, np.argsort(members, kind="stable"))


def _rows(X: Any, y: Any, weights: Any, where: str = "") -> tuple[np.ndarray, ...]:
    """The arrays of one table, with the same number of rows."""
    X, y = np.asarray(as_array("X", X)), np.asarray(as_array("y", y))
    if X.ndim != 2:
        raise ValueError(
            f"X{where} must have shape (rows, p), but has {X.shape}. For a single feature, pass "
            "X[:, None]; for one long table, pass groups."
        )
    if weights is None:
        weights = np.ones(len(X), np.float32)
    weights = np.asarray(as_array("sample_weight", weights))
    for name, array in {"y": y, "sample_weight": weights}.items():
        if array.shape[-1:] != (len(X),):
            raise ValueError(
                f"X{where} has shape {X.shape}, so {name}{where} must have shape (..., {len(X)}), "
                f"but has {array.shape}. Give one value a row; targets come first."
            )
    return X, y, weights


def _from_list(X: Any, y: Any, sample_weight: Any) -> _Table:
    if not isinstance(X, list | tuple):
        raise TypeError(
            f"Without groups, X must be a list of datasets, but is a {type(X).__name__}. For one "
            "long table, pass each row's label as groups."
        )
    if not X:
        raise ValueError("X is an empty list, so the number of features is unknown.")
    weights = [None] * len(X) if sample_weight is None else sample_weight
    for name, values in {"y": y, "sample_weight": weights}.items():
        if len(values) != len(X):
            raise ValueError(f"X lists {len(X)} datasets, but {name} lists {len(values)}.")
    tables, labels = [], agreed_labels()
    for k, one in enumerate(zip(X, y, weights, strict=True)):
        labels = agreed_labels(Data(*one), earlier=labels)
        tables.append(_rows(*one, f"[{k}]"))
    designs, responses, weights = zip(*tables, strict=True)
    for k, design in enumerate(designs):
        if design.shape[1] != designs[0].shape[1]:
            raise ValueError(
                f"Every dataset must have the same columns, but X[0] has shape {designs[0].shape} "
                f"and X[{k}] has {design.shape}."
            )
    lengths = np.array([len(design) for design in designs])
    joined = np.concatenate(designs), np.concatenate(responses, -1), np.concatenate(weights, -1)
    return _Table(*joined, np.arange(len(X)), lengths, np.arange(lengths.sum()))


def _factorise(groups: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in ascending order, and each row's place among them."""
    # NumPy would turn a list that mixes strings with numbers or NaN into strings alone.
    labels = np.asarray(groups)
    if isinstance(groups, list | tuple) and labels.dtype.kind == "U":
        labels = np.asarray(groups, object)
    if labels.shape != (rows,):
        raise ValueError(
            f"X has {rows} rows, so groups must have shape ({rows},), but has {labels.shape}. "
            "Combine several keys into one label first."
        )
    members = np.arange(rows)
    if labels.dtype == object:
        # Sorting Python objects is slow, so sort only the distinct ones.
        seen: dict[Any, int] = {}
        members = np.fromiter((seen.setdefault(label, len(seen)) for label in labels), int, rows)
        labels = np.fromiter(seen, object, len(seen))
    problem = (
        "groups has missing labels, or labels that cannot be ordered. Drop or fill those rows."
    )
    try:
        distinct, places = np.unique(labels, return_inverse=True)
        missing = np.ma.is_masked(groups) or (distinct != distinct).any()
    except TypeError as error:
        raise ValueError(problem) from error
    keys = (key for label in distinct for key in (label if isinstance(label, tuple) else [label]))
    if missing or (labels.dtype == object and any(map(_is_missing, keys))):
        raise ValueError(problem)
    return distinct, places[members]


def _is_missing(key: Any) -> bool:
    return key is None or type(key).__name__ == "NAType" or key != key
