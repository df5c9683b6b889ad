"""A batch of regressions as solvers see it, grouped by how widely each part is usually shared."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxmap._batching.chunks import Chunking, Stage
from jaxmap._batching.platform import Platform
from jaxmap._batching.stages import count, map_stages
from jaxmap._linalg.semidefinite import spectrum, symmetrised
from jaxmap._model.priors.base import Family
from jaxmap._model.priors.penalty import Penalty


class Aligned(NamedTuple):
    """Named arrays, each with `len(batch)` batch axes, of length 1 where it is shared."""

    arrays: dict[str, Array]
    batch: tuple[int, ...]


class Target(NamedTuple):
    """What changes the answer but no factorisation, and where to start and stop."""

    y: Array
    loc: Array
    init: Array | None = None
    tol: Array | None = None
    max_steps: Array | None = None
    steps_taken: Array | None = None

    def valid(self) -> Array:
        """Whether one dataset's `loc` and `tol` can be used."""
        valid = jnp.isfinite(self.loc).all()
        return valid if self.tol is None else valid & (self.tol >= 0)

    def accepts(self, optimality: Array) -> Array:
        """Whether this is within `tol`, if there is one."""
        return jnp.bool_(True) if self.tol is None else optimality <= self.tol


class LaplacePath(NamedTuple):
    """Says that along the last batch axis only the Laplace scale varies, as `scale · factors`."""

    scale: Array
    factors: Array


class Problem(NamedTuple):
    """All arrays of a fit, each with the same number of batch axes."""

    X: Array
    weights: Array | None
    penalty: Penalty
    target: Target
    path: LaplacePath | None = None

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return self.X.ndim - 2

    @property
    def design(self) -> tuple[Array, Array | None]:
        """All that the Gram matrix depends on."""
        return self.X, self.weights

    @property
    def system(self) -> tuple[Array, Array | None, Penalty]:
        """All that a factorisation depends on."""
        return self.X, self.weights, self.penalty

    @property
    def owns_design(self) -> bool:
        """Whether there are many datasets, each with an X of its own."""
        return 1 < count(self.X, self.rank) == count(self, self.rank)

    @property
    def shares_rows(self) -> bool:
        """Whether one X serves datasets with different weights."""
        return self.weights is not None and any(
            x == 1 and w != 1 for x, w in zip(self.X.shape[:-2], self.weights.shape, strict=False)
        )

    def decomposed(self, chunking: Chunking) -> "Problem":
        """Decompose and symmetrise the prior's matrix, once for all the datasets that share it."""
        name = "precision" if self.penalty.cov is None else "cov"
        matrix = getattr(self.penalty, name)
        if matrix is None:
            return self
        stage = Stage(
            lambda _, one: spectrum(one), lax.stop_gradient(matrix), 4 * matrix.shape[-1] ** 2
        )
        decomposition = map_stages([stage], self.rank, Chunking(None, chunking.on_cpu))
        changes = {name: symmetrised(matrix), "spectrum": decomposition}
        return self._replace(penalty=self.penalty._replace(**changes))  # type: ignore[arg-type]


class Options(NamedTuple):
    """The choices that are fixed at compile time."""

    chunking: Chunking
    fit_intercept: bool = False
    positive: bool = False
    method: str = "auto"
    platform: Platform = Platform("other")  # not known until a program is lowered

    def for_platform(self, platform: Platform) -> "Options":
        """The same options, in a program that is being lowered for this platform."""
        chunking = self.chunking._replace(on_cpu=platform.name == "cpu")
        return self._replace(chunking=chunking, platform=platform)


class Solution(NamedTuple):
    """A solver's answer, in the user's units."""

    coef: Array
    intercept: Array
    status: Array
    num_steps: Array
    optimality: Array

    @staticmethod
    def shapes(batch: tuple[int, ...], p: int, dtype: np.dtype) -> "Solution":
        """The shapes and dtypes of a batch's answers."""
        floats, counts = ShapeDtypeStruct(batch, dtype), ShapeDtypeStruct(batch, np.int32)
        return Solution(ShapeDtypeStruct((*batch, p), dtype), floats, counts, counts, floats)  # type: ignore[arg-type]


def build_problem(aligned: Aligned, family: Family, max_steps: Array | None = None) -> Problem:
    """Group aligned arguments, among which are the arrays of a prior of this family."""
    arrays, rank = aligned.arrays, len(aligned.batch)
    X, y, weights = arrays["X"], arrays["y"], arrays.get("sample_weight")
    if X.shape[-2] == 0:
        # One absent row says the same as none, and spares every solver its empty case.
        X = jnp.zeros((*X.shape[:-2], 1, X.shape[-1]), X.dtype)
        y = jnp.zeros((*y.shape[:-1], 1), X.dtype)
        weights = jnp.zeros((*(y if weights is None else weights).shape[:-1], 1), X.dtype)
    if max_steps is not None:
        max_steps = lax.broadcast_to_rank(jnp.asarray(max_steps, jnp.int32), rank)
    return Problem(
        X,
        weights,
        family.build(arrays)._penalty(arrays["noise_scale"]),
        Target(y, arrays["loc"], arrays.get("init"), arrays.get("tol"), max_steps),
    )
