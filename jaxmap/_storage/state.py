"""A record as a description in JSON's types, whose leaves lie apart; and pickles, which hold it."""

import copyreg
from collections.abc import Callable
from typing import Any

import jax

from jaxmap._model.arrays import needs_x64
from jaxmap._model.doubles import doubles_of, in_doubles
from jaxmap._model.status import Status
from jaxmap._storage.records import PUBLIC, VERSION, Record, from_record, to_record

Node = dict[str, Any]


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

    # A result that was rounded from float64 is stored with all its digits, and rounded again.
    exact = doubles_of(result)
    value = node(to_record(result if exact is None else exact), ())
    return {"format": "jaxmap", "version": VERSION, "rounded": exact is not None, "value": value}


def built(description: Node, build: Callable[[], Any]) -> Any:
    """The object that `build` makes of a description, in the precision that it was stored from."""
    return in_doubles(build) if description.get("rounded") else build()


def check_version(version: int) -> None:
    """Raise if this jaxmap is too old for a format."""
    if version > VERSION:
        raise ValueError(
            f"This was stored in format {version}, by a newer jaxmap than this one, "
            f"which reads up to format {VERSION}. Upgrade jaxmap."
        )


def read(description: Node, get: Callable[[Node], Any]) -> Any:
    """The record that was described, in today's format. `get` fetches the leaf for a node."""

    def value(node: Any) -> Any:
        if is_plain(node):
            return node
        if "status" in node:
            return Status[node["status"]]
        if "record" in node:
            fields = {key: value(part) for key, part in node["fields"].items()}
            return Record(node["record"], fields, node.get("labels", ()))
        if "jax" in node:
            needs_x64(node["jax"])
            return jax.numpy.asarray(get(node), node["jax"])
        return get(node)

    if description["version"] == VERSION:
        return value(description["value"])
    from jaxmap._storage.format1 import upgraded

    return upgraded(value(description["value"]))


def restore(description: Node, leaves: dict[str, Any]) -> Any:
    """The object in a pickle. Its leaves may be anything, as those of a pytree may."""
    check_version(description["version"])
    return built(description, lambda: from_record(read(description, lambda x: leaves[x["array"]])))


def _reduce(value: Any) -> Any:
    leaves = {}

    def put(name: str, leaf: Any) -> Node:
        # With x64 off, JAX would round its own float64 as it unpickled it.
        is_double = isinstance(leaf, jax.Array) and doubles_of(value) is not None
        leaves[name] = jax.device_get(leaf) if is_double else leaf
        return {"array": name}

    return restore, (describe(value, put), leaves)


# Pickles call it as `jaxmap._restore`, a name that no move of this module changes.
restore.__module__, restore.__qualname__ = "jaxmap", "_restore"
for _cls in (Status, *(kind.cls for kind in PUBLIC.values())):
    copyreg.pickle(_cls, _reduce)
