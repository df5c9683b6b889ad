"""Rows that correlate as `ρ^|i - j|`, as independent rows with other weights.

With φ the correlation of a row with the last one present, and `a = φ √(w_last / w)`, the row less
a times the last is independent of it, with weight `w / (1 - φ²)`. Dividing that row by `1 - a`
keeps the intercept's column at 1, so every solver takes it as it is.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import LeftOut
from jaxmap._data.rows import by_row, present_rows, typical_row
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._linalg.products import roundoff
from jaxmap._model.fields import Rule, array
from jaxmap._model.model import Correlation, Precisions
from jaxmap._runtime.pytree import pytree

# An estimate of ρ stays this far inside ±1.
_LARGEST_ESTIMATE = 0.99
# ρ's prior is (1 - ρ²) to the power -(½ + this / rows). A short series hardly tells 0.9 from 0.6,
# so a trend's test holds at 0.9 only if the prior leans that way.
_LEANING_ROWS, _FEWEST_ROWS = 9, 12
_INSIDE = Rule(lambda rho: abs(rho) < 1, "between -1 and 1")


class Whitening(NamedTuple):
    """Row i becomes `own · row + carry · (row - the last one present)`."""

    last: Array | None  # None if every row is present
    own: Array
    carry: Array
    weights: Array  # NaN if the input was invalid
    divisor: Array
    shift: Array | None  # what was taken off each row of X, for the intercept to make up

    def apply(self, rows: Array) -> Array:
        """Whiten X or y, which must be finite."""
        last = jnp.concatenate([rows[:1], rows[:-1]]) if self.last is None else rows[self.last]
        own, carry = (x.reshape(-1, *(1,) * (rows.ndim - 1)) for x in (self.own, self.carry))
        return own * rows + carry * (rows - last)

    def response(self, y: Array, rounding: float) -> tuple[Array, LeftOut]:
        """Whiten a y that has this relative error. An invalid y stays invalid."""
        usable = jnp.isfinite(y) & (self.weights != 0)
        valid = jnp.all(usable | (self.weights == 0))
        y, zero = jnp.where(usable, y, 0), jnp.zeros((), y.dtype)
        magnified = jnp.where(self.weights > 0, jnp.sqrt(self.weights) / self.divisor * y, 0)
        log_weights = -2 * jnp.log(jnp.abs(self.divisor)).sum()
        y_length = length(lax.stop_gradient(magnified), 0)
        left_out = LeftOut(zero, log_weights, y_length, zero + rounding)
        return jnp.where(valid, self.apply(y), jnp.nan), left_out


@pytree
@dataclass(frozen=True, eq=False)
class Autocorrelation(Correlation):
    """Rows i and j correlate as `ρ^|i - j|`, across absent rows too."""

    rho: Any = array(default=None, name="autocorrelation", rule=_INSIDE)  # None to estimate it

    _span: ClassVar = -math.atanh(_LARGEST_ESTIMATE), math.atanh(_LARGEST_ESTIMATE)
    _at_edge: ClassVar = (
        "The search for its autocorrelation seems to have ended at ±0.99, the edge of its range, "
        "so that is no estimate and `std` may be far too small. Tests and intervals allow for "
        "this, or are NaN. If the series wanders like a random walk, fit its differences."
    )

    @staticmethod
    def of(given: Any) -> Correlation | None:
        """The correlation that the option `autocorrelation` stands for."""
        if given is None or isinstance(given, Correlation):
            return given
        if isinstance(given, str) and given != "estimate":
            raise ValueError(
                f"autocorrelation must be an array, 'estimate' or None, not {given!r}."
            )
        return Autocorrelation(None if isinstance(given, str) else given)

    @property
    def _is_given(self) -> bool:
        return self.rho is not None

    def _whitened(
        self, X: Array, weights: Array | None, fit_intercept: bool
    ) -> tuple[Array, Whitening]:
        return _whitened(X, weights, self.rho, fit_intercept)

    @property
    def _parameter(self) -> Array | None:
        return self.rho

    def _at(self, parameter: Array | None) -> Correlation:
        return Autocorrelation(parameter)

    def _parameters(self, coordinates: Array, weights: Array | None) -> Array:
        return jnp.tanh(coordinates)

    def _precisions(
        self, coordinates: Array, parameters: Array, weights: Array, has_gaps: bool
    ) -> Precisions:
        # A pair of neighbours with correlation φ adds κ times its squared half difference, and
        # its squared half sum over κ, for `κ = (1 + φ) / (1 - φ)`. The two ends add half squares.
        n, present = len(weights), weights > 0
        index, roots = lax.iota(jnp.int32, n), square_root(weights)
        last, phi = _last_present(present)[1:], parameters
        paired, ends = (
            present[1:] & (last >= 0),
            jnp.stack([present.argmax(), jnp.where(present, index, 0).argmax()]),
        )
        if has_gaps:
            phi = lax.pow(lax.broadcast_in_dim(parameters, (len(phi), n), [0]), index[None] + 1)
        kappa, logs = (1 + phi) / (1 - phi), -jnp.log1p(-phi * phi)
        if has_gaps:
            gaps = jnp.where(paired, index[1:] - last, 1) - 1
            kappa, logs = kappa[:, gaps], jnp.where(paired[None], logs[:, gaps], 0).sum(1)
        else:
            logs *= n - 1

        def blocks(rows: Array) -> list[Array]:
            if not has_gaps:
                return [
                    (rows[1:] - rows[:-1]) / 2,
                    (rows[1:] + rows[:-1]) / 2,
                    rows[:: max(n - 1, 1)],
                ]
            halves, rows = (
                by_row(paired.astype(rows.dtype) / 2, jnp.ones_like(rows[1:])),
                by_row(roots, rows),
            )
            return [halves * (rows[1:] - rows[last]), halves * (rows[1:] + rows[last]), rows[ends]]

        rows = jnp.maximum(present.sum(dtype=logs.dtype), _FEWEST_ROWS)
        log_prior = (0.5 - _LEANING_ROWS / rows) * jnp.log1p(-parameters * parameters)
        is_even = ~jnp.any(paired & ((index[1:] - last) % 2 == 1))
        parts = [kappa, 1 / kappa, jnp.full_like(logs, 0.5)]
        return Precisions(blocks, parts, logs, log_prior, is_even)


def _last_present(present: Array) -> Array:
    """For each row, the last one before it that is present, or -1."""
    index = lax.iota(jnp.int32, len(present))
    return lax.cummax(jnp.pad(jnp.where(present, index, -1)[:-1], (1, 0), constant_values=-1))


def _whitened(
    X: Array, weights: Array | None, rho: Array, fit_intercept: bool
) -> tuple[Array, Whitening]:
    """Return the whitened X, and the `Whitening` to apply to y."""
    (X, given, valid), index = present_rows(X, weights), jnp.arange(len(X), dtype=jnp.int32)
    valid &= jnp.abs(rho) < 1
    rho, present, last = jnp.where(valid, rho, 0), given > 0, None
    phi = carry = jnp.where(index > 0, rho, 0)
    if weights is not None:
        last = _last_present(present)
        phi = jnp.where(present & (last >= 0), lax.pow(jnp.full_like(given, rho), index - last), 0)
        carry = phi * square_root(ratio(given[last], given))
    own, divisor, shift = 1 - carry, jnp.ones_like(carry), None
    if fit_intercept:
        # Rounded far from the origin, dependent columns would come out independent.
        shift = typical_row(X, given)
        X = X - shift[None]
        least = roundoff(own) ** 0.5
        own, divisor = divisor, jnp.where(jnp.abs(own) < least, least, own)
    weights = jnp.where(valid, given * divisor**2 / ((1 - phi) * (1 + phi)), jnp.nan)
    whitening = Whitening(last, own, carry / divisor, weights, divisor, shift)
    return whitening.apply(X), whitening
