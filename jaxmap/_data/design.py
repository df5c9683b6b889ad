"""One dataset's X and y, masked and centred once, with the few operations that solvers need.

Nothing here guards against overflow or cancellation. They are measured, so that a solver knows
when to hand the dataset on to `standard_form`, which loses no digit.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._data.rows import finite_rows, present_rows, shifted, typical_row
from jaxmap._linalg.elementwise import square_root
from jaxmap._linalg.products import norm, row_dot, row_dot_error, times_vector
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import any_in_chunk

# The products of each row with itself are kept, to serve many masks, up to this many floats.
_MOST_ROW_PRODUCTS = 2**22


def in_range(square: Array) -> Array:
    """Whether a sum of squares is so far from under- and overflow that its products are too."""
    limits = jnp.finfo(square.dtype)
    return (square > float(limits.tiny) ** 0.6) & (square < float(limits.max) ** 0.6)


class Design(NamedTuple):
    """X and its weights W, which stay apart so that one X can serve many sets of weights."""

    X: Array  # less `shift`, and finite in absent rows
    weights: Array | None
    total: Array  # the sum of the weights, or 1 if that is 0
    shift: Array | None  # near the weighted mean of the rows; None with no intercept
    mean: Array  # what the shift left of that mean
    gram: Array | None  # `XᵀWX` about the mean; None where p × p is too large
    squares: Array  # the Gram matrix's diagonal
    rounding: Array  # the relative error of the Gram matrix
    valid: Array  # unless the design is `checked`, False only if the input is certainly invalid

    @property
    def row_weights(self) -> Array:
        """The weights, which are ones if none were given."""
        return self.weigh(jnp.ones_like(self.X[:, 0]))

    @property
    def rows(self) -> Array:
        """`√W X` about the mean, as a matrix."""
        return square_root(self.row_weights)[:, None] * (self.X - self.mean[None])

    @property
    def lengths(self) -> Array:
        """The norms of the centred, weighted columns."""
        return jnp.sqrt(self.squares)

    @property
    def cancellation(self) -> Array:
        """By how much the mean that the shift has left magnifies the Gram matrix's rounding."""
        return self.rounding / row_dot_error(self.X)

    def weigh(self, values: Array) -> Array:
        """`W values`."""
        return values if self.weights is None else values * self.weights

    def average(self, values: Array) -> Array:
        """The weighted mean of these values if there is an intercept, else 0."""
        if self.shift is None:
            return jnp.zeros((), values.dtype)
        return self.weigh(values).sum() / self.total

    def predict(self, coef: Array) -> Array:
        """`X coef`."""
        return times_vector(self.X, coef)

    def sum_rows(self, weighted: Array) -> Array:
        """`Xᵀ weighted`."""
        return row_dot(weighted, self.X)

    def correlate(self, values: Array) -> Array:
        """`XᵀW values`, about the means."""
        sums = self.sum_rows(weighted := self.weigh(values))
        return sums if self.shift is None else sums - self.mean * weighted.sum()

    def multiply(self, coef: Array) -> Array:
        """The Gram matrix times a vector."""
        return (
            self.correlate(self.predict(coef))
            if self.gram is None
            else times_vector(self.gram, coef)
        )


def _measured(
    X: Array, shift: Array | None, weights: Array | None, with_gram: bool, by_product: bool = False
) -> Design:
    """Take the moments of a shifted X, and count the digits that its remaining mean cancels."""
    (n, p), gram = X.shape, None
    every_row = jnp.ones_like(X[:, 0]) if weights is None else weights
    if by_product:
        gram = row_dot(every_row, (X[:, :, None] * X[:, None, :]).reshape(n, p * p)).reshape(p, p)
    elif with_gram:
        gram = row_dot(X if weights is None else X * weights[:, None], X)
    squares = row_dot(every_row, X * X) if gram is None else gram.reshape(-1)[:: p + 1]
    total = jnp.asarray(n, X.dtype) if weights is None else weights.sum()
    total, valid = jnp.where(total == 0, 1, total), ~jnp.isnan(squares).any()
    rounding, mean = jnp.asarray(row_dot_error(X), X.dtype), jnp.zeros_like(squares)
    if shift is not None:
        mean = row_dot(every_row, X) / total
        about_shift, squares = squares, squares - total * mean * mean
        rounding /= jnp.where(about_shift == 0, 1, jnp.maximum(squares, 0) / about_shift).min()
        if gram is not None:
            gram -= total * mean[:, None] * mean[None]
    return Design(X, weights, total, shift, mean, gram, squares, rounding, valid)


