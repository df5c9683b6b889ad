"""The two ways to start a stream: slice stored arrays, or take batches from an iterable."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmap._api.arguments import as_call, noise_or_default, split_autocorrelation, whole_number
from jaxmap._api.arguments import given as given_arguments
from jaxmap._api.fit import fit
from jaxmap._model.arrays import as_array
from jaxmap._model.labels import agreed_labels, features_of
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._streaming.stored import (
    SLICE_BYTES,
    Shape,
    aligned_shapes,
    checked,
    fetch_pages,
    loaded_bytes,
    read_slice,
    unread,
)
from jaxmap._streaming.stream import Batch, FitStream, Job

# A CPU computes on host memory without a copy if it starts on a 64-byte boundary. Every slice
# does, when the array does and slices hold a multiple of this many datasets.
_ALIGNED_DATASETS = 16
_TUPLE_ORDER = ("X", "y", "sample_weight")
_BATCH_KEYS = (*_TUPLE_ORDER, "noise_scale", "init", "offset", "dispersion", "threshold", "prior")


def fit_stream(
    X: Any,
    y: Any,
    prior: Prior,
    *,
    noise_scale: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = False,
    method: str = "auto",
    init: Any = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    start: int = 0,
    progress: bool | None = None,
    autocorrelation: Any = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
) -> FitStream:
    """`fit`, for more datasets than memory holds, a batch of the leading axis at a time.

    The arguments are those of `fit` and broadcast alike, but any array, the prior's too, may be a
    memmap, or a Zarr or HDF5 array. Those that vary along the leading batch axis are read a slice
    at a time, while the slice before is fitted. The rest go to the device once.

    Args:
        batch_size: How much of the leading axis to read at a time. The default is about 64 MiB.
        start: The index on that axis at which to begin, or to resume.
        progress: Whether to show a tqdm bar. The default shows one on a terminal.

    Examples:
        >>> import jaxmap as jm, numpy as np
        >>> y = np.array([[2.0, 4.0], [6.0, 8.0], [0.0, 2.0]])
        >>> for where, result in jm.fit_stream(np.eye(2), y, jm.Gaussian(), batch_size=2):
        ...     print(where.start, result.coef.round(3).tolist())
        0 [[1.0, 2.0], [3.0, 4.0]]
        2 [[0.0, 1.0]]
    """
    noise_scale = noise_or_default(noise_scale, likelihood)
    given = {"X": X, "y": y, "noise_scale": noise_scale, "sample_weight": sample_weight}
    job = _fitting(fit_intercept, method, max_steps, chunk_size)
    given |= {"init": init, "tol": tol, "autocorrelation": autocorrelation}
    given |= {"likelihood": likelihood, "offset": offset}
    return sliced(job, prior, given, batch_size, start, progress)


def sliced(
    job: Job,
    prior: Prior,
    given: dict[str, Any],
    batch_size: int | None,
    start: int,
    progress: bool | None,
) -> FitStream:
    """The stream that does a job on slices of these arguments."""
    likelihood = given["likelihood"]
    rho, estimates = split_autocorrelation(given.get("autocorrelation"), likelihood)
    job = job._replace(options=job.options | ({"estimates": True} if estimates else {}))
    arrays = _unread_arrays(prior, given | {"autocorrelation": rho})
    coef_shape, varying = _layout(arrays)
    total, start = coef_shape[0], whole_number("start", start, 0)
    if start > total:
        raise ValueError(f"start is {start}, but the leading batch axis has length {total}.")
    if batch_size is None:
        batch_size = _default_batch_size(arrays, varying, coef_shape)
    size = max(min(whole_number("batch_size", batch_size, 1), total), 1)

    def batches() -> Iterator[Batch]:
        shared = {k: _send(k, array) for k, array in arrays.items() if k not in varying}
        # Slicing a JAX array would compile.
        stored = {k: jax.device_get(arrays[k]) for k in varying if isinstance(arrays[k], jax.Array)}
        for first in range(start, total, size):
            where = slice(first, min(first + size, total))
            parts = {k: read_slice(k, stored.get(k, arrays[k]), 0, where) for k in varying}
            for part in parts.values():
                fetch_pages(part)
            sent = {name: _send(name, part, size) for name, part in parts.items()}
            yield Batch(where, as_call(prior, likelihood, shared | sent), list(parts.values()))

    return FitStream(batches(), job, start, coef_shape, progress)


def fit_batches(
    batches: Iterable[Any],
    prior: Prior | None = None,
    *,
    X: ArrayLike | None = None,
    noise_scale: Any = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
    init: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
    start: int = 0,
    progress: bool | None = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
) -> FitStream:
    """`fit` each batch of an iterable, while the next is read.

    The arguments given here are those of `fit`. They are shared by all datasets, and go to the
    device once. A batch no longer than the first compiles nothing more.

    Args:
        batches: Each is `(X, y)`, `(X, y, sample_weight)`, or a dict with any of `X`, `y`,
            `sample_weight`, `noise_scale`, `init`, `offset` and `prior`, which replace the shared
            ones. The likelihood's arrays, such as `dispersion`, can be replaced too.
        start: How many datasets to pass over, counted along the batches' leading axis.
        progress: Whether to show a tqdm bar. The default shows one on a terminal.

    Examples:
        >>> import jaxmap as jm, numpy as np
        >>> batches = ({"y": np.full((1, 2), level)} for level in (2.0, 4.0))
        >>> stream = jm.fit_batches(batches, jm.Gaussian(), X=np.eye(2))
        >>> [result.coef.round(3).tolist() for _, result in stream]
        [[[1.0, 1.0]], [[2.0, 2.0]]]
    """
    noise_scale = noise_or_default(noise_scale, likelihood)
    given = {"noise_scale": noise_scale, "sample_weight": sample_weight, "init": init, "tol": tol}
    given |= {"likelihood": likelihood, "offset": offset}  # type: ignore[dict-item]
    given |= {} if X is None else {"X": X}
    # Without a shared prior each batch brings its own, which replaces this stand-in.
    common = _unread_arrays(Gaussian() if prior is None else prior, given)
    start, source = whole_number("start", start, 0), iter(batches)

    def padded_batches() -> Iterator[Batch]:
        shared = {name: _send(name, value) for name, value in common.items()}
        end = size = 0
        known = given_arguments(prior or Gaussian(), given)
        for item in source:
            batch_prior, own, inherited = _unpack(item, prior, shared, known)
            (length, *_), varying = _layout(inherited | own)
            if not varying & own.keys() or (length != 1 and varying - own.keys()):
                raise ValueError(
                    "The leading batch axis must be that of the batches, but these shared "
                    f"arguments vary along it: {', '.join(sorted(varying - own.keys()))}. Put them "
                    "in the batches, or give the batches more axes."
                )
            skipped, end = max(start - end, 0), end + length
            if skipped >= max(length, 1):
                continue
            # Doubling keeps the compilations few, if the batches keep growing.
            size = size if length <= size else max(length, 2 * size)
            sent = {
                name: _send(name, array[skipped:], size) if name in varying else _send(name, array)
                for name, array in own.items()
            }
            where = slice(end - length + skipped, end)
            yield Batch(where, as_call(batch_prior, likelihood, inherited | sent), [])
        if end < start:
            raise ValueError(f"start is {start}, but the batches hold only {end} datasets.")

    job = _fitting(fit_intercept, method, max_steps, chunk_size)
    return FitStream(padded_batches(), job, start, None, progress)


@partial(
    jax.jit, static_argnames=("estimates", "fit_intercept", "method", "max_steps", "chunk_size")
)
def _fit(estimates: bool = False, **arguments: Any) -> Any:
    return fit(**arguments, **{"autocorrelation": "estimate"} if estimates else {})  # type: ignore[arg-type]


def _fitting(
    fit_intercept: bool, method: str, max_steps: int | None, chunk_size: int | None
) -> Job:
    counts = {"max_steps": max_steps, "chunk_size": chunk_size}
    counts = {name: whole_number(name, x, 0) for name, x in counts.items() if x is not None}
    return Job(_fit, {"fit_intercept": bool(fit_intercept), "method": method} | counts)


def _unread_arrays(prior: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What `collect` gives, and the same errors, with nothing read."""
    agreed_labels(present := given_arguments(prior, given))
    return {name: unread(name, value) for name, value in present.items()}


