"""Answer a call for every window of consecutive rows, in JAX operations.

For independent Gaussian noise, rows are cut into blocks as long as the window, so each window is
the tail of one block and the head of the next (van Herk). Heads and tails only ever gain rows:
nothing is subtracted, so nothing drifts, and a row that has left the window leaves no trace. Any
other model needs each window's own rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._api.call import Call
from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import alike, when
from jaxmap._batching.stages import map_stages
from jaxmap._data.equivalent_rows import equivalent_rows
from jaxmap._data.summary import Sums, emptied, merge, of_block
from jaxmap._data.unsettled import Unsettled, centred_rows, unsettled
from jaxmap._linalg import lapack
from jaxmap._linalg.products import roundoff
from jaxmap._model.arrays import whole_number
from jaxmap._model.fields import ROWS, arguments_of, with_values
from jaxmap._model.model import Data
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.status import Status
from jaxmap._streaming import from_sums

# Pairs of floats, for the rows, heads, tails and windows of a block, and the fits' own work.
_COPIES = 16


_thin_svd = lapack.looping_on_cpu(lambda rows: tuple(jnp.linalg.svd(rows, full_matrices=False)[1:]))


class Windows(NamedTuple):
    """How long a window is, and how many rows it needs."""

    length: int
    min_rows: int

    @staticmethod
    def checked(window: Any, min_rows: Any) -> "Windows":
        """The windows that a call's arguments ask for."""
        length = whole_number("window", window, 1)
        least = length if min_rows is None else whole_number("min_rows", min_rows, 0)
        if least > length:
            raise ValueError(f"min_rows is {least}, which no window of {length} rows can have.")
        return Windows(length, least)


class Mapped(NamedTuple):
    """What is found for the windows, with an axis for their last rows after the batch's."""

    found: Any
    unsettled: Unsettled | None
    num_rows: Array


def needs_rows(call: Call) -> bool:
    """Whether a window's answer needs more than the sums of its rows."""
    return call.model.likelihood is not None or call.model.noise.correlation is not None


def map_windows(read: Callable[[Any], Any], windows: Windows, call: Call) -> Mapped:
    """`read` of each window's result, for an aligned call.

    A row with NaN is absent, and a window with fewer than `min_rows` is invalid.
    """
    data, rank, n = call.data, call.data.y.ndim - 1, call.data.y.shape[-1]
    weights = data.sample_weight
    weights = jnp.ones((1,) * rank + (n,), data.X.dtype) if weights is None else weights
    data, windows = (
        replace(data, sample_weight=weights),
        windows._replace(length=max(min(windows.length, n), 1)),
    )
    chunking = call.options.chunking
    # The windows of a dataset share its model, and a chunk of them lies on one device.
    options = call.options._replace(chunking=chunking._replace(mesh_axes=None))
    call = replace(call, data=data, options=options)
    call = jax.tree.map(lambda x: jnp.expand_dims(x, rank), call)
    if needs_rows(call):
        found = map_stages(_by_rows(read, windows, call), rank + 1, chunking)
    else:
        rest = replace(call, data=None)  # type: ignore[arg-type]
        found = map_stages(_by_sums(read, windows, data, rest), rank + 1, chunking)
        found = jax.tree.map(lambda x: lax.collapse(x, rank, rank + 2), found)
    return jax.tree.map(lambda x: lax.slice_in_dim(x, 0, n, axis=rank), found)


def _present(data: Data) -> Array:
    """Which rows of one dataset have weight, and no NaN."""
    gaps = map(jnp.isnan, jax.tree.leaves(replace(data, X=None)))
    return ~jnp.any(jnp.stack([jnp.isnan(data.X).any(-1), data.sample_weight == 0, *gaps]), 0)


def _unsettled(call: Call, status: Array, rows: Array, mean: Array, error: Any) -> Unsettled | None:
    """That of one window, from its centred rows and their relative error."""
    if not isinstance(prior := call.model.prior, Gaussian) or prior.cov is not None:
        return None
    rows, mean, prior, error = lax.stop_gradient((rows, mean, prior, error))
    none = alike(Unsettled(jnp.zeros_like(mean, bool), jnp.bool_(False)), rows, prior)
    find = partial(unsettled, jnp.nan_to_num(rows), mean, prior, error, _thin_svd)
    return when(status == Status.ILL_CONDITIONED.value, lambda _: find(), none)


