"""JAX's primitives in NumPy. A rule takes a result's type, and each parameter that it knows."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import scipy
from jax import lax

Operation = Callable[..., Any]


def _of_finite(function: Operation) -> Operation:
    """NumPy would raise for a whole batch if LAPACK failed on one matrix."""

    def factorise(matrices: Any) -> list[Any]:
        finite = np.isfinite(matrices).all((-2, -1))
        found = function(np.where(finite[..., None, None], matrices, 0))
        return [np.where(finite.T, x.T, np.nan).T for x in found]

    return factorise


def _eigh(_: Any, lower: bool, sort_eigenvalues: bool) -> Operation:
    return _of_finite(lambda matrices: np.linalg.eigh(matrices, "L" if lower else "U")[::-1])


def _qr(_: Any, full_matrices: bool, pivoting: bool) -> Operation | None:
    qr = _of_finite(
        lambda matrices: np.linalg.qr(matrices, "complete" if full_matrices else "reduced")
    )
    return None if pivoting else qr


def _svd(_: Any, full_matrices: bool, compute_uv: bool) -> Operation | None:
    def svd(matrix: Any) -> tuple:
        left, values, right = scipy.linalg.svd(matrix, full_matrices, lapack_driver="gesvd")
        return values, left, right

    each = np.vectorize(svd, signature="(m,n)->(k),(m,a),(b,n)")
    return _of_finite(each) if compute_uv else None


def _cholesky(matrices: Any) -> Any:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([_cholesky(part) for part in matrices])


def _triangular_solve(
    _: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Operation:
    flips = transpose_a == left_side

    def solve(matrix: Any, side: Any) -> Any:
        matrix = matrix.mT if flips else matrix
        found, size = np.array(side if left_side else side.mT), matrix.shape[-1]
        for k in range(size) if lower != flips else reversed(range(size)):
            known = slice(k) if lower != flips else slice(k + 1, size)
            found[..., k, :] -= (matrix[..., k, None, known] @ found[..., known, :])[..., 0, :]
            found[..., k, :] /= 1 if unit_diagonal else matrix[..., k, k, None]
        return found if left_side else found.mT

    return solve


FACTORISATIONS: dict[str, Callable[..., Operation | None]] = {
    "cholesky": lambda _: _cholesky,
    "eigh": _eigh,
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}

# NumPy adds in pairs only along an axis that is contiguous. Longer sums than this need that.
_LONGEST_PLAIN_SUM = 1024
# Along a last axis up to this long, whole columns are quicker to combine than NumPy's reduction.
_SHORT_AXIS = 16
# From here on, five terms of Stirling's series have a double's digits.
_STIRLING_FROM = 16


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


def _special(name: str) -> Operation:
    """SciPy imports the module at its first use, which a plain fit never makes."""
    return lambda x: getattr(scipy.special, name)(x)


def _log_gamma(given: Any) -> Any:
    """By Stirling's series, since importing SciPy's would double a first posterior's wait."""
    x, passed = np.asarray(given, np.float64), np.ones(())
    if not ((x > 0) & (x < np.inf)).all():
        return scipy.special.gammaln(given)
    while (small := x < _STIRLING_FROM).any():
        x, passed = x + small, np.where(small, passed * x, passed)
    series = np.polyval([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], 1 / x / x) / x
    return ((x - 0.5) * np.log(x) - x + series - np.log(passed / np.sqrt(2 * np.pi))).astype(
        given.dtype
    )


def _threefry(*words: Any) -> list[Any]:
    """The twenty rounds of Threefry-2x32 (Salmon et al. 2011), on a key and a counter."""
    keys = [*words[:2], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)]
    a, b = words[2] + keys[0], words[3] + keys[1]
    for k in range(1, 6):
        for bits in (13, 15, 26, 6) if k % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + keys[k % 3], b + keys[(k + 1) % 3] + k
    return [a, b]


