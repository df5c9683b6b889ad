"""A summary, however it was put together, fits as all its rows do, or says that it cannot."""

import functools

import jax
import numpy as np
import pytest
import reference
from calls import one_warning, prior_of, standard_batch, strict_promotion
from cases import BATCH, N, P, broadcast_case, conditioned_case, random_batch, random_case, rescaled
from reference import assert_right, assert_right_where_promised

import jaxmap as jm
from jaxmap._streaming import summary
from jaxmap._streaming.summary import RowSummary, summarize

# Every summary is built from parts of N rows, so that all share their compilations.
ROWS = 3 * N


def part_of(case, rows):
    X, y, weights = case.X[..., rows, :], case.y[..., rows], case.sample_weight[..., rows]
    with strict_promotion():
        return summarize(X, y, sample_weight=weights)


def merged(parts):
    with strict_promotion():
        return functools.reduce(RowSummary.merge, parts)


def summary_of(case):
    return merged(part_of(case, slice(k, k + N)) for k in range(0, case.X.shape[-2], N))


def fit_summary(whole, case):
    prior = prior_of(case.kind, case.arrays)
    with strict_promotion():
        return whole.fit(prior, noise_scale=case.noise_scale, fit_intercept=case.fit_intercept)


def fitted(cases):
    case = standard_batch(cases).astype(np.float32)
    return case, fit_summary(summary_of(case), case)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("kind", ["gaussian", "precision", "laplace"])
def test_merged_parts_fit_as_all_the_rows_do(kind, fit_intercept):
    case = random_batch(kind, n=ROWS, fit_intercept=fit_intercept).astype(np.float32)
    whole = summary_of(case)
    assert_right(case, fit_summary(whole, case))
    np.testing.assert_allclose(whole.total_weight, case.sample_weight.sum(-1), rtol=1e-6)


def test_float64_with_one_X_for_many_y_keeps_one_matrix(x64):
    case = broadcast_case("gaussian", {"y": (BATCH,)})
    whole = part_of(case, slice(None))
    assert whole.batch_shape == (BATCH,)
    assert max(leaf.size for leaf in jax.tree.leaves(whole)) < BATCH * P * P
    assert_right(case, fit_summary(whole, case))


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_hard_values(kind):
    base = random_case(kind, n=ROWS)
    days = base.with_entry("X", np.s_[:, 0], 738000 + np.arange(ROWS)).with_entry("loc", 0, 0)
    absent = base.with_entry("sample_weight", np.s_[: N + 5], 0)
    cases = [
        days,
        absent.with_entry("X", np.s_[: N + 5], np.nan).with_entry("y", np.s_[:N], np.inf),
        base.with_entry("sample_weight", np.s_[:], 0),
        base.with_entry("X", np.s_[:, 1], 0.1),
        base.with_entry("X", np.s_[:, 1], np.arange(ROWS) // N),
        base.with_entry("X", np.s_[:, 1], base.X[:, 0]),
        base.with_entry("sample_weight", np.s_[4:], 0),
        base.but(y=np.full(ROWS, 0.3)),
        base.but(y=base.y + 1e5),
        base.but(sample_weight=np.geomspace(1, 1e6, ROWS)),
        base.with_scales([np.inf, 0, 1, 1, 0, np.inf]),
        rescaled(base, np.geomspace(1e-6, 1e6, P), 1e6),
        rescaled(base, 1e20, 1e20),
        rescaled(base, 1e-20, 1e-20),
    ]
    case, result = fitted(cases)
    assert_right(case, result)
    np.testing.assert_array_equal(result.coef[2], case.loc[2])
    assert result.coef[3, 1] == case.loc[3, 1]


def test_invalid_rows_spoil_only_their_dataset_and_warn_once():
    base = random_case("gaussian", n=ROWS)
    faults = [("X", (0, 0), np.nan), ("y", N, np.inf), ("sample_weight", -1, -1.0)]
    cases = [base.with_entry(*fault) for fault in faults] + [base] * (BATCH - len(faults))
    with one_warning(jm.ConvergenceWarning, "^3 of 16 datasets did not converge"):
        _, result = fitted(cases)
    assert (result.status[:3] == jm.Status.INVALID_INPUT).all()
    assert np.isnan(result.coef[:3]).all() and np.isnan(result.intercept[:3]).all()
    assert_right(base, jax.tree.map(lambda leaf: np.asarray(leaf)[3], result))


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("residual", [0.1, 1e4])
def test_what_rounding_has_spoiled_is_not_converged(residual):
    conditions = np.geomspace(10, 1e8, BATCH)
    cases = [
        conditioned_case("gaussian", condition, seed, n=ROWS, residual=residual)
        for seed, condition in enumerate(conditions)
    ]
    case, result = fitted(cases)
    assert_right_where_promised(case, result)
    assert result.status[-1] == jm.Status.ILL_CONDITIONED


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_columns_that_nearly_repeat_under_a_flat_prior(kind):
    cases = []
    for seed, gap in enumerate(np.geomspace(1e-2, 1e-7, BATCH)):
        base = random_case(kind, seed, n=ROWS).with_scales(np.inf)
        cases.append(base.with_entry("X", np.s_[:, 1], base.X[:, 0] + gap * base.X[:, 1]))
    case, result = fitted(cases)
    reference.assert_honest(case, result)
    assert result.status[0] == jm.Status.CONVERGED
    assert result.status[-1] == jm.Status.ILL_CONDITIONED


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_polynomials_whose_last_pivots_are_lost_stay_honest():
    rng = np.random.default_rng(0)
    for _ in range(20):
        cases = []
        for base in [random_case("gaussian", n=ROWS)] * BATCH:
            X = np.vander(np.linspace(0, 1, ROWS) + rng.uniform(0, 3), P + 1)[:, :P]
            y = X @ rng.normal(size=P) + 10 ** rng.uniform(-5, 1) * rng.normal(size=ROWS)
            cases.append(base.but(X=X, y=y).with_scales(10 ** rng.uniform(-3, 5, P)))
        assert_right_where_promised(*fitted(cases))


def test_thousands_of_merges_in_a_scan_lose_nothing():
    steps = 3000
    base = conditioned_case("gaussian", 500, n=steps * N).but(fit_intercept=True)
    drift = 1e-4 * np.linspace(0, 1, steps * N)[:, None]
    base = base.but(X=base.X + 0.1 + drift, y=base.y + 3).astype(np.float32)

    def absorb(carry, rows):
        return carry.merge(summarize(*rows)), None

    @jax.jit
    def run(X, y):
        return jax.lax.scan(absorb, summarize(X[0, :0], y[0, :0]), (X, y))[0]

    with strict_promotion():
        whole = run(base.X.reshape(steps, N, P), base.y.reshape(steps, N))
    assert whole.total_weight == steps * N
    assert_right(base, fit_as_one_of_a_batch(whole, base))


def fit_as_one_of_a_batch(whole, case):
    batch = standard_batch([case.but(X=case.X[:1], y=case.y[:1], sample_weight=None)])
    repeated = jax.tree.map(lambda leaf: np.stack([leaf] * BATCH), whole)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], fit_summary(repeated, batch))


