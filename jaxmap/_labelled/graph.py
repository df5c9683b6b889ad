"""Answer a request chunk by chunk, as a Dask graph for the user's own scheduler."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from jaxmap._labelled.request import Request
from jaxmap._labelled.variables import Variable


def lazy_answer(
    request: Request, varying: dict[str, Any], plain: dict[str, Any], rank: int
) -> dict[Variable, da.Array]:
    """Each of `varying` has `rank` batch axes, and y comes first."""
    outline = request.outline(plain | {name: _one_dataset(x, rank) for name, x in varying.items()})
    arrays = [_with_whole_datasets(x, rank) for x in varying.values()]
    batch = np.broadcast_shapes(*(x.shape[:rank] for x in arrays))
    lazy = [x for x in arrays if isinstance(x, da.Array)]
    chunks = [
        next((x.chunks[axis] for x in lazy if x.shape[axis] == size), (size,))
        for axis, size in enumerate(batch)
    ]
    # Each argument is padded along the axes on which it varies, to the largest chunk.
    shapes = {}
    for k, (name, x) in enumerate(zip(varying, arrays, strict=True)):
        own = [c if size > 1 else (size,) for c, size in zip(chunks, x.shape, strict=False)]
        arrays[k] = da.asarray(x, chunks=-1).rechunk((*own, *x.shape[rank:]))
        shapes[name] = [max(sizes) for sizes in own]

    inputs = [[f"i{k}_{axis}" for axis in range(rank, x.ndim)] for k, x in enumerate(arrays)]
    outputs = [[f"o{size}_{k}" for k, size in enumerate(x.shape)] for x in outline.values()]
    signature = "->".join(",".join(f"({','.join(x)})" for x in side) for side in (inputs, outputs))
    sizes = {f"o{size}_{k}": size for x in outline.values() for k, size in enumerate(x.shape)}
    found = da.apply_gufunc(
        partial(_answer_chunk, request, plain, shapes),
        signature,
        *arrays,
        output_dtypes=[x.dtype for x in outline.values()],
        output_sizes=sizes,
    )
    return dict(zip(outline, found, strict=True))


def _one_dataset(array: Any, rank: int) -> np.ndarray:
    if isinstance(array, da.Array) or not array.size:
        return np.ones(array.shape[rank:], array.dtype)
    return array[(0,) * rank]


def _with_whole_datasets(array: Any, rank: int) -> Any:
    """A cube is often stored a time step to a chunk. Joining those must not make huge ones."""
    if not isinstance(array, da.Array):
        return array
    # A selection can leave empty chunks, which have no dataset to be padded with.
    array = array.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in array.chunks))
    if all(len(sizes) == 1 for sizes in array.chunks[rank:]):
        return array
    return array.rechunk(("auto",) * rank + (-1,) * (array.ndim - rank))


def _answer_chunk(
    request: Request, plain: dict[str, Any], shapes: dict[str, list[int]], *parts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """All chunks are padded to one shape, so that a worker compiles once."""
    arrays, rank = dict(plain), len(shapes["y"])
    for (name, shape), part in zip(shapes.items(), parts, strict=True):
        ends = [(0, size - own) for size, own in zip(shape, part.shape, strict=False)]
        ends += [(0, 0)] * (part.ndim - rank)
        arrays[name] = np.pad(part, ends, "edge") if np.any(ends) else part
    own = tuple(map(slice, np.broadcast_shapes(*(part.shape[:rank] for part in parts))))
    return tuple(np.array(x[own]) for x in request.answer(arrays).values())
