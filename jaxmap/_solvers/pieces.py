"""Outside `jit` on a CPU, solve a large batch in pieces whose size does not depend on its own.

So one program serves every number of datasets, XLA never copies the whole batch, and Python gets a
turn between the pieces, for Ctrl-C and a progress bar.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap._data.problem import Problem
from jaxmap._runtime.interpreter import aligned_empty, host_call
from jaxmap._runtime.stages import batch_shape
from jaxmap._runtime.workers import progress_bar

_PIECE_BYTES = 2**22
# Ctrl-C cannot stop a piece, so one has at most about this many multiplications.
PIECE_WORK = 2**34
# What a fit costs besides its products, and how many weighted fits one under a likelihood takes.
_FIXED_WORK, _NEWTON_STEPS = 2**14, 8
# Each piece factorises a shared design again, which this many datasets for each column repay.
_DATASETS_PER_COLUMN = 128
# Likewise for a shared covariance of the rows.
_DATASETS_PER_ROW = 4
# The last piece overlaps the one before, and with fewer than this many that would be felt.
_FEWEST_PIECES = 4


class Cut(NamedTuple):
    """The batch axis to cut, and the length of each piece."""

    axis: int
    length: int


def cut_for(problem: Problem, fits: int) -> Cut | None:
    """How to cut a batch with so many fits for each dataset, if it is large. A path stays whole."""
    batch, (n, p) = batch_shape(problem, problem.rank), problem.X.shape[-2:]
    if not (axes := range(len(batch) - (problem.path is not None))):
        return None
    size = batch[axis := max(axes, key=batch.__getitem__)]
    own = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(problem) if x.shape[axis] > 1)
    fits *= math.prod(batch) * (1 if problem.observation is None else _NEWTON_STEPS)
    work = fits * (_FIXED_WORK + n * p * min(n, p))
    length = min(_PIECE_BYTES * size // max(own, 1), PIECE_WORK * size // work)
    penalty = problem.penalty
    is_ridge = problem.observation is None and not penalty.is_sparse and penalty.other is None
    if is_ridge and problem.X.shape[axis] == 1 and not problem.shares_rows:
        length = max(length, _DATASETS_PER_COLUMN * min(n, p) * size // math.prod(batch))
    shared = (x for x in jax.tree.leaves(problem.correlation) if x.shape[axis] == 1)
    if any(x.ndim > problem.rank + 1 for x in shared):
        length = max(length, _DATASETS_PER_ROW * n * size // math.prod(batch))
    return Cut(axis, max(length, 1)) if size >= _FEWEST_PIECES * max(length, 1) else None


def in_pieces(solve: Callable[[Any], Any], cut: Cut, tree: Any, shapes: Any) -> Any:
    """In a trace for the interpreter, `solve(tree)`, whose result has these shapes."""
    (leaves, structure), (results, layout) = jax.tree.flatten(tree), jax.tree.flatten(shapes)
    dtypes, size = [x.dtype for x in leaves], results[0].shape[cut.axis]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        found = [aligned_empty(x.shape, x.dtype) for x in results]
        with jax.enable_x64(True), progress_bar(size) as show:
            for end in [*range(cut.length, size, cut.length), size]:
                part = partial(_part, cut, end)
                piece = jax.tree.unflatten(structure, map(np.asarray, map(part, arrays), dtypes))
                for whole, values in zip(found, jax.tree.leaves(solve(piece)), strict=True):
                    part(whole)[...] = jax.block_until_ready(values)
                show(end)
        return found

    return jax.tree.unflatten(layout, host_call(run, leaves, results))


def _part(cut: Cut, end: int, array: np.ndarray) -> np.ndarray:
    shared = array.shape[cut.axis] == 1
    return array if shared else array[(*[slice(None)] * cut.axis, slice(end - cut.length, end))]
