"""Awkward values in datasets of the standard shape."""

import numpy as np
import pytest
import reference
from calls import assert_fits_right, by_dtype, fit_case, fit_each
from cases import ALL_KINDS, MAIN_KINDS, SPARSE_KINDS, N, P, random_case, rescaled, stack, take_rows
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm

pytestmark = pytest.mark.usefixtures("route")
SEPARABLE_KINDS = ("gaussian", *SPARSE_KINDS)
every_prior = pytest.mark.parametrize("kind", ALL_KINDS)


def with_duplicate_column(case):
    return case.with_entry("X", np.s_[:, 1], case.X[:, 0])


@every_prior
def test_units_change_neither_the_fit_nor_the_steps(kind, dtype):
    case, spread = random_case(kind, correlation=0.8), np.geomspace(1e-6, 1e6, P)
    units = [(1.0, 1.0), (0.01, 1.0), (1.0, 1e6), (1.0, 1e-6), (spread, 1.0), (spread[::-1], 1e3)]
    fit = assert_fits_right([rescaled(case, *unit) for unit in units], dtype)
    assert np.abs(fit.num_steps - fit.num_steps[0]).max() <= max(fit.num_steps[0] / 2, 10)


@every_prior
def test_a_day_number_column_is_as_accurate_as_a_centred_one(kind, dtype):
    days = np.arange(N, dtype=float)
    X = np.column_stack([days, *(np.sin(days * k / 2) for k in range(1, P))])
    y = X @ [0.1, 2, -1, 0, 0, 1] + 0.1 * np.random.default_rng(0).normal(size=N)
    case = random_case(kind).but(X=X, y=y)
    cases = [case.with_entry("X", np.s_[:, 0], days + first) for first in (738000, -19.5)]
    fit = assert_fits_right(cases, dtype)
    assert_allclose(fit.coef[0], fit.coef[1], atol=by_dtype(dtype, 1e-4, 1e-11))


@every_prior
def test_responses_and_columns_that_say_nothing(kind, dtype):
    case = random_case(kind)
    at_zero = case.but(loc=np.zeros(P))
    silent = [
        at_zero.but(y=np.full(N, 0.1)),
        at_zero.but(y=np.zeros(N)),
        case.but(X=np.zeros((N, P))),
        case.but(X=np.full((N, P), 0.7)),
    ]
    fit = assert_fits_right(silent, dtype)
    assert_array_equal(fit.coef, stack(silent).loc.astype(dtype))
    assert_fits_right([case.but(y=np.full(N, 0.1)), case.but(y=np.zeros(N))], dtype)


@every_prior
def test_one_column_that_says_nothing(kind, dtype):
    case = random_case(kind)
    only_in_absent_rows = case.with_entry("X", np.s_[5:, 2], 0)
    cases = [
        case.with_entry("X", np.s_[:, 2], 0),
        case.with_entry("X", np.s_[:, 2], 0.1),
        only_in_absent_rows.with_entry("sample_weight", np.s_[:5], 0),
    ]
    if kind in SEPARABLE_KINDS and kind != "gaussian":  # a flat Gaussian is flagged
        cases += [one.with_scales(np.inf) for one in cases]
    fit = assert_fits_right(cases, dtype)
    if kind in SEPARABLE_KINDS:  # under a matrix prior, the other coefficients move this one
        assert_array_equal(fit.coef[:, 2], dtype(case.loc[2]))


@every_prior
def test_duplicate_columns(kind, dtype):
    case = with_duplicate_column(random_case(kind)).but(loc=np.zeros(P))
    if kind in SEPARABLE_KINDS:
        cases = [case.with_scales(scale) for scale in (0.3, 1.0, 3.0)]
    else:
        cases = [case.but(matrix=np.eye(P))]
    fit = assert_fits_right(cases, dtype)
    if kind not in SPARSE_KINDS:
        assert_allclose(fit.coef[:, 0], fit.coef[:, 1], atol=by_dtype(dtype, 2e-4, 2e-11))


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "precision"])
def test_duplicate_columns_under_a_flat_prior_are_ill_conditioned(kind, dtype):
    case = random_case(kind)
    flat = case.but(matrix=np.zeros((P, P))) if kind == "precision" else case.with_scales(np.inf)
    cases = [with_duplicate_column(flat), flat]
    with pytest.warns(jm.ConvergenceWarning, match="ILL_CONDITIONED"):
        fit = fit_each(cases, dtype)
    assert_array_equal(fit.status, [jm.Status.ILL_CONDITIONED, jm.Status.CONVERGED])
    reference.assert_honest(stack(cases), fit)


@every_prior
def test_every_weight_zero_returns_the_prior(kind, dtype):
    case = random_case(kind).but(sample_weight=np.zeros(N))
    cases = [case, case.but(X=case.X * np.nan, y=case.y * np.nan)]
    if kind in SEPARABLE_KINDS and kind != "gaussian":
        cases.append(case.with_scales(np.inf))
    fit = assert_fits_right(cases, dtype)
    assert_array_equal(fit.coef, stack(cases).loc.astype(dtype))
    assert_array_equal(fit.intercept, 0)


@every_prior
def test_whatever_stands_in_an_absent_row_changes_nothing(kind, dtype):
    case = random_case(kind).with_entry("sample_weight", np.s_[::4], 0)
    cases = [
        case.with_entry("X", np.s_[::4], filler).with_entry("y", np.s_[::4], filler)
        for filler in (0.0, np.nan, np.inf, -1e38)
    ]
    fit = fit_each(cases, dtype)
    reference.assert_right(stack([take_rows(case, case.sample_weight > 0)] * len(cases)), fit)


