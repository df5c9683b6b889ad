"""The square R of `rows = Q R`, with no negative pivot. No derivative passes through."""

from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxmap._batching.platform import Platform, once_platform_is_known
from jaxmap._batching.stages import absorbing_vmap, vmap_batch_axes
from jaxmap._linalg import lapack
from jaxmap._linalg.products import power_of_two
from jaxmap._solvers.kernels import call as kernels


def _of_batch(inverted: bool, platform: Platform, rows: Array) -> list[Array]:
    def in_jax(rows: Array) -> list[Array]:
        upper = lapack.lower_from_qr(rows).T
        upper = jnp.where(jnp.diag(upper)[:, None] < 0, -upper, upper)
        return [upper, lapack.solve_lower(upper.T, jnp.eye(len(upper), dtype=upper.dtype)).T][
            : 1 + inverted
        ]

    if kernels.triangulates(rows, platform):
        return kernels.triangles(rows, inverted, platform)
    return vmap_batch_axes(in_jax, rows.ndim - 2)(rows)


def _factorise(rows: Array, inverted: bool) -> list[Array]:
    n, p = rows.shape

    def batched(rows: Array) -> list[Array]:
        shapes = [ShapeDtypeStruct((*rows.shape[:-2], p, p), rows.dtype)] * (1 + inverted)
        return once_platform_is_known(partial(_of_batch, inverted), rows, shapes)

    return absorbing_vmap(batched)(jnp.pad(lax.stop_gradient(rows), ((0, max(p - n, 0)), (0, 0))))


def triangle(rows: Array) -> Array:
    """Return R alone."""
    size = power_of_two(jnp.abs(lax.stop_gradient(rows)).max(0, keepdims=True))
    return _factorise(rows / size, inverted=False)[0] * size


def triangle_and_inverse(rows: Array) -> list[Array]:
    """Return R and R⁻¹, of rows whose squares cannot overflow."""
    return _factorise(rows, inverted=True)
