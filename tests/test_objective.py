"""The negative log posterior against SciPy's densities, and its gradient three ways."""

import jax
import numpy as np
import pytest
import reference
from calls import by_dtype, prior_of, strict_promotion
from cases import ALL_KINDS, SPARSE_KINDS, N, P, broadcast_case, random_case, take_rows
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxmap as jm

INTERCEPT = 1.5


def evaluate(function, case, coef, dtype=np.float64):
    arrays = case.astype(dtype).arrays
    model = {name: arrays[name] for name in ("noise_scale", "sample_weight")}
    prior = prior_of(case.kind, arrays)
    with strict_promotion():
        return function(coef, arrays["X"], arrays["y"], prior, intercept=INTERCEPT, **model)


def log_likelihood(case, coef):
    spread = case.noise_scale / np.sqrt(case.sample_weight)
    return stats.norm.logpdf(case.y, case.X @ coef + INTERCEPT, spread).sum()


def log_prior(case, coef):
    if case.matrix is not None:
        cov = case.matrix if case.kind == "cov" else np.linalg.inv(case.matrix)
        return stats.multivariate_normal.logpdf(coef, case.loc, cov)
    if case.kind == "elastic":

        def exponent(x, b, s):
            return -np.abs(x) / b - (x / s) ** 2 / 2

        def mass(b, s):
            return 2 * integrate.quad(lambda x: np.exp(exponent(x, b, s)), 0, 40 * min(b, s))[0]

        scales = case.scale, case.gaussian_scale
        return (exponent(coef - case.loc, *scales) - np.log(np.vectorize(mass)(*scales))).sum()
    family = {"gaussian": stats.norm, "laplace": stats.laplace, "positive": stats.expon}[case.kind]
    return family.logpdf(coef, case.loc, case.scale).sum()


def point_off_the_kinks(case):
    signs = 1 if case.kind == "positive" else np.resize([1, -1], P)
    return case.loc + signs * np.linspace(0.1, 1, P)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_value_has_every_constant(kind, dtype):
    case = random_case(kind)
    coef = point_off_the_kinks(case)
    value = evaluate(jm.neg_log_posterior, case, coef.astype(dtype), dtype)
    assert value.dtype == dtype
    expected = -log_likelihood(case, coef) - log_prior(case, coef)
    assert_allclose(value, expected, rtol=by_dtype(dtype, 1e-5, 1e-11))


@pytest.mark.parametrize("ratio", [1e-4, 0.1, 1, 4, 4.5, 30, 1e4])
def test_elastic_net_constant_holds_at_any_ratio_of_its_scales(ratio, x64):
    case = random_case("elastic").but(scale=np.ones(P), gaussian_scale=np.full(P, float(ratio)))
    expected = -log_likelihood(case, case.loc) - log_prior(case, case.loc)
    assert_allclose(evaluate(jm.neg_log_posterior, case, case.loc), expected, rtol=1e-11)


@pytest.mark.parametrize("kind", ["gaussian", *SPARSE_KINDS])
def test_flat_and_pinned_coefficients_add_no_constant(kind, x64):
    case = random_case(kind).with_scales([np.inf] * 3 + [0] * 3)
    coef = case.loc + np.array([1, 2, 3, 0, 0, 0])
    assert_allclose(evaluate(jm.neg_log_posterior, case, coef), -log_likelihood(case, coef), 1e-12)
    assert evaluate(jm.neg_log_posterior, case, coef + 0.1) == np.inf


def test_below_loc_is_off_the_support_of_a_positive_prior(x64):
    case = random_case("positive")
    assert evaluate(jm.neg_log_posterior, case, case.loc - 1e-9 * np.eye(P)[2]) == np.inf


