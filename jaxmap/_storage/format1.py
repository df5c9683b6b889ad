"""Bring the records of format 1, which nest as the private state then did, up to format 2."""

from typing import Any

import jax
import numpy as np

from jaxmap._posterior import queries
from jaxmap._storage.records import Fields, Record, from_record
from jaxmap._storage.shapes import check

_KEPT_WHOLE = ("two floats", "Huber", "Bernoulli", "Poisson", "NegativeBinomial")


def upgraded(record: Any) -> Any:
    """The same record in format 2."""
    if not isinstance(record, Record):
        return record
    if record.kind in ("Posterior", "RowSummary"):
        fields = _flattened(record.fields)
    else:
        fields = {name: upgraded(part) for name, part in record.fields.items()}
    return completed(record._replace(fields=fields))


def _flattened(fields: Fields, prefix: str = "") -> Fields:
    flat: Fields = {}
    for name, part in fields.items():
        if isinstance(part, Record) and part.kind not in _KEPT_WHOLE:
            is_wrapper = name in ("state", "options", "sums")
            flat |= _flattened(part.fields, "" if is_wrapper else f"{name}_")
        elif name != "unknown_noise":
            flat[prefix + name] = part
    return flat


def completed(record: Record) -> Record:
    """Fill in what format 0 did not store, and format 1 passed on as None."""
    fields = dict(record.fields)
    if record.kind == "Fit" and fields["noise_scale"] is None and _is_array(fields["intercept"]):
        fields["noise_scale"] = unknown_like(fields["intercept"])
    if record.kind == "Tuned":
        fit = fields["fit"]
        if _is_array(noise := fit.fields["noise_scale"]) and np.isnan(noise).all():
            fields["fit"] = fit._replace(fields=fit.fields | {"noise_scale": fields["noise_scale"]})
    if record.kind == "Posterior" and fields["std"] is None and _is_array(fields["mean"]):
        fields["std"] = _std(record._replace(fields=fields | {"std": fields["mean"]}))
    return record._replace(fields=fields)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def unknown_like(array: Any) -> Any:
    """NaN, in an array of the same library, shape and dtype."""
    return (jax.numpy if isinstance(array, jax.Array) else np).full_like(array, np.nan)


def _std(record: Record) -> Any:
    check(record)
    belief = from_record(record)
    with jax.enable_x64(belief.mean.dtype == np.float64):
        std = queries.std(belief._options, belief._belief)
    return std if isinstance(belief.mean, jax.Array) else np.asarray(std)
