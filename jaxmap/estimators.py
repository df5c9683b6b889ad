"""scikit-learn estimators. They need the `estimators` extra.

They take scikit-learn's layout, `y` of shape `(n,)` or `(n, targets)`, and fit all targets at once.
Float32 input is fitted in float32, and all else in float64, whatever JAX's global setting.
"""

from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxmap as jm
from jaxmap._model.arrays import check_columns, warn_of_lost_data
from jaxmap._model.fields import ROWS, Argument
from jaxmap._model.labels import agreed_labels
from jaxmap._model.model import Data

__all__ = ["GaussianRegressor", "LaplaceRegressor"]

_FLOATS = [np.float64, np.float32]


def _checked_weights(sample_weight: ArrayLike | None, X: np.ndarray) -> np.ndarray:
    weights = np.asarray(1.0 if sample_weight is None else sample_weight)
    weights = np.full(len(X), weights) if weights.ndim == 0 else weights
    weights = check_array(
        weights,
        ensure_2d=False,
        ensure_non_negative=True,
        dtype=X.dtype,
        input_name="sample_weight",
    )
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have shape ({len(X)},), but has {weights.shape}.")
    check_consistent_length(X, weights)
    if not weights.any():
        raise ValueError("sample_weight is all zero; at least one row must have weight.")
    return weights


def _check_numbers(**arguments: Any) -> None:
    """scikit-learn would read a duration as a number, and NaT as a very negative one."""
    for name, value in arguments.items():
        check_columns(name, value, refuse=False)
        if "time" in str(getattr(value, "dtypes", getattr(value, "dtype", ""))):
            times = np.asarray(value)
            if times.dtype.kind in "mM" and np.isnat(times).any():
                raise ValueError(
                    f"{name} contains NaT. Drop those rows, and convert it to numbers."
                )


def _fold_labels(folds: Any, X: np.ndarray, y: Any, groups: Any) -> Any:
    """What `tune` takes for a scikit-learn splitter."""
    if not hasattr(folds, "split"):
        return folds
    labels = np.full(len(X), -1)
    for fold, (training, held_out) in enumerate(folds.split(X, y, groups)):
        if (labels[held_out] >= 0).any() or len(np.setdiff1d(training, held_out)) + len(
            held_out
        ) != len(X):
            raise ValueError(
                f"Folds must hold each row out once at most, and train on all the others, as KFold "
                f"and GroupKFold do. Those of {folds!r} do not."
            )
        labels[held_out] = fold
    return labels