_ELEMENTWISE: dict[str, Operation] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs", "xor"]},
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    **{name: getattr(np, name) for name in ["exp", "expm1", "log", "log1p", "sin"]},
    **{name: getattr(np, name) for name in ["sinh", "cosh", "tanh"]},
    "asinh": np.arcsinh,
    **{name: getattr(np, name) for name in ["sqrt", "square", "sign", "floor", "ceil"]},
    **{name: _special(name) for name in ["erf", "erfc", "digamma"]},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_right_arithmetic": operator.rshift,
    "threefry2x32": _threefry,
    "div": _divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "pow": lambda x, y: np.power(x, y, dtype=x.dtype, casting="unsafe"),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "is_finite": np.isfinite,
    "lgamma": _log_gamma,
    "logistic": _special("expit"),
    "erf_inv": _special("erfinv"),
    "polygamma": lambda order, x: scipy.special.polygamma(order, x).astype(x.dtype),
    "select_n": _select,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "copy": np.array,
}


def _broadcast(out: Any, broadcast_dimensions: Sequence[int]) -> Operation:
    index = tuple(slice(None) if k in broadcast_dimensions else None for k in range(out.ndim))

    def broadcast(x: Any) -> Any:
        x = np.asarray(x)[index]
        return x if x.shape == out.shape else np.broadcast_to(x, out.shape)

    return broadcast


def _reduction(ufunc: np.ufunc, out: Any, axes: tuple[int, ...]) -> Operation:
    limits = {np.maximum: -np.inf, np.minimum: np.inf}
    start: Any = {"initial": limits[ufunc]} if ufunc in limits and out.dtype.kind == "f" else {}

    def reduce(x: Any) -> Any:
        along = axes
        if axes == (x.ndim - 1,) and 1 < x.shape[-1] <= _SHORT_AXIS < x.size // _SHORT_AXIS**2:
            x, along = np.moveaxis(x, -1, 0).copy(), (0,)
        elif ufunc is np.add and x.size > _LONGEST_PLAIN_SUM * out.size:
            along = tuple(range(-len(axes), 0))
            x = np.ascontiguousarray(np.moveaxis(x, axes, along))
        return ufunc.reduce(x, along, out.dtype, **start)

    return reduce


def _cumulative(ufunc: np.ufunc, out: Any, axis: int, reverse: bool) -> Operation:
    flip = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    return lambda x: ufunc.accumulate(x[flip], axis, out.dtype)[flip]


def _dot(out: Any, dimension_numbers: Any) -> Operation:
    summed, batch = dimension_numbers

    def as_matrices(x: Any, side: int) -> Any:
        free = [k for k in range(x.ndim) if k not in (*summed[side], *batch[side])]
        groups = [batch[side], *((summed[side], free) if side else (free, summed[side]))]
        sizes = [math.prod(x.shape[k] for k in group) for group in groups]
        return x.transpose([k for group in groups for k in group]).reshape(sizes)

    def dot(a: Any, b: Any) -> Any:
        a, b = as_matrices(a, 0), as_matrices(b, 1)
        return (a * b if a.shape[-1] == 1 else a @ b).reshape(out.shape)

    return dot


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = (
        min(max(int(k), 0), n - size) for k, n, size in zip(starts, shape, sizes, strict=True)
    )
    return tuple(slice(k, k + size) for k, size in zip(firsts, sizes, strict=True))


def fill(x: Any, update: Any, *starts: Any) -> Any:
    """Write a window of x in place, and return x."""
    x[_window(x.shape, starts, update.shape)] = update
    return x


def _pad(out: Any, padding_config: Sequence[tuple[int, int, int]]) -> Operation | None:
    if any(low < 0 or high < 0 for low, high, _ in padding_config):
        return None
    ends = zip(padding_config, out.shape, strict=True)
    inside = tuple(slice(low, size - high, gap + 1) for (low, high, gap), size in ends)

    def pad(x: Any, value: Any) -> Any:
        (padded := np.full(out.shape, value, out.dtype))[inside] = x
        return padded

    return pad


