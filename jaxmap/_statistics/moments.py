"""The mean and the spread of a sandwich's variance under a working model of one design's noise.

A contrast's estimate is gᵀy, and its sandwich variance is eᵀBe, for the residuals e = M y and
`B = diag(g) K diag(g)`. K says how much each pair of rows counts. Where y has the covariance Σ and
e has Ω = M Σ M, that variance has the mean tr(BΩ), and `tr(BΩ)² / tr(BΩBΩ)` degrees of freedom
(Bell and McCaffrey). Ω is Σ less a matrix of low rank, so no n × n matrix is formed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._linalg import lapack
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import dot, roundoff, row_dot
from jaxmap.core.derivatives import inverse_root

Operator = Callable[[Array], Array]

# Some rows or clusters may have this many times the variance of the others.
_LARGEST_VARIANCE = 4
# Each of these steps finds a worse choice of those (Dinkelbach).
_CHOICES = 3
# A residual that keeps under this share of its noise's variance, or these roundings, shows nothing.
_FAINT_RESIDUAL, _ROUNDINGS = 1e-6, 200


class Pairs(NamedTuple):
    """K, as functions of `(n, k)` arrays."""

    times: Operator
    squared: Operator  # the product with the squares of K's entries
    diagonal: Array
    totals: Operator | None = None  # gives each row the sum over its cluster


class Source(NamedTuple):
    """A working model Σ, with `Ω = Σ - P J Pᵀ`. Z is the weighted basis, and `M = I - Z Zᵀ`."""

    times: Operator
    P: Array  # begins with Z
    J: Array
    Z: Array
    Y: Array  # Σ Z

    @staticmethod
    def of(Z: Array, times: Operator | None) -> "Source":
        """Return the model with this product, or for None that of equal, independent noise."""
        Y = Z if times is None else times(Z)
        gram, one = row_dot(Z, Y), jnp.eye(Z.shape[1], dtype=Z.dtype)
        if times is None:
            return Source(lambda x: x, Z, 2 * one - gram, Z, Z)
        return Source(times, jnp.hstack([Z, Y]), jnp.block([[-gram, one], [one, 0 * one]]), Z, Y)


class Moments(NamedTuple):
    """What a test of q contrasts needs, for one working model. Doubts are one over dof."""

    bias: Array  # the sandwich's variance over the true one, at worst
    doubt: Array  # of the Wishart distribution that varies as much (Tipton and Pustejovsky)
    own_doubts: Array  # (q,), of single directions, which may be known far less well
    size: Array  # the sum of the true variances


class _Form(NamedTuple):
    """The B of two contrasts' covariance, or a sum of such."""

    BP: Array
    PBP: Array
    JPBP: Array

    @staticmethod
    def of(source: Source, BP: Array) -> "_Form":
        return _Form(BP, PBP := row_dot(source.P, BP), dot(source.J, PBP))


def _form(pairs: Pairs, source: Source, g: Array, h: Array | None = None) -> _Form:
    def one_way(left: Array, right: Array) -> Array:
        return left[:, None] * pairs.times(right[:, None] * source.P)

    return _Form.of(source, one_way(g, g) if h is None else (one_way(g, h) + one_way(h, g)) / 2)


def _low_rank_part(source: Source, a: _Form, b: _Form) -> Array:
    """Return `tr(A Ω B Ω) - tr(A Σ B Σ)`."""
    return jnp.sum(a.JPBP * b.JPBP.T) - 2 * jnp.sum(dot(a.BP, source.J) * source.times(b.BP))


def _worst_bias(pairs: Pairs, source: Source, G: Array, whole: _Form) -> Array:
    """Return the bias where the noise is larger in those rows whose residuals show it least."""
    Z, m = source.Z, source.Z.shape[1]
    true, BZ = jnp.sum(G * source.times(G), 1), whole.BP[:, :m]
    shown = (dot(Z, whole.PBP[:m, :m]) - BZ) * source.Y - Z * source.times(BZ)
    shown = pairs.diagonal * true + shown.sum(1)
    both = jnp.column_stack([true, shown])
    true_total, shown_total = (both if pairs.totals is None else pairs.totals(both)).T
    bias = ratio(shown.sum(), true.sum())
    for _ in range(_CHOICES):
        sizes = jnp.where(shown_total < bias * true_total, _LARGEST_VARIANCE, 1).astype(Z.dtype)
        bias = ratio(dot(sizes, shown), dot(sizes, true))
    return bias


