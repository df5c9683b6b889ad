"""`CONVERGED` covers every output: a seeded part of `benchmarks.promise`, and known faults."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

import jaxmap as jm
from benchmarks.promise.__main__ import CHECKS, LAYOUTS, outcome, verdicts
from benchmarks.promise.problems import Batch, Setting, generate

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
TALL, MASKED, SHARED, WIDE, _ = LAYOUTS


def outcomes(check, prior, layout, method="auto", groups=6):
    found = [outcome(v) for v in verdicts(check, Setting(prior, *layout), method, groups, seed=1)]
    assert len(found) > 10 * groups and "silently wrong" not in found
    return found.count("flagged") / len(found)


@pytest.mark.parametrize(
    ("check", "prior", "layout", "method"),
    [
        *(("coefficients", prior, TALL, "auto") for prior in ("scale", "cov", "elastic net")),
        ("coefficients", "non-negative", WIDE, "auto"),
        pytest.param("coefficients", "non-negative", WIDE, "jax", marks=pytest.mark.slow),
        *(("coefficients", prior, MASKED, "jax") for prior in ("scale", "lasso")),
        ("posterior", "scale", MASKED, "auto"),
        ("posterior", "cov", TALL, "auto"),
        ("posterior", "precision", WIDE, "auto"),
        *(("gradients", "scale", TALL, method) for method in ("auto", "jax")),
        ("evidence", "precision", TALL, "auto"),
        ("loo", "scale", TALL, "auto"),
        ("cv", "scale", SHARED, "auto"),
        ("bic", "lasso", TALL, "auto"),
        pytest.param("Huber", "scale", TALL, "jax", marks=pytest.mark.slow),
        ("counts", "lasso", TALL, "auto"),
        ("total", "scale", SHARED, "auto"),
    ],
)
def test_awkward_problems_are_right_and_seldom_flagged(check, prior, layout, method):
    assert outcomes(check, prior, layout, method) < 0.05


@pytest.mark.parametrize(
    ("check", "prior", "layout"), [("groups", "lasso", WIDE), ("posterior", "cov", SHARED)]
)
def test_faint_groups_and_singular_covariances_have_answers(check, prior, layout):
    assert outcomes(check, prior, layout, groups=2) < 0.02


@pytest.mark.parametrize(
    ("check", "prior", "layout"),
    [("coefficients", "non-negative", WIDE), ("posterior", "cov", TALL), ("loo", "scale", TALL)],
)
def test_with_no_wider_float_they_are_right_or_flagged(check, prior, layout, pretend_backend):
    pretend_backend("tpu")
    assert 0 < outcomes(check, prior, layout) < 0.7


@pytest.mark.parametrize(
    ("check", "prior", "layout", "groups"),
    [("bounds", "scale", WIDE, 24), ("total", "scale", MASKED, 24), ("groups", "lasso", TALL, 6)],
)
@pytest.mark.slow
def test_so_are_bounds_and_groups(check, prior, layout, groups, pretend_backend):
    pretend_backend("tpu")
    assert outcomes(check, prior, layout, groups=groups) < 0.8


@pytest.mark.parametrize(("method", "most_flagged"), [("auto", 0.03), ("jax", 0.1)])
def test_nearly_dependent_bounded_columns_are_not_taken_for_ties(method, most_flagged):
    """About one dataset in a thousand here has a minimiser that only a faint ridge decides."""
    assert outcomes("bounds", "scale", WIDE, method, groups=32) < most_flagged


@pytest.mark.parametrize(
    ("check", "prior"),
    [("coefficients", "scale"), ("coefficients", "lasso"), ("total", "scale"), ("groups", "lasso")],
)
def test_the_judge_notices_a_wrong_answer(check, prior, monkeypatch):
    def spoilt(*arguments, fit=jm.fit, **options):
        right = fit(*arguments, **options)
        return jm.Fit(0.98 * right.coef, 0, right.status, 0, 0)

    monkeypatch.setattr(jm, "fit", spoilt)
    batch = generate(Setting(prior, *TALL), 1, np.random.default_rng(0))
    found = [outcome(verdict) for verdict in CHECKS[check][0](batch, "auto")]
    assert found.count("silently wrong") > 0.7 * len(found) > 20


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_a_heavy_row_of_ones_keeps_the_support(method):
    rows = np.random.default_rng(0).random((20, 3))
    X = np.float32([np.r_[rows, [[weight] * 3]] for weight in (1e2, 1e5, 1e8)])
    fit = jm.fit(X[:, None], X.mT, jm.Laplace(scale=np.inf, positive=True), method=method)
    assert fit.converged.all()
    assert_allclose(fit.coef, np.broadcast_to(np.eye(3), (3, 3, 3)), atol=1e-5)


@pytest.mark.parametrize("strength", [1.0, 0.3])
def test_a_second_difference_precision_has_one_rank(strength):
    rng, p = np.random.default_rng(0), 90
    differences = np.diff(np.eye(p), 2, axis=0)
    precision = np.float32(strength * differences.T @ differences)
    X, y = np.float32(rng.normal(size=(120, p))), np.float32(rng.normal(size=120))
    prior, system = jm.Gaussian(precision=precision), np.float64(X).T @ X + precision
    mean, log_determinant = linalg.solve(system, np.float64(X).T @ y), np.linalg.slogdet(system)[1]
    energy = np.sum((y - X @ mean) ** 2) + mean @ precision @ mean
    height = np.log(linalg.eigvalsh(np.float64(precision))[2:] / (2 * np.pi)).sum()
    at_mean = (height - energy - 120 * np.log(2 * np.pi)) / 2
    evidence = at_mean + (p * np.log(2 * np.pi) - log_determinant) / 2

    belief = jm.posterior(X, y, prior, noise_scale=1.0)
    tuned = jm.tune(X, y, prior, scales=[1.0], noise_scale=1.0)
    assert belief.converged and tuned.converged
    assert_allclose([belief.log_evidence, -tuned.score], evidence, atol=0.05)
    assert_allclose(-jm.neg_log_posterior(belief.mean, X, y, prior), at_mean, atol=0.05)


def test_the_density_of_a_smooth_covariance_is_finite_at_the_fit():
    rng, places = np.random.default_rng(0), np.linspace(0, 1, 64)
    prior = jm.Gaussian(cov=np.float32(np.exp(-(((places[:, None] - places) / 0.2) ** 2))))
    X = np.float32(rng.normal(size=(100, 64)))
    y, noise = X @ np.float32(rng.normal(size=64)), np.float32([1, 1e-2, 1e-3])
    fit = jm.fit(X, y, prior, noise_scale=noise)
    assert fit.converged.all()
    assert np.isfinite(jm.neg_log_posterior(fit.coef, X, y, prior, noise_scale=noise)).all()


def test_a_posterior_keeps_no_matrix_for_each_noise_level_and_refuses_to_make_them():
    X, y, noise = (jax.ShapeDtypeStruct(s, "f4") for s in ((600, 600), (10**6, 600), (10**6,)))
    belief = jax.eval_shape(
        lambda *a: jm.posterior(*a[:2], jm.Gaussian(), noise_scale=a[2]), X, y, noise
    )
    assert max(leaf.size for leaf in jax.tree.leaves(belief)) == y.size
    for read in (lambda belief: belief.cov, jm.Posterior.online):
        with pytest.raises(MemoryError, match="GiB"):
            jax.eval_shape(read, belief)


def lowered(function, platform, *shapes):
    arrays = (jax.ShapeDtypeStruct(shape, "f4") for shape in shapes)
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


def test_tuning_tall_designs_for_cuda_makes_no_square_of_the_rows():
    text = lowered(lambda *a: jm.tune(*a, jm.Gaussian()), "cuda", (20_000, 1000, 4), (20_000, 1000))
    assert "cusolver" in text and "x1000x1000x" not in text


def test_a_tpu_gets_no_float64():
    def everything(X, y):
        belief = jm.posterior(X, y, jm.Gaussian(cov=np.eye(3, dtype="f4")))
        return belief.log_evidence, jm.tune(X, y, jm.Laplace()).score

    assert not re.search(r"[<x]f64>", lowered(everything, "tpu", (9, 3), (2, 9)))


@pytest.mark.parametrize("method", ["auto", "jax"])
@pytest.mark.parametrize("bounded", [True, False])
def test_a_faint_slope_chooses_among_exact_fits_as_a_linear_program_does(bounded, method):
    rng, count, p = np.random.default_rng(0), 60, 9
    X = rng.integers(-4, 5, (count, 3, p))
    planted = rng.integers(0, 9, (count, p)) / 4 * (rng.random((count, p)) < 0.3)
    y, scales = (X @ planted[..., None])[..., 0], np.exp(rng.uniform(-1, 1, (count, p)))
    signs = np.eye(p) if bounded else np.c_[np.eye(p), -np.eye(p)]
    wanted = [
        signs @ optimize.linprog(1 / scale @ abs(signs), A_eq=rows @ signs, b_eq=values).x
        for rows, values, scale in zip(X, y, scales, strict=True)
    ]
    prior = jm.Laplace(scale=np.float32(np.array([1e6, 1e14, 1e22, 1e30])[:, None, None] * scales))
    prior = jm.Bounded(prior, lower=0) if bounded else prior
    fit = jm.fit(np.float32(X), np.float32(y), prior, method=method)
    assert fit.converged[0].all()
    assert np.abs(fit.coef - np.array(wanted))[fit.converged].max() < 1e-2

    # Independent columns leave no choice, so no penalty is too faint.
    X = np.float32(rng.integers(-4, 5, (count, 12, p)))
    fit = jm.fit(X, np.float32(X @ planted[..., None])[..., 0], prior, method=method)
    assert fit.converged[:2].all() and (method == "jax" or fit.converged.all())
    assert np.abs(fit.coef - planted)[fit.converged].max() < 1e-4


@pytest.mark.parametrize("method", ["auto", "jax"])
@pytest.mark.parametrize("bounded", [True, False])
def test_a_faint_ridge_leaves_a_repeated_column_to_its_looser_twin(bounded, method):
    X = np.float32(np.random.default_rng(0).normal(size=(30, 3)))
    twin = np.eye(4, dtype=bool)[[0, 3], None, None]
    scales = np.float32([1e2, 1e8, 1e14, 1e17, 1e25])[:, None]
    scales = scales * np.where(twin, np.float32([[[100]], [[np.inf]]]), 1)
    prior = jm.ElasticNet(0, 100.0, scales)
    prior = jm.Bounded(jm.Gaussian(scale=scales), lower=0) if bounded else prior
    fit = jm.fit(np.c_[X, X[:, 0]], X @ [1, 2, 1], prior, method=method)
    assert fit.converged[..., 0].all()
    assert_allclose((fit.coef * twin).sum(-1)[fit.converged], 1, atol=1e-2)


def test_a_lasso_whose_roundings_are_unusually_large_is_within_the_promise():
    """Dataset (5, 28) is off by twice the root mean square of its roundings' effect."""
    found = verdicts("coefficients", Setting("lasso", *SHARED), "auto", groups=6, seed=9107)
    assert {v.dataset: outcome(v) for v in found}[5, 28] == "right"


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_lassos_at_the_limit_of_float32_are_within_the_promise(method):
    """Half have a heavy first row, which enlarges every rounding, and half a distant `loc`."""
    rng, count, n, p = np.random.default_rng(0), 40_000, 48, 2
    closeness = 10 ** rng.uniform(-1.5, -0.5, (count, 1, 1))
    X = rng.normal(size=(count, n, 1)) + closeness * rng.normal(size=(count, n, p))
    X[::2, 0] *= n**0.5
    X = np.float32(X * rng.uniform(1, 2, (count, 1, p)))
    y = np.float32(X @ rng.uniform(0.5, 1, (count, p, 1)))[..., 0]
    loc = np.float32(np.arange(count) % 2 * 5)[:, None]
    fit = jm.fit(X, y, jm.Laplace(loc, 1e3), method=method)

    X, y, coef = (np.float64(x) for x in (X, y, fit.coef))
    signs, gram = np.sign(coef - loc), X.mT @ X
    exact = np.linalg.solve(gram, X.mT @ y[..., None] - signs[..., None] / 1e3)[..., 0]
    assert fit.converged.all() and (np.sign(exact - loc) == signs).all()
    lengths = np.linalg.norm(X, axis=1)
    error, size = (np.linalg.norm(lengths * x, axis=1) for x in (coef - exact, exact))
    assert (error / size).max() < 1e-4


