"""Posteriors of ordinary and hard datasets, against function-space formulas and simulation."""

import json
import re
from functools import cache

import jax
import numpy as np
import pytest
from calls import by_dtype, one_warning, standard_batch, strict_promotion
from cases import BATCH, N, P, broadcast_case, conditioned_case, data_file, random_case, rescaled
from numpy.testing import assert_allclose, assert_array_equal
from test_posterior_reference import (
    assert_matches,
    expected,
    low_rank_matrix,
    member,
    posterior_of,
    smoothness_matrix,
    summarise,
)

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")

MIXED_SCALES = np.array([np.inf, 0, 1, 0.1, np.inf, 3])
NEW_ROWS = 5


def run(cases, dtype=np.float32):
    """The posteriors of cases of one shape, and their summaries at their own last rows."""
    batch = standard_batch(cases).astype(dtype)
    result = posterior_of(batch.kind, batch.arrays)
    assert result.mean.dtype == result.log_evidence.dtype == dtype
    return result, summarise(result, batch.X[:, -NEW_ROWS:])


def assert_all_right(cases, dtype, tolerance):
    result, found = run(list(cases.values()), dtype)
    for index, (name, case) in enumerate(cases.items()):
        case = case.astype(dtype)
        assert result.status[index] == jm.Status.CONVERGED, name
        wanted = expected(case, case.X[-NEW_ROWS:].astype(float))
        assert_matches(member(found, index), wanted, tolerance, name)


def with_rows(case, count):
    return case.with_entry("sample_weight", slice(count, None), 0)


def hard_data(case):
    day_numbers = case.with_entry("X", (..., 0), 738000 + np.arange(len(case.y)))
    absent = case.with_entry("sample_weight", slice(3), 0).with_entry("y", slice(3), np.nan)
    return {
        "ordinary": case,
        "NaN in absent rows": absent.with_entry("X", slice(2), np.nan),
        "fewer rows than columns": with_rows(case, 4),
        "day numbers": day_numbers.with_entry("loc", 0, 0),
        "y far from zero": case.but(y=case.y + 1e5),
        "constant y": case.but(y=np.full_like(case.y, 3)),
        "a constant column": case.with_entry("X", (..., 2), 0.1),
        "duplicate columns": case.with_entry("X", (..., 2), case.X[:, 3]),
        "weights from 1 to 1e4": case.but(sample_weight=np.geomspace(1, 1e4, len(case.y))),
    }


def test_independent_priors(dtype):
    case = random_case("gaussian")
    cases = hard_data(case) | {
        "flat, pinned and shrunk": case.with_scales(MIXED_SCALES),
        "all flat": case.with_scales(np.inf),
        "all pinned": case.with_scales(0),
        "one row": with_rows(case, 1),
        "X all zero": case.but(X=0 * case.X),
        "a very tight prior": case.with_scales(1e-15),
        "κ = 300": conditioned_case("gaussian", 300).with_scales(np.inf).but(fit_intercept=True),
    }
    assert_all_right(cases, dtype, by_dtype(dtype, 1e-4, 1e-8))


@pytest.mark.parametrize("kind", ["cov", "precision"])
def test_correlated_priors(kind):
    case, places = random_case(kind), np.arange(P)
    singular = {
        "cov": {
            "rank 2": low_rank_matrix(P, 2),
            "squared exponential": np.exp(-(((places[:, None] - places) / 8) ** 2)),
        },
        "precision": {
            "smoothness": smoothness_matrix(P),
            "stiff smoothness": 2.0**18 * smoothness_matrix(P),
        },
    }[kind] | {"zero": np.zeros((P, P))}
    cases = hard_data(case) | {name: case.but(matrix=m) for name, m in singular.items()}
    assert_all_right(cases, np.float32, 2e-4)


@pytest.mark.parametrize("kind", ["gaussian", "cov", "precision"])
def test_units_change_nothing(kind):
    case = random_case(kind)
    changes = [(1.0, 1.0), (0.01, 1.0), (1.0, 1e6), (np.geomspace(1e-6, 1e6, P), 1.0)]
    result, found = run([rescaled(case, *change) for change in changes])
    assert result.converged.all()
    for index, (columns, response) in enumerate(changes):
        assert_allclose(found.std[index] * columns / response, found.std[0], rtol=1e-4)
        assert_allclose(found.predicted_std[index] / response, found.predicted_std[0], rtol=1e-4)
        # The flat intercept gives one unit of y back.
        log_evidence = found.log_evidence[index] + (N - 1) * np.log(response)
        assert_allclose(log_evidence, found.log_evidence[0], atol=1e-3)


