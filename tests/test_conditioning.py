"""From well conditioned to hopeless: right where that is promised, and never silently wrong."""

import numpy as np
import pytest
from calls import by_dtype, fit_case, standard_batch
from cases import BATCH, N, P, conditioned_case, random_case, stack
from reference import assert_right, assert_right_where_promised, is_promised

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
both_routes = pytest.mark.usefixtures("route")
SHAPES = {"tall": (N, P), "many columns": (80, 24), "wide": (12, 30)}


def sweep(kind, conditions, shape, residual=0.1):
    cases = [
        conditioned_case(kind, condition, seed, *shape, residual=residual)
        for seed, condition in enumerate(conditions)
    ]
    return stack(cases)


@pytest.mark.parametrize("shape", SHAPES)
@both_routes
def test_gaussian_fits_keep_the_promise(shape, dtype):
    case = sweep("gaussian", np.geomspace(1, 1e7, 64), SHAPES[shape])
    assert sum(is_promised(case.member(index)) for index in range(64)) >= 24
    assert_right_where_promised(case, fit_case(case, dtype))


@both_routes
def test_large_gram_matrices_keep_the_promise(dtype):
    case = sweep("gaussian", np.geomspace(1, 1e7, 24), (120, 75))
    assert_right_where_promised(case, fit_case(case, dtype))


@pytest.mark.parametrize("shape", SHAPES)
@both_routes
def test_large_residuals_are_never_silently_wrong(shape, dtype):
    for residual in (30, 1e4):
        case = sweep("gaussian", np.geomspace(10, 1e7, 64), SHAPES[shape], residual)
        assert_right_where_promised(case, fit_case(case, dtype))


@pytest.mark.parametrize("shape", ["tall", "wide"])
@both_routes
def test_a_shared_design_keeps_the_promise(shape, dtype):
    for condition in np.geomspace(1, 1e7, 15):
        case = conditioned_case("gaussian", condition, 0, *SHAPES[shape])
        coefs = np.random.default_rng(0).normal(size=(8, case.X.shape[1]))
        case = case.but(y=case.y + coefs @ case.X.T)
        assert_right_where_promised(case, fit_case(case, dtype))


@pytest.mark.parametrize("method", ["qr", "solve"])
def test_named_methods_keep_the_promise(method):
    case = sweep("gaussian", np.geomspace(1, 1e7, 64), SHAPES["tall"])
    assert_right_where_promised(case, fit_case(case, np.float32, method=method))


@pytest.mark.parametrize("shape", SHAPES)
@both_routes
def test_laplace_fits_are_right_under_almost_no_penalty(shape, dtype):
    case = sweep("laplace", np.geomspace(1, by_dtype(dtype, 1e5, 1e6), BATCH), SHAPES[shape])
    assert_right(case, fit_case(case, dtype))


@pytest.mark.parametrize("kind", ["laplace", "positive", "elastic"])
@both_routes
def test_sparse_fits_are_right_on_nearly_parallel_columns(kind, dtype):
    for gap in (1e-1, 1e-2, 1e-4, 1e-6):
        cases = [random_case(kind, seed, correlation=1 - gap) for seed in range(4)]
        case = standard_batch([c.but(scale=c.scale * f) for c in cases for f in (1, 10, 1e2, 1e3)])
        assert_right(case, fit_case(case, dtype))


@pytest.mark.compiled
def test_an_answer_so_wild_that_its_length_overflows_is_not_trusted():
    """Many faint priors on one design with a heavy row, whose small eigenvalues are rounding."""
    rng = np.random.default_rng(0)
    X = np.float32(np.concatenate([rng.random((8, 1, 47, 10)), np.full((8, 1, 1, 10), 1e6)], 2))
    truth = rng.normal(size=10)
    y, noise = np.float32(X @ truth), np.geomspace(1e-7, 1e-3, 16, dtype="f4")
    fit = jm.fit(X, y, jm.Gaussian(scale=2), noise_scale=noise, method="jax")
    exact = np.linalg.pinv(np.float64(X)) @ np.float64(y)[..., None]
    assert np.all(fit.converged)
    assert np.abs(fit.coef - exact[..., 0]).max() < 1e-2
