"""What a search finds for one dataset, and how the best point of a grid is picked."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._linalg.products import roundoff
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.status import UNFINISHED, Status, worst

# A residual under this many roundings of y is mostly the arithmetic's own.
_FLOOR_ROUNDINGS = 64
# Scores that differ by under this many roundings are equally good.
_TIE_ROUNDINGS = 16


class Choice(NamedTuple):
    """One dataset's tuned values."""

    factor: Array  # on the prior's scale; with a scale for each feature, those scales
    noise: Array
    score: Array
    status: Array
    at_edge: Array


def noise_floor(like: Any) -> float:
    """The least noise that can be tuned, as a share of y's RMS."""
    return _FLOOR_ROUNDINGS * roundoff(like)


def negligible(floor: Array, dtype: Any) -> Array:
    """The RMS error in a residual that no longer counts, given the noise floor in `dtype`.

    A float32 score is right to 1% however small it is. In float64 the floor is the limit.
    """
    return floor * (1.0 if dtype == jnp.float64 else 1e-6)


def pick(scales: Array, scores: Array, status: Array, own_grid: bool) -> tuple[Array, Array, Array]:
    """The index of the best score, the search's status, and whether an end is as good.

    The library's own grid leaves out the points that failed, unless one of them seems the best.
    The caller's grid asks for the best of them all, so one failure is the search's.
    """
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    sound = status == Status.CONVERGED.value
    if own_grid:
        rival = jnp.where(sound, scores, jnp.inf).min()
        better = scores < rival - ACCEPTED_ERROR / 2 * jnp.abs(rival)
        scores = jnp.where(sound | better | ~sound.any(), scores, jnp.inf)
    least = scores.min()
    best = jnp.argmin(jnp.where(scores == least, scales, jnp.inf))
    counted = (scores < jnp.inf) | (scores == least)
    ends = (scales == jnp.where(counted, scales, jnp.inf).min()) | (
        scales == jnp.where(counted, scales, 0).max()
    )
    at_edge = jnp.any(ends & (scores <= least + _TIE_ROUNDINGS * roundoff(least) * jnp.abs(least)))
    overall = worst(status)
    if own_grid:
        overall = jnp.where(overall == UNFINISHED, overall, status[best])
    return best, overall, at_edge
