"""The Gaussian prior."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxmap._linalg.elementwise import over, times
from jaxmap._model.arrays import gathered, is_concrete
from jaxmap._model.fields import FEATURES, FINITE, NOT_NEGATIVE, array, per_feature
from jaxmap._model.priors.base import FormedPrior, beside
from jaxmap._model.priors.correlated import Correlated
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.priors.separable import Separable
from jaxmap._runtime.pytree import pytree


@pytree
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

    loc: Any = per_feature(0.0, FINITE)
    scale: Any = per_feature(None, NOT_NEGATIVE)
    _: KW_ONLY
    cov: Any = array(FEATURES, FEATURES, default=None, rule=FINITE)
    precision: Any = array(FEATURES, FEATURES, default=None, rule=FINITE)

    _methods: ClassVar = ("auto", "kernel", "jax", "solve", "qr")
    _criteria: ClassVar = ("evidence", "loo", "cv")

    def __post_init__(self) -> None:
        # JAX and Orbax rebuild a pytree with a placeholder for every leaf, None included.
        if any(x is None for x in (self.scale, self.cov, self.precision)):
            self._check(0)

    def _check(self, p: int) -> None:
        given = [name for name in ("scale", "cov", "precision") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"Give one of scale, cov and precision, but got {' and '.join(given)}."
            )

    @property
    def _is_matrix(self) -> bool:
        return self.cov is not None or self.precision is not None

    @property
    def _may_be_flat(self) -> bool:
        """False if it is known now that no direction is flat."""
        if self.scale is None:
            return self.precision is not None
        return not is_concrete(self.scale) or bool(np.isinf(gathered(self.scale)).any())

    def _form(self) -> Separable | Correlated:
        if self.cov is not None:
            return Correlated(self.loc, self.cov, is_precision=False)
        if self.precision is not None:
            return Correlated(self.loc, self.precision, is_precision=True)
        return Separable(self.loc, math.inf, 1.0 if self.scale is None else self.scale, False)

    def _penalty(self, noise: Array) -> Penalty:
        if self._is_matrix:
            return Penalty(noise, cov=self.cov, precision=self.precision)
        ones: Any = np.ones((1,) * self.loc.ndim, noise.dtype)
        return Penalty(noise, gaussian_scale=ones if self.scale is None else self.scale)

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        if not self._is_matrix:
            scale = 1.0 if self.scale is None else self.scale
            return {"scale": times(*beside(scale, factor * widening))}
        name, change = ("precision", over) if self.cov is None else ("cov", times)
        matrix, factor = beside(getattr(self, name), factor * widening, axes=2)
        return {name: change(change(matrix, factor), factor)}
