"""Ordinary fits: every prior and method, the options, and the result."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from calls import assert_fits_right, by_dtype, fit_case, fit_each, one_warning
from cases import ALL_KINDS, BATCH, MAIN_KINDS, N, P, random_batch, random_case, stack
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_right

import jaxmap as jm


def correlated_batch(kind):
    """Problems that no solver finishes in a step or two."""
    case = random_batch(kind, correlation=0.98)
    return case.but(scale=case.scale * 30)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_default_fit_is_right(kind, dtype):
    case = random_batch(kind)
    fit = fit_case(case, dtype)
    assert_right(case, fit)
    assert fit.status.dtype == np.int32 and fit.converged.all()
    assert fit.num_steps.shape == fit.optimality.shape == (BATCH,)
    assert fit.optimality.min() >= 0 and fit.optimality.max() < by_dtype(dtype, 1e-4, 1e-11)


@pytest.mark.parametrize("kind", ["gaussian", "laplace", "positive", "elastic"])
def test_optimality_conditions_hold(kind, dtype):
    case = random_batch(kind).astype(dtype)
    for index, coef in enumerate(fit_case(case, dtype).coef):
        violation = reference.optimality_violation(case.member(index), coef)
        assert violation < by_dtype(dtype, 1e-4, 1e-11)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("gaussian", "solve"),
        ("gaussian", "qr"),
        ("cov", "solve"),
        ("precision", "qr"),
        ("laplace", "fista"),
        ("elastic", "fista"),
    ],
)
def test_named_methods_are_right(kind, method, dtype):
    case = random_batch(kind)
    assert_right(case, fit_case(case, dtype, method=method))


def test_positive_elastic_net_with_default_model_arguments():
    X, y = np.eye(3, dtype=np.float32), np.float32([5, 0.5, -5])
    fit = jm.fit(X, y, jm.ElasticNet(positive=True))
    assert_allclose(fit.coef, [(5 - 1) / 2, 0, 0], rtol=1e-5)
    assert fit.intercept == 0 and fit.status.shape == ()


@pytest.mark.usefixtures("route")
def test_where_a_fit_starts_changes_its_steps_and_not_its_answer():
    case = correlated_batch("laplace")
    cold = fit_case(case, np.float32)
    warm = fit_case(case, np.float32, init=cold.coef)
    assert_right(case, warm)
    assert warm.num_steps.sum() < cold.num_steps.sum()
    for start in (1e3, np.nan, np.inf):
        init = np.full((BATCH, P), start, np.float32)
        assert_right(case, fit_case(case, np.float32, init=init))


def test_tol_bounds_the_optimality(x64):
    case = correlated_batch("laplace")
    loose, tight = (fit_case(case, np.float64, method="fista", tol=tol) for tol in (0.1, 1e-10))
    assert loose.converged.all() and loose.optimality.max() <= 0.1
    assert tight.converged.all() and tight.optimality.max() <= 1e-10
    assert loose.num_steps.sum() < tight.num_steps.sum() and loose.optimality.max() > 1e-6


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
@pytest.mark.usefixtures("route")
def test_a_tol_below_rounding_is_ill_conditioned_promptly(kind):
    case = correlated_batch(kind)
    with pytest.warns(jm.ConvergenceWarning, match="ILL_CONDITIONED"):
        fit = fit_case(case, np.float32, tol=1e-20, max_steps=100_000)
    # Rounding may happen to leave no violation at all.
    assert_array_equal(fit.status, np.where(fit.optimality > 1e-20, jm.Status.ILL_CONDITIONED, 0))
    assert fit.num_steps.max() < 5000
    assert_right(case, dataclasses.replace(fit, status=np.zeros_like(fit.status)))


@pytest.mark.parametrize("kind", ["laplace", "elastic"])
@pytest.mark.usefixtures("route")
def test_too_few_steps_give_the_best_point_so_far_and_one_warning(kind, dtype):
    case = random_batch(kind, p=24, correlation=0.98)
    case = case.but(scale=case.scale * 30).astype(dtype)
    with one_warning(jm.ConvergenceWarning, "MAX_STEPS"):
        fit = fit_case(case, dtype, max_steps=1)
    assert set(fit.status) <= {jm.Status.CONVERGED, jm.Status.MAX_STEPS}
    assert fit.num_steps.max() <= 1
    reference.assert_honest(case, fit)
    for index, coef in enumerate(fit.coef):
        one = case.member(index)
        assert reference.objective_excess(one, coef) < reference.objective_excess(one, one.loc)


@pytest.mark.parametrize("shape", [(3, P), (BATCH, 3, P), (2, 1, 3, P)])
def test_predict_broadcasts(shape):
    fit = fit_case(random_batch("gaussian"), np.float32)
    X_new = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = (X_new @ fit.coef[..., None])[..., 0] + fit.intercept[:, None]
    assert_allclose(fit.predict(X_new), expected, atol=1e-5)


def test_a_fit_is_an_immutable_pytree_with_a_short_repr():
    fit = fit_case(random_batch("gaussian"), np.float32)
    assert isinstance(jax.jit(lambda same: same)(fit), jm.Fit)
    assert "CONVERGED" in repr(fit) and len(repr(fit)) < 200
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None


def test_failures_are_counted_in_one_warning_and_raised_on_request():
    good = random_case("gaussian")
    assert_fits_right([good], np.float32).raise_for_status()
    with one_warning(jm.ConvergenceWarning, "3 INVALID_INPUT"):
        fit = fit_each([good] * (BATCH - 3) + [good.but(noise_scale=-1.0)] * 3, np.float32)
    with pytest.raises(jm.FitError, match="3 INVALID_INPUT"):
        fit.raise_for_status()


def test_statuses_have_fixed_numbers_and_remedies():
    names = ["CONVERGED", "MAX_STEPS", "ILL_CONDITIONED", "INVALID_INPUT"]
    assert [jm.Status(number).name for number in range(4)] == names
    assert "max_steps" in jm.Status.MAX_STEPS.message
    assert "float64" in jm.Status.ILL_CONDITIONED.message
    assert "sample_weight" in jm.Status.INVALID_INPUT.message


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_the_choices_made_for_accelerators_are_right(backend, pretend_backend):
    pretend_backend(backend)
    for kind in MAIN_KINDS[:2]:
        case = stack([random_case(kind, seed, N, 20, correlation=seed / 70) for seed in range(70)])
        assert_right(case, fit_case(case, np.float32))