def _check_valid(result: Any) -> None:
    if ((status := np.asarray(result.status)) == jm.Status.INVALID_INPUT).any():
        raise ValueError(f"A parameter is not valid. {result._failures(status)}")


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    noise_scale: Any
    fit_intercept: bool
    tune: str | None
    scales: Any
    folds: Any

    def _prior(self) -> jm.Gaussian | jm.Laplace:
        raise NotImplementedError

    def _solve(self, X: np.ndarray, y: np.ndarray, prior: Any, **model: Any) -> Any:
        """The `Fit` or the `Posterior`."""
        raise NotImplementedError

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Fit every target. `sample_weight` is as in `jaxmap.fit`; `groups` go to a splitter."""
        prior: Any = self._prior()
        rows = (
            Argument(name, x, (ROWS,)) for name, x in [("groups", groups), ("folds", self.folds)]
        )
        agreed_labels(Data(X, getattr(y, "T", y), sample_weight), prior, *rows)
        _check_numbers(X=X, y=y)
        design, given = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        with jax.enable_x64(design.dtype == np.float64):
            warn_of_lost_data({"y": np.asarray(given.T, np.result_type(given, np.float32))})
        targets = np.asarray(given, design.dtype).T
        weights = _checked_weights(sample_weight, design)
        model: dict[str, Any] = {"sample_weight": weights, "fit_intercept": self.fit_intercept}
        noise, searched = self.noise_scale, 0
        with jax.enable_x64(design.dtype == np.float64):
            if self.tune is not None:
                folds = _fold_labels(self.folds, design, given, groups)
                search = {"criterion": self.tune, "scales": self.scales, "folds": folds}
                tuned = jm.tune(
                    design, targets, prior, noise_scale=self.noise_scale, **search, **model
                )
                _check_valid(tuned)
                prior, noise, searched = jax.device_get(
                    (tuned.prior, tuned.noise_scale, tuned.status)
                )
            result = self._solve(design, targets, prior, noise_scale=noise, **model)
        fields = result._estimates()[1], result.intercept, result.status, result.noise_scale
        coef, intercept, status, noise = map(np.array, fields)
        if status.shape != targets.shape[:-1]:
            raise ValueError(
                f"loc, scale and noise_scale describe a batch of shape {status.shape}, but the "
                f"targets have shape {targets.shape[:-1]}."
            )
        _check_valid(result)
        self.coef_, self.intercept_, self.status_ = (
            coef,
            intercept[()],
            np.maximum(status, searched),
        )
        self.scale_ = np.broadcast_to(prior.scale, coef.shape).astype(coef.dtype)
        self.noise_scale_ = np.broadcast_to(noise, status.shape).astype(coef.dtype)[()]
        return self

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "coef_")
        _check_numbers(X=X)
        return validate_data(self, X, dtype=_FLOATS, reset=False)

    def predict(self, X: ArrayLike) -> Any:
        """Predict `(m,)` or `(m, targets)`."""
        return self._rows(X) @ self.coef_.T + self.intercept_


class GaussianRegressor(_Regressor):
    """Bayesian ridge regression: the posterior under `jaxmap.Gaussian(loc, scale)`.

    Args:
        scale: The prior's standard deviation: a scalar, `(p,)`, `(targets, 1)` or `(targets, p)`.
        loc: The prior's mean, shaped likewise.
        noise_scale: A scalar or `(targets,)`. None learns it from the rows, and `scale` is then in
            its units; with `tune`, both are tuned.
        fit_intercept: Whether to fit an intercept, under a flat prior.
        tune: `"evidence"`, `"loo"` or `"cv"` chooses a factor on `scale` for each target.
        scales: The factors to choose among; see `jaxmap.tune`.
        folds: For `"cv"`, a number of contiguous folds, a label for each row, or a scikit-learn
            splitter that holds each row out once at most.

    Attributes:
        coef_ (ndarray): `(p,)` or `(targets, p)`.
        intercept_ (ndarray): A scalar or `(targets,)`.
        status_ (ndarray): Each target's `jaxmap.Status`: the worse of the search's and the fit's.
        scale_ (ndarray): The scale that was used, shaped like `coef_`.
        noise_scale_ (ndarray): The noise as it was given or learnt, shaped like `intercept_`.
    """

    def __init__(
        self,
        scale: ArrayLike = 1.0,
        *,
        loc: ArrayLike = 0.0,
        noise_scale: ArrayLike | None = None,
        fit_intercept: bool = True,
        tune: str | None = None,
        scales: ArrayLike | None = None,
        folds: Any = 5,
    ) -> None:
        self.scale, self.loc, self.noise_scale = scale, loc, noise_scale
        self.fit_intercept, self.tune, self.scales, self.folds = fit_intercept, tune, scales, folds

    def _prior(self) -> jm.Gaussian:
        return jm.Gaussian(self.loc, self.scale)

    def _solve(self, X: np.ndarray, y: np.ndarray, prior: Any, **model: Any) -> Any:
        # NumPy leaves keep their float64 through a pickle.
        self._posterior = jax.device_get(belief := jm.posterior(X, y, prior, **model))
        return belief

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict `(m,)` or `(m, targets)`; with `return_std`, also y's standard deviation."""
        mean = super().predict(X)
        if not return_std:
            return mean
        with jax.enable_x64(self.coef_.dtype == np.float64):
            return mean, np.array(self._posterior.predictive(self._rows(X))[1]).T


class LaplaceRegressor(_Regressor):
    """The lasso: the MAP estimate under `jaxmap.Laplace(loc, scale, positive=positive)`.

    The arguments and attributes are those of `GaussianRegressor`, with these differences.

    Args:
        positive: Whether to require `coef_ >= loc`.
        noise_scale: None is 1, or with `tune` is tuned.
        tune: `"cv"` or `"bic"` chooses a factor on `scale` for each target.
    """

    def __init__(
        self,
        scale: ArrayLike = 1.0,
        *,
        loc: ArrayLike = 0.0,
        positive: bool = False,
        noise_scale: ArrayLike | None = None,
        fit_intercept: bool = True,
        tune: str | None = None,
        scales: ArrayLike | None = None,
        folds: Any = 5,
    ) -> None:
        self.scale, self.loc, self.positive, self.noise_scale = scale, loc, positive, noise_scale
        self.fit_intercept, self.tune, self.scales, self.folds = fit_intercept, tune, scales, folds

    def _prior(self) -> jm.Laplace:
        return jm.Laplace(self.loc, self.scale, positive=self.positive)

    def _solve(self, X: np.ndarray, y: np.ndarray, prior: Any, **model: Any) -> Any:
        return jm.fit(X, y, prior, **model)
