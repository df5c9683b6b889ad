"""The label of the fold that holds each row out. A row with a negative one is never held out."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._model.arrays import gathered, is_concrete
from jaxmap._model.likelihoods.base import Likelihood


def as_labels(folds: Any) -> Any:
    """A user's labels as signed integers. Those with values are renumbered from 0, in order."""
    labels = gathered(folds) if is_concrete(folds) else jnp.asarray(folds)
    if not (jnp.issubdtype(labels.dtype, jnp.integer) or labels.dtype == bool):
        raise TypeError(
            "folds must be a number of folds, or a whole-number label for each row, but has "
            f"dtype {labels.dtype}. Encode it, as np.unique(labels, return_inverse=True)[1]."
        )
    if isinstance(labels, Array):
        return labels if jnp.issubdtype(labels.dtype, jnp.signedinteger) else labels.astype(int)
    # Labels such as timestamps would wrap around in int32.
    ranks = np.searchsorted(np.unique(labels[labels >= 0]), labels)
    return np.where(labels < 0, -1, ranks).astype(np.int32)


def contiguous_labels(present: Array, folds: int) -> Array:
    """Label runs of the rows that are present, with any longer runs first."""
    place = jnp.cumsum(present, dtype=jnp.int32) - 1
    run, longer = jnp.divmod(place[-1] + 1, folds)
    return jnp.maximum(place // (run + 1), (place - longer) // jnp.maximum(run, 1))


def _stratified_labels(present: Array, classes: Array, folds: int) -> Array:
    """Label runs within each of two classes, as scikit-learn's `StratifiedKFold` makes them."""
    first = present & (classes == classes[jnp.argmax(present)])
    second = present & ~first

    def shares(rows: Array) -> Array:
        return (rows.sum(dtype=jnp.int32) - jnp.arange(1 - folds, 1, dtype=jnp.int32)) // folds

    def runs(rows: Array, sizes: Array) -> Array:
        labels = jnp.searchsorted(jnp.cumsum(sizes), jnp.cumsum(rows, dtype=jnp.int32))
        # Without the only row of its class, a fit would have no maximum.
        return jnp.where((rows.sum() == 1) & (present.sum() > 2), -1, labels)

    others = runs(second, shares(present) - shares(first))
    return jnp.where(first, runs(first, shares(first)), others)


def own_labels(likelihood: Likelihood | None, y: Array, present: Array, folds: int) -> Array:
    """The labels for a number of folds, which share out any classes that the likelihood has."""
    classes = None if likelihood is None else likelihood._classes(y, present)
    if classes is None:
        return contiguous_labels(present, folds)
    return _stratified_labels(present, classes, folds)
