"""Tuning by evidence and by leave-one-out, against dense formulas, real refits and scikit-learn."""

import warnings

import jax
import numpy as np
import pytest
import reference
from calls import by_dtype, prior_of, standard_batch, strict_promotion
from cases import N, P, random_case, rescaled, stack
from scipy import linalg, optimize
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import BayesianRidge, RidgeCV

import jaxmap as jm

SCALES = np.geomspace(0.03, 30, 7)


def tune_case(case, **options):
    with strict_promotion(), warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.ConvergenceWarning)
        tuned = jm.tune(
            case.X,
            case.y,
            prior_of(case.kind, case.arrays),
            sample_weight=case.sample_weight,
            fit_intercept=case.fit_intercept,
            **options,
        )
    return jax.tree.map(np.asarray, tuned)


def as_tuned(case, tuned):
    """The case under the prior and the noise that were chosen."""
    name = "scale" if case.matrix is None else case.kind
    spread = {"scale" if case.matrix is None else "matrix": getattr(tuned.prior, name)}
    return case.but(noise_scale=tuned.noise_scale, **spread)


def widened(case, factor, noise):
    if case.matrix is None:
        return case.but(scale=case.scale * factor, noise_scale=noise)
    power = 2 if case.kind == "cov" else -2
    return case.but(matrix=case.matrix * factor**power, noise_scale=noise)


def neg_log_evidence(case):
    """By the n × n covariance of y, with the flat directions integrated out."""
    present = case.sample_weight > 0
    X, weights = case.X[present], case.sample_weight[present]
    residual = case.y[present] - X @ case.loc
    if case.kind == "gaussian":
        root, flat = np.diag(np.nan_to_num(case.scale, posinf=0)), X[:, np.isinf(case.scale)]
    else:
        values, vectors = linalg.eigh(case.matrix)
        null = values < 1e-9 * values[-1]
        root, flat = vectors[:, ~null] / np.sqrt(values[~null]), X @ vectors[:, null]
    flat = np.column_stack([flat, np.ones((len(X), int(case.fit_intercept)))])
    contrasts = linalg.null_space(flat.T) if flat.size else np.eye(len(X))
    kernel_root = np.hstack([X @ root, np.diag(case.noise_scale / np.sqrt(weights))])
    upper = np.linalg.qr(kernel_root.T @ contrasts, mode="r")
    whitened = linalg.solve_triangular(upper, contrasts.T @ residual, trans="T")
    volume = np.log(2 * np.pi * np.diag(upper) ** 2).sum() + np.linalg.slogdet(flat.T @ flat)[1]
    return (volume + whitened @ whitened) / 2


def least_neg_log_evidence(case):
    def cost(logs):
        return neg_log_evidence(widened(case, *np.exp(logs)))

    start = min(([log_factor, 0.0] for log_factor in range(-6, 7)), key=cost)
    return optimize.minimize(cost, start, method="Nelder-Mead", tol=1e-5).fun


def refitted_error(case):
    """The mean squared weighted error of one real refit for each row."""
    errors = []
    for row in np.flatnonzero(case.sample_weight):
        coef, intercept = reference.solve(case.with_entry("sample_weight", row, 0))
        errors.append(case.sample_weight[row] * (case.y[row] - case.X[row] @ coef - intercept) ** 2)
    return np.mean(errors)


def awkward_cases():
    plain = random_case("gaussian")
    absent = plain.with_entry("sample_weight", 3, 0).with_entry("X", 3, np.nan)
    return [
        plain,
        absent.with_entry("y", 3, np.nan),
        plain.with_entry("scale", 0, np.inf).with_entry("scale", 4, 0),
        plain.with_entry("X", (slice(None), 5), plain.X[:, 0]),
        plain.with_entry("X", (slice(None), 4), 7.0),
        plain.but(X=np.round(3 * plain.X)),
        random_case("gaussian", 1, correlation=0.99),
        plain.but(X=plain.X * np.geomspace(1e-2, 1e2, P), loc=np.zeros(P)),
        plain.with_entry("sample_weight", slice(6, None), 0),
    ]


def test_the_evidence_is_right_and_at_its_maximum(dtype):
    cases = awkward_cases()[:-1]
    case = standard_batch(cases).astype(dtype)
    tuned = tune_case(case)
    assert not tuned.status.any() and not tuned.at_edge.any()
    chosen, tolerance = as_tuned(case, tuned), by_dtype(dtype, 2e-3, 1e-8)
    reference.assert_right(chosen, tuned.fit)
    for k in range(len(cases)):
        assert tuned.score[k] == pytest.approx(neg_log_evidence(chosen.member(k)), abs=tolerance)
        assert tuned.score[k] <= least_neg_log_evidence(case.member(k)) + tolerance


