"""Fit one batch while the next is read, and keep account of what has been delivered."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap._model.fields import Argument, mapped
from jaxmap._model.shapes import Shape
from jaxmap._model.status import Failures
from jaxmap._model.tuning_results import Tuned
from jaxmap._runtime.program import is_eager
from jaxmap._runtime.workers import progress_bar
from jaxmap._solvers.call import Call
from jaxmap._streaming.stored import release_pages


class Outputs(NamedTuple):
    """What `write_into` can take of each batch's result, beside `coef` and `status`."""

    read: Callable[[Any, str], Any] = getattr
    fields: tuple[str, ...] = ("intercept", "num_steps", "optimality", "noise_scale")


class Batch(NamedTuple):
    """Some datasets of a stream, on the device and padded to the compiled size."""

    where: slice
    call: Call
    borrowed: list[Any]  # host arrays that the device may still be reading
    in_doubles: bool


def _answer(call: Call) -> Any:
    return call.read().answer()


# Off a CPU it is one program whatever the data hold, so the device is never left waiting.
_compiled_answer = jax.jit(_answer)


def _solve(answer: Callable, batch: Batch, x64: bool) -> tuple[Batch, Any]:
    with jax.enable_x64(x64 or batch.in_doubles):  # the setting belongs to a thread
        result = answer(batch.call)
    for part in batch.borrowed:
        release_pages(part)
    length, result = batch.where.stop - batch.where.start, jax.device_get(result)
    if isinstance(result, Tuned):  # its prior's shared arrays have no batch axis to cut
        result = replace(result, prior=mapped(partial(_with_batch_axes, result), result.prior))
    return batch, jax.tree.map(lambda leaf: leaf[:length], result)


def _with_batch_axes(result: Tuned, one: Argument) -> np.ndarray:
    return np.array(one.value, result.score.dtype, ndmin=result.status.ndim + len(one.axes))


def _overlapped(batches: Iterator[Batch]) -> Generator[tuple[Batch, Any], None, None]:
    """Solve on a second thread, since a GPU program with loops holds the thread that calls it.

    Reading and compiling stay on the caller's thread, with the caller's files and JAX settings.
    """
    with ThreadPoolExecutor(1, "jaxmap") as worker:
        running: list[Future[tuple[Batch, Any]]] = []
        while True:
            try:
                if (batch := next(batches, None)) is None:
                    break
                with jax.enable_x64(jax.config.jax_enable_x64 or batch.in_doubles):
                    answer = _answer if is_eager() else _compiled_answer.lower(batch.call).compile()
            except Exception:
                # A batch that cannot be read must not cost the one before it.
                yield from (future.result() for future in running)
                raise
            running.append(worker.submit(_solve, answer, batch, jax.config.jax_enable_x64))
            if len(running) > 1:
                yield running.pop(0).result()
        yield from (future.result() for future in running)


class FitStream:
    """The results of a stream, made as they are asked for by a loop or by `write_into`.

    `for where, result in stream` gives each batch's slice of the leading axis, and its result with
    NumPy leaves. Failures give one warning, when the stream ends. A stream runs once.

    Attributes:
        position: The `start` from which to resume. A batch counts as finished once it is written,
            or once the loop comes back for the next.
    """

    def __init__(
        self,
        batches: Iterator[Batch],
        outputs: Outputs,
        start: int,
        coef_shape: Shape | None,
        progress: bool | None,
    ) -> None:
        self.position = start
        self._batches = batches
        self._outputs = outputs
        self._coef_shape = coef_shape  # None if only the end of the stream will tell
        self._progress = progress
        self._started = False

    def __iter__(self) -> Iterator[tuple[slice, Any]]:
        return self._run()

    def write_into(
        self,
        coef: Any,
        status: Any,
        *,
        intercept: Any = None,
        num_steps: Any = None,
        optimality: Any = None,
        **more: Any,
    ) -> None:
        """Run the stream, and assign each batch's results to slices of these arrays.

        Each array has the shape of that field of the whole result, and may be in memory, a memmap,
        or a Zarr or HDF5 array. `posterior_stream` and `tune_stream` list what `more` they offer.
        A batch's `status` is written last, so if that array starts as -1,
        it shows where to resume even after the process is killed.
        """
        optional = {"intercept": intercept, "num_steps": num_steps, "optimality": optimality}
        given = {name: array for name, array in (optional | more).items() if array is not None}
        if unknown := given.keys() - self._outputs.fields:
            raise TypeError(
                f"This stream has no {', '.join(sorted(unknown))}. Besides coef and status it can "
                f"write {', '.join(self._outputs.fields)}."
            )
        outputs = {"coef": coef, **given, "status": status}
        whole = self._coef_shape
        _check_outputs(outputs, {"coef": whole, "status": whole[:-1]} if whole else {})
        with closing(self._run()) as results:
            for where, result in results:
                with self._saying_where_to_resume():
                    length = max(where.stop, coef.shape[0])
                    values = {
                        name: np.asarray(self._outputs.read(result, name)) for name in outputs
                    }
                    _check_outputs(outputs, {k: (length, *x.shape[1:]) for k, x in values.items()})
                    for name, array in outputs.items():
                        array[where] = values[name]
                        if isinstance(array, np.ndarray):
                            release_pages(array[where])
                        elif hasattr(array, "flush"):
                            # HDF5 holds back compressed chunks, and the file's own index.
                            getattr(array, "file", array).flush()

    def _run(self) -> Generator[tuple[slice, Any], None, None]:
        if self._started:
            raise RuntimeError(
                f"A stream runs once. To go on, make the same call with start={self.position}."
            )
        self._started, failures = True, Failures()
        total = None if self._coef_shape is None else self._coef_shape[0]
        try:
            with (
                self._saying_where_to_resume(),
                progress_bar(total, self.position, self._progress, delay=0) as show,
                closing(_overlapped(self._batches)) as results,
            ):
                for (where, call, *_), result in results:
                    failures.add(result.status, call.cause, where.start)
                    del call  # its arrays would outlast the reading of the next batch
                    yield where, result
                    self.position = where.stop
                    show(where.stop)
        finally:
            failures.warn()

    @contextmanager
    def _saying_where_to_resume(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            error.add_note(
                f"The datasets before index {self.position} are finished. To go on, make the same "
                f"call with start={self.position}."
            )
            raise

    def __repr__(self) -> str:
        shape = "" if self._coef_shape is None else f"coef={list(self._coef_shape)}, "
        return f"FitStream({shape}position={self.position})"


def _check_outputs(outputs: dict[str, Any], shapes: dict[str, Shape]) -> None:
    for name, array in outputs.items():
        # Assigning to a Dask array only plans a write.
        is_lazy = hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None
        if isinstance(array, jax.Array) or is_lazy or not hasattr(array, "dtype"):
            raise TypeError(
                f"{name} must be an array that can be assigned to, such as a NumPy, Zarr or HDF5 "
                f"array, but is a {type(array).__module__}.{type(array).__name__}."
            )
        kinds = {"status": "iuf", "num_steps": "iuf", "at_edge": "biuf"}.get(name, "f")
        if np.dtype(array.dtype).kind not in kinds:
            wanted = "a float" if kinds == "f" else "an integer"
            raise TypeError(f"{name} must have {wanted} dtype, but has {array.dtype}.")
        if tuple(array.shape) != (shape := shapes.get(name, tuple(array.shape))):
            raise ValueError(
                f"To hold the results, {name} must have shape {shape}, but has {array.shape}."
            )
