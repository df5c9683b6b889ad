"""Tests under a sandwich, against dense matrices, exact cases and null rates."""

import jax
import numpy as np
import pytest
from calls import strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxmap as jm

FLAT, LEVEL, N = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, 48
rng, CLUSTERS = np.random.default_rng(0), np.arange(N) * 5 % 12
X = np.float32(np.c_[CLUSTERS < 3, rng.lognormal(size=N), rng.normal(size=N) + 1000])
Y, DESIGN = np.float32(X[:, 1] / 2 + rng.normal(size=N)), np.c_[X, np.ones(N)]
# With no mean of their own, the clusters show no common noise.
Y -= np.float32(np.bincount(CLUSTERS, Y - X[:, 1] / 2) / 4)[CLUSTERS]
M, LAGS = np.eye(N) - DESIGN @ np.linalg.pinv(DESIGN), abs(np.c_[:N] - np.r_[:N])
KINDS = {
    "HC3": (jm.Sandwich(), np.diag(M.diagonal() ** -2)),
    "clusters": (jm.Sandwich(CLUSTERS), np.equal.outer(CLUSTERS, CLUSTERS) * 12 / 11 * 47 / 44),
    "lags": (jm.Sandwich(lags=3), np.maximum(1 - LAGS / 4, 0) * 48 / 44),
    "many lags": (jm.Sandwich(lags=30), np.maximum(1 - LAGS / 31, 0) * 48 / 44),
}


def worst_bias(true, shown, units):
    """The least ratio where each unit's variance is from 1 to 4, by a linear program."""
    true, shown, size = np.bincount(units, true), np.bincount(units, shown), units.max() + 1
    bounds = np.block([[-np.eye(size), np.ones((size, 1))], [np.eye(size), np.full((size, 1), -4)]])
    return optimize.linprog(np.r_[shown, 0], bounds, np.zeros(2 * size), [np.r_[true, 0]], [1]).fun


@pytest.mark.parametrize("name", KINDS)
def test_the_correction_is_that_of_the_dense_matrices(name, dtype):
    (kind, pairs), units = KINDS[name], CLUSTERS if name == "clusters" else np.arange(N)
    with strict_promotion():
        belief = jm.posterior(dtype(X), dtype(Y), FLAT, errors=kind, **LEVEL)
        test, joint = (
            belief.t_test([{0: 1}, {1: 1}, {2: 1}, "intercept"]),
            belief.f_test(np.eye(2, 3)),
        )
    weights = np.linalg.pinv(DESIGN)
    for k, g in enumerate(weights):
        form = M @ (np.outer(g, g) * pairs) @ M
        t = g @ Y * np.sqrt(worst_bias(g * g, form.diagonal(), units) / (Y @ form @ Y))
        dof = np.trace(form) ** 2 / np.sum(form**2)
        assert_allclose([test.statistic[k], test.dof[k]], [t, dof], 2e-3)
        assert_allclose(test.p_value[k], 2 * stats.t.sf(abs(t), dof), 5e-3)
    half = belief.std * stats.t.ppf(0.975, test.dof[:3]) * test.effect[:3] / test.std[:3]
    assert_allclose(belief.interval()[1] - belief.mean, half / test.statistic[:3], 1e-3)

    def forms(G):
        found = M @ (np.einsum("si,tj->stij", G, G) * pairs) @ M
        return (found + found.mT) / 2

    mean = np.einsum("stii", forms(weights[:2]))
    entries = forms(np.linalg.solve(np.linalg.cholesky(mean), weights[:2]))
    assert_allclose(joint.dof, 6 / (2 * np.sum(entries**2)) - 1, 2e-3)
    assert joint.p_value >= stats.f.sf(joint.statistic, 2, joint.dof) * (1 - 1e-4)
    again = belief.f_test([[1, 1, 0], [3, -1, 0], [0, 2, 0]])
    assert_allclose([again.statistic, again.p_value], [joint.statistic, joint.p_value], 2e-3)


def test_the_mean_of_equal_clusters_has_students_test():
    y = rng.normal(size=(3, N)) + rng.normal(size=(3, 12))[:, CLUSTERS] * np.c_[0, 1, 10].T
    test = jm.posterior(np.ones((N, 1)), y, FLAT, errors=jm.Sandwich(CLUSTERS)).t_test([1])
    means = y @ np.eye(12)[CLUSTERS] / 4
    assert_allclose(test.p_value, stats.ttest_1samp(means, 0, axis=1).pvalue, 1e-6)


def test_what_one_cluster_alone_identifies_is_nan_with_a_warning():
    design = np.c_[CLUSTERS == 0, X[:, 1:]]
    belief = jm.posterior(design, Y, FLAT, errors=jm.Sandwich(CLUSTERS), **LEVEL)
    assert np.isfinite(belief.f_test(np.eye(3)[1:]).p_value)
    with pytest.warns(jm.ConvergenceWarning, match="one cluster alone identifies"):
        assert_array_equal(np.isnan(belief.t_test().p_value), [True, False, False])
    with pytest.warns(jm.ConvergenceWarning, match="one cluster alone identifies"):
        assert np.isnan(belief.f_test(np.eye(3)).p_value)
    assert_array_equal(np.isinf(belief.interval()[0]), [True, False, False])

    levels = np.c_[X[:, 1], np.eye(12)[CLUSTERS]]
    test = jm.posterior(levels, Y, FLAT, errors=jm.Sandwich(CLUSTERS)).t_test(np.eye(13)[0])
    assert 1 < test.dof < 11


def test_the_routes_agree_and_a_stored_posterior_keeps_its_tests(tmp_path, pretend_backend):
    sizes = np.repeat(np.arange(12), [1] * 4 + [3] * 6 + [13] * 2)
    y = np.float32(rng.normal(size=(4, N)) + np.c_[0:4] * rng.normal(size=(4, 12))[:, sizes])
    model = {"errors": jm.Sandwich(sizes), "sample_weight": rng.uniform(1, 3, N)} | LEVEL
    belief = jm.posterior(X, y, jm.Gaussian(), **model)
    jm.save(tmp_path / "file", belief)
    jax.tree.map(assert_array_equal, jm.load(tmp_path / "file").t_test(), belief.t_test())
    wanted = belief.t_test().p_value
    pretend_backend("tpu")
    tested = jax.vmap(lambda y: jm.posterior(X, y, jm.Gaussian(), **model).t_test().p_value)
    assert_allclose(jax.jit(tested)(y), wanted, 1e-2)


def test_a_long_series_makes_no_square_of_its_rows():
    shapes = jax.ShapeDtypeStruct((7001, 3), "f4"), jax.ShapeDtypeStruct((5, 7001), "f4")
    for kind in jm.Sandwich(np.arange(7001) % 40), jm.Sandwich(lags=3):
        tested = lambda X, y, kind=kind: jm.posterior(X, y, FLAT, errors=kind).f_test(np.eye(3))  # noqa: E731
        assert "7001x7001" not in jax.jit(tested).lower(*shapes).as_text()
