"""Seeded random problems are right, and stay so under changes that should not matter."""

import jax
import numpy as np
import pytest
from calls import fit_case, fit_each
from cases import ALL_KINDS, BATCH, N, P, broadcast_case, random_case, rescaled, stack, take_rows
from reference import assert_right, solve

every_prior = pytest.mark.parametrize("kind", ALL_KINDS)


def varied_case(kind, seed, n=N):
    """Correlation, weights, absent rows and the strength of the prior, all drawn at random."""
    rng = np.random.default_rng(seed)
    case = random_case(kind, seed, n, correlation=rng.choice([0, 0.5, 0.9, 0.99]))
    weights = rng.lognormal(0, rng.choice([0, 1, 2]), n) * (rng.random(n) > rng.choice([0, 0.4]))
    name = "scale" if case.matrix is None else "matrix"
    return case.but(sample_weight=weights, **{name: case.arrays[name] * 10 ** rng.uniform(-1, 2)})


def varied_cases(kind, n=N):
    return [varied_case(kind, seed, n) for seed in range(BATCH)]


def with_coef(fit, coef, intercept):
    return type(fit)(**vars(fit) | {"coef": coef, "intercept": intercept})


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_broadcast_patterns(seed):
    rng, kind = np.random.default_rng(seed), ALL_KINDS[seed % len(ALL_KINDS)]
    dtype = np.float32 if seed < 8 else np.float64
    n, p = int(rng.choice([3, 9, 33, 130])), int(rng.choice([2, 7, 17, 35]))
    shapes = [(), (), (3,), (2, 1), (2, 3)]
    batches = {name: shapes[rng.integers(5)] for name in random_case(kind).arrays}
    options = {"correlation": rng.choice([0, 0.6, 0.95]), "fit_intercept": bool(rng.integers(2))}
    case = broadcast_case(kind, batches, seed, n=n, p=p, **options)
    with jax.enable_x64(dtype == np.float64):
        assert_right(case, fit_case(case, dtype))


@every_prior
def test_random_weights_correlations_and_priors(kind, dtype):
    for first in range(0, 4 * BATCH, BATCH):
        case = stack([varied_case(kind, first + seed) for seed in range(BATCH)])
        assert_right(case, fit_case(case, dtype))


@every_prior
def test_rescaling_changes_nothing(kind, dtype):
    # Powers of two leave the rounded inputs the same problem.
    columns, response = 2.0 ** np.random.default_rng(0).integers(-15, 15, P), 2.0**-9
    cases = varied_cases(kind)
    fit = fit_each([rescaled(case, columns, response) for case in cases], dtype)
    restored = with_coef(
        fit, fit.coef * (columns / response).astype(dtype), fit.intercept / response
    )
    assert_right(stack(cases), restored)


@every_prior
def test_permuting_rows_and_columns_changes_nothing(kind, dtype):
    rng = np.random.default_rng(0)
    rows, columns = rng.permutation(N), rng.permutation(P)

    def permuted(case):
        case, by_column = take_rows(case, rows), ("X", "loc", "scale", "gaussian_scale")
        case = case.but(**{k: a[..., columns] for k, a in case.arrays.items() if k in by_column})
        return case if case.matrix is None else case.but(matrix=case.matrix[columns][:, columns])

    cases = varied_cases(kind)
    fit = fit_each([permuted(case) for case in cases], dtype)
    assert_right(stack(cases), with_coef(fit, fit.coef[:, np.argsort(columns)], fit.intercept))


@every_prior
@pytest.mark.parametrize("rows", [4, 25])
def test_padding_with_absent_rows_changes_nothing(rows, kind, dtype):
    places = np.random.default_rng(0).permutation(N)
    absent = places >= rows

    def padded(case):
        case = take_rows(case, places % rows).with_entry("sample_weight", absent, 0)
        return case.with_entry("X", absent, np.nan).with_entry("y", absent, np.nan)

    cases = [random_case(kind, seed, rows) for seed in range(BATCH)]
    assert_right(stack(cases), fit_each([padded(case) for case in cases], dtype))


@every_prior
@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_neighbours_in_the_batch_change_nothing(kind, dtype):
    case, hard = random_case(kind), random_case(kind, 1, correlation=1 - 1e-8)
    if hard.matrix is None:
        hard = hard.with_scales(1e6)
    neighbours = [hard, rescaled(case, 1e-6, 1e6), case.with_entry("y", 0, np.nan)]
    support = solve(case).coef != case.loc
    for place, neighbour in zip((0, 7, BATCH - 1), neighbours, strict=True):
        fit = fit_each([case if i == place else neighbour for i in range(BATCH)], dtype)
        own = jax.tree.map(lambda leaf, place=place: leaf[place], fit)
        assert_right(case, own)
        np.testing.assert_array_equal(own.coef != case.loc.astype(dtype), support)
