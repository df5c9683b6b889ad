"""A fit for the window that ends at each row."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.arguments import align, collect, known_noise, options_for, whole_number
from jaxmap._api.fit import pose
from jaxmap._batching.stages import batch_shape
from jaxmap._data.problem import Aligned, Options, Problem
from jaxmap._linalg.digits import narrowed, widest
from jaxmap._model.labels import features_of, labelled
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.status import blanked, is_valid, status_of, warn_of_unexpected
from jaxmap._solvers import cascade
from jaxmap._solvers.kernels import call as kernels
from jaxmap._streaming.summary import RowSummary
from jaxmap._streaming.windows import map_windows


class Windows(NamedTuple):
    """How long a window is, and how many rows it needs."""

    length: int
    min_rows: int

    @staticmethod
    def checked(window: Any, min_rows: Any) -> "Windows":
        """From a call's arguments."""
        length = whole_number("window", window, 1)
        least = length if min_rows is None else whole_number("min_rows", min_rows, 0)
        if least > length:
            raise ValueError(f"min_rows is {least}, which no window of {length} rows can have.")
        return Windows(length, least)


class _Rolled(NamedTuple):
    coef: Array
    intercept: Array
    status: Array
    num_steps: Array
    optimality: Array
    num_rows: Array


def rolling(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    window: int,
    *,
    min_rows: int | None = None,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
) -> Fit:
    """What `fit` gives for the window that ends at each row, so `coef` is `(..., n, p)`.

    The work does not grow with the window, and no answer depends on a row outside its own. A row
    with NaN is absent. The call can be jitted, vmapped and differentiated.

    Args:
        X: `(..., n, p)`, in order.
        y: `(..., n)`.
        prior: Any, as for `fit`. All windows of a dataset have the same.
        window: How many rows, absent ones included. With n or more, the windows only grow.
        min_rows: A window with fewer present is `INVALID_INPUT` and NaN, with no warning. The
            default is `window`.
        noise_scale: `(...)`, as for `fit`.
        sample_weight: `(..., n)`. A row of weight 0 is absent.
        fit_intercept: Whether each window has an intercept, under a flat prior.
        method: As for `fit`.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.rolling([[1.0]] * 4, [1.0, 3.0, 5.0, 9.0], jm.Gaussian(scale=1e6), 2)
        >>> [round(slope, 3) for slope in result.coef[:, 0].tolist()]
        [nan, 2.0, 4.0, 7.0]
    """
    windows = Windows.checked(window, min_rows)
    model = {"noise_scale": noise_scale, "sample_weight": sample_weight}
    result, num_rows = fit_windows(X, y, prior, windows, fit_intercept, method, **model)
    warn_of_unexpected(result.status, num_rows, windows.min_rows)
    return result


def fit_windows(
    X: Any,
    y: Any,
    prior: Prior,
    windows: Windows,
    fit_intercept: bool = False,
    method: str = "auto",
    *,
    noise_scale: Any = None,
    sample_weight: Any = None,
) -> tuple[Fit, Array]:
    """The fits, and how many rows each had."""
    family = Family.of(prior)
    if family.cls is not Gaussian:
        known_noise(noise_scale, "It needs a Gaussian prior.")
    noise = 1.0 if isinstance(noise_scale, UnknownNoise | None) else noise_scale
    arguments, labels = collect(prior, X=X, y=y, noise_scale=noise, sample_weight=sample_weight)
    options = options_for(family, arguments, fit_intercept, None, method)
    result, num_rows = _fit(windows, family, options, arguments)
    return labelled(result, features_of(labels)), num_rows


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit(windows: Windows, family: Family, options: Options, arguments: dict) -> tuple[Fit, Array]:
    aligned, problem = align(arguments), pose(family, (arguments, None))
    if family.cls is Gaussian and problem.penalty.scales and aligned.arrays["y"].shape[-1]:
        found = cascade.differentiable(_ridge_task(windows), options, problem)
    else:
        found = _by_summaries(windows, family, options, aligned.arrays)
    noise = blanked(aligned.arrays["noise_scale"][..., None], is_valid(found.status))
    return replace(Fit(*found[:5]), noise_scale=noise), found.num_rows


def _shapes(X: Array) -> _Rolled:
    n, p = X.shape[-2:]
    floats, counts = cascade.blank(X.dtype, n), cascade.blank(np.int32, n)
    return _Rolled(cascade.blank(X.dtype, n, p), floats, counts, counts, floats, counts)


def _by_summaries(windows: Windows, family: Family, options: Options, arrays: dict) -> _Rolled:
    """From aligned arrays, in the widest floats that the platform has."""
    rank = arrays["y"].ndim - 1

    def read(summary: RowSummary, model: dict[str, Array]) -> tuple[Array, ...]:
        choices: Any = {"fit_intercept": options.fit_intercept, "method": options.method}
        fit = summary.fit(family.build(model), noise_scale=model["noise_scale"], **choices)
        return fit.coef, fit.intercept, fit.status, fit.num_steps, fit.optimality

    def run(arrays: dict, options: Options) -> _Rolled:
        wide = Aligned(widest(arrays, options.platform), batch_shape(arrays, rank))
        fields, num_rows = map_windows(read, wide, *windows, options.chunking)
        found = narrowed(_Rolled._make([*fields, num_rows]), options.dtype)
        overflows = is_valid(found.status) & jnp.isinf(found.coef).any(-1)
        return found._replace(status=jnp.maximum(status_of(~overflows), found.status))

    return cascade.on_lowering(run, options, arrays, rank, _shapes(arrays["X"]))


@cache
def _ridge_task(windows: Windows) -> cascade.Task:
    """A CPU has a kernel for a Gaussian's scales. Derivatives go by the summaries."""

    def by_summaries(problem: Problem, options: Options) -> _Rolled:
        X, weights, penalty, target, *_ = problem
        arrays = {"X": X, "y": target.y, "loc": target.loc, "noise_scale": penalty.noise}
        arrays |= {"scale": penalty.scales[0]} | (
            {} if weights is None else {"sample_weight": weights}
        )
        return _by_summaries(windows, Family.of(Gaussian()), options, arrays)

    def solve(problem: Problem, options: Options, _: None) -> _Rolled:
        if not kernels.rolls(problem, options):
            return by_summaries(problem, options)
        found = kernels.rolled(problem, options, *windows)
        return _Rolled(**found, num_steps=jnp.zeros_like(found["status"]))

    def smooth(moving: Problem, _: Problem, __: _Rolled, options: Options) -> dict[str, Array]:
        found = by_summaries(moving, options)
        return {"coef": found.coef, "intercept": found.intercept}

    return cascade.Task(lambda *_: [solve], lambda problem, _: _shapes(problem.X), smooth)
