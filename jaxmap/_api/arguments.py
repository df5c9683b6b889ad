"""Check the types and shapes of a call, and give its arrays one dtype and one batch rank."""

import operator
from dataclasses import replace
from numbers import Real
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxmap._batching.chunks import chunking_for
from jaxmap._data.problem import Aligned, Options, unknown_noise
from jaxmap._model.arrays import as_array, broadcast_batches, warn_of_lost_data, working_dtype
from jaxmap._model.labels import Axis, agreed_labels, labels_of
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.base import Family, Prior

# The axes that follow each argument's batch axes.
_CORE_AXES = {
    "X": ("n", "p"),
    "y": ("n",),
    "sample_weight": ("n",),
    "offset": ("n",),
    "folds": ("n",),
    "threshold": (),
    "dispersion": (),
    "total": (),
    "group_scale": ("groups",),
    "noise_scale": (),
    "unknown_scale": (),
    "unknown_dof": (),
    "autocorrelation": (),
    "intercept": (),
    "tol": (),
    "coef": ("p",),
    "init": ("p",),
    "cov": ("p", "p"),
    "precision": ("p", "p"),
}
# Those of any other array of a prior: it is a scalar, or has one value, or one for each feature.
_LIKE_LOC = ("1|p",)
_OPTIONAL = ("sample_weight", "init", "tol", "autocorrelation", "offset", "likelihood")


