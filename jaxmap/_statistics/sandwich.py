"""Standard errors that assume neither equal noise nor independent rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._data.rows import by_row
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import roundoff
from jaxmap._model.arrays import whole_number
from jaxmap._model.fields import STATIC
from jaxmap._model.row_groups import NO_LABEL, group_places, row_groups
from jaxmap._runtime.pytree import pytree
from jaxmap._statistics.covariance_types import CovarianceType, Influence
from jaxmap._statistics.moments import Pairs

# A leverage within this many roundings of 1 leaves its row no residual.
_ROUNDINGS = 64
# Beyond this many lags, a Fourier transform is quicker than shifting the rows.
_MOST_SHIFTED = 24


@pytree
@dataclass(frozen=True, eq=False)
class Sandwich(CovarianceType):
    """As `errors`, a covariance that is estimated from the residuals. The default is HC3.

    `std` and `cov` are the published formulas. Tests and intervals also count each contrast's bias
    and degrees of freedom, so they hold with few treated rows or clusters.

    Attributes:
        clusters: `(..., n)`, labels of any kind. Rows may correlate within a cluster. This is CR1.
            It is one-way: an array of several groupings is a batch, and a list of them is an error.
        lags: Rows up to this far apart may correlate. This is Newey and West's estimate, with
            Bartlett's weights and the factor n / (n - p). Absent rows keep their place, as do
            the steps of time that a table or a cube skips.
    """

    clusters: Any = row_groups("errors.clusters")
    lags: int = field(default=0, metadata=STATIC)

    _is_corrected: ClassVar = True

    @property
    def _follows_time(self) -> bool:
        return self.lags > 0

    @property
    def _operands(self) -> dict[str, Any]:
        return {"labels": self.clusters, "parameter": float(self.lags)}

    def _check(self) -> None:
        if whole_number("lags", self.lags, 0) and self.clusters is not None:
            raise ValueError("Give a Sandwich clusters or lags, but not both.")

    def _scaled(self, leverage: Array, present: Array) -> tuple[Array, Array]:
        """Return the published factor on each row's product with itself, and the dof."""
        count = present.sum(dtype=leverage.dtype)
        dof = count - leverage.sum()
        if self.clusters is None:
            is_exact = leverage > 1 - _ROUNDINGS * roundoff(leverage)
            gains = jnp.where(is_exact, 0, ratio(1.0, 1 - leverage))
            return jnp.ones_like(gains) * ratio(count, jnp.abs(dof)) if self.lags else gains**2, dof
        places = group_places(self.clusters)
        sizes = jnp.zeros_like(leverage).at[places].add(present.astype(leverage.dtype))
        clusters = jnp.sum(sizes > 0, dtype=leverage.dtype)
        factor = ratio(clusters, clusters - 1) * ratio(count - 1, jnp.abs(dof))
        valid = jnp.all((self.clusters != NO_LABEL) | ~present)
        return jnp.ones_like(sizes) * factor, jnp.where(valid, clusters - 1, jnp.nan)

    def _independent(self, rows: Influence) -> tuple[Array, Array]:
        factors, dof = self._scaled(rows.leverage, rows.present)
        moves = by_row(square_root(factors), rows.moves)
        if self.clusters is not None:
            return jnp.zeros_like(moves).at[group_places(self.clusters)].add(moves), dof
        if not self.lags:
            return moves, dof
        # Bartlett's weights are the overlaps of moving sums. Those that hold every row are equal.
        width = min(self.lags + 1, len(moves))
        totals = jnp.cumsum(jnp.pad(moves, ((width, width - 1), (0, 0))), 0)
        sums = jnp.vstack(
            [totals[width:] - totals[:-width], totals[-1] * (self.lags + 1 - width) ** 0.5]
        )
        return sums / (self.lags + 1) ** 0.5, dof

    def _shared_noise(self, pulls: Array, weights: Array) -> Array:
        if self.clusters is None:
            return super()._shared_noise(pulls, weights)
        both = jnp.column_stack([pulls, weights])
        sums, totals = jnp.zeros_like(both).at[group_places(self.clusters)].add(both).T
        rows, clusters = (jnp.sum(x > 0, dtype=x.dtype) for x in (weights, totals))
        between = ratio(sums**2, totals).sum()
        within = (ratio(pulls**2, weights).sum() - between) * (clusters - 1)
        between *= rows - clusters
        return ratio(jnp.maximum(between - within, 0), between) * (between > 0).astype(rows.dtype)

    def _pairs(self, leverage: Array, present: Array) -> Pairs:
        factors = self._scaled(leverage, present)[0]
        taps = 1 - np.arange(min(self.lags + 1, len(present))) / (self.lags + 1)
        times, squared, totals = partial(_banded, taps), partial(_banded, taps**2), None
        if self.clusters is not None:
            times = squared = totals = partial(_cluster_totals, group_places(self.clusters))
        return Pairs(
            lambda x: by_row(factors, times(x)),
            lambda x: by_row(factors**2, squared(x)),
            factors,
            totals,
        )


def _cluster_totals(places: Array, values: Array) -> Array:
    return jnp.zeros_like(values).at[places].add(values)[places]


def _banded(taps: np.ndarray, values: Array) -> Array:
    """Return the product with the symmetric band that has these entries at lags 0, 1 and so on."""
    n, lags = len(values), len(taps) - 1
    if lags > _MOST_SHIFTED:
        band = jnp.asarray(np.r_[taps, np.zeros(n - 1), taps[:0:-1]], values.dtype)
        spectrum = jnp.fft.rfft(values, len(band), 0) * jnp.fft.rfft(band)[:, None]
        return jnp.fft.irfft(spectrum, len(band), 0)[:n]
    padded = jnp.pad(values, ((lags, lags), (0, 0)))
    pairs = (padded[lags - k :][:n] + padded[lags + k :][:n] for k in range(1, lags + 1))
    return sum((tap * pair for tap, pair in zip(taps[1:].tolist(), pairs, strict=True)), values)
