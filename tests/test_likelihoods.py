"""Robust, binary and count fits, against statsmodels, scikit-learn and SciPy on real data."""

import pickle

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from calls import strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import gammaln
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FLAT = jm.Gaussian(scale=np.inf)


def shipped(name, rows=None):
    data = getattr(sm.datasets, name).load_pandas()
    return (np.float64(np.float32(part[:rows])) for part in (data.exog, data.endog))


def glm_case(name):
    """X, y, jaxmap's likelihood, statsmodels' family, the weights and the offset."""
    if name == "binomial":
        X, counts = shipped("star98")
        shares = np.float32(counts[:, 0] / counts.sum(1))
        return X, shares, jm.Bernoulli(), sm.families.Binomial(), counts.sum(1), np.zeros(len(X))
    X, y = shipped("randhie", 3000)
    weights, offset = 1.0 + np.arange(len(y)) % 3, np.arange(len(y)) % 5 / 4
    if name == "poisson":
        return X, y, jm.Poisson(), sm.families.Poisson(), weights, offset
    return (
        X,
        y,
        jm.NegativeBinomial(1.25),
        sm.families.NegativeBinomial(alpha=1.25),
        weights,
        offset,
    )


@pytest.mark.parametrize("name", ["binomial", "poisson", "negative binomial"])
def test_the_posterior_is_statsmodels_glm(name, dtype):
    X, y, likelihood, family, weights, offset = glm_case(name)
    model = {"likelihood": likelihood, "offset": offset, "sample_weight": weights}
    with strict_promotion():
        belief = jm.posterior(dtype(X), dtype(y), FLAT, fit_intercept=True, **model)
        mean, std = belief.predictive(X[:5], noise=False, offset=offset[:5])
    design = sm.add_constant(X)
    exact = sm.GLM(np.float64(y), design, family, offset, freq_weights=weights).fit(
        method="newton", tol=1e-13
    )
    rtol = 1e-4 if dtype == np.float32 else 1e-8
    assert belief.converged and belief.dof == np.inf and belief.num_rows == len(y)
    assert_allclose(belief.t_test().statistic, exact.tvalues[1:], rtol, 10 * rtol)
    assert_allclose([belief.intercept_std, *belief.std], exact.bse, rtol)
    wanted = exact.get_prediction(design[:5], offset=offset[:5])
    assert_allclose([mean, std], [wanted.predicted_mean, wanted.se_mean], rtol)
    noisy = belief.predictive(X[:5], offset=offset[:5])[1]
    assert_allclose(noisy**2, std**2 + family.variance(np.float64(mean)), rtol)
    if name != "binomial":
        volume = np.linalg.slogdet(2 * np.pi * exact.cov_params())[1] / 2
        assert_allclose(belief.log_evidence, exact.llf + volume, rtol / 10)
    with pytest.raises(ValueError, match="update needs Gaussian noise"):
        belief.update(X, y)


@pytest.mark.parametrize("method", ["kernel", "jax"])
def test_huber_is_statsmodels_rlm_with_gaps(method, dtype):
    X, y = shipped("stackloss")
    weights = np.array(
        [np.ones(21), np.arange(21) % 4 > 0, 1.0 + np.arange(21) % 3, np.arange(21) > 4]
    )
    spoilt = np.where(weights > 0, y, np.nan)
    model = {"sample_weight": weights, "noise_scale": jm.UnknownNoise(), "fit_intercept": True}
    with strict_promotion():
        fit = jm.fit(dtype(X), dtype(spoilt), FLAT, likelihood=jm.Huber(), method=method, **model)
    assert fit.converged.all()
    for k, roots in enumerate(np.sqrt(weights)):
        rows = (np.c_[y, np.ones(21), X] * roots[:, None])[roots > 0]
        exact = sm.RLM(rows[:, 0], rows[:, 1:]).fit(conv="coefs", tol=1e-13, maxiter=999)
        found = [fit.noise_scale[k], fit.intercept[k], *fit.coef[k]]
        assert_allclose(
            found, [exact.scale, *exact.params], *[1e-4 if dtype == np.float32 else 1e-7] * 2
        )


@pytest.mark.parametrize("prior", [jm.Gaussian(scale=0.2), jm.ElasticNet(0.0, 0.3, 0.2)])
def test_with_an_unknown_noise_the_prior_is_in_its_units(prior):
    X, y = map(np.float32, shipped("stackloss"))
    model = {"likelihood": jm.Huber(), "fit_intercept": True}
    fit = jm.fit(X, np.stack([y, 1024 * y]), prior, noise_scale=jm.UnknownNoise(), **model)
    assert_allclose(fit.coef[1] / 1024, fit.coef[0], atol=1e-4)
    sigma = float(fit.noise_scale[0])
    assert_allclose(sigma, np.median(np.abs(y - fit.predict(X)[0])) / 0.67449, 1e-4)
    known = jm.fit(X, y, jax.tree.map(lambda x: x * sigma, prior), noise_scale=sigma, **model)
    assert_allclose(known.coef, fit.coef[0], atol=1e-4)
    assert_allclose(known.noise_scale, sigma)


