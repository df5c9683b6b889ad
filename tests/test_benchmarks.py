"""The benchmark's figures mean something only if its scorer tells right from wrong."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge

from benchmarks.scoring import lasso_suspects, reference
from benchmarks.workloads import CARD_SHARE, WORKLOADS, Problem

GAUSSIAN = [name for name, workload in WORKLOADS.items() if workload.prior == "gaussian"]
LAPLACE = ["lasso-small", "lasso-hard", "lasso-shared-wide"]


def small(name):
    workload = WORKLOADS[name]
    return replace(workload, datasets=6, targets=min(workload.targets, 3)).generate()


def sklearn_answer(problem):
    answers = []
    for X, y, scale, weight in problem.convert(lambda array: array.astype(np.float64)).each():
        model = Ridge(scale**-2, fit_intercept=False)
        if problem.prior == "laplace":
            model = Lasso(1 / (scale * len(y)), fit_intercept=False, tol=1e-12, max_iter=10**6)
        answers.append(model.fit(X.copy(), y.copy(), sample_weight=weight).coef_)
    return np.array(answers, np.float32)


@pytest.mark.parametrize("name", GAUSSIAN + LAPLACE)
def test_an_independent_answer_rounded_to_float32_passes(name):
    problem = small(name)
    score = reference(problem).score(sklearn_answer(problem))
    assert score.passed
    assert score.error.min() > -1e-12  # nothing beats the reference minimum


@pytest.mark.parametrize("name", ["gauss-small", "lasso-hard"])
@pytest.mark.parametrize("factor", [1.02, 0.0, np.nan])
def test_one_wrong_dataset_fails_alone(name, factor):
    truth = reference(small(name))
    coef = truth.coef.copy()
    coef[2] *= factor
    score = truth.score(coef)
    assert not score.passed
    assert np.flatnonzero(~score.right).tolist() == [2]


@pytest.mark.parametrize("name", LAPLACE)
def test_the_screen_finds_the_wrong_datasets(name):
    problem = small(name)
    coef = reference(problem).coef
    coef[1] *= 1.01
    coef[4] = np.nan
    assert set(lasso_suspects(problem, coef, 2)) == {1, 4}


def test_the_gaussian_limit_is_sharp():
    truth = reference(small("gauss-medium"))
    assert truth.score(truth.coef * (1 + 0.9e-4)).passed
    assert not truth.score(truth.coef * (1 + 1.1e-4)).right.any()


@pytest.mark.parametrize(
    ("condition", "residual", "limit"),
    [(1e2, 0, 1e-4), (5e3, 0, 2e-3), (1e5, 0, 1e-2), (1e2, 1, 1e-2)],
)
def test_the_gaussian_limit_follows_conditioning_and_residual(condition, residual, limit):
    X = np.array([[1, 1], [1 / condition, -1 / condition], [0, 0]])
    y = X @ [1, 2] + [0, 0, residual]
    truth = reference(Problem("gaussian", "separate", X, y, np.array(np.inf)))
    assert truth.condition == pytest.approx(condition)
    assert truth.limit == limit


def test_a_zero_that_is_only_nearly_zero_fails():
    truth = reference(small("lasso-small"))
    score = truth.score(truth.coef + 1e-20)
    assert (score.error < score.limit).all()
    assert not score.passed


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_batch_grows_with_the_card_and_fits_on_it(name):
    workload, card = WORKLOADS[name], 60 * 2**30
    copies = workload.copies_to_fill(card)
    one = replace(workload, datasets=workload.targets).generate()
    varying_bytes = sum(a.nbytes for a in one.arrays if a is not None and a.shape[:1] == (1,))
    assert 0 < copies * workload.datasets / workload.targets * varying_bytes <= CARD_SHARE * card
    assert workload.copies_to_fill(4 * card) >= 4 * copies
    assert workload.copies_to_fill(0) == 1


@pytest.mark.parametrize("name", ["gauss-masked", "gauss-scales", "gauss-one-y", "gauss-tasks"])
def test_repeating_and_sampling_keep_each_dataset(name):
    problem = small(name)
    first = problem.batch_shape[0]
    second_copy = problem.repeat(2).convert(np.asarray).take(np.arange(first, 2 * first))
    np.testing.assert_equal(second_copy.arrays, problem.arrays)
