"""A fit for the window that ends at each row."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._data.problem import Options, Problem, blank, takes_whole_batch
from jaxmap._data.random_effect import RandomEffect
from jaxmap._fit import Fitting
from jaxmap._kernels import call as kernels
from jaxmap._linalg.pairs import narrowed, widest
from jaxmap._model.arrays import is_concrete
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import arguments_of, with_values
from jaxmap._model.labels import check_time_order, features_of, labelled, labels_of
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Data, Model, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status, blanked, is_valid, status_of, warn_of_unexpected
from jaxmap._runtime.program import program
from jaxmap._solvers import cascade, causes
from jaxmap._solvers.call import Call
from jaxmap._streaming.windows import Windows, check_decay, fewest_rows, map_windows, needs_rows


class _Rolled(NamedTuple):
    coef: Array
    intercept: Array
    status: Array
    num_steps: Array
    optimality: Array
    num_rows: Array
    scores: Array | None  # as in `Mapped`
    noise: Array | None = None  # under a likelihood


@entry_point
def rolling(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    window: int | None = None,
    *,
    halflife: float | None = None,
    min_rows: int | None = None,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
    random_effect: RandomEffect | None = None,
) -> Fit:
    """What `fit` gives for the window that ends at each row, so `coef` is `(..., n, p)`.

    No answer depends on a row outside its own window. A row with NaN is absent, and a flat
    coefficient that a window cannot settle is NaN. The call can be jitted, vmapped and
    differentiated.

    Args:
        X: `(..., n, p)`, in order.
        y: `(..., n)`.
        prior: Any, as for `fit`. All windows of a dataset have the same.
        window: How many rows, absent ones included. With n or more, the windows only grow.
        halflife: In place of `window`: a window holds all the rows so far, and a row's weight
            halves with each so many rows after it.
        min_rows: A window with fewer present is `INVALID_INPUT` and NaN, with no warning. The
            default is `window`; or with `halflife`, enough to settle a flat Gaussian prior.
        noise_scale: `(...)`, as for `fit`.
        sample_weight: `(..., n)`. A row of weight 0 is absent.
        fit_intercept: Whether each window has an intercept, under a flat prior.
        method: As for `fit`.
        autocorrelation: As for `fit`. With it, the work grows with the window.
        likelihood: As for `fit`. With it, too, the work grows with the window.
        offset: `(..., n)`, added to the predictor.
        random_effect: As for `fit`, with its size estimated in each window.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.rolling([[1.0]] * 4, [1.0, 3.0, 5.0, 9.0], jm.Gaussian(scale=1e6), 2)
        >>> [round(slope, 3) for slope in result.coef[:, 0].tolist()]
        [nan, 2.0, 4.0, 7.0]
    """
    return _rolling(**locals())


def _rolling(window: int | None, halflife: Any, min_rows: int | None, **options: Any) -> Fit:
    if (window is None) == (halflife is None):
        raise TypeError("Give one of window and halflife.")
    check_time_order(call := Call.of(Fitting, **options), "window")
    call = call.read().warning_of_lost_data()
    if halflife is None:
        windows = Windows.checked(window, min_rows)
    else:
        check_decay(call)
        values = {k: x.value for k, x in arguments_of(call.model).items() if is_concrete(x.value)}
        fewest = np.min(fewest_rows(call, values, np.shape(call.data.X)[-1]))
        windows = Windows.decaying(halflife, fewest if min_rows is None else min_rows)
        call = labelled(with_values(call, {"age": 1 / float(halflife)}), labels_of(call))
    result, num_rows, _ = fit_windows(windows, call)
    warn_of_unexpected(result.status, num_rows, windows.min_rows, partial(_cause, windows, call))
    return labelled(result, features_of(labels_of(call)))


def _cause(windows: Windows, call: Call, status: Status, index: list[int]) -> str | None:
    """Why the window at this index, whose last entry is its last row, has this status."""
    if not is_concrete(call):
        return None
    one = causes.dataset_at(call, index[:-1])
    absent = np.isnan(np.column_stack(jax.tree.leaves(one.data))).any(1)
    distance = index[-1] - np.arange(len(absent))
    weights = np.where(absent | (distance < 0) | (distance >= windows.length), 0, one.weights)
    return causes.cause(status, one._replace(data=replace(one.data, sample_weight=weights)))


@program(static=1)
def fit_windows(windows: Windows, call: Call) -> tuple[Fit, Array, Array | None]:
    """The fits of a call's windows, how many rows each had, and any scores."""
    problem, model = call.problem(), (call := aligned(call)).model
    if needs_rows(call):
        found = _in_jax(windows, call)
    elif type(model.prior) is Gaussian and problem.penalty.scales and call.data.y.shape[-1]:
        task = _ridge_task(windows._replace(length=windows.reach(call.data)))
        problem = problem._replace(extra={"age": call.data.age})
        found = cascade.differentiable(task, call.options, problem)
    else:
        found = _by_summaries(windows, call)
    noise = model.noise.scale[..., None] if found.noise is None else found.noise
    fit = Fit(*found[:5], blanked(noise, is_valid(found.status)), model.link)
    return fit, found.num_rows, found.scores


