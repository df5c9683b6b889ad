"""The best hand-written ridge for each layout, in the array API that NumPy and PyTorch share."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.contestants.entry import Entry
from benchmarks.timing import Call
from benchmarks.workloads import Problem


def ridge(xp: ModuleType, problem: Problem) -> Any:
    X, y, scale, weight = problem.arrays
    n, p = X.shape[-2:]
    if problem.layout == "scaled":  # one eigendecomposition serves every scale
        values, vectors = xp.linalg.eigh(X.mT @ X)
        return (y @ (X @ vectors) / (values + scale**-2)) @ vectors.mT

    if problem.layout == "masked":  # all the Grams are one matrix product
        outer_products = (X[:, :, None] * X[:, None, :]).reshape(n, p * p)
        gram = (weight @ outer_products).reshape(-1, p, p)
    else:
        gram = X.mT @ X
    gram += xp.eye(p, dtype=X.dtype, device=X.device) / scale**2

    match problem.layout:
        case "shared":
            return y @ xp.linalg.solve(gram, X.mT).mT
        case "grouped":
            return y @ X[:, 0] @ xp.linalg.inv(gram[:, 0])
        case "masked":
            return xp.linalg.solve(gram, ((weight * y) @ X)[..., None])[..., 0]
        case _:
            return xp.linalg.solve(gram, X.mT @ y[..., None])[..., 0]


def _numpy(problem: Problem, _: None) -> Call:
    return lambda: ridge(np, problem)


def _torch(problem: Problem, _: None) -> Call:
    import torch

    tensors = problem.convert(lambda array: torch.from_dlpack(jnp.asarray(array)))

    def call() -> Any:
        coef = ridge(torch, tensors)
        if coef.is_cuda:
            torch.cuda.synchronize()
        return coef

    return call


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.cpu().numpy()


ENTRIES = (
    Entry("numpy", "numpy", "gaussian", "closed form", _numpy),
    Entry("torch", "torch", "gaussian", "closed form", _torch, collect=_to_numpy, on_device=True),
)