def design_stages(
    problem: Problem, options: Options, with_gram: bool = True, cleared: bool = False
) -> list[Stage]:
    """The stages that take X, and then the weights, to a `Design`.

    If `cleared`, invalid entries become zeros, so that they cannot spoil a derivative.
    """
    (n, p), shared = problem.X.shape[-2:], problem.shares_rows
    by_product = shared and with_gram and n * p * p <= _MOST_ROW_PRODUCTS

    def read(_: None, X: Array) -> tuple[Array, Array | bool]:
        if shared:
            return finite_rows(X)
        return jnp.where(jnp.isfinite(X), X, 0) if cleared else X, True

    def measure(rows: tuple[Array, Array | bool], weights: Array | None) -> Design:
        X, finite = rows
        if weights is None:
            return _measured(*shifted(X, None, options.fit_intercept), None, with_gram)
        # Only a row that is absent, or usable, has a weight within these bounds.
        usable = (weights >= 0) & (weights <= jnp.where(finite, jnp.finfo(X.dtype).max, 0))
        weights = jnp.where(usable & (weights > 0), weights, 0) if cleared else weights
        if not shared:
            X, shift = shifted(X, weights, options.fit_intercept)
        elif options.fit_intercept:  # one shift serves the whole chunk, so X stays shared
            used = any_in_chunk(lax.stop_gradient(weights) > 0) & finite
            shift = typical_row(X, used.astype(X.dtype))
            X = jnp.where(used[:, None], X - shift[None], 0)
        else:
            shift = None
        design = _measured(X, shift, weights, with_gram, by_product)
        return design._replace(valid=usable.all() & (shared or design.valid))

    row_floats = n if shared and (by_product or not with_gram) else n * p
    return [
        Stage(read, problem.X, n * p * p * by_product),
        Stage(measure, problem.weights, row_floats + p * p * with_gram),
    ]


def checked(X: Array, weights: Array | None, fit_intercept: bool) -> Design:
    """A design centred for its own weights, whose `valid` is exact. If invalid, it is all zeros."""
    X, present, valid = present_rows(X, weights)
    shift = typical_row(X, present) if fit_intercept else None
    design = _measured(X if shift is None else X - shift[None], shift, present, with_gram=False)
    return design._replace(valid=valid)


class Response(NamedTuple):
    """One dataset's y, centred as its design is."""

    design: Design
    target: Target
    loc: Array  # one for each column
    y: Array  # less `shift`, and 0 in absent rows
    shift: Array | None
    level: Array  # the fit at the mean row, less `shift`
    correlations: Array  # `XᵀWy`
    sum_of_squares: Array  # weighted; NaN if y is invalid, and 0 only if y is

    @property
    def length(self) -> Array:
        """The norm of the weighted y."""
        return jnp.sqrt(self.sum_of_squares)

    @property
    def size(self) -> Array:
        """The size of the terms of `y - X loc`, to which its rounding is in proportion."""
        return self.length + norm(self.loc * self.design.lengths)

    @property
    def in_range(self) -> Array:
        """Whether y is of a size at which its products can be trusted."""
        return (self.sum_of_squares == 0) | in_range(self.sum_of_squares)

    @property
    def valid(self) -> Array:
        """False if X, the weights, y or the rest of the target are certainly invalid."""
        return self.design.valid & self.target.valid() & ~jnp.isnan(self.sum_of_squares)

    def correlations_at_loc(self) -> Array:
        """`XᵀW(y - X loc)`, which is free when every `loc` of the chunk is 0, as it usually is."""
        moves = any_in_chunk(self.loc.any())
        return self.correlations - lax.cond(moves, self.design.multiply, jnp.zeros_like, self.loc)

    def intercept(self, coef: Array) -> Array:
        """The best intercept for these coefficients."""
        if self.shift is None or self.design.shift is None:
            return self.level
        return self.shift + self.level - jnp.sum((self.design.shift + self.design.mean) * coef)


def respond(design: Design, target: Target) -> Response:
    """Centre one y, and correlate it with the design."""
    y, shift = shifted(target.y, design.weights, design.shift is not None)
    squares = jnp.sum(design.weigh(y) * y)
    # Squares that underflow must not pass for a y of zeros.
    vanished = lax.cond(any_in_chunk(squares == 0), jnp.any, lambda y: y[0] != 0, y)
    squares = jnp.where(vanished & (squares == 0), jnp.finfo(y.dtype).tiny, squares)
    loc = jnp.broadcast_to(target.loc, design.mean.shape)
    return Response(design, target, loc, y, shift, design.average(y), design.correlate(y), squares)