def of_one(pairs: Pairs, source: Source, G: Array) -> Moments:
    """Return the moments for one contrast, whose g is the only column of G."""
    form, true = _form(pairs, source, G[:, 0]), G * source.times(G)
    mean = dot(pairs.diagonal, true[:, 0]) - jnp.trace(form.JPBP)
    spread = jnp.sum(true * pairs.squared(true)) + _low_rank_part(source, form, form)
    doubt = ratio(spread, mean * mean)
    return Moments(_worst_bias(pairs, source, G, form), doubt, doubt[None], true.sum())


def of_several(pairs: Pairs, source: Source, G: Array) -> Moments:
    """Return the moments for a joint test. G has orthonormal columns, or zero ones."""
    q, SG = G.shape[1], source.times(G)
    size, low_rank = jnp.sum(G * SG), dot(source.P, source.J)

    def against_all(g: Array) -> Array:
        return row_dot(G, jnp.sum(low_rank * pairs.times(g[:, None] * source.P), 1))

    # In this basis the sandwich's mean is the identity.
    mean = row_dot(G, pairs.diagonal[:, None] * SG) - lax.map(against_all, G.T)
    root, pivots = inverse_root((mean + mean.T) / 2)
    G, SG, rank = dot(G, root), dot(SG, root), jnp.sum(pivots > 0, dtype=G.dtype)

    def add(total: Array, g: Array) -> tuple[Array, None]:
        return total + _form(pairs, source, g).BP, None

    whole = _Form.of(source, lax.scan(add, 0 * source.P * G[:, :1], G.T)[0])

    def of_entry(places: Array) -> Array:
        """Return half an entry's variance, and half its covariance with the trace."""
        g, h = G[:, places].T
        form, left, right = _form(pairs, source, g, h), g[:, None] * SG, h[:, None] * SG
        paired = pairs.squared(right)
        variance = jnp.sum(left[:, places] * paired[:, places[::-1]]) / 2
        variance += _low_rank_part(source, form, form)
        return jnp.stack([variance, jnp.sum(left * paired) + _low_rank_part(source, form, whole)])

    places, order = np.array(np.triu_indices(q), np.int32), np.zeros((q, q), np.int32)
    order[*places] = order[*places[::-1]] = np.arange(places.shape[1])
    variances, with_trace = lax.map(of_entry, jnp.asarray(places.T)).T[:, order]
    axes = lapack.eigh(lax.stop_gradient(with_trace))[1]
    own_doubts = jnp.sum(axes * dot(with_trace, axes), 0)
    doubt = ratio(2 * variances.sum(), rank * (rank + 1))
    return Moments(_worst_bias(pairs, source, G, whole), doubt, own_doubts, size)


def hidden_parts(pairs: Pairs, Z: Array) -> Array:
    """Return the map from a contrast to the part of its g that one row or cluster alone decides.

    Such a part lies within the cluster and among the fitted values, so no residual shows it.
    """
    local = jnp.sum(Z * Z, 1, keepdims=True) * Z
    if (totals := pairs.totals) is not None:
        local = lax.scan(lambda x, z: (x + z * totals(z * Z), None), 0 * Z, Z.T[..., None])[0]
    gram, faint = row_dot(Z, Z), max(_FAINT_RESIDUAL, _ROUNDINGS * roundoff(Z))
    shown = (1 + faint) * gram - row_dot(Z, local)
    root = inverse_root((shown + shown.T) / 2, roundoff(Z) * jnp.diag(gram))[0]
    return faint * dot(root, row_dot(root, gram))
