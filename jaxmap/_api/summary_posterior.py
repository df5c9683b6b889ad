"""The posterior from sums of products, by way of rows that have the same likelihood."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmap._api.arguments import align
from jaxmap._api.posterior import model_of
from jaxmap._api.posterior_result import GAUSSIAN, Posterior, assembled
from jaxmap._data.equivalent_rows import Rows
from jaxmap._data.problem import Options, build_problem, unknown_noise
from jaxmap._data.summary import Means, Sums
from jaxmap._linalg.pairs import Pair
from jaxmap._posterior import design
from jaxmap._posterior.estimate import Arrival
from jaxmap._posterior.queries import with_rank
from jaxmap._posterior.tasks import CONDITION, History, as_triangles
from jaxmap._solvers import cascade


@partial(jax.jit, static_argnums=0)
def of_sums(options: Options, sums: Sums, rows: Rows, arguments: dict[str, Any]) -> Posterior:
    """`arguments` hold the rows' X and y."""
    aligned = align(arguments)
    sums, rounding = with_rank((sums, rows.rounding[..., 0]), sums.y.valid.ndim, len(aligned.batch))
    problem = build_problem(aligned, GAUSSIAN)

    def mean_of(columns: Means) -> Pair:
        mean = Pair.of(columns.anchor) + columns.offset
        return mean if options.fit_intercept else jax.tree.map(jnp.zeros_like, mean)

    # The rows are centred already, but there are fewer of them, and they have no weights.
    triangles = as_triangles(options._replace(fit_intercept=False), design.Rows(problem.X, None))
    counted = jnp.isfinite(sums.rows.high)
    totals = (x.where(counted)[..., 0] for x in (sums.total, sums.rows, sums.log_weights))
    scatter = design.Scatter(triangles.root, triangles.tangent, mean_of(sums.x), *totals)
    target = problem.target._replace(y=jnp.where(counted, problem.target.y, jnp.nan))
    summary = mean_of(sums.y)[..., 0], lax.stop_gradient(rounding)
    history = History(Arrival(noise=unknown_noise(aligned.arrays), summary=summary), scatter)
    found = cascade.differentiable(
        CONDITION, options, problem._replace(target=target, extra=history)
    )
    return assembled(found, scatter, model_of(aligned), options)
