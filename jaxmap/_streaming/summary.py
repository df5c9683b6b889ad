"""A summary of rows that can be merged with others, and fitted under any prior."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jaxmap._data import summary
from jaxmap._data.equivalent_rows import equivalent_rows
from jaxmap._data.summary import BLOCK_ROWS, Sums
from jaxmap._fit import Fitting
from jaxmap._linalg.products import roundoff
from jaxmap._model.arrays import broadcast_batches, gathered, is_concrete, is_single
from jaxmap._model.doubles import Computed, entry_point
from jaxmap._model.fields import Argument, arguments_of, mapped
from jaxmap._model.labels import agreed_labels, features_of, labelled, labels_of
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Data
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.shapes import aligned, aligned_shapes
from jaxmap._posterior.posterior import Conditioning
from jaxmap._posterior.results import Posterior
from jaxmap._runtime.chunks import Chunking, Stage
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree
from jaxmap._runtime.sharding import chunking_for
from jaxmap._runtime.stages import batch_shape, map_stages
from jaxmap._solvers.call import Call, Goal
from jaxmap._streaming import from_sums
from jaxmap._streaming.stored import (
    SLICE_BYTES,
    checked,
    loaded_bytes,
    read_slice,
    release_pages,
    unread,
)

# Each number is split in three, and the parts are summed again.
_TEMPORARIES = 4
# How many numbers to take at a time: with their temporaries they should stay in a CPU's cache, or
# fill an accelerator.
_CPU_CHUNK_FLOATS = 2**17
_ACCELERATOR_CHUNK_FLOATS = 2**24


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class RowSummary(Computed):
    """What a linear model needs of each dataset's rows, in a size that does not grow with them.

    `summarize` makes one. It is a pytree whose structure `merge` keeps, so it can be the carry of
    a `scan`. Its leaves are no part of the interface: combine summaries only by their methods.
    """

    _scatter: Sums

    @staticmethod
    def _of(sums: Sums) -> "RowSummary":
        return RowSummary(_fit_for_float32(sums))

    @property
    def _sums(self) -> Sums:
        return _normalised(self._scatter)

    @property
    def _dtype(self) -> np.dtype:
        return self._scatter.error.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of datasets."""
        return self._scatter.y.valid.shape

    @property
    @entry_point
    def total_weight(self) -> Array:
        """`(...)`, the sum of the weights: without any, the number of rows."""
        return _total_weight(self._sums)

    @entry_point
    def merge(self, other: "RowSummary") -> "RowSummary":
        """The summary of the rows of both. Batch axes broadcast."""
        if not isinstance(other, RowSummary):
            raise TypeError(
                f"Only a RowSummary can be merged, not a {type(other).__name__}. For more rows, "
                "pass jaxmap.summarize(X, y)."
            )
        ours, theirs = (part._scatter.x.anchor.shape[-1] for part in (self, other))
        if ours != theirs:
            raise ValueError(
                f"Summaries must have the same columns, but one has {ours} and the other {theirs}."
            )
        broadcast_batches({"this summary": self.batch_shape, "the other": other.batch_shape})
        labels = agreed_labels(earlier=[*labels_of(self), *labels_of(other)])
        return labelled(RowSummary._of(_merge(self._sums, other._sums)), labels)

    @entry_point
    def pool(self, axis: int = 0) -> "RowSummary":
        """Merge the datasets along one batch axis, as when each device has summarised its rows."""
        pooled = _pool(normalize_axis_index(axis, len(self.batch_shape)), self._sums)
        return labelled(RowSummary._of(pooled), features_of(labels_of(self)))

    @entry_point
    def fit(
        self,
        prior: Prior,
        *,
        noise_scale: ArrayLike | UnknownNoise | None = None,
        fit_intercept: bool = False,
        method: str = "auto",
        init: ArrayLike | None = None,
        tol: ArrayLike | None = None,
        max_steps: int | None = None,
        chunk_size: int | None = None,
    ) -> Fit:
        """What `jaxmap.fit` gives for all the rows, with the same arguments and broadcasting.

        A dataset whose answer depends on the summary's own rounding is `ILL_CONDITIONED`.
        """
        return RowSummary._run(goal=Fitting, **locals())

    @entry_point
    def posterior(
        self,
        prior: Gaussian,
        *,
        noise_scale: ArrayLike | UnknownNoise | None = None,
        fit_intercept: bool = False,
        chunk_size: int | None = None,
    ) -> Posterior:
        """What `jaxmap.posterior` gives for all the rows, flagged as in `fit`."""
        if is_concrete(self) and np.isnan(gathered(self._scatter.rows.high)).any():
            raise ValueError(
                "This summary, or one merged into it, was stored before summaries counted their "
                "rows, so it can only be fitted. For a posterior, summarize the rows again."
            )
        return RowSummary._run(goal=Conditioning, **locals())

    def _run(self, goal: type[Goal], **options: Any) -> Any:
        sums = self._sums
        rows = equivalent_rows(sums, bool(options["fit_intercept"]))
        call = Call.of(goal, rows.X, rows.y, **options).read(labels_of(self))
        result = from_sums.answer(sums, rows, call)
        return call.delivered(result, partial(from_sums.cause, sums, call))

    def __repr__(self) -> str:
        means = self._scatter.x.anchor
        if not isinstance(means, Array | np.ndarray):
            return f"RowSummary({means!r})"
        return (
            f"RowSummary(batch_shape={self.batch_shape}, p={means.shape[-1]}, dtype={means.dtype})"
        )


