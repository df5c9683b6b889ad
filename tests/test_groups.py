"""The group lasso, beside skglm and its optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skglm
from calls import by_dtype
from scipy import integrate
from scipy.special import expit

import jaxmap as jm

GROUPS = np.array([0, 1, 2, 0, 3, 1, 1, 2, 1])
MEMBERS = [np.flatnonzero(g == GROUPS) for g in range(4)]
methods = pytest.mark.parametrize("method", ["auto", "jax"])


def data(count, n, dtype=np.float64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, n, 9)) + rng.normal(size=(count, n, 1))
    coef = rng.normal(size=(count, 9, 1)) * (GROUPS % 2)[:, None]
    return X.astype(dtype), ((X @ coef)[..., 0] + rng.normal(size=(count, n))).astype(dtype)


def assert_optimal(descent, offset, scales, bound):
    for members, scale in zip(MEMBERS, scales, strict=True):
        if length := np.linalg.norm(offset[members]):
            np.testing.assert_allclose(descent[members], offset[members] / length / scale, 0, bound)
        else:
            assert scale * (np.linalg.norm(descent[members]) - bound) <= 1


@pytest.mark.slow
def test_coefficients_and_zeros_agree_with_skglm():
    X, y = data(8, 31)
    weights = np.array([1, 2, 1.5, 0.5])
    model = skglm.GroupLasso([x.tolist() for x in MEMBERS], 8 / 31, weights, tol=1e-10)
    fit = jm.fit(X, y, jm.GroupLaplace(GROUPS, scale=1 / (8 * weights)), fit_intercept=True)
    assert fit.converged.all() and 0.2 < np.mean(fit.coef == 0) < 0.8
    for k in range(8):
        model.fit(X[k], y[k])
        np.testing.assert_allclose(fit.coef[k], model.coef_, atol=2e-5)
        np.testing.assert_allclose(fit.intercept[k], model.intercept_, atol=2e-5)
        np.testing.assert_array_equal(fit.coef[k] == 0, model.coef_ == 0)


@methods
@pytest.mark.parametrize("n", [7, 31], ids=["wide", "tall"])
def test_optimality_with_weights_a_loc_and_flat_and_pinned_groups(n, method, dtype):
    X, y = data(8, n, dtype)
    weights, loc = np.arange(n) % 5 / 2, dtype(np.linspace(-0.2, 0.2, 9))
    scales = np.tile([[0.2, 0.5, 0.05, 1], [0.3, 0.1, 0, np.inf]], (4, 1))
    prior = jm.GroupLaplace(GROUPS, loc, scales)
    fit = jm.fit(X, y, prior, sample_weight=weights, noise_scale=2.0, method=method)
    assert fit.converged.all() and (fit.coef == loc)[1::2, MEMBERS[2]].all()
    for k, coef in enumerate(np.float64(fit.coef)):
        descent = (weights * (y[k] - X[k] @ coef) / 4) @ X[k]
        assert_optimal(descent, coef - loc, scales[k], by_dtype(dtype, 1e-3, 1e-7))


@methods
def test_groups_of_one_are_the_lasso_and_bad_input_spoils_one_dataset(method):
    X, y = data(8, 31, np.float32)
    scales = np.full((8, 9), 0.2)
    expected = jm.fit(X, y, jm.Laplace(scale=scales))
    y[1, 3], scales[2, 0], X[3, 0, 0] = np.nan, -1, np.inf
    with pytest.warns(jm.ConvergenceWarning):
        fit = jm.fit(X, y, jm.GroupLaplace(range(9), scale=scales), method=method)
    assert fit.status.tolist() == [0, 3, 3, 3, 0, 0, 0, 0]
    np.testing.assert_allclose(fit.coef[4:], expected.coef[4:], atol=1e-4)


def test_derivatives_count_the_curvature_of_the_norm(x64):
    (X,), (y,) = data(1, 31)
    point, rng = (X, y, np.zeros(9), np.full(4, 0.1)), np.random.default_rng(1)
    changes = [rng.normal(size=x.shape) for x in point]

    def fit_at(steps):
        X, y, loc, scale = (x + t * dx for x, t, dx in zip(point, steps, changes, strict=True))
        return jm.fit(X, y, jm.GroupLaplace(GROUPS, loc, scale), fit_intercept=True)

    def loss(steps):
        fit = fit_at(steps)
        return jnp.sin(fit.coef * np.arange(1, 10)).sum() + fit.intercept**2

    assert 0 < np.mean(fit_at(np.zeros(4)).coef == 0) < 1
    gradient, steps = jax.jit(jax.grad(loss)), 1e-6 * np.eye(4)
    slopes = [(loss(h) - loss(-h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradient(np.zeros(4)), slopes, rtol=1e-5)
    bends = [(gradient(h) - gradient(-h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(np.zeros(4)), bends, 1e-4, 1e-6)


def test_a_path_starts_at_zero_and_cross_validation_scores_its_fits():
    (X,), (y,) = data(1, 31, np.float32)
    prior, folds = jm.GroupLaplace(GROUPS), np.arange(31) % 3
    path = jm.path(X, y, prior)
    assert path.converged.all() and not path.fit.coef[0].any() and path.fit.coef[1].any()
    for scale, coef in zip(path.scales[::9], np.float64(path.fit.coef[::9]), strict=True):
        assert_optimal((y - X @ coef) @ X, coef, [scale] * 4, 5e-3)
    kept = np.arange(3)[:, None] != folds
    fits = jm.fit(
        X, y, jm.GroupLaplace(GROUPS, 0.0, path.scales[:, None, None]), sample_weight=kept
    )
    scores = np.sum((y - fits.predict(X)) ** 2 * ~kept, (1, 2)) / 31
    tuned = jm.tune(X, y, prior, folds=folds, noise_scale=1.0)
    np.testing.assert_allclose(tuned.score, scores.min(), rtol=1e-4)
    np.testing.assert_allclose(tuned.prior.scale, path.scales[scores.argmin()], rtol=1e-5)


def test_a_logistic_group_lasso_is_optimal():
    X, y = data(4, 31, np.float32)
    fit = jm.fit(X, y > 0, jm.GroupLaplace(GROUPS, scale=0.5), likelihood=jm.Bernoulli())
    assert fit.converged.all() and (fit.coef == 0).any()
    for k, coef in enumerate(np.float64(fit.coef)):
        assert_optimal(((y[k] > 0) - expit(X[k] @ coef)) @ X[k], coef, [0.5] * 4, 1e-3)


def test_the_density_integrates_to_one_and_the_prox_is_optimal(x64):
    density = jm.GroupLaplace([0, 0, 0], scale=0.7).neg_log_density
    mass = integrate.quad(lambda r: 4 * np.pi * r**2 * np.exp(-density(np.eye(3)[0] * r)), 0, 40)
    np.testing.assert_allclose(mass[0], 1, rtol=1e-8)
    scales, params = np.array([0.1, 1, np.inf, 0.5]), data(1, 1)[0][0, 0]
    found = np.asarray(jm.GroupLaplace(GROUPS, 0.1, scales).prox(params, 0.5))
    assert_optimal((params - found) / 0.5, found - 0.1, scales, 1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [0, 1]}, "9 labels"),
        ({"groups": GROUPS + 1}, "from 0 to G - 1"),
        ({"groups": list("abcabcabc")}, "Encode it"),
        ({"groups": GROUPS, "scale": np.ones(9)}, "There are 4 groups"),
    ],
)
def test_wrong_labels_and_scales_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(*data(1, 31), jm.GroupLaplace(**arguments))
