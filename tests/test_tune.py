"""Cross-validation and BIC against real refits, and `tune` under JAX's transformations."""

import jax
import numpy as np
import pytest
import reference
from calls import one_warning, prior_of, standard_batch, strict_promotion
from cases import N, P, random_case
from sklearn.linear_model import LassoCV

import jaxmap as jm

SCALES = np.geomspace(0.1, 100, 6)


def tune_case(case, **options):
    with strict_promotion():
        return jm.tune(
            case.X,
            case.y,
            prior_of(case.kind, case.arrays),
            sample_weight=case.sample_weight,
            fit_intercept=case.fit_intercept,
            **options,
        )


def squared_errors(case, answer):
    return case.sample_weight * (case.y - case.X @ answer.coef - answer.intercept) ** 2


def held_out_error(case, folds):
    errors = []
    for rows in folds:
        answer = reference.solve(case.with_entry("sample_weight", rows, 0))
        errors += list(squared_errors(case, answer)[rows])
    return np.mean(errors)


@pytest.mark.parametrize("source", [5, 0], ids=["ordinary", "repeated column"])
def test_cross_validation_agrees_with_scikit_learn(source, x64):
    case = random_case("laplace")
    case = case.with_entry("X", (slice(None), 5), case.X[:, source])
    model = LassoCV(alphas=50, tol=1e-13, max_iter=10**6).fit(case.X, case.y)
    tuned = jm.tune(
        case.X, case.y, jm.Laplace(), fit_intercept=True, scales=1 / (32 * model.alphas_)
    )
    # Its penalty grows with the rows, so it refits all 40 under a stronger one than a fold's 32.
    assert tuned.noise_scale**2 / tuned.prior.scale[0] == pytest.approx(32 * model.alpha_)
    assert tuned.score == pytest.approx(model.mse_path_.mean(1).min(), rel=1e-8)


def test_default_cross_validation_folds_the_rows_that_are_present():
    plain = random_case("elastic").but(noise_scale=1.0)
    padded = plain.with_entry("sample_weight", slice(27, None), 0).with_entry("y", 30, np.nan)
    days = plain.with_entry("X", (slice(None), 4), 738000 + np.arange(N)).with_entry("loc", 4, 0)
    cases = [plain, padded.with_entry("X", 30, np.nan), days]
    cases += [plain.but(y=np.full(N, 2.0), loc=np.zeros(P)), plain.but(sample_weight=np.zeros(N))]
    cases += [plain.with_entry("y", 0, np.nan), plain.with_entry("sample_weight", 0, -1)]
    case = standard_batch(cases).astype(np.float32)
    with one_warning(jm.ConvergenceWarning, "4 of 16"):
        tuned = jax.tree.map(np.asarray, tune_case(case))
    assert tuned.status[:7].tolist() == [0, 0, 0, 0, 0, 3, 3]
    assert tuned.at_edge[3] and (tuned.noise_scale[:5] > 0).all() and np.isnan(tuned.score[5])
    assert repr(tuned).startswith("Tuned(ElasticNet, score=float32[16], 12 CONVERGED, 4 INVALID")
    chosen = case.but(
        scale=tuned.prior.laplace_scale,
        gaussian_scale=tuned.prior.gaussian_scale,
        noise_scale=tuned.noise_scale,
    )
    for k in range(5):
        reference.assert_right(chosen.member(k), jax.tree.map(lambda x, k=k: x[k], tuned.fit))
    for k, best in enumerate(map(chosen.member, range(3))):
        folds = np.array_split(np.flatnonzero(best.sample_weight), 5)
        errors = [held_out_error(best.but(scale=best.scale * f), folds) for f in (1, 0.5, 1 / 1.15)]
        assert tuned.score[k] == pytest.approx(errors[0], rel=1e-4)
        assert tuned.noise_scale[k] ** 2 == pytest.approx(errors[0], rel=1e-4)
        assert errors[0] < min(errors[1:])


def test_fold_labels_may_be_any_whole_numbers_and_negative_ones_stay_in(x64):
    case = random_case("gaussian")
    labels = np.array([7, 2**40, -3, 0])[np.arange(N) % 4]
    folds = [np.flatnonzero(labels == label) for label in (0, 7, 2**40)]
    errors = [held_out_error(case.but(scale=case.scale * f), folds) for f in SCALES]
    tuned = tune_case(
        case, criterion="cv", folds=labels, scales=SCALES, noise_scale=case.noise_scale
    )
    assert tuned.score == pytest.approx(min(errors), rel=1e-10)
    np.testing.assert_allclose(tuned.prior.scale, case.scale * SCALES[np.argmin(errors)])
    assert tuned.noise_scale == case.noise_scale


def test_bic_counts_the_coefficients_that_leave_loc(x64):
    case = random_case("laplace").but(noise_scale=1.0)
    scores = []
    for factor in SCALES:
        answer = reference.solve(case.but(scale=case.scale * factor))
        variance = squared_errors(case, answer).mean() / case.sample_weight
        support = np.count_nonzero(answer.coef != case.loc)
        scores.append(np.log(2 * np.pi * variance).sum() + N + support * np.log(N))
    tuned = tune_case(case, criterion="bic", scales=SCALES)
    assert tuned.score == pytest.approx(min(scores), rel=1e-10)
    reference.assert_right(case.but(scale=case.scale * SCALES[np.argmin(scores)]), tuned.fit)


def test_memory_is_never_rows_by_datasets_by_scales():
    datasets, n = 100_000, 400
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, 3), (datasets, n)])
    search = jax.jit(lambda X, y: jm.tune(X, y, jm.Gaussian(), criterion="loo"))
    scratch = search.lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < datasets * n  # a quarter of y itself


@pytest.mark.parametrize(
    ("prior", "options", "message"),
    [
        (jm.Laplace(), {"criterion": "evidence"}, r"one of \('cv', 'bic', 'cv_1se'\)"),
        (jm.Gaussian(), {"criterion": "bic"}, r"one of \('evidence', 'loo', 'cv', 'cv_1se'\)"),
        (jm.Laplace(), {"per_feature": True}, "needs a Gaussian prior"),
        (jm.Gaussian(cov=np.eye(2)), {"per_feature": True}, "Give it a scale"),
        (jm.Gaussian(), {"per_feature": True, "scales": [1.0]}, "scales must be None"),
        (jm.Gaussian(), {"folds": 10}, "Pass criterion='cv'"),
        (jm.Laplace(), {"folds": 1}, "at least 2"),
        (jm.Laplace(), {"folds": [0, 1]}, r"must have shape \(..., 5\)"),
        (jm.Laplace(), {"folds": list("aabbc")}, "Encode it"),
        (jm.Laplace(), {"scales": []}, "k >= 1"),
    ],
)
def test_options_that_cannot_work_say_what_would(prior, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.tune(np.ones((5, 2)), np.ones(5), prior, **options)


def test_an_empty_batch_gives_empty_results():
    tuned = jm.tune(np.ones((5, 2)), np.ones((0, 5)), jm.Gaussian(cov=np.eye(2)))
    assert tuned.prior.cov.shape == (0, 2, 2)
    assert tuned.score.shape == tuned.fit.status.shape == (0,)
