"""What tests return."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._model.doubles import Computed, entry_point
from jaxmap._model.fields import FEATURES, STATIC
from jaxmap._model.labels import features_of, labels_of
from jaxmap._model.named_contrasts import CONTRASTS
from jaxmap._model.tabular import frame_of
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree

_exp = program()(jnp.exp)

_SIDES = {"two-sided": 0, "greater": 1, "less": -1}


def side_of(alternative: str) -> int:
    """The sign that an effect has under this alternative, or 0 for either."""
    if alternative not in _SIDES:
        raise ValueError(f"alternative must be one of {tuple(_SIDES)}, not {alternative!r}.")
    return _SIDES[alternative]


@program(static=1)
def on_one_side(side: int, statistic: Array, log_p_value: Array) -> Array:
    """The logarithm of a t test's one-sided p-value, from that of the two-sided."""
    half = log_p_value - math.log(2)
    return jnp.where(side * statistic > 0, half, jnp.log1p(-jnp.exp(half)))


@program(static=1)
def _q_values(contrast_axes: int, log_p_value: Array) -> Array:
    shape, sharding = log_p_value.shape, jax.typeof(log_p_value).sharding
    if any(sharding.spec):  # a sort needs them all
        log_p_value = jax.sharding.reshard(log_p_value, sharding.update(spec=jax.P()))
    logs = log_p_value.reshape(math.prod(shape[: len(shape) - contrast_axes]), -1)
    order, is_test = jnp.argsort(logs, 0), ~jnp.isnan(logs)
    ranks = 1 + lax.broadcasted_iota(np.int32, logs.shape, 0).astype(logs.dtype)
    counts = jnp.maximum(is_test.sum(0, logs.dtype, keepdims=True), 1)
    bounds = jnp.take_along_axis(jnp.where(is_test, logs, 0), order, 0) + jnp.log(counts / ranks)
    bounds = lax.cummin(jnp.where(ranks <= counts, bounds, 0), reverse=True)
    found = jnp.exp(jnp.take_along_axis(bounds, jnp.argsort(order, 0), 0))
    return jnp.where(is_test, found, jnp.nan).reshape(shape)


@pytree
@dataclass(frozen=True, eq=False)
class Significance(Computed):
    """Tests that some combinations of each dataset's coefficients are zero.

    A test is NaN if its dataset was invalid, has no degrees of freedom left, or cannot estimate it.

    Attributes:
        effect: Each contrast times the mean. For an F test it has a last axis of contrasts.
        std: The standard error of each effect.
        statistic: t; or for F, the Wald statistic over the number of independent contrasts.
            Under a `Sandwich` it is corrected for the bias of `std`.
        dof: The test's degrees of freedom, shaped like `statistic`; inf if the noise is known.
        log_p_value: The natural logarithm of `p_value`, which is right where that underflows.
    """

    effect: Array
    std: Array
    statistic: Array
    dof: Array
    log_p_value: Array
    _contrast_axes: int = field(default=0, metadata=STATIC)  # 1 if the last axis is not the batch's

    @property
    def _dtype(self) -> np.dtype:
        return self.log_p_value.dtype

    @property
    @entry_point
    def p_value(self) -> Array:
        """The chance of so large a statistic if the effect is zero."""
        return _exp(self.log_p_value)

    @property
    @entry_point
    def q_value(self) -> Array:
        """The least false discovery rate at which each test is a discovery.

        It is Benjamini and Hochberg's, over the batch, for each contrast. NaN takes no part.
        """
        logs = self.log_p_value
        return _q_values(self._contrast_axes, logs) if logs.size else logs

    def to_frame(self) -> Any:
        """A pandas frame with a row for each dataset and contrast, indexed by their labels."""
        labels = labels_of(self)
        last = FEATURES if features_of(labels) else CONTRASTS
        return frame_of(self._columns(), labels, last if self._contrast_axes else None)

    def _columns(self) -> dict[str, Array]:
        names = ["statistic", "dof", "p_value", "log_p_value", "q_value"]
        is_joint = self.effect.ndim > self.statistic.ndim
        return {name: getattr(self, name) for name in ["effect", "std"] * (not is_joint) + names}


@pytree
@dataclass(frozen=True, eq=False)
class PermutationTest:
    """What `permutation_test` finds. All is NaN for a dataset that took no part.

    Attributes:
        statistic: `(...)`, the t of least squares, with a level for each block that rows move in.
        p_value: `(...)`, against the dataset's own draws.
        family_p_value: `(...)`, against the largest of the whole batch in each draw.
        status: `(...)`, each dataset's `Status` as int32.
    """

    statistic: Array
    p_value: Array
    family_p_value: Array
    status: Array
