"""Posteriors and tuning for more datasets than memory holds."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmap._api.arguments import known_noise, noise_or_default
from jaxmap._api.posterior import posterior
from jaxmap._api.posterior_result import Posterior
from jaxmap._api.tune import tune
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.priors.base import Family, Prior
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.tuning_results import Tuned
from jaxmap._streaming.sources import sliced
from jaxmap._streaming.stream import FitStream, Job

_OF_A_POSTERIOR = (
    "intercept",
    "std",
    "log_evidence",
    "noise_scale",
    "dof",
    "num_rows",
    "autocorrelation",
)
_OF_A_TEST = ("effect", "effect_std", "statistic", "p_value", "log_p_value")
_OF_A_SEARCH = ("noise_scale", "score", "at_edge")


@partial(jax.jit, static_argnames=("estimates", "fit_intercept", "chunk_size"))
def _posterior(estimates: bool = False, **arguments: Any) -> Posterior:
    return posterior(**arguments, **{"autocorrelation": "estimate"} if estimates else {})  # type: ignore[arg-type]


def posterior_stream(
    X: Any,
    y: Any,
    prior: Gaussian,
    *,
    noise_scale: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = False,
    autocorrelation: Any = None,
    contrast: ArrayLike | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    start: int = 0,
    progress: bool | None = None,
    likelihood: Likelihood | None = None,
    offset: Any = None,
) -> FitStream:
    """`posterior`, a batch of the leading axis at a time, as `fit_stream` is for `fit`.

    A loop gets each batch's `Posterior`. `write_into` takes the mean as `coef`, and by name any of
    `intercept`, `std`, `log_evidence`, `noise_scale`, `dof`, `num_rows` and `autocorrelation`; and
    of a t test, `effect`, `effect_std`, `statistic`, `p_value` and `log_p_value`.

    Args:
        contrast: What that t test is of, for all datasets: None, `(p,)` or `(m, p)`.
    """
    last: list[Any] = [None, None]

    def read(belief: Posterior, name: str) -> Any:
        if name not in _OF_A_TEST:
            return getattr(belief, "mean" if name == "coef" else name)
        if last[0] is not belief:
            last[:] = belief, belief.t_test(contrast)
        return getattr(last[1], name.removeprefix("effect_"))

    options = {"fit_intercept": bool(fit_intercept), "chunk_size": chunk_size}
    job = Job(_posterior, options, read, _OF_A_POSTERIOR + _OF_A_TEST)
    noise_scale = noise_or_default(noise_scale, likelihood, spreads=True)
    given = {"X": X, "y": y, "noise_scale": noise_scale, "sample_weight": sample_weight}
    given |= {"autocorrelation": autocorrelation, "likelihood": likelihood, "offset": offset}
    return sliced(job, prior, given, batch_size, start, progress)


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
    likelihood: Likelihood | None = None,
    offset: Any = None,
    groups: ArrayLike | None = None,
) -> FitStream:
    """`tune`, a batch of the leading axis at a time, as `fit_stream` is for `fit`.

    All datasets share `scales` and `folds`. A loop gets each batch's `Tuned`. `write_into` takes by
    name any of `intercept`, `noise_scale`, `score`, `at_edge` and the tuned prior's own arrays,
    such as `scale`.
    """
    if np.ndim(0 if scales is None else scales) > 1 or np.ndim(folds) > 1:
        raise ValueError("In a stream, scales and folds are shared, so each has one axis at most.")
    search: dict[str, Any] = {
        "criterion": criterion,
        "scales": scales,
        "folds": folds,
        "per_feature": per_feature,
    }
    search["groups"] = groups

    @jax.jit
    def run(**arguments: Any) -> Tuned:
        arguments |= {"noise_scale": None} if noise_scale is None else {}
        tuned = tune(**arguments, **search, fit_intercept=fit_intercept, chunk_size=chunk_size)  # type: ignore[arg-type]
        # A stream cuts the padding from every leaf's leading axis, so that must be the batch's.
        ranks = {"total": 0, "cov": 2, "precision": 2}
        arrays = {
            name: lax.broadcast_to_rank(jnp.asarray(x), tuned.status.ndim + ranks.get(name, 1))
            for name, x in tuned.prior._arrays().items()
        }
        return replace(tuned, prior=tuned.prior._replaced(arrays))

    def read(tuned: Tuned, name: str) -> Any:
        if name in own:
            return tuned.prior._arrays()[own[name]]
        return getattr(tuned.fit if name in ("coef", "intercept") else tuned, name)

    own = {name.removeprefix("group_"): name for name in Family.of(prior).names if name != "loc"}
    given = {
        "X": X,
        "y": y,
        "sample_weight": sample_weight,
        "likelihood": likelihood,
        "offset": offset,
    }
    given["noise_scale"] = (
        1.0 if noise_scale is None else known_noise(noise_scale, "None tunes the noise.")
    )
    job = Job(run, {}, read, ("intercept", *_OF_A_SEARCH, *own))
    return sliced(job, prior, given, batch_size, start, progress)
