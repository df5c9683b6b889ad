"""The posterior of each window, as estimates with their standard errors and t tests."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._data.problem import Options, blank
from jaxmap._kernels import call as kernels
from jaxmap._model.shapes import aligned
from jaxmap._model.status import blanked, is_valid, status_of
from jaxmap._posterior.noise import Terms, concluded
from jaxmap._posterior.results import Posterior
from jaxmap._runtime.program import program
from jaxmap._solvers.call import Call
from jaxmap._solvers.cascade import on_lowering
from jaxmap._statistics import inference
from jaxmap._streaming.windows import Windows, map_windows


class WindowTests(NamedTuple):
    """Each has an axis for the windows' last rows, and the first four one for the features too."""

    mean: Array
    std: Array
    statistic: Array
    log_p_value: Array
    intercept: Array
    intercept_std: Array
    noise_scale: Array
    dof: Array
    status: Array
    num_rows: Array
    scores: Array  # as in `Mapped`


@program(static=1)
def window_tests(windows: Windows, call: Call) -> WindowTests:
    """Answer a call of `posterior` for each window, where that needs only its sums."""
    windows = windows._replace(length=windows.reach(call.data))

    def run(call: Call, options: Options) -> WindowTests:
        call = replace(call, options=options)
        if n and kernels.serve(call.problem(), options, "Windows", window=windows.length):
            return _by_kernel(windows, call)
        return _in_jax(windows, call)

    X = call.problem().X
    n, p = X.shape[-2:]
    shapes = [blank(X.dtype, n, p)] * 4 + [blank(X.dtype, n)] * 4 + [blank(np.int32, n)] * 2
    shapes.append(blank(X.dtype, n, 2))
    return on_lowering(run, call.options, aligned(call), X.ndim - 2, WindowTests(*shapes))


def _in_jax(windows: Windows, call: Call) -> WindowTests:
    def read(belief: Posterior) -> list[Array]:
        test = belief.t_test()
        return [
            getattr(belief if hasattr(belief, name) else test, name)
            for name in WindowTests._fields[:-2]
        ]

    values, unsettled, *more = map_windows(read, windows, call)
    found = WindowTests(*values, *more)
    if unsettled is None:
        return found
    mean, intercept = map(blanked, (found.mean, found.intercept), map(jnp.invert, unsettled))
    return found._replace(mean=mean, intercept=intercept)


def _by_kernel(windows: Windows, call: Call) -> WindowTests:
    problem, options = call.problem()._replace(extra={"age": call.data.age}), call.options
    (n, p), dtype = problem.X.shape[-2:], problem.X.dtype
    sizes = {"coef": [p], "intercept": [], "optimality": [], "std": [p + 1], "sums": [4]}
    shapes = {name: blank(dtype, n, *size) for name, size in (sizes | {"scores": [2]}).items()}
    shapes |= dict.fromkeys(("status", "num_steps", "num_rows"), blank(np.int32, n))
    settings = {"window": windows.length, "min_rows": windows.min_rows}
    found = kernels.run("Windows", problem, options, shapes, None, None, **settings)

    given, prior = jax.tree.map(
        lambda x: x[..., None], (call.model.noise.scale, call.model.noise.unknown)
    )
    residual, moved, freedom, size = jnp.unstack(found["sums"], axis=-1)
    residual, moved, rows = residual / given, moved / given, found["num_rows"].astype(dtype)
    error = moved * (moved + 2 * residual)
    terms = Terms(jnp.zeros_like(rows), residual**2, error, freedom, rows, size)
    _, noise, accurate = concluded(terms, given, prior, dtype)
    valid = is_valid(found["status"]) & (prior is None or prior._is_valid())
    status = jnp.maximum(found["status"], status_of(accurate | (prior is None), valid))
    std = found["std"] * given[..., None]
    test = inference.of_coefficients(options, 0, found["coef"], std[..., :p], noise)
    std = noise.scaled(std)
    features = found["coef"], std[..., :p], test.statistic, test.log_p_value
    floats = [blanked(x, valid) for x in (*features, found["intercept"], std[..., p], *noise[:2])]
    return WindowTests(*floats, status, found["num_rows"], found["scores"])  # type: ignore[call-arg]
