"""A start for a hard group lasso, from the central path of a barrier on the groups' cones.

With a faint penalty and dependent columns, proximal steps crawl, and Newton's method cannot tell
which groups are zero. Under a barrier of height μ, a group of length r and slope λ costs
`s - μ log(μ + s)`, with `s = √(μ² + λ²r²)`. That is smooth, and tends to `λ r`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio, reciprocal
from jaxmap._linalg.products import dot, roundoff
from jaxmap._model.priors.group_laplace import Grouping
from jaxmap._runtime.control import fori_loop, while_loop
from jaxmap._solvers.least_squares import LeastSquares

_MOST_STEPS, _FINAL_STEPS, _FALL = 400, 6, 8
# The barrier falls until it is this share of the penalty.
_LOWEST = 1e-11
# A group that then pays under this many times the barrier is zero.
_ZERO = 1e3
# The shares of a Newton step that are tried.
_SHARES = np.r_[1, 0.99, 2.0 ** -np.r_[np.arange(1, 8) / 4, 2:26]]


class _Point(NamedTuple):
    offset: Array
    height: Array
    steps: Array


def central_point(data: LeastSquares, groups: Grouping) -> Array:
    """Nearly the minimiser, with its zero groups at `loc`."""
    loc, p = data.response.loc, len(data.gram)
    slope, movable = data.penalty.slope(p), ~data.penalty.pinned(p)
    same = np.equal.outer(groups.labels, groups.labels)

    def ridges(offset: Array, height: Array) -> tuple[Array, Array]:
        """The barrier's gradient over the offset, and s."""
        smooth = jnp.hypot(height, slope * groups.lengths(offset))
        return slope * ratio(slope, height + smooth), smooth

    def newton(offset: Array, height: Array, free: Array) -> tuple[Array, Array]:
        """Return the next offset, and the square of Newton's decrement."""
        (ridge, smooth), pull = ridges(offset, height), data.neg_gradient(loc + offset)
        radial = jnp.where(same, jnp.outer(ridge * offset, ratio(ridge * offset, smooth)), 0)
        hessian = data.gram + jnp.diag(ridge) - radial
        unit = jnp.where(free, reciprocal(jnp.sqrt(jnp.diag(data.gram) + ridge)), 0)
        floor = jnp.diag(jnp.where(unit > 0, 4 * roundoff(unit), 1))
        side = pull - ridge * offset
        step = unit * lapack.solve(hessian * jnp.outer(unit, unit) + floor, unit * side)
        curvature = jnp.sum(dot(data.rows, step) ** 2)

        def descends(share: Array) -> Array:
            moved = offset + share * step
            return dot(ridges(moved, height)[0] * moved - pull, step) + share * curvature <= 0

        shares = jnp.asarray(_SHARES, step.dtype)
        share = jnp.where(jax.vmap(descends)(shares), shares, 0).max()
        # So near the centre, a whole step may overshoot a little and is still the best.
        decrement = dot(side, step)
        share = jnp.where(decrement < height / 16, 1, share)
        return offset + jnp.nan_to_num(share * step), jnp.where(share > 0, decrement, 0)

    def costs(offset: Array) -> Array:
        return slope * groups.lengths(offset)

    def goes_on(at: _Point) -> Array:
        return (at.height > _LOWEST * costs(at.offset).max()) & (at.steps < _MOST_STEPS)

    def follow(at: _Point) -> _Point:
        offset, decrement = newton(at.offset, at.height, movable)
        height = jnp.where(decrement < at.height, at.height / _FALL, at.height)
        return _Point(offset, height, at.steps + 1)

    misfit = data.y - dot(data.rows, loc)
    end = while_loop(goes_on, follow, _Point(0 * loc, dot(misfit, misfit), jnp.int32(0)))
    free = movable & ((slope == 0) | (costs(end.offset) > _ZERO * end.height))
    offset = jnp.where(free, end.offset, 0)
    return loc + fori_loop(_FINAL_STEPS, lambda _, x: newton(x, 0 * end.height, free)[0], offset)
