"""Matrix products that keep their digits: on any device, and over long sums."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

# XLA adds the terms of a product one after another, so rounding grows with their number. Sums
# over more rows than the first figure are taken in blocks of the second.
_LONGEST_PLAIN_SUM = 1024
_BLOCK_ROWS = 256
# On a CPU, XLA's products of many matrices with a vector each are slower than plain sums, and by up
# to five times, once the rows are longer than this.
_LONGEST_QUICK_ROW = 24


def roundoff(like: Array | DTypeLike) -> float:
    """The largest relative error of one operation in this array's precision."""
    return float(jnp.finfo(like.dtype if isinstance(like, Array) else like).eps) / 2


def dot(a: Array, b: Array) -> Array:
    """`a @ b`, never in the TF32 or bfloat16 that accelerators use by default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def partitions(rows: Array) -> int:
    """Over how many devices XLA may have spread these rows."""
    mesh = jax.typeof(rows).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def row_dot(a: Array, b: Array) -> Array:
    """`a.T @ b`, for vectors or matrices with any number of rows."""
    n = a.shape[0]
    if n <= _LONGEST_PLAIN_SUM:
        return jnp.tensordot(a, b, (0, 0), precision=lax.Precision.HIGHEST)
    if (devices := partitions(a)) > 1 and n % devices == 0:  # no block may cross devices
        return jax.vmap(_in_blocks)(*(x.reshape(devices, -1, *x.shape[1:]) for x in (a, b))).sum(0)
    return _in_blocks(a, b)


def _block_rows(*operands: Array) -> int:
    """The most rows in a block. The partial sums should take no more room than the rows do."""
    is_wide = all(x.ndim > 1 and x.shape[1] > _BLOCK_ROWS for x in operands)
    return _LONGEST_PLAIN_SUM if is_wide else _BLOCK_ROWS


def _in_blocks(a: Array, b: Array) -> Array:
    n, most = len(a), _block_rows(a, b)
    # Blocks that divide the rows spare a copy of them.
    size = next((k for k in range(most, most // 2, -1) if n % k == 0), most)
    whole = n - n % size
    left, right = (x[:whole].reshape(n // size, size, *x.shape[1:]) for x in (a, b))
    partial = lax.dot_general(left, right, (((1,), (1,)), ((0,), (0,))), lax.Precision.HIGHEST)
    # Fused with the sum, the product is several times slower on a CPU.
    total = lax.optimization_barrier(partial).sum(0)
    return total if whole == n else total + row_dot(a[whole:], b[whole:])


def apply(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, in the order that lets a chunk of vectors keep its layout."""
    return jnp.tensordot(vector, matrix, (0, 1), precision=lax.Precision.HIGHEST)


@custom_vmap
def times_vector(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, with no derivative, in the form that suits how `vmap` shares them."""
    return apply(matrix, vector)


@times_vector.def_vmap
def _(_: int, batched: list[bool], *given: Array) -> tuple[Array, bool]:
    def summed(matrix: Array, vector: Array) -> Array:
        return jnp.sum(matrix * vector[None], 1)

    axes = [0 if is_batched else None for is_batched in batched]
    is_long = batched[0] and given[0].shape[-1] > _LONGEST_QUICK_ROW
    return jax.vmap(summed if is_long else apply, axes)(*given), True


def row_dot_error(rows: Array) -> float:
    """The relative error of `row_dot` over these rows.

    Roundings usually cancel. The term in n covers repeated values, whose roundings do not.
    """
    n = rows.shape[0]
    return roundoff(rows) * (4 + (n if n <= _LONGEST_PLAIN_SUM else _block_rows(rows)) / 10)


def norm(x: Array, axis: int | None = None) -> Array:
    """The 2-norm, with no guard against overflow."""
    return jnp.sqrt(jnp.sum(x * x, axis))


def power_of_two(size: Array) -> Array:
    """The power of two in `(size / 2, size]`, or 1 for 0. Scaling by it rounds nothing."""
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * size.dtype.itemsize}"))
    exponent_only = lax.bitcast_convert_type(bits & (-1 << jnp.finfo(size.dtype).nmant), size.dtype)
    return jnp.where(exponent_only > 0, exponent_only, 1)
