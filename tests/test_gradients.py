"""Reverse-mode derivatives in every array argument, on ordinary and awkward datasets."""

from functools import partial

import calls
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import by_dtype, fit_arrays, standard_batch, strict_promotion
from cases import MAIN_KINDS, N, P, broadcast_case, random_case
from differences import direction, readout, slope
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.usefixtures("route")
main_priors = pytest.mark.parametrize("kind", MAIN_KINDS)


@partial(jax.jit, static_argnums=(0, 1))
def _gradients(kind, method, arrays):
    def loss(arrays):
        fit = fit_arrays(kind, arrays, method=method)
        return jnp.where(fit.converged, readout(fit.coef, fit.intercept), 0).sum()

    return jax.grad(loss)(arrays)


def gradients(case, dtype):
    """Of the summed readout of the datasets that converged."""
    with strict_promotion():
        return jax.tree.map(
            np.asarray, _gradients(case.kind, calls.method, case.astype(dtype).arrays)
        )


def gradients_of_each(cases, dtype):
    batched = gradients(standard_batch(cases), dtype)
    return [{name: array[i] for name, array in batched.items()} for i in range(len(cases))]


def assert_match_differences(case, found, dtype):
    rounded = case.astype(dtype).astype(np.float64)
    for name, gradient in found.items():
        assert np.isfinite(gradient).all(), name
        change = direction(rounded, name)
        terms, expected = gradient * change, slope(rounded, {name: change})
        bound = by_dtype(dtype, 1e-3, 1e-7) * (np.abs(terms).sum() + 0.01)
        assert abs(terms.sum() - expected) <= bound, f"{name}: {terms.sum()} against {expected}"


def assert_gradients_right(cases, dtype):
    found = gradients_of_each(cases, dtype)
    for case, each in zip(cases, found, strict=True):
        assert_match_differences(case, each, dtype)
    return found


@main_priors
def test_ordinary_datasets(kind, dtype):
    assert_gradients_right([random_case(kind, seed) for seed in range(4)], dtype)


def test_a_positive_prior(x64):
    assert_gradients_right([random_case("positive", seed) for seed in range(4)], np.float64)


@pytest.mark.parametrize("kind", ["cov", "precision"])
def test_matrix_priors_with_distinct_repeated_and_zero_eigenvalues(kind, x64):
    case = random_case(kind)
    matrices = [case.matrix, np.eye(P), np.diag([1.0, 0, 2, 0, 1, 1])]
    assert_gradients_right([case.but(matrix=matrix) for matrix in matrices], np.float64)


@main_priors
def test_orthonormal_and_zero_padded_designs(kind, dtype):
    case = random_case(kind).but(sample_weight=np.ones(N)).with_scales(0.7)
    orthonormal = case.but(X=np.linalg.qr(case.X - case.X.mean(0))[0])
    padded = case.with_entry("X", np.s_[:, 4:], 0).with_entry("X", np.s_[30:], 0)
    assert_gradients_right([orthonormal, padded], dtype)


@main_priors
def test_flat_and_pinned_coefficients(kind, dtype):
    assert_gradients_right([random_case(kind).with_scales([np.inf, 0, 0.1] * 2)], dtype)


@main_priors
def test_absent_rows_have_zero_gradients_whatever_they_hold(kind, dtype):
    case = random_case(kind).with_entry("sample_weight", np.s_[:5], 0)
    holed = case.with_entry("X", np.s_[:3], np.nan).with_entry("y", np.s_[2:5], np.inf)
    for found in assert_gradients_right([case, holed], dtype):
        for name in ("X", "y", "sample_weight"):
            assert_array_equal(found[name][:5], 0)


@main_priors
def test_degenerate_datasets_have_finite_gradients(kind, dtype):
    case = random_case(kind).with_scales(0.3).but(loc=np.zeros(P))
    cases = [
        case.with_entry("X", np.s_[:, 1], case.X[:, 0]),
        case.with_entry("X", np.s_[:, 1], case.X[:, 0]).with_scales(np.inf),
        case.but(X=np.zeros((N, P))),
        case.but(y=np.zeros(N)),
        case.but(sample_weight=np.zeros(N)),
    ]
    for index, found in enumerate(gradients_of_each(cases, dtype)):
        assert [name for name in found if not np.isfinite(found[name]).all()] == [], index


@main_priors
def test_invalid_datasets_have_zero_gradients_and_spare_the_rest(kind, dtype):
    case = random_case(kind)
    spoiled = [
        case.with_entry("X", (3, 1), np.nan),
        case.with_entry("y", 3, np.inf),
        case.with_entry("sample_weight", 3, -1.0),
        case.with_entry("scale", 2, -1.0),
        case.but(noise_scale=0.0),
    ]
    valid, *invalid = gradients_of_each([case, *spoiled], dtype)
    assert_match_differences(case, valid, dtype)
    for leaf in jax.tree.leaves(invalid):
        assert_array_equal(leaf, 0)


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_shared_arguments_of_a_wide_batch_sum_over_its_valid_datasets(kind, x64):
    case = broadcast_case(kind, {"y": (3,)}, n=5, p=12)
    found = gradients(case.with_entry("y", (2, 0), np.nan), np.float64)
    assert_match_differences(case.but(y=case.y[:2]), found | {"y": found["y"][:2]}, np.float64)