def _in_jax(windows: Windows, call: Call) -> _Rolled:
    fit, unsettled, rows, scores = map_windows(lambda fit: fit, windows, call)
    coef, intercept = fit.coef, fit.intercept
    if unsettled is not None:
        coef = jnp.where(unsettled.coef, jnp.nan, coef)
        intercept = jnp.where(unsettled.intercept, jnp.nan, intercept)
    noise = None if call.model.likelihood is None else fit.noise_scale
    return _Rolled(coef, intercept, fit.status, fit.num_steps, fit.optimality, rows, scores, noise)


def _shapes(X: Array) -> _Rolled:
    n, p = X.shape[-2:]
    floats, counts = blank(X.dtype, n), blank(np.int32, n)
    coef, scores = (blank(X.dtype, n, size) for size in (p, 2))
    return _Rolled(coef, floats, counts, counts, floats, counts, scores)


def _by_summaries(windows: Windows, call: Call) -> _Rolled:
    """The fits of an aligned call, in the widest floats that the platform has."""

    def run(call: Call, options: Options) -> _Rolled:
        wide = replace(widest(call, options.platform), options=options)
        found = narrowed(_in_jax(windows, wide), options.dtype)
        overflows = is_valid(found.status) & jnp.isinf(found.coef).any(-1)
        return found._replace(status=jnp.maximum(status_of(~overflows), found.status))

    return cascade.on_lowering(run, call.options, call, call.data.y.ndim - 1, _shapes(call.data.X))


@cache
def _ridge_task(windows: Windows) -> cascade.Task:
    """A kernel takes a Gaussian's scales. Derivatives go by the summaries."""

    def by_summaries(problem: Problem, options: Options) -> _Rolled:
        X, weights, penalty, target, *_ = problem
        model = Model(Gaussian(target.loc, penalty.scales[0]), None, Noise(penalty.noise))
        data = Data(X, target.y, weights, **problem.extra)
        return _by_summaries(windows, Call(data, model, Fitting(), options))

    @takes_whole_batch
    def solve(problem: Problem, options: Options, _: None) -> _Rolled:
        if not kernels.serve(problem, options, "Windows", window=windows.length):
            return by_summaries(problem, options)
        settings = {"window": windows.length, "min_rows": windows.min_rows}
        shapes = _shapes(problem.X)._asdict()
        return _Rolled(**kernels.run("Windows", problem, options, shapes, None, None, **settings))

    def smooth(moving: Problem, _: Problem, __: _Rolled, options: Options) -> dict[str, Array]:
        found = by_summaries(moving, options)
        return {"coef": found.coef, "intercept": found.intercept}

    return cascade.Task(lambda *_: [solve], lambda problem, _: _shapes(problem.X), smooth)
