"""Flag a fit along columns that only the rounding of X to float32 parts.

Solvers do so for rows as they were given. Whitened and summarised rows no longer show how large
the entries were, so their fits are judged here, against the columns as they stood before.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import when
from jaxmap._data.problem import Options
from jaxmap._data.rows import block_of, centre
from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import length, ratio, square_root
from jaxmap._model.accuracy import BLUR_ROUNDINGS, CANCELLING
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status


class BlurredRows(NamedTuple):
    """One design's rows, centred and weighted, and how far rounding may have moved each column."""

    rows: Array
    lengths: Array
    blur: Array

    @staticmethod
    def of(rows: Array, levels: Array, rounding: Array | float) -> "BlurredRows":
        """Measure rows from whose columns centring has taken constants of these lengths."""
        lengths = length(rows, 0)
        return BlurredRows(rows, lengths, BLUR_ROUNDINGS * rounding * jnp.hypot(lengths, levels))


class Answer(NamedTuple):
    """One dataset's fit, and what is needed to judge it."""

    y: Array
    penalty: Penalty
    loc: Array
    coef: Array
    status: Array


def judged(design: BlurredRows, answer: Answer) -> Array:
    """The status, flagged if the coefficients cancel along a direction that the blur could erase.

    `answer.y` is centred and weighted as the rows are.
    """
    (rows, lengths, blur), answer = lax.stop_gradient((design, answer))
    (n, p), penalty = rows.shape, answer.penalty
    offset = (answer.coef - answer.loc).astype(rows.dtype)
    cancels = length(lengths * offset, 0) > CANCELLING * length(answer.y, 0)

    def judge(status: Array) -> Array:
        if penalty.precision is None:
            damping, free = jnp.sqrt(penalty.ridge(p)), offset != 0
        else:
            damping, free = jnp.zeros_like(offset), jnp.diag(penalty.precision) == 0
        moves = jnp.where(free, blur * offset, 0)
        # Of a wide design, those that move furthest are enough to show a dependence.
        chosen = lax.top_k(jnp.abs(moves), min(n, p))[1]
        moves, units = moves[chosen], ratio(jnp.ones_like(blur), blur)[chosen]
        damping = jnp.where(moves != 0, damping[chosen] * units, 1)
        root = lapack.damped_root(
            jnp.where(moves[None] != 0, rows[:, chosen] * units[None], 0), damping
        )
        # Such a fit lies along the weakest direction, so a step of inverse iteration measures that.
        image = lapack.solve_lower_transposed(root, lapack.solve_lower(root, moves[:, None]))
        is_clear = length(image[:, 0], 0) <= length(moves, 0)
        return jnp.where(is_clear, status, Status.ILL_CONDITIONED.value)

    return when(cancels & (answer.status == Status.CONVERGED.value), judge, answer.status)


def stages(X: Array, weights: Array | None, answer: Answer, options: Options) -> list[Stage]:
    """The pipeline that gives the `judged` statuses of a batch, from its rows as given."""
    (n, p), fit_intercept = X.shape[-2:], options.fit_intercept

    def measure(X: Array, weights: Array | None) -> tuple[BlurredRows, Array]:
        rows, weights, mean, _ = block_of(X, weights, fit_intercept)
        levels = mean.value * square_root(weights.sum())
        return BlurredRows.of(rows, levels, options.X_rounding), weights

    def judge(state: tuple[BlurredRows, Array], answer: Answer) -> Array:
        y = centre(jnp.where(state[1] > 0, answer.y, 0)[:, None], state[1], fit_intercept)[0]
        return judged(state[0], answer._replace(y=y[:, 0]))

    return [
        Stage(lambda _, X: X, X, 0),
        Stage(measure, weights, n * p),
        Stage(judge, answer, n + p),
    ]
