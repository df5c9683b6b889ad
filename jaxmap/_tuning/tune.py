"""The entry point for tuning: search, and fit at the optimum."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmap._data.problem import Problem, blank
from jaxmap._fit import Fitting, fitted, flagged_at_edge, with_correlation
from jaxmap._linalg.elementwise import over
from jaxmap._model import combinations
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import (
    FACTORS,
    FEATURES,
    POSITIVE,
    ROWS,
    STATIC,
    Argument,
    array,
    mapped,
    with_values,
)
from jaxmap._model.labels import agreed_labels, labelled
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.model import Model, Noise
from jaxmap._model.priors.base import Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.results import Fit
from jaxmap._model.status import blanked, is_valid
from jaxmap._model.tuning_results import Tuned
from jaxmap._runtime.chunks import require_memory
from jaxmap._runtime.program import program
from jaxmap._runtime.pytree import pytree
from jaxmap._runtime.stages import batch_shape
from jaxmap._solvers.call import Call, Goal
from jaxmap._solvers.causes import Dataset
from jaxmap._solvers.derivatives import FIT
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.folds import as_labels, own_labels
from jaxmap._tuning.grids import may_be_unpenalised
from jaxmap._tuning.request import DEFAULT_FOLDS, Candidates, Settings, checked_settings
from jaxmap._tuning.search import search

# A search costs up to about this many fits, since each point of a grid starts from the last.
_FITS_PER_SEARCH = 32


@entry_point
def tune(
    X: ArrayLike,
    y: ArrayLike,
    prior: Prior,
    *,
    criterion: str | None = None,
    scales: ArrayLike | None = None,
    folds: int | ArrayLike = DEFAULT_FOLDS,
    per_feature: bool = False,
    noise_scale: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Tuned:
    """Choose the prior's scale, and the noise, for each dataset of a batch, and fit with them.

    The score, the noise, the prior and the fit can be differentiated. A maximum of the evidence
    moves with the data, while a choice on a grid stays where it is.

    Args:
        X: `(..., n, p)`, one row an observation.
        y: `(..., n)`.
        prior: Any, as for `fit`. Its scale is multiplied as in `path`.
        criterion: For a Gaussian, `"evidence"` (the default: minus the log marginal likelihood),
            `"loo"` or `"cv"` (the mean squared held-out error). For the others, `"cv"` (the
            default), or for a `Laplace` or `ElasticNet` `"bic"`. For any, `"cv_1se"` takes the
            tightest prior whose `"cv"` score is within one standard error of the best.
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
        autocorrelation: As for `path`. A held-out error is then the part of a row's error that
            the row before does not predict.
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
    return Call.of(Tuning, **locals()).run()


@pytree
@dataclass(frozen=True, eq=False)
class Tuning(Goal):
    """The best prior and noise by a criterion, and the fit under them."""

    settings: Settings = field(metadata=STATIC)
    scales: Any = array(FACTORS, default=None, rule=POSITIVE)
    folds: Any = array(ROWS, default=None, integers=as_labels)

    feature: ClassVar = combinations.TUNE
    learns_noise: ClassVar = True

    @classmethod
    def checked(cls, model: Model, **options: Any) -> Self:
        settings, folds = checked_settings(model, **options), options.get("folds", 0)
        labels = agreed_labels(Argument("the groups", options.get("groups"), (FEATURES,)))
        return labelled(
            cls(settings, options.get("scales"), folds if np.ndim(folds) else None), labels
        )

    def posed(self, problem: Problem) -> Problem:
        batch, p = batch_shape(problem, problem.rank), problem.X.shape[-1]
        if (count := len(self.settings.groups)) not in (0, p):
            raise ValueError(f"X has {p} features, but groups has {count} labels.")
        require_memory(blank(problem.X.dtype, *batch, p, 1 if problem.penalty.scales else p))
        folds = self.folds
        if folds is not None and not folds.shape[-1]:  # as `build_problem` adds an absent row
            folds = jnp.zeros((*folds.shape[:-1], 1), folds.dtype)
        return problem._replace(extra=Candidates(self.scales, folds))

    def answer(self, call: Call) -> Tuned:
        call, shaped = with_correlation(call)
        model, noise = call.model, replace(call.model.noise, unknown=None)
        if model.noise.unknown is not None and model.likelihood is not None:
            noise = Noise(call.toward(Fitting()).solve(FIT).noise)
        settings = self.settings._replace(maybe_flat=may_be_unpenalised(model.prior))
        task = search(settings)._replace(fits=_FITS_PER_SEARCH)
        choice = call.toward(self, noise=noise).solve(task)
        tuned, changed = _apply(settings, replace(model, noise=noise), choice)
        fit = fitted(
            with_values(call.toward(Fitting(), noise=noise), changed), tuned["noise_scale"]
        )
        fit = flagged_at_edge(fit, shaped)
        tuned, score, status, at_edge, curve = _blank_invalid(tuned, choice, fit)
        # The caller's own arrays may be refilled.
        prior = mapped(
            lambda x: x.value.copy() if isinstance(x.value, np.ndarray) else x.value, model.prior
        )
        prior = with_values(prior, tuned | {"tuned_noise": tuned["noise_scale"]})
        return Tuned(prior, tuned["noise_scale"], score, status, at_edge, fit, *curve)

    def partial_fits(self, one: Dataset) -> Iterator[tuple[str, Dataset]]:
        if self.settings.criterion != "cv":
            return
        labels, present = one.goal.folds, one.weights != 0
        if labels is None:
            labels = np.asarray(
                own_labels(one.model.likelihood, one.data.y, present, self.settings.folds)
            )
        for fold in np.unique(labels[present & (labels >= 0)]):
            rest = replace(one.data, sample_weight=np.where(labels == fold, 0, one.weights))
            yield f"The fit without fold {fold} fails. ", one._replace(data=rest)


@program(static=1)
def _apply(
    settings: Settings, model: Model, choice: Choice
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The tuned arguments as the caller gets them, and those that change for the final fit."""
    searched = jnp.asarray(model.noise.scale, choice.score.dtype)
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
    tuned |= model.prior._rescaled(factor, widening)
    if isinstance(model.prior, Gaussian) and model.likelihood is None:
        # Less noise gives the same fit as a wider prior, and leaves the prior's arrays shared.
        return tuned, {"noise_scale": over(noise, factor * widening)}
    return tuned, tuned


@program()
def _blank_invalid(
    tuned: dict[str, Array], choice: Choice, fit: Fit
) -> tuple[dict[str, Array], Array, Array, Array, list[Array]]:
    """The tuned arguments, score, status, `at_edge` and curve, with NaN for invalid datasets."""
    status = jnp.maximum(choice.status, fit.status)
    valid = is_valid(status)
    blank = partial(blanked, valid=valid)
    curve = [] if choice.curve is None else [blank(choice.curve.scales), blank(choice.curve.scores)]
    return jax.tree.map(blank, tuned), blank(choice.score), status, choice.at_edge & valid, curve
