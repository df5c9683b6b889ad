"""One dataset reduced to second moments: quick, and good while the columns are far from parallel.

Nothing here guards against overflow or cancellation. It measures them, so that a solver knows
when to hand the dataset on to `standard_form`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._batching.control import any_in_chunk
from jaxmap._data.problem import Options, Problem, Target
from jaxmap._data.rows import finite_rows, typical_row
from jaxmap._linalg.products import apply, norm, row_dot, row_dot_error

# The products of each row with itself are kept, to serve many masks, up to this many floats.
_MOST_ROW_PRODUCTS = 2**22


def in_range(square: Array) -> Array:
    """Whether a sum of squares is so far from under- and overflow that its products are too."""
    limits = jnp.finfo(square.dtype)
    return (square > float(limits.tiny) ** 0.6) & (square < float(limits.max) ** 0.6)


class Design(NamedTuple):
    """X and its weights, nearly centred if there is an intercept."""

    X: Array  # less `shift`, and finite in absent rows
    weights: Array | None
    shift: Array | None

    def weigh(self, rows: Array) -> Array:
        """`W rows`."""
        return rows if self.weights is None else rows * self.weights

    @property
    def row_weights(self) -> Array:
        """The weights, which are ones if none were given."""
        return self.weigh(jnp.ones_like(self.X[:, 0]))

    def predict(self, coef: Array) -> Array:
        """`X coef`."""
        return apply(self.X, coef)

    def sum_rows(self, weighted: Array) -> Array:
        """`Xᵀ weighted`."""
        return row_dot(weighted, self.X)

    @property
    def total(self) -> Array:
        """The sum of the weights, or 1 if that is 0."""
        if self.weights is None:
            return jnp.asarray(len(self.X), self.X.dtype)
        total = self.weights.sum()
        return jnp.where(total == 0, 1, total)

    def average(self, rows: Array) -> Array:
        """The weighted mean if there is an intercept, else 0."""
        if self.shift is None:
            return jnp.zeros((), rows.dtype)
        return self.weigh(rows).sum() / self.total


class Moments(NamedTuple):
    """A design and its Gram matrix."""

    design: Design
    mean: Array  # what is left of the weighted mean after the shift
    gram: Array | None  # about the mean; None where p × p is too large
    squares: Array  # the Gram matrix's diagonal
    rounding: Array  # the relative error of the Gram matrix
    valid: Array  # False only if the input is certainly invalid

    @property
    def lengths(self) -> Array:
        """Of the centred, weighted columns."""
        return jnp.sqrt(self.squares)

    def correlate(self, rows: Array) -> Array:
        """`XᵀW rows`, about the means."""
        weighted = self.design.weigh(rows)
        sums = self.design.sum_rows(weighted)
        return sums if self.design.shift is None else sums - self.mean * weighted.sum()

    def multiply(self, coef: Array) -> Array:
        """The Gram matrix times a vector."""
        if self.gram is None:
            return self.correlate(self.design.predict(coef))
        return row_dot(coef, self.gram)

    def multiply_loc(self, loc: Array) -> Array:
        """As `multiply`, but free when every `loc` of the chunk is 0, as it usually is."""
        loc = jnp.broadcast_to(loc, self.squares.shape)
        return lax.cond(any_in_chunk(loc.any()), self.multiply, jnp.zeros_like, loc)


class Response(NamedTuple):
    """What a solver needs of y."""

    y: Array  # less `shift`, and 0 in absent rows
    shift: Array
    level: Array  # of the fit at the mean row, less `shift`
    tilt: Array | float  # about the means
    correlations: Array  # with the tilt
    energy: Array  # the weighted sum of squares: NaN if y is invalid, 0 only if y is

    @property
    def length(self) -> Array:
        """Of the weighted y."""
        return jnp.sqrt(self.energy)

    def size(self, moments: Moments, loc: Array) -> Array:
        """What rounding in `y - X loc` is in proportion to."""
        return self.length + norm(loc * moments.lengths)

    def intercept(self, moments: Moments, coef: Array) -> Array:
        """The best intercept for these coefficients."""
        if moments.design.shift is None:
            return self.shift
        return self.shift + self.level - jnp.sum((moments.design.shift + moments.mean) * coef)

    def residual(self, moments: Moments, coef: Array) -> Array:
        """With the best intercept."""
        return self.y - self.level - (moments.design.predict(coef) - jnp.sum(moments.mean * coef))

    @property
    def in_range(self) -> Array:
        """Whether y is of a size at which moments can be trusted."""
        return (self.energy == 0) | in_range(self.energy)


def respond(moments: Moments, target: Target) -> Response:
    """Centre and correlate one response."""
    design, y, shift = moments.design, target.y, jnp.zeros((), target.y.dtype)
    if design.shift is not None:
        shift = typical_row(y, design.weights)
        y = y - shift
    if design.weights is not None:
        y = jnp.where(design.weights == 0, 0, y)
    energy = jnp.sum(design.weigh(y) * y)
    # Squares that underflow must not pass for a y of zeros.
    vanished = lax.cond(any_in_chunk(energy == 0), jnp.any, lambda y: y[0] != 0, y)
    energy = jnp.where(vanished & (energy == 0), jnp.finfo(y.dtype).tiny, energy)
    level, tilt = design.average(y), 0.0 if target.tilt is None else target.tilt
    if design.shift is not None and target.intercept_tilt is not None:
        level += target.intercept_tilt / design.total
        tilt -= (design.shift + moments.mean) * target.intercept_tilt
    return Response(y, shift, level, tilt, moments.correlate(y) + tilt, energy)


def moment_stages(problem: Problem, options: Options, with_gram: bool = True) -> list[Stage]:
    """The stages that take X, and then the weights, to `Moments`."""
    n, p = problem.X.shape[-2:]
    shared = problem.shares_rows
    by_product = shared and with_gram and n * p * p <= _MOST_ROW_PRODUCTS

    def measure(rows: tuple[Array, Array | None], weights: Array | None) -> Moments:
        design = centred(*rows, weights, options.fit_intercept)
        gram = _gram(design, by_product) if with_gram else None
        return _about_the_mean(design, gram, rows[1])

    rows_floats = n if shared and (by_product or not with_gram) else n * p
    return [
        Stage(
            lambda _, X: finite_rows(X) if shared else (X, None), problem.X, n * p * p * by_product
        ),
        Stage(measure, problem.weights, rows_floats + p * p * with_gram),
    ]


def centred(X: Array, finite: Array | None, weights: Array | None, fit_intercept: bool) -> Design:
    """Shift X and clear its absent rows.

    An X that serves many sets of weights comes from `finite_rows`, and is shifted once for all.
    """
    shift = None
    if finite is not None and weights is not None:
        if fit_intercept:
            used = any_in_chunk(lax.stop_gradient(weights) > 0) & finite
            shift = typical_row(X, used.astype(X.dtype))
            X = jnp.where(used[:, None], X - shift[None], 0)
        return Design(X, weights, shift)
    if fit_intercept:
        shift = typical_row(X, weights)
        X = X - shift[None]
    if weights is not None:
        X = jnp.where(weights[:, None] == 0, 0, X)
    return Design(X, weights, shift)


def _gram(design: Design, by_product: bool) -> Array:
    X, weights = design.X, design.weights
    n, p = X.shape
    if by_product and weights is not None:
        return row_dot(weights, (X[:, :, None] * X[:, None, :]).reshape(n, p * p)).reshape(p, p)
    weighted = X if weights is None else X * weights[:, None]
    return row_dot(weighted, X)


def _about_the_mean(design: Design, gram: Array | None, finite: Array | None) -> Moments:
    """Take out what the shift left of the mean, and count the digits that this cancels."""
    X, weights = design.X, design.weights
    every_row = design.row_weights
    if gram is None:
        squares = design._replace(X=X * X).sum_rows(every_row)
    else:
        squares = gram.reshape(-1)[:: len(gram) + 1]
    valid = ~jnp.isnan(squares).any() if finite is None else jnp.bool_(True)
    if weights is not None:
        # Only a row that is absent, or usable, has a weight within these bounds.
        highest = jnp.where(True if finite is None else finite, jnp.finfo(X.dtype).max, 0)
        valid &= jnp.all((weights >= 0) & (weights <= highest))
    rounding, mean = jnp.asarray(row_dot_error(X), X.dtype), jnp.zeros_like(squares)
    if design.shift is not None:
        mean = design.sum_rows(every_row) / design.total
        about_shift, squares = squares, squares - design.total * mean * mean
        rounding /= jnp.where(about_shift == 0, 1, jnp.maximum(squares, 0) / about_shift).min()
        if gram is not None:
            gram -= design.total * mean[:, None] * mean[None]
    return Moments(design, mean, gram, squares, rounding, valid)
