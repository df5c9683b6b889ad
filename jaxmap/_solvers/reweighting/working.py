"""One dataset under a likelihood, and the weighted fit that stands for it near a point."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Observation, Problem, Target
from jaxmap._data.rows import finite_rows
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import apply
from jaxmap._model.likelihoods.base import Likelihood, Observed
from jaxmap._model.likelihoods.gaussian import is_noise
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage

# The median of |noise| / σ, if the noise is Gaussian.
_GAUSSIAN_MEDIAN = NormalDist().inv_cdf(0.75)
# Ties can make the median residual 0. A σ this far below their spacing leaves a median regression.
_TIED_NOISE = 1e-5
# A step keeps about this many arrays busy, each with a value for each row.
_ROW_ARRAYS = 8


class Dataset(NamedTuple):
    """One dataset under a likelihood. Absent rows are zeros, as are all if any is invalid."""

    X: Array
    rows: Observed
    observation: Observation
    penalty: Penalty
    target: Target
    valid: Array

    @property
    def likelihood(self) -> Likelihood:
        return self.observation.likelihood

    @property
    def present(self) -> Array:
        return self.rows.weights > 0

    @property
    def offset(self) -> Array | float:
        return 0.0 if self.observation.offset is None else self.observation.offset

    def linear(self, coef: Array, intercept: Array) -> Array:
        """The predictor without the offset."""
        return jnp.where(self.present, apply(self.X, coef) + intercept, 0)

    def at(self, noise: Array) -> "Dataset":
        """The dataset at this σ, if σ is unknown."""
        if self.observation.unknown is None:
            return self
        return self._replace(rows=self.rows._replace(noise=noise))

    def gradient(self, linear: Array) -> Array:
        """The derivative of each row's loss in its predictor."""
        return self.likelihood._gradient(self.rows, linear + self.offset)

    def weights(self, linear: Array, damping: Array | float = 0.0) -> Array:
        """The weighted fit's weights: each row's curvature, unless that is next to none."""
        predictor = linear + self.offset
        least = self.likelihood._least_curvature(self.rows, predictor, damping)
        return jnp.maximum(self.likelihood._curvature(self.rows, predictor), least)

    def working(self, linear: Array, weights: Array, init: Array | None = None) -> Problem:
        """The fit whose objective has, at this point, the true gradient and these curvatures."""
        penalty = self.penalty
        if self.observation.unknown is not None:
            penalty = penalty.in_units_of(self.rows.noise)
        y = linear - ratio(self.gradient(linear), weights)
        return Problem(self.X, weights, penalty, Target(y, self.target.loc, init))

    def least_noise(self) -> Array:
        """The floor under σ: if y has ties, a share of its smallest step; otherwise 0."""
        values = jnp.sort(
            lax.stop_gradient(jnp.where(self.present, self.rows.y - self.offset, jnp.inf))
        )
        steps = jnp.where(values[1:] < jnp.inf, values[1:] - values[:-1], jnp.inf)
        smallest = jnp.min(steps, initial=jnp.inf, where=steps > 0)
        floor = _TIED_NOISE * smallest * jnp.sqrt(lax.stop_gradient(self.rows.weights.max()))
        return jnp.where((steps == 0).any() & (smallest < jnp.inf), floor, 0)

    def median_residual(self, linear: Array) -> Array:
        """The level that leaves half the rows on each side."""
        return _median(self.rows.y - self.offset - linear, self.present)

    def robust_noise(self, linear: Array, skipped: Array | int = 0) -> Array:
        """Estimate σ from the median size of the weighted residuals, pooled with its prior.

        The `skipped` smallest take no part in the median.
        """
        sizes = square_root(self.rows.weights) * jnp.abs(self.rows.y - self.offset - linear)
        count, prior = self.present.sum(dtype=sizes.dtype), self.observation.unknown
        assert prior is not None
        own = _median(sizes, self.present, skipped) / _GAUSSIAN_MEDIAN
        return jnp.where(prior.dof > 0, prior._scale_after(count * own * own, count), own)


def _median(values: Array, present: Array, skipped: Array | int = 0) -> Array:
    still, ends = jnp.where(present, lax.stop_gradient(values), jnp.inf), skipped + present.sum()
    middles = jnp.sort(still)[jnp.stack([(ends - 1) // 2, ends // 2])]
    # Picking the middle values out again gives them their derivatives.
    chosen = present[None] & (still[None] == middles[:, None])
    picked = ratio(jnp.where(chosen, values[None], 0).sum(1), chosen.sum(1, dtype=values.dtype))
    return picked.mean()


def dataset(rows: tuple[Array, Array], rest: Problem) -> Dataset:
    """Check and mask one dataset, given the `finite_rows` of its X and the rest of its problem."""
    (X, finite), observation, y = rows, rest.observation, rest.target.y
    assert observation is not None
    likelihood, offset, noise, unknown = observation
    weights = jnp.ones_like(y) if rest.weights is None else rest.weights
    usable = finite & (weights > 0) & jnp.isfinite(weights) & likelihood._supports(y)
    usable &= offset is None or jnp.isfinite(offset)
    valid = jnp.all(usable | (weights == 0)) & likelihood._is_valid() & is_noise(noise)
    valid &= unknown is None or unknown._is_valid()
    y, weights, offset = jax.tree.map(
        lambda x: jnp.where(usable & valid, x, 0), (y, weights, offset)
    )
    y = jnp.where(weights > 0, y, likelihood._stand_in)
    likelihood, noise, unknown = jax.tree.map(
        lambda x: jnp.where(valid, x, 1), (likelihood, noise, unknown)
    )
    observation = Observation(likelihood, offset, noise, unknown)
    return Dataset(X, Observed(y, weights, noise), observation, rest.penalty, rest.target, valid)


def stages(problems: Sequence[Problem], more: Any, run: Callable) -> list[Stage]:
    """The pipeline for `run(each problem's Dataset, ..., one dataset's part of more)`."""
    n, p = problems[0].X.shape[-2:]
    rests = [x._replace(X=None, path=None, extra=None) for x in problems]  # type: ignore[arg-type]
    return [
        Stage(lambda _, designs: list(map(finite_rows, designs)), [x.X for x in problems], n * p),
        Stage(partial(_on_datasets, run), (rests, more), _ROW_ARRAYS * (n + p)),
    ]


def _on_datasets(run: Callable, rows: list, arguments: tuple[list[Problem], Any]) -> Any:
    return run(*map(dataset, rows, arguments[0]), arguments[1])
