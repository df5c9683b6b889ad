"""The factor that a posterior keeps: its digits, its size, and that queries only multiply by it."""

import jax
import numpy as np
import pytest
from calls import by_dtype
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxmap as jm
from jaxmap._data.problem import Options
from jaxmap._posterior import queries, tasks
from jaxmap._runtime.sharding import chunking_for
from jaxmap._statistics import tails

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")

B, N, P = 17, 61, 3
FLAT = jm.Gaussian(scale=np.inf)
SUM = np.float32([1, 1, 0])
OPTIONS = Options(chunking_for((), None))


def collinear(gap, batch=()):
    """The first two coefficients are huge and opposite, and their sum is well known."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(*batch, N, P)) + 2
    X[..., 1] = X[..., 0] + gap * rng.normal(size=(*batch, N))
    return np.float32(X), np.float32(rng.normal(size=(B, N)) + X[..., 0] / 2)


def least_squares(X, y, weights, rho=0.0):
    """The effect of SUM, its standard error and the intercept's, by QR in float64."""
    rows = np.flatnonzero(weights)
    correlation = rho ** np.abs(rows[:, None] - rows) / np.sqrt(np.outer(*[weights[rows]] * 2))
    whitener = np.linalg.inv(np.linalg.cholesky(correlation))
    design, y = whitener @ np.c_[np.ones(N), X][rows], whitener @ y[rows]
    basis, upper = np.linalg.qr(design)
    sigma = np.linalg.norm(y - basis @ (basis.T @ y)) / np.sqrt(len(rows) - P - 1)
    root = np.linalg.inv(upper)
    image = SUM @ root[1:]
    return image @ basis.T @ y, sigma * np.linalg.norm(image), sigma * np.linalg.norm(root[0])


def masks():
    return np.float32(np.random.default_rng(1).random((B, N)) > 0.2)


@pytest.mark.parametrize("way", ["shared", "masks", "own", "update", "one rho", "rhos"])
def test_a_contrast_of_nearly_collinear_columns_keeps_its_digits_in_float32(way):
    weights = np.ones((B, N), "f4") if way in ("shared", "one rho", "rhos") else masks()
    rho = {"one rho": np.float32(0.5), "rhos": np.linspace(-0.5, 0.8, B, dtype="f4")}.get(way)
    # The kernel vouches for the first, and leaves the second to QR.
    for gap in (1e-4, 2e-6):
        X, y = collinear(gap, (B,) if way in ("own", "update") else ())
        given = None if weights.all() else weights * (np.arange(N) < 40 if way == "update" else 1)
        model = {"sample_weight": given, "autocorrelation": rho, "fit_intercept": True}
        belief = jm.posterior(X, y, FLAT, **model)
        if way == "update":
            belief = belief.update(X[:, 40:], y[:, 40:], sample_weight=weights[:, 40:])
        assert belief.converged.all()
        each = np.broadcast_to(X, (B, N, P)), y, weights, np.zeros(B) + (0 if rho is None else rho)
        effect, std, intercept_std = np.transpose(list(map(least_squares, *each)))
        test = belief.t_test(SUM)
        assert_allclose([test.std, belief.intercept_std], [std, intercept_std], rtol=1e-4)
        assert_allclose(test.statistic, effect / std, atol=2e-4)


