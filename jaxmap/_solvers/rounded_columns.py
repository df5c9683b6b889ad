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
from jaxmap._linalg.elementwise import length, square_root
from jaxmap._linalg.products import roundoff
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status
from jaxmap.core.factor import Rows, blur_of, cancels, factorise, follows_rounding
from jaxmap.core.passes import Resolution


class BlurredRows(NamedTuple):
    """One design's rows, centred and weighted, and how far rounding may have moved each column."""

    rows: Array
    lengths: Array
    blur: Array

    @staticmethod
    def of(rows: Array, levels: Array, rounding: Array | float) -> "BlurredRows":
        """Measure rows from whose columns centring has taken constants of these lengths."""
        lengths = length(rows, 0)
        return BlurredRows(rows, lengths, blur_of(lengths, levels, rounding))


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
    penalty, offset = answer.penalty, (answer.coef - answer.loc).astype(rows.dtype)

    def judge(status: Array) -> Array:
        if penalty.precision is None:
            scale = jnp.where(offset != 0, lax.rsqrt(penalty.ridge(len(offset))), 0)
        else:
            scale = jnp.where(jnp.diag(penalty.precision) == 0, jnp.inf, 0)
        factor = factorise(rows, scale.astype(rows.dtype), Resolution(4 * roundoff(rows)))
        follows = factor.singular | follows_rounding(factor.roots, Rows(rows), blur, offset)
        return jnp.where(follows, Status.ILL_CONDITIONED.value, status)

    is_suspect = cancels(lengths, offset, length(answer.y, 0))
    return when(is_suspect & (answer.status == Status.CONVERGED.value), judge, answer.status)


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
