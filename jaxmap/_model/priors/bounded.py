"""Any prior on single coefficients, or a Gaussian, confined to a box and to a given sum."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import roundoff
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import FINITE, Rule, array, part, per_feature
from jaxmap._model.labels import labelled, labels_of
from jaxmap._model.priors.base import Prior, aligned, checked_prior
from jaxmap._model.priors.correlated import Correlated
from jaxmap._model.priors.elastic_net import ElasticNet
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.priors.laplace import Laplace
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.pytree import pytree


class Box(NamedTuple):
    """The constraints of a penalty. The bounds include `positive` and the pinned coefficients."""

    lower: Array
    upper: Array
    total: Array | None

    def is_feasible(self, p: int) -> Array:
        """Whether anything satisfies one dataset's, given the rounding of their terms."""
        lower, upper = (jnp.broadcast_to(x, p) for x in self[:2])
        feasible = jnp.all((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf))
        if self.total is None:
            return feasible
        # Bounds that are floats may have been rounded, even if these are doubles.
        single = jnp.all(jnp.stack([lax.reduce_precision(x, 8, 23) == x for x in (lower, upper)]))
        slack = 2 * jnp.where(single, roundoff(jnp.float32), roundoff(lower))
        least, most = (lower - slack * jnp.abs(lower)).sum(), (upper + slack * jnp.abs(upper)).sum()
        return feasible & jnp.isfinite(self.total) & (least <= self.total) & (self.total <= most)

    def unbounded_part(self, step: Array) -> Array:
        """Of a step, what no constraint would ever stop."""
        step = jnp.where(jnp.isinf(jnp.where(step > 0, self.upper, self.lower)), step, 0)
        keeps_total = (
            self.total is None or jnp.abs(step.sum()) <= roundoff(step) ** 0.5 * jnp.abs(step).sum()
        )
        return jnp.where(keeps_total, step, 0)


@pytree
@dataclass(frozen=True, eq=False)
class Bounded(Prior):
    """A prior, with `lower <= coef <= upper` and, if it is given, `coef.sum(-1) == total`.

    A coefficient on a bound equals it exactly. The density's constant is that of the unbounded
    prior. Constraints that nothing satisfies are `INVALID_INPUT`.

    Attributes:
        prior: A `Gaussian`, `Laplace` or `ElasticNet`. A `cov` must not be singular.
        lower: Shaped like `loc`.
        upper: Shaped like `loc`.
        total: `(...)`, or None. The intercept is no part of it.

    Examples:
        >>> import jaxmap as jm
        >>> fractions = jm.Bounded(jm.Gaussian(scale=float("inf")), lower=0.0, total=1.0)
        >>> jm.fit([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [1.0, 0.5, -2.0], fractions).coef.tolist()
        [0.75, 0.25, 0.0]
    """

    prior: Any = part()
    lower: Any = per_feature(-math.inf, Rule(lambda x: x < math.inf, "a number, or -inf"))
    upper: Any = per_feature(math.inf, Rule(lambda x: x > -math.inf, "a number, or inf"))
    total: Any = array(default=None, rule=FINITE)

    _tuned_noise: ClassVar = None  # type: ignore[misc]  # the prior inside holds it
    _methods: ClassVar = ("auto", "kernel", "jax")
    _criteria: ClassVar = ("cv",)

    @property
    def loc(self) -> Any:  # type: ignore[override]
        """The `loc` of the prior inside."""
        return self.prior.loc

    def _plain(self) -> Prior:
        if type(inner := checked_prior(self.prior)) not in (Gaussian, Laplace, ElasticNet):
            raise TypeError(
                f"Bounded wraps a Gaussian, Laplace or ElasticNet, not a {type(inner).__name__}."
            )
        return Prior._plain(labelled(replace(self, prior=inner), labels_of(self)))

    def _without_noise(self) -> tuple[Prior, Any]:
        inner, noise = self.prior._without_noise()
        return labelled(replace(self, prior=inner), labels_of(self)), noise

    @entry_point
    def neg_log_density(self, coef: ArrayLike) -> Array:
        """The unbounded prior's value, or inf off the support. A sum may miss by its rounding."""
        coef, lower, upper = aligned(coef, self.lower, self.upper)
        inside = jnp.all((lower <= coef) & (coef <= upper), -1)
        if self.total is not None:
            found, total, size, inside = aligned(
                coef.sum(-1), self.total, jnp.abs(coef).sum(-1), inside
            )
            inside = (inside > 0) & (jnp.abs(found - total) <= roundoff(coef) ** 0.75 * size)
        return sum(aligned(self.prior.neg_log_density(coef), jnp.where(inside, 0.0, jnp.inf)))  # type: ignore[return-value]

    @entry_point
    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        """The `w` that minimises `-log p(w) + ‖w - params‖² / (2 step_size)`, for scales."""
        if isinstance(self.prior._form(), Correlated):
            raise TypeError(
                "A bounded cov or precision has no prox in closed form. Use jaxmap.fit."
            )
        params = jnp.asarray(params)

        def at(multiplier: Array) -> Array:
            start, step, shift = aligned(params, step_size, multiplier[..., None])
            return jnp.clip(
                *aligned(self.prior.prox(start + step * shift, step), self.lower, self.upper)
            )

        def excess(multiplier: Array) -> Array:
            return jnp.subtract(*aligned(at(multiplier).sum(-1), self.total))

        zero = jnp.zeros((), jnp.result_type(params, 0.0))
        return at(zero if self.total is None else _root(excess, jnp.zeros_like(excess(zero))))

    def _gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        return self.prior._gradient(coef)

    def _penalty(self, noise: Array) -> Penalty:
        penalty, lower, upper = self.prior._penalty(noise), self.lower, self.upper
        floored = getattr(self.prior, "positive", False)
        for scale in penalty.scales:
            floored |= scale == 0
            upper = jnp.where((scale == 0) & (upper > self.loc), self.loc, upper)
        lower = jnp.where(floored & (lower < self.loc), self.loc, lower)
        return penalty._replace(other=Box(lower, upper, self.total))

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        return self.prior._rescaled(factor, widening)


def _root(rising: Any, zeros: Array) -> Array:
    """Of a piecewise linear function, with its derivatives."""
    # Floats of one sign are ordered as their bits are, so halving those needs no bracket.
    bits = jnp.dtype(f"int{8 * zeros.dtype.itemsize}")
    sign = jnp.where(rising(zeros) > 0, -1, 1).astype(zeros.dtype)

    def value(code: Array) -> Array:
        return sign * lax.bitcast_convert_type(code, zeros.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = ends[0] + (ends[1] - ends[0]) // 2
        short = sign * lax.stop_gradient(rising(value(middle))) < 0
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    ends = (
        lax.bitcast_convert_type(x, bits)
        for x in (zeros, zeros + jnp.finfo(zeros.dtype).max ** 0.75)
    )
    root = value(lax.fori_loop(0, 8 * bits.itemsize, halve, tuple(ends))[1])
    excess, slope = jax.jvp(rising, (root,), (jnp.ones_like(root),))
    return root - jnp.where(slope > 0, ratio(excess - lax.stop_gradient(excess), slope), 0)
