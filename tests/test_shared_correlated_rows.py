"""Many ρ on one X, with weights and without, against dense whitening."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from calls import by_dtype, strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")

N, P = 30, 4
RHO = np.float32([0, -0.999, 0.999, *np.linspace(-0.95, 0.95, 13)])
FLAT, UNKNOWN = jm.Gaussian(scale=np.inf), jm.UnknownNoise()
rng = np.random.default_rng(0)
X = np.float32(np.round(64 * rng.normal(size=(N, P))) / 64)
Y = np.float32(X @ [1, 0, -0.3, 0] + 5 + rng.normal(size=(len(RHO), N)))
CONTRASTS = np.float32([[1, -1, 0, 0], [0, 0.5, 0.5, 1]])
either_way = pytest.mark.parametrize("weights", [None, np.ones(N, "f4")], ids=["none", "ones"])


def correlations(rho):
    return linalg.toeplitz(float(rho) ** np.arange(N))


def least_squares(X, y, weights=None, rho=RHO):
    model = {"sample_weight": weights, "fit_intercept": True, "autocorrelation": rho}
    with strict_promotion():
        return jm.posterior(X, y, FLAT, noise_scale=UNKNOWN, **model)


def test_it_is_generalised_least_squares(dtype):
    belief = least_squares(dtype(X + 100), dtype(Y))
    t, f = belief.t_test(CONTRASTS), belief.f_test(CONTRASTS)
    found = belief.intercept, belief.mean, belief.intercept_std, belief.std, belief.noise_scale
    found = np.column_stack([*found, belief.dof, belief.num_rows, t.statistic, f.statistic])
    design, padded = sm.add_constant(np.float64(X) + 100), np.pad(CONTRASTS, ((0, 0), (1, 0)))
    for row, y, rho in zip(found, np.float64(Y), RHO, strict=True):
        fit = sm.GLS(y, design, correlations(rho)).fit()
        tests = *fit.t_test(padded).tvalue, fit.f_test(padded).fvalue
        expected = *fit.params, *fit.bse, fit.scale**0.5, fit.df_resid, N, *tests
        assert_allclose(row, expected, rtol=by_dtype(dtype, 1e-4, 1e-8))


def test_the_evidence_of_each_design_and_noise():
    designs, noise = np.stack([X, X[::-1] ** 2]), np.linspace(0.5, 3, len(RHO), dtype="f4")
    prior = jm.Gaussian(0.5, 2.0)
    belief = jm.posterior(designs[:, None], Y, prior, noise_scale=noise, autocorrelation=RHO)
    for (d, k), found in np.ndenumerate(belief.log_evidence):
        design = np.float64(designs[d])
        cov = 4 * design @ design.T + noise[k] ** 2 * correlations(RHO[k])
        expected = stats.multivariate_normal(design.sum(1) / 2, cov).logpdf(Y[k])
        assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_a_lasso_meets_its_optimality_conditions(method):
    fit = jm.fit(
        X, Y, jm.Laplace(scale=0.1), fit_intercept=True, autocorrelation=RHO, method=method
    )
    assert (fit.coef == 0).any() and fit.converged.all()
    for coef, residual, rho in zip(fit.coef, Y - fit.predict(X), RHO, strict=True):
        pull = np.linalg.solve(correlations(rho), np.float64(residual))
        assert_allclose((pull @ X)[coef != 0], 10 * np.sign(coef[coef != 0]), rtol=1e-2)
        assert (np.abs(pull @ X) < 10.1).all() and abs(pull.sum()) < 1e-2


def test_bad_input_costs_no_other_dataset():
    y, rho, good = Y.copy(), RHO.copy(), least_squares(X, Y)
    y[0, 0], y[1, 7], rho[2:5] = np.inf, np.nan, (1, -2, np.nan)
    belief = least_squares(X, y, rho=rho)
    assert belief.status.tolist() == [3] * 5 + [0] * 11
    assert_array_equal(belief.mean[5:], good.mean[5:])
    assert_array_equal(np.isnan(belief.t_test(CONTRASTS).p_value).T, [belief.status == 3] * 2)
    assert (least_squares(np.where(X[9, 1] == X, np.inf, X), Y).status == 3).all()


@either_way
def test_dependent_columns_far_from_the_origin_stay_dependent(weights):
    design = np.c_[X[:, :3], X[:, 1] + X[:, 2]] + np.float32(1000)
    belief = least_squares(design, Y, weights)
    assert (belief.dof == N - P).all() and not belief.converged.any()
    expected = [
        sm.GLS(y, sm.add_constant(np.float64(X[:, :3])), correlations(rho)).fit().tvalues[1]
        for y, rho in zip(np.float64(Y), RHO, strict=True)
    ]
    assert_allclose(belief.t_test().statistic, np.outer(expected, [1] + [np.nan] * 3), rtol=1e-4)


@either_way
def test_the_rounding_of_a_perfect_fit_is_no_discovery(weights, dtype):
    y = np.float64(X[:, 0]) * np.linspace(1, 2, len(RHO))[:, None] + 1000 * np.pi
    belief = least_squares(dtype(X), dtype(y), weights)
    p_value = belief.t_test().p_value
    assert belief.converged.all()
    assert (p_value[:, 0] < 1e-20).all() and (p_value[:, 1:] > 0.5).all()


@either_way
def test_an_outlying_first_row_makes_no_fit_perfect(weights):
    design = np.r_[X[:1] * np.float32(6e6), X[1:]]
    y = np.float32(np.float64(design) @ [1, 0, -0.3, 0] + Y)
    expected = [
        sm.GLS(row, sm.add_constant(np.float64(design)), correlations(rho)).fit().tvalues[1:]
        for row, rho in zip(np.float64(y), RHO, strict=True)
    ]
    assert_allclose(least_squares(design, y, weights).t_test().statistic, expected, rtol=1e-3)


@pytest.mark.slow
def test_derivatives(x64):
    point = (np.float64(X), np.float64(Y), 0.9 * np.float64(RHO))
    change = [np.random.default_rng(1).normal(size=x.shape) / 10 for x in point]

    @jax.jit
    def loss(t):
        X, y, rho = (x + t * d for x, d in zip(point, change, strict=True))
        belief = least_squares(X, y, rho=rho)
        return jnp.sum(belief.log_evidence + belief.intercept + belief.t_test(CONTRASTS[0]).effect)

    assert_allclose(jax.grad(loss)(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("prior", [jm.Gaussian(), jm.Laplace()], ids=["ridge", "lasso"])
def test_paths_and_searches_are_those_of_whitened_rows(prior, x64):
    rng, rho, scales = np.random.default_rng(0), 0.6, np.geomspace(0.01, 3, 7)
    X = rng.normal(size=(40, 3))
    y = X[:, 0] / 2 + rng.normal(size=(4, 40))
    lags = np.abs(np.arange(40) - np.arange(40)[:, None])
    whiten = np.linalg.inv(np.linalg.cholesky(rho**lags))
    for search in (jm.path, jm.tune):
        found = search(X, y, prior, scales=scales, autocorrelation=rho).fit
        wanted = search(whiten @ X, y @ whiten.T, prior, scales=scales).fit
        np.testing.assert_allclose(found.coef, wanted.coef, atol=1e-8)
