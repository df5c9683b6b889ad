"""The linear equations behind every derivative, for a ridge R and a covariance C = Σ / σ²:

    u / w + X x + b = side.u        Xᵀu - R x - α = side.x        Σ u = side.b
    C α - x = side.alpha

They are symmetric. u is a weighted residual; as an unknown of its own, it keeps its digits when it
is nearly zero, and spares a wide design any p × p matrix. α spares a covariance its inverse. Absent
rows and pinned coefficients take no part.
"""

from typing import NamedTuple

from jax import Array


class Unknowns(NamedTuple):
    """A solution of the equations, or their right-hand side."""

    u: Array
    x: Array
    b: Array  # 0 with no intercept
    alpha: Array | None  # None with no covariance
