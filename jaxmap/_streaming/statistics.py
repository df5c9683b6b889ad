"""Posteriors and tuning for more datasets than memory holds."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxmap._data.random_effect import RandomEffect
from jaxmap._model.fields import arguments_of, array_names, parts_of
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Prior, checked_prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.tuning_results import Tuned
from jaxmap._posterior.posterior import Conditioning
from jaxmap._posterior.results import Posterior
from jaxmap._statistics.sandwich import Sandwich
from jaxmap._streaming.sources import sliced
from jaxmap._streaming.stream import FitStream, Outputs
from jaxmap._tuning.tune import Tuning

_OF_A_POSTERIOR = (
    "intercept",
    "std",
    "log_evidence",
    "noise_scale",
    "dof",
    "num_rows",
    "autocorrelation",
    "random_scale",
)
_OF_A_TEST = ("effect", "effect_std", "statistic", "p_value", "log_p_value")
_OF_A_SEARCH = ("noise_scale", "score", "at_edge")


def posterior_stream(
    X: Any,
    y: Any,
    prior: Gaussian,
    *,
    noise_scale: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = False,
    autocorrelation: Any = None,
    contrast: Any = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    start: int = 0,
    progress: bool | None = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
    random_effect: RandomEffect | None = None,
    errors: Sandwich | None = None,
) -> FitStream:
    """`posterior`, a batch of the leading axis at a time, as `fit_stream` is for `fit`.

    A loop gets each batch's `Posterior`. `write_into` takes the mean as `coef`, and by name any of
    `intercept`, `std`, `log_evidence`, `noise_scale`, `dof`, `num_rows`, `autocorrelation` and
    `random_scale`; and of a t test, `effect`, `effect_std`, `statistic`, `p_value` and
    `log_p_value`.

    Args:
        contrast: What that t test is of, for all datasets: None, `(p,)`, `(m, p)` or names.
    """
    return _of_posteriors(**locals())


def _of_posteriors(contrast: Any, **options: Any) -> FitStream:
    last: list[Any] = [None, None]

    def read(belief: Posterior, name: str) -> Any:
        if name not in _OF_A_TEST:
            return getattr(belief, "mean" if name == "coef" else name)
        if last[0] is not belief:
            last[:] = belief, belief.t_test(contrast)
        return getattr(last[1], name.removeprefix("effect_"))

    return sliced(Conditioning, Outputs(read, _OF_A_POSTERIOR + _OF_A_TEST), **options)


def tune_stream(
    X: Any,
    y: Any,
    prior: Prior,
    *,
    criterion: str | None = None,
    scales: ArrayLike | None = None,
    folds: int | ArrayLike = 5,
    per_feature: bool = False,
    noise_scale: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    start: int = 0,
    progress: bool | None = None,
    autocorrelation: Any = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
    groups: ArrayLike | None = None,
) -> FitStream:
    """`tune`, a batch of the leading axis at a time, as `fit_stream` is for `fit`.

    All datasets share `scales` and `folds`. A loop gets each batch's `Tuned`. `write_into` takes by
    name any of `intercept`, `noise_scale`, `score`, `at_edge` and the tuned prior's own arrays,
    such as `scale`.
    """
    options = dict(locals())
    if np.ndim(0 if scales is None else scales) > 1 or np.ndim(folds) > 1:
        raise ValueError("In a stream, scales and folds are shared, so each has one axis at most.")
    own = [
        name
        for name in array_names(*map(type, parts_of(checked_prior(prior))))
        if name not in ("loc", "tuned_noise")
    ]
    return sliced(Tuning, Outputs(_of_tuned, ("intercept", *_OF_A_SEARCH, *own)), **options)


def _of_tuned(tuned: Tuned, name: str) -> Any:
    if name in (own := arguments_of(tuned.prior)):
        return own[name].value
    return getattr(tuned.fit if name in ("coef", "intercept") else tuned, name)
