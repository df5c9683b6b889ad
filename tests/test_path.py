"""Every point of a path is the fit at that scale, by the float64 reference and by scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import one_warning, prior_of, standard_batch, strict_promotion
from cases import BATCH, N, P, random_batch, random_case, rescaled
from differences import direction, readout, slope
from reference import assert_right
from sklearn.linear_model import lasso_path

import jaxmap as jm

SCALES = np.array([3.0, 0.02, 100.0, 0.4])


def path_of(case, scales=None, prior=None):
    with strict_promotion():
        return jm.path(
            case.X,
            case.y,
            prior or prior_of(case.kind, case.arrays),
            scales,
            noise_scale=case.noise_scale,
            sample_weight=case.sample_weight,
            fit_intercept=case.fit_intercept,
        )


def at_factor(case, factor):
    """The case whose plain fit the path must give at this factor, or at one a dataset."""
    factor = np.asarray(factor, np.float64)
    if case.matrix is None:
        return case.but(scale=case.scale * factor[..., None])
    power = 2 if case.kind == "cov" else -2
    return case.but(matrix=case.matrix * factor[..., None, None] ** power)


def assert_points_right(case, result, points):
    result = jax.tree.map(np.asarray, result)
    for k in points:
        fit = jax.tree.map(lambda leaf, k=k: np.take(leaf, k, result.scales.ndim - 1), result.fit)
        assert_right(at_factor(case, result.scales[..., k]), fit)


def awkward_cases(kind):
    plain = random_case(kind)
    weights = np.geomspace(1, 1e3, N)
    absent = plain.with_entry("sample_weight", 3, 0).with_entry("X", 3, np.nan)
    mixed = plain.with_entry("scale", 0, np.inf).with_entry("scale", 1, 0)
    return [
        plain,
        plain.but(sample_weight=weights),
        absent.with_entry("y", 3, np.nan),
        mixed,
        rescaled(plain, np.geomspace(1e-6, 1e6, P), 1e6),
        random_case(kind, 1, correlation=0.9),
        plain.with_entry("X", (slice(None), 2), 7.0),
    ]


@pytest.mark.parametrize("kind", ["laplace", "positive"])
def test_a_default_sparse_path_starts_where_the_first_coefficient_is_about_to_leave(kind):
    case = standard_batch(awkward_cases(kind)).astype(np.float32)
    result = path_of(case)
    at_loc = (np.asarray(result.fit.coef) == case.loc[:, None]) | np.isinf(case.scale)[:, None]
    assert at_loc[:, 0].all()
    assert not at_loc[:, 1].all(-1).any()
    np.testing.assert_allclose(result.scales[:, -1] / result.scales[:, 0], 1000, rtol=1e-5)
    assert_points_right(case, result, [0, 1, 20, 49])


def test_a_default_gaussian_path_runs_from_loc_to_least_squares():
    case = standard_batch(awkward_cases("gaussian")).astype(np.float32)
    result = path_of(case)
    assert (np.diff(result.scales) > 0).all()
    assert_points_right(case, result, [0, 25, 49])
    first, last = (np.asarray(result.fit.coef[0, k]) - case.loc[0] for k in (0, -1))
    assert np.linalg.norm(first) < 0.011 * np.linalg.norm(last)
    assert_right(case.member(0).with_scales(np.inf), jax.tree.map(lambda x: x[0, -1], result.fit))
    np.testing.assert_allclose(result.scales[4], result.scales[0], rtol=1e-4)


@pytest.mark.parametrize("kind", ["cov", "precision", "elastic"])
def test_factors_in_any_order_scale_the_right_parameter(kind, x64):
    case = random_batch(kind)
    assert_points_right(case, path_of(case, SCALES), range(len(SCALES)))


def test_a_wide_path_agrees_with_scikit_learn_and_builds_no_square_matrix(x64):
    case = random_case("laplace", n=12, p=301)
    alphas, expected, _ = lasso_path(case.X, case.y, alphas=50, tol=1e-13, max_iter=10**6)
    result = jm.path(case.X, case.y, jm.Laplace())
    np.testing.assert_allclose(1 / (12 * result.scales), alphas, rtol=1e-9)
    np.testing.assert_allclose(result.fit.coef, expected.T, atol=1e-6)
    assert "301,301" not in str(jax.make_jaxpr(lambda X: jm.path(X, case.y, jm.Laplace()))(case.X))


def test_bad_datasets_and_datasets_without_rows_leave_the_rest_alone():
    plain = random_case("laplace")
    cases = [plain, plain.with_entry("y", 0, np.nan), plain.but(noise_scale=-1.0)]
    cases += [plain.but(sample_weight=np.zeros(N)), plain.but(y=np.full(N, 3.0), loc=np.zeros(P))]
    case = standard_batch(cases).astype(np.float32)
    with one_warning(jm.ConvergenceWarning, "INVALID_INPUT"):
        result = path_of(case)
    np.testing.assert_array_equal(result.fit.status[:5], np.tile([[0], [3], [3], [0], [0]], 50))
    assert np.isnan(result.fit.coef[1:3]).all() and np.isnan(result.scales[1:3]).all()
    assert (result.fit.coef[3:5] == case.loc[3:5, None]).all()
    assert np.isfinite(result.scales[3:5]).all()
    assert_points_right(case.member(0), jax.tree.map(lambda leaf: leaf[0], result), [10])


def test_a_factor_that_is_not_positive_and_finite_spoils_only_its_own_point(x64):
    case = random_batch("elastic")
    with pytest.warns(jm.ConvergenceWarning):
        result = path_of(case, np.array([-1.0, 2.0, np.nan, 0.0]))
    np.testing.assert_array_equal(result.fit.status, np.tile([3, 0, 3, 3], (BATCH, 1)))
    assert_points_right(case, result, [1])


def test_derivatives_match_finite_differences(x64):
    case = random_case("laplace").with_entry("scale", 0, np.inf)
    scales, prior = np.array([0.5, 3.0]), jm.Laplace(case.loc, case.scale)

    def loss(y, scales):
        fit = path_of(case.but(y=y), scales, prior=prior).fit
        return readout(fit.coef, fit.intercept).sum()

    by_y, by_scales = jax.jit(jax.grad(loss, (0, 1)))(case.y, scales)
    change, points = direction(case, "y"), [at_factor(case, factor) for factor in scales]
    assert by_y @ change == pytest.approx(sum(slope(at, {"y": change}) for at in points), rel=1e-6)
    widening = {"scale": np.where(np.isinf(case.scale), 0, case.scale)}
    np.testing.assert_allclose(by_scales, [slope(at, widening) for at in points], rtol=1e-6)


def test_predictions_have_an_axis_of_factors():
    case = standard_batch(awkward_cases("gaussian")).astype(np.float32)
    result, X_new = path_of(case), np.random.default_rng(0).normal(size=(BATCH, 3, P))
    expected = np.einsum("bkp,bmp->bkm", result.fit.coef, X_new) + result.fit.intercept[..., None]
    np.testing.assert_allclose(result.predict(X_new)[:4], expected[:4], atol=1e-4)
    assert repr(result).startswith("Path(scales=float32[16, 50], fit=Fit(coef=float32[16, 50, 6]")
    with pytest.raises(ValueError, match=r"has shape \(6,\)"):
        result.predict(X_new[0, 0])


def test_shapes_are_checked_and_an_empty_batch_is_empty():
    X, y = jnp.ones((5, 2)), jnp.ones((3, 5))
    assert jm.path(X, y[:0], jm.Laplace(), SCALES).fit.coef.shape == (0, 4, 2)
    with pytest.raises(ValueError, match="lists factors"):
        jm.path(X, y, jm.Laplace(), 30)
    with pytest.raises(ValueError, match=r"scales \(2,\)"):
        jm.path(X, y, jm.Laplace(), jnp.ones((2, 4)))
