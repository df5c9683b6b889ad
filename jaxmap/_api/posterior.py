"""The entry point for posteriors under a Gaussian prior."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jax.typing import ArrayLike

from jaxmap._api.approximate_posterior import approximate_posterior
from jaxmap._api.call import Call, Goal
from jaxmap._api.covariance_types import CovarianceType, with_covariance
from jaxmap._api.fit import with_correlation
from jaxmap._api.posterior_memory import own_copy, own_design
from jaxmap._api.posterior_result import Posterior, assembled
from jaxmap._api.sandwich import Sandwich
from jaxmap._data.problem import Problem
from jaxmap._data.random_effect import RandomEffect
from jaxmap._eager.program import program
from jaxmap._model import combinations
from jaxmap._model.doubles import entry_point
from jaxmap._model.likelihoods.base import Likelihood
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.model import Model
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.shapes import aligned
from jaxmap._model.status import Status
from jaxmap._posterior.design import KeptDesign, Rows
from jaxmap._posterior.estimate import Arrival
from jaxmap._posterior.tasks import History, condition
from jaxmap._pytree import pytree


@entry_point
def posterior(
    X: ArrayLike,
    y: ArrayLike,
    prior: Gaussian,
    *,
    noise_scale: ArrayLike | UnknownNoise | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    chunk_size: int | None = None,
    autocorrelation: ArrayLike | str | None = None,
    likelihood: Likelihood | None = None,
    offset: ArrayLike | None = None,
    random_effect: RandomEffect | None = None,
    errors: Sandwich | None = None,
) -> Posterior:
    """The posterior of `w` in `y = X w + intercept + noise`, for each dataset of a batch.

    Under the prior `N(loc, Σ)` it is Gaussian, with the mean that `fit` finds and the covariance
    `(XᵀWX / noise_scale² + Σ⁻¹)⁻¹`. Leading axes are batch axes, and broadcast as in NumPy. The
    call can be jitted, vmapped and differentiated. Wrong shapes raise; wrong values set that
    dataset's `status`.

    Args:
        X: `(..., n, p)`, one row an observation. With n = 0 the result is the prior.
        y: `(..., n)`.
        prior: A `Gaussian`.
        noise_scale: `(...)`, the standard deviation of the noise in a row of weight 1, if that
            is known. None learns it from the rows, as `UnknownNoise()`, and Σ is then in its units.
        sample_weight: `(..., n)`. A row's noise variance is `noise_scale² / weight`. A row of
            weight 0 is absent, whatever stands in it.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        chunk_size: How many datasets to work on at a time, here and in the result's methods. The
            default suits the device.
        autocorrelation: As for `fit`. `noise_scale` is then that of each row on its own.
        likelihood: As for `fit`. The result is then the Gaussian approximation at the mode, with
            Wald's tests and Laplace's evidence.
        offset: `(..., n)`, added to `X w + intercept`.
        random_effect: As for `fit`. Tests count the doubt in its size, as in an estimated ρ.
        errors: A `Sandwich`, whose covariance replaces the model's in `std`, `cov` and all tests.

    Examples:
        >>> import jaxmap as jm
        >>> belief = jm.posterior([[1.0]] * 3, [1.0, 2.0, 5.0], jm.Gaussian(), noise_scale=1.0)
        >>> belief.mean.round(3).tolist(), belief.std.round(3).tolist()
        ([2.0], [0.5])
    """
    return Call.of(Conditioning, **locals()).run()


@pytree
@dataclass(frozen=True, eq=False)
class Conditioning(Goal):
    """The whole posterior."""

    feature: ClassVar = combinations.POSTERIOR
    learns_noise: ClassVar = True

    errors: CovarianceType | None = None

    @classmethod
    def checked(cls, model: Model, **options: Any) -> Self:
        if not isinstance(errors := options.get("errors"), CovarianceType | None):
            raise TypeError(f"errors must be jaxmap.Sandwich(...) or None, but is {errors!r}.")
        if errors is not None:
            errors._check()
            model.check_combination([combinations.SANDWICH])
        return cls(**options)

    @property
    def follows_time(self) -> bool:
        return self.errors is not None and self.errors._follows_time

    def own_cause(self, status: Status) -> str | None:
        if self.errors is None or status is not Status.ILL_CONDITIONED:
            return None
        return "A coefficient that rests on one row, or on one cluster, has no sandwich error."

    def answer(self, call: Call) -> Posterior:
        if call.model.likelihood is None:
            belief = _exact(call)
        else:
            belief = approximate_posterior(call, calibrated=self.errors is None)[0]
        return belief if self.errors is None else with_covariance(call, belief)


def _exact(call: Call) -> Posterior:
    (call, nuisance), whitens = with_correlation(call), call.model.noise.correlation is not None
    found, parts = condition(_pose, call.options, call, whitens=whitens)
    design, model = _kept(parts.scatter is None, call)
    return assembled(found, parts, design, model, call.options, nuisance)


@program(static=1)
def _kept(with_design: bool, call: Call) -> tuple[KeptDesign | None, Model]:
    problem = call.problem()
    rows = Rows(*problem.design, problem.correlation)
    return own_design(call.options, rows) if with_design else None, own_copy(aligned(call).model)


def _pose(call: Call) -> Problem[History]:
    return call.problem()._replace(extra=History(Arrival(noise=aligned(call).model.noise.unknown)))
