"""The result of a search for one dataset, and the rule that picks the best point of a grid."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmap._linalg.products import roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.status import UNFINISHED, Status, status_of, worst

# A residual under this many roundings of y is mostly the arithmetic's own.
_FLOOR_ROUNDINGS = 64
# Scores that differ by under this many roundings are equally good.
_TIE_ROUNDINGS = 16


class Curve(NamedTuple):
    """What a search found at each point of its grid. A score is NaN where that point failed."""

    scales: Array
    noises: Array
    scores: Array


class Doubt(NamedTuple):
    """What rounding may have done to the score at each point of a grid."""

    unsure: Array  # whether it may have moved by more than the promise allows
    least: Array  # the least that it can be


class Choice(NamedTuple):
    """One dataset's tuned values."""

    factor: Array  # on the prior's scale; with a scale for each feature, those scales
    noise: Array
    score: Array
    status: Array
    at_edge: Array
    curve: Curve | None = None

    def rescored(self, change: Callable[[Array], Array]) -> "Choice":
        """This choice with a change to each of its scores."""
        curve = self.curve and self.curve._replace(scores=change(self.curve.scores))
        return self._replace(score=change(self.score), curve=curve)

    def doubted(self, doubt: Doubt, can_widen: bool) -> "Choice":
        """This choice from a grid, with NaN for the scores that rounding may have spoilt.

        It is flagged if one of them may be the best, or if more digits can find them again.
        """
        assert self.curve is not None
        unsure = doubt.unsure & ~jnp.isnan(self.curve.scores)
        matters = unsure if can_widen else unsure & ~(doubt.least > self.score)
        curve = self.curve._replace(scores=jnp.where(unsure, jnp.nan, self.curve.scores))
        flagged = matters.any() & (self.status == Status.CONVERGED.value)
        status = jnp.where(flagged, Status.ILL_CONDITIONED.value, self.status)
        return self._replace(status=status, curve=curve)

    def qualified(
        self, factor: Array, trusted: Array, at_edge: Array, finished: Array | bool = True
    ) -> "Choice":
        """This choice with its final factor, and with further reasons for a flag or `at_edge`."""
        status = jnp.maximum(self.status, status_of(trusted))
        status = jnp.maximum(status, status_of(jnp.bool_(finished), otherwise=Status.MAX_STEPS))
        return self._replace(factor=factor, status=status, at_edge=self.at_edge | at_edge)


def noise_floor(dtype: DTypeLike) -> float:
    """The least noise that can be tuned, as a share of y's RMS."""
    return _FLOOR_ROUNDINGS * roundoff(dtype)


def negligible(floor: Array, dtype: DTypeLike) -> Array:
    """The RMS error in a residual that no longer counts, given the noise floor in `dtype`.

    A float32 score is right to 1% however small it is. In float64 the floor is the limit.
    """
    return floor * (1.0 if dtype == jnp.float64 else 1e-6)


def pick(candidates: Choice, own_grid: bool = False, errors: Array | None = None) -> Choice:
    """The best of the choices along a grid. It is `at_edge` if an end of the grid is as good.

    The library's own grid leaves out the points that failed, unless one of them seems the best.
    The caller's grid asks for the best of them all, so one failure is the search's.
    With the scores' standard `errors`, the choice is the tightest within one of the best.
    """
    scales, noises, scores, status, *_ = candidates
    sound = status == Status.CONVERGED.value
    curve = Curve(*jnp.broadcast_arrays(scales, noises, jnp.where(sound, scores, jnp.nan)))
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    if own_grid:
        rival = jnp.where(sound, scores, jnp.inf).min()
        better = scores < rival - ACCEPTED_ERROR / 2 * jnp.abs(rival)
        scores = jnp.where(sound | better | ~sound.any(), scores, jnp.inf)
    least = scores.min()
    index = jnp.argmin(jnp.where(scores == least, scales, jnp.inf))
    if errors is not None:
        index = jnp.argmin(
            jnp.where(scores <= jnp.fmax(least + errors[index], least), scales, jnp.inf)
        )
    chosen = (jnp.broadcast_to(x, scales.shape)[index] for x in candidates[:-1])
    best = Choice._make([*chosen, curve])
    counted = (scores < jnp.inf) | (scores == least)
    ends = (scales == jnp.where(counted, scales, jnp.inf).min()) | (
        scales == jnp.where(counted, scales, 0).max()
    )
    at_edge = jnp.any(ends & (scores <= least + _TIE_ROUNDINGS * roundoff(least) * jnp.abs(least)))
    overall = worst(status)
    if own_grid:
        overall = jnp.where(overall == UNFINISHED, overall, best.status)
    return best._replace(status=overall, at_edge=at_edge | best.at_edge)
