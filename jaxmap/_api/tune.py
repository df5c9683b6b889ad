"""The entry point for tuning: check, search, fit at the optimum, wrap."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._api.arguments import collect, known_noise, whole_number
from jaxmap._api.fit import pose as pose_fit
from jaxmap._api.tuning_arguments import as_labels, as_scales, fit_all, pose, settings_for
from jaxmap._batching.memory import require_memory
from jaxmap._batching.stages import batch_shape
from jaxmap._data.problem import Problem
from jaxmap._linalg.elementwise import over
from jaxmap._model.arrays import group_labels, is_concrete
from jaxmap._model.labels import labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.status import blanked, is_valid, warn_of_failures
from jaxmap._model.tuning_results import Tuned
from jaxmap._solvers import cascade
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.request import Settings
from jaxmap._tuning.search import search

_DEFAULT_FOLDS = 5


def tune(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    criterion: str | None = None,
    scales: ArrayLike | None = None,
    folds: int | ArrayLike = _DEFAULT_FOLDS,
    per_feature: bool = False,
    noise_scale: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Tuned:
    """Choose the prior's scale, and the noise, for each dataset of a batch, and fit with them.

    The search has no derivative: the chosen factor, a tuned noise and `score` count as constants.
    The derivatives of the result's `fit` are those of `fit` with these held fixed.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: Any, as for `fit`. Its scale is multiplied as in `path`.
        criterion: For a Gaussian, `"evidence"` (the default: minus the log marginal likelihood),
            `"loo"` or `"cv"` (the mean squared held-out error). For the others, `"cv"` (the
            default), or for a `Laplace` or `ElasticNet` `"bic"`.
        scales: `(..., k)`, the factors to choose among. The default is each dataset's own grid,
            or for `"evidence"` a continuous search.
        folds: For `"cv"`, a number of contiguous folds, or `(..., n)` whole-number labels. A row
            with a negative label is never held out. Under `Bernoulli`, each class is spread
            evenly over that number of folds.
        per_feature: With `"evidence"`, tune a scale for each feature. Idle features get scale 0.
        noise_scale: `(...)`, or None to tune it. The criteria other than `"evidence"` then search
            at noise 1, take the RMS error for the noise, and rescale the prior to keep the fit.
        sample_weight: `(..., n)`. A row of weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to solve at a time. The default suits the device.
        likelihood: As for `fit`. The criterion is then `"cv"`, the mean held-out deviance. Under
            `Huber` with no `noise_scale`, σ is first found by a fit under the given prior.
        offset: `(..., n)`, added to `X w + intercept`.
        groups: `(p,)` labels from 0 to G - 1. With a Gaussian's `scale`, and `"evidence"` or
            `"cv"`, tune a factor for each group of features: banded ridge regression.

    Examples:
        >>> import jaxmap as jm
        >>> tuned = jm.tune([[1.0], [0.0]], [5.0, 3.0], jm.Gaussian())
        >>> round(float(tuned.prior.scale[0]), 3), round(float(tuned.noise_scale), 3)
        (4.0, 3.0)
    """
    noise = known_noise(1.0 if noise_scale is None else noise_scale, "None tunes the noise.")
    arguments, labels = collect(
        prior,
        {"scales": scales, "folds": folds, "the groups": groups},
        X=X,
        y=y,
        noise_scale=noise,
        sample_weight=sample_weight,
        likelihood=likelihood,
        offset=offset,
    )
    family, options, settings = settings_for(
        prior, likelihood, arguments, fit_intercept, chunk_size
    )
    criterion = _checked_criterion(prior, likelihood, criterion)
    if per_feature and groups is not None:
        raise ValueError("Give per_feature=True or groups, but not both.")
    if per_feature:
        _check_scale_search("per_feature=True", ("evidence",), prior, criterion, scales)
    count, held_out = _checked_folds(criterion, folds)
    tunes_noise = noise_scale is None and likelihood is None
    settings = Settings(settings.maybe_flat, criterion, tunes_noise, bool(per_feature), count)
    if groups is not None:
        criteria = ("evidence", "cv") * (likelihood is None)
        _check_scale_search("groups", criteria, prior, criterion, scales)
        settings, held_out = _with_groups(settings, groups, np.shape(arguments["X"]), held_out)
    given = as_scales(scales)

    if noise_scale is None and likelihood is not None and likelihood._has_noise:
        unknown = arguments | {"unknown_scale": 1.0, "unknown_dof": 0.0}
        arguments["noise_scale"] = cascade.solve(
            SOLVE, pose_fit, options, family, (unknown, None)
        ).noise
    choice = cascade.solve(search(settings), _pose, options, family, (arguments, given, held_out))
    tuned, fitted = _apply(
        family, settings, family.pick(arguments) | {"noise_scale": arguments["noise_scale"]}, choice
    )
    fit = fit_all(family, options, arguments | fitted, None, tuned["noise_scale"])
    tuned, score, status, at_edge = _blank_invalid(tuned, choice, fit)
    warn_of_failures(status)
    noise = tuned.pop("noise_scale")
    prior = prior._replaced(family.pick(arguments) | tuned)
    return Tuned(prior, noise, score, status, at_edge, labelled(fit, labels))


def _checked_criterion(prior: Prior, likelihood: Any, criterion: str | None) -> str:
    if likelihood is not None and criterion not in (None, "cv"):
        raise ValueError(
            f"Under a likelihood, criterion must be 'cv', not {criterion!r}. To go by the "
            "evidence, give jaxmap.posterior a batch of scales."
        )
    criteria = prior._criteria if likelihood is None else ("cv",)
    criterion = criteria[0] if criterion is None else criterion
    if criterion not in criteria:
        raise ValueError(
            f"For a {type(prior).__name__} prior, criterion must be one of {criteria}, "
            f"not {criterion!r}."
        )
    return criterion


def _check_scale_search(
    option: str, criteria: tuple, prior: Prior, criterion: str, scales: Any
) -> None:
    if not criteria:
        raise ValueError(f"{option} needs Gaussian noise, so likelihood must be None.")
    if not (isinstance(prior, Gaussian) and criterion in criteria):
        raise ValueError(
            f"{option} needs a Gaussian prior and criterion {' or '.join(map(repr, criteria))}, "
            f"but got a {type(prior).__name__} prior and {criterion!r}."
        )
    if prior.cov is not None or prior.precision is not None:
        raise ValueError(
            f"{option} tunes independent scales, but the prior has a cov or a precision. "
            "Give it a scale instead."
        )
    if scales is not None:
        raise ValueError(f"{option} searches no grid of yours, so scales must be None.")


def _with_groups(
    settings: Settings, groups: Any, shape: tuple, labels: Any
) -> tuple[Settings, Any]:
    """The settings, and any fold labels renumbered from 0, since their sizes fix the program's."""
    settings = settings._replace(groups=group_labels(groups))
    if shape[-1:] != (len(settings.groups),):
        raise ValueError(f"X has shape {shape}, but groups has {len(settings.groups)} labels.")
    if labels is None:
        return settings, None
    if not is_concrete(labels):
        raise TypeError("With groups, fold labels are fixed at compile time: close over them.")
    labels = np.asarray(labels)
    folds = np.unique(labels[labels >= 0])
    largest = max((int((labels == fold).sum(-1).max()) for fold in folds), default=1)
    labels = np.where(labels < 0, -1, np.searchsorted(folds, labels)).astype(np.int32)
    return settings._replace(folds=max(len(folds), 1), largest_fold=largest), labels


