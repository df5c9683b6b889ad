"""What `bounded` and `fixed_point` share: one dataset's squared error, with its p × p Hessian."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._batching.chunks import Stage
from jaxmap._data.design import Design, Response, checked, respond
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.elementwise import square_root
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.priors.penalty import Penalty


class LeastSquares(NamedTuple):
    """`½ ‖y - rows · w‖²`, with the intercept centred out, and the penalty to add to it.

    Its arrays are finite whatever the input.
    """

    response: Response
    rows: Array
    y: Array
    gram: Array
    penalty: Penalty
    valid: Array

    @staticmethod
    def of(design: Design, penalty: Penalty, target: Target, valid: Array) -> "LeastSquares":
        """Bring in y and the penalty. Unless they are valid, harmless values stand in for them."""
        assert design.gram is not None
        valid &= design.valid & target.valid()
        valid &= jnp.all(jnp.isfinite(target.y) | (design.row_weights == 0))
        given = penalty._replace(spectrum=None), target.loc
        penalty, loc = jax.tree.map(lambda x: jnp.where(valid, x, 1), given)
        response = respond(design, target._replace(y=jnp.where(valid, target.y, 0), loc=loc))
        y = square_root(design.row_weights) * (response.y - response.level)
        return LeastSquares(response, design.rows, y, design.gram, penalty, valid)

    @property
    def start(self) -> Array:
        """The caller's `init` where that is finite, and else `loc`."""
        init, loc = self.response.target.init, self.response.loc
        return loc if init is None else jnp.where(jnp.isfinite(init), init, loc)

    def neg_gradient(self, w: Array) -> Array:
        """Minus the gradient, from the rows, which keep more digits than the Gram matrix."""
        return row_dot(self.y - dot(self.rows, w), self.rows)


def stages(solve: Callable, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that ends in `solve(design, (penalty, target))`."""
    (n, p), design = problem.X.shape[-2:], partial(checked, fit_intercept=options.fit_intercept)
    return [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(design, problem.weights, (n + p) * p),
        Stage(solve, (problem.penalty, problem.target), 2 * n + 4 * p * p),
    ]
