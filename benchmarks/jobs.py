"""Three jobs beyond batches of well-behaved datasets, each beside what a newcomer would use."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

import jaxmap as jm
from benchmarks.records import command_line, markdown_table, save
from benchmarks.scoring import LAPLACE_LIMIT, reference
from benchmarks.timing import best_times
from benchmarks.workloads import TINY_DATASETS, Problem

SAMPLE = 200
GRADIENT_LIMIT = 1e-3


@dataclass(frozen=True)
class Outcome:
    job: str
    seconds: float
    baseline: str
    baseline_seconds: float
    right: bool


def ridge_head(rng: np.random.Generator, _: bool) -> Outcome:
    """Meta-learning: the gradient, in the features, of each task's error on held-out rows."""
    tasks, n, p, targets = 16, 25, 64, 5
    X, X_new = rng.standard_normal((2, tasks, n, p), np.float32)
    y, y_new = rng.standard_normal((2, tasks, targets, n), np.float32)

    def ours(X: jax.Array) -> jax.Array:
        return jm.fit(X[:, None], y, jm.Gaussian()).coef

    def plain(X: jax.Array) -> jax.Array:
        return jnp.linalg.solve(X.mT @ X + jnp.eye(p), X.mT @ y.mT).mT

    def gradient(head: Callable[[jax.Array], jax.Array]) -> Callable[[], jax.Array]:
        def loss(X: jax.Array) -> jax.Array:
            return jnp.mean((head(X) @ X_new.mT - y_new) ** 2)

        return partial(jax.jit(jax.grad(loss)), jnp.asarray(X))

    with jax.default_matmul_precision("highest"):
        calls = gradient(ours), gradient(plain)
        found, expected = (np.asarray(call()) for call in calls)
        seconds, plain_seconds = best_times(*calls)
    right = np.linalg.norm(found - expected) < GRADIENT_LIMIT * np.linalg.norm(expected)
    job = f"`jit(grad)` through a ridge head, {tasks} tasks of {n} × {p}, {targets} targets each"
    return Outcome(job, seconds, "a one-line `solve`", plain_seconds, bool(right))


def _on_a_hemisphere(count: int) -> np.ndarray:
    """Evenly spread directions, along a golden spiral."""
    height, angle = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    radius = np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], 1)


def coherent_dictionary(rng: np.random.Generator, tiny: bool) -> Outcome:
    """As in diffusion imaging: each signal is two smooth bumps, which lie between the atoms."""
    datasets, n, p, sharpness, noise = TINY_DATASETS if tiny else 10_000, 65, 363, 3.0, 0.01

    def bumps(axes: np.ndarray) -> np.ndarray:
        return np.exp(-sharpness * (axes @ _on_a_hemisphere(n).T) ** 2)

    axes = rng.normal(size=(datasets, 2, 3))
    signals = bumps(axes / np.linalg.norm(axes, axis=-1, keepdims=True)).mean(1)
    X = bumps(_on_a_hemisphere(p)).T.astype(np.float32)
    y = (signals + noise * rng.normal(size=signals.shape)).astype(np.float32)
    ours = partial(jm.fit, jnp.asarray(X), jnp.asarray(y), jm.Laplace(scale=np.inf, positive=True))
    wide_X, sample = np.ascontiguousarray(X, np.float64), y[:SAMPLE].astype(np.float64)

    def loop() -> np.ndarray:
        return np.array([nnls(wide_X, row)[1] for row in sample])

    with threadpool_limits(1, user_api="blas"):
        seconds, loop_seconds = best_times(ours, loop)
    fit = ours()
    misfits = np.sum((np.asarray(fit.coef[:SAMPLE], np.float64) @ wide_X.T - sample) ** 2, 1)
    right = fit.converged.all() and np.all(
        misfits - loop() ** 2 < LAPLACE_LIMIT * (sample**2).sum(1)
    )
    active = float(np.count_nonzero(fit.coef) / datasets)
    job = f"{datasets:,} non-negative fits over {n} × {p} smooth bumps, {active:.0f} active"
    scaled = loop_seconds * datasets / len(sample)
    return Outcome(job, seconds, "a loop over SciPy's `nnls`", scaled, bool(right))


def conditioned_masks(rng: np.random.Generator, tiny: bool) -> Outcome:
    """What it costs when every dataset needs more digits."""
    datasets, n, p = TINY_DATASETS if tiny else 2048, 256, 64
    left, _, right = np.linalg.svd(rng.normal(size=(n, p)), full_matrices=False)
    present = (rng.random((datasets, n)) > 0.1).astype(np.float32)

    def problem(condition: float) -> Problem:
        X = left * np.geomspace(1, 1 / condition, p) @ right * n**0.5
        y = rng.normal(size=(datasets, p)) @ X.T + 0.01 * rng.normal(size=(datasets, n))
        return Problem("gaussian", "masked", np.float32(X), np.float32(y), np.float32(1e3), present)

    def call(problem: Problem) -> Callable[[], jm.Fit]:
        X, y, scale, weight = problem.convert(jnp.asarray).arrays
        return partial(jm.fit, X, y, jm.Gaussian(scale=scale), sample_weight=weight)

    hard, sample = problem(5e3), np.arange(TINY_DATASETS)
    seconds, easy_seconds = best_times(call(hard), call(problem(3)))
    fit = call(hard)()
    passed = fit.converged.all() and reference(hard.take(sample)).score(fit.coef[sample]).passed
    job = f"one X with masks, {datasets} × {n} × {p}, κ = 5e3"
    return Outcome(job, seconds, "the same at κ = 3", easy_seconds, bool(passed))


def main() -> None:
    options = command_line(__doc__).parse_args()
    jobs = (ridge_head, coherent_dictionary, conditioned_masks)
    outcomes = [job(np.random.default_rng(0), options.tiny) for job in jobs]
    rows = [
        [
            one.job,
            f"{1e3 * one.seconds:,.2f} ms",
            one.baseline,
            f"{1e3 * one.baseline_seconds:,.2f} ms",
            f"{one.baseline_seconds / one.seconds:.2f}×",
        ]
        for one in outcomes
    ]
    table = markdown_table(["job", "jaxmap", "baseline", "its time", "ratio"], rows)
    save(options.output / "jobs", {"tiny": options.tiny, "jobs": [*map(asdict, outcomes)]}, table)
    if wrong := [one.job for one in outcomes if not one.right]:
        raise SystemExit(f"jaxmap was wrong on: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