def test_with_no_threshold_huber_is_gaussian_noise():
    X, y = map(np.float32, shipped("stackloss"))
    prior = jm.Gaussian(0.3, cov=0.5 ** np.abs(np.arange(3)[:, None] - np.arange(3)))
    model = {"noise_scale": 3.0, "fit_intercept": True, "offset": X[:, 1] ** 2 / 99}
    robust, plain = (
        jm.posterior(X, y, prior, likelihood=x, **model) for x in (jm.Huber(np.inf), None)
    )
    for name in ("mean", "intercept", "cov", "log_evidence", "noise_scale"):
        assert_allclose(getattr(robust, name), getattr(plain, name), 1e-4)
    assert_allclose(robust.predictive(X, offset=1.0), plain.predictive(X, offset=1.0), 1e-4)
    assert_allclose(plain.mean, jm.fit(X, y - model.pop("offset"), prior, **model).coef, 1e-4)


@pytest.fixture(scope="module")
def tumours():
    X, y = load_breast_cancer(return_X_y=True)
    return np.float32((X - X.mean(0)) / X.std(0)), y


@pytest.mark.parametrize("method", ["kernel", "jax"])
def test_the_logistic_lasso_is_scikit_learns(tumours, method):
    X, y = tumours
    fit = jm.fit(X, y, jm.Laplace(scale=0.2), likelihood=jm.Bernoulli(), method=method)
    exact = LogisticRegression(
        C=0.2, l1_ratio=1, solver="saga", fit_intercept=False, tol=1e-9, max_iter=10**5
    )
    exact.fit(np.float64(X), y)
    assert_array_equal(fit.coef == 0, exact.coef_[0] == 0)
    assert_allclose(fit.coef, exact.coef_[0], atol=1e-4)
    assert_allclose(fit.predict(X), exact.predict_proba(X)[:, 1], atol=1e-4)