def _by_rows(read: Callable, windows: Windows, call: Call) -> list[Stage]:
    (n, p), rank, length = call.data.X.shape[-2:], call.data.y.ndim - 1, windows.length
    given = {name: x for name, x in arguments_of(call).items() if ROWS in x.axes}
    axes = {name: range(x.axes.count(ROWS)) for name, x in given.items()}

    def padded(_: None, series: dict[str, Array]) -> dict[str, Array]:
        data = with_values(call.data, series)
        series = series | {"sample_weight": jnp.where(_present(data), data.sample_weight, 0)}
        return {
            name: jnp.pad(x, [(length * (k in axes[name]), 0) for k in range(x.ndim)])
            for name, x in series.items()
        }

    def run(series: dict[str, Array], arguments: tuple[Call, Array]) -> Mapped:
        own = dict(series)
        for name in series:
            for axis in axes[name]:
                own[name] = lax.dynamic_slice_in_dim(own[name], arguments[1], length, axis)
        count = jnp.count_nonzero(own["sample_weight"]).astype(jnp.int32)
        weights = jnp.where(count < windows.min_rows, jnp.nan, own["sample_weight"])
        result = (one := with_values(arguments[0], own | {"sample_weight": weights})).answer()
        rows = centred_rows(own["X"], weights, call.options.fit_intercept)
        flat = _unsettled(one, result.status, *rows, roundoff(own["X"]))
        return Mapped(read(result), flat, count)

    starts = lax.broadcast_to_rank(jnp.arange(max(n, 1), dtype=jnp.int32) + 1, rank)
    rest = with_values(call, dict.fromkeys(given))
    return [
        Stage(padded, {name: x.value for name, x in given.items()}, (n + length) * p),
        Stage(run, (rest, starts), 4 * length * (p + 2)),
    ]


def _running(rows: Sums) -> Sums:
    """The sums of each row and all before it."""

    def step(before: Sums, row: Sums) -> tuple[Sums, Sums]:
        return (merge(before, row),) * 2

    return lax.scan(step, alike(emptied(jax.tree.map(lambda x: x[0], rows)), rows), rows)[1]


def _of_block(min_rows: int, data: Data) -> tuple[Sums, Array]:
    """The windows that end in a block, and their rows, from `(2, window)` rows that end with it."""
    X, y, weights = (
        data.X,
        data.y if data.offset is None else data.y - data.offset,
        data.sample_weight,
    )

    def outwards(x: Array) -> Array:
        """Both blocks from their boundary on. A block's first row is in no tail."""
        return jnp.stack([jnp.concatenate([jnp.zeros_like(x[0, :1]), x[0, :0:-1]]), x[1]], 1)

    X, y, weights, present = (outwards(x)[:, :, None] for x in (X, y, weights, _present(data)))
    parts = _running(of_block(X, y, weights, present)), jnp.cumsum(present[..., 0], 0, jnp.int32)
    tails = jax.tree.map(lambda x: x[::-1, 0], parts)
    heads = jax.tree.map(lambda x: x[:, 1], parts)
    sums, count = merge(tails[0], heads[0]), tails[1] + heads[1]
    enough = sums.y._replace(valid=sums.y.valid & (count >= min_rows))
    return sums._replace(y=enough), count


def _by_sums(read: Callable, windows: Windows, data: Data, rest: Call) -> list[Stage]:
    (n, p), rank, window = data.X.shape[-2:], data.y.ndim - 1, windows.length
    blocks = max(-(-n // window), 1)

    def paired(rows: Array) -> Array:
        ends = [(0, 0)] * rows.ndim
        ends[rank] = (window, blocks * window - n)
        rows = jnp.pad(rows, ends).reshape(
            *rows.shape[:rank], blocks + 1, window, *rows.shape[rank + 1 :]
        )
        return jnp.stack(
            [lax.slice_in_dim(rows, k, k + blocks, axis=rank) for k in (0, 1)], rank + 1
        )

    def run(_: None, block: tuple[Data, Call]) -> Mapped:
        (sums, count), call = _of_block(windows.min_rows, block[0]), block[1]
        rows = equivalent_rows(sums, call.options.fit_intercept)
        result = from_sums.answer(sums, rows, replace(call, data=Data(rows.X, rows.y)))
        mean = (sums.x.anchor + sums.x.offset.high) * float(call.options.fit_intercept)
        error = jnp.sqrt(rows.rounding[..., 0]).astype(mean.dtype)
        flat = jax.vmap(partial(_unsettled, call))(result.status, rows.X, mean, error)
        return Mapped(read(result), flat, count)

    return [Stage(run, (jax.tree.map(paired, data), rest), _COPIES * window * (p + 2) ** 2)]