def test_held_out_rows_that_magnify_a_folds_error_leave_no_wrong_score():
    found = list(map(outcome, verdicts("cv", Setting("scale", *MASKED), "auto", 1, seed=20270)))
    assert found == ["right"] * 32


@pytest.mark.parametrize(
    ("check", "prior", "layout", "groups"),
    [
        ("coefficients", "cov", MASKED, 12),
        ("evidence", "precision", TALL, 6),
        ("loo", "precision", LAYOUTS[4], 6),
    ],
)
def test_a_singular_matrix_keeps_the_promise_with_no_wider_float(
    check, prior, layout, groups, pretend_backend
):
    pretend_backend("tpu")
    found = list(map(outcome, verdicts(check, Setting(prior, *layout), "auto", groups, seed=7373)))
    assert "silently wrong" not in found and found.count("right") > len(found) / 6


def test_gradients_in_float32_alone_beside_dummies_that_sum_to_the_intercept(pretend_backend):
    pretend_backend("tpu")
    found = verdicts("gradients", Setting("scale", *TALL), "auto", groups=2, seed=1111)
    assert len(found) > 50 and {outcome(verdict) for verdict in found} == {"right"}


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_gradient_in_X_where_a_smoothness_prior_cancels(platform, pretend_backend):
    pretend_backend(platform)
    batch = generate(Setting("precision", *TALL), 6, np.random.default_rng([2468, *TALL[:2]]))
    last = Batch(batch.setting, *(x[5:, :8] for x in batch[1:]))
    found = {verdict.dataset: outcome(verdict) for verdict in CHECKS["gradients"][0](last, "auto")}
    assert found[0, 4] == "right" and "silently wrong" not in found.values()


