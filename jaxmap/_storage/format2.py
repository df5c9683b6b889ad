"""Bring the records of format 2 up to format 3, in which nothing stands beside a pytree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap._linalg.products import roundoff
from jaxmap._storage.records import PRIORS, Fields, Record, from_record, to_record
from jaxmap._storage.shapes import check
from jaxmap._streaming.summary import RowSummary


def upgraded(record: Any) -> Any:
    """Convert a record of format 2 to format 3."""
    if not isinstance(record, Record):
        return record
    fields = {name: upgraded(part) for name, part in record.fields.items()}
    if record.kind in PRIORS:
        fields.setdefault("tuned_noise", None)
    if record.kind == "Tuned":
        fields["prior"] = _with_noise(fields["prior"], fields["noise_scale"])
    if record.kind == "Significance":  # it was not recorded, so all its tests are one family
        fields["contrast_axes"] = 0
    if record.kind == "RowSummary":
        fields = _with_errors(record._replace(fields=fields))
    return record._replace(fields=fields)


def is_array(leaf: Any) -> bool:
    """Whether a leaf has values. That of a pickled pytree may be anything."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _with_noise(prior: Any, noise: Any) -> Any:
    if not isinstance(prior, Record):
        return prior
    if prior.kind == "Bounded":
        own = {"prior": _with_noise(prior.fields["prior"], noise)}
    else:
        own = {"tuned_noise": noise}
    return prior._replace(fields=prior.fields | own)


def _with_errors(summary: Record) -> Fields:
    """A summary's fields, with the errors that its dtype and its count of merges stood for."""
    fields = dict(summary.fields)
    merges, weight = fields.pop("merges"), fields["weight"].fields["high"]
    if not is_array(weight):
        return fields | {"error": merges, "x_rounding": merges}
    rounding = (np.asarray(weight) > 0) * weight.dtype.type(roundoff(weight.dtype))
    errors = {
        "error": rounding**1.5 + np.asarray(merges, weight.dtype) * rounding**2,
        "x_rounding": rounding,
    }
    check(summary := summary._replace(fields=fields | errors))  # rebuilding it would hide damage
    with jax.enable_x64(weight.dtype == np.float64):
        sums = from_record(summary)._scatter
        place: Any = jnp.asarray if isinstance(weight, jax.Array) else np.asarray
        return to_record(jax.tree.map(place, RowSummary._of(sums))).fields
