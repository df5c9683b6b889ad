"""Start a stream: slice stored arrays, or take batches from an iterable."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.random_effect import RandomEffect
from jaxmap._fit import Fitting
from jaxmap._model.arrays import read_argument, whole_number
from jaxmap._model.doubles import are_doubles
from jaxmap._model.fields import Argument, arguments_of, array_names, mapped, with_values
from jaxmap._model.labels import agreed_labels, features_of, labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.model import Data, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.shapes import Shape, aligned_shapes
from jaxmap._runtime.program import is_eager
from jaxmap._solvers.call import Call, Goal
from jaxmap._streaming.stored import (
    SLICE_BYTES,
    checked,
    fetch_pages,
    loaded_bytes,
    read_slice,
    unread,
)
from jaxmap._streaming.stream import Batch, FitStream, Outputs

# A CPU computes on host memory without a copy if it starts on a 64-byte boundary. Every slice
# does, when the array does and slices hold a multiple of this many datasets.
_ALIGNED_DATASETS = 16
_TUPLE_ORDER = ("X", "y", "sample_weight")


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
    random_effect: RandomEffect | None = None,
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
    return sliced(Fitting, Outputs(), **locals())


def sliced(
    goal: type[Goal],
    outputs: Outputs,
    batch_size: int | None,
    start: int,
    progress: bool | None,
    **options: Any,
) -> FitStream:
    """The stream that answers a call on slices of its arrays."""
    labels = features_of(agreed_labels(call := Call.of(goal, **options)))
    arguments = arguments_of(call := mapped(unread, call))
    coef_shape, varying = _layout(arguments)
    total, start = coef_shape[0], whole_number("start", start, 0)
    if start > total:
        raise ValueError(f"start is {start}, but the leading batch axis has length {total}.")
    if batch_size is None:
        batch_size = _default_batch_size(arguments, varying, coef_shape)
    size = max(min(whole_number("batch_size", batch_size, 1), total), 1)
    send = partial(_send, doubles := are_doubles(call.data.X, call.data.y))

    def batches() -> Iterator[Batch]:
        shared = {k: send(x, x.value) for k, x in arguments.items() if k not in varying}
        stored = {k: arguments[k].value for k in varying}
        # Slicing a JAX array would compile.
        stored |= {k: jax.device_get(x) for k, x in stored.items() if isinstance(x, jax.Array)}
        for first in range(start, total, size):
            where = slice(first, min(first + size, total))
            parts = {name: read_slice(name, array, 0, where) for name, array in stored.items()}
            for part in parts.values():
                fetch_pages(part)
            sent = {name: send(arguments[name], part, size) for name, part in parts.items()}
            own = labelled(with_values(call, shared | sent), labels)
            yield Batch(where, own, list(parts.values()), doubles)

    return FitStream(batches(), outputs, start, coef_shape, progress)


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
    autocorrelation: Any = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
) -> FitStream:
    """`fit` each batch of an iterable, while the next is read.

    The arguments given here are those of `fit`. They are shared by all datasets, and go to the
    device once. A batch no longer than the first compiles nothing more.

    Args:
        batches: Each is `(X, y)`, `(X, y, sample_weight)`, or a dict with a `prior` or any of the
            arrays that `fit` takes, which replace the shared ones. The likelihood's arrays, such
            as `dispersion`, can be replaced too.
        start: How many datasets to pass over, counted along the batches' leading axis.
        progress: Whether to show a tqdm bar. The default shows one on a terminal.

    Examples:
        >>> import jaxmap as jm, numpy as np
        >>> batches = ({"y": np.full((1, 2), level)} for level in (2.0, 4.0))
        >>> stream = jm.fit_batches(batches, jm.Gaussian(), X=np.eye(2))
        >>> [result.coef.round(3).tolist() for _, result in stream]
        [[[1.0, 1.0]], [[2.0, 2.0]]]
    """
    return _from_iterable(**locals())


def _from_iterable(
    batches: Iterable[Any], start: int, progress: bool | None, **common: Any
) -> FitStream:
    # Without a shared prior each batch brings its own, which replaces this stand-in.
    stand_ins: dict[str, Any] = {"y": None, "prior": common["prior"] or Gaussian()}
    template = Call.of(Fitting, **common | stand_ins)
    start, source = whole_number("start", start, 0), iter(batches)
    agreed_labels(template)

    def padded_batches() -> Iterator[Batch]:
        given = arguments_of(template)
        shared = cache(lambda doubles, k: _send(doubles, given[k], given[k].value))
        end, size, labels = 0, 0, features_of([])
        for item in source:
            call = _call_of(item, common)
            labels, arguments = features_of(agreed_labels(call, earlier=labels)), arguments_of(call)
            kept = {k for k, x in given.items() if k in arguments and arguments[k].value is x.value}
            # A loader may fill the same buffer again while this batch is being fitted.
            own = {k: np.array(read_argument(x)) for k, x in arguments.items() if k not in kept}
            doubles = are_doubles(*(own[k] if k in own else unread(given[k]) for k in ("X", "y")))
            sent = {name: shared(doubles, name) for name in kept}
            (length, *_), varying = _layout(arguments_of(with_values(call, sent | own)))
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
            for name, array in own.items():
                part = (array[skipped:], size) if name in varying else (array,)
                sent[name] = _send(doubles, arguments[name], *part)
            where = slice(end - length + skipped, end)
            yield Batch(where, labelled(with_values(call, sent), labels), [], doubles)
        if end < start:
            raise ValueError(f"start is {start}, but the batches hold only {end} datasets.")

    return FitStream(padded_batches(), Outputs(), start, None, progress)


def _call_of(item: Any, common: dict[str, Any]) -> Call:
    """The call for one batch, whose own arguments replace the common ones."""
    if isinstance(item, tuple | list) and len(item) in (2, 3):
        item = dict(zip(_TUPLE_ORDER, item, strict=False))
    likelihood = common["likelihood"]
    of_likelihood = arguments_of(likelihood) if likelihood else {}
    keys = ["prior", *array_names(Data, Noise, Autocorrelation, Fitting), *of_likelihood]
    keys.remove("age")
    if not isinstance(item, Mapping) or not item.keys() <= set(keys):
        came = f"has the keys {list(item)}" if isinstance(item, Mapping) else f"is a {type(item)}"
        raise TypeError(
            "A batch must be (X, y), (X, y, sample_weight) or a dict with keys among "
            f"{', '.join(keys)}, but one {came}."
        )
    given = {name: value for name, value in item.items() if value is not None}
    own = {name: value for name, value in given.items() if name not in of_likelihood}
    options: dict[str, Any] = (
        {"y": None} | common | own | {"likelihood": likelihood and with_values(likelihood, given)}
    )
    call = Call.of(Fitting, **options)
    for name in ("X", "y"):
        if options[name] is None:
            raise TypeError(f"A batch has no {name}, and none is shared.")
    return call


def _layout(arguments: dict[str, Argument]) -> tuple[Shape, set[str]]:
    """The shape of the coefficients, and which arguments span the leading batch axis."""
    shapes = aligned_shapes(arguments)
    rank = len(shapes["X"]) - 2
    if rank == 0:
        raise ValueError(
            f"A stream runs along the leading batch axis, but X has shape {shapes['X']} and y has "
            f"{shapes['y']}, which is one dataset. Add a batch axis, or for one dataset with many "
            "rows, use jaxmap.summarize."
        )
    batch = np.broadcast_shapes(*(shape[:rank] for shape in shapes.values()))
    varying = {k for k, shape in shapes.items() if np.shape(arguments[k].value) == shape}
    return (*batch, shapes["X"][-1]), {k for k in varying if shapes[k][0] == batch[0]}


def _default_batch_size(
    arguments: dict[str, Argument], varying: set[str], coef_shape: Shape
) -> int:
    arrays = {name: argument.value for name, argument in arguments.items()}
    results = math.prod(coef_shape) * np.dtype(np.float32).itemsize
    streamed = results + sum(loaded_bytes(arrays[name]) for name in varying)
    # Each batch repeats the work on the shared arguments, so it should be as large as they are.
    shared = sum(loaded_bytes(array) for name, array in arrays.items() if name not in varying)
    size = max(max(SLICE_BYTES, shared) * coef_shape[0] // max(streamed, 1), 1)
    return size - size % _ALIGNED_DATASETS or size


def _send(doubles: bool, argument: Argument, value: Any, size: int | None = None) -> Any:
    """Put a value on the device, filled up to `size` with repeats, which are no harder.

    A CPU reads it where it lies.
    """
    with jax.enable_x64(doubles or jax.config.jax_enable_x64):
        array = checked(argument._replace(value=value))
        if size is not None and 0 < len(array) < size:
            array = array[np.arange(size) % len(array)]
        return array if is_eager() else jax.device_put(array)