@pytest.mark.parametrize("kind", ["cov", "precision"])
def test_singular_matrices_count_by_their_pseudo_determinant(kind, x64):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(P, P)))[0]
    values, offsets = np.array([0.5, 2.0, 3.0]), np.array([0.3, -1.0, 0.7])
    case = random_case(kind).but(matrix=axes[:, :3] * values @ axes[:, :3].T)
    density = stats.norm.logpdf(offsets, 0, values ** (0.5 if kind == "cov" else -0.5)).sum()
    inside = case.loc + axes[:, :3] @ offsets
    value = evaluate(jm.neg_log_posterior, case, inside)
    assert_allclose(value, -log_likelihood(case, inside) - density, rtol=1e-11)
    # A null direction is forbidden by a covariance, and free under a precision.
    outside = inside + axes[:, 4]
    expected = np.inf if kind == "cov" else -log_likelihood(case, outside) - density
    assert_allclose(evaluate(jm.neg_log_posterior, case, outside), expected, rtol=1e-11)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_autodiff_formula_and_finite_differences_agree(kind, x64):
    case = random_case(kind)
    coef, step = point_off_the_kinks(case), 1e-4

    def value(w):
        return evaluate(jm.neg_log_posterior, case, w)

    formula = evaluate(jm.neg_log_posterior_grad, case, coef)
    differences = [(value(coef + d) - value(coef - d)) / (2 * step) for d in step * np.eye(P)]
    assert_allclose(jax.grad(value)(coef), formula, rtol=1e-11)
    assert_allclose(differences, formula, rtol=1e-7)


@pytest.mark.parametrize("kind", SPARSE_KINDS)
def test_the_prior_has_no_slope_at_the_kink(kind, x64):
    case = random_case(kind)
    residual = case.y - case.X @ case.loc - INTERCEPT
    expected = -case.X.T @ (case.sample_weight * residual) / case.noise_scale**2
    automatic = jax.grad(lambda w: evaluate(jm.neg_log_posterior, case, w))(case.loc)
    assert_allclose(automatic, expected, rtol=1e-11)
    assert_allclose(evaluate(jm.neg_log_posterior_grad, case, case.loc), expected, rtol=1e-11)


@pytest.mark.parametrize("kind", ["gaussian", "cov", "laplace"])
def test_check_gradient_is_at_rounding_level_even_at_the_optimum(kind, dtype):
    case = random_case(kind)
    points = np.stack([point_off_the_kinks(case), reference.solve(case).coef, case.loc])
    distance = evaluate(jm.check_gradient, case, points.astype(dtype), dtype)
    assert distance.shape == (3,)
    assert distance.min() >= 0 and distance.max() < 100 * np.finfo(dtype).eps


def test_check_gradient_finds_a_wrong_formula(x64):
    class Miswritten(jm.Gaussian):
        def _form(self):
            return super()._form()

        def _gradient(self, coef):
            gradient, size = super()._gradient(coef)
            return 1.25 * gradient, size

    # With no data the prior's term is all there is, so the distance is its relative error.
    distance = jm.check_gradient(np.ones(P), np.zeros((N, P)), np.zeros(N), Miswritten(scale=2.0))
    assert_allclose(distance, 0.25)


@pytest.mark.parametrize("function", [jm.neg_log_posterior, jm.neg_log_posterior_grad])
def test_absent_rows_reach_neither_value_nor_gradient(function, x64):
    case = random_case("gaussian")
    holed = case.with_entry("sample_weight", slice(5), 0).with_entry("X", slice(3), np.nan)
    holed = holed.with_entry("y", slice(2, 5), np.inf)
    expected = evaluate(function, take_rows(case, slice(5, N)), case.loc)
    assert_allclose(evaluate(function, holed, case.loc), expected, rtol=1e-12)
    assert np.isfinite(jax.grad(lambda w: evaluate(function, holed, w).sum())(case.loc)).all()


def test_batches_broadcast(x64):
    case = broadcast_case("laplace", {"y": (2, 1), "noise_scale": (3,), "scale": (2, 3)})
    coef = point_off_the_kinks(case)
    members = [case.member(index) for index in np.ndindex(2, 3)]
    expected = [-log_likelihood(one, coef) - log_prior(one, coef) for one in members]
    assert_allclose(evaluate(jm.neg_log_posterior, case, coef), np.reshape(expected, (2, 3)), 1e-12)
    assert evaluate(jm.neg_log_posterior_grad, case, coef).shape == (2, 3, P)
