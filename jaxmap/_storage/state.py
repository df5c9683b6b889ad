"""A record as a description in JSON's types, whose leaves lie apart; and pickles, which hold it."""

import copyreg
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmap._model.status import Status
from jaxmap._storage.records import PUBLIC, VERSION, Record, from_record, to_record

Node = dict[str, Any]

ROUNDED_BY_PICKLE = (
    "This pickle holds JAX's float64 arrays, which JAX has rounded as it read them. First set "
    'jax.config.update("jax_enable_x64", True).'
)


def is_plain(value: Any) -> bool:
    """Whether JSON holds the value as it is."""
    return value is None or type(value) in (bool, int, float, str)


def describe(result: Any, put: Callable[[str, Any], Node]) -> Node:
    """The description of an object. `put` stores a named leaf, and returns the node for it."""

    def node(value: Any, path: tuple[str, ...]) -> Any:
        if is_plain(value):
            return value
        if type(value) is Status:
            return {"status": value.name}
        if isinstance(value, Record):
            fields = {key: node(part, (*path, key)) for key, part in value.fields.items()}
            labels = {"labels": value.labels} if value.labels else {}
            return {"record": value.kind, "fields": fields} | labels
        on_device = {"jax": value.dtype.name} if isinstance(value, jax.Array) else {}
        return put(".".join(path), value) | on_device

    return {"format": "jaxmap", "version": VERSION, "value": node(to_record(result), ())}


def check_version(version: int) -> None:
    """Raise if this jaxmap is too old for a format."""
    if version > VERSION:
        raise ValueError(
            f"This was stored in format {version}, by a newer jaxmap than this one, "
            f"which reads up to format {VERSION}. Upgrade jaxmap."
        )


def read(description: Node, get: Callable[[Node], Any]) -> Any:
    """The record that was described, in today's format. `get` fetches the leaf for a node."""
    on_host = not jax.config.jax_enable_x64 and _had_doubles(description["value"])

    def value(node: Any) -> Any:
        if is_plain(node):
            return node
        if "status" in node:
            return Status[node["status"]]
        if "record" in node:
            fields = {key: value(part) for key, part in node["fields"].items()}
            return Record(node["record"], fields, node.get("labels", ()))
        return _for_jax(get(node), node["jax"], on_host) if "jax" in node else get(node)

    record, version = value(description["value"]), description["version"]
    if version == VERSION:
        return record
    from jaxmap._storage import format1, format2

    return format2.upgraded(format1.upgraded(record) if version < 2 else record)


def _had_doubles(node: Any) -> bool:
    """Whether any leaf was a JAX array of float64."""
    if not isinstance(node, dict):
        return False
    return node.get("jax") == "float64" or any(map(_had_doubles, node.get("fields", {}).values()))


def _for_jax(leaf: Any, dtype: str, on_host: bool) -> Any:
    """A leaf that was a JAX array, as one; or as NumPy's, where JAX would round it or another."""
    if not on_host:
        return jax.numpy.asarray(leaf, dtype)
    if dtype == "float64" and leaf.dtype != dtype:
        raise ValueError(ROUNDED_BY_PICKLE)
    return np.asarray(leaf, dtype)


def restore(description: Node, leaves: dict[str, Any]) -> Any:
    """The object in a pickle. Its leaves may be anything, as those of a pytree may."""
    check_version(description["version"])
    return from_record(read(description, lambda node: leaves[node["array"]]))


def _reduce(value: Any) -> Any:
    leaves = {}

    def put(name: str, leaf: Any) -> Node:
        # With x64 off, JAX would round its own float64 as it unpickled it.
        is_double = isinstance(leaf, jax.Array) and leaf.dtype == np.float64
        leaves[name] = jax.device_get(leaf) if is_double else leaf
        return {"array": name}

    return restore, (describe(value, put), leaves)


# Pickles call it as `jaxmap._restore`, a name that no move of this module changes.
restore.__module__, restore.__qualname__ = "jaxmap", "_restore"
for _cls in (Status, *(kind.cls for kind in PUBLIC.values())):
    copyreg.pickle(_cls, _reduce)