def test_predictive_spread_is_least_at_the_mean_row():
    x = np.linspace(80, 100, N)
    case = random_case("gaussian").with_scales([np.inf, 0, 0, 0, 0, 0])
    case = case.with_entry("X", (..., 0), x).but(sample_weight=np.ones(N))
    grid = np.zeros((BATCH, NEW_ROWS, P), np.float32)
    grid[..., 0] = [0, 80, 90, 100, 120]
    result = run([case])[0]
    textbook = np.sqrt(1 / N + (grid[0, :, 0] - 90) ** 2 / np.sum((x - 90) ** 2)) * case.noise_scale
    assert_allclose(result.predictive(grid, noise=False)[1][0], textbook, rtol=1e-5)
    assert_allclose(result.intercept_std[0], textbook[0], rtol=1e-5)


@pytest.mark.parametrize("kind", ["gaussian", "cov", "precision"])
def test_an_invalid_dataset_leaves_the_others_alone(kind):
    case = random_case(kind)
    spoilt = [
        case.with_entry("X", (3, 1), np.nan),
        case.with_entry("y", 3, np.inf),
        case.with_entry("sample_weight", 3, -1),
        case.with_entry("loc", 3, np.nan),
        case.but(noise_scale=0.0),
    ]
    if kind == "gaussian":
        spoilt += [case.with_entry("scale", 2, -1), case.with_entry("scale", 2, np.nan)]
    else:
        spoilt += [case.with_entry("matrix", (0, 1), 5), case.but(matrix=-case.matrix)]
    with one_warning(jm.ConvergenceWarning, "14 of 16"):
        result, found = run([case, *spoilt])
    assert_array_equal(result.status[:8], [0] + [jm.Status.INVALID_INPUT] * 7)
    assert all(np.isnan(part).all() for part in member(found, slice(1, 8)))
    jax.tree.map(assert_array_equal, member(found, 0), member(run([case])[1], 0))
    assert repr(result) == "Posterior(mean=float32[16, 6], 2 CONVERGED, 14 INVALID_INPUT)"
    with pytest.raises(jm.FitError, match="14 INVALID_INPUT"):
        result.raise_for_status()


def test_the_spread_is_infinite_where_nothing_bounds_it():
    case = random_case("gaussian").with_scales(MIXED_SCALES)
    empty_column = case.with_entry("X", (slice(-1), 0), 0).with_entry("sample_weight", -1, 0)
    twins = case.with_entry("X", (..., 0), case.X[:, 4])
    result, found = run([with_rows(case, 0), empty_column, twins])
    assert_array_equal(result.status[:3], jm.Status.ILL_CONDITIONED)

    prior = member(found, 0)
    assert_array_equal(prior.mean, case.loc.astype(np.float32))
    assert_allclose(prior.cov, np.diag(MIXED_SCALES**2), rtol=1e-6)
    assert (prior.intercept, prior.log_evidence, prior.intercept_std) == (0, 0, np.inf)

    # Either way, all else is as if the first column were left out.
    for index, data in ((1, empty_column), (2, twins)):
        wanted = expected(data.with_entry("scale", 0, 0), data.X[-NEW_ROWS:])
        unbounded = np.isin(np.arange(P), [[0], [0, 4]][index - 1])
        assert_allclose(found.std[index], np.where(unbounded, np.inf, wanted.std), rtol=1e-4)
        assert_allclose(found.function_std[index, :-1], wanted.function_std[:-1], rtol=1e-4)
    assert np.isinf(found.function_std[1, -1])
    assert np.isfinite(found.log_evidence[1])
    assert found.log_evidence[2] == found.cov[2, 0, 0] == -found.cov[2, 0, 4] == np.inf


def test_a_smoothness_prior_alone_bounds_only_the_curvature():
    case = with_rows(random_case("precision").but(matrix=smoothness_matrix(P)), 1)
    rows = np.tile(case.X[0], (BATCH, NEW_ROWS, 1))
    rows[:, 1, :3] += [1, -2, 1]
    rows[:, 2:, :2] += [1, -1]
    std = run([case])[0].predictive(rows.astype(np.float32), noise=False)[1]
    level = case.noise_scale**2 / case.sample_weight[0]
    assert_allclose(std[0, :3] ** 2, [level, level + 1, np.inf], rtol=1e-4)


