"""What a JAX user would write instead: one dataset's solver under `jit` and `vmap`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

POWER_STEPS = 20
POWER_MARGIN = 1.05  # power iteration approaches the largest eigenvalue from below
MOST_STEPS = 5000


@partial(jax.jit, static_argnums=0)
def batched(
    single: Callable[..., Array],
    X: Array,
    y: Array,
    scale: Array,
    weight: Array | None = None,
    setting: float | None = None,
) -> Array:
    """Map `single` over the batch. Shared arguments stay unmapped, so shared work is done once."""
    excluded = {3, 4} if weight is None else {4}
    signature = "(n,p),(n),()->(p)" if weight is None else "(n,p),(n),(),(n)->(p)"
    mapped = jnp.vectorize(single, excluded=excluded, signature=signature)
    with jax.default_matmul_precision("highest"):  # TF32 cannot meet the promise
        return mapped(X, y, scale[..., 0] if scale.ndim else scale, weight, setting)


def solve(X: Array, y: Array, scale: Array, weight: Array | None, _: None) -> Array:
    weighted = X.T if weight is None else X.T * weight
    return jnp.linalg.solve(weighted @ X + jnp.eye(X.shape[1]) / scale**2, weighted @ y)


def textbook_fista(X: Array, y: Array, scale: Array, _: None, steps: int) -> Array:
    gram_times, correlation, step = _quadratic(X, y)

    def advance(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coef, ahead, t = state
        moved = ahead - step * (gram_times(ahead) - correlation)
        new = moved - jnp.clip(moved, -step / scale, step / scale)
        new_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        return new, new + (t - 1) / new_t * (new - coef), new_t

    zero = jnp.zeros_like(correlation)
    return jax.lax.fori_loop(0, steps, advance, (zero, zero, jnp.ones(())))[0]


def jaxopt_ridge(X: Array, y: Array, scale: Array, weight: Array | None, tol: float) -> Array:
    from jaxopt.linear_solve import solve_cg

    weighted = X.T if weight is None else X.T * weight
    gram = weighted @ X
    return solve_cg(lambda coef: gram @ coef + coef / scale**2, weighted @ y, tol=tol)


def jaxopt_lasso(X: Array, y: Array, scale: Array, _: None, tol: float) -> Array:
    from jaxopt import ProximalGradient

    gram_times, correlation, step = _quadratic(X, y)
    solver = ProximalGradient(
        lambda coef: (0.0, gram_times(coef) - correlation),  # a fixed step needs no value
        value_and_grad=True,
        prox=lambda coef, penalty, size: coef - jnp.clip(coef, -penalty * size, penalty * size),
        stepsize=lambda _: step,
        maxiter=MOST_STEPS,
        tol=tol,
        implicit_diff=False,
        unroll=False,
    )
    return solver.run(jnp.zeros_like(correlation), 1 / scale).params


def _quadratic(X: Array, y: Array) -> tuple[Callable[[Array], Array], Array, Array]:
    """The cheaper way to multiply by XᵀX, then Xᵀy and a safe step size."""
    n, p = X.shape
    gram = X.T @ X if p <= 2 * n else None

    def gram_times(vector: Array) -> Array:
        return (X @ vector) @ X if gram is None else gram @ vector

    def power_step(_: int, vector: Array) -> Array:
        return gram_times(vector / jnp.linalg.norm(vector))

    largest = jnp.linalg.norm(jax.lax.fori_loop(0, POWER_STEPS, power_step, jnp.ones(p)))
    return gram_times, y @ X, 1 / (POWER_MARGIN * largest)