@pytest.mark.parametrize("criterion", ["evidence", "loo"])
def test_units_extremes_and_faults(criterion):
    plain = random_case("gaussian").but(loc=np.zeros(P))
    units, exact = np.geomspace(1e-6, 1e6, P), plain.X @ np.arange(1.0, P + 1)
    wobble = np.random.default_rng(1).normal(size=N) / np.sqrt(plain.sample_weight)
    cases = {
        "plain": plain,
        "large": plain.but(y=1e6 * plain.y),
        "units": rescaled(plain, units),
        "nearly exact": plain.but(y=exact + 1e-3 * wobble),
        "constant": plain.but(y=np.full(N, 3.0)),
        "exact": plain.but(y=exact),
        "no design": plain.but(X=np.zeros((N, P))),
        "no rows": plain.but(sample_weight=np.zeros(N)),
        "nan": plain.with_entry("y", 0, np.nan),
        "negative weight": plain.with_entry("sample_weight", 0, -1),
        "negative scale": plain.with_entry("scale", 0, -1),
        "one scale for all units": plain.but(X=plain.X * units),
    }
    tuned = tune_case(standard_batch(list(cases.values())).astype(np.float32), criterion=criterion)
    got = {name: jax.tree.map(lambda x, k=k: x[k], tuned) for k, name in enumerate(cases)}
    np.testing.assert_array_equal(tuned.status[: len(cases)], [0] * 8 + [3] * 3 + [0])
    assert np.isnan(tuned.fit.coef[8:11]).all() and np.isnan(tuned.prior.scale[8:11]).all()
    for leaf in jax.tree.leaves(tuned):
        assert np.isfinite(leaf[:8]).all() and np.isfinite(leaf[11]).all()
    assert (tuned.noise_scale[:8] > 0).all()
    np.testing.assert_allclose(got["large"].fit.coef / 1e6, got["plain"].fit.coef, atol=1e-4)
    assert got["large"].noise_scale == pytest.approx(1e6 * got["plain"].noise_scale, rel=1e-4)
    np.testing.assert_allclose(got["units"].fit.coef * units, got["plain"].fit.coef, atol=1e-4)
    assert got["nearly exact"].noise_scale == pytest.approx(1e-3, rel=0.25)
    np.testing.assert_allclose(got["exact"].fit.coef, np.arange(1, P + 1), rtol=1e-4)
    assert got["constant"].at_edge and got["exact"].at_edge and not got["plain"].at_edge
    assert got["constant"].fit.intercept == 3 and not got["constant"].fit.coef.any()
    np.testing.assert_array_equal(got["no rows"].prior.scale, plain.scale.astype(np.float32))


def test_a_singular_precision_on_a_grid_with_the_noise_unknown(x64):
    differences = np.diff(np.eye(P), 2, axis=0) * np.arange(1, P + 1)
    case = random_case("precision").but(matrix=differences.T @ differences)
    tuned = tune_case(case, scales=SCALES)

    def best_at(factor):
        return optimize.minimize_scalar(
            lambda x: neg_log_evidence(widened(case, factor, np.exp(x)))
        )

    assert tuned.score == pytest.approx(min(best_at(factor).fun for factor in SCALES), abs=1e-8)
    assert tuned.score == pytest.approx(neg_log_evidence(as_tuned(case, tuned)), abs=1e-8)
    reference.assert_right(as_tuned(case, tuned), tuned.fit)


def test_leave_one_out_gives_the_scores_of_real_refits():
    cases = awkward_cases()
    case = standard_batch(cases).astype(np.float32)
    tuned = tune_case(case, criterion="loo")
    assert not tuned.status.any()
    chosen = as_tuned(case, tuned)
    reference.assert_right(chosen, tuned.fit)
    expected = [refitted_error(chosen.member(k)) for k in range(len(cases))]
    np.testing.assert_allclose(tuned.score[: len(cases)], expected, rtol=2e-4)
    np.testing.assert_allclose(tuned.noise_scale**2, tuned.score, rtol=1e-5)


def test_leave_one_out_on_a_wide_integer_design_with_a_singular_covariance(x64):
    case = random_case("cov", n=8, p=14)
    root = np.random.default_rng(0).normal(size=(14, 10))
    case = case.but(X=np.round(2 * case.X).astype(int), matrix=root @ root.T)
    tuned = tune_case(case, criterion="loo", scales=SCALES[:, None], noise_scale=0.5)
    expected = [refitted_error(widened(case, factor, 0.5)) for factor in SCALES]
    np.testing.assert_allclose(tuned.score, expected, rtol=1e-9)
    assert tuned.at_edge.all() and not tuned.status.any()


