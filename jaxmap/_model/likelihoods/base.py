"""What every likelihood has. Its methods are for one dataset, and give a value for each row."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.products import roundoff
from jaxmap._model.fields import Argument, arguments_of

# The mean of y, from the predictor. Results hold these names.
INVERSE_LINKS = {None: lambda x: x, "logit": jax.nn.sigmoid, "log": jnp.exp}


class Observed(NamedTuple):
    """All that a likelihood knows of the rows. Each must be valid, if need be as a stand-in."""

    y: Array
    weights: Array
    noise: Array  # σ, or 1
    rounding: Array | float = 0.0  # how far that of the input may move each weighted residual


class Calibration(NamedTuple):
    """What a test needs of a likelihood at its mode."""

    curvatures: Array  # each row's, such that the inverse Hessian is the estimate's covariance
    dof: Array
    deviance_unit: Array  # the mean rise in deviance for each constraint that is true


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A log-concave density of y, given the predictor `X coef + intercept + offset`.

    Each field is an array with batch axes alone.
    """

    _undeclared: ClassVar = Argument("", None)
    _support: ClassVar[str] = "finite"  # what `_supports` asks of y, in words
    _unbounded: ClassVar[str] = "Some rows are set apart"  # why there may be no maximum
    _stand_in: ClassVar[float] = 0.0  # a y that it supports, for the rows that are absent
    _link: ClassVar[str | None] = None  # no string, so that `vars(fit)` can leave a jit
    _has_noise: ClassVar[bool] = False
    _may_be_quasi: ClassVar[bool] = True  # whether a posterior may scale it by an unknown noise
    # With a continuous curvature, the error after a Newton step is about that step's square.
    _smooth: ClassVar[bool] = True

    def _arrays(self) -> dict[str, Any]:
        return {name: argument.value for name, argument in arguments_of(self).items()}

    def _is_valid(self) -> Array:
        """Whether the fields describe a distribution."""
        return jnp.bool_(True)

    def _supports(self, y: Array) -> Array:
        """Whether each y can occur."""
        return jnp.isfinite(y)

    def _loss(self, rows: Observed, predictor: Array) -> Array:
        """How far `-log p(y)` is above its least value, which is half the deviance."""
        raise NotImplementedError

    def _least(self, rows: Observed) -> Array:
        """Each row's least negative log likelihood, with every constant."""
        raise NotImplementedError

    def _gradient(self, rows: Observed, predictor: Array) -> Array:
        """The gradient of the loss in the predictor, written out."""
        raise NotImplementedError

    def _curvature(self, rows: Observed, predictor: Array) -> Array:
        """The second derivative."""
        raise NotImplementedError

    def _variance(self, mean: Array, noise: Array) -> Array:
        """The variance of y in a row of weight 1."""
        raise NotImplementedError

    def _calibration(self, rows: Observed, predictor: Array, freedom: Array | None) -> Calibration:
        """`freedom` is that of the residuals, if σ was estimated from those."""
        one = jnp.ones_like(rows.noise)
        return Calibration(self._curvature(rows, predictor), jnp.inf * one, one)

    def _start(self, y: Array) -> Array:
        """A finite predictor that suits each y."""
        return y

    def _open_side(self, y: Array) -> Array:
        """The sign of the direction in which each loss falls for ever, or 0."""
        return jnp.zeros_like(y)

    def _with_pseudocounts(self, rows: Observed, leverage: Array) -> Observed:
        """The rows whose likelihood has Firth's penalty in it, at these leverages."""
        return rows

    def _classes(self, y: Array, present: Array) -> Array | None:
        """Which rows are of one class, if folds must share out two classes evenly."""
        return None

    def _resolution(self, rows: Observed) -> Array | float:
        """A change in the predictor over which the curvature may change wholly."""
        return 1.0

    def _least_curvature(self, rows: Observed, predictor: Array, damping: Array | float) -> Array:
        """What Newton's method takes for a curvature near 0, whose step would have no digits."""
        return roundoff(predictor) ** 0.5 * jnp.abs(self._gradient(rows, predictor))

    def _neg_log_density(self, rows: Observed, predictor: Array) -> Array:
        """`-log p(y)` of all the rows that have weight; NaN for invalid input."""
        terms = self._loss(rows, predictor) + self._least(rows)
        total = jnp.where(rows.weights == 0, 0, terms).sum()
        valid = self._is_valid() & jnp.all(self._supports(rows.y) & (rows.weights >= 0))
        return jnp.where(valid, total, jnp.nan)
