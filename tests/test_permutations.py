"""Permutation tests, against SciPy's exact ones, refits, and the null's family-wise rate."""

import itertools

import jax
import numpy as np
import pytest
from calls import strict_promotion
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmap as jm

KEY, LEVEL, rng = jax.random.key(0), {"fit_intercept": True}, np.random.default_rng(0)
Y = np.float32(rng.normal(size=(4, 9)) + np.c_[0:4] * (np.arange(9) < 4))


def test_few_distinct_draws_are_all_made():
    two = jm.permutation_test(KEY, np.c_[:9] < 4, Y, [1], alternative="greater", **LEVEL)
    exact = stats.ttest_ind(
        Y[:, :4], Y[:, 4:], axis=1, alternative="greater", method=stats.PermutationMethod()
    )
    assert_allclose([two.statistic, two.p_value], [exact.statistic, exact.pvalue], 1e-5)
    one = jm.permutation_test(KEY, np.ones((9, 1)), Y, [1])
    signs = np.array(list(itertools.product([1, -1], repeat=9)))[:, None]
    sizes = np.abs(stats.ttest_1samp(signs * np.float64(Y), 0, axis=-1).statistic)
    assert_allclose(one.p_value, np.mean(sizes >= sizes[0], 0), 1e-6)
    assert_allclose(one.family_p_value, np.mean(sizes.max(1, keepdims=True) >= sizes[0], 0), 1e-6)


def test_draws_within_blocks_are_refits_of_freedman_and_lane():
    rng, blocks = np.random.default_rng(1), np.arange(9) % 2
    X, weights = np.float32(rng.normal(size=(9, 2))), np.float32(rng.uniform(1, 2, (4, 9)))
    weights[1, 3] = weights[2, :2] = 0
    model = {"blocks": blocks, "sample_weight": weights} | LEVEL
    with strict_promotion():
        exact = jm.permutation_test(KEY, X, Y, [1, -1], **model)
    drawn = jax.jit(lambda X: jm.permutation_test(KEY, X, Y, [1, -1], draws=3000, **model))(X)
    for k, roots in enumerate(np.sqrt(np.float64(weights))):
        rows = (np.c_[X[:, 0], X.sum(1), np.eye(2)[blocks], Y[k]] * roots[:, None])[roots > 0]
        rest = rows[:, 4] - rows[:, 1:4] @ np.linalg.lstsq(rows[:, 1:4], rows[:, 4])[0]
        members = [np.flatnonzero(blocks[roots > 0] == block) for block in (0, 1)]
        orders = np.array(
            [a + b for a, b in itertools.product(*map(itertools.permutations, members))]
        )
        coef, misfit, *_ = np.linalg.lstsq(rows[orders[0], :4], rest[orders].T)
        sizes = np.abs(coef[0]) / np.sqrt(misfit)
        assert_allclose(exact.p_value[k], np.mean(sizes >= sizes[0] * (1 - 1e-9)), atol=1e-3)
    assert_allclose(drawn.p_value, exact.p_value, atol=0.03)


def test_a_level_is_tested_as_with_its_column_centred():
    age, y = np.float32(np.c_[20:65:5]), Y + 2
    centred = jm.permutation_test(KEY, age - 45, y, "intercept", **LEVEL)
    level = lambda y: jm.permutation_test(KEY, age, y, {"intercept": 1, 0: 45}, **LEVEL)  # noqa: E731
    for found in level(y), jax.jit(level)(y):
        assert_allclose(found.p_value, centred.p_value, 1e-6)
    assert_allclose(centred.p_value * 2**8, np.round(centred.p_value * 2**8), 1e-5)


def test_flips_beside_many_covariates_keep_their_rate():
    rng = np.random.default_rng(3)
    X, y = np.float32(rng.normal(size=(12, 5))), np.float32(rng.normal(size=(4000, 12)))
    p = jm.permutation_test(KEY, X - X.mean(0), y, "intercept", **LEVEL).p_value
    assert 0.02 < np.mean(p < 0.05) < 0.06


@pytest.mark.parametrize("level", [0, 1000])
def test_ties_count_wherever_they_lie(level, dtype):
    tenths = np.array([2, 5, 3, 6, 7, 2, 5, 20, 5, 13, 12, 7, 2, 2])
    sums = np.array([tenths[[*rows]].sum() for rows in itertools.combinations(range(14), 7)])
    wanted = np.mean(abs(2 * sums - tenths.sum()) >= abs(2 * sums[0] - tenths.sum()))
    found = jm.permutation_test(
        KEY, dtype(np.c_[:14] // 7), dtype(level + tenths / 10), [1], **LEVEL
    )
    assert_allclose(found.p_value, wanted, 1e-5)


def test_the_family_wise_rate_holds_for_correlated_datasets_and_a_confounder():
    rng, n = np.random.default_rng(2), 20
    X = rng.normal(size=(n, 2)) @ [[1, 1], [0, 0.5]]
    y = 3 * X[:, 1] + rng.normal(size=(1000, 1, n)) + rng.normal(size=(1000, 8, n))

    def smallest(key, y):
        return jm.permutation_test(key, X, y, [1, 0], draws=99, **LEVEL).family_p_value.min()

    assert 0.03 < np.mean(jax.vmap(smallest)(jax.random.split(KEY, 1000), y) < 0.0501) < 0.07


def test_bad_datasets_and_devices_change_no_other_answer():
    X, y = np.float32(np.c_[:9] ** 2), np.r_[Y, np.full((3, 9), 0.3), np.full((1, 9), np.nan)]
    alone = jm.permutation_test(KEY, X, Y, [1], draws=200, **LEVEL)
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    y = jax.device_put(np.float32(y), jax.NamedSharding(mesh, jax.P("batch")))
    with pytest.warns(jm.ConvergenceWarning, match="fits y exactly"):
        test = jm.permutation_test(KEY, X, y, [1], draws=200, **LEVEL)
    assert test.status.tolist() == [0, 0, 0, 0, 2, 2, 2, 3]
    assert_array_equal(test.family_p_value, [*alone.family_p_value, *[np.nan] * 4])
    with pytest.raises(ValueError, match="blocks allow no permutation"):
        jm.permutation_test(KEY, X, Y, [1], draws=200, blocks=np.arange(9), **LEVEL)


@pytest.mark.parametrize("key", [0, None, jax.random.split(KEY)])
def test_a_seed_or_several_keys_are_refused(key):
    with pytest.raises(TypeError, match="one random key"):
        jm.permutation_test(key, np.c_[:9], Y, [1])
