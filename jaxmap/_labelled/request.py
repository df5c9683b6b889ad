"""A call of `fit`, `posterior` or `tune`, without its arrays, that any worker can make."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmap._api.call import Call
from jaxmap._api.fit import Fitting, fit
from jaxmap._api.posterior import Conditioning, posterior
from jaxmap._api.tune import Tuning, tune
from jaxmap._labelled import variables
from jaxmap._labelled.gaps import weigh_gaps
from jaxmap._labelled.unsettled import unsettled_among, without
from jaxmap._labelled.variables import FEATURE, NUM_ROWS, STATUS, Variable
from jaxmap._model.arrays import as_array, read_argument, whole_number
from jaxmap._model.fields import Argument, arguments_of, mapped, with_values
from jaxmap._model.labels import Axis, labelled, labels_within
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.row_groups import NO_LABEL, groups_rows
from jaxmap._model.status import Status
from jaxmap._streaming.rolling import fit_windows, window_cause
from jaxmap._streaming.window_tests import window_tests
from jaxmap._streaming.windows import Windows

_ENTRIES: dict[str, Any] = {
    "fit": (fit, Fitting),
    "posterior": (posterior, Conditioning),
    "tune": (tune, Tuning),
}


class Request(NamedTuple):
    """A call with stand-ins for its arrays, which come with the data."""

    call: Call
    min_rows: int | None
    windows: Windows | None = None
    contrast: Any = None
    doubles: bool = False

    @staticmethod
    def of(
        entry: str, prior: Prior, options: dict[str, Any], min_rows: Any, window: Any = None
    ) -> tuple["Request", dict[str, Argument], list[Axis]]:
        """The request; its arguments beside X and y, unread; and any labels that it remembers."""
        windows = None if window is None else Windows.checked(window, min_rows)
        if windows or min_rows is not None:
            min_rows = windows.min_rows if windows else whole_number("min_rows", min_rows, 0)
        function, goal = _ENTRIES[entry]
        options = {name: value for name, value in options.items() if value is not None}
        inspect.signature(function).bind(None, None, prior, **options)
        call = Call.of(goal, 0.0, 0.0, prior, **options)
        given = {name: x for name, x in arguments_of(call).items() if name not in ("X", "y")}
        return Request(mapped(lambda _: 0.0, call), min_rows, windows), given, labels_within(call)

    @property
    def follows_time(self) -> bool:
        """Whether the model depends on how many steps of time lie between two rows."""
        correlation = self.call.model.noise.correlation
        return correlation is not None and correlation._follows_time

    def argument(self, name: str, value: Any) -> Argument:
        """A value of one of the call's arrays, with what its field declares."""
        return arguments_of(self.call)[name]._replace(value=value)

    def for_dtypes(self, *dtypes: Any, unrounded: Sequence[Any] = ()) -> "Request":
        """In float64 if these dtypes or arrays need it, whatever JAX's setting. A TPU has none."""
        needed = _is_wide(*dtypes) or any(map(_would_be_rounded, unrounded))
        return self._replace(doubles=needed and jax.default_backend() != "tpu")

    def fewest_rows(self, arrays: dict[str, Any], features: int) -> Any:
        """`min_rows`; by default, enough to settle what each dataset's Gaussian leaves flat."""
        if self.min_rows is not None:
            return self.min_rows
        flat = 0
        if isinstance(self.call.model.prior, Gaussian) and "scale" in arrays:
            is_flat = np.atleast_1d(np.isposinf(as_array("scale", arrays["scale"])))
            flat = is_flat.sum(-1) * (features if is_flat.shape[-1] == 1 else 1)
        elif np.shape(arrays.get("precision", 0))[-2:] == (features, features):
            flat = features - _rank(np.asarray(as_array("precision", arrays["precision"])))
        return np.maximum(flat + self.call.options.fit_intercept, 1)

    def answer(self, arrays: dict[str, Any]) -> dict[Variable, np.ndarray]:
        """For arrays as `fit` takes them, but with NaN in absent rows. No failure is warned of."""
        with jax.enable_x64(self.doubles):
            call, num_rows = self._with(arrays)
            if self.windows is not None:
                return _over_windows(self.windows, call)
            found = jax.device_get(self._variables(call))
            flagged = found[STATUS] == Status.ILL_CONDITIONED
            flat = unsettled_among(call, flagged, found[Variable("intercept")].dtype)
        num_rows = np.broadcast_to(num_rows, found[STATUS].shape).astype(np.int32)
        return without(found, flat) | {NUM_ROWS: num_rows}

    def cause(
        self, arrays: dict[str, Any], features: Axis, status: Status, index: list[int]
    ) -> str | None:
        """Why the dataset or the window at this index of the `answer` has this status."""
        with jax.enable_x64(self.doubles):
            call = labelled(self._with(arrays)[0], [features] * (features.labels is not None))
            if self.windows is None:
                return call.cause(status, index)
            return window_cause(self.windows, call, status, index)

    def outline(self, arrays: dict[str, Any]) -> dict[Variable, Any]:
        """The shapes and dtypes of one dataset's `answer`, which raises what that would."""
        with jax.enable_x64(self.doubles):
            found = jax.eval_shape(self._variables, self._with(arrays)[0])
        return dict(found) | {NUM_ROWS: jax.ShapeDtypeStruct((), np.int32)}

    def _with(self, arrays: dict[str, Any]) -> tuple[Call, Any]:
        """The call, read; and outside windows, which find their own gaps, each dataset's rows."""
        arrays = {name: read_argument(self.argument(name, x)) for name, x in arrays.items()}
        arrays["y"], rows = np.asarray(arrays["y"], "f8" if self.doubles else None), None
        for codes in (x for k, x in arrays.items() if groups_rows(self.argument(k, x))):
            if (unlabelled := codes == NO_LABEL).any():
                arrays["y"] = np.where(unlabelled, np.float32("nan"), arrays["y"])
        if self.windows is None:
            fewest = self.fewest_rows(arrays, arrays["X"].shape[-1])
            arrays["sample_weight"], rows = weigh_gaps(arrays, fewest)
        return with_values(self.call, arrays).read(), rows

    def _variables(self, call: Call) -> OrderedDict[Variable, Array]:
        return variables.of_result(call.answer(), self.contrast)


