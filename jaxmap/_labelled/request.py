"""A call of `fit`, `posterior` or `tune`, without its arrays, that any worker can make."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmap._api.arguments import align, as_call, collect, given, noise_or_default, whole_number
from jaxmap._api.fit import fit
from jaxmap._api.posterior import gaussian_options, posterior
from jaxmap._api.posterior_result import GAUSSIAN
from jaxmap._api.tune import tune
from jaxmap._data.problem import Options
from jaxmap._labelled import variables
from jaxmap._labelled.gaps import weigh_gaps
from jaxmap._labelled.variables import NUM_ROWS, STATUS, Variable
from jaxmap._model.arrays import as_array
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.status import quietly
from jaxmap._streaming.rolling import Windows, fit_windows
from jaxmap._streaming.summary import RowSummary
from jaxmap._streaming.windows import map_windows

_ARRAYS = ("sample_weight", "offset", "noise_scale", "autocorrelation", "init", "tol", "likelihood")
_WITH_A_WINDOW = {"sample_weight", "noise_scale", "fit_intercept", "method"}


class Request(NamedTuple):
    """The prior and the likelihood only say which they are: their arrays come with the data."""

    entry: str
    prior: Prior
    likelihood: Any
    options: dict[str, Any]
    min_rows: int | None
    window: int | None = None
    contrast: Any = None
    doubles: bool = False

    @staticmethod
    def of(
        entry: str, prior: Prior, options: dict[str, Any], min_rows: Any, window: Any = None
    ) -> tuple["Request", dict[str, Any]]:
        """The request, and by name whatever may differ between datasets, with nothing read."""
        if window is not None:
            window, min_rows = Windows.checked(window, min_rows)
        elif min_rows is not None:
            min_rows = whole_number("min_rows", min_rows, 0)
        options = {name: value for name, value in options.items() if value is not None}
        if window is not None and (others := sorted(options.keys() - _WITH_A_WINDOW)):
            raise TypeError(f"A window needs Gaussian noise, and takes no {' or '.join(others)}.")
        rho, likelihood = options.get("autocorrelation"), options.get("likelihood")
        names = set(_ARRAYS)
        if isinstance(rho, str) and rho == "estimate":
            names.remove("autocorrelation")
        names |= {"folds"} if np.ndim(options.get("folds", 0)) else set()
        arguments = {name: options.pop(name) for name in sorted(names & options.keys())}
        arrays = given(prior, {"noise_scale": 1.0} | arguments)
        if "noise_scale" not in arguments:
            del arrays["noise_scale"]
        prior = prior._replaced(dict.fromkeys(prior._arrays(), 0.0))
        if likelihood is not None:
            likelihood = replace(likelihood, **dict.fromkeys(likelihood._arrays(), 0.0))
        return Request(entry, prior, likelihood, options, min_rows, window), arrays

    def for_dtypes(self, *dtypes: Any, unrounded: Sequence[Any] = ()) -> "Request":
        """In float64 if these dtypes or arrays need it, whatever JAX's setting. A TPU has none."""
        needed = _is_wide(*dtypes) or any(map(_would_be_rounded, unrounded))
        return self._replace(doubles=needed and jax.default_backend() != "tpu")

    def fewest_rows(self, arrays: dict[str, Any], features: int) -> Any:
        """`min_rows`; by default, enough to settle what each dataset's Gaussian leaves flat."""
        if self.min_rows is not None:
            return self.min_rows
        flat = 0
        if isinstance(self.prior, Gaussian) and "scale" in arrays:
            is_flat = np.atleast_1d(np.isposinf(as_array("scale", arrays["scale"])))
            flat = is_flat.sum(-1) * (features if is_flat.shape[-1] == 1 else 1)
        elif np.shape(arrays.get("precision", 0))[-2:] == (features, features):
            flat = features - _rank(np.asarray(as_array("precision", arrays["precision"])))
        return np.maximum(flat + bool(self.options.get("fit_intercept")), 1)

    def answer(self, arrays: dict[str, Any]) -> dict[Variable, np.ndarray]:
        """For arrays as `fit` takes them, but with NaN in absent rows. No failure is warned of."""
        with jax.enable_x64(self.doubles), quietly():
            arrays = self._numbers(arrays)
            if self.window is not None:
                return {name: np.asarray(x) for name, x in self._over_windows(arrays).items()}
            weights, num_rows = weigh_gaps(arrays, self.fewest_rows(arrays, arrays["X"].shape[-1]))
            found = self._variables(arrays | {"sample_weight": weights})
            num_rows = np.broadcast_to(num_rows, found[STATUS].shape).astype(np.int32)
            return {name: np.asarray(x) for name, x in found.items()} | {NUM_ROWS: num_rows}

    def outline(self, arrays: dict[str, Any]) -> dict[Variable, Any]:
        """The shapes and dtypes of one dataset's `answer`, which raises what that would."""
        with jax.enable_x64(self.doubles), quietly():
            arrays = self._numbers(arrays)
            found = jax.eval_shape(
                lambda y: OrderedDict(self._variables(arrays | {"y": y})), arrays["y"]
            )
        return dict(found) | {NUM_ROWS: jax.ShapeDtypeStruct((), np.int32)}

    def _numbers(self, arrays: dict[str, Any]) -> dict[str, Any]:
        numbers = {k: x if k == "folds" else as_array(k, x) for k, x in arrays.items()}
        return numbers | {"y": np.asarray(numbers["y"], "f8") if self.doubles else numbers["y"]}

    def _variables(self, arrays: dict[str, Any]) -> dict[Variable, Array]:
        call = as_call(self.prior, self.likelihood, arrays) | self.options
        if self.entry == "fit":
            return variables.of_fit(fit(**call))
        if self.entry == "tune":
            return variables.of_tuned(tune(**call))
        return variables.of_posterior(posterior(**call), self.contrast)

    def _over_windows(self, arrays: dict[str, Any]) -> dict[Variable, Array]:
        windows = Windows.checked(self.window, self.min_rows)
        call = as_call(self.prior, None, arrays) | self.options
        if self.entry == "fit":
            result, num_rows = fit_windows(**call, windows=windows)
            return variables.of_fit(result) | {NUM_ROWS: num_rows}
        prior, fit_intercept = call.pop("prior"), call.pop("fit_intercept", False)
        if "method" in call:
            raise TypeError("posterior takes no method.")
        call["noise_scale"] = noise_or_default(call.get("noise_scale"), None, spreads=True)
        arguments = collect(prior, **call)[0]
        options = gaussian_options(prior, arguments, fit_intercept, None)
        found, num_rows = _posterior_of_windows(windows, options, arguments)
        return dict(found) | {NUM_ROWS: num_rows}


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


@partial(jax.jit, static_argnums=(0, 1))
def _posterior_of_windows(windows: Windows, options: Options, arguments: dict) -> tuple[Any, Array]:
    def read(summary: RowSummary, model: dict[str, Array]) -> OrderedDict[Variable, Array]:
        call = as_call(GAUSSIAN.build(model), None, model)
        belief = summary.posterior(**call, fit_intercept=options.fit_intercept)
        return OrderedDict(variables.of_posterior(belief))

    return map_windows(read, align(arguments), *windows, options.chunking)
