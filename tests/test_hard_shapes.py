"""Very tall, very wide, tiny and empty problems."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from calls import fit_arrays, fit_case
from cases import MAIN_KINDS, N, P, random_case, stack
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_right, solve

pytestmark = [pytest.mark.parametrize("kind", MAIN_KINDS), pytest.mark.usefixtures("route")]


@pytest.mark.parametrize(("n", "p"), [(4, 10), (1, 3), (12, 1)])
def test_few_rows_or_one_column(n, p, kind, dtype):
    case = stack([random_case(kind, seed, n, p, fit_intercept=n > 1) for seed in range(8)])
    assert_right(case, fit_case(case, dtype))


def test_a_wide_problem_never_builds_a_square_matrix(kind, dtype):
    case = random_case(kind, n=60, p=4000)
    if kind == "gaussian":
        case = case.but(scale=case.scale / 10)
    arrays = case.astype(dtype).arrays
    lowered = jax.jit(partial(fit_arrays, kind)).lower(arrays)
    assert not re.search(r"4\d\d\dx4\d\d\dx", lowered.as_text())
    assert_right(case, lowered.compile()(arrays))


def test_half_a_million_rows_with_rare_indicator_columns(kind, dtype):
    rng, n = np.random.default_rng(0), 500_000
    X = np.zeros((n, 3))
    X[:, 0] = 3 + rng.normal(size=n)
    X[rng.choice(n, 5, replace=False), 1] = X[rng.choice(n, 5, replace=False), 2] = 1
    y = X @ [1.0, 4.0, -3.0] + 2 + 0.1 * rng.normal(size=n)
    case = random_case(kind, p=3).but(X=X, y=y, sample_weight=None).with_scales(10.0)
    fit = fit_case(case, dtype)
    assert_right(case, fit)
    # The rare columns are too light for a norm over all columns to notice an error in them.
    assert_allclose(fit.coef, solve(case.astype(dtype)).coef, rtol=1e-2)


def test_no_rows_return_the_prior(kind, dtype):
    case = random_case(kind, n=0).with_scales([9, 0, 1, 1, 1, 1])
    fit = fit_case(case, dtype)
    assert_array_equal(fit.coef, case.loc.astype(dtype))
    assert fit.intercept == 0 and fit.converged


def test_an_empty_batch_gives_empty_results(kind, dtype):
    fit = fit_case(random_case(kind).but(y=np.zeros((3, 0, N))), dtype)
    assert fit.coef.shape == (3, 0, P)
    assert {leaf.shape for leaf in (fit.intercept, fit.status, fit.num_steps)} == {(3, 0)}
