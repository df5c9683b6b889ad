"""Labels that put rows in groups, such as subjects or clusters, as whole numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._model.fields import ROWS, Argument, Rule, array

NO_LABEL = np.iinfo(np.int32).min
_LABELLED = Rule(lambda codes: codes != NO_LABEL, "a label")


def row_groups(name: str) -> Any:
    """An optional field with a label for each row."""
    return array(ROWS, default=None, name=name, rule=_LABELLED, integers=label_codes)


def groups_rows(argument: Argument) -> bool:
    """Whether an argument is such a field's."""
    return argument.rule is _LABELLED


def group_places(codes: Array) -> Array:
    """For each of one dataset's rows, an index below n that only its group has."""
    index, order = lax.iota(np.int32, len(codes)), jnp.argsort(codes)
    starts = codes[order] != jnp.roll(codes[order], 1)
    return jnp.zeros_like(index).at[order].set(lax.cummax(jnp.where(starts, index, 0)))


def label_codes(labels: Any) -> Any:
    """Labels of any kind as int32, equal where they are equal. A null has a code of its own."""
    if isinstance(labels, jax.Array):
        if not jnp.issubdtype(labels.dtype, jnp.floating):
            return _ranks(labels) if labels.dtype.itemsize > 4 else labels.astype(np.int32)
        return jnp.where(jnp.isfinite(labels), _ranks(labels), NO_LABEL)
    missing = np.ma.getmaskarray(labels) if np.ma.isMaskedArray(labels) else False
    if hasattr(labels, "isna"):
        missing = np.asarray(labels.isna())
    # NumPy would spell a NaN in a list of text as a word.
    values = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if values.dtype == np.int32 and not np.any(missing):
        return values
    values = np.where(missing, np.array(None), values) if np.any(missing) else values
    if values.dtype == object:
        codes: dict[Any, int] = {}
        numbers = [
            NO_LABEL if x is None or x != x else codes.setdefault(x, len(codes))
            for x in values.flat
        ]
        return np.array(numbers, np.int32).reshape(values.shape)
    found = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    return np.where(values != values, NO_LABEL, found).astype(np.int32)


def _ranks(labels: Array) -> Array:
    """For each label along the last axis, how many are smaller."""
    count = jnp.vectorize(lambda x: jnp.searchsorted(jnp.sort(x), x), signature="(n)->(n)")
    return count(lax.stop_gradient(labels)).astype(np.int32)
