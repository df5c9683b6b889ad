"""Flag a fit that has a flat Gaussian coefficient of which no row says anything.

Solvers leave such a coefficient at `loc`, as derivatives and Newton steps need. Hardly any other
equals `loc` exactly, so ordinary data are not read again.
"""

import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._batching.stages import map_stages
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._data.rows import typical_row
from jaxmap._model.status import Status, status_of


def flagged(options: Options, problem: Problem, found: Solution) -> Array:
    """The statuses, flagged for an empty column, or a constant one beside an intercept."""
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