def _over_windows(windows: Windows, call: Call) -> dict[Variable, np.ndarray]:
    if not isinstance(call.goal, Conditioning):
        result, num_rows = fit_windows(windows, call)
        return jax.device_get(variables.of_result(result) | {NUM_ROWS: num_rows})
    tests = jax.device_get(window_tests(windows, call))
    found = tests._asdict() | {"p_value": np.exp(tests.log_p_value)}
    return {Variable(k, (FEATURE,) * (x.ndim - tests.status.ndim)): x for k, x in found.items()}


def _is_wide(*dtypes: Any) -> bool:
    return np.result_type(np.float32, *dtypes).itemsize > 4


def _would_be_rounded(array: Any) -> bool:
    """Whether float32 may not hold it. A lazy array is not read to find out."""
    if array is None or isinstance(array, float | int):
        return False
    if hasattr(array, "dask"):
        return _is_wide(array.dtype)
    values = np.asarray(as_array("offset", array))
    if not _is_wide(values.dtype):
        return False
    with np.errstate(over="ignore"):
        return not np.array_equal(values, values.astype(np.float32), equal_nan=True)


def _rank(precision: np.ndarray) -> np.ndarray:
    """With a unit diagonal, so that a wide prior beside a tight one does not pass for flat."""
    precision = np.nan_to_num(precision * np.float32(1), posinf=0, neginf=0)
    roots = np.sqrt(np.abs(np.diagonal(precision, 0, -2, -1)))
    roots = np.where(roots > 0, roots, 1)
    return np.linalg.matrix_rank(precision / roots[..., None] / roots[..., None, :])
