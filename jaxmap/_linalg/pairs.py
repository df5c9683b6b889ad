"""More digits than the caller's floats have: float64 where a platform has it, and pairs of floats.

In a pair, every product whose rounding would matter is exact, so it does no harm if the compiler
fuses a multiplication with an addition.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmap._linalg.products import norm, power_of_two, row_dot
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.platform import Platform
from jaxmap._runtime.pytree import pytree


def half_digits(like: Array) -> int:
    """The most bits that two factors can each have, if their product is to be exact."""
    return (jnp.finfo(like.dtype).nmant + 1) // 2


def _halves(x: Array) -> tuple[Array, Array]:
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    dropped = jnp.finfo(x.dtype).nmant + 1 - half_digits(x)
    leading = lax.bitcast_convert_type(bits & (-1 << dropped), x.dtype)
    return leading, x - leading


@pytree
@dataclass(frozen=True, eq=False)
class Pair:
    """The unevaluated sum `high + low`. Arithmetic leaves the nearest float in `high`."""

    high: Array
    low: Array

    @staticmethod
    def of(x: Array) -> "Pair":
        """The pair that equals a float."""
        return Pair(x, jnp.zeros_like(x))

    @staticmethod
    def sum_of(a: Array, b: Array) -> "Pair":
        """`a + b`, exactly (Knuth's two-sum)."""
        total = a + b
        b_as_used = total - a
        return Pair(total, (a - (total - b_as_used)) + (b - b_as_used))

    @property
    def value(self) -> Array:
        """The number as one float."""
        return self.high + self.low

    def plus(self, term: Array) -> "Pair":
        """A running sum with one more term. It keeps what is rounded away, so it never drifts."""
        return Pair.sum_of(self.high, self.low + term)

    def minus(self, other: "Pair") -> Array:
        """The difference as one float, accurate even where the two nearly cancel."""
        return (self.high - other.high) + (self.low - other.low)

    def scaled(self, power_of_two: Array) -> "Pair":
        """The product with a power of two or zero, which rounds nothing."""
        return Pair(self.high * power_of_two, self.low * power_of_two)

    def where(self, condition: Array, otherwise: Array | float = 0) -> "Pair":
        """This number where the condition holds, and a float elsewhere."""
        return Pair(jnp.where(condition, self.high, otherwise), jnp.where(condition, self.low, 0))

    def __iter__(self) -> Iterator[Array]:
        return iter((self.high, self.low))

    def __getitem__(self, index: Any) -> "Pair":
        return Pair(self.high[index], self.low[index])

    def __add__(self, other: "Pair") -> "Pair":
        leading = Pair.sum_of(self.high, other.high)
        return Pair.sum_of(leading.high, leading.low + (self.low + other.low))

    def __sub__(self, other: "Pair") -> "Pair":
        return self + Pair(-other.high, -other.low)

    def __mul__(self, other: "Pair") -> "Pair":
        (a, a_rest), (b, b_rest) = _halves(self.high), _halves(other.high)
        first = Pair.sum_of(a * b, a * b_rest)
        second = Pair.sum_of(first.high, a_rest * b)
        small = first.low + second.low + (self.high * other.low + self.low * other.high)
        return Pair.sum_of(second.high, small + a_rest * b_rest)

    def __truediv__(self, other: "Pair") -> "Pair":
        quotient = self.high / other.high
        remainder = self - other * Pair.of(quotient)
        return Pair.sum_of(quotient, remainder.high / other.high)


def outer(left: Pair, right: Pair) -> Pair:
    """The outer product over the last axes."""
    return left[..., :, None] * right[..., None, :]


def split(x: Array, size: Array | float) -> Pair:
    """Split `x` into a coarse part with half the digits, and the rest.

    `size`, a power of two near the norm of the vectors in `x`, sets the coarse part's grid.
    """
    grid = size * 2.0 ** (1 - jnp.finfo(x.dtype).nmant // 2)
    coarse = jnp.round(x / grid) * grid
    return Pair(coarse, x - coarse)


def accurate_dot(vector: Array, matrix: Pair, *, transpose: bool = False) -> Pair:
    """`vector @ matrix`, or `vector @ matrix.T`, with about a third more digits than a float.

    The coarse parts are small whole multiples of their grids, so by Cauchy-Schwarz every partial
    sum of their product is a float, and nothing rounds. Only the small terms do.
    """
    parts = split(vector, power_of_two(norm(vector)))
    coarse, fine = (m.T if transpose else m for m in matrix)
    return Pair(row_dot(parts.high, coarse), row_dot(parts.low, coarse) + row_dot(vector, fine))


def semidefinite_dot(matrix: Array, vector: Array) -> Pair:
    """A covariance or a precision times a vector, with the digits of `accurate_dot`."""
    scale = power_of_two(jnp.sqrt(jnp.abs(jnp.diag(matrix))))
    scaled = matrix / scale[:, None] / scale[None]
    coarse, fine = accurate_dot(vector * scale, split(scaled, power_of_two(norm(scaled, 0).max())))
    return Pair.sum_of(coarse * scale, fine * scale)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Round `x` to the digits of `dtype`. XLA might drop a cast there and back."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def widest(tree: Any, platform: Platform) -> Any:
    """Cast every float to the widest type that the platform has."""
    widen = platform.has_float64
    return jax.tree.map(lambda x: x.astype("f8") if widen and x.dtype == "f4" else x, tree)


def narrowed(tree: Any, dtype: DTypeLike) -> Any:
    """Cast every float to this type. A `Pair` keeps twice its digits."""

    def narrow(x: Any) -> Any:
        if isinstance(x, Pair) and x.high.dtype != dtype:
            high = rounded(x.value, dtype)
            x = Pair(high, (x.high - high) + x.low)
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "f8" else x, x)

    return jax.tree.map(narrow, tree, is_leaf=lambda x: isinstance(x, Pair))


def widened(stages: Sequence[Stage], platform: Platform, dtype: DTypeLike) -> list[Stage]:
    """Make a pipeline widen each chunk as it comes, and give a result of type `dtype`."""

    def wide(run: Callable) -> Callable:
        return lambda state, arguments: run(state, widest(arguments, platform))

    last = Stage(lambda result, _: narrowed(result, dtype), None, 0)
    return [*(Stage(wide(run), given, 2 * floats) for run, given, floats in stages), last]