def _checked_folds(criterion: str, folds: Any) -> tuple[int, Any]:
    """The number of contiguous folds, or else the labels."""
    if criterion != "cv":
        if not (isinstance(folds, int) and folds == _DEFAULT_FOLDS):
            raise ValueError(
                f"folds has no part in criterion {criterion!r}. Pass criterion='cv' to use it."
            )
        return 0, None
    if isinstance(folds, list | tuple) or np.ndim(folds):
        return 0, as_labels(folds)
    return whole_number("folds", folds, 2), None


def _pose(family: Family, inputs: tuple[dict[str, Any], Any, Any]) -> Problem:
    problem = pose(family, inputs)
    batch, p = batch_shape(problem, problem.rank), problem.X.shape[-1]
    require_memory(cascade.blank(problem.X.dtype, *batch, p, 1 if problem.penalty.scales else p))
    return problem


@partial(jax.jit, static_argnums=(0, 1))
def _apply(
    family: Family, settings: Settings, model: dict[str, Any], choice: Choice
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The tuned arguments as the caller gets them, and those that change for the final fit."""
    searched = jnp.asarray(model["noise_scale"], choice.score.dtype)
    noise = choice.noise if settings.tunes_noise else jnp.broadcast_to(searched, choice.noise.shape)
    # A noise of NaN makes the fit invalid too, and so stops its derivatives.
    noise = jnp.where(~is_valid(choice.status), jnp.nan, noise)
    tuned, factor = {"noise_scale": noise}, choice.factor
    if settings.finds_scales:
        tuned["scale"] = factor
        return tuned, tuned
    # A penalty that was found at noise 1 is kept at noise σ by widening the prior to match.
    keeps_penalty = settings.tunes_noise and settings.criterion != "evidence"
    widening = noise if keeps_penalty else jnp.ones_like(noise)
    prior = family.build(model)
    tuned |= prior._rescaled(factor, widening)
    if isinstance(prior, Gaussian) and family.likelihood is None:
        # Less noise gives the same fit as a wider prior, and leaves the prior's arrays shared.
        return tuned, {"noise_scale": over(noise, factor * widening)}
    return tuned, tuned


@jax.jit
def _blank_invalid(
    tuned: dict[str, Array], choice: Choice, fit: Fit
) -> tuple[dict[str, Array], Array, Array, Array]:
    """The tuned arguments, score, status and `at_edge`, with NaN for invalid datasets."""
    status = jnp.maximum(choice.status, fit.status)
    valid = is_valid(status)
    blank = partial(blanked, valid=valid)
    return jax.tree.map(blank, tuned), blank(choice.score), status, choice.at_edge & valid
