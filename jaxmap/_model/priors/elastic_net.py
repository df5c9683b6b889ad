"""The elastic net prior."""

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
class ElasticNet(SparsePrior):
    """The product of a Laplace and a Gaussian density around one `loc`, renormalised.

    Attributes:
        loc: The location: a scalar, `(..., p)` or `(..., 1)`.
        laplace_scale: The Laplace factor's scale, shaped like `loc`.
        gaussian_scale: The Gaussian factor's standard deviation, shaped like `loc`.
        positive: Whether to require `coef >= loc`.
    """

    loc: Any = per_feature(0.0, FINITE)
    laplace_scale: Any = per_feature(1.0, NOT_NEGATIVE)
    gaussian_scale: Any = per_feature(1.0, NOT_NEGATIVE)
    _: KW_ONLY
    positive: bool = field(default=False, metadata=STATIC)

    def _form(self) -> Separable:
        return Separable(self.loc, self.laplace_scale, self.gaussian_scale, self.positive)

    def _penalty(self, noise: Array) -> Penalty:
        return Penalty(noise, self.gaussian_scale, self.laplace_scale)

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        return {
            "laplace_scale": times(*beside(self.laplace_scale, factor * widening * widening)),
            "gaussian_scale": times(*beside(self.gaussian_scale, widening)),
        }
