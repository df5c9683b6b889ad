"""The entry point: check, solve, wrap."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmap._arguments import align, collect, require_memory, whole_number
from jaxmap._arrays import is_concrete, warn_of_lost_data
from jaxmap._batching import batch_shape, tiling_for
from jaxmap._priors import Gaussian, Prior
from jaxmap._problem import UNFINISHED, Options, Problem, Solution, build_problem
from jaxmap._results import Fit, gather_status, warn_of_failures
from jaxmap._solve import advance, solve, solvers

_GAUSSIAN_METHODS = ("auto", "solve", "qr")
_LAPLACE_METHODS = ("auto", "fista")


def fit(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    noise_scale: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    method: str = "auto",
    init: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
) -> Fit:
    """The MAP estimate of `w` in `y = X w + intercept + noise`, for each dataset of a batch.

    Leading axes are batch axes, and broadcast as in NumPy. The call can be jitted, vmapped and
    differentiated. Wrong shapes raise; wrong values set that dataset's `status`.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: A `Gaussian`, `Laplace` or `ElasticNet`.
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        method: `"auto"` is the fastest that keeps the accuracy promise. For a Gaussian, `"solve"`
            is the closed form through `jnp.linalg.solve`, and `"qr"` never forms `XᵀX`. For the
            others, `"fista"` is the proximal loop followed by exact solves on the support.
        init: `(..., p)`, where to start a Laplace or elastic net fit.
        tol: A bound on `optimality`. The default, None, asks for the accuracy promise.
        max_steps: The most steps that a Laplace or elastic net fit may take for one dataset.
        chunk_size: How many datasets to solve at a time. The default suits the device.

    Examples:
        >>> import jaxmap as jm
        >>> result = jm.fit([[1, 0], [0, 1]], [[3.0, 0.5], [0.0, -2.0]], jm.Laplace(scale=1.0))
        >>> result.coef.round(3).tolist()
        [[2.0, 0.0], [0.0, -1.0]]
    """
    arguments = collect(
        prior, X=X, y=y, noise_scale=noise_scale, sample_weight=sample_weight, init=init, tol=tol
    )
    laplace = not isinstance(prior, Gaussian)
    methods = _LAPLACE_METHODS if laplace else _GAUSSIAN_METHODS
    if method not in methods:
        raise ValueError(
            f"For a {type(prior).__name__} prior, method must be one of {methods}, not {method!r}."
        )
    if is_concrete(max_steps) and max_steps is not None:
        max_steps = min(whole_number("max_steps", max_steps, 0), np.iinfo(np.int32).max)
    if isinstance(tol, float | int) and not tol >= 0:
        raise ValueError(f"tol must be 0 or more, or None, but is {tol}.")
    options = Options(
        tiling_for(
            arguments, None if chunk_size is None else whole_number("chunk_size", chunk_size, 1)
        ),
        bool(fit_intercept),
        bool(getattr(prior, "positive", False)),
        method,
    )
    warn_of_lost_data(arguments)

    if not is_concrete((arguments, max_steps)):
        return Fit(*_solve_traced(options, laplace, arguments, max_steps))
    # With values at hand, a careful solver need not even be compiled until a dataset asks for it.
    result, turn = _solve_with(options, laplace, 0, arguments, max_steps, None), 1
    if not is_concrete(result):
        return Fit(*_solve_traced(options, laplace, arguments, max_steps))
    while (status := gather_status(result.status)).any():
        if (status != UNFINISHED).all():
            warn_of_failures(result.status)
            break
        result, turn = _solve_with(options, laplace, turn, arguments, max_steps, result), turn + 1
    return Fit(*result)


def _pose(
    laplace: bool, arguments: dict[str, Any], max_steps: Any
) -> tuple[Problem, Solution | None]:
    """The problem, and its solution if the batch is empty."""
    problem = build_problem(align(arguments), laplace, max_steps)
    batch, p, dtype = batch_shape(problem, problem.rank), problem.X.shape[-1], problem.X.dtype
    require_memory((*batch, p), dtype)
    if math.prod(batch):
        return problem, None
    floats, counts = jnp.zeros(batch, dtype), jnp.zeros(batch, jnp.int32)
    return problem, Solution(jnp.zeros((*batch, p), dtype), floats, counts, counts, floats)


@partial(jax.jit, static_argnums=(0, 1))
def _solve_traced(
    options: Options, laplace: bool, arguments: dict[str, Any], max_steps: Any
) -> Solution:
    problem, empty = _pose(laplace, arguments, max_steps)
    return empty or solve(options, problem)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _solve_with(
    options: Options,
    laplace: bool,
    turn: int,
    arguments: dict[str, Any],
    max_steps: Any,
    previous: Solution | None,
) -> Solution:
    problem, empty = _pose(laplace, arguments, max_steps)
    solver = solvers(problem, options)[turn]
    return empty or advance(problem.decomposed(), options, solver, previous)
