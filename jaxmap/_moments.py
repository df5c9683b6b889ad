"""One dataset reduced to second moments: quick, and good while the columns are far from parallel.

Nothing here guards against overflow or cancellation. It measures them, so that a solver knows
when to hand the dataset on to `_standard_form`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching import Stage
from jaxmap._control import any_in_tile
from jaxmap._linalg.products import dot, row_dot, row_dot_error
from jaxmap._problem import Options, Problem

# The products of each row with itself are kept, to serve many masks, up to this many floats.
_MOST_ROW_PRODUCTS = 2**22
# Under this share of a quick solver's tolerance times ‖y‖, an answer counts as near zero.
NEAR_ZERO = 0.1


def quick_tolerance(like: Array) -> float:
    """The relative error in the coefficients that the accuracy promise allows."""
    return 1e-4 if like.dtype == jnp.float32 else 1e-11


def in_range(square: Array) -> Array:
    """Whether a sum of squares is so far from under- and overflow that its products are too."""
    limits = jnp.finfo(square.dtype)
    return (square > float(limits.tiny) ** 0.6) & (square < float(limits.max) ** 0.6)


def typical_row(values: Array, weights: Array | None) -> Array:
    """About the weighted mean along the first axis, and exactly the value of a constant column."""
    values = lax.stop_gradient(values)
    if weights is None:
        return values[0] + jnp.mean(values - values[:1], 0)
    weights = lax.stop_gradient(weights)
    anchor = values[jnp.argmax(weights)]
    share = weights / jnp.where(weights.any(), weights.sum(), 1)
    share = share.reshape(-1, *(1,) * (values.ndim - 1))
    mean = anchor + jnp.sum(jnp.where(share > 0, share * (values - anchor[None]), 0), 0)
    return jnp.where(weights.any(), mean, 0)


class Moments(NamedTuple):
    """The design, centred if there is an intercept, and its Gram matrix."""

    X: Array  # less `shift`, and finite in absent rows
    weights: Array | None
    shift: Array
    mean: Array  # what is left of the weighted mean after the shift
    total: Array  # the sum of the weights, or 1 if that is 0
    gram: Array | None  # about the mean; None where p × p is too large
    squares: Array  # the Gram matrix's diagonal
    rounding: Array  # the relative error of the Gram matrix
    valid: Array  # False only if the input is certainly invalid
    fit_intercept: Array  # 1 or 0

    def weigh(self, rows: Array) -> Array:
        """`W rows`."""
        return rows if self.weights is None else rows * self.weights

    def correlate(self, rows: Array) -> tuple[Array, Array]:
        """`XᵀW rows` about the means, and the mean of `rows` if there is an intercept."""
        weighted = self.weigh(rows)
        total = weighted.sum() * self.fit_intercept
        return row_dot(weighted, self.X) - self.mean * total, total / self.total

    def multiply(self, coef: Array) -> Array:
        """The Gram matrix times a vector."""
        if self.gram is None:
            return self.correlate(dot(self.X, coef))[0]
        return dot(coef, self.gram)


class Response(NamedTuple):
    """What a solver needs of y."""

    y: Array  # less `shift`, and 0 in absent rows
    shift: Array
    mean: Array
    correlations: Array
    energy: Array  # the weighted sum of squares: NaN if y is invalid, 0 only if y is

    def intercept(self, moments: Moments, coef: Array) -> Array:
        """The best intercept for these coefficients."""
        return self.shift + self.mean - jnp.sum((moments.shift + moments.mean) * coef)

    @property
    def in_range(self) -> Array:
        """Whether y is of a size at which moments can be trusted."""
        return (self.energy == 0) | in_range(self.energy)


def respond(moments: Moments, y: Array, fit_intercept: bool) -> Response:
    """Centre and correlate one response."""
    shift = typical_row(y, moments.weights) if fit_intercept else jnp.zeros((), y.dtype)
    y = y - shift
    if moments.weights is not None:
        y = jnp.where(moments.weights == 0, 0, y)
    correlations, mean = moments.correlate(y)
    squares = jnp.maximum(moments.weigh(y) * y, jnp.finfo(y.dtype).tiny)
    return Response(y, shift, mean, correlations, jnp.where(y == 0, 0, squares).sum())


def moment_stages(problem: Problem, options: Options, with_gram: bool = True) -> list[Stage]:
    """The stages that take X, and then the weights, to `Moments`."""
    n, p = problem.X.shape[-2:]
    centre = options.fit_intercept
    gram_floats = p * p if with_gram else 0
    if not problem.shares_rows:
        return [
            Stage(lambda _, X: X, 0),
            Stage(lambda X, weights: _own_rows(X, weights, centre, with_gram), n * p + gram_floats),
        ]
    by_product = with_gram and n * p * p <= _MOST_ROW_PRODUCTS
    return [
        Stage(lambda _, X: _finite_rows(X), n * p * (p if by_product else 1)),
        Stage(
            lambda rows, weights: _shared_rows(*rows, weights, centre, with_gram, by_product),
            gram_floats + (n * p if with_gram and not by_product else n),
        ),
    ]


def _own_rows(X: Array, weights: Array | None, centre: bool, with_gram: bool) -> Moments:
    shift = typical_row(X, weights) if centre else jnp.zeros_like(X[0])
    X = X - shift[None] if centre else X
    if weights is None:
        weighted = X
    else:
        X = jnp.where(weights[:, None] == 0, 0, X)
        weighted = X * weights[:, None]
    gram = row_dot(weighted, X) if with_gram else None
    squares = jnp.sum(weighted * X, 0) if gram is None else _diagonal(gram)
    return _about_the_mean(X, weights, shift, gram, squares, ~jnp.isnan(squares).any(), centre)


def _finite_rows(X: Array) -> tuple[Array, Array]:
    finite = jnp.isfinite(X).all(1)
    return jnp.where(finite[:, None], X, 0), finite


def _shared_rows(
    X: Array, finite: Array, weights: Array, centre: bool, with_gram: bool, by_product: bool
) -> Moments:
    """As `_own_rows`, but nothing of X's size depends on this dataset's weights."""
    shift = jnp.zeros_like(X[0])
    if centre:
        used = any_in_tile(lax.stop_gradient(weights) > 0) & finite
        shift = typical_row(X, used.astype(X.dtype))
        X = jnp.where(used[:, None], X - shift[None], 0)
    gram = None
    if by_product:
        n, p = X.shape
        gram = row_dot(weights, (X[:, :, None] * X[:, None, :]).reshape(n, p * p)).reshape(p, p)
    elif with_gram:
        gram = row_dot(X * weights[:, None], X)
    squares = row_dot(weights, X * X) if gram is None else _diagonal(gram)
    return _about_the_mean(X, weights, shift, gram, squares, finite, centre)


def _diagonal(matrix: Array) -> Array:
    return matrix.reshape(-1)[:: len(matrix) + 1]


def _about_the_mean(
    X: Array,
    weights: Array | None,
    shift: Array,
    gram: Array | None,
    squares: Array,
    usable: Array,
    centre: bool,
) -> Moments:
    """Take out what the shift left of the mean, and count the digits that this cancels."""
    rounding = jnp.asarray(row_dot_error(X), X.dtype)
    total, mean = jnp.asarray(len(X), X.dtype), jnp.zeros_like(shift)
    valid = usable
    if weights is not None:
        valid = jnp.all((weights == 0) | ((weights > 0) & (weights < jnp.inf) & usable))
    if centre:
        if weights is not None:
            total = jnp.where(weights.any(), weights.sum(), 1)
        mean = (X.sum(0) if weights is None else row_dot(weights, X)) / total
        about_shift, squares = squares, squares - total * mean * mean
        kept = jnp.where(about_shift == 0, 1, jnp.maximum(squares, 0) / about_shift)
        rounding /= kept.min()
        if gram is not None:
            gram -= total * mean[:, None] * mean[None]
    flag = jnp.asarray(centre, X.dtype)
    return Moments(X, weights, shift, mean, total, gram, squares, rounding, valid, flag)
