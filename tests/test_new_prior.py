"""A prior that the package has never heard of gets a fit, a status and derivatives."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import jaxmap as jm
from jaxmap._model.priors.base import Prior

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 30, 6)) + rng.normal(size=(4, 30, 1)) + 3
y = X @ [2.0, -1.0, 0.0, 0.0, 0.3, 0.1] + rng.normal(size=(4, 30))
WEIGHTS = rng.uniform(0.5, 2, (4, 30)) * (np.arange(30) != 7)


@dataclass(frozen=True)
class Pairs(Prior):
    """The lasso on pairs of neighbours: curved on its active set, and not separable."""

    loc: Any
    scale: Any

    def _lengths(self, coef):
        squares = jnp.sum((coef - self.loc).reshape(-1, 2) ** 2, 1).repeat(2)
        return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    def neg_log_density(self, coef):
        return jnp.sum(self._lengths(coef) / self.scale / 2 + jnp.log(self.scale))

    def prox(self, params, step_size):
        threshold = step_size / self.scale
        kept = 1 - threshold / jnp.maximum(self._lengths(params), threshold)
        return self.loc + kept * (params - self.loc)


@dataclass(frozen=True)
class Box(jm.Laplace):
    """Uniform on `loc ± width`. Its parent's solvers know nothing of this field."""

    width: Any = 1.0
    _separable = True

    def neg_log_density(self, coef):
        inside = (coef >= self.loc - self.width) & (coef <= self.loc + self.width)
        return jnp.sum(jnp.where(inside, jnp.log(2 * self.width), jnp.inf))

    def prox(self, params, step_size):
        return jnp.clip(params, self.loc - self.width, self.loc + self.width)


BASIS = np.linalg.qr(np.random.default_rng(1).normal(size=(6, 6)))[0]


@dataclass(frozen=True)
class Rotated(Prior):
    """The lasso in another basis, which is orthogonal only to float32's rounding."""

    scale: Any

    def neg_log_density(self, coef):
        return jnp.sum(jnp.abs(jnp.float32(BASIS) @ coef) / self.scale)

    def prox(self, params, step_size):
        turned, cut = jnp.float32(BASIS) @ params, step_size / self.scale
        return (turned - jnp.clip(turned, -cut, cut)) @ jnp.float32(BASIS)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_a_prox_with_float32_constants_is_valid_and_their_rounding_is_counted():
    rng = np.random.default_rng(2)
    spectra = np.geomspace(1, [1, 3, 1e3], 6).T
    X = np.float32(rng.normal(size=(3, 30, 6)) * spectra[:, None] @ BASIS)
    y = np.float32(rng.normal(size=(3, 30)))
    fit, exact = jm.fit(X, y, Rotated(1e6)), np.linalg.pinv(np.float64(X)) @ y[..., None]
    errors = norm(fit.coef - exact[..., 0], axis=1) / norm(exact, axis=(1, 2))
    assert fit.converged.tolist() == [True, True, False]
    assert errors[:2].max() < 1e-4 < errors[2] < 1


def fit_pairs(X=X, y=y, weights=WEIGHTS, noise=0.8, loc=0.05, scale=0.04, **options):
    model = {"noise_scale": noise, "sample_weight": weights, "fit_intercept": True}
    return jm.fit(X, y, Pairs(loc, scale), **model, **options)


def test_the_fit_meets_the_optimality_conditions(dtype):
    fit = fit_pairs(dtype(X), dtype(y))
    assert fit.converged.all() and fit.coef.dtype == dtype
    forces = WEIGHTS * (y - np.float64(fit.predict(X))) / 0.8**2
    descent = np.einsum("bn,bnp->bp", forces, X - X.mean(1, keepdims=True)).reshape(-1, 2) * 0.04
    offset = np.float64(fit.coef - dtype(0.05)).reshape(-1, 2)
    active, tolerance = offset.any(1), 1e4 * np.finfo(dtype).eps
    assert 0 < active.sum() < len(active)
    assert_allclose(
        descent[active].T, offset[active].T / norm(offset[active], axis=1), 0, tolerance
    )
    assert (norm(descent[~active], axis=1) < 1).all()
    assert_allclose(forces.sum(1), 0, atol=tolerance)


def test_a_subclass_with_its_own_prox_is_not_fitted_as_its_parent():
    units = np.geomspace(1e-3, 1e3, 6)
    fit = jm.fit(np.float32(X * units), np.float32(y), Box(width=0.5 / units))
    assert fit.converged.all()
    for k in range(4):
        expected = lsq_linear(X[k], y[k], (-0.5, 0.5), method="bvls").x
        assert_allclose(fit.coef[k] * units, expected, atol=1e-4)
    with pytest.raises(TypeError, match="Box prior has no scale to vary"):
        jm.path(X, y, Box())
    with pytest.raises(ValueError, match="For a Box prior, method must be"):
        jm.fit(X, y, Box(), method="kernel")


def test_a_subclass_that_changes_no_mathematics_is():
    @dataclass(frozen=True)
    class Named(jm.Laplace):
        name: str = "weak"

    assert (jm.fit(X, y, Named(scale=0.1)).coef == jm.fit(X, y, jm.Laplace(scale=0.1)).coef).all()


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_each_dataset_has_its_own_status():
    spoilt, scale = X.copy(), np.array([[0.04], [-1], [0.04], [1e19]])
    spoilt[0, 7], spoilt[2, 3], spoilt[3, :, 1] = np.nan, np.nan, X[3, :, 0]
    fit = fit_pairs(spoilt, scale=scale)
    assert fit.status.tolist() == [0, *[jm.Status.INVALID_INPUT] * 2, jm.Status.ILL_CONDITIONED]
    assert_allclose(fit.coef[0], fit_pairs(scale=np.full((4, 1), 0.04)).coef[0], atol=1e-6)
    short = fit_pairs(max_steps=2)
    assert (short.status == jm.Status.MAX_STEPS).all() and (short.num_steps == 2).all()
    gradient = jax.grad(lambda X: fit_pairs(X, scale=scale[[0, 1, 2, 0]]).coef[0].sum())(spoilt)
    assert np.isfinite(gradient[:3]).all()


@pytest.mark.slow
def test_first_and_second_derivatives_match_differences(x64):
    point = (X, y, WEIGHTS, np.array(0.8), np.full(6, 0.05), np.array(0.04))
    change = [x * np.random.default_rng(1).normal(size=x.shape) for x in point]

    def loss(t):
        fit = fit_pairs(*(x + t * d for x, d in zip(point, change, strict=True)))
        return jnp.sum(jnp.sin(fit.coef)) + jnp.sum(fit.intercept**2)

    both, step = jax.jit(jax.value_and_grad(loss)), 1e-6
    differences = (np.array(both(step)) - np.array(both(-step))) / (2 * step)
    assert_allclose([both(0.0)[1], jax.jit(jax.hessian(loss))(0.0)], differences, rtol=1e-6)
