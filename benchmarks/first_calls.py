"""How long first calls take, each in a fresh process with no compilation cache."""

import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxmap as jm
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import timed
from benchmarks.workloads import WORKLOADS

UNIT = "jit(grad(vmap(textbook ridge)))"
DEGENERATE = "fit, with a few degenerate datasets"
REPEATS = 3


def _textbook(X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.linalg.solve(X.T @ X + jnp.eye(X.shape[1]), X.T @ y)


def _gradient(coef: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., Any]:
    return jax.jit(jax.grad(lambda X, y: jnp.sum(coef(X, y) ** 2), (0, 1)))


CALLS: dict[str, Callable[..., Any]] = {
    UNIT: _gradient(jax.vmap(_textbook)),
    "fit, Gaussian": lambda X, y: jm.fit(X, y, jm.Gaussian()),
    "fit, Laplace": lambda X, y: jm.fit(X, y, jm.Laplace()),
    DEGENERATE: lambda X, y: jm.fit(X, y, jm.Gaussian(scale=float("inf"))),
    "jit(fit), Gaussian": jax.jit(lambda X, y: jm.fit(X, y, jm.Gaussian())),
    "jit(fit), Laplace": jax.jit(lambda X, y: jm.fit(X, y, jm.Laplace())),
    "jit(grad(fit)), Gaussian": _gradient(lambda X, y: jm.fit(X, y, jm.Gaussian()).coef),
    "jit(grad(fit)), Laplace": _gradient(lambda X, y: jm.fit(X, y, jm.Laplace()).coef),
    "posterior": lambda X, y: jm.posterior(X, y, jm.Gaussian(), noise_scale=1.0).mean,
    "tune, Gaussian": lambda X, y: jm.tune(X, y, jm.Gaussian()),
    "tune, Laplace": lambda X, y: jm.tune(X, y, jm.Laplace()),
    "jit(tune), Laplace": jax.jit(lambda X, y: jm.tune(X, y, jm.Laplace())),
}


def wait(name: str) -> float:
    """The seconds by which the first call is longer than the second."""
    warnings.simplefilter("ignore", jm.ConvergenceWarning)
    jax.config.update("jax_enable_compilation_cache", False)
    problem = replace(WORKLOADS["lasso-small"], datasets=1000).generate()
    if name == DEGENERATE:
        problem.X[::200, :, 1] = problem.X[::200, :, 0]
    data = jax.block_until_ready(jax.device_put((problem.X, problem.y)))
    return timed(lambda: CALLS[name](*data))[0] - timed(lambda: CALLS[name](*data))[0]


def main() -> None:
    options = command_line(__doc__).parse_args()
    names, repeats = (list(CALLS)[:2], 1) if options.tiny else (list(CALLS), REPEATS)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh_processes:
        waits = {name: min(fresh_processes.map(wait, [name] * repeats)) for name in names}
    rows = [[name, f"{s:.2f} s", f"{s / waits[UNIT]:.1f}"] for name, s in waits.items()]
    table = markdown_table(["first call", "wait", "in units of the first"], rows)
    save(options.output / "first_calls", {"tiny": options.tiny, "seconds": waits}, table)


if __name__ == "__main__":
    main()
