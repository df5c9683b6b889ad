"""The reference answers are right, and the assertions built on them can fail."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from cases import ALL_KINDS, GAUSSIAN_KINDS, Case, gasoline_case, random_case
from numpy.testing import assert_allclose
from sklearn import linear_model


def as_fit(coef, intercept, status=0):
    return SimpleNamespace(coef=coef, intercept=intercept, status=status)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("shape", [(40, 6), (8, 20), (5, 60)])
@pytest.mark.parametrize("kind", ["gaussian", "laplace", "positive", "elastic"])
def test_agrees_with_scikit_learn(kind, shape, fit_intercept):
    case = random_case(kind, 0, *shape, fit_intercept=fit_intercept).with_scales(0.7)
    l1, l2 = case.noise_scale**2 / 0.7, (case.noise_scale / 0.7) ** 2
    if kind == "gaussian":
        model = linear_model.Ridge(l2, fit_intercept=fit_intercept)
    else:
        total = l1 + l2 * (kind == "elastic")
        model = linear_model.ElasticNet(
            total / case.sample_weight.sum(),
            l1_ratio=l1 / total,
            positive=kind == "positive",
            fit_intercept=fit_intercept,
            tol=1e-13,
            max_iter=10**6,
        )
    model.fit(case.X, case.y - case.X @ case.loc, case.sample_weight)
    answer = reference.solve(case)
    assert_allclose(answer.coef, case.loc + model.coef_, atol=1e-8)
    assert_allclose(answer.intercept, model.intercept_, atol=1e-8)


@pytest.mark.parametrize("kind", ["cov", "precision"])
def test_matrix_priors_agree_with_the_textbook_formula(kind):
    case = random_case(kind, fit_intercept=False)
    precision = np.linalg.inv(case.matrix) if kind == "cov" else case.matrix
    weighted = case.X.T * case.sample_weight / case.noise_scale**2
    side = weighted @ case.y + precision @ case.loc
    expected = np.linalg.solve(weighted @ case.X + precision, side)
    assert_allclose(reference.solve(case).coef, expected, rtol=1e-11)


@pytest.mark.parametrize("kind", ["gaussian", "laplace", "elastic"])
def test_flat_and_pinned_coefficients_are_least_squares_on_the_flat_ones(kind):
    case = random_case(kind).with_scales([np.inf] * 4 + [0, 0])
    side = case.y - case.X[:, 4:] @ case.loc[4:]
    model = linear_model.LinearRegression().fit(case.X[:, :4], side, case.sample_weight)
    assert_allclose(reference.solve(case).coef, [*model.coef_, *case.loc[4:]], rtol=1e-11)


def test_agrees_with_least_angle_regression_on_almost_parallel_columns():
    case = gasoline_case("laplace", [1e-3]).member(0)
    model = linear_model.LassoLars(1 / (len(case.y) * case.scale[0])).fit(case.X, case.y)
    assert_allclose(reference.solve(case).coef, model.coef_, atol=1e-6)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_assertions_accept_the_answer_and_reject_near_misses(kind, dtype):
    case = random_case(kind)
    coef, intercept = reference.solve(case.astype(dtype))
    coef = coef.astype(dtype)
    reference.assert_right(case, as_fit(coef, intercept))
    error = {np.float32: 3e-4, np.float64: 3e-11}[dtype]
    if kind not in GAUSSIAN_KINDS:
        error = {np.float32: 1e-2, np.float64: 1e-5}[dtype]
    wrong = np.where(coef == case.loc.astype(dtype), coef, coef * (1 + error))
    for miss, complaint in [
        (as_fit(wrong, reference.best_intercept(case, wrong)), "error is|objective is"),
        (as_fit(coef, intercept + 0.01), "intercept"),
        (as_fit(coef, intercept, status=2), "not CONVERGED"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            reference.assert_right(case, miss)


def test_assertions_reject_a_zero_that_is_one_bit_off():
    case = Case("laplace", np.eye(2), np.array([3.0, 1.1]), loc=1.0, scale=1.0, fit_intercept=False)
    with pytest.raises(AssertionError, match="zeros are not exact"):
        reference.assert_right(case, as_fit(np.array([2.0, np.nextafter(1, 2)]), 0.0))


def test_a_wrong_answer_is_honest_only_when_flagged():
    case = random_case("gaussian")
    coef = reference.solve(case).coef * 1.02
    reference.assert_honest(case, as_fit(coef, 0.0, status=2))
    with pytest.raises(AssertionError, match="error is"):
        reference.assert_honest(case, as_fit(coef, 0.0))
