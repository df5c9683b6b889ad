"""What `bounded` and `fixed_point` share: one dataset's squared error, with its p × p Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.design import Design, Response, checked, in_range, respond
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg.elementwise import square_root
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.accuracy import promised_error
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage

Prepared = tuple[Design, Array, Array]  # a checked design, its `rows`, and their Gram matrix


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
    def of(prepared: Prepared, penalty: Penalty, target: Target, valid: Array) -> "LeastSquares":
        """Bring in y and the penalty. Unless they are valid, harmless values stand in for them."""
        design, rows, gram = prepared
        given = penalty._replace(spectrum=None), target.loc
        harmless, loc = jax.tree.map(lambda x: jnp.where(valid, x, 1), given)
        penalty = harmless._replace(spectrum=penalty.spectrum)
        response = respond(design, target._replace(y=jnp.where(valid, target.y, 0), loc=loc))
        y = square_root(design.row_weights) * (response.y - response.level)
        return LeastSquares(response, rows, y, gram, penalty, valid)

    @property
    def start(self) -> Array:
        """The caller's `init` where that is finite, and else `loc`."""
        init, loc = self.response.target.init, self.response.loc
        return loc if init is None else jnp.where(jnp.isfinite(init), init, loc)

    def in_range(self, hessian: Array) -> Array:
        """Whether y and this Hessian are of sizes at which their products can be trusted."""
        squares = jnp.append(jnp.diag(hessian), dot(self.y, self.y))
        seen = jnp.append(self.rows.any(0), self.y.any())
        return (in_range(squares) | ~seen).all()

    def neg_gradient(self, w: Array) -> Array:
        """Minus the gradient, from the rows, which keep more digits than the Gram matrix."""
        return row_dot(self.y - dot(self.rows, w), self.rows)


def is_usable(design: Design, penalty: Penalty, target: Target) -> Array:
    """Whether one dataset's data, penalty and target are valid."""
    y_valid = jnp.all(jnp.isfinite(target.y) | (design.row_weights == 0))
    return design.valid & y_valid & penalty.valid() & target.valid()


def allowed_error(like: Array, in_doubles: float) -> float:
    """The relative error to accept. Only ill-conditioned columns take doubles near their limit."""
    return promised_error(like) if like.dtype == "f4" else in_doubles


def stages(solve: Callable, problem: Problem, options: Options) -> list[Stage]:
    """The pipeline that ends in `solve(prepared, (penalty, target))`."""
    n, p = problem.X.shape[-2:]

    def prepare(X: Array, weights: Array | None) -> Prepared:
        design = checked(X, weights, options.fit_intercept)
        return design, (rows := design.rows), row_dot(rows, rows)

    return [
        Stage(lambda _, X: X, problem.X, 0),
        Stage(prepare, problem.weights, (n + p) * p),
        Stage(solve, (problem.penalty, problem.target), 2 * n + 4 * p * p),
    ]
