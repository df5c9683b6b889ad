"""Tests under an estimated ρ or τ, against dense sums over the parameter's posterior."""

import jax
import numpy as np
import pytest
from calls import strict_promotion
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.signal import lfilter

import jaxmap as jm
from benchmarks.reml import generalised

FLAT, LEVEL, N = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, 40
rng, GROUPS = np.random.default_rng(0), np.repeat(np.arange(10), [1, 2, 3, 4, 5, 5, 5, 5, 5, 5])
X = np.float32(np.c_[GROUPS % 2, rng.normal(size=N), np.linspace(0, 1, N)])
DESIGN, SAME = np.c_[X, np.ones(N)], np.equal.outer(GROUPS, GROUPS) * 1.0
MARKERS = rng.normal(size=(N, 60)) + np.eye(10)[GROUPS] @ rng.normal(size=(10, 60))
KINSHIP, SUBJECTS = MARKERS @ MARKERS.T / 60, {"random_effect": jm.RandomEffect(groups=GROUPS)}
EFFECTS = np.array([[0, 0, 0], [2, 0.5, 3], [10, 2, 20], [300, 8, 100]])


def autocorrelated():
    """Each covariance of the rows, with its log prior."""
    for rho in np.tanh(np.linspace(-1, 1, 601) * np.arctanh(0.99)):
        lags = abs(np.subtract.outer(range(N), range(N)))
        yield rho**lags, (0.5 - 9 / N) * np.log1p(-(rho**2))


def with_effect(cov):
    values = np.linalg.eigvalsh(cov).clip(0)
    for place in np.arange(0.025, 30, 0.05):
        parts = values / (1 + (ratio := np.expm1(place) / values[-1]) * values)
        yield np.eye(N) + ratio * cov, np.log(parts.var() * np.mean(parts**2)) / 4 + place


MODELS = {
    "rho": ({"autocorrelation": "estimate"}, autocorrelated),
    "groups": (SUBJECTS, lambda: with_effect(SAME)),
    "kinship": ({"random_effect": jm.RandomEffect(cov=KINSHIP)}, lambda: with_effect(KINSHIP)),
}


def averages(y, points, null=0):
    """The log tails of each coefficient on either side of `null`, and of F for the first two."""
    fits, priors = zip(
        *((generalised(DESIGN, y, cov), prior) for cov, prior in points), strict=True
    )
    weights = special.log_softmax(priors - np.array([x.deviance for x in fits]) / 2)
    t = np.array([(x.coef[:3] - null) / np.sqrt(x.cov.diagonal()[:3]) for x in fits])
    f = np.array([x.coef[:2] @ np.linalg.solve(x.cov[:2, :2], x.coef[:2]) / 2 for x in fits])
    best = min(fits, key=lambda x: x.deviance)
    moves = np.array([x.coef[:2] - best.coef[:2] for x in fits])
    f /= 1 + np.exp(weights) @ np.sum(moves @ np.linalg.inv(best.cov[:2, :2]) * moves, 1)
    logs = stats.t.logsf(t, N - 4), stats.t.logsf(-t, N - 4), stats.f.logsf(f, 2, N - 4)[:, None]
    return [special.logsumexp(weights[:, None] + x, 0) for x in logs]


@pytest.mark.parametrize("name", MODELS)
def test_tails_are_averaged_over_the_posterior(name, dtype):
    (model, points), rng = MODELS[name], np.random.default_rng(1)
    y = np.float32(EFFECTS @ X.T + rng.normal(size=(4, N)) + rng.normal(size=(4, 10))[:, GROUPS])
    with strict_promotion():
        belief = jm.posterior(dtype(X), dtype(y), FLAT, **model, **LEVEL)
        sides = [belief.t_test(alternative=x).log_p_value for x in ("greater", "less", "two-sided")]
        joint, ends = belief.f_test(np.eye(2, 3)).log_p_value, np.array(belief.interval(0.99))
    for k in range(4):
        above, below, of_f = averages(y[k], points())
        wanted = np.r_[above, below, np.minimum(above, below) + np.log(2), of_f]
        found = np.r_[*(x[k] for x in sides), joint[k]]
        assert_allclose(found.clip(-69), wanted.clip(-69), 0.01, 0.01)
        tails = [averages(y[k], points(), end)[side] for side, end in enumerate(ends[:, k])]
        assert_allclose(np.exp(tails), 0.005, 0.02)
    assert np.min(sides) < -50


@pytest.mark.parametrize("groups", [4, 12, 2000])
@pytest.mark.parametrize("ratio", [3, 1e3, 1e5, np.inf])
@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_any_ratio_of_variances_gives_the_test_of_the_means(groups, ratio):
    rng, labels = np.random.default_rng(2), np.arange(4 * groups) // 4
    design = np.c_[labels % 2, np.arange(4 * groups) % 2]
    means = rng.normal(size=(3, groups)) + np.c_[[0, 6, 22]] / groups**0.5 * (np.arange(groups) % 2)
    y = means[:, labels] + rng.normal(size=(3, 4 * groups)) / ratio
    belief = jm.posterior(design, y, FLAT, random_effect=jm.RandomEffect(groups=labels), **LEVEL)
    means = y.reshape(3, groups, 4).mean(-1)
    exact, test = stats.ttest_ind(means[:, 1::2], means[:, ::2], axis=1), belief.t_test()
    assert (belief.converged == np.isfinite(ratio)).all()
    assert_allclose(test.statistic[:, 0], exact.statistic, 2e-3, 1e-3)
    assert_allclose(test.log_p_value[:, 0], np.log(exact.pvalue), 0.02, 0.02)
    if np.isfinite(ratio):
        rows = np.c_[design[:, 1], np.ones(len(labels))]
        within = y - means[:, labels]
        coef, misfit, *_ = np.linalg.lstsq(rows, within.T)
        t = coef[0] / np.sqrt(misfit / (3 * groups - 1) / groups)
        assert_allclose(test.p_value[:, 1], 2 * stats.t.sf(abs(t), 3 * groups - 1), 0.03)


