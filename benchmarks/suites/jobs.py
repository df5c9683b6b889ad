"""A ridge head in a network, a coherent dictionary, and masks on an ill-conditioned design."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import nnls

import jaxmap as jm
from benchmarks.fits import fit, fit_job
from benchmarks.harness import Job, Solver, Verdict, matches, ours
from benchmarks.harness.checks import spread, unanswered
from benchmarks.scoring import LAPLACE_LIMIT, SCORED_DATASETS
from benchmarks.workloads import TINY_DATASETS, Problem


def ridge_head(_: bool) -> Job:
    """Meta-learning: the gradient, in the features, of each task's error on held-out rows."""
    rng, tasks, n, p, targets = np.random.default_rng(0), 16, 25, 64, 5
    X, X_new = rng.standard_normal((2, tasks, n, p), np.float32)
    y, y_new = rng.standard_normal((2, tasks, targets, n), np.float32)

    def gradient(head: Callable[[Array], Array]) -> Callable[..., Array]:
        def loss(X: Array) -> Array:
            with jax.default_matmul_precision("highest"):
                return jnp.mean((head(X) @ X_new.mT - y_new) ** 2)

        return jax.jit(lambda X: jax.grad(loss)(X))

    def exact(k: int) -> np.ndarray:
        design = X[k].astype(np.float64)
        inverse = np.linalg.inv(design.T @ design + np.eye(p))
        coef = y[k] @ design @ inverse
        adjoint = 2 * (coef @ X_new[k].T - y_new[k]) @ X_new[k] @ inverse / y_new.size
        return (y[k] - coef @ design.T).T @ adjoint - design @ adjoint.T @ coef

    plain = gradient(lambda X: jnp.linalg.solve(X.mT @ X + jnp.eye(p), X.mT @ y.mT).mT)
    return Job(
        f"`jit(grad)` through {tasks} tasks of {n} × {p}, {targets} targets each",
        shared={"X": X},
        ours=ours(gradient(lambda X: jm.fit(X[:, None], y, jm.Gaussian()).coef), np.asarray),
        peers=[Solver("jax", plain, "a one-line `solve`", on_device=True)],
        check=matches(exact),
    )


def _on_a_hemisphere(count: int) -> np.ndarray:
    """Evenly spread directions, along a golden spiral."""
    height, angle = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    radius = np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], 1)


def coherent_dictionary(tiny: bool) -> Job:
    """As in diffusion imaging: each signal is two smooth bumps, which lie between the atoms."""
    datasets, n, p, sharpness, noise = TINY_DATASETS if tiny else 10_000, 65, 363, 3.0, 0.01

    def bumps(axes: np.ndarray) -> np.ndarray:
        return np.exp(-sharpness * (axes @ _on_a_hemisphere(n).T) ** 2)

    rng = np.random.default_rng(0)
    axes = rng.normal(size=(datasets, 2, 3))
    signals = bumps(axes / np.linalg.norm(axes, axis=-1, keepdims=True)).mean(1)
    X = bumps(_on_a_hemisphere(p)).T.astype(np.float32)
    y = (signals + noise * rng.normal(size=signals.shape)).astype(np.float32)
    least = cache(lambda k: nnls(X, y[k])[1] ** 2)

    def check(coef: np.ndarray) -> Verdict:
        """Nearly parallel atoms leave the coefficients unsettled, so the misfit is judged."""
        excess = np.max(
            [
                (np.sum((X @ coef[k].astype(np.float64) - y[k]) ** 2) - least(k)) / (y[k] @ y[k])
                for k in spread(len(coef), SCORED_DATASETS)
            ]
        )
        note = f"error {excess:.0e}, {np.count_nonzero(coef) / len(coef):.0f} active"
        return Verdict(excess < LAPLACE_LIMIT and not (coef < 0).any(), note + unanswered(coef))

    wide = dict.fromkeys("Xy", partial(np.ascontiguousarray, dtype=np.float64))
    return Job(
        f"{datasets:,} non-negative fits over {n} × {p} smooth bumps",
        each={"y": y},
        shared={"X": X},
        ours=ours(lambda X, y: jm.fit(X, y, jm.Laplace(scale=np.inf, positive=True))),
        peers=[Solver("scipy", lambda X, y: nnls(X, y)[0], "nnls", convert=wide, loop=True)],
        check=check,
    )


def conditioned_masks(tiny: bool) -> Job:
    """What it costs when every dataset needs more digits."""
    rng, datasets, n, p = np.random.default_rng(0), TINY_DATASETS if tiny else 2048, 256, 64
    left, _, right = np.linalg.svd(rng.normal(size=(n, p)), full_matrices=False)
    present = (rng.random((datasets, n)) > 0.1).astype(np.float32)

    def problem(condition: float) -> Problem:
        X = left * np.geomspace(1, 1 / condition, p) @ right * n**0.5
        y = rng.normal(size=(datasets, p)) @ X.T + 0.01 * rng.normal(size=(datasets, n))
        return Problem("gaussian", "masked", np.float32(X), np.float32(y), np.float32(1e3), present)

    hard, easy = problem(5e3), problem(3).convert(jnp.asarray).arrays
    baseline = Solver("jaxmap", lambda **_: fit("gaussian", *easy), "κ = 3", baseline=True)
    return fit_job(f"one X, {datasets:,} × {n} × {p}, κ = 5e3", hard, peers=[baseline])


JOBS = {"ridge-head": ridge_head, "dictionary": coherent_dictionary, "masks": conditioned_masks}