def _layout(arrays: dict[str, Any]) -> tuple[Shape, set[str]]:
    """The shape of the coefficients, and which arguments span the leading batch axis."""
    shapes = aligned_shapes(arrays)
    rank = len(shapes["X"]) - 2
    if rank == 0:
        raise ValueError(
            f"A stream runs along the leading batch axis, but X has shape {shapes['X']} and y has "
            f"{shapes['y']}, which is one dataset. Add a batch axis, or for one dataset with many "
            "rows, use jaxmap.summarize."
        )
    batch = np.broadcast_shapes(*(shape[:rank] for shape in shapes.values()))
    varying = {k for k, shape in shapes.items() if np.shape(arrays[k]) == shape}
    return (*batch, shapes["X"][-1]), {k for k in varying if shapes[k][0] == batch[0]}


def _default_batch_size(arrays: dict[str, Any], varying: set[str], coef_shape: Shape) -> int:
    results = math.prod(coef_shape) * np.dtype(np.float32).itemsize
    streamed = results + sum(loaded_bytes(arrays[name]) for name in varying)
    # Each batch repeats the work on the shared arguments, so it should be as large as they are.
    shared = sum(loaded_bytes(array) for name, array in arrays.items() if name not in varying)
    size = max(max(SLICE_BYTES, shared) * coef_shape[0] // max(streamed, 1), 1)
    return size - size % _ALIGNED_DATASETS or size


def _send(name: str, value: Any, size: int | None = None) -> jax.Array:
    """Put an argument on the device, filled up to `size` with repeats, which are no harder."""
    array = checked(name, value)
    if size is not None and 0 < len(array) < size:
        array = array[np.arange(size) % len(array)]
    return jax.device_put(array)


def _unpack(
    item: Any, prior: Prior | None, shared: dict[str, Any], known: dict[str, Any]
) -> tuple[Any, dict[str, np.ndarray], dict[str, Any]]:
    """A batch's prior, its own arrays, and the shared arrays that it does not replace.

    Its labels must agree with the `known` arguments', which gain the first batch's columns.
    """
    if isinstance(item, tuple | list) and len(item) in (2, 3):
        item = dict(zip(_TUPLE_ORDER, item, strict=False))
    if not isinstance(item, Mapping) or not item.keys() <= set(_BATCH_KEYS):
        came = f"has the keys {list(item)}" if isinstance(item, Mapping) else f"is a {type(item)}"
        raise TypeError(
            "A batch must be (X, y), (X, y, sample_weight) or a dict with keys among "
            f"{', '.join(_BATCH_KEYS)}, but one {came}."
        )
    given = {name: value for name, value in item.items() if value is not None}
    if "prior" in given:
        kept = (*_BATCH_KEYS, "tol", "unknown_scale", "unknown_dof")
        shared = {name: array for name, array in shared.items() if name in kept}
    if "prior" in given or prior is None:
        prior = given.pop("prior", None)
        given = given_arguments(prior, given)
    labels = agreed_labels({name: known[name] for name in shared} | given, known.get("columns", ()))
    known["columns"] = features_of(labels)
    for name in ("X", "y"):
        if name not in given and name not in shared:
            raise TypeError(f"A batch has no {name}, and none is shared.")
    # The copy is needed: a loader may fill the same buffer again while this batch is being fitted.
    own = {name: np.array(as_array(name, value)) for name, value in given.items()}
    return prior, own, {name: array for name, array in shared.items() if name not in own}