def test_rounding_that_hides_the_spread_is_reported():
    conditions = np.geomspace(1e2, 1e8, BATCH)
    cases = [conditioned_case("gaussian", c).with_scales(np.inf) for c in conditions]
    result, found = run(cases)
    assert result.converged[conditions <= 1e4].all()
    assert not result.converged[-1]
    for index in np.flatnonzero(result.converged):
        case = cases[index].but(fit_intercept=True).astype(np.float32)
        assert_allclose(found.std[index], expected(case, case.X).std, rtol=1e-2)


def assert_draws_follow(result, found, index, X_new):
    draws = 4000
    with strict_promotion():
        coef, intercept = result.sample_joint(jax.random.key(0), (2, draws // 2))
    assert coef.shape == (2, draws // 2, *result.mean.shape)
    coef, intercept = (np.asarray(x).reshape(draws, *x.shape[2:]) for x in (coef, intercept))
    wanted, error = member(found, index), 5 / np.sqrt(draws)
    values = np.c_[coef[:, index], coef[:, index] @ X_new.T + intercept[:, index, None]]
    std = np.r_[wanted.std, wanted.function_std]
    mean = np.r_[wanted.mean, wanted.predicted]
    assert (np.abs(values.mean(0, float) - mean) <= error * std).all()
    assert_allclose(values.std(0, float), std, rtol=error)
    return coef


def test_draws_have_the_posterior_distribution():
    case = random_case("gaussian", correlation=0.9).with_scales(MIXED_SCALES)
    result, found = run([case, case, with_rows(case, 0), case.but(noise_scale=-1.0)])
    coef = assert_draws_follow(result, found, 0, case.X[-NEW_ROWS:])
    assert abs(np.corrcoef(coef[:, 0, 0], coef[:, 1, 0])[0, 1]) < 0.08
    assert_array_equal(np.isinf(coef[0, 2]), np.isinf(MIXED_SCALES))
    assert np.isnan(coef[:, 3]).all()
    assert_array_equal(result.sample(jax.random.key(0), (2, 2000))[0], coef[:2000])


@cache
def wide_cases():
    case = random_case("gaussian", n=8, p=40)
    # The longest columns are all alike, so the rows settle others, which a dense part misses.
    hidden = np.c_[np.tile(1e3 * case.X[:, :1], 12), 100 * np.eye(8), case.X[:, 20:] / 100]
    return {name: c for name, c in hard_data(case).items() if name != "day numbers"} | {
        "flat, pinned and shrunk": case.with_entry("scale", slice(6), MIXED_SCALES),
        "a vague prior": case.with_scales(300.0),
        "well settled among the rest": case.but(X=hidden, loc=0 * case.loc),
    }


def test_wide_designs():
    assert_all_right(wide_cases(), np.float32, 5e-4)
    case = wide_cases()["flat, pinned and shrunk"]
    result, found = run([case, case.with_scales(np.inf), with_rows(case, 0)])
    assert_draws_follow(result, found, 0, case.X[-NEW_ROWS:])
    assert_array_equal(result.status[:3], [0, *[jm.Status.ILL_CONDITIONED] * 2])
    assert np.isinf(found.std[1]).all()
    assert_allclose(found.std[2], case.scale, rtol=1e-6)


def test_a_wide_design_builds_no_square_matrix():
    def read(X, y, key):
        result = jm.posterior(X, y, jm.Gaussian(), fit_intercept=True)
        return result, result.std, result.predictive(X), result.sample(key, 3)

    text = str(jax.make_jaxpr(read)(np.ones((60, 4000)), np.ones(60), jax.random.key(0)))
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"\w\[([\d,]+)\]", text)}
    assert (60, 4000) in shapes
    assert max(map(np.prod, shapes)) < 4000**2 / 10


def test_batches_broadcast_and_share_their_factors():
    case = broadcast_case("gaussian", {"y": (500, 1), "scale": (3,)}, n=10, p=20)
    case = case.but(fit_intercept=False, sample_weight=None).astype(np.float32)
    result = posterior_of("gaussian", case.arrays, False, chunk_size=64)
    assert max(leaf.size for leaf in jax.tree.leaves(result)) == result.mean.size
    X_new = np.random.default_rng(0).normal(size=(3, 2, 20))
    found = summarise(result, X_new)
    for index in ((0, 0), (499, 2), (77, 1)):
        assert_matches(member(found, index), expected(case.member(index), X_new[index[1]]), 1e-4)
    # In the directions that no row has, the prior's variance is all there.
    whitened = found.cov[0, 0] / np.outer(case.scale[0], case.scale[0])
    assert_allclose(np.linalg.eigvalsh(whitened)[10:], 1, rtol=1e-4)


def test_intervals_cover_truths_drawn_from_the_prior():
    rng, scores = np.random.default_rng(0), []
    batch = standard_batch([with_rows(random_case("gaussian"), 5)]).astype(np.float32)
    for _ in range(250):
        truth = batch.loc + batch.scale * rng.normal(size=(BATCH, P))
        weights = np.where(batch.sample_weight > 0, batch.sample_weight, 1)
        noise = batch.noise_scale[:, None] * rng.normal(size=(BATCH, N)) / np.sqrt(weights)
        y = (np.einsum("bnp,bp->bn", batch.X, truth) + 3 + noise).astype(np.float32)
        result = posterior_of("gaussian", batch.but(y=y).arrays)
        with strict_promotion():
            std, (predicted, spread) = result.std, result.predictive(batch.X[:, -NEW_ROWS:])
        errors = np.c_[truth - np.asarray(result.mean), y[:, -NEW_ROWS:] - np.asarray(predicted)]
        scores.append(errors / np.c_[std, spread])
    assert_allclose(np.mean(np.abs(scores) < 1.96, (0, 1)), 0.95, atol=0.012)


def test_nist_certified_standard_deviations(x64):
    """Absent rows and pinned columns pad the sets to one shape."""
    sets = json.loads(data_file("nist.json").read_text())
    sets = {name: s for name, s in sets.items() if s["residual_sd"] > 0}
    X, y, weights = np.zeros((len(sets), 82, 11)), *np.zeros((2, len(sets), 82))
    for index, problem in enumerate(sets.values()):
        x, powers, n = np.array(problem["x"]), problem["powers"], problem["n"]
        X[index, :n, : problem["p"]] = np.c_[np.ones(n), x] if powers is None else x**powers
        y[index, :n], weights[index, :n] = problem["y"], 1
    prior = jm.Gaussian(scale=np.where(X.any(1), np.inf, 0))
    noise = [problem["residual_sd"] for problem in sets.values()]
    result = jm.posterior(X, y, prior, noise_scale=noise, sample_weight=weights)
    assert result.converged.all()
    for std, (name, problem) in zip(np.asarray(result.std), sets.items(), strict=True):
        tolerance = 1e-6 if name == "Filip" else 1e-11
        assert_allclose(std[: problem["p"]], problem["coef_sd"], rtol=tolerance, err_msg=name)


def test_an_empty_batch_gives_empty_results():
    def read(X, y):
        result = jm.posterior(X, y, jm.Gaussian()).online().update(X, y)
        return result.log_evidence, result.cov, result.sample(jax.random.key(0), 2)

    shapes = jax.eval_shape(read, np.ones((0, 5, 3)), np.ones((0, 5)))
    assert [x.shape for x in shapes] == [(0,), (0, 3, 3), (2, 0, 3)]


def test_mistakes_are_named():
    case = random_case("gaussian")
    result, X, y = run([case])[0], case.X, case.y
    mistakes = {
        "jaxmap.fit finds its mode": lambda: jm.posterior(X, y, jm.Laplace()),
        "chunk_size must be at least 1": lambda: jm.posterior(X, y, jm.Gaussian(), chunk_size=0),
        "Drop its last axis": lambda: result.update(X, y[:, None]),
        "X must have shape (..., m, 6)": lambda: result.update(X[0], y[0]),
        "X_new must have shape (..., m, 6)": lambda: result.predictive(X.T),
        "the posterior (16,), X_new (3,)": lambda: result.predictive(np.ones((3, 1, P))),
        "the posterior (16,), the new rows (3,)": lambda: result.update(X, np.ones((3, N))),
        "does not broadcast to batch_shape (3,)": lambda: result.online(3),
        "whole numbers": lambda: result.sample(jax.random.key(0), 2.5),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            mistake()
