"""Sandwich errors against statsmodels, and contrasts that have names or one side."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from calls import by_dtype, strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmap as jm

B, N, FLAT, LEVEL = 3, 40, jm.Gaussian(scale=np.inf), {"fit_intercept": True}
rng, CLUSTERS = np.random.default_rng(0), np.arange(N) * 7 % 9
X = np.float32(rng.normal(size=(N, 3)) + np.array([0, 1000, 0]))
Y = np.float32(X[:, 0] + (1 + X[:, 2] ** 2) * rng.normal(size=(B, N)))
W = np.float32(rng.uniform(0.5, 2, (B, N)) * (rng.random((B, N)) > 0.2))
DESIGN = np.c_[X, np.ones(N)]
KINDS = {"HC3": jm.Sandwich(), "cluster": jm.Sandwich(CLUSTERS), "HAC": jm.Sandwich(lags=4)}


@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_those_of_statsmodels(kind, dtype):
    model = {"sample_weight": W, "errors": KINDS[kind]} | LEVEL
    with strict_promotion():
        belief = jm.posterior(dtype(X), dtype(np.where(W > 0, Y, np.nan)), FLAT, **model)
        test = belief.t_test([0, {1: 1}, {2: 1}, "intercept"])
    assert belief.converged.all()
    for k, (y, weights) in enumerate(zip(np.float64(Y), np.float64(W), strict=True)):
        rows = np.full(N, True) if kind == "HAC" else weights > 0
        options = {"cluster": {"groups": CLUSTERS[rows]}, "HAC": {"maxlags": 4}}.get(kind)
        exact = sm.WLS(y[rows], DESIGN[rows], weights[rows]).fit(cov_type=kind, cov_kwds=options)
        count, tolerance = np.count_nonzero(weights), by_dtype(dtype, 2e-4, 1e-7)
        cov = exact.cov_params() * (count / (count - 4) if kind == "HAC" else 1)
        dof = len(set(CLUSTERS[rows])) - 1 if kind == "cluster" else count - 4
        errors, coef = np.sqrt(cov.diagonal()), exact.params
        assert_allclose([*belief.std[k], belief.intercept_std[k]], errors, tolerance)
        assert_allclose([test.effect[k], test.std[k]], [coef, errors], tolerance)
        assert_allclose(belief.dof[k], dof, tolerance)


def test_counts_and_a_proper_prior():
    counts, prior = np.round(abs(Y[0])), jm.Gaussian(scale=0.2)
    model = {"likelihood": jm.Poisson(), "offset": X[:, 2] / 3, "errors": KINDS["cluster"]}
    exact = sm.GLM(counts, DESIGN, sm.families.Poisson(), model["offset"])
    exact = exact.fit(cov_type="cluster", cov_kwds={"groups": CLUSTERS})
    assert_allclose(jm.posterior(X, counts, FLAT, **model, **LEVEL).std, exact.bse[:3], 1e-3)

    bread = np.linalg.inv(DESIGN.T @ DESIGN + np.diag([25, 25, 25, 0]))
    hat = DESIGN @ bread @ DESIGN.T
    moves = DESIGN @ bread * ((Y[0] - hat @ Y[0]) / (1 - hat.diagonal()))[:, None]
    belief = jm.posterior(X, Y[0], prior, errors=jm.Sandwich(), **LEVEL)
    assert_allclose(belief.cov, (moves.T @ moves)[:3, :3], 1e-3)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_what_the_residuals_cannot_show_is_nan():
    alone = np.c_[X[:, :2], np.arange(N) == 5]
    with pytest.warns(jm.ConvergenceWarning, match="rests on one row"):
        belief = jm.posterior(alone, Y, FLAT, errors=jm.Sandwich(), **LEVEL)
    assert_array_equal(np.isnan(belief.t_test().p_value), [[False, False, True]] * B)
    assert np.isnan(belief.t_test([0, 0, 1]).p_value).all()
    for clusters in np.zeros(N), X[:, 0] > 0:
        belief = jm.posterior(X[:, :1] > 0, Y, FLAT, errors=jm.Sandwich(clusters), **LEVEL)
        assert np.isnan(belief.t_test().p_value).all()
    three = jm.posterior(X, Y, FLAT, errors=jm.Sandwich(CLUSTERS % 3), **LEVEL)
    assert np.isnan(three.f_test(np.eye(3)).p_value).all()
    exact = jm.posterior(X, X[:, 0] * np.c_[1:4] + 7, FLAT, errors=jm.Sandwich(lags=2), **LEVEL)
    assert not (exact.t_test().p_value[:, 1:] < 0.2).any()
    twice = jm.posterior(X[:, [0, 2, 2]], Y, FLAT, errors=jm.Sandwich(), **LEVEL)
    once = jm.posterior(X[:, [0, 2]], Y, FLAT, errors=jm.Sandwich(), **LEVEL)
    found = twice.t_test([[1, 0, 0], [0, 1, 1], [0, 1, 0]]).std
    assert_allclose(found, np.c_[once.std, [np.nan] * B], 1e-4)


def test_a_sandwich_is_stored_and_streamed_but_not_updated(tmp_path):
    belief = jm.posterior(X, Y, FLAT, errors=KINDS["cluster"])
    jm.save(tmp_path / "file", belief)
    with pytest.raises(ValueError, match="sandwich errors rest"):
        jm.load(tmp_path / "file").update(X, Y)
    coef, status, std = np.zeros((B, 3)), np.zeros(B), np.zeros((B, 3))
    stream = jm.posterior_stream(X, Y, FLAT, errors=KINDS["cluster"], batch_size=2)
    stream.write_into(coef, status, std=std)
    assert_allclose(std, belief.std, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["HC3", "cluster"])
def test_a_sandwich_has_derivatives(kind, x64):
    change = np.random.default_rng(1).normal(size=(N, 4))

    def loss(t):
        rows = np.c_[X, Y[0]] + t * change
        belief = jm.posterior(rows[:, :3], rows[:, 3], FLAT, errors=KINDS[kind], **LEVEL)
        tests = belief.t_test({0: 1, "intercept": 1}), belief.f_test(np.eye(2, 3))
        return jnp.sum(belief.std) + sum(x.statistic + x.log_p_value for x in tests)

    assert_allclose(jax.jit(jax.grad(loss))(0.0), (loss(1e-5) - loss(-1e-5)) / 2e-5, 1e-4)


def test_contrasts_by_name_and_on_one_side():
    belief = jm.posterior(pd.DataFrame(X, columns=list("abc")), Y[0], FLAT, **LEVEL)
    exact = sm.OLS(np.float64(Y[0]), DESIGN).fit()
    test = belief.t_test(["a", {"b": 1000, "intercept": 1}], alternative="less")
    wanted = exact.t_test([[1, 0, 0, 0], [0, 1000, 0, 1]])
    assert_allclose([test.effect, test.std], [wanted.effect, wanted.sd], 1e-4)
    assert_allclose(test.p_value, stats.t.cdf(wanted.tvalue, N - 4), 1e-4)
    assert_allclose(
        belief.f_test(["c", "intercept"]).p_value, exact.f_test(np.eye(4)[2:]).pvalue, 1e-3
    )
    with pytest.raises(ValueError, match=r"names 'd'.*\[a, b, c\]"):
        belief.t_test("d")