def test_the_kernel_writes_triangles_that_take_more_rows_even_if_they_are_singular(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = np.float32(np.eye(P)[rng.integers(0, P, (B, N))]), np.float32(rng.normal(size=(B, N)))
    X[0, 0, 0], X[1] = np.nan, 0
    with monkeypatch.context() as patched:
        patched.setattr(tasks, "_stages", None)
        patched.setattr("jaxmap._posterior.results.as_triangles", None)
        belief = jm.posterior(X, y, jm.Gaussian(), fit_intercept=True, noise_scale=1.0)
    assert all(leaf.shape != X.shape for leaf in jax.tree.leaves(belief))
    twice, centred = belief.update(X, y), np.float64(X - X.mean(1, keepdims=True))[1:]
    assert_array_equal(twice.status, [jm.Status.INVALID_INPUT] + [0] * (B - 1))
    cov = np.linalg.inv(2 * centred.mT @ centred + np.eye(P))
    assert_allclose(twice.cov[1:], cov, rtol=1e-5)
    assert_allclose(twice.mean[1:], np.einsum("bij,bnj,bn->bi", cov, centred, 2 * y[1:]), atol=1e-5)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("left_out", [0.5, 1e12, np.nan])
def test_masks_on_a_shared_design_give_the_posterior_of_the_rows_that_stay(left_out, fit_intercept):
    (X, y), weights, loc = collinear(1.0), masks(), np.zeros((B, P), "f4")
    X[:, 2], X[7, 0], weights[:, 7] = 3000 + (np.arange(N) < 4), left_out, 0
    weights[:, 0], weights[0], weights[1, 9:], weights[2, 8], loc[4] = 1, 0, 0, 2, 1
    weights[3, :4] = 0  # which leaves a constant column
    y[weights == 0] = np.nan
    model = {"sample_weight": weights, "fit_intercept": fit_intercept}
    shared = jm.posterior(X, y, jm.Gaussian(loc, 2.0), **model)
    own = jm.posterior(np.broadcast_to(X, (B, N, P)), y, jm.Gaussian(loc, 2.0), **model)
    assert shared.converged.all()
    for name in ("mean", "intercept", "cov", "log_evidence", "intercept_std", "dof"):
        assert_allclose(getattr(shared, name), getattr(own, name), 2e-6, 1e-9, err_msg=name)


def every_query(belief, X):
    contrasts = np.eye(X.shape[-1], dtype="f4")[:2]
    tests = belief.t_test(contrasts), belief.f_test(contrasts), belief.interval()
    draws = belief.sample_joint(jax.random.key(0))
    return tests, belief.cov, belief.intercept_std, belief.predictive(X[:2]), draws


@pytest.mark.parametrize("way", ["masks", "cov", "wide", "likelihood"])
def test_no_query_factorises_again(way, monkeypatch):
    X, y = collinear(1.0)
    X = np.tile(X[:2], (1, 3)) if way == "wide" else X
    prior = jm.Gaussian(cov=np.eye(P, dtype="f4")) if way == "cov" else jm.Gaussian()
    model = {"masks": {"sample_weight": masks()}, "likelihood": {"likelihood": jm.Huber()}}
    belief = jm.posterior(X, y[:, : len(X)], prior, fit_intercept=True, **model.get(way, {}))
    monkeypatch.setattr(queries, "system_stages", None)
    assert all(np.isfinite(leaf).any() for leaf in jax.tree.leaves(every_query(belief, X)[1:]))


def test_factors_too_large_to_keep_give_the_same_answers(monkeypatch):
    X, y = collinear(1.0)
    kept = jm.posterior(X, y, FLAT, sample_weight=masks(), fit_intercept=True)
    monkeypatch.setattr(tasks, "_ALWAYS_KEPT", 0)
    monkeypatch.setattr(tasks, "_TIMES_THE_DATA", 0)
    # Another chunk size has no trace in the cache.
    lean = jm.posterior(X, y, FLAT, sample_weight=masks(), fit_intercept=True, chunk_size=B)
    assert len(jax.tree.leaves(lean)) < len(jax.tree.leaves(kept))
    for ours, theirs in zip(
        *(jax.tree.leaves(every_query(x, X)) for x in (lean, kept)), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_responses_share_one_factor_under_vmap_too():
    X, y = collinear(1.0)
    assert {x.shape[0] for x in jax.tree.leaves(jm.posterior(X, y, FLAT)) if x.ndim == 3} == {1}
    tests = jax.jit(jax.vmap(lambda y: jm.posterior(X, y, FLAT).t_test(SUM).statistic))
    assert f"{B}x{P}x{P}x" not in tests.lower(y).as_text()
    assert_allclose(tests(y), jm.posterior(X, y, FLAT).t_test(SUM).statistic, rtol=1e-5)


@pytest.mark.slow
def test_derivatives_of_tests_where_the_design_is_singular(x64):
    rng = np.random.default_rng(0)
    X, y = np.eye(P)[np.arange(12) % P], rng.normal(size=(2, 12))
    change, contrasts = rng.normal(size=(2, 12)), np.array([[1.0, -1, 0], [0, 1, -1]])

    def loss(t):
        belief = jm.posterior(X, y + t, FLAT, sample_weight=2 + t * change, fit_intercept=True)
        return (belief.t_test(contrasts[0]).log_p_value + belief.f_test(contrasts).p_value).sum()

    both = jax.jit(jax.value_and_grad(loss))
    assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rtol=1e-6)


def test_tails_and_quantiles_of_a_batch(dtype):
    t = np.geomspace(1e-3, 30, 599)[None]
    dof = dtype([0.5, 1, 2.5, 7, 99, 201, 1e4, 1e7])[:, None]
    tolerance, one = by_dtype(dtype, 1e-5, 1e-9), np.ones((1, 1), dtype)
    tail = jax.jit(tails.log_f_tail, static_argnums=(0, 4))
    for q in (1, 2, 50):
        found = np.asarray(tail(OPTIONS, dtype(t * t), q * one, dof, 50))
        with np.errstate(divide="ignore"):
            expected = np.log(stats.f.sf(np.float64(dtype(t * t)), q, np.float64(dof)))
        known = expected > -600
        assert_allclose(found[known], expected[known], rtol=tolerance, atol=tolerance)
    # Here p underflows, even in float64.
    normal = tail(OPTIONS, dtype(1e4 * t * t), one, np.full_like(dof, np.inf), 50)
    assert_allclose(normal[0], np.log(2) + special.log_ndtr(-100 * t[0]), rtol=10 * tolerance)
    odd = tail(OPTIONS, dtype([[0, np.inf, np.nan, -1]]), one, dtype([[3], [0]]), 1)
    assert_array_equal(odd, [[0, -np.inf, np.nan, np.nan], [np.nan] * 4])
    for level in dtype([1e-3, 0.1, 0.95, 0.9999]):
        found = jax.jit(tails.t_quantile, static_argnums=0)(OPTIONS, level * one, dof[1:])
        expected = stats.t.isf((1 - float(level)) / 2, np.float64(dof[1:]))
        assert_allclose(found, expected, rtol=10 * tolerance)
