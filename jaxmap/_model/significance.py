"""What tests return."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._model.doubles import Computed, entry_point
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


@pytree
@dataclass(frozen=True, eq=False)
class Significance(Computed):
    """Tests that some combinations of each dataset's coefficients are zero.

    A test is NaN if its dataset was invalid, has no degrees of freedom left, or cannot estimate it.

    Attributes:
        effect: Each contrast times the mean. For an F test it has a last axis of contrasts.
        std: The standard error of each effect.
        statistic: t; or for F, the Wald statistic over the number of independent contrasts.
        dof: The degrees of freedom of the noise, shaped like `statistic`; inf if it is known.
        log_p_value: The natural logarithm of `p_value`, which is right where that underflows.
    """

    effect: Array
    std: Array
    statistic: Array
    dof: Array
    log_p_value: Array

    @property
    def _dtype(self) -> np.dtype:
        return self.log_p_value.dtype

    @property
    @entry_point
    def p_value(self) -> Array:
        """The chance of so large a statistic if the effect is zero."""
        return _exp(self.log_p_value)


@pytree
@dataclass(frozen=True, eq=False)
class PermutationTest:
    """What `permutation_test` finds. All is NaN for a dataset that took no part.

    Attributes:
        statistic: `(...)`, the t of least squares.
        p_value: `(...)`, against the dataset's own draws.
        family_p_value: `(...)`, against the largest of the whole batch in each draw.
        status: `(...)`, each dataset's `Status` as int32.
    """

    statistic: Array
    p_value: Array
    family_p_value: Array
    status: Array
