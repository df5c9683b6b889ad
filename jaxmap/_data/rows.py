"""Mask and centre rows. Whatever stands in an absent row reaches no value or derivative."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import partitions, row_dot


def by_row(factors: Array, values: Array) -> Array:
    """Each row of X, or each entry of y, times its factor."""
    return factors.reshape(-1, *(1,) * (values.ndim - 1)) * values


def kept_shares(age: Array) -> Array:
    """The share of its weight that each row still has at the last, from `Data.age`."""
    later = jnp.roll(age, -1, -1).at[..., -1].set(0)
    return jnp.exp2(-lax.cumsum(later, age.ndim - 1, reverse=True))


def typical_row(values: Array, weights: Array | None) -> Array:
    """A row near the weighted mean, which holds exactly the value of each constant column."""
    values = lax.stop_gradient(values)
    if weights is None:
        return values[0] + jnp.mean(values - values[:1], 0)
    weights = lax.stop_gradient(weights)
    if partitions(values) > 1:  # an index would gather all the rows
        anchor = jnp.where(
            by_row(weights, jnp.ones_like(values)) < weights.max(), -jnp.inf, values
        ).max(0)
    else:
        anchor = values[jnp.argmax(weights)]
    share = weights / jnp.where(weights.any(), weights.sum(), 1)
    share = share.reshape(-1, *(1,) * (values.ndim - 1))
    mean = anchor + jnp.sum(jnp.where(share > 0, share * (values - anchor[None]), 0), 0)
    return jnp.where(weights.any(), mean, 0)


def finite_rows(X: Array) -> tuple[Array, Array]:
    """Return X with zeros in the rows that are not finite, and a flag for each finite row."""
    finite = jnp.isfinite(X).all(1)
    return jnp.where(finite[:, None], X, 0), finite


def present_weights(weights: Array) -> tuple[Array, Array]:
    """Return the weights, or zeros if any is invalid, and their validity."""
    valid = jnp.all((weights >= 0) & jnp.isfinite(weights))
    return jnp.where(valid, weights, 0), valid


def present_rows(X: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return X and the weights, zeroed in absent rows or if invalid, and their validity."""
    weights = jnp.ones_like(X[:, 0]) if weights is None else weights
    usable = (weights > 0) & jnp.isfinite(weights) & jnp.isfinite(X).all(1)
    valid = jnp.all(usable | (weights == 0))
    present = usable & valid
    return jnp.where(present[:, None], X, 0), jnp.where(present, weights, 0), valid


def shifted(
    values: Array, weights: Array | None, fit_intercept: bool
) -> tuple[Array, Array | None]:
    """Return X or y with zeros in absent rows, less any `typical_row`, and that row."""
    shift = typical_row(values, weights) if fit_intercept else None
    values = values if shift is None else values - shift[None]
    if weights is not None:
        values = jnp.where(weights.reshape(-1, *(1,) * (values.ndim - 1)) == 0, 0, values)
    return values, shift


def centre(values: Array, weights: Array, fit_intercept: bool) -> tuple[Array, Pair]:
    """Return X or y less its weighted mean and times `√weight`, and that mean."""
    mean = Pair.of(jnp.zeros_like(values[0]))
    if fit_intercept:
        shift = typical_row(values, weights)
        values = values - shift[None]
        mean = Pair(shift, row_dot(ratio(weights, weights.sum()), values))
        values = values - mean.low[None]
    return by_row(square_root(weights), values), mean


class Block(NamedTuple):
    """Some rows of X, centred and weighted. Absent rows are zeros, as are all if any is invalid."""

    rows: Array
    weights: Array
    mean: Pair
    valid: Array


def block_of(X: Array, weights: Array | None, fit_intercept: bool) -> Block:
    """Check, centre and weigh rows."""
    X, present, valid = present_rows(X, weights)
    if weights is None and not fit_intercept:
        return Block(X, present, Pair.of(jnp.zeros_like(X[0])), valid)
    rows, mean = centre(X, present, fit_intercept)
    return Block(rows, present, mean, valid)