def _places(shape: Any, indices: Any, sizes: Any, numbers: tuple) -> tuple[tuple, Any]:
    """The entries of each slice of a gather or a scatter, and whether the slice lies within bounds.

    Both have the axes of the indices first, and then those of a slice.
    """
    _, dropped, started, batched, batched_indices = numbers
    kept = [k for k in range(len(shape)) if k not in (*dropped, *batched)]
    grid = np.indices((*indices.shape[:-1], *(sizes[k] for k in kept)), sparse=True)
    places = dict(zip(kept, grid[indices.ndim - 1 :], strict=True))
    places |= {k: grid[other] for k, other in zip(batched, batched_indices, strict=True)}
    inside = np.True_
    for column, k in enumerate(started):
        start = indices[(..., column, *[None] * len(kept))]
        clipped = np.clip(start, 0, shape[k] - sizes[k])
        places[k], inside = places.get(k, 0) + clipped, inside & (clipped == start)
    whole = np.broadcast_shapes(*(x.shape for x in grid))
    return tuple(np.broadcast_to(places.get(k, 0), whole) for k in range(len(shape))), inside


def _gather(
    out: Any, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any
) -> Operation:
    def gather(x: Any, indices: Any) -> Any:
        places, inside = _places(x.shape, indices, slice_sizes, dimension_numbers)
        found, offsets = x[places], dimension_numbers.offset_dims
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            found = np.where(inside, found, np.asarray(fill_value, out.dtype))
        return np.moveaxis(found, range(-len(offsets), 0), offsets)

    return gather


def _scatter(put: Any, out: Any, dimension_numbers: Any, mode: Any) -> Operation:
    window, dropped, _, batched, _ = dimension_numbers
    kept = [k for k in range(out.ndim) if k not in (*dropped, *batched)]

    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        sizes = dict.fromkeys(range(x.ndim), 1)
        sizes |= {k: updates.shape[axis] for k, axis in zip(kept, window, strict=True)}
        places, inside = _places(x.shape, indices, sizes, dimension_numbers)
        updates = np.moveaxis(updates, window, range(-len(window), 0))
        used = np.broadcast_to(inside | (mode == lax.GatherScatterMode.CLIP), updates.shape)
        put(x := np.array(x), tuple(place[used] for place in places), updates[used])
        return x

    return scatter


def _sort(_: Any, dimension: int, num_keys: int) -> Operation:
    def sort(*arrays: Any) -> list[Any]:
        order = np.lexsort(arrays[:num_keys][::-1], dimension)
        return [np.take_along_axis(x, order, dimension) for x in arrays]

    return sort


def _top_k(_: Any, k: int, axis: int) -> Operation:
    def top_k(x: Any) -> list[Any]:
        # Equal entries keep their order, as in XLA.
        order = np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis).take(range(k), axis)
        order = (x.shape[axis] - 1 - order).astype(np.int32)
        return [np.take_along_axis(x, order, axis), order]

    return top_k


def _reduce_precision(out: Any, exponent_bits: int, mantissa_bits: int) -> Operation | None:
    if mantissa_bits >= np.finfo(out.dtype).nmant:
        return lambda x: x
    if (exponent_bits, mantissa_bits) == (8, 23):
        return lambda x: x.astype(np.float32).astype(x.dtype)
    if exponent_bits < np.finfo(out.dtype).nexp:
        return None

    bits, lost = np.dtype(f"i{out.dtype.itemsize}"), np.finfo(out.dtype).nmant - mantissa_bits

    def rounded(x: Any) -> Any:
        # To the nearest, and in a tie to the even one.
        moved = (x.view(bits) >> lost & 1) + x.view(bits)
        moved += 2 ** (lost - 1) - 1
        moved &= -(2**lost)
        return moved.view(out.dtype)

    return rounded


def _slice(_: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Operation:
    steps = strides or [1] * len(start_indices)
    return operator.itemgetter(tuple(map(slice, start_indices, limit_indices, steps)))


def _split(_: Any, sizes: Sequence[int], axis: int) -> Operation:
    return lambda x: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)


