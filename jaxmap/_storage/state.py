"""An object as a description in JSON's types, and the arrays that this names."""

import copyreg
from dataclasses import fields, is_dataclass
from typing import Any

import jax

from jaxmap._model.arrays import needs_x64
from jaxmap._model.labels import Axis, labelled, labels_of
from jaxmap._model.status import Status
from jaxmap._storage.schema import PUBLIC, RECORDS, VERSION

_NAMES = {cls: name for name, (cls, _) in RECORDS.items()}


def _attributes(cls: Any) -> list[str]:
    return [field.name for field in fields(cls)] if is_dataclass(cls) else cls._fields


def describe(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description and the arrays. A leaf that is neither JSON's nor a record counts as one."""
    arrays: dict[str, Any] = {}

    def node(value: Any, path: tuple[str, ...]) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is Status:
            return {"status": value.name}
        if type(value) in _NAMES:
            name = _NAMES[type(value)]
            pairs = zip(RECORDS[name][1].split(), _attributes(type(value)), strict=True)
            parts = {key: node(getattr(value, own), (*path, key)) for key, own in pairs}
            labels = [[x.role, x.dimension, list(map(str, x.labels))] for x in labels_of(value)]
            return {"record": name, "fields": parts} | ({"labels": labels} if labels else {})
        arrays[key := ".".join(path)] = value
        return {"array": key} | ({"jax": value.dtype.name} if isinstance(value, jax.Array) else {})

    return {"format": "jaxmap", "version": VERSION, "value": node(value, ())}, arrays


def restore(description: dict[str, Any], arrays: dict[str, Any]) -> Any:
    """The object that was described. Arrays that were JAX's are so again."""
    if description["version"] > VERSION:
        raise ValueError(
            f"This was stored in format {description['version']}, by a newer jaxmap than this one, "
            f"which reads up to format {VERSION}. Upgrade jaxmap."
        )

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "status" in node:
            return Status[node["status"]]
        if "jax" in node:
            needs_x64(node["jax"])
            return jax.numpy.asarray(arrays[node["array"]], node["jax"])
        if "array" in node:
            return arrays[node["array"]]
        cls, keys = RECORDS[node["record"]]
        parts = zip(_attributes(cls), keys.split(), strict=True)
        record = cls(**{own: build(node["fields"][key]) for own, key in parts})
        return labelled(record, [Axis("the stored data", *x) for x in node.get("labels", ())])

    return build(description["value"])


# Pickles call it as `jaxmap._restore`, a name that no move of this module changes.
restore.__module__, restore.__qualname__ = "jaxmap", "_restore"
for _cls in (Status, *(cls for cls, _ in PUBLIC.values())):
    copyreg.pickle(_cls, lambda value: (restore, describe(value)))  # type: ignore[arg-type, return-value]