def test_many_targets_agree_with_scikit_learn(x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 4))
    y = rng.normal(size=(50, 4)) @ X.T + rng.uniform(0.3, 3, (50, 1)) * rng.normal(size=(50, 20))
    by_loo = jm.tune(X, y, jm.Gaussian(), criterion="loo", scales=SCALES, chunk_size=16)
    ridge = RidgeCV(SCALES**-2, fit_intercept=False, alpha_per_target=True).fit(X, y.T)
    np.testing.assert_allclose(by_loo.score, -ridge.best_score_, rtol=1e-9)
    np.testing.assert_allclose(by_loo.fit.coef, ridge.coef_, rtol=1e-8)
    np.testing.assert_array_equal(by_loo.at_edge, np.isin(ridge.alpha_, SCALES[[0, -1]] ** -2))

    by_evidence = jm.tune(X, y, jm.Gaussian())
    no_hyperprior = dict.fromkeys(("alpha_1", "alpha_2", "lambda_1", "lambda_2"), 0)
    for k in np.flatnonzero(~by_evidence.at_edge)[:5]:
        model = BayesianRidge(max_iter=5000, tol=1e-13, fit_intercept=False, **no_hyperprior)
        model.fit(X, y[k])
        assert by_evidence.noise_scale[k] == pytest.approx(model.alpha_**-0.5, rel=1e-8)
        assert by_evidence.prior.scale[k, 0] == pytest.approx(model.lambda_**-0.5, rel=1e-8)


def test_float32_serves_real_columns_of_very_different_sizes():
    X, y = (array.astype(np.float32) for array in load_breast_cancer(return_X_y=True))
    tuned = jm.tune(X, y, jm.Gaussian(), criterion="loo", fit_intercept=True)
    alpha = float(tuned.noise_scale / tuned.prior.scale[0]) ** 2
    ridge = RidgeCV(alpha * np.array([0.25, 1, 4]), gcv_mode="svd").fit(X.astype(np.float64), y)
    assert tuned.converged and ridge.alpha_ == alpha
    assert tuned.score == pytest.approx(-ridge.best_score_, rel=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "tpu"])
def test_a_leverage_too_near_one_for_float32_takes_more_digits_or_a_flag(backend, pretend_backend):
    if backend == "tpu":
        pretend_backend(backend)
    plain = random_case("gaussian").with_entry("X", (slice(None), 5), np.eye(N)[0])
    case = stack([plain, plain]).astype(np.float32)
    tuned = tune_case(case, criterion="loo", scales=[[1.0], [1e4]], noise_scale=1.0)
    assert tuned.converged.tolist() == [True, backend == "cpu"]
    for score, factor in zip(tuned.score[tuned.converged], (1, 1e4), strict=False):
        assert score == pytest.approx(refitted_error(widened(plain, factor, 1.0)), rel=1e-4)
    assert np.isfinite(tuned.score).all()


def test_relevance_determination_reaches_a_maximum_in_every_scale():
    cases = [*awkward_cases()[:3], rescaled(awkward_cases()[0], np.geomspace(1e-6, 1e6, P), 1e6)]
    case = standard_batch(cases).astype(np.float32)
    tuned = tune_case(case, per_feature=True)
    assert not tuned.status.any()
    chosen = as_tuned(case, tuned)
    reference.assert_right(chosen, tuned.fit)
    for k in range(3):
        best = chosen.member(k)
        score = neg_log_evidence(best)
        assert tuned.score[k] == pytest.approx(score, abs=2e-3)
        rivals = [best.but(noise_scale=best.noise_scale * change) for change in (0.98, 1.02)]
        for j in np.flatnonzero((case.scale[k] > 0) & np.isfinite(case.scale[k])):
            tried = (0.95 * best.scale[j], 1.05 * best.scale[j], 0.01, 0.1, 1)
            rivals += [best.with_entry("scale", j, scale) for scale in tried]
        assert min(map(neg_log_evidence, rivals)) >= score - 1e-5
    assert tuned.prior.scale[0, :3].all() and not tuned.prior.scale[0, 3:].all()
    assert tuned.prior.scale[2, 0] == np.inf and tuned.prior.scale[2, 4] == 0
    units = 1e6 / np.geomspace(1e-6, 1e6, P)
    np.testing.assert_allclose(tuned.fit.coef[3] / units, tuned.fit.coef[0], atol=1e-3)
