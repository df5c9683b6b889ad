"""Flag a fit that its rows do not determine, where its solver could not see that.

Whitened and summarised rows no longer show how large X's entries were, so a fit along columns that
only rounding parts is judged here, against the columns as they stood before. And solvers leave an
untouched flat coefficient at `loc`, as derivatives and Newton steps need.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import block_of, centre, typical_row
from jaxmap._linalg.elementwise import length, square_root
from jaxmap._linalg.products import roundoff
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import Status, status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import when
from jaxmap._runtime.stages import map_stages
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


def untouched(options: Options, problem: Problem, found: Solution) -> Array:
    """Return the statuses, flagged for an empty column, or a constant one beside an intercept.

    Hardly any other coefficient equals `loc` exactly, so ordinary data are not read again.
    """
    penalty, (n, p) = problem.penalty, problem.X.shape[-2:]
    if penalty.precision is None:
        flat = jnp.isposinf(penalty.scales[0])
    else:
        flat = jnp.diagonal(penalty.precision, axis1=-2, axis2=-1) == 0
    unmoved = flat & (found.coef == problem.target.loc)
    suspect = unmoved.any(-1) & (found.status == Status.CONVERGED.value)

    def varying(X: Array, weights: Array | None) -> Array:
        differs = jnp.not_equal(X, typical_row(X, weights)[None] if options.fit_intercept else 0)
        return (differs if weights is None else differs & (weights != 0)[:, None]).any(0)

    stages = [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(varying, problem.weights, n * p),
        Stage(lambda varies, unmoved: status_of((varies | ~unmoved).all()), unmoved, p),
    ]
    return map_stages(stages, problem.rank, options.chunking, (suspect, found.status))
