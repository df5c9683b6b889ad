"""The Gaussian prior."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.elementwise import over, times
from jaxmap._model.priors.base import FormedPrior, beside
from jaxmap._model.priors.correlated import Correlated
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.priors.separable import Separable


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian(FormedPrior):
    """The prior `N(loc, Σ)`, whose MAP estimate is ridge regression.

    Give at most one of `scale`, `cov` and `precision`; none means scale 1.

    Attributes:
        loc: The mean: a scalar, `(..., p)` or `(..., 1)`.
        scale: Standard deviations, shaped like `loc`. `inf` is a flat prior, and 0 pins the
            coefficient to `loc`.
        cov: Σ, `(..., p, p)`. It may be singular.
        precision: Σ⁻¹, `(..., p, p)`. It may be singular.
    """

    loc: Any = 0.0
    scale: Any = None
    _: KW_ONLY
    cov: Any = None
    precision: Any = None

    _methods: ClassVar = ("auto", "kernel", "jax", "solve", "qr")
    _criteria: ClassVar = ("evidence", "loo", "cv")
    _optional: ClassVar = ("scale", "cov", "precision")

    def __post_init__(self) -> None:
        given = [name for name in self._optional if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"Give one of scale, cov and precision, but got {' and '.join(given)}."
            )

    def _form(self) -> Separable | Correlated:
        if self.cov is not None:
            return Correlated(self.loc, self.cov, is_precision=False)
        if self.precision is not None:
            return Correlated(self.loc, self.precision, is_precision=True)
        return Separable(self.loc, math.inf, 1.0 if self.scale is None else self.scale, False)

    def _penalty(self, noise: Array) -> Penalty:
        if self.cov is not None or self.precision is not None:
            return Penalty(noise, cov=self.cov, precision=self.precision)
        ones = jnp.ones((1,) * self.loc.ndim, noise.dtype)
        return Penalty(noise, gaussian_scale=ones if self.scale is None else self.scale)

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        if self.cov is None and self.precision is None:
            scale = 1.0 if self.scale is None else self.scale
            return {"scale": times(*beside(scale, factor * widening))}
        name, change = ("precision", over) if self.cov is None else ("cov", times)
        matrix, factor = beside(getattr(self, name), factor * widening, axes=2)
        return {name: change(change(matrix, factor), factor)}