def test_singular_covariances(dtype):
    rng = np.random.default_rng(0)
    roots = [rng.integers(-3, 4, (P, rank)) / 2 for rank in (1, 2, P - 1)]
    gaps = np.subtract.outer(np.arange(P), np.arange(P))
    matrices = [root @ root.T for root in roots] + [np.exp(-((gaps / 20) ** 2))]
    matrices += [np.diag([1.0, 0, 2, 0, 3, 1]), np.zeros((P, P))]
    assert_fits_right([random_case("cov").but(matrix=matrix) for matrix in matrices], dtype)


def test_singular_precisions(dtype):
    differences = [np.diff(np.eye(P), order, axis=0) for order in (1, 2)]
    matrices = [strength * d.T @ d for d in differences for strength in (1, 256)]
    matrices.append(np.zeros((P, P)))
    assert_fits_right([random_case("precision").but(matrix=matrix) for matrix in matrices], dtype)


@every_prior
def test_weights_from_one_to_a_million(kind, dtype):
    case = random_case(kind)
    weights = [np.geomspace(1, 1e6, N), np.where(np.arange(N) % 4, 1, 1e6)]
    assert_fits_right([case.but(sample_weight=each) for each in weights], dtype)


@every_prior
def test_whole_number_weights_repeat_rows(kind, dtype):
    counts = np.resize([0, 3, 1, 0, 2, 0], N)
    case = random_case(kind).but(sample_weight=counts.astype(float))
    repeated = take_rows(case, np.repeat(np.arange(N), counts)).but(sample_weight=None)
    reference.assert_right(stack([repeated]), fit_each([case], dtype))


@pytest.mark.parametrize("kind", SEPARABLE_KINDS)
def test_free_pinned_and_shrunk_coefficients(kind, dtype):
    case, scales = random_case(kind), np.array([np.inf, 0, 0.1, np.inf, 0, 0.02])
    cases = [case.with_scales(np.roll(scales, shift)) for shift in range(3)]
    cases += [case.with_scales(0), case.with_scales(np.inf)]
    batch, fit = stack(cases), assert_fits_right(cases, dtype)
    assert_array_equal(fit.coef[batch.scale == 0], batch.loc[batch.scale == 0].astype(dtype))


@pytest.mark.parametrize("kind", SPARSE_KINDS)
def test_a_tiny_laplace_scale_gives_loc_at_once(kind, dtype):
    case = random_case(kind)
    fit = assert_fits_right([case.but(scale=np.full(P, tiny)) for tiny in (1e-4, 1e-30)], dtype)
    assert (fit.coef == case.loc.astype(dtype)).all()
    assert fit.num_steps.max() <= 1


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_huge_scale_gives_least_squares(kind, dtype):
    case = random_case(kind)
    fit = fit_each([case.with_scales(huge) for huge in (1e15, 1e30)], dtype)
    reference.assert_right(stack([case.with_scales(np.inf)] * 2), fit)


def invalid_versions(case):
    spoiled = [case.but(noise_scale=value) for value in (0.0, -1.0, np.nan)]
    for value in (np.nan, np.inf):
        spoiled += [case.with_entry("X", (3, 1), value), case.with_entry("y", 3, -value)]
    spoiled += [case.with_entry("sample_weight", 3, value) for value in (-1.0, np.nan)]
    spoiled.append(case.with_entry("loc", 2, np.nan))
    for name in {"scale", "gaussian_scale"} & set(case.arrays):
        spoiled += [case.with_entry(name, 2, value) for value in (-1.0, np.nan)]
    if case.matrix is not None:
        values, vectors = np.linalg.eigh(case.matrix)
        indefinite = vectors * [-1e-3, *values[1:]] @ vectors.T
        spoiled += [case.but(matrix=indefinite), case.with_entry("matrix", (0, 0), np.nan)]
        spoiled.append(case.with_entry("matrix", (0, 1), case.matrix[0, 1] + 1e-2))
    return spoiled


@every_prior
def test_each_invalid_value_spoils_its_own_dataset_only(kind, dtype):
    case = random_case(kind)
    with pytest.warns(jm.ConvergenceWarning, match="INVALID_INPUT"):
        fit = fit_each([case, *invalid_versions(case)], dtype)
    assert_array_equal(fit.status[1:], jm.Status.INVALID_INPUT)
    assert np.isnan(fit.coef[1:]).all() and np.isnan(fit.intercept[1:]).all()
    assert fit.converged[0]
    assert_array_equal(fit.coef[0], fit_each([case], dtype).coef[0])


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_one_invalid_dataset_in_a_thousand_neither_moves_nor_slows_the_rest(kind):
    case = stack([random_case(kind, seed) for seed in range(1000)])
    clean, others = fit_case(case, np.float32), np.arange(1000) != 617
    with pytest.warns(jm.ConvergenceWarning, match="1 of 1000"):
        fit = fit_case(case.with_entry("X", (617, 3, 1), np.nan), np.float32)
    assert_array_equal(fit.converged, others)
    assert_array_equal(fit.coef[others], clean.coef[others])
    assert_array_equal(fit.num_steps[others], clean.num_steps[others])
    assert fit.num_steps[617] <= clean.num_steps.max()
