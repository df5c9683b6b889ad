"""Standard errors that assume neither equal noise nor independent rows."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._model.arrays import whole_number
from jaxmap._model.fields import STATIC
from jaxmap._model.row_groups import NO_LABEL, group_places, row_groups
from jaxmap._runtime.pytree import pytree
from jaxmap._statistics.covariance_types import CovarianceType, Influence


@pytree
@dataclass(frozen=True, eq=False)
class Sandwich(CovarianceType):
    """As `errors`, a covariance that is estimated from the residuals. The default is HC3.

    Attributes:
        clusters: `(..., n)`, labels of any kind. Rows may correlate within a cluster. This is CR1,
            with one degree of freedom fewer than the clusters that are present. It is one-way: an
            array of several groupings is a batch, and a list of them is an error.
        lags: Rows up to this far apart may correlate. This is Newey and West's estimate, with
            Bartlett's weights and the factor n / (n - p). Absent rows keep their place, as do
            the steps of time that a table or a cube skips.
    """

    clusters: Any = row_groups("errors.clusters")
    lags: int = field(default=0, metadata=STATIC)

    @property
    def _follows_time(self) -> bool:
        return self.lags > 0

    @property
    def _operands(self) -> dict[str, Any]:
        return {"labels": self.clusters, "parameter": float(self.lags)}

    def _check(self) -> None:
        if whole_number("lags", self.lags, 0) and self.clusters is not None:
            raise ValueError("Give a Sandwich clusters or lags, but not both.")

    def _independent(self, rows: Influence) -> tuple[Array, Array]:
        moves, count = rows.moves, rows.present.sum(dtype=rows.moves.dtype)
        dof = count - rows.leverage.sum()
        if self.clusters is not None:
            places, zeros = group_places(self.clusters), jnp.zeros_like(moves)
            sizes = zeros[:, 0].at[places].add(rows.present.astype(moves.dtype))
            clusters = jnp.sum(sizes > 0, dtype=moves.dtype)
            factor = square_root(ratio(clusters, clusters - 1) * ratio(count - 1, jnp.abs(dof)))
            valid = jnp.all((self.clusters != NO_LABEL) | ~rows.present)
            return zeros.at[places].add(moves) * factor, jnp.where(valid, clusters - 1, jnp.nan)
        if not self.lags:
            return ratio(moves, 1 - rows.leverage[:, None]), dof
        # Bartlett's weights are the overlaps of moving sums. Those that hold every row are equal.
        width = min(self.lags + 1, len(moves))
        totals = jnp.cumsum(jnp.pad(moves, ((width, width - 1), (0, 0))), 0)
        sums = jnp.vstack(
            [totals[width:] - totals[:-width], totals[-1] * (self.lags + 1 - width) ** 0.5]
        )
        return sums * square_root(ratio(count, jnp.abs(dof)) / (self.lags + 1)), dof
