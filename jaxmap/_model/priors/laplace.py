"""The Laplace prior."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jax import Array

from jaxmap._linalg.elementwise import times
from jaxmap._model.fields import FINITE, NOT_NEGATIVE, STATIC, per_feature
from jaxmap._model.priors.base import beside
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.priors.separable import Separable, SparsePrior
from jaxmap._runtime.pytree import pytree


@pytree
@dataclass(frozen=True, eq=False)
class Laplace(SparsePrior):
    """The prior with density `∝ exp(-|w - loc| / scale)`, whose MAP estimate is the lasso.

    Attributes:
        loc: The location: a scalar, `(..., p)` or `(..., 1)`.
        scale: Shaped like `loc`. `inf` is a flat prior, and 0 pins the coefficient to `loc`.
        positive: Whether to require `coef >= loc`.
    """

    loc: Any = per_feature(0.0, FINITE)
    scale: Any = per_feature(1.0, NOT_NEGATIVE)
    _: KW_ONLY
    positive: bool = field(default=False, metadata=STATIC)

    def _form(self) -> Separable:
        return Separable(self.loc, self.scale, math.inf, self.positive)

    def _penalty(self, noise: Array) -> Penalty:
        return Penalty(noise, laplace_scale=self.scale)

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        return {"scale": times(*beside(self.scale, factor * widening * widening))}