def given(prior: Prior, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given and the model's arrays, by name, with nothing read."""
    present = {k: x for k, x in arguments.items() if x is not None or k not in _OPTIONAL}
    if "likelihood" in present:
        _check_likelihood(likelihood := present.pop("likelihood"), present["noise_scale"])
        present |= likelihood._arrays()
    if isinstance(noise := present.get("noise_scale"), UnknownNoise):
        present |= {"noise_scale": 1.0, "unknown_scale": noise.scale, "unknown_dof": noise.dof}
    Family.of(prior)  # refuses what is no prior
    present |= prior._arrays()
    for name, value in present.items():
        if value is None:
            raise TypeError(f"{name} must be a number or an array, but is None.")
    return present


def as_call(prior: Prior, likelihood: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for which `given` returns these arrays."""
    parameters = Family.of(prior).pick(arrays)
    rest = {name: array for name, array in arrays.items() if name not in parameters}
    if noise := unknown_noise(rest):
        del rest["unknown_scale"], rest["unknown_dof"]
        rest["noise_scale"] = noise
    if likelihood is not None:
        rest["likelihood"] = replace(likelihood, **{k: rest.pop(k) for k in likelihood._arrays()})
        if not likelihood._has_noise:
            rest.pop("noise_scale", None)
    return rest | {"prior": prior._replaced(parameters)}


def core_axes(name: str) -> tuple[str, ...]:
    """What the axes of one dataset's argument run over."""
    return _CORE_AXES.get(name, _LIKE_LOC)


def collect(
    prior: Prior, beside: Any = None, **arguments: Any
) -> tuple[dict[str, Any], list[Axis]]:
    """What is `given`, as arrays, and the labels that they share with those `beside` them."""
    present = given(prior, arguments)
    labels = agreed_labels(present | (beside or {}), labels_of(prior))
    arrays = {name: as_array(name, value) for name, value in present.items()}
    warn_of_lost_data(arrays, stacklevel=3)
    return arrays, labels


def _check_likelihood(likelihood: Any, noise: Any) -> None:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            "likelihood must be None, jaxmap.Huber(), Bernoulli(), Poisson() or "
            f"NegativeBinomial(dispersion), but is {likelihood!r}."
        )
    if not (likelihood._has_noise or (isinstance(noise, Real) and noise == 1)):
        raise TypeError(
            f"A {type(likelihood).__name__} likelihood has no noise_scale. For counts that vary "
            "more, use NegativeBinomial; to weigh rows, use sample_weight."
        )


def noise_or_default(noise_scale: Any, likelihood: Any, *, spreads: bool = False) -> Any:
    """The noise is learnt wherever the answer depends on its size: for spreads, and under Huber."""
    if noise_scale is not None:
        return noise_scale
    learnt = spreads if likelihood is None else getattr(likelihood, "_has_noise", False)
    return UnknownNoise() if learnt else 1.0


def known_noise(noise_scale: Any, remedy: str) -> Any:
    """For a call that cannot integrate the noise out."""
    if isinstance(noise_scale, UnknownNoise):
        raise TypeError(f"noise_scale cannot be an UnknownNoise here. {remedy}")
    return noise_scale


def split_autocorrelation(autocorrelation: Any, likelihood: Any) -> tuple[Any, bool]:
    """The array that was given, if any, and whether one is to be estimated."""
    if likelihood is not None and autocorrelation is not None:
        raise ValueError("autocorrelation needs Gaussian noise, so likelihood must be None.")
    if not isinstance(autocorrelation, str):
        return autocorrelation, False
    if autocorrelation != "estimate":
        raise ValueError(
            f"autocorrelation must be an array, 'estimate' or None, not {autocorrelation!r}."
        )
    return None, True


def options_for(
    family: Family, arguments: Any, fit_intercept: bool, chunk_size: Any, method: str = "auto"
) -> Options:
    """Check the options that every entry point has."""
    if method not in family.cls._methods:
        raise ValueError(
            f"For a {family.cls.__name__} prior, method must be one of {family.cls._methods}, "
            f"not {method!r}."
        )
    chunk_size = None if chunk_size is None else whole_number("chunk_size", chunk_size, 1)
    chunking = chunking_for(arguments, chunk_size)
    return Options(chunking, bool(fit_intercept), family.positive, method)


def align(arguments: dict[str, Any]) -> Aligned:
    """Check the shapes of collected arguments, at trace time, and line their batch axes up."""
    X, y = jnp.asarray(arguments["X"]), jnp.asarray(arguments["y"])
    _check_data(X.shape, y.shape)
    dtype = working_dtype(X, y)
    arrays, batches = {}, {}
    for name, value in arguments.items():
        array = jnp.asarray(value, dtype)
        if name == "offset" and not array.ndim:
            array = jnp.broadcast_to(array, y.shape[-1:])
        if core_axes(name) in (_LIKE_LOC, ("groups",)):
            array = jnp.atleast_1d(array)
        if name != "group_scale":  # which its prior checks
            _check_core(name, array.shape, X.shape)
        arrays[name] = array
        batches[name] = array.shape[: array.ndim - len(core_axes(name))]
    batch = broadcast_batches(batches)
    return Aligned(
        {k: lax.broadcast_to_rank(a, len(batch) + len(core_axes(k))) for k, a in arrays.items()},
        batch,
    )


def _check_data(X: tuple[int, ...], y: tuple[int, ...]) -> None:
    if len(X) < 2 or X[-1] == 0:
        raise ValueError(
            f"X must have shape (..., n, p) with p >= 1, but has shape {X} (y has shape {y}). "
            "For a single feature, pass X[:, None]."
        )
    n, p = X[-2:]
    if y[-1:] == (n,):
        return
    if y[-2:] == (n, 1):
        mend = "Drop its last axis: pass y[..., 0], or y.ravel()."
    elif y[-2:-1] == (n,):
        mend = "Targets are a batch axis and come first: transpose it, as y.T or y.mT."
    elif y[-1:] == (p,):
        mend = "If the rows of X are features, transpose it: pass X.T or X.mT."
    else:
        mend = "Give one value for each row of X."
    raise ValueError(f"X has shape {X}, so y must have shape (..., {n}), but has {y}. {mend}")


def _check_core(name: str, shape: tuple[int, ...], X: tuple[int, ...]) -> None:
    n, p = X[-2:]
    axes = core_axes(name)
    if axes == _LIKE_LOC:
        if shape[-1] not in (1, p):
            raise ValueError(
                f"X has shape {X}, so the prior's {name} must be a scalar or have shape "
                f"(..., {p}) or (..., 1), but has {shape}. Its last axis is features: for one "
                f"value a dataset, pass {name}[:, None]."
            )
        return
    core = tuple({"n": n, "p": p}[axis] for axis in axes)
    if len(shape) < len(core) or shape[len(shape) - len(core) :] != core:
        mend = {
            ("n",): "Give one value for each row of X.",
            ("p",): "Give one value for each column of X.",
            ("p", "p"): "For independent coefficients, pass scale instead.",
        }[axes]
        wanted = ", ".join(map(str, core))
        raise ValueError(
            f"X has shape {X}, so {name} must have shape (..., {wanted}), but has {shape}. {mend}"
        )


def whole_number(name: str, value: Any, least: int) -> int:
    """An option that counts something."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but is {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number
