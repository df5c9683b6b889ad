"""What every prior has. A new one needs only `loc`, its fields, `neg_log_density` and `prox`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.penalty import Penalty


class Prior:
    """A convex prior on the coefficients, as a frozen dataclass.

    A field is an array, shaped like `loc`, unless its metadata call it static.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    loc: Any

    _methods: ClassVar[tuple[str, ...]] = ("auto", "jax", "fista")
    _criteria: ClassVar[tuple[str, ...]] = ()  # those of `tune`, with the default first
    _optional: ClassVar[tuple[str, ...]] = ()  # the arrays that may be None
    _separable: ClassVar[bool] = False  # whether `prox` takes a step size for each coefficient

    def neg_log_density(self, coef: ArrayLike) -> Array:
        """`-log p(coef)` with every constant, `(..., p)` to `(...)`; inf off the support."""
        raise NotImplementedError

    def prox(self, params: ArrayLike, step_size: ArrayLike) -> Array:
        """The `w` that minimises `-log p(w) + ‖w - params‖² / (2 step_size)`."""
        raise NotImplementedError

    def _gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        """That of `neg_log_density`, written out; and the summed sizes of its terms."""
        raise NotImplementedError(f"{type(self).__name__} has no analytic gradient.")

    def _settings(self) -> dict[str, Any]:
        """The static fields."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("static")}

    @classmethod
    def _names(cls, settings: Mapping[str, Any]) -> list[str]:
        """What a call names the arrays."""
        return [f.name for f in fields(cls) if not f.metadata.get("static")]

    @classmethod
    def _built(cls, arrays: Mapping[str, Any], settings: Mapping[str, Any]) -> "Prior":
        """The prior with these named arrays and static fields."""
        return cls(**arrays, **settings)

    def _arrays(self) -> dict[str, Any]:
        """By those names, as they were given, without the optional ones that were not."""
        given = {name: getattr(self, name) for name in Family.of(self).names}
        return {k: x for k, x in given.items() if x is not None or k not in self._optional}

    def _replaced(self, arrays: Mapping[str, Any]) -> "Prior":
        """With some of the named arrays changed."""
        return replace(self, **arrays)

    def _check(self, p: int) -> None:
        """Raise if the static fields do not suit this many features."""

    def _shared_steps(self, sizes: Array) -> Array:
        """The largest step sizes up to these, one a coefficient, that `prox` can take together."""
        return sizes if self._separable else sizes.min()

    def _is_valid(self, p: int) -> Array:
        """Whether one dataset's arrays describe a distribution: if not, its density is NaN."""
        inside = self.prox(jnp.broadcast_to(self.loc, p), jnp.ones((), self.loc.dtype))
        return jnp.isfinite(self.neg_log_density(inside))

    def _penalty(self, noise: Array) -> Penalty:
        """What the solvers get. By default they know the prior by its methods alone."""
        family = Family.of(self)
        return Penalty(noise, other=Opaque(self._arrays(), family))

    def _rescaled(self, factor: Array, widening: Array) -> dict[str, Array]:
        """The arrays that change with a factor on the scale, and with noise `widening` times wider.

        The second change is the one that leaves the fit as it was.
        """
        raise NotImplementedError


class FormedPrior(Prior):
    """A prior that is a case of a more general form, for which there are special solvers."""

    def _form(self) -> Any:
        raise NotImplementedError

    def neg_log_density(self, coef: ArrayLike) -> Array:
        """`-log p(coef)` with every constant, `(..., p)` to `(...)`; inf off the support."""
        return self._form().neg_log_density(coef)

    def prox(self, params: Any, step_size: ArrayLike) -> Any:
        """The `w` that minimises `-log p(w) + ‖w - params‖² / (2 step_size)`, for each leaf."""

        def is_array(node: Any) -> bool:
            return isinstance(node, list | tuple) and not any(
                isinstance(x, Array) for x in jax.tree.leaves(node)
            )

        return jax.tree.map(
            lambda leaf: self._form().prox(leaf, step_size), params, is_leaf=is_array
        )

    def _gradient(self, coef: ArrayLike) -> tuple[Array, Array]:
        return self._form().gradient(coef)

    def __init_subclass__(cls) -> None:
        # A subclass with a prox of its own is another prior, and must not be solved as its parent.
        if "prox" in vars(cls):
            for name in ("_methods", "_criteria", "_separable", "_penalty", "_gradient"):
                setattr(cls, name, vars(cls).get(name, getattr(Prior, name)))


class Family(NamedTuple):
    """A prior and a likelihood without their arrays, which is fixed at compile time."""

    cls: type[Prior]
    settings: tuple[tuple[str, Any], ...]
    likelihood: type[Likelihood] | None = None

    @staticmethod
    def of(prior: Prior, likelihood: Likelihood | None = None) -> "Family":
        """A subclass that changes no mathematics is of its parent's family."""
        if not isinstance(prior, Prior):
            raise TypeError(
                "prior must be a jaxmap.Gaussian(...), Laplace(...), ElasticNet(...), "
                f"GroupLaplace(...) or Bounded(...), but got {prior!r}."
            )
        bases: tuple[Any, ...] = type(prior).__mro__
        cls = next(base for base in bases if {"prox", "_form"} & vars(base).keys())
        cls = type(prior) if "prox" in vars(cls) else cls
        known = cls.__dataclass_fields__
        settings = tuple(item for item in prior._settings().items() if item[0] in known)
        return Family(cls, settings, None if likelihood is None else type(likelihood))

    @property
    def names(self) -> list[str]:
        """Those of the arrays."""
        return self.cls._names(dict(self.settings))

    @property
    def positive(self) -> bool:
        """Whether `coef >= loc` is required."""
        return dict(self.settings).get("positive", False)

    def pick(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The prior's arrays among those of a call."""
        return {name: arguments[name] for name in self.names if name in arguments}

    def build(self, arguments: Mapping[str, Any]) -> Prior:
        """The prior whose arrays are among these."""
        return self.cls._built(self.pick(arguments), dict(self.settings))

    def build_likelihood(self, arguments: Mapping[str, Any]) -> Likelihood | None:
        """Likewise, if there is one."""
        if self.likelihood is None:
            return None
        return self.likelihood(*(arguments[field.name] for field in fields(self.likelihood)))

    @property
    def link(self) -> str | None:
        """The name of the likelihood's."""
        return (self.likelihood or Likelihood)._link


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Opaque:
    """Any prior as a pytree, whether or not its class is one."""

    arrays: dict[str, Array]
    family: Family = field(metadata={"static": True})

    def prior(self, penalty: Penalty, loc: Array) -> Prior:
        """The prior itself."""
        return self.family.build(self.arrays)

    def unbounded_part(self, step: Array) -> Array:
        """Of a step, what no constraint would ever stop, as far as is known."""
        return jnp.zeros_like(step)


def aligned(coef: ArrayLike, *parameters: Any) -> Sequence[Array]:
    """The coefficients and the parameters, in one float type and shape."""
    coef = jnp.asarray(coef)
    dtype = coef.dtype if jnp.issubdtype(coef.dtype, jnp.floating) else jnp.result_type(float)
    return jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in (coef, *parameters)))


def beside(parameter: Any, factor: Array, axes: int = 1) -> tuple[Array, Array]:
    """A parameter with this many axes of its own, and a factor for each dataset, in one rank."""
    parameter = lax.broadcast_to_rank(jnp.asarray(parameter, factor.dtype), factor.ndim + axes)
    return parameter, jnp.expand_dims(factor, range(-axes, 0))
