"""Labelled arrays and their keys, taken apart into JSON's types and arrays that need no pickle."""

from collections.abc import Callable, Iterable
from importlib import import_module
from operator import attrgetter, call
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from jaxmap._model.arrays import as_array
from jaxmap._storage.state import Node, is_plain


def _numbers(table: Any) -> np.ndarray:
    array = np.asarray(table)
    return as_array("A table", table) if array.dtype == object else array


def _text(key: Any) -> tuple[str]:
    return (str(key),)


def _time_parts(time: Any) -> tuple[str, str | None]:
    """The text has the offset from UTC. The zone's name is zoneinfo's `key`, or pytz's `zone`."""
    return time.isoformat(), getattr(time.tzinfo, "key", getattr(time.tzinfo, "zone", None))


def _in_zone(time: Any, zone: str | None) -> Any:
    return time.astimezone(ZoneInfo(zone)) if zone else time


def _index(cls: Any, keys: np.ndarray, name: Any) -> Any:
    # Only from a list does pandas infer time zones and periods.
    return cls(list(keys) if keys.dtype == object else keys, name=name, tupleize_cols=False)


def _cube_parts(cube: Any) -> tuple[Any, ...]:
    indexes = [(name, cube.indexes[name]) for name in cube.dims if name in cube.indexes]
    others = [(k, (x.dims, x.values)) for k, x in cube.coords.items() if k not in cube.indexes]
    return _numbers(cube), cube.dims, cube.name, *indexes, *others


def _cube(cls: Any, values: np.ndarray, dims: Any, name: Any, *coords: Any) -> Any:
    return cls(values, dict(coords), dims, name)


# The only classes that a file can name: how to get one's parts, and how its class joins them.
_CLASSES: dict[str, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    "builtins.tuple": (tuple, lambda _, *items: items),
    "builtins.bytes": (lambda key: [key.hex()], lambda cls, text: cls.fromhex(text)),
    "decimal.Decimal": (_text, call),
    "uuid.UUID": (_text, call),
    "datetime.date": (_text, lambda cls, text: cls.fromisoformat(text)),
    "datetime.time": (_text, lambda cls, text: cls.fromisoformat(text)),
    "datetime.datetime": (_time_parts, lambda cls, t, zone: _in_zone(cls.fromisoformat(t), zone)),
    "datetime.timedelta": (attrgetter("days", "seconds", "microseconds"), call),
    "numpy.datetime64": (_text, call),
    "numpy.timedelta64": (lambda key: (key.astype(int), np.datetime_data(key.dtype)), call),
    "numpy.ndarray": (
        lambda keys: (keys.shape, *keys.ravel().tolist()),
        lambda _, shape, *keys: np.fromiter(keys, object).reshape(shape),
    ),
    "pandas.Timestamp": (_time_parts, lambda cls, text, zone: _in_zone(cls(text), zone)),
    "pandas.Timedelta": (lambda key: [key.asm8], call),
    "pandas.Period": (lambda key: (str(key), key.freqstr), call),
    "pandas.Interval": (attrgetter("left", "right", "closed"), call),
    "pandas.RangeIndex": (
        attrgetter("name", "start", "stop", "step"),
        lambda cls, name, *ends: cls(*ends, name=name),
    ),
    "pandas.MultiIndex": (
        lambda index: (tuple(index.names), *map(index.get_level_values, range(index.nlevels))),
        lambda cls, names, *levels: cls.from_arrays(levels, names=names),
    ),
    "pandas.Index": (lambda index: (np.asarray(index), index.name), _index),
    "pandas.Series": (
        lambda series: (_numbers(series), series.index, series.name),
        lambda cls, values, index, name: cls(values, index, name=name),
    ),
    "pandas.DataFrame": (lambda table: (_numbers(table), *table.axes), call),
    "polars.DataFrame": (
        lambda table: (_numbers(table), *table.columns),
        lambda cls, values, *names: cls(values, names, orient="row"),
    ),
    "pyarrow.Table": (
        lambda table: (_numbers(table), *table.column_names),
        lambda cls, values, *names: cls.from_arrays(list(values.T), names),
    ),
    "xarray.DataArray": (_cube_parts, _cube),
}


def _class_of(value: Any) -> str | None:
    names = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__)
    return next((name for name in names if name in _CLASSES), None)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in a file, which has no name for bfloat16 and others that NumPy does not define."""
    return np.dtype(np.float32) if dtype.type.__module__ == "ml_dtypes" else dtype


def put(entries: dict[str, np.ndarray], name: str, leaf: Any) -> Node:
    """Add a leaf's arrays to a file's entries, and return the node that describes it."""

    def node(value: Any) -> Any:
        if is_plain(value):
            return value
        if type(value).__name__ in ("NAType", "NaTType"):
            return None  # which pandas reads as missing too
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = value.astype(stored_dtype(value.dtype), copy=False)
            entries[entry := f"{name}.{len(entries)}" if name in entries else name] = value
            return {"array": entry, "dtype": value.dtype.str, "shape": value.shape}
        if cls := _class_of(value):
            return {"object": cls, "parts": [node(part) for part in _CLASSES[cls][0](value)]}
        if isinstance(value, np.generic):
            return node(value.item())
        raise TypeError(f"{name} holds a {type(value).__name__}, which only a pickle could store.")

    is_labelled = hasattr(leaf, "shape") and _class_of(leaf) not in (None, "numpy.ndarray")
    return node(leaf if is_labelled else np.asarray(leaf))


def get(entries: dict[str, np.ndarray], node: Any) -> Any:
    """The leaf that a node describes."""
    if is_plain(node):
        return node
    if "array" in node:
        return entries[node["array"]]
    join, (module, name) = _CLASSES[node["object"]][1], node["object"].split(".")
    return join(getattr(import_module(module), name), *(get(entries, x) for x in node["parts"]))
