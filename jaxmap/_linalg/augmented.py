"""Solve `u + Z v = f`, `root² v - Zᵀu = g` by QR, for any shape of Z.

This is penalised least squares with the residual u as an unknown. It never forms `ZᵀZ`, and
refining against these equations removes a solve's own error.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.control import fori_loop, while_loop
from jaxmap._linalg.factor import Factor, probe
from jaxmap._linalg.products import dot, norm, roundoff, row_dot

# QR moves a unit column by a few roundings, so it cannot resolve singular values below this many.
_RESOLVED_ROUNDINGS = 16
# The factor is believed if, in its weakest direction, a second pass corrects under this share.
_LARGEST_CORRECTION = 0.25
# Damping of `roundoff` to this power drowns the noise in a null space, and little else.
_DAMPING_POWER = 1 / 3


class _Tall(NamedTuple):
    design: Array
    factor: Factor

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        v = self.factor.solve(row_dot(f, self.design) + g)
        return f - dot(self.design, v), v


def _tall(design: Array, root_ridge: Array) -> _Tall:
    return _Tall(design, Factor.of_rows(design, root_ridge))


class _Wide(NamedTuple):
    """The n + 1 flattest columns stay unknowns. The rest, which can be flat only if the system is
    singular, are integrated out into the n × n matrix `I + Y Yᵀ`."""

    kept: Array
    scales: Array  # 1 / root for the rest, 0 for the kept
    rest: Array  # Y = Z · scales
    kernel: Factor
    inner: _Tall

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        whitened_side = self.scales * g
        side = self.kernel.whiten(f - row_dot(whitened_side, self.rest.T))
        whitened, kept_v = self.inner.solve(side, g[self.kept])
        u = self.kernel.whiten_transposed(whitened)
        return u, (self.scales * (whitened_side + row_dot(u, self.rest))).at[self.kept].set(kept_v)


def _wide(design: Array, root_ridge: Array) -> _Wide:
    n = len(design)
    kept = lax.top_k(-root_ridge, n + 1)[1]
    scales = (1 / root_ridge).at[kept].set(0)
    rest = design * scales[None]
    kernel = Factor.of_rows(rest.T)
    inner = _tall(kernel.whiten(design[:, kept]), root_ridge[kept])
    return _Wide(kept, scales, rest, kernel, inner)


class _UnitSystem(NamedTuple):
    """The system with columns of length 1, and its factorisation."""

    design: Array
    root_ridge: Array
    factors: _Tall | _Wide

    def solve(self, f: Array, g: Array) -> tuple[Array, Array, Array]:
        """Return `u`, `v` and the last correction to `v`.

        R without Q squares the condition number in one pass. A second pass undoes that.
        """

        def correct(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            u, v = state[:2]
            u_step, v_step = self.factors.solve(
                f - dot(self.design, v) - u, g + row_dot(u, self.design) - self.root_ridge**2 * v
            )
            return u + u_step, v + v_step, v_step

        return fori_loop(2, correct, (jnp.zeros_like(f), jnp.zeros_like(g), jnp.zeros_like(g)))


class Augmented(NamedTuple):
    """A factorised system. If it is singular, a damped one stands in for it."""

    scaled: _UnitSystem
    unit: Array
    inverse_norm: Array  # of the normal matrix with unit diagonal
    singular: Array

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        """Return `(u, v)`, with v = 0 in the columns that are not free."""
        u, v, _ = self.scaled.solve(f, jnp.where(self.unit == 0, 0, self.unit * g))
        return u, self.unit * v


def is_wide(n: int, p: int) -> bool:
    """Whether the columns beyond those that `_Wide` keeps are enough to span the rows."""
    return p > 2 * n + 1


def floats(n: int, p: int) -> int:
    """The size of a factorisation's working arrays."""
    return 2 * (n + p) * (n if is_wide(n, p) else p)


def factorise(design: Array, root_ridge: Array, free: Array) -> Augmented:
    """Factorise the system in the `free` columns."""
    length = jnp.hypot(norm(design, 0), root_ridge)
    free &= (length > 0) & jnp.isfinite(length)
    unit = jnp.where(free, 1 / length, 0)
    design = jnp.where(free[None], design * unit[None], 0)
    root_ridge = jnp.where(free, root_ridge * unit, 1)
    build = _wide if is_wide(*design.shape) else _tall
    no_rows = jnp.zeros_like(design[:, 0])

    def attempt(damping: Array) -> tuple[_UnitSystem, Array, Array]:
        root = jnp.maximum(root_ridge, damping)
        scaled = _UnitSystem(design, root, build(design, root))

        def iterate(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return scaled.solve(no_rows, state[0] / norm(state[0]))[1:]

        image, correction = fori_loop(2, iterate, (probe(unit), unit))
        believed = norm(correction) < _LARGEST_CORRECTION * norm(image)
        resolved = norm(image) < (_RESOLVED_ROUNDINGS * roundoff(unit)) ** -2
        return scaled, norm(image), believed & resolved

    # A loop of one or two attempts compiles the factorisation once.
    def again(state: tuple[Array, tuple]) -> tuple[Array, tuple]:
        damping = jnp.where(state[0] == 0, 0, roundoff(unit) ** _DAMPING_POWER).astype(unit.dtype)
        return state[0] + 1, attempt(damping)

    unsolved = _UnitSystem(design, root_ridge, _blank(design)), no_rows[0], jnp.bool_(False)
    attempts, (scaled, inverse_norm, _) = while_loop(
        lambda state: (state[0] < 2) & ~state[1][2], again, (jnp.int32(0), unsolved)
    )
    return Augmented(scaled, unit, inverse_norm, attempts > 1)


def _blank(design: Array) -> _Tall | _Wide:
    n, p = design.shape

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, design.dtype)

    if not is_wide(n, p):
        return _Tall(design, Factor(zeros(p, p)))
    inner = _Tall(zeros(n, n + 1), Factor(zeros(n + 1, n + 1)))
    return _Wide(jnp.zeros(n + 1, jnp.int32), zeros(p), design, Factor(zeros(n, n)), inner)
