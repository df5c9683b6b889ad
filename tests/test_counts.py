"""Pooled dispersions and noise, and tests by the rise in deviance."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from calls import strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxmap as jm

FLAT, rng = jm.Gaussian(scale=np.inf), np.random.default_rng(0)
X = np.c_[np.arange(12) % 2, rng.normal(size=12), np.ones(12)]
OFFSET, LEVELS = rng.normal(0, 0.3, 12), rng.uniform(2, 8, 1000)
DISPERSIONS = 0.02 + 0.3 * np.exp(1 - LEVELS / 2)
MEANS = np.exp(LEVELS[:, None] + OFFSET)
COUNTS = np.float32(
    rng.negative_binomial(1 / DISPERSIONS[:, None], 1 / (1 + DISPERSIONS[:, None] * MEANS))
)
FAMILIES = {
    "poisson": (jm.Poisson(), sm.families.Poisson()),
    "negative binomial": (jm.NegativeBinomial(0.1), sm.families.NegativeBinomial(alpha=0.1)),
    "bernoulli": (jm.Bernoulli(), sm.families.Binomial()),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_rise_in_deviance_is_the_lesser_with_and_without_pseudocounts(name):
    likelihood, family = FAMILIES[name]
    y = COUNTS[0] % 3 / 2 if name == "bernoulli" else COUNTS[0]
    # The third contrast follows from the others.
    with strict_promotion():
        model = {"likelihood": likelihood, "offset": OFFSET, "fit_intercept": True}
        test = jm.ratio_test(X[:, :2], y, FLAT, [[1, 0], [1, 1], [0, 2]], **model)
    full, null = (sm.GLM(y, rows, family, OFFSET).fit() for rows in (X, X[:, 2:]))
    roots = np.sqrt(family.weights(null.mu))[:, None]
    leverage = np.sum(np.linalg.qr(roots * X)[0] ** 2, 1)
    weights = 1 + leverage * (name == "bernoulli")
    more = (
        sm.GLM((y + leverage / 2) / weights, rows, family, OFFSET, var_weights=weights).fit()
        for rows in (X[:, 2:], X)
    )
    rise = min(null.deviance - full.deviance, np.subtract(*(x.deviance for x in more)))
    assert_allclose(test.p_value, stats.chi2.sf(rise, 2), 1e-3)


def test_two_groups_have_firths_own_test_and_no_events_are_no_discovery():
    arms, y = np.c_[np.arange(20) < 6, np.ones(20)], np.r_[1, 1, 1, 1, 1, 1, 1, np.zeros(13)]

    def penalised(coef):
        chances = special.expit(arms @ coef)
        information = arms.T * (chances * (1 - chances)) @ arms
        return -2 * stats.bernoulli.logpmf(y, chances).sum() - np.linalg.slogdet(information)[1]

    rise = optimize.minimize_scalar(lambda x: penalised([0, x])).fun
    rise -= optimize.minimize(penalised, [0, 0]).fun
    found = jm.ratio_test(arms, y, FLAT, [1, 0], likelihood=jm.Bernoulli())
    assert_allclose(found.statistic, rise, 1e-4)
    exposures, counts = np.log(np.where(arms[:, 0], 1e-5, 5)), 5 * (1 - arms[:, 0])
    rare = jm.ratio_test(arms, counts, FLAT, [1, 0], likelihood=jm.Poisson(), offset=exposures)
    assert rare.p_value > 0.9


def test_one_outlying_count_is_no_discovery():
    rng, arms = np.random.default_rng(1), np.c_[np.arange(6) % 2, np.ones(6)]
    genes = rng.negative_binomial(10, 10 / (10 + np.exp(rng.uniform(2, 7, (1000, 1)))), (1000, 6))
    genes[:2] = [4, 0, 0, 600, 0, 0], [20, 600, 25, 500, 15, 700]
    test = jm.ratio_test(arms, genes, FLAT, [1, 0], likelihood=jm.pool_dispersion(arms, genes))
    assert test.p_value[0] > 0.01 and test.q_value[1] < 1e-6


def test_a_quasi_likelihood_has_pearsons_scale():
    model = {"likelihood": jm.Poisson(), "offset": OFFSET, "noise_scale": jm.UnknownNoise()}
    full, null = (
        sm.GLM(COUNTS[0], rows, sm.families.Poisson(), OFFSET).fit(scale="X2", use_t=True)
        for rows in (X, X[:, 1:])
    )
    assert_allclose(jm.posterior(X, COUNTS[0], FLAT, **model).t_test().p_value, full.pvalues, 1e-3)
    wanted = stats.f.sf((null.deviance - full.deviance) / full.scale, 1, 9)
    assert_allclose(jm.ratio_test(X, COUNTS[0], FLAT, [1, 0, 0], **model).p_value, wanted, 1e-3)


def test_a_proper_prior_counts_in_the_rise():
    prior, model = jm.Gaussian([0.5, 0, 4], [0.2, 1, 3]), {"likelihood": jm.Poisson()}
    pinned = jm.Gaussian([0, 0, 4], [0, 1, 3])
    full, null = (
        jm.neg_log_posterior(jm.fit(X, COUNTS[0], x, **model).coef, X, COUNTS[0], prior, **model)
        for x in (prior, pinned)
    )
    test = jm.ratio_test(X, COUNTS[0], prior, [1, 0, 0], **model)
    assert_allclose(test.statistic, 2 * (null - full), 1e-3, 1e-3)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_where_there_is_no_maximum():
    y, model = np.stack([500 * X[:, 0], 0 * X[:, 0]]), {"likelihood": jm.NegativeBinomial(0.1)}
    assert np.isnan(jm.posterior(X, y, FLAT, **model).t_test([1, 0, 0]).p_value).all()
    off, empty = jm.ratio_test(X, y, FLAT, [1, 0, 0], **model).p_value
    assert off < 1e-20 and np.isnan(empty)
    separated = jm.ratio_test(X, X[:, 0], FLAT, np.eye(2, 3), likelihood=jm.Bernoulli())
    assert 4 < separated.statistic < 12 * np.log(2)


def test_dispersions_follow_their_trend_and_bad_genes_harm_none(tmp_path):
    y = COUNTS.copy()
    y[0], y[1, 3] = 0, -1
    with pytest.warns(jm.ConvergenceWarning, match="y is -1 at row 3"):
        pooled = jm.pool_dispersion(X, y, OFFSET)
    errors = np.log(pooled.dispersion / DISPERSIONS)[2:]
    assert abs(errors.mean()) < 0.05 and errors.std() < 0.15 and (pooled.dof[2:] > 30).all()
    jm.save(tmp_path / "file", pooled)
    jax.tree.map(assert_array_equal, jm.load(tmp_path / "file"), pooled)
    with pytest.raises(ValueError, match="all zeros"):
        jm.pool_dispersion(X, 0 * y, OFFSET)


def test_pooled_noise_follows_its_trend():
    scales = np.exp(-((LEVELS - 4) ** 2) / 10)
    variances = 8 / rng.chisquare(8, (1000, 1))
    belief = jm.posterior(X, scales[:, None] * variances**0.5 * rng.normal(size=(1000, 12)), FLAT)
    pooled = jm.pool_noise(belief, LEVELS)
    assert np.abs(np.log(pooled.scale / scales)).mean() < 0.04 and 6 < pooled.dof < 11
    assert jm.pool_noise(belief).dof < 4