def test_a_long_memmap_is_read_in_slices_of_chunks(tmp_path, monkeypatch):
    case = random_case("gaussian", n=4 * 1280).astype(np.float32)
    np.save(tmp_path / "X", case.X)
    X, shapes, original = np.load(tmp_path / "X.npy", mmap_mode="r"), [], summary._summarize

    def noting(chunking, data):
        shapes.append(data.X.shape)
        return original(chunking, data)

    # Each slice is five blocks, taken three at a time, so its second chunk overlaps the first.
    monkeypatch.setattr(summary, "SLICE_BYTES", 1200 * (P + 2) * 4)
    monkeypatch.setattr(summary, "_CPU_CHUNK_FLOATS", 3 * 256 * (P + 1))
    monkeypatch.setattr(summary, "_summarize", noting)
    whole = summarize(X, case.y, sample_weight=case.sample_weight)
    assert shapes == [(1280, P)] * 4
    assert_right(case, fit_as_one_of_a_batch(whole, case))


def test_pooling_merges_along_a_batch_axis():
    case = random_batch("gaussian", n=ROWS).astype(np.float32)
    parts = [part_of(case, slice(k, k + N)) for k in range(0, ROWS, N)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves, 1), *parts)
    assert stacked.batch_shape == (BATCH, 3)
    with strict_promotion():
        whole = stacked.pool(-1)
    assert_right(case, fit_summary(whole, case))


def test_derivatives_match_differences_of_the_reference():
    case = random_case("gaussian", n=8, p=2).astype(np.float32)
    rng = np.random.default_rng(1)
    names = ("X", "y", "sample_weight")
    direction = {name: rng.normal(size=case.arrays[name].shape) for name in names}

    def answer(X, y, sample_weight):
        result = fit_summary(summarize(X, y, sample_weight=sample_weight), case)
        return result.coef, result.intercept

    def moved(step):
        changes = {name: case.arrays[name] + step * direction[name] for name in names}
        return np.append(*reference.solve(case.but(**changes)))

    tangents = [direction[name].astype(np.float32) for name in names]
    change = jax.jit(lambda *point: jax.jvp(answer, list(point), tangents)[1])
    expected = (moved(1e-6) - moved(-1e-6)) / 2e-6
    found = np.append(*change(*(case.arrays[name] for name in names)))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_wrong_merges_are_errors():
    def blank(*shape, dtype=np.float32):
        X = jax.ShapeDtypeStruct(shape, dtype)
        return jax.eval_shape(summarize, X, jax.ShapeDtypeStruct(shape[:-1], dtype))

    with pytest.raises(ValueError, match="has 2 and the other 1"):
        blank(3, 5, 2).merge(blank(3, 5, 1))
    with pytest.raises(ValueError, match="do not broadcast"):
        blank(3, 5, 2).merge(blank(4, 5, 2))
    with pytest.raises(TypeError, match="summarize"):
        blank(3, 5, 2).merge((np.ones((5, 2)), np.ones(5)))
    with pytest.raises(ValueError, match="transpose"):
        summarize(np.ones((5, 2)), np.ones((5, 3)))
