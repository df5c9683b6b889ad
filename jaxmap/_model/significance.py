"""What a t or an F test returns."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._eager.program import program

_exp = program()(jnp.exp)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Significance:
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
    def p_value(self) -> Array:
        """The chance of so large a statistic if the effect is zero; for t, of either sign."""
        return _exp(self.log_p_value)