# These only view their operand anew, so they cost the same whatever its size.
VIEWS: dict[str, Callable[..., Operation | None]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": lambda out, axis: lambda x: list(np.moveaxis(x, axis, 0)),
    "squeeze": lambda out, dimensions: lambda x: x.squeeze(tuple(dimensions)),
    "transpose": lambda out, permutation: lambda x: x.transpose(permutation),
    "rev": lambda out, dimensions: lambda x: np.flip(x, dimensions),
    "reshape": lambda out, dimensions: None if dimensions else lambda x: x.reshape(out.shape),
    "bitcast_convert_type": lambda out: lambda x: x.view(out.dtype).reshape(out.shape),
    "dynamic_slice": lambda out, slice_sizes: (
        lambda x, *starts: x[_window(x.shape, starts, out.shape)]
    ),
    "iota": lambda out, dimension: partial(
        _broadcast(out, [dimension]), np.arange(out.shape[dimension]).astype(out.dtype)
    ),
}
_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
RULES: dict[str, Callable[..., Operation | None]] = {
    **VIEWS,
    **FACTORISATIONS,
    **{name: lambda out, f=f: f for name, f in _ELEMENTWISE.items()},
    **{f"reduce_{name}": partial(_reduction, f) for name, f in _REDUCTIONS.items()},
    **{f"cum{name}": partial(_cumulative, f) for name, f in _REDUCTIONS.items()},
    "reduce_and": partial(_reduction, np.bitwise_and),
    "reduce_or": partial(_reduction, np.bitwise_or),
    "argmax": lambda out, axes: lambda x: x.argmax(*axes).astype(out.dtype),
    "argmin": lambda out, axes: lambda x: x.argmin(*axes).astype(out.dtype),
    "convert_element_type": lambda out: lambda x: x.astype(out.dtype),
    "integer_pow": lambda out, y: lambda x: x**y,
    "round": lambda out, rounding_method: np.rint if rounding_method else None,
    "concatenate": lambda out, dimension: lambda *parts: np.concatenate(parts, dimension),
    "stack": lambda out, axis: lambda *parts: np.stack(parts, axis),
    "dynamic_update_slice": lambda out: lambda x, *rest: fill(np.array(x), *rest),
    "dot_general": _dot,
    "gather": _gather,
    "pad": _pad,
    "reduce_precision": _reduce_precision,
    "scatter": partial(_scatter, operator.setitem),
    "scatter-add": partial(_scatter, np.add.at),
    "scatter-max": partial(_scatter, np.maximum.at),
    "sort": _sort,
    "top_k": _top_k,
}

# Parameters that only repeat the result's type, or say how XLA might reach the same values.
_HINTS = {
    *("shape", "dtype", "new_dtype", "index_dtype", "weak_type", "new_sizes", "precision"),
    *("unique_indices", "indices_are_sorted", "is_stable", "update_jaxpr", "update_consts"),
}
# Parameters that change nothing while they are None.
_OPTIONS = {
    *("accuracy", "algorithm", "out_dtype", "preferred_element_type", "subset_by_index"),
    *("sharding", "out_sharding", "use_magma"),
}


@cache
def _parameters(name: str) -> set[str]:
    own = inspect.signature(RULES[name]).parameters.values()
    return {x.name for x in list(own)[1:] if x.default is x.empty}


def rule_for(name: str, out: Any, inputs: Sequence[Any], params: dict) -> Operation | None:
    """A primitive in NumPy, or None unless its rule knows all its parameters and types."""
    if name not in RULES or any(x.dtype.kind not in "biuf" for x in (out, *inputs)):
        return None
    if name == "dot_general" and all(x.dtype == out.dtype for x in inputs):
        params = params | {"preferred_element_type": None}
    own = {k: x for k, x in params.items() if k not in _HINTS and not (k in _OPTIONS and x is None)}
    return RULES[name](out, **own) if own.keys() == _parameters(name) else None
