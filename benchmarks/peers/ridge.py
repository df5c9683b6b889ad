"""Ridge in NumPy, PyTorch, JAX, jaxopt, scikit-learn and himalaya."""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.linear_model import ridge_regression

from benchmarks.harness import Solver
from benchmarks.peers.jax_programs import batched, jaxopt_ridge, solve
from benchmarks.workloads import Layout, Problem

TOLERANCES = tuple(float(f"{m}e-{e}") for e in range(1, 11) for m in (3, 1))
# With a penalty for each target, himalaya builds a p × n matrix for each target in a batch.
HIMALAYA_TARGETS = 256


def closed_form(
    xp: ModuleType, layout: Layout, X: Any, y: Any, scale: Any, weight: Any = None
) -> Any:
    """The best hand-written ridge for each layout, in the API that NumPy and PyTorch share."""
    n, p = X.shape[-2:]
    if layout == "scaled":  # one eigendecomposition serves every scale
        values, vectors = xp.linalg.eigh(X.mT @ X)
        return (y @ (X @ vectors) / (values + scale**-2)) @ vectors.mT

    if p > n:  # the dual form
        kernel = X @ X.mT if weight is None else weight[..., None] * (X @ X.mT)
        kernel += xp.eye(n, dtype=X.dtype, device=X.device) / scale**2
        if layout == "shared":
            return xp.linalg.solve(kernel, y.mT).mT @ X
        along = xp.linalg.solve(kernel, (y if weight is None else weight * y)[..., None]).mT
        return along[:, 0] @ X if X.ndim == 2 else (along @ X)[..., 0, :]

    if layout == "masked" and p > len(y):
        gram = (weight[:, None] * X.mT) @ X
    elif layout == "masked":  # all the Grams are one matrix product
        outer_products = (X[:, :, None] * X[:, None, :]).reshape(n, p * p)
        gram = (weight @ outer_products).reshape(-1, p, p)
    else:
        gram = X.mT @ X
    gram += xp.eye(p, dtype=X.dtype, device=X.device) / scale**2

    match layout:
        case "shared":
            return y @ xp.linalg.solve(gram, X.mT).mT
        case "grouped":
            return y @ X[:, 0] @ xp.linalg.inv(gram[:, 0])
        case "masked":
            return xp.linalg.solve(gram, ((weight * y) @ X)[..., None])[..., 0]
        case _:
            return xp.linalg.solve(gram, X.mT @ y[..., None])[..., 0]


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array).to("cuda" if torch.cuda.is_available() else "cpu")


def _torch(layout: Layout, **tensors: Any) -> Any:
    import torch

    coef = closed_form(torch, layout, **tensors)
    if coef.is_cuda:
        torch.cuda.synchronize()
    return coef


def _sklearn(X: np.ndarray, y: np.ndarray, scale: np.ndarray, weight: Any = None) -> np.ndarray:
    alpha, solver = (scale[:, 0] ** -2, "svd") if scale.ndim else (scale.item() ** -2, "cholesky")
    design = X[0] if X.ndim == 3 else X  # a task's X has an axis for its targets
    return ridge_regression(
        design, y.T, alpha, sample_weight=weight, solver=solver, check_input=False
    )


def _himalaya(X: np.ndarray, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    from himalaya.ridge import solve_ridge_svd

    if scale.ndim == 0:
        return solve_ridge_svd(X, y.T, alpha=scale.item() ** -2).T
    return solve_ridge_svd(X, y.T, alpha=scale[:, 0] ** -2, n_targets_batch=HIMALAYA_TARGETS).T


def ridge_peers(problem: Problem) -> list[Solver]:
    """The peers that matter most come first, in case time runs out."""
    layout, one_X = problem.layout, problem.layout in ("shared", "scaled")
    return [
        Solver("numpy", lambda **arrays: closed_form(np, layout, **arrays), "closed form"),
        Solver("jax", partial(batched, solve), "jit(vmap(solve))", on_device=True),
        Solver(
            "torch",
            partial(_torch, layout),
            "closed form",
            needs="torch",
            convert=dict.fromkeys(("X", "y", "scale", "weight"), _tensor),
            read=lambda tensor: tensor.cpu().numpy(),
            on_device=True,
        ),
        Solver("sklearn", _sklearn, "all at once" if one_X else "in a loop", loop=not one_X),
        Solver(
            "jaxopt",
            partial(batched, jaxopt_ridge),
            "vmapped CG, tol {}",
            needs="jaxopt",
            settings=TOLERANCES,
            sample=256,
            on_device=True,
        ),
        *([Solver("himalaya", _himalaya, "SVD", needs="himalaya.ridge")] if one_X else []),
    ]
