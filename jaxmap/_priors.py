"""The priors. Each owns its density, the density's gradient and its proximal operator."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from jaxmap._control import linear_solve
from jaxmap._linalg import lapack
from jaxmap._linalg.products import dot, norm, roundoff
from jaxmap._linalg.semidefinite import pseudo_inverse, symmetrised

_LOG_2PI = math.log(2 * math.pi)
# Below this, exp(x²)·erfc(x) is accurate; above, this many terms of its continued fraction are.
_ERFCX_SWITCH = 3.0
_ERFCX_TERMS = 40


def reciprocal(scale: Array) -> Array:
    """`1 / scale`, but 0 for a pinned coefficient, with finite derivatives at 0 and inf."""
    ordinary = (scale != 0) & ~jnp.isposinf(scale)
    return jnp.where(ordinary, 1 / jnp.where(ordinary, scale, 1), 0)


def _log_erfcx(x: Array) -> Array:
    near, far = jnp.where(x < _ERFCX_SWITCH, x, 0), jnp.where(x < _ERFCX_SWITCH, _ERFCX_SWITCH, x)
    fraction = lax.fori_loop(
        0, _ERFCX_TERMS, lambda k, f: far + jnp.asarray(_ERFCX_TERMS - k, x.dtype) / 2 / f, far
    )
    return jnp.where(
        x < _ERFCX_SWITCH, near**2 + jnp.log(erfc(near)), -jnp.log(math.sqrt(math.pi) * fraction)
    )


def _aligned(coef: ArrayLike, *parameters: Any) -> Sequence[Array]:
    """The coefficients and the parameters, in one float type and shape."""
    coef = jnp.asarray(coef)
    dtype = coef.dtype if jnp.issubdtype(coef.dtype, jnp.floating) else jnp.result_type(float)
    return jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in (coef, *parameters)))


@dataclass(frozen=True)
class _Separable:
    """The elastic net, of which the other priors on single coefficients are limits."""

    loc: Any
    laplace_scale: Any
    gaussian_scale: Any
    positive: bool

    def _with(self, coef: ArrayLike) -> Sequence[Array]:
        return _aligned(coef, self.loc, self.laplace_scale, self.gaussian_scale)

    def neg_log_density(self, coef: ArrayLike) -> Array:
        coef, loc, b, s = self._with(coef)
        offset = coef - loc
        pinned = (b == 0) | (s == 0)
        has_b, has_s = ~pinned & ~jnp.isposinf(b), ~pinned & ~jnp.isposinf(s)
        safe_b, safe_s = jnp.where(has_b, b, 1), jnp.where(has_s, s, 1)
        gaussian = jnp.log(safe_s) + _LOG_2PI / 2
        gaussian += jnp.where(has_b, _log_erfcx(safe_s / (safe_b * math.sqrt(2))), 0)
        log_z = jnp.where(has_s, gaussian, jnp.log(2 * safe_b))
        log_z = jnp.where(has_b | has_s, log_z - math.log(2) * self.positive, 0)
        # sign(x)·x is |x| with derivative 0 at the kink.
        penalty = jnp.sign(offset) * offset * reciprocal(b) + (offset * reciprocal(s)) ** 2 / 2
        outside = (pinned & (offset != 0)) | ((offset < 0) & self.positive)
        terms = penalty + log_z + jnp.where(outside, jnp.inf, 0)
        return jnp.where((b >= 0) & (s >= 0), terms, jnp.nan).sum(-1)

    def gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        coef, loc, b, s = self._with(coef)
        slope = jnp.sign(coef - loc) * reciprocal(b) + (coef - loc) * reciprocal(s) * reciprocal(s)
        return slope, jnp.abs(slope)

    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        params, loc, b, s = self._with(params)
        step = _aligned(params, step_size)[1]
        offset = soft_threshold(params - loc, step * reciprocal(b), self.positive)
        return jnp.where((b == 0) | (s == 0), loc, loc + offset / (1 + step * reciprocal(s) ** 2))


def soft_threshold(x: Array, threshold: Array, positive: bool | Array) -> Array:
    """Move `x` toward 0 by `threshold`, stopping there; with `positive`, never below 0."""
    return jnp.maximum(x - threshold, 0) + jnp.where(positive, 0, jnp.minimum(x + threshold, 0))


@dataclass(frozen=True)
class _Correlated:
    """A Gaussian given by its covariance or by its precision."""

    loc: Any
    matrix: Any
    is_precision: bool

    def _map(self, function: Any, outputs: str, coef: ArrayLike, *more: Any) -> Any:
        coef, *rest = _aligned(coef, self.loc, *more)
        signature = f"{'(p),' * (2 + len(more))}(p,p)->{outputs}"
        matrix = jnp.asarray(self.matrix, coef.dtype)
        arrays = [coef, *rest]
        rank = max(coef.ndim, matrix.ndim - 1)
        return jnp.vectorize(function, signature=signature)(
            *(lax.broadcast_to_rank(x, rank) for x in arrays),
            lax.broadcast_to_rank(matrix, rank + 1),
        )

    def neg_log_density(self, coef: ArrayLike) -> Array:
        def one(coef: Array, loc: Array, matrix: Array) -> Array:
            offset = coef - loc
            inverse, log_determinant, null_projector, rank = pseudo_inverse(matrix)
            if self.is_precision:
                return (dot(offset, dot(matrix, offset)) + rank * _LOG_2PI - log_determinant) / 2
            # Variance at the level of rounding counts as none, yet it lets a point stray this far.
            slack = math.sqrt(2 * len(coef) * roundoff(coef)) * (norm(coef) + norm(loc))
            outside = norm(dot(null_projector, offset)) > slack
            value = (dot(offset, dot(inverse, offset)) + rank * _LOG_2PI + log_determinant) / 2
            return value + jnp.where(outside, jnp.inf, 0)

        return self._map(one, "()", coef)

    def gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        def one(coef: Array, loc: Array, matrix: Array) -> tuple[Array, Array]:
            precision = symmetrised(matrix) if self.is_precision else pseudo_inverse(matrix).inverse
            return dot(precision, coef - loc), dot(jnp.abs(precision), jnp.abs(coef - loc))

        return self._map(one, "(p),(p)", coef)

    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        def one(params: Array, loc: Array, step: Array, matrix: Array) -> Array:
            if self.is_precision:
                system, side = jnp.diag(1 / step) + matrix, (params - loc) / step
            else:
                system, side = jnp.diag(step) + matrix, params - loc
            solution = linear_solve(dot, lapack.solve, symmetrised(system), side)
            return loc + (solution if self.is_precision else dot(matrix, solution))

        return self._map(one, "(p)", params, step_size)


class Prior:
    """What `Gaussian`, `Laplace` and `ElasticNet` have in common."""

    def _form(self) -> _Separable | _Correlated:
        raise NotImplementedError

    def neg_log_density(self, coef: ArrayLike) -> Array:
        """`-log p(coef)` with every constant, `(..., p)` to `(...)`; inf off the support."""
        return self._form().neg_log_density(coef)

    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        """The `w` that minimises `-log p(w) + ‖w - params‖² / (2 step_size)`."""
        return self._form().prox(params, step_size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian(Prior):
    """The prior `N(loc, Σ)`, whose MAP estimate is ridge regression.

    Give at most one of `scale`, `cov` and `precision`; none means scale 1.

    Attributes:
        loc: The mean: a scalar, `(..., p)` or `(..., 1)`.
        scale: Standard deviations, shaped like `loc`. `inf` is a flat prior, and 0 pins the
            coefficient to `loc`.
        cov: Σ, `(..., p, p)`. It may be singular.
        precision: Σ⁻¹, `(..., p, p)`. It may be singular.
    """

    loc: Any = 0.0
    scale: Any = None
    _: KW_ONLY
    cov: Any = None
    precision: Any = None

    def __post_init__(self) -> None:
        given = [name for name in ("scale", "cov", "precision") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"Give one of scale, cov and precision, but got {' and '.join(given)}."
            )

    def _form(self) -> _Separable | _Correlated:
        if self.cov is not None:
            return _Correlated(self.loc, self.cov, is_precision=False)
        if self.precision is not None:
            return _Correlated(self.loc, self.precision, is_precision=True)
        return _Separable(self.loc, math.inf, 1.0 if self.scale is None else self.scale, False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Laplace(Prior):
    """The prior with density `∝ exp(-|w - loc| / scale)`, whose MAP estimate is the lasso.

    Attributes:
        loc: The location: a scalar, `(..., p)` or `(..., 1)`.
        scale: Shaped like `loc`. `inf` is a flat prior, and 0 pins the coefficient to `loc`.
        positive: Whether to require `coef >= loc`.
    """

    loc: Any = 0.0
    scale: Any = 1.0
    _: KW_ONLY
    positive: bool = field(default=False, metadata={"static": True})

    def _form(self) -> _Separable:
        return _Separable(self.loc, self.scale, math.inf, bool(self.positive))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ElasticNet(Prior):
    """The product of a Laplace and a Gaussian density around one `loc`, renormalised.

    Attributes:
        loc: The location: a scalar, `(..., p)` or `(..., 1)`.
        laplace_scale: The Laplace factor's scale, shaped like `loc`.
        gaussian_scale: The Gaussian factor's standard deviation, shaped like `loc`.
        positive: Whether to require `coef >= loc`.
    """

    loc: Any = 0.0
    laplace_scale: Any = 1.0
    gaussian_scale: Any = 1.0
    _: KW_ONLY
    positive: bool = field(default=False, metadata={"static": True})

    def _form(self) -> _Separable:
        return _Separable(self.loc, self.laplace_scale, self.gaussian_scale, bool(self.positive))
