"""Library factorisations, taken one matrix at a time on a CPU.

Independent batched LAPACK calls in one program can deadlock jax 0.10's thread pool. Nothing here
is differentiable: callers stop gradients or bring their own rule.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmap._linalg.products import dot, power_of_two, row_dot


def _looping(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` of `function(matrix, *sides)` a loop, unless the matrix is shared."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        if batched[0]:
            whole = [
                a if b else lax.broadcast(a, (size,)) for a, b in zip(args, batched, strict=True)
            ]
            out = lax.map(lambda one: wrapped(*one), whole)
        else:
            out = _looping(jax.vmap(function, [0 if b else None for b in batched]))(*args)
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


def looping_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function(matrix, *sides)` safe under `vmap`."""
    return partial(lax.platform_dependent, cpu=_looping(function), default=function)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _lower_from_qr(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix, mode="r").T


def _lower_from_reflections(matrix: Array) -> Array:
    return jnp.tril(jnp.linalg.qr(matrix, mode="raw")[0][:, : min(matrix.shape)])


def qr_by_products(matrix: Array) -> tuple[Array, Array]:
    """The thin QR of a tall matrix. A GPU's library would form each Q of a batch by itself."""
    packed, gains = jnp.linalg.qr(matrix, mode="raw")
    size, identity = len(packed), jnp.eye(len(matrix), len(packed), dtype=matrix.dtype)
    # Together the reflections are `I − V T Vᵀ`. `upper` is T's inverse (Joffrain et al. 2006).
    normals = jnp.where(gains[None] == 0, 0, jnp.tril(packed.T, -1) + identity)
    upper = jnp.triu(row_dot(normals, normals), 1) + jnp.diag(1 / jnp.where(gains == 0, 1, gains))
    shares = lax.linalg.triangular_solve(upper, normals[:size].T, left_side=True)
    return identity - dot(normals, shares), jnp.triu(packed.T[:size])


def _triangular_solve(lower: Array, side: Array, transpose: bool) -> Array:
    return lax.linalg.triangular_solve(
        lower, side, left_side=True, lower=True, transpose_a=transpose
    )


cholesky = looping_on_cpu(_cholesky)
lower_from_qr = partial(looping_on_cpu(_lower_from_qr), cuda=_lower_from_reflections)
solve_lower = looping_on_cpu(lambda lower, side: _triangular_solve(lower, side, False))
solve_lower_transposed = looping_on_cpu(lambda lower, side: _triangular_solve(lower, side, True))
solve = looping_on_cpu(jnp.linalg.solve)
qr = partial(looping_on_cpu(lambda matrix: tuple(jnp.linalg.qr(matrix))), cuda=qr_by_products)
eigh = looping_on_cpu(lambda matrix: tuple(jnp.linalg.eigh(matrix)))


def log_determinant(lower: Array) -> Array:
    """The log-determinant of `lower lowerᵀ`."""
    return 2 * jnp.log(jnp.abs(jnp.diag(lower))).sum()


def damped_root(rows: Array, damping: Array | float = 1.0) -> Array:
    """The lower root of `rowsᵀ rows + diag(damping²)`, by QR of the two stacked."""
    diagonal = jnp.broadcast_to(jnp.asarray(damping, rows.dtype), rows.shape[1])
    return lower_from_qr(jnp.concatenate([rows, jnp.diag(diagonal)]))


def triangle(rows: Array) -> Array:
    """The square R of `rows = Q R`, with no negative pivot."""
    (n, p), rows = rows.shape, lax.stop_gradient(rows)
    size = power_of_two(jnp.abs(rows).max(0, keepdims=True))
    upper = lower_from_qr(jnp.pad(rows / size, ((0, max(p - n, 0)), (0, 0)))).T
    return jnp.where(jnp.diag(upper)[:, None] < 0, -upper, upper) * size
