"""A batch of regressions as solvers see it, grouped by how widely each part is usually shared."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxmap._arguments import Aligned
from jaxmap._batching import Stage, Tiling, count, map_stages
from jaxmap._linalg.semidefinite import Spectrum, spectrum, symmetrised
from jaxmap._platform import Platform
from jaxmap._results import Status

# The status of a dataset that a quick solver hands on to a more careful one.
UNFINISHED = -1


class Penalty(NamedTuple):
    """The noise and the prior's spread. A factor that the prior lacks is None."""

    noise: Array
    gaussian_scale: Array | None
    laplace_scale: Array | None
    cov: Array | None
    precision: Array | None
    spectrum: Spectrum | None = None

    @property
    def scales(self) -> list[Array]:
        """The scales that are given."""
        return [s for s in (self.gaussian_scale, self.laplace_scale) if s is not None]

    def pinned(self, p: int) -> Array:
        """Which of one dataset's coefficients a zero scale holds at `loc`."""
        pinned = jnp.zeros(p, bool)
        for scale in self.scales:
            pinned |= scale == 0
        return pinned

    def valid(self) -> Array:
        """Whether one dataset's noise and prior describe a distribution."""
        valid = (self.noise > 0) & jnp.isfinite(self.noise)
        for scale in self.scales:
            valid &= (scale >= 0).all()
        return valid if self.spectrum is None else valid & self.spectrum.valid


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
    def owns_design(self) -> bool:
        """Whether there are many datasets, each with an X of its own."""
        return 1 < count(self.X, self.rank) == count(self, self.rank)

    @property
    def shares_rows(self) -> bool:
        """Whether one X serves datasets with different weights."""
        return self.weights is not None and any(
            x == 1 and w != 1 for x, w in zip(self.X.shape[:-2], self.weights.shape, strict=False)
        )

    def decomposed(self, tiling: Tiling) -> "Problem":
        """Decompose and symmetrise the prior's matrix, once for all the datasets that share it."""
        name = "precision" if self.penalty.cov is None else "cov"
        matrix = getattr(self.penalty, name)
        if matrix is None:
            return self
        stage = Stage(
            lambda _, one: spectrum(one), lax.stop_gradient(matrix), 4 * matrix.shape[-1] ** 2
        )
        decomposition = map_stages([stage], self.rank, Tiling(None, tiling.on_cpu))
        changes = {name: symmetrised(matrix), "spectrum": decomposition}
        return self._replace(penalty=self.penalty._replace(**changes))  # type: ignore[arg-type]


class Options(NamedTuple):
    """The choices that are fixed at compile time."""

    tiling: Tiling
    fit_intercept: bool = False
    positive: bool = False
    method: str = "auto"
    platform: Platform = Platform("other")  # not known until a program is lowered

    def for_platform(self, platform: Platform) -> "Options":
        """The same options, in a program that is being lowered for this platform."""
        tiling = self.tiling._replace(on_cpu=platform.name == "cpu")
        return self._replace(tiling=tiling, platform=platform)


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


def solution(
    coef: Array,
    intercept: Array,
    status: Array,
    num_steps: Array | int,
    optimality: Array,
    valid: Array,
) -> Solution:
    """One dataset's `Solution`, blanked if its input was not valid."""
    return Solution(
        jnp.where(valid, coef, jnp.nan),
        jnp.where(valid, intercept, jnp.nan),
        jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32),
        jnp.where(valid, num_steps, 0).astype(jnp.int32),
        jnp.where(valid, optimality, jnp.nan),
    )


def quick_status(trusted: Array, optimality: Array, target: Target) -> Array:
    """`CONVERGED` for an answer that a quick solver can vouch for; else it is handed on."""
    if target.tol is not None:
        trusted &= optimality <= target.tol
    return jnp.where(trusted, Status.CONVERGED.value, UNFINISHED)


def build_problem(aligned: Aligned, laplace: bool, max_steps: Array | None = None) -> Problem:
    """Group aligned arguments. `laplace` says which factor a plain `scale` belongs to."""
    arrays, rank = aligned.arrays, len(aligned.batch)
    X, y, weights = arrays["X"], arrays["y"], arrays.get("sample_weight")
    if X.shape[-2] == 0:
        # One absent row says the same as none, and spares every solver its empty case.
        X = jnp.zeros((*X.shape[:-2], 1, X.shape[-1]), X.dtype)
        y = jnp.zeros((*y.shape[:-1], 1), X.dtype)
        weights = jnp.zeros((*(y if weights is None else weights).shape[:-1], 1), X.dtype)
    scale, cov, precision = (arrays.get(name) for name in ("scale", "cov", "precision"))
    if laplace:
        scales = arrays.get("gaussian_scale"), arrays.get("laplace_scale", scale)
    elif scale is None and cov is None and precision is None:
        scales = jnp.ones((1,) * (rank + 1), X.dtype), None
    else:
        scales = scale, None
    if max_steps is not None:
        max_steps = lax.broadcast_to_rank(jnp.asarray(max_steps, jnp.int32), rank)
    return Problem(
        X,
        weights,
        Penalty(arrays["noise_scale"], *scales, cov, precision),
        Target(y, arrays["loc"], arrays.get("init"), arrays.get("tol"), max_steps),
    )