def test_non_negative_dummies_beside_an_intercept_do_not_run_away():
    rng = np.random.default_rng(0)
    levels = np.eye(3)[rng.permuted(np.tile(np.arange(40) % 3, (512, 1)), axis=1)]
    X = np.float32(np.concatenate([levels, rng.normal(size=(512, 40, 2))], -1))
    y = np.float32(X @ rng.random((512, 5, 1)))[..., 0]
    fit = jm.fit(X, y, jm.Laplace(scale=np.inf, positive=True), fit_intercept=True, method="jax")
    assert np.abs(fit.coef).max() < 1e3 and fit.converged.all()


def test_a_singular_covariance_gains_no_direction_however_broad():
    rng = np.random.default_rng(0)
    factors = rng.integers(-3, 4, (2000, 7, 3)).astype(float)
    X, y = np.float32(rng.normal(size=(40, 7))), np.float32(rng.normal(size=40))
    prior = jm.Gaussian(cov=np.float32(factors @ factors.mT))
    fit = jax.jit(jm.fit)(X, y, prior, noise_scale=1e-7)
    exact = (factors @ (np.linalg.pinv(X @ factors) @ y)[..., None])[..., 0]
    assert fit.converged.mean() > 0.99
    assert_allclose(np.asarray(fit.coef)[fit.converged], exact[fit.converged], atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_gradients_where_heavy_weights_pull_the_mean_far_from_a_shared_design(method):
    rng = np.random.default_rng(0)
    X, y = np.float32(rng.normal(size=(64, 4))), np.float32(rng.normal(size=(16, 64)))
    weights = np.ones((16, 64), np.float32)
    weights[np.arange(16), np.arange(16)] = np.geomspace(1e4, 1e8, 16)
    options = {"sample_weight": weights, "fit_intercept": True, "method": method}
    found = jax.jit(jax.grad(lambda y: jm.fit(X, y, jm.Gaussian(), **options).coef.sum()))(y)
    for own, w in zip(np.asarray(found), np.float64(weights), strict=True):
        Z = X - w @ X / w.sum()
        exact = w * (Z @ np.linalg.solve(Z.T * w @ Z + np.eye(4), np.ones(4)))
        assert np.linalg.norm(own - exact) < 1e-3 * np.linalg.norm(exact)


def test_a_smooth_covariance_beside_weak_data_keeps_its_digits():
    """Here rounding the covariance's inverse to float32 would move the answer by over 1e-4."""
    rng, lags = np.random.default_rng(0), np.subtract.outer(np.arange(10), np.arange(10))
    cov = np.float32(np.exp(-((lags / 4) ** 2)) + 1e-5 * np.eye(10))
    X, y = np.float32(rng.normal(size=(64, 48, 10)) / 10), np.float32(rng.normal(size=(64, 48)))
    fit = jm.fit(X, y, jm.Gaussian(cov=cov))
    X, cov = np.float64(X), np.float64(cov)
    exact = (cov @ X.mT @ np.linalg.solve(X @ cov @ X.mT + np.eye(48), y[..., None]))[..., 0]
    errors = np.linalg.norm(fit.coef - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert fit.converged.all() and errors.max() < 1e-4


def test_a_search_in_float32_alone_is_flagged_where_a_heavy_row_hides_the_others(pretend_backend):
    pretend_backend("tpu")
    found = verdicts("evidence", Setting("precision", *TALL), "auto", groups=6, seed=3141)
    assert {verdict.dataset: outcome(verdict) for verdict in found}[2, 6] == "flagged"
