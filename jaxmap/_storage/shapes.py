"""Check a record against what its kind declares.

A field is declared as `holds: axes`. A `?` after `holds` allows None, and with no colon any shape
will do. The axes start with `...` for the record's batch, `~` for the same with 1 where datasets
share the array, or `*` for any batch. A letter has one length throughout, which the first field to
use it sets, and `|` parts alternatives. A record inside another has the shape of its batch.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmap._linalg.pairs import Pair
from jaxmap._model.arrays import as_array
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Prior
from jaxmap._model.results import Fit
from jaxmap._storage.records import KINDS, Record, declared

_DTYPES = {"float": np.floating, "int": np.integer, "bool": np.bool_, "text": np.str_}
_CLASSES = {"pair": Pair, "fit": Fit, "prior": Prior, "likelihood": Likelihood}


def check(record: Record) -> tuple[int, ...]:
    """Raise unless every field is as declared. Returns the record's batch shape."""
    specs = declared(record.kind)
    if unknown := record.fields.keys() - specs.keys():
        raise ValueError(f"A {record.kind} has no field {min(unknown)}.")
    sizes: dict[str, Any] = {"1": 1}
    for name, spec in specs.items():
        holds, has_axes, axes = spec.partition(":")
        if name not in record.fields or (record.fields[name] is None and holds.endswith("?")):
            continue
        shape = _shape(f"{record.kind}.{name}", record.fields[name], holds.removesuffix("?"))
        if has_axes and not any(_matches(shape, x.split(), sizes) for x in axes.split("|")):
            raise ValueError(
                f"{record.kind}.{name} has shape {shape}, which disagrees with the other fields."
            )
    return sizes.get("...", ())


def _shape(name: str, value: Any, holds: str) -> tuple[int, ...]:
    if holds == "given":
        return np.shape(as_array(name, value))
    if holds in _CLASSES:
        if not (isinstance(value, Record) and issubclass(KINDS[value.kind].cls, _CLASSES[holds])):
            raise TypeError(f"{name} must be a {holds} of jaxmap's own.")
        return check(value)
    if holds != "any" and isinstance(value, list | tuple):
        raise TypeError(f"{name} must be one array, but is a {type(value).__name__}.")
    array = value if hasattr(value, "dtype") else np.asarray(value)
    if holds != "any" and not jnp.issubdtype(array.dtype, _DTYPES[holds]):
        raise TypeError(f"{name} must hold {holds} values, but has dtype {array.dtype}.")
    return array.shape


def _matches(shape: tuple[int, ...], axes: list[str], sizes: dict[str, Any]) -> bool:
    lead, *letters = axes if axes and not axes[0].isalnum() else ["", *axes]
    if (rank := len(shape) - len(letters)) < 0 or (rank and not lead):
        return False
    batch = shape[:rank]
    if lead == "..." and sizes.setdefault(lead, batch) != batch:
        return False
    if lead == "~" and not (
        rank == len(whole := sizes["..."])
        and all(size in (1, full) for size, full in zip(batch, whole, strict=True))
    ):
        return False
    return all(sizes.setdefault(x, n) == n for x, n in zip(letters, shape[rank:], strict=True))
