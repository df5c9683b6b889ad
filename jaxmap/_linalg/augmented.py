"""Solve `u + Z v = f`, `root² v - Zᵀu = g` by QR, for any shape of Z.

This is penalised least squares with the residual u as an unknown. It never forms `ZᵀZ`, and
refining against these equations removes a solve's own error.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._control import fori_loop, while_loop
from jaxmap._linalg import roots
from jaxmap._linalg.products import dot, norm, roundoff, row_dot

# QR moves a unit column by a few roundings, so it cannot resolve singular values below this many.
_RESOLVED_ROUNDINGS = 16
# The factor is believed if it predicts the curvature of its weakest direction to within this.
_CURVATURE_MISMATCH = 0.3
# Damping of `roundoff` to this power drowns the noise in a null space, and little else.
_DAMPING_POWER = 1 / 3


class _Tall(NamedTuple):
    design: Array
    root: Array

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        v = roots.solve(self.root, row_dot(f, self.design) + g)
        return f - dot(self.design, v), v


def _tall(design: Array, root_ridge: Array) -> _Tall:
    return _Tall(design, roots.from_rows(jnp.concatenate([design, jnp.diag(root_ridge)])))


class _Wide(NamedTuple):
    """The n + 1 flattest columns stay unknowns. The rest, which can be flat only if the system is
    singular, are integrated out into the n × n matrix `I + Y Yᵀ`."""

    kept: Array
    spread: Array  # 1 / root for the rest, 0 for the kept
    rest: Array  # Y = Z · spread
    kernel_root: Array
    inner: _Tall

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        pull = self.spread * g
        side = roots.whiten(self.kernel_root, f - row_dot(pull, self.rest.T))
        whitened, kept_v = self.inner.solve(side, g[self.kept])
        u = roots.whiten_transposed(self.kernel_root, whitened)
        return u, (self.spread * (pull + row_dot(u, self.rest))).at[self.kept].set(kept_v)


def _wide(design: Array, root_ridge: Array) -> _Wide:
    n = len(design)
    kept = lax.top_k(-root_ridge, n + 1)[1]
    spread = (1 / root_ridge).at[kept].set(0)
    rest = design * spread[None]
    kernel_root = roots.from_rows(jnp.concatenate([rest.T, jnp.eye(n, dtype=design.dtype)]))
    inner = _tall(roots.whiten(kernel_root, design[:, kept]), root_ridge[kept])
    return _Wide(kept, spread, rest, kernel_root, inner)


class Factor(NamedTuple):
    """A factorised system. If it is singular, a damped one stands in for it."""

    scaled: _Tall | _Wide
    unit: Array
    inverse_norm: Array  # of the normal matrix with unit diagonal
    singular: Array

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        """`(u, v)`, with v = 0 in the columns that are not free."""
        u, v = self.scaled.solve(f, jnp.where(self.unit == 0, 0, self.unit * g))
        return u, self.unit * v


def is_wide(n: int, p: int) -> bool:
    """Whether the columns beyond those that `_Wide` keeps are enough to span the rows."""
    return p > 2 * n + 1


def floats(n: int, p: int) -> int:
    """The size of a factorisation's working arrays."""
    return 2 * (n + p) * (n if is_wide(n, p) else p)


def factorise(design: Array, root_ridge: Array, free: Array) -> Factor:
    """Factorise the system in the `free` columns."""
    length = jnp.hypot(norm(design, 0), root_ridge)
    free &= (length > 0) & jnp.isfinite(length)
    unit = jnp.where(free, 1 / length, 0)
    design = jnp.where(free[None], design * unit[None], 0)
    root_ridge = jnp.where(free, root_ridge * unit, 1)
    build = _wide if is_wide(*design.shape) else _tall
    no_rows = jnp.zeros_like(design[:, 0])

    def attempt(damping: Array) -> tuple[_Tall | _Wide, Array, Array]:
        root = jnp.maximum(root_ridge, damping)
        scaled = build(design, root)

        def iterate(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            direction = state[1] / norm(state[1])
            return direction, scaled.solve(no_rows, direction)[1]

        start = roots.probe(unit) + jnp.zeros_like(unit)
        direction, image = fori_loop(2, iterate, (start, start))
        curvature = norm(dot(design, image)) ** 2 + norm(root * image) ** 2
        believed = jnp.abs(curvature / dot(direction, image) - 1) < _CURVATURE_MISMATCH
        resolved = norm(image) < (_RESOLVED_ROUNDINGS * roundoff(unit)) ** -2
        return scaled, norm(image), believed & resolved

    # A loop of one or two attempts compiles the factorisation once.
    def again(state: tuple[Array, tuple]) -> tuple[Array, tuple]:
        damping = jnp.where(state[0] == 0, 0, roundoff(unit) ** _DAMPING_POWER).astype(unit.dtype)
        return state[0] + 1, attempt(damping)

    attempts, (scaled, inverse_norm, _) = while_loop(
        lambda state: (state[0] < 2) & ~state[1][2],
        again,
        (jnp.int32(0), (_blank(design), jnp.zeros((), unit.dtype), jnp.bool_(False))),
    )
    return Factor(scaled, unit, inverse_norm, attempts > 1)


def _blank(design: Array) -> _Tall | _Wide:
    n, p = design.shape

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, design.dtype)

    if not is_wide(n, p):
        return _Tall(design, zeros(p, p))
    inner = _Tall(zeros(n, n + 1), zeros(n + 1, n + 1))
    return _Wide(jnp.zeros(n + 1, jnp.int32), zeros(p), design, zeros(n, n), inner)
