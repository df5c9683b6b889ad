"""An estimated ρ and random effects, against dense REML, lme4 and exact analyses of variance."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from calls import by_dtype, strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmap as jm
import jaxmap.tables
import jaxmap.xarray
from benchmarks.reml import with_autocorrelation, with_effect

B, N, FLAT = 4, 30, jm.Gaussian(scale=np.inf)
rng, GROUPS = np.random.default_rng(0), np.arange(N) // 3
X = np.float32(np.c_[GROUPS % 2, rng.normal(size=N) + 100])
Y = np.float32(
    rng.normal(size=(B, 10))[:, GROUPS] * np.c_[[0, 1, 3, 100]] + rng.normal(size=(B, N))
)
W = np.float32(rng.uniform(0.5, 2, (B, N)) * (rng.random((B, N)) > 0.2))
MARKERS = rng.normal(size=(N, 8)) + 2 * np.eye(10)[GROUPS, :8]
KINSHIP, SAME = MARKERS @ MARKERS.T / 8, np.equal.outer(GROUPS, GROUPS)
SUBJECTS = {"random_effect": jm.RandomEffect(groups=GROUPS), "fit_intercept": True}
MODELS = {
    "rho": ({"autocorrelation": "estimate"}, with_autocorrelation),
    "groups": (SUBJECTS, lambda *rows: with_effect(*rows, SAME)),
    "kinship": (
        {"random_effect": jm.RandomEffect(cov=KINSHIP)},
        lambda *rows: with_effect(*rows, KINSHIP),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_estimates_are_those_of_reml(name, dtype):
    model, reference = MODELS[name]
    with strict_promotion():
        model = model | {"sample_weight": W, "fit_intercept": True}
        belief = jm.posterior(dtype(X), dtype(np.where(W > 0, Y, np.nan)), FLAT, **model)
        std, share = np.asarray(belief.std), belief.random_scale / belief.noise_scale
    tolerance = by_dtype(dtype, 1e-3, 2e-5)
    assert belief.converged.all()
    for k in range(B):
        exact = reference(np.c_[X, np.ones(N)], Y[k], W[k])
        errors = np.sqrt(exact.cov.diagonal()[:2])
        found = (belief.autocorrelation if name == "rho" else share)[k]
        assert_allclose(found, exact.parameter, tolerance, tolerance)
        assert_allclose(belief.mean[k] / errors, exact.coef[:2] / errors, tolerance, tolerance)
        assert_allclose([*std[k], belief.noise_scale[k]], [*errors, exact.noise_scale], tolerance)
    assert_allclose(jm.fit(dtype(X), dtype(Y), FLAT, **model).coef, belief.mean, 1e-3, 1e-4)


def test_a_balanced_design_has_the_tests_of_its_analysis_of_variance():
    y, within = Y[2:], np.arange(N) % 3 - 1
    belief = jm.posterior(np.c_[X[:, 0], within], y, FLAT, **SUBJECTS)
    test, means = belief.t_test(), y.reshape(2, 10, 3).mean(-1)
    between = stats.ttest_ind(means[:, 1::2], means[:, ::2], axis=1)
    assert_allclose(test.statistic[:, 0], between.statistic, 1e-3)
    assert_allclose(test.dof, [[8, 19]] * 2, 0.04)
    assert_allclose(belief.f_test([1, 0]).p_value, between.pvalue, 0.02)
    half = np.diff(belief.interval(), axis=0)[0] / 2
    assert_allclose(half, belief.std * stats.t.ppf(0.975, np.array([8, 19])), 2e-3)


def test_groups_that_do_not_differ_are_least_squares():
    y = Y[0] - Y[0].reshape(10, 3).mean(1)[GROUPS]
    belief, plain = (
        jm.posterior(X, y, FLAT, **SUBJECTS),
        jm.posterior(X, y, FLAT, fit_intercept=True),
    )
    assert belief.converged and belief.random_scale == 0 == plain.random_scale
    assert_allclose(belief.std, plain.std, 1e-5)


def test_a_proper_prior_maximises_its_own_evidence(x64):
    design, prior = np.float64(X - [0, 100]), jm.Gaussian(0.3, cov=np.array([[1, 0.5], [0.5, 2]]))
    model = {"noise_scale": 1.5, "autocorrelation": "estimate"}
    belief = jm.posterior(design, np.float64(Y[1]), prior, **model)
    lags, shared = np.abs(np.arange(N)[:, None] - np.arange(N)), design @ prior.cov @ design.T
    below, at, above = (
        stats.multivariate_normal(0.3 * design.sum(1), shared + 2.25 * rho**lags).logpdf(Y[1])
        for rho in float(belief.autocorrelation) + np.array([-1e-3, 0, 1e-3])
    )
    assert below < at > above
    assert_allclose(belief.log_evidence, at, 1e-8)


def test_labels_of_any_kind_and_in_any_container():
    wanted = jm.posterior(X, Y, FLAT, sample_weight=np.arange(N) != 4, **SUBJECTS)
    names = np.where(np.arange(N) == 4, None, np.char.add("s", (GROUPS * 7 % 10).astype(str)))
    model, p_value = {"fit_intercept": True}, np.asarray(wanted.t_test().p_value)
    for labels in names.tolist(), pd.Categorical(names), pd.array(GROUPS * 2**40, "Int64"):
        effect = jm.RandomEffect(groups=labels)
        found = jm.posterior(
            X, Y, FLAT, sample_weight=np.arange(N) != 4, random_effect=effect, **model
        )
        assert_allclose(found.t_test().p_value, p_value, 1e-4)

    model["random_effect"] = jm.RandomEffect(groups="subject")
    cube = xr.DataArray(Y, {"row": range(N), "subject": ("row", names)}, ["gene", "row"])
    design = xr.DataArray(X, {"row": range(N)}, ["row", "column"])[::-1]
    found = jm.xarray.posterior(design, cube, FLAT, dim="row", **model)
    assert_allclose(found["p_value"], p_value, 1e-3)

    table = (
        cube.to_dataframe("y").reset_index().assign(a=np.tile(X[:, 0], B), b=np.tile(X[:, 1], B))
    )
    found = jm.tables.posterior(table.sample(frac=1), "y", ["a", "b"], FLAT, by="gene", **model)
    assert_allclose(found[["a_p_value", "b_p_value"]], p_value, 1e-3)
    assert_allclose(found["random_scale"], wanted.random_scale, 1e-3)


def test_a_kinship_matrix_follows_its_labels():
    model, order = {"fit_intercept": True}, np.random.default_rng(0).permutation(N)
    wanted = jm.fit(X, Y, FLAT, **MODELS["kinship"][0], **model).coef
    rows = {"row": range(N)}
    cov = xr.DataArray(KINSHIP, rows | {"other": range(N)})[order, ::-1]
    design, cube = xr.DataArray(X, rows, ["row", "column"]), xr.DataArray(Y, rows, ["gene", "row"])
    found = jm.xarray.fit(
        design, cube, FLAT, dim="row", random_effect=jm.RandomEffect(cov=cov), **model
    )
    assert_allclose(found["coef"], wanted, 1e-3, 1e-4)
    table, effect = pd.DataFrame(np.c_[X, Y[1]]), jm.RandomEffect(cov=pd.DataFrame(KINSHIP))
    assert_allclose(
        jm.tables.fit(table, 2, [0, 1], FLAT, random_effect=effect, **model)[[0, 1]],
        wanted[1:2],
        1e-3,
    )
    with pytest.raises(ValueError, match="different orders"):
        jm.tables.fit(table.iloc[order], 2, [0, 1], FLAT, random_effect=effect)


def test_windows_streams_and_files_keep_a_random_effect(tmp_path):
    belief = jm.posterior(X, Y, FLAT, **SUBJECTS)
    jm.save(tmp_path / "file", belief)
    jax.tree.map(assert_array_equal, jm.load(tmp_path / "file").t_test(), belief.t_test())
    coef, status, scale = np.zeros((B, 2)), np.zeros(B), np.zeros(B)
    effect = jm.RandomEffect(groups=np.tile(GROUPS, (B, 1)))
    stream = jm.posterior_stream(X, Y, FLAT, random_effect=effect, fit_intercept=True, batch_size=3)
    stream.write_into(coef, status, random_scale=scale)
    assert_allclose(scale, belief.random_scale, 1e-3)
    last = jm.fit(X, Y[2], FLAT, sample_weight=np.arange(N) >= 10, **SUBJECTS)
    assert_allclose(jm.rolling(X, Y[2], FLAT, 20, **SUBJECTS).coef[-1], last.coef, 1e-3)


def test_invalid_effects_name_their_cause():
    labels = np.where(np.arange(B * N).reshape(B, N) == N + 2, np.nan, GROUPS)
    with pytest.warns(jm.ConvergenceWarning, match="groups is null at row 2"):
        belief = jm.posterior(X, Y, FLAT, random_effect=jm.RandomEffect(groups=labels))
    assert belief.status.tolist() == [0, 3, 0, 0]
    with pytest.warns(jm.ConvergenceWarning, match="not positive semidefinite"):
        found = jm.fit(X, Y, FLAT, random_effect=jm.RandomEffect(cov=KINSHIP - 0.1 * np.eye(N)))
    assert np.isnan(found.coef).all()
    for effect, message in (GROUPS, "must be jaxmap.RandomEffect"), (jm.RandomEffect(), "one of"):
        with pytest.raises(TypeError, match=message):
            jm.fit(X, Y, FLAT, random_effect=effect)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rho", "groups"])
def test_derivatives_follow_the_estimate(name, x64):
    change = np.random.default_rng(1).normal(size=(N, 3))

    def loss(t):
        rows = np.c_[X, Y[1]] + t * change
        belief = jm.posterior(rows[:, :2], rows[:, 2], FLAT, **MODELS[name][0])
        logs = belief.t_test().log_p_value + belief.f_test(np.eye(2)).log_p_value
        return jnp.sum(logs + belief.interval()[0]) + belief.random_scale + belief.autocorrelation

    assert_allclose(jax.jit(jax.grad(loss))(0.0), (loss(1e-5) - loss(-1e-5)) / 2e-5, 1e-4)
