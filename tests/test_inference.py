"""An unknown noise, intervals and tests, against statsmodels, SciPy, NIST and simulation."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from calls import by_dtype, strict_promotion
from cases import data_file
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.metrics import r2_score

import jaxmap as jm
from jaxmap._model.distributions import log_f_tail, t_quantile

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")

B, N, P = 6, 40, 4
FLAT, UNKNOWN = jm.Gaussian(scale=np.inf), jm.UnknownNoise()
rng = np.random.default_rng(0)
X = np.float32(rng.normal(size=(N, P)) + 3)
Y = np.float32(
    X @ [1, 0, -0.3, 0] + 5 + rng.normal(size=(B, N)) * np.geomspace(0.1, 10, B)[:, None]
)
W = np.float32(rng.uniform(0.5, 2, (B, N)) * (rng.random((B, N)) > 0.2))
CONTRASTS = np.float32([[1, -1, 0, 0], [0, 0.5, 0.5, 1]])


def least_squares(X=X, y=Y, weights=W, prior=FLAT, noise=UNKNOWN, **options):
    with strict_promotion():
        model = {"noise_scale": noise, "sample_weight": weights, "fit_intercept": True}
        return jm.posterior(X, y, prior, **model | options)


def assert_as_statsmodels(belief, references, tolerance):
    with strict_promotion():
        each, t, f = belief.t_test(), belief.t_test(CONTRASTS), belief.f_test(CONTRASTS)
        ends, padded = np.stack(belief.interval(0.9), -1), np.pad(CONTRASTS, ((0, 0), (1, 0)))
        found = (
            belief.mean,
            belief.std,
            belief.intercept,
            belief.intercept_std,
            belief.noise_scale,
        )
        found += (belief.dof, belief.cov, each.statistic, each.p_value, ends, t.effect, t.std)
    found = [np.asarray(x) for x in (*found, t.p_value, f.statistic, f.p_value)]
    for k, fit in enumerate(references):
        t, f = fit.t_test(padded), fit.f_test(padded)
        expected = (fit.params[1:], fit.bse[1:], fit.params[0], fit.bse[0], fit.scale**0.5)
        expected += (fit.df_resid, fit.cov_params()[1:, 1:], fit.tvalues[1:], fit.pvalues[1:])
        expected += (fit.conf_int(0.1)[1:], t.effect, t.sd, t.pvalue, f.fvalue, f.pvalue)
        for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_allclose(ours[k], theirs, rtol=tolerance, atol=1e-37, err_msg=str(place))


def weighted_fits():
    design = sm.add_constant(np.float64(X))
    return [
        sm.WLS(np.float64(y[w > 0]), design[w > 0], np.float64(w[w > 0])).fit()
        for y, w in zip(Y, W, strict=True)
    ]


def test_weighted_least_squares_with_gaps(dtype):
    belief = least_squares(dtype(X), dtype(np.where(W > 0, Y, np.nan)))
    assert belief.converged.all() and belief.std.dtype == belief.t_test().p_value.dtype == dtype
    assert_as_statsmodels(belief, weighted_fits(), by_dtype(dtype, 2e-4, 1e-9))
    assert_array_equal(belief.num_rows, (W > 0).sum(1))
    assert belief.t_test(CONTRASTS[0]).p_value.shape == (B,)


@pytest.mark.parametrize("way", ["scan", "summary", "precision"])
def test_other_ways_to_the_same_posterior(way):
    if way == "summary":
        parts = (
            jm.summarize(X[rows], Y[:, rows], sample_weight=W[:, rows])
            for rows in (slice(20), slice(20, N))
        )
        belief = jm.RowSummary.merge(*parts).posterior(
            FLAT, noise_scale=UNKNOWN, fit_intercept=True
        )
    elif way == "precision":
        belief = least_squares(prior=jm.Gaussian(precision=np.zeros((P, P), np.float32)))
    else:

        def step(belief, row):
            return belief.update(row[0][None], row[1][:, None], sample_weight=row[2][:, None]), None

        belief = jax.lax.scan(step, least_squares(weights=0 * W).online(), (X, Y.T, W.T))[0]
    assert belief.converged.all()
    assert_as_statsmodels(belief, weighted_fits(), 5e-4)
    assert_allclose(belief.log_evidence, least_squares().log_evidence, atol=1e-3)


def correlations(rho, weights):
    rows = np.flatnonzero(weights)
    return rows, rho ** np.abs(rows[:, None] - rows) / np.sqrt(
        np.outer(weights[rows], weights[rows])
    )


def test_generalised_least_squares(dtype):
    rho, weights = np.float32([0.5, -0.6, 0, 0.95, 0.5, 0.2]), np.float64(W)
    weights[4] = np.resize([4, 1], N)  # here the intercept's whitened column has zeros
    belief = least_squares(
        dtype(X), dtype(np.where(weights > 0, Y, np.nan)), weights, autocorrelation=rho
    )
    references = []
    for y, w, r in zip(np.float64(Y), weights, np.float64(rho), strict=True):
        rows, sigma = correlations(r, w)
        references.append(sm.GLS(y[rows], sm.add_constant(np.float64(X))[rows], sigma).fit())
    assert belief.converged.all()
    assert_as_statsmodels(belief, references, by_dtype(dtype, 2e-4, 1e-5))
    fit = jm.fit(
        dtype(X), dtype(Y), FLAT, sample_weight=weights, fit_intercept=True, autocorrelation=rho
    )
    assert_allclose(fit.coef, belief.mean, atol=1e-5)
    with pytest.raises(ValueError, match="on all the rows"):
        belief.update(X, Y)


def test_an_estimated_autocorrelation_may_be_given_again_beside_invalid_ones():
    belief = least_squares(weights=None, autocorrelation="estimate")
    given = belief.autocorrelation.at[:2].set(jnp.array([1, np.nan]))
    again = least_squares(weights=None, autocorrelation=given)
    assert again.status.tolist() == [3, 3, 0, 0, 0, 0]
    assert_allclose(again.std[2:], belief.std[2:], rtol=1e-5)


def test_a_lasso_on_correlated_rows_is_that_of_whitened_ones():
    whitener = np.linalg.inv(np.linalg.cholesky(correlations(0.7, np.ones(N))[1]))
    prior = jm.Laplace(scale=0.05)
    expected = jm.fit(whitener @ X, Y @ whitener.T, prior).coef
    assert (expected == 0).any()
    assert_allclose(jm.fit(X, Y, prior, autocorrelation=0.7).coef, expected, atol=1e-4)


@pytest.mark.parametrize(("rho", "n"), [(None, N), (0.6, N), (None, 1)])
def test_a_proper_prior_gives_the_normal_inverse_gamma(rho, n):
    scale, loc, dof = np.float32([1, 2, 0.5, 3]), 0.1, np.float32([0.5, 3, 30, 300, 1e7, np.inf])
    prior, noise, weights = jm.Gaussian(loc, scale), jm.UnknownNoise(0.7, dof), W[:, :n] + 0.1
    belief = least_squares(
        X[:n], Y[:, :n], weights, prior, noise, fit_intercept=False, autocorrelation=rho
    )
    design, predicted = np.float64(X[:n]), belief.predictive(X[:2])[1]
    for k, y in enumerate(np.float64(Y[:, :n])):
        sigma = correlations(rho or 0, np.float64(weights[k]))[1]
        shape, centre = design * scale**2 @ design.T + sigma, design.sum(1) * loc
        energy = (y - centre) @ np.linalg.solve(shape, y - centre)
        variance = 0.49 + (energy - 0.49 * n) / (float(dof[k]) + n)
        cov = variance * np.linalg.inv(
            design.T @ np.linalg.solve(sigma, design) + np.diag(scale**-2)
        )
        marginal = stats.multivariate_t(centre, 0.49 * shape, df=float(dof[k]))
        assert_allclose(belief.log_evidence[k], marginal.logpdf(y), rtol=1e-5, atol=1e-3)
        assert_allclose(
            [belief.noise_scale[k] ** 2, belief.dof[k]], [variance, dof[k] + n], rtol=1e-5
        )
        assert_allclose(belief.cov[k], cov, rtol=1e-4)
        assert_allclose(predicted[k] ** 2, np.diag(X[:2] @ cov @ X[:2].T) + variance, rtol=1e-4)


def test_intervals_cover_and_draws_follow_in_simulation_from_the_prior():
    rng, count = np.random.default_rng(1), 40_000
    sigma = 2 * np.sqrt(3 / rng.chisquare(3, (count, 1)))
    truth = sigma * rng.normal(size=(count, P))
    y = np.float32(truth @ X[:4].T + sigma * rng.normal(size=(count, 4)))
    belief = jm.posterior(X[:4], y, jm.Gaussian(), noise_scale=jm.UnknownNoise(2.0, 3.0))
    for level in (0.5, 0.99):
        low, high = belief.interval(level)
        for values in (truth, belief.sample(jax.random.key(0))):
            share = np.mean((low < values) & (values < high), 0)
            assert_allclose(share, level, atol=4 * np.sqrt(level * (1 - level) / count))


def test_a_rank_deficient_design_tests_what_it_can_estimate():
    design = np.float32(np.c_[np.eye(3)[np.arange(N) % 3], X[:, 0]])
    belief, contrasts = (
        least_squares(design),
        np.float32([[1, -1, 0, 0], [0, 1, -1, 0], [1, 0, -1, 0]]),
    )
    t, f, each = belief.t_test(contrasts), belief.f_test(contrasts), belief.t_test()
    for k, (y, w) in enumerate(zip(np.float64(Y), np.float64(W), strict=True)):
        fit = sm.WLS(y[w > 0], np.float64(design[w > 0]), w[w > 0]).fit()
        assert belief.dof[k] == fit.df_resid
        assert_allclose(t.p_value[k], fit.t_test(contrasts).pvalue, rtol=1e-3)
        assert_allclose(f.p_value[k], fit.f_test(contrasts[:2]).pvalue, rtol=1e-3)
        assert_allclose(each.statistic[k], [np.nan] * 3 + [fit.tvalues[3]], rtol=1e-3)
    assert np.isnan(belief.t_test(contrasts + np.eye(P)[0]).p_value).all()
    assert np.isnan(belief.f_test(np.eye(P)[:3]).statistic).all()


def test_no_false_discovery_without_noise_or_rows(dtype):
    rng = np.random.default_rng(0)
    exact = X[:, 0] * rng.uniform(1, 2, (200, 1)) + 10 ** rng.uniform(0, 3, (200, 1))
    y, weights = (
        np.r_[exact, exact[:, :1] + np.zeros(N), np.zeros((1, N)), Y[:2]],
        np.ones((403, N)),
    )
    weights[-2:, P + 1 :], weights[-1] = 0, 0
    belief = least_squares(dtype(X), dtype(y), weights)
    assert belief.converged[:-1].all() and belief.dof[-2:].tolist() == [0, 0]
    for test in (belief.t_test(), belief.t_test(np.eye(P))):
        assert (test.p_value[:200, 0] < 1e-20).all() and np.isnan(test.p_value[-2:]).all()
        assert not (test.p_value[:, 1:] < 0.2).any() and not (test.p_value[200:] < 0.2).any()
    assert not (belief.f_test(np.eye(P)[1:]).p_value < 0.2).any()


def test_nist_certified_errors_with_the_noise_unknown(x64):
    """Absent rows and pinned columns pad the sets to one shape."""
    sets = json.loads(data_file("nist.json").read_text())
    X, y, weights = np.zeros((len(sets), 82, 11)), *np.zeros((2, len(sets), 82))
    for index, problem in enumerate(sets.values()):
        x, powers, n = np.array(problem["x"]), problem["powers"], problem["n"]
        X[index, :n, : problem["p"]] = np.c_[np.ones(n), x] if powers is None else x**powers
        y[index, :n], weights[index, :n] = problem["y"], 1
    prior = jm.Gaussian(scale=np.where(X.any(1), np.inf, 0))
    belief = jm.posterior(X, y, prior, noise_scale=UNKNOWN, sample_weight=weights)
    assert belief.converged.all()
    for k, (name, problem) in enumerate(sets.items()):
        found = [belief.noise_scale[k], *belief.std[k, : problem["p"]]]
        assert_allclose(
            found, [problem["residual_sd"], *problem["coef_sd"]], 1e-6, 1e-9, err_msg=name
        )


def test_tails_and_quantiles(dtype):
    t, dof = np.geomspace(1e-3, 30, 60), np.array([1, 2.5, 7, 99, 201, 1e4, 1e7])[:, None]
    tolerance = by_dtype(dtype, 1e-4, 1e-9)
    for q in (1, 2, 50):
        found = jax.jit(log_f_tail, static_argnums=3)(dtype(t * t), dtype(q), dtype(dof), q)
        with np.errstate(divide="ignore"):
            expected = np.log(stats.f.sf(dtype(t * t), q, dof))
        known = expected > -600
        assert_allclose(found[known], expected[known], rtol=tolerance, atol=tolerance)
    normal = jax.jit(log_f_tail)(dtype(100 * t * t), dtype(1), dtype(np.inf))
    assert_allclose(normal, np.log(2) + special.log_ndtr(-10 * t), rtol=tolerance)
    for level in dtype([0.1, 0.95, 0.9999]):
        expected = stats.t.isf((1 - float(level)) / 2, dof)
        assert_allclose(jax.jit(t_quantile)(level, dtype(dof)), expected, rtol=tolerance)


@pytest.mark.parametrize("dof", [4.0, np.inf])
def test_pooling_recovers_the_prior_of_the_noise(dof):
    rng, count = np.random.default_rng(1), 40_000
    sigma = 2 * np.sqrt(dof / rng.chisquare(dof, (count, 1))) if dof < np.inf else 2
    y, weights = np.float32(sigma * rng.normal(size=(count, 10))), rng.random((count, 10)) > 0.1
    y[0], y[1] = 7, np.nan
    pooled = jm.pool_noise(least_squares(X[:10], y, weights, noise=jm.UnknownNoise(5.0, 9.0)))
    assert_allclose([pooled.scale, 1 / pooled.dof], [2, 1 / dof], atol=0.025)


@pytest.mark.slow
def test_derivatives_to_second_order(x64):
    point = (np.float64(X[:12]), np.float64(Y[:2, :12]), np.float64(W[:2, :12]), 0.4, 2.0, 0.8, 3.0)
    change = [x * np.random.default_rng(1).normal(size=np.shape(x)) / 10 for x in point]

    def loss(t):
        X, y, w, rho, scale, *noise = (x + t * d for x, d in zip(point, change, strict=True))
        belief = least_squares(
            X, y, w, jm.Gaussian(0.0, scale), jm.UnknownNoise(*noise), autocorrelation=rho
        )
        return jnp.sum(belief.log_evidence + belief.t_test().log_p_value[:, 1] + belief.noise_scale)

    both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,)))
    differences = (np.array(both(1e-5)[0]) - np.array(both(-1e-5)[0])) / 2e-5
    assert_allclose([both(0.0)[0][1], both(0.0)[1][1]], differences, rtol=1e-5)


def test_scores_are_scikit_learns():
    y = np.float32(np.r_[Y[:-1], np.full((1, N), 0.1)])
    belief, fit = least_squares(y=y), jm.fit(X, y, jm.Laplace(), sample_weight=W)
    for result, predicted in ((belief, belief.predictive(X)[0]), (fit, fit.predict(X))):
        expected = [
            r2_score(a, b, sample_weight=w)
            for a, b, w in zip(y[:-1], np.asarray(predicted), W, strict=False)
        ]
        found = result.score(X, np.where(W > 0, y, np.nan), sample_weight=W)
        assert_allclose(found, [*expected, result is belief], atol=1e-4)
    assert np.isnan(fit.score(X, y, sample_weight=0 * W)).all()


def test_a_posterior_and_its_tests_can_be_stored(tmp_path):
    belief = least_squares(autocorrelation=0.3)
    for value in (belief, belief.t_test(), jm.pool_noise(belief)):
        jm.save(tmp_path / "file", value)
        jax.tree.map(assert_array_equal, jm.load(tmp_path / "file"), value)


def test_streams_of_posteriors_and_of_searches():
    noise, model = jm.UnknownNoise(np.ones(B), 2.0), {"sample_weight": W, "fit_intercept": True}
    belief = least_squares(noise=noise, autocorrelation="estimate")
    coef, status, std, p_value = np.zeros((B, P)), np.full(B, -1), np.zeros((B, P)), np.zeros(B)
    options = {"autocorrelation": "estimate", "contrast": CONTRASTS[0], "batch_size": 4}
    stream = jm.posterior_stream(X, Y, FLAT, noise_scale=noise, **model, **options)
    stream.write_into(coef, status, std=std, p_value=p_value)
    assert not status.any()
    assert_allclose(np.c_[coef, std], np.c_[belief.mean, belief.std], rtol=1e-4)
    assert_allclose(p_value, belief.t_test(CONTRASTS[0]).p_value, rtol=1e-3)

    prior, scale = jm.Laplace(np.float32([0, 0, 0, 1])), np.zeros((B, 1))
    jm.tune_stream(X, Y, prior, **model, batch_size=4).write_into(coef, status, scale=scale)
    tuned = jm.tune(X, Y, prior, **model)
    assert_allclose(np.c_[coef, scale], np.c_[tuned.fit.coef, tuned.prior.scale], rtol=1e-3)
    with pytest.raises(TypeError, match="has no scale"):
        jm.fit_stream(X, Y, prior).write_into(coef, status, scale=scale)


def test_mistakes_say_what_to_use():
    belief = least_squares()
    mistakes = {
        "None tunes the noise": lambda: jm.tune(X, Y, FLAT, noise_scale=UNKNOWN),
        "needs a Gaussian prior": lambda: jm.fit(X, Y, jm.Laplace(), noise_scale=UNKNOWN),
        "'estimate' or None": lambda: jm.fit(X, Y, FLAT, autocorrelation="auto"),
        "none for the intercept": lambda: belief.t_test(np.ones(P + 1)),
        "between 0 and 1": lambda: belief.interval(95),
        "noise_scale=UnknownNoise": lambda: jm.pool_noise(least_squares(noise=1.0)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    invalid = least_squares(
        noise=jm.UnknownNoise(np.float32([1, 1, 1, 1, 0, 1]), np.float32([0] * 5 + [-1]))
    )
    assert invalid.status.tolist() == [0] * 4 + [3] * 2