def test_the_poisson_ridge_is_scikit_learns():
    X, y = shipped("randhie", 3000)
    fit = jm.fit(X, y, jm.Gaussian(scale=0.02), likelihood=jm.Poisson(), fit_intercept=True)
    exact = PoissonRegressor(alpha=0.02**-2 / len(y), solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_allclose(fit.coef, exact.coef_, atol=1e-5)
    assert_allclose(fit.predict(X, offset=np.log(2)), 2 * exact.predict(X), 1e-4)


def test_a_path_begins_at_loc_and_tuning_scores_the_held_out_deviance(tumours):
    X, y = tumours[0][:200, :8], tumours[1][:200]
    model = {"likelihood": jm.Bernoulli(), "fit_intercept": True}
    path = jm.path(X, y, jm.Laplace(), **model)
    assert path.converged.all() and not path.fit.coef[0].any() and path.fit.coef[1].any()
    labels, deviances = np.arange(200) % 4, 0
    for fold in range(4):
        fits = jm.path(X, y, jm.Laplace(), path.scales, sample_weight=labels != fold, **model)
        chances = np.float64(fits.predict(X[labels == fold]))
        deviances += -2 * stats.bernoulli.logpmf(y[labels == fold], chances).sum(1) / 200
    tuned = jm.tune(X, y, jm.Laplace(), folds=labels, **model)
    best = np.argmin(deviances)
    assert tuned.converged and not tuned.at_edge
    assert_allclose([tuned.score, tuned.prior.scale[0]], [deviances[best], path.scales[best]], 1e-3)
    assert_allclose(tuned.fit.coef, path.fit.coef[best], atol=1e-3)


def test_tuning_a_robust_ridge_ignores_outliers():
    rng = np.random.default_rng(0)
    X, truth = rng.normal(size=(60, 8)), rng.normal(size=8)
    y = X @ truth + 0.3 * rng.normal(size=60) + 1e4 * (np.arange(60) % 10 == 0)
    tuned = jm.tune(X, y, jm.Gaussian(), likelihood=jm.Huber())
    assert tuned.converged and 0.2 < tuned.noise_scale < 0.6
    assert_allclose(tuned.fit.coef, truth, atol=0.3)
    again = jm.fit(X, y, tuned.prior, noise_scale=tuned.noise_scale, likelihood=jm.Huber())
    assert_allclose(again.coef, tuned.fit.coef, atol=1e-5)


COUNTS = np.array([0, 1, 7, 30, 1e4, 1e7])


@pytest.mark.parametrize("dispersion", [None, 0, 1e-7, 0.01, 0.3, 40])
def test_count_densities_have_every_constant(dispersion, dtype):
    likelihood = jm.Poisson() if dispersion is None else jm.NegativeBinomial(dispersion)
    logs = dtype(np.log(COUNTS + 0.5)[:, None] + [-30, -1, 1e-3, 1, 9])
    given = (logs[..., None], np.ones((1, 1), dtype), dtype(COUNTS)[:, None, None], FLAT)
    y, mean = COUNTS[:, None], np.exp(np.float64(logs))
    exact = stats.poisson.logpmf(y, mean)
    if dispersion:
        r = 1 / dispersion
        exact = (
            gammaln(y + r)
            - gammaln(r)
            - gammaln(y + 1)
            + y * np.log(mean / r)
            - (y + r) * np.log1p(mean / r)
        )
    found = jm.neg_log_posterior(*given, likelihood=likelihood)
    assert_allclose(found, -exact, *((2e-3, 1e-5) if dtype == np.float32 else (1e-7, 1e-7)))
    assert (jm.check_gradient(*given, likelihood=likelihood) < 100 * np.finfo(dtype).eps).all()


def test_hubers_and_bernoullis_densities(x64):
    def density(y, likelihood, **model):
        return np.exp(
            -jm.neg_log_posterior(
                [0.3], [[1.0]], np.array(y)[..., None], FLAT, likelihood=likelihood, **model
            )
        )

    y, model = np.linspace(-150, 150, 60001), {"noise_scale": 2.0, "sample_weight": [3.0]}
    assert_allclose(integrate.simpson(density(y, jm.Huber(0.7), **model), x=y), 1, 1e-6)
    assert_allclose(density([0, 1], jm.Bernoulli(), offset=1.0), stats.logistic.cdf([-1.3, 1.3]))
    assert np.isnan(density([2, -1], jm.Bernoulli())).all()
    rng = np.random.default_rng(0)
    given = rng.normal(size=(9, 3)) * 5, rng.normal(size=(20, 3)), rng.random(20), jm.Laplace()
    for likelihood in (jm.Huber(), jm.Bernoulli()):
        assert (jm.check_gradient(*given, likelihood=likelihood, offset=given[2]) < 1e-14).all()


def test_the_evidence_finds_each_genes_dispersion():
    rng, truth = np.random.default_rng(0), np.array([[0.05], [0.8]])
    y = rng.poisson(rng.gamma(1 / truth, truth * 200, (2, 400)))
    grid = np.geomspace(0.01, 3, 60)
    belief = jm.posterior(np.ones((400, 1)), y, FLAT, likelihood=jm.NegativeBinomial(grid[:, None]))
    assert_allclose(grid[np.argmax(belief.log_evidence, 0)], truth[:, 0], 0.2)


def test_streams_files_and_pickles_keep_the_likelihood(tmp_path):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 2)), rng.poisson(9, (7, 12))
    model = {"likelihood": jm.NegativeBinomial(rng.random(7)), "offset": rng.random((7, 12))}
    model["fit_intercept"] = True
    fit, belief = jm.fit(X, y, FLAT, **model), jm.posterior(X, y, FLAT, **model)
    streamed = [part.predict(X) for _, part in jm.fit_stream(X, y, FLAT, batch_size=4, **model)]
    assert_allclose(np.concatenate(streamed), fit.predict(X), 1e-5)
    streamed = [part.std for _, part in jm.posterior_stream(X, y, FLAT, batch_size=4, **model)]
    assert_allclose(np.concatenate(streamed), belief.std, 1e-5)
    batch = {
        "y": y[:4],
        "dispersion": model["likelihood"].dispersion[:4],
        "offset": model["offset"][:4],
    }
    ((_, part),) = jm.fit_batches(
        [batch], FLAT, X=X, likelihood=jm.NegativeBinomial(0.0), fit_intercept=True
    )
    assert_allclose(part.coef, fit.coef[:4], 1e-5)
    jm.save(tmp_path / "belief.npz", belief)
    assert_array_equal(jm.load(tmp_path / "belief.npz").predictive(X), belief.predictive(X))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
    assert type(pickle.loads(pickle.dumps(jm.Bernoulli()))) is jm.Bernoulli


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jm.fit, {"likelihood": "poisson"}, "likelihood must be None"),
        (jm.fit, {"likelihood": jm.Poisson}, "likelihood must be None"),
        (jm.fit, {"likelihood": jm.Poisson(), "noise_scale": 2.0}, "has no noise_scale"),
        (
            jm.posterior,
            {"likelihood": jm.Bernoulli(), "noise_scale": jm.UnknownNoise()},
            "no noise",
        ),
        (jm.fit, {"likelihood": jm.Huber(), "autocorrelation": "estimate"}, "needs Gaussian"),
        (jm.tune, {"likelihood": jm.Poisson(), "criterion": "loo"}, "must be 'cv'"),
        (jm.fit, {"offset": np.zeros(2)}, r"offset must have shape \(..., 3\)"),
    ],
)
def test_what_makes_no_sense_says_what_to_use(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(np.eye(3), np.ones(3), jm.Gaussian(), **options)
