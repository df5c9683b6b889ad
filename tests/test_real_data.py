"""Published answers, and scikit-learn's, on real data."""

import json

import numpy as np
import pytest
from calls import fit_case
from cases import Case, data_file, gasoline_case
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_right
from scipy import linalg
from sklearn import datasets, linear_model
from statsmodels.datasets import longley
from statsmodels.regression.tests.results.results_regression import Longley

import jaxmap as jm

NIST_SETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST_SETS += [f"Wampler{number}" for number in range(1, 6)]
CERTIFIED_DIGITS = 15


@pytest.mark.parametrize("column", ["ls", "ridge", "lasso"])
def test_prostate_table(column):
    """Table 3.3 of Hastie, Tibshirani and Friedman, The Elements of Statistical Learning."""
    book = json.loads(data_file("prostate_esl_table3_3.json").read_text())
    table = np.loadtxt(data_file("prostate.tsv"), skiprows=1)
    X, y, train = table[:, 1:9], table[:, 9], table[:, 10] == 1
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    offset = y[train].mean() if column == "ridge" else 0.0
    prior = {
        "ls": jm.Gaussian(scale=np.inf),
        "ridge": jm.Gaussian(scale=book["recipe"]["ridge"]["lambda"] ** -0.5),
        "lasso": jm.Laplace(scale=1 / (book["recipe"]["lasso"]["lambda"] * X[train].std(0))),
    }[column]
    fit = jm.fit(X, y - offset, prior, sample_weight=train, fit_intercept=column != "ridge")
    assert_allclose([fit.intercept + offset, *fit.coef], book["coef"][column], atol=1e-3)
    test_error = np.mean((fit.predict(X[~train]) + offset - y[~train]) ** 2)
    assert_allclose(test_error, book["test_error"][column], atol=1e-3)


@pytest.mark.parametrize("name", ["Ridge", "Lasso", "ElasticNet"])
def test_diabetes_agrees_with_scikit_learn(name, x64):
    X, y = datasets.load_diabetes(return_X_y=True)
    alphas, noise, n = np.array([[1e-3], [1e-2], [0.1], [1.0]]), 50.0, len(y)
    prior = {
        "Ridge": jm.Gaussian(scale=noise / np.sqrt(alphas)),
        "Lasso": jm.Laplace(scale=noise**2 / (n * alphas)),
        "ElasticNet": jm.ElasticNet(
            laplace_scale=noise**2 / (n * alphas / 2),
            gaussian_scale=noise / np.sqrt(n * alphas / 2),
        ),
    }[name]
    fit = jm.fit(X, y, prior, noise_scale=noise, fit_intercept=True)
    for index, alpha in enumerate(alphas[:, 0]):
        model = getattr(linear_model, name)(alpha, tol=1e-14, max_iter=10**6).fit(X, y)
        assert_allclose(fit.coef[index], model.coef_, atol=1e-6 * np.abs(model.coef_).max())
        assert_array_equal(fit.coef[index] == 0, model.coef_ == 0)
        assert_allclose(fit.intercept[index], model.intercept_, rtol=1e-10)


@pytest.mark.parametrize("kind", ["laplace", "positive", "elastic"])
def test_almost_parallel_spectra_at_default_settings(kind, dtype):
    case = gasoline_case(kind, [0.1, 0.03, 0.01, 0.003, 0.001])
    assert_right(case, fit_case(case, dtype))


def nist_problem(name):
    """X, y and the certified coefficients. Only sets that no package ships need the data file."""
    if name == "Longley":
        data = longley.load_pandas()
        X = np.c_[np.ones(len(data.exog)), data.exog]
        return X, data.endog.to_numpy(), np.roll(Longley().params, 1)  # its constant comes last
    if name in ("Wampler1", "Wampler2"):  # polynomials with no noise
        X, coef = np.arange(21.0)[:, None] ** np.arange(6), 10.0 ** -np.arange(6)
        coef = np.ones(6) if name == "Wampler1" else coef
        return X, np.round(X @ coef, 5), coef
    problem = json.loads(data_file("nist.json").read_text())[name]
    x, y, certified, powers = (np.array(problem[key]) for key in ("x", "y", "coef", "powers"))
    return x**powers, y, certified


def correct_digits(coef, certified):
    error = np.max(np.abs(np.asarray(coef) / certified - 1))
    return -np.log10(max(error, 10.0**-CERTIFIED_DIGITS))


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("name", NIST_SETS)
def test_nist_is_within_a_digit_of_scipy(name, x64):
    X, y, certified = nist_problem(name)
    q, r = linalg.qr(X, mode="economic")
    peers = linalg.lstsq(X, y)[0], linalg.solve_triangular(r, q.T @ y)
    fit = fit_case(Case("gaussian", X, y, scale=np.inf, fit_intercept=False), np.float64)
    best = max(correct_digits(coef, certified) for coef in peers)
    assert correct_digits(fit.coef, certified) >= best - 1
    assert fit.converged