def test_a_search_that_ends_at_an_edge_is_flagged_and_says_so():
    rng, time = np.random.default_rng(3), np.linspace(0, 1, 3000)
    design = np.c_[time, rng.normal(size=3000)]
    y = [lfilter([1], [1, -rho], rng.normal(size=3000)) for rho in (0.9, 1)]
    with pytest.warns(jm.ConvergenceWarning, match="edge of its range"):
        belief = jm.posterior(design, np.array(y), FLAT, autocorrelation="estimate", **LEVEL)
    assert belief.status.tolist() == [0, 2]
    assert np.isnan(belief.t_test().p_value).tolist() == [[False, False], [True, False]]
    assert np.isinf(belief.interval()[0][1, 0])
    for entry in jm.fit, jm.path, jm.tune:
        with pytest.warns(jm.ConvergenceWarning, match="edge of its range"):
            found = entry(design, np.array(y), jm.Gaussian(), autocorrelation="estimate", **LEVEL)
        assert found.converged[0].all() and not found.converged[1].any()
    with pytest.warns(jm.ConvergenceWarning, match="constant within groups"):
        jm.posterior(X, rng.normal(size=10)[GROUPS], FLAT, **SUBJECTS, **LEVEL)


def test_where_the_evidence_levels_off_at_the_edge_rho_is_its_mean():
    y = np.random.default_rng(4).normal(size=(12, N)).cumsum(1)
    found = jm.posterior(X, y, FLAT, autocorrelation="estimate", **LEVEL)
    places, at_edge = np.linspace(-1, 1, 601) * np.arctanh(0.99), 0
    for rho, one in zip(found.autocorrelation, y, strict=True):
        logs = np.array(
            [generalised(DESIGN, one, cov).deviance / -2 for cov, _ in autocorrelated()]
        )
        at_edge += (is_at_edge := logs.argmax() == 600)
        wanted = special.softmax(logs) @ places if is_at_edge else places[logs.argmax()]
        assert_allclose(np.arctanh(rho), wanted, atol=0.03)
    assert found.converged.all() and at_edge > 1


@pytest.mark.parametrize("scale", [np.inf, 0.5])
def test_contrasts_batches_and_transformations_agree(scale):
    y = np.float32(EFFECTS[:2] @ X.T + rng.normal(size=(2, 10))[:, GROUPS] + rng.normal(size=N))
    y = np.r_[y, np.full((1, N), np.nan, "f4")]

    def tested(y):
        belief = jm.posterior(X, y, jm.Gaussian(scale=scale), **SUBJECTS, **LEVEL)
        alone = belief.t_test(np.eye(3)[:, None] if y.ndim > 1 else np.eye(3)).p_value
        return belief.t_test().p_value, alone, belief.f_test([[1, 1, 0], [2, 0, 0], [0, 3, 0]])

    own, alone, joint = jax.jit(jax.vmap(tested))(y)
    assert np.isnan(own[2]).all() and np.isfinite(own[:2]).all()
    assert_allclose(alone, own, 1e-3)
    belief = jm.posterior(X, y[:2], jm.Gaussian(scale=scale), **SUBJECTS, **LEVEL)
    assert_allclose(belief.t_test(np.eye(3)[:, None, None]).p_value[..., 0].T, own[:2], 2e-3)
    assert_allclose(belief.f_test(np.eye(2, 3)).log_p_value, joint.log_p_value[:2], 2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_float32_alone_gives_the_same_tails(name, pretend_backend):
    rng = np.random.default_rng(5)
    y = np.float32(
        EFFECTS[:3] @ X.T + rng.normal(size=(3, N)) + rng.normal(size=(3, 10))[:, GROUPS]
    )

    def tested(y):
        return jm.posterior(X, y, FLAT, **MODELS[name][0], **LEVEL).t_test().log_p_value

    wanted = tested(y)
    pretend_backend("tpu")
    assert_allclose(jax.jit(tested)(y), wanted, 0.02, 0.01)


@pytest.mark.slow
def test_a_bad_dataset_spoils_no_gradient():
    y = np.float32([np.full(N, np.nan), np.ones(N), rng.normal(size=N)])

    def loss(X):
        return jm.posterior(X, y, FLAT, **SUBJECTS, **LEVEL).t_test().log_p_value[2].sum()

    assert np.isfinite(jax.jit(jax.grad(loss))(X)).all()


def test_a_wide_design_has_the_tests_of_its_covariance():
    design, y = rng.normal(size=(N, 100)), rng.normal(size=N) + 2 * rng.normal(size=10)[GROUPS]
    priors = jm.Gaussian(scale=0.1), jm.Gaussian(cov=0.01 * np.eye(100))
    wide, square = (jm.posterior(design, y, prior, **SUBJECTS, **LEVEL) for prior in priors)
    assert_allclose(wide.t_test().p_value, square.t_test().p_value, 1e-5)
    assert_allclose(*(x.f_test(np.eye(3, 100)).p_value for x in (wide, square)), 1e-5)
