"""Run a kernel on NumPy arrays where they lie, outside XLA.

A kernel takes any strides between datasets, but each dataset's own entries must be adjacent and in
its dtype. An array that is not so passes through a small buffer, a piece of the batch at a time.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from jaxmap._kernels import library
from jaxmap._kernels.plan import Plan
from jaxmap._kernels.table import OPERANDS
from jaxmap._runtime import workers
from jaxmap._runtime.interpreter import aligned_empty
from jaxmap._runtime.workers import progress_bar

Arrays = dict[str, np.ndarray]
Planner = Callable[[Arrays, tuple[int, ...]], Plan]

_PIECE_BYTES = 2**21  # enough to make long runs of each row of a time-first array
# With fewer entries than this, a job ends before another thread could wake.
_FEW_ENTRIES = 2**14
_SECONDS_BETWEEN_LOOKS = 0.1
_STOPPED = 2**62


def _work(plan: np.ndarray, arrays: Arrays, handed_out: np.ndarray) -> None:
    """Take grains of a job until none is left. Threads that share it share `handed_out`."""
    addresses = [arrays[name].ctypes.data if name in arrays else 0 for name in OPERANDS]
    job = np.concatenate([plan, addresses])
    if not library.built().jaxmap_work(job.ctypes, handed_out.ctypes):
        raise MemoryError("A kernel's scratch does not fit in memory.")


def _copy(source: np.ndarray, buffer: np.ndarray) -> None:
    """NumPy transposes one entry at a time, which takes longer than a ridge fit."""
    size, is_plain = source.itemsize, source.dtype == buffer.dtype and source.flags.aligned
    is_large = source.ndim > 1 and math.prod(source.shape[-2:]) >= _FEW_ENTRIES
    if not (is_plain and is_large and source.strides[-2] == size):
        return np.copyto(buffer, source, "unsafe")
    sizes = np.array([size, source.strides[-1] // size, *source.shape[-2:]], np.int64)
    for corner in np.ndindex(source.shape[:-2]):
        library.built().jaxmap_transpose(source[corner].ctypes, buffer[corner].ctypes, sizes.ctypes)


def pieces_of(batch: tuple[int, ...], most: int, splittable: int) -> Iterator[tuple[slice, ...]]:
    """Blocks of about this many datasets, cut along one of the first `splittable` axes."""
    axis = next((k for k in range(splittable) if math.prod(batch[k + 1 :]) <= most), splittable - 1)
    step = max(most // math.prod(batch[axis + 1 :]), 1)
    for corner in np.ndindex(batch[:axis]):
        for first in range(0, batch[axis], step):
            yield (*(slice(k, k + 1) for k in corner), slice(first, first + step))


def part_of(array: np.ndarray, piece: tuple[slice, ...]) -> np.ndarray:
    """One of those blocks of an array, which is whole along the axes that datasets share."""
    sizes = zip(piece, array.shape, strict=False)
    return array[tuple(part if size > 1 else slice(None) for part, size in sizes)]


class _Job:
    """A batch, of which several threads each take a share."""

    def __init__(self, planner: Planner, arrays: Arrays, types: Mapping, batch: tuple) -> None:
        self._planner, self._types, self._batch = planner, types, batch
        self._handed_out, self._plans = np.zeros(1, np.int64), dict[tuple, np.ndarray]()
        corner: Any = (*[0] * len(batch), ...)
        moved = {
            name: x.size * types[name].dtype.itemsize
            for name, x in arrays.items()
            if not (
                x.dtype == types[name].dtype and x.flags.aligned and x[corner].flags.c_contiguous
            )
        }
        splittable = len(batch) - bool(moved and planner(dict(types), batch).shape.path_length > 1)
        varies = {k for k in moved if math.prod(arrays[k].shape[:splittable]) > 1}
        self._staged = [name for name in varies if moved[name] > _PIECE_BYTES]
        self._arrays = arrays | {
            name: np.array(arrays[name], types[name].dtype, order="C")
            for name in moved.keys() - self._staged
        }
        if self._staged:
            # Each piece repeats the work on a shared design, and must be large enough to repay it.
            room = max(_PIECE_BYTES, 64 * math.prod(arrays["X"].shape[-2:]) * ("X" not in varies))
            most = room * math.prod(batch) // sum(moved[name] for name in self._staged)
            self._pieces = list(pieces_of(batch, max(most, 1), splittable))
            self._waiting, self.shares = iter(self._pieces), len(self._pieces)
        else:
            plan = planner(self._arrays, batch)
            self._plans[()], self._units = plan.encoded(), plan.datasets
            self.shares = math.ceil(plan.datasets / plan.grain)

    @property
    def progress(self) -> float:
        """The share of the batch that has been handed out."""
        if self._staged:
            return 1 - operator.length_hint(self._waiting) / self.shares
        return min(int(self._handed_out[0]) / self._units, 1)

    def stop(self) -> None:
        """Have each thread end once it has finished what it holds."""
        self._handed_out[0] = _STOPPED

    def take_part(self) -> None:
        """Work until nothing is left to hand out."""
        if not self._staged:
            return _work(self._plans[()], self._arrays, self._handed_out)
        buffers: Arrays = {}
        while not self._handed_out[0] and (piece := next(self._waiting, None)):
            arrays = {name: part_of(x, piece) for name, x in self._arrays.items()}
            for name in self._staged:
                source = arrays[name]
                if name not in buffers or buffers[name].shape != source.shape:
                    buffers[name] = aligned_empty(source.shape, self._types[name].dtype)
                _copy(source, buffers[name])
            arrays |= buffers
            batch = np.broadcast_shapes(*(x.shape[: len(self._batch)] for x in arrays.values()))
            if batch not in self._plans:
                self._plans[batch] = self._planner(arrays, batch).encoded()
            _work(self._plans[batch], arrays, np.zeros(1, np.int64))


def run(
    planner: Planner,
    inputs: Mapping[str, ShapeDtypeStruct],
    results: Mapping[str, ShapeDtypeStruct],
    batch: tuple[int, ...],
    *values: np.ndarray,
) -> list[np.ndarray]:
    """The results for these values of the inputs, which any earlier results follow."""
    found = {name: aligned_empty(x.shape, x.dtype) for name, x in results.items()}
    for room, earlier in zip(found.values(), values[len(inputs) :], strict=False):
        room[...] = earlier
    arrays = dict(zip(inputs, map(np.asarray, values), strict=False)) | found
    job = _Job(planner, arrays, {**inputs, **results}, batch)
    if sum(x.size for x in arrays.values()) < _FEW_ENTRIES:
        job.take_part()
        return list(found.values())
    # This thread only waits, so Ctrl-C reaches it at once.
    shares = [workers.submit(job.take_part) for _ in range(min(workers.THREADS, job.shares))]
    try:
        if wait(shares, _SECONDS_BETWEEN_LOOKS).not_done:
            with progress_bar(total := math.prod(batch)) as show:
                while wait(shares, _SECONDS_BETWEEN_LOOKS).not_done:
                    show(int(job.progress * total))
    finally:
        job.stop()
    for share in shares:
        share.result()
    return list(found.values())