@entry_point
def summarize(X: Any, y: Any, *, sample_weight: Any = None) -> RowSummary:
    """Reduce each dataset's rows to a `RowSummary`. No rows give the summary to start a loop from.

    Batch axes broadcast as in `fit`, and an X that many y share is summarised once. The call can be
    jitted and vmapped. Outside `jit`, a large host array, such as a memmap or a Zarr or HDF5 array,
    is read a slice of rows at a time.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        sample_weight: `(..., n)`. A row of weight 0 is absent, whatever stands in it.

    Examples:
        >>> import jaxmap as jm
        >>> summary = jm.summarize([[1.0], [2.0]], [3.0, 5.0]).merge(jm.summarize([[3.0]], [7.0]))
        >>> result = summary.fit(jm.Gaussian(scale=float("inf")), fit_intercept=True)
        >>> result.coef.round(3).tolist(), result.intercept.round(3).tolist()
        ([2.0], 1.0)
    """
    labels = agreed_labels(data := Data(X, y, sample_weight))
    return labelled(RowSummary._of(_read(mapped(unread, data))), labels)


def _read(data: Data) -> Sums:
    n, p = aligned_shapes(arguments_of(data))["X"][-2:]
    chunking = chunking_for(data, None)
    on_host = sum(loaded_bytes(a) for a in jax.tree.leaves(data) if not isinstance(a, Array))
    # A slice with fewer rows than columns would be smaller than its own summary.
    step = BLOCK_ROWS * (max(n * SLICE_BYTES // max(on_host, 1), p) // BLOCK_ROWS + 1)
    if step >= n or not is_concrete(data):
        return _summarize(chunking, mapped(checked, data))

    def rows_from(first: int, one: Argument) -> Any:
        return read_slice(one.name, one.value, -len(one.axes), slice(first, first + step))

    merged = borrowed = None
    for first in range(0, n, step):
        part = mapped(partial(rows_from, first), data)
        latest = _summarize(chunking, mapped(checked, part))
        # Reading may run one slice ahead of the device, and no more.
        jax.block_until_ready(merged)
        jax.tree.map(release_pages, borrowed)
        merged, borrowed = latest if merged is None else _merge(merged, latest), part
    assert merged is not None
    return merged


_fit_for_float32, _normalised = program()(summary.fit_for_float32), program()(summary.normalised)


@program(static=1)
def _summarize(chunking: Chunking, data: Data) -> Sums:
    sums = _of_aligned(chunking, aligned(data))
    if not is_single(data.X):
        return sums
    # A y in float64 has made the sums so.
    return sums._replace(x_rounding=jnp.sign(sums.x_rounding) * roundoff(np.float32))


def _of_aligned(chunking: Chunking, data: Data) -> Sums:
    X, y, weights, batch = data.X, data.y, data.sample_weight, batch_shape(data, data.y.ndim - 1)
    designs = np.broadcast_shapes(X.shape[:-2], () if weights is None else weights.shape[:-1])
    block_floats = BLOCK_ROWS * (math.prod(designs) * X.shape[-1] + math.prod(batch))
    chunk_floats = _CPU_CHUNK_FLOATS if chunking.on_cpu else _ACCELERATOR_CHUNK_FLOATS
    blocks = chunk_floats // max(block_floats, 1)
    if not 1 < math.prod(designs) == math.prod(batch):
        # Mapping over the datasets would give each its own copy of a matrix that they share.
        return summary.of_rows(blocks, X, y, weights)
    n, p = X.shape[-2:]
    floats = _TEMPORARIES * (min(n, BLOCK_ROWS) + p) * (p + 1)
    stage = Stage(lambda _, rows: summary.of_rows(blocks, *rows), (X, y, weights), floats)
    return map_stages([stage], len(batch), chunking)


@program()
def _total_weight(sums: Sums) -> Array:
    return jnp.broadcast_to(sums.total.high[..., 0], sums.y.valid.shape)


@program()
def _merge(*parts: Sums) -> Sums:
    rank = max(part.y.valid.ndim for part in parts)

    def to_rank(part: Sums) -> Sums:
        missing = range(rank - part.y.valid.ndim)
        return jax.tree.map(lambda leaf: lax.expand_dims(leaf, missing), part)

    return summary.merge(*map(to_rank, parts))


@program(static=1)
def _pool(axis: int, parts: Sums) -> Sums:
    count = parts.y.valid.shape[axis]

    def axis_first(leaf: Array) -> Array:
        leaf = jnp.moveaxis(leaf, axis, 0)
        sharding = jax.typeof(leaf).sharding
        if sharding.spec[0] is not None:
            # On an explicit mesh axis, gathering has to be asked for.
            gathered = jax.P(None, *sharding.spec[1:])
            leaf = jax.sharding.reshard(leaf, sharding.update(spec=gathered))
        return jnp.broadcast_to(leaf, (count, *leaf.shape[1:]))

    return summary.pool(jax.tree.map(axis_first, parts))
