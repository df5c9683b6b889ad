"""Check a call of `path` or `tune`, pose it, and fit at its factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._api.arguments import align, options_for
from jaxmap._api.fit import as_fit, settled
from jaxmap._data.problem import Options, Problem, build_problem
from jaxmap._model.arrays import as_array, broadcast_batches, is_concrete
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._solvers import cascade
from jaxmap._solvers.derivatives import FIT
from jaxmap._tuning.factors import spread_out
from jaxmap._tuning.request import Given, Settings


def settings_for(
    prior: Prior,
    likelihood: Likelihood | None,
    arguments: dict[str, Any],
    fit_intercept: bool,
    chunk_size: int | None,
) -> tuple[Family, Options, Settings]:
    """The settings that `path` and `tune` have in common."""
    family = Family.of(prior, likelihood)
    if not family.cls._criteria:
        raise TypeError(
            f"A {family.cls.__name__} prior has no scale to vary. Give jaxmap.fit a batch of them."
        )
    options = options_for(family, arguments, fit_intercept, chunk_size)
    names = [name for name in ("laplace_scale", "group_scale", "scale") if name in arguments]
    scale = arguments[names[0]] if names and family.cls is not Gaussian else 1.0
    maybe_flat = isinstance(scale, Array) or bool(np.isinf(scale).any())
    return family, options, Settings(maybe_flat)


def as_scales(scales: Any) -> Any:
    """The factors as an array with a last axis, or None."""
    if scales is None:
        return None
    scales = as_array("scales", scales)
    if np.shape(scales)[-1:] in ((), (0,)):
        raise ValueError(
            f"scales must have shape (..., k) with k >= 1, but has shape {np.shape(scales)}. It "
            "lists factors on the prior's scale, such as np.geomspace(0.01, 100, 30); None "
            "gives each dataset its own grid."
        )
    return scales


def as_labels(folds: Any) -> Any:
    """Fold labels as int32, in their order, with -1 for the rows that are never held out."""
    labels = folds if isinstance(folds, Array) or not is_concrete(folds) else np.asarray(folds)
    labels = labels if isinstance(labels, np.ndarray) else jnp.asarray(labels)
    if not (jnp.issubdtype(labels.dtype, jnp.integer) or labels.dtype == bool):
        raise TypeError(
            "folds must be a number of folds, or a whole-number label for each row, but has "
            f"dtype {labels.dtype}. Encode it, as np.unique(labels, return_inverse=True)[1]."
        )
    if isinstance(labels, Array):
        return labels if jnp.issubdtype(labels.dtype, jnp.signedinteger) else labels.astype(int)
    # Labels such as timestamps would wrap around in int32.
    ranks = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    return np.where(labels < 0, -1, ranks).astype(np.int32)


def pose(family: Family, inputs: tuple[dict[str, Any], Any, Any]) -> Problem:
    """The problem of collected arguments, factors and fold labels, with every shape checked."""
    arguments, scales, labels = inputs
    aligned = align(arguments)
    X = aligned.arrays["X"]
    batches = {"the other arguments": aligned.batch}
    if scales is not None:
        scales = jnp.asarray(scales, X.dtype)
        batches["scales"] = scales.shape[:-1]
    if labels is not None:
        n = X.shape[-2]
        if labels.shape[-1] != n:
            raise ValueError(
                f"X has {n} rows, so fold labels must have shape (..., {n}), but have "
                f"{labels.shape}. Give each row the label of the fold that holds it out."
            )
        labels = jnp.asarray(labels) if n else jnp.zeros((*labels.shape[:-1], 1), labels.dtype)
        batches["folds"] = labels.shape[:-1]
    rank = len(broadcast_batches(batches))
    problem = jax.tree.map(
        lambda leaf: lax.broadcast_to_rank(leaf, leaf.ndim + rank - len(aligned.batch)),
        build_problem(aligned, family),
    )
    rest = jax.tree.map(lambda leaf: lax.broadcast_to_rank(leaf, rank + 1), (scales, labels))
    return problem._replace(extra=Given(*rest))


def _spread_out(family: Family, inputs: tuple[dict[str, Any], Any]) -> Problem:
    problem = pose(family, (*inputs, None))
    return spread_out(problem._replace(extra=None), problem.extra.scales)


def fit_all(
    family: Family, options: Options, arguments: dict[str, Any], scales: Any, noise: Any
) -> Fit:
    """Differentiable fits that report this noise, with a last batch axis for any factors."""
    found = cascade.solve(FIT, _spread_out, options, family, (arguments, scales))
    found = settled(_spread_out, options, family, (arguments, scales), found)
    return as_fit(
        family, found, noise[..., None] if np.ndim(noise) and scales is not None else noise
    )
