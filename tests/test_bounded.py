"""Bounds and a given sum, beside SciPy and an interior-point solver."""

import pickle

import clarabel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import by_dtype
from scipy import sparse
from scipy.optimize import lsq_linear, minimize

import jaxmap as jm

FLAT = jm.Gaussian(scale=np.inf)
SIMPLEX = jm.Bounded(FLAT, lower=0.0, total=1.0)
methods = pytest.mark.parametrize("method", ["auto", "jax"])


def data(count, n, p, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, n, p)) + 0.5
    y = (X @ rng.normal(0, 0.5, (count, p, 1)))[..., 0] + rng.normal(0, 0.3, (count, n))
    return X.astype(dtype), y.astype(dtype)


def quadratic_program(X, y, lower, upper, total=None, ridge=0.0, slope=0.0, loc=0.0):
    """By Clarabel, over w and t ≥ |w - loc|. `ridge` is a precision, or its diagonal."""
    X, p = np.float64(X), X.shape[1]
    eye, (lower, upper, loc, slope) = np.eye(p), (np.full(p, x) for x in (lower, upper, loc, slope))
    ridge = ridge if np.ndim(ridge) == 2 else eye * ridge
    rows = np.block([[eye, 0 * eye], [-eye, 0 * eye], [eye, -eye], [-eye, -eye]])
    sides = np.r_[upper, -lower, loc, -loc]
    rows, sides = rows[np.isfinite(sides)], sides[np.isfinite(sides)]
    cones = [clarabel.NonnegativeConeT(len(sides))]
    if total is not None:
        rows, sides = np.r_[rows, [np.repeat([1.0, 0.0], p)]], np.r_[sides, total]
        cones.append(clarabel.ZeroConeT(1))
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    hessian = sparse.csc_matrix(np.triu(np.pad(X.T @ X + ridge, (0, p))))
    linear = np.r_[-X.T @ y - ridge @ loc, np.where(slope > 0, slope, 1)]
    if not slope.any():  # t then has no cost, and no part
        rows, sides = rows[keep := ~rows[:, p:].any(1), :p], sides[keep]
        hessian, linear = hessian[:p, :p], linear[:p]
        cones[0] = clarabel.NonnegativeConeT(len(sides) - (total is not None))
    problem = hessian, linear, sparse.csc_matrix(rows), sides, cones, settings
    return np.array(clarabel.DefaultSolver(*problem).solve().x[:p])


@methods
def test_a_box_agrees_with_scipy_and_its_bounds_are_met_exactly(method, dtype):
    X, y = data(12, 21, 7, dtype)
    lower = dtype([-np.inf, -0.1, 0, 0.3, -np.inf, -0.2, 0.1])
    upper = dtype([np.inf, 0.1, np.inf, 0.7, -0.1, 0.2, 0.3])
    fit = jm.fit(X, y, jm.Bounded(FLAT, lower, upper), method=method)
    assert fit.converged.all()
    for k, coef in enumerate(np.asarray(fit.coef)):
        found = lsq_linear(np.float64(X[k]), y[k], np.float64([lower, upper]), "bvls", tol=1e-14)
        np.testing.assert_allclose(coef, found.x, atol=by_dtype(dtype, 1e-5, 1e-12))
        np.testing.assert_array_equal((coef == upper) * 1 - (coef == lower), found.active_mask)


CORRELATION = 0.6 ** np.abs(np.subtract.outer(range(7), range(7)))
PRIORS = {
    "flat": (FLAT, {}),
    "ridge": (jm.Gaussian(0.1, 0.5), {"loc": 0.1, "ridge": 4.0}),
    "cov": (jm.Gaussian(cov=CORRELATION), {"ridge": np.linalg.inv(CORRELATION)}),
    "precision": (jm.Gaussian(0.2, precision=CORRELATION), {"loc": 0.2, "ridge": CORRELATION}),
    "lasso": (jm.Laplace(0.1, 0.5), {"loc": 0.1, "slope": 2.0}),
    "elastic net": (jm.ElasticNet(0.0, 0.5, 2.0), {"slope": 2.0, "ridge": 0.25}),
}


@methods
@pytest.mark.parametrize("name", PRIORS)
def test_a_total_with_weights_and_an_intercept_agrees_with_a_qp_solver(name, method):
    (prior, terms), (X, y) = PRIORS[name], data(12, 21, 7, np.float32)
    weights, totals = np.arange(21) % 4 / 2, np.linspace(-1, 2, 12)
    lower, upper = (
        np.array([-0.3] * 5 + [0.25, -np.inf]),
        np.array([np.inf] + [0.5] * 4 + [0.25, 1]),
    )
    fit = jm.fit(
        np.where(weights[:, None] > 0, X, np.nan),
        y,
        jm.Bounded(prior, lower, upper, totals),
        sample_weight=weights,
        fit_intercept=True,
        method=method,
    )
    assert fit.converged.all() and (fit.coef[:, 5] == 0.25).all()
    for k in range(12):
        x_mean, y_mean = np.average(X[k], 0, weights), np.average(y[k], 0, weights)
        rows = (X[k] - x_mean) * weights[:, None] ** 0.5, (y[k] - y_mean) * weights**0.5
        expected = quadratic_program(*rows, lower, upper, totals[k], **terms)
        np.testing.assert_allclose(fit.coef[k], expected, atol=2e-5)
        np.testing.assert_allclose(fit.intercept[k], y_mean - x_mean @ expected, atol=1e-4)


@methods
@pytest.mark.parametrize("n", [4, 21], ids=["wide", "tall"])
def test_repeated_columns_reach_the_least_residual(n, method, dtype):
    X, y = data(12, n, 7, dtype)
    X[..., 4:6] = X[..., :2]
    fit = jm.fit(X, y, SIMPLEX, method=method)
    assert fit.converged.all() and (fit.coef >= 0).all()
    np.testing.assert_allclose(fit.coef.sum(-1), 1, atol=1e-6)
    expected = [X[k] @ quadratic_program(X[k], y[k], 0, np.inf, 1) for k in range(12)]
    np.testing.assert_allclose(fit.predict(X), expected, atol=1e-4)


@methods
def test_degenerate_corners(method, dtype):
    """Pure pixels, whose every gradient is 0; and constraints that leave a single point."""
    X = data(1, 21, 7, dtype)[0][0]
    pure = jm.fit(X, X.T, SIMPLEX, method=method)
    np.testing.assert_allclose(pure.coef, np.eye(7), atol=1e-6)
    lower, upper = dtype([0, 0.1, 0, 0.25]), dtype([np.inf, 1, 0.125, 0.25])
    totals = [0, 0.7, 0.875, 1.75]
    prior = jm.Bounded(FLAT, lower[:, None], upper[:, None], totals)
    points = jm.fit(X, X[:, 0] - X[:, 1], prior, method=method)
    np.testing.assert_allclose(points.coef.T, [[0, 0.1, 0.125, 0.25]] * 7, atol=1e-7)
    assert pure.converged.all() and points.converged.all()


@methods
def test_constraints_that_nothing_satisfies_spoil_only_their_dataset(method):
    X, y = data(1, 21, 7, np.float32)
    lower = np.array([0, 1, 0.2, 0, np.nan, np.inf, 0, 0])[:, None]
    upper = np.array([1, 0, 1, 0.1, 1, np.inf, 1, 1])[:, None]
    prior = jm.Bounded(FLAT, lower, upper, [1, 1, 1, 1, 1, 1, np.nan, 1])
    with pytest.warns(jm.ConvergenceWarning, match="bounds"):
        fit = jm.fit(X, y, prior, method=method)
    assert fit.status.tolist() == [0, 3, 3, 3, 3, 3, 3, 0]
    assert np.isnan(fit.coef[1:-1]).all()
    np.testing.assert_allclose(fit.coef[-1], quadratic_program(X[0], y[0], 0, 1, 1), atol=1e-5)


def test_derivatives_to_second_order(x64):
    (X,), (y,) = data(1, 21, 7)

    def loss(X, y, scale, lower, upper, total):
        prior = jm.Bounded(jm.ElasticNet(0.05, scale, 2.0), lower, upper, total)
        fit = jm.fit(X, y, prior, fit_intercept=True)
        return jnp.sin(fit.coef * np.arange(1, 8)).sum() + fit.intercept**2, fit.coef

    point = X, y, np.float64(0.3), np.full(7, -0.3), np.full(7, 0.25), np.float64(-0.2)
    coef = loss(*point)[1]
    assert {-0.3, 0.25} < set(coef.tolist()) and len(set(coef.tolist())) > 3
    rng = np.random.default_rng(1)
    changes = [rng.normal(size=np.shape(x)) for x in point]

    def along(steps):
        return loss(*(x + t * dx for x, t, dx in zip(point, steps, changes, strict=True)))[0]

    gradient, steps = jax.jit(jax.grad(along)), 1e-6 * np.eye(6)
    slopes = [(along(h) - along(-h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradient(np.zeros(6)), slopes, 1e-6, 1e-8)
    bends = [(gradient(h) - gradient(-h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(jax.jit(jax.hessian(along))(np.zeros(6)), bends, 1e-5, 1e-7)


def test_the_prox_and_the_density(x64):
    prior, params = jm.Bounded(jm.Laplace(0.1, 0.5), -0.2, 0.6, 1.0), data(1, 5, 7)[0][0]
    found = prior.prox(params, 0.25)
    expected = [quadratic_program(np.eye(7), x, -0.2, 0.6, 1, slope=0.5, loc=0.1) for x in params]
    np.testing.assert_allclose(found, expected, atol=1e-7)
    np.testing.assert_array_equal(prior.neg_log_density(found), prior.prior.neg_log_density(found))
    outside = np.array([[0.1] * 7, [1.0] + [0.0] * 6])
    assert np.isposinf(prior.neg_log_density(outside)).all()


def test_poisson_counts_agree_with_scipy():
    X = data(1, 21, 7, np.float32)[0][0] / 2
    y = np.random.default_rng(0).poisson(2, (3, 21))
    fit = jm.fit(X, y, SIMPLEX, likelihood=jm.Poisson())
    assert fit.converged.all()
    for counts, coef in zip(y, fit.coef, strict=True):
        found = minimize(
            lambda w, counts=counts: np.sum(np.exp(X @ w) - counts * (X @ w)),
            np.full(7, 1 / 7),
            bounds=[(0, None)] * 7,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-13,
        )
        np.testing.assert_allclose(coef, found.x, atol=1e-4)


def test_a_path_tuning_and_a_summary_agree_with_fits():
    (X,), (y,) = data(1, 21, 7, np.float32)
    scales, folds = np.array([0.01, 0.1, 1.0]), np.arange(21) % 3
    prior = jm.Bounded(jm.Gaussian(), -0.3, 0.5, 1.0)

    def expected(rows, scale):
        return quadratic_program(X[rows], y[rows], -0.3, 0.5, 1, ridge=scale**-2)

    whole = [expected(folds >= 0, scale) for scale in scales]
    np.testing.assert_allclose(jm.path(X, y, prior, scales).fit.coef, whole, atol=1e-5)
    np.testing.assert_allclose(jm.summarize(X, y).fit(prior).coef, whole[-1], atol=1e-5)
    errors = [
        np.concatenate([(y - X @ expected(folds != k, scale))[folds == k] for k in range(3)])
        for scale in scales
    ]
    scores = np.mean(np.square(errors), 1)
    tuned = jm.tune(X, y, prior, scales=scales, folds=folds, noise_scale=1.0)
    np.testing.assert_allclose(tuned.score, scores.min(), rtol=1e-4)
    np.testing.assert_allclose(tuned.fit.coef, whole[scores.argmin()], atol=1e-5)


def test_a_stream_cuts_the_bounds_with_the_data():
    X, y = data(12, 21, 7, np.float32)
    prior = jm.Bounded(FLAT, np.linspace(-0.5, 0, 12)[:, None], 1.0, np.linspace(0.5, 2, 12))
    streamed = np.concatenate([fit.coef for _, fit in jm.fit_stream(X, y, prior, batch_size=5)])
    np.testing.assert_allclose(streamed, jm.fit(X, y, prior).coef, atol=1e-6)


@pytest.mark.parametrize("prior", [SIMPLEX, jm.GroupLaplace([0, 1, 2, 0, 1, 1, 2], 0.1, [1, 2, 3])])
def test_the_prior_can_be_stored(prior, tmp_path):
    X, y = data(12, 21, 7, np.float32)
    jm.save(tmp_path / "prior", prior)
    for copy in (jm.load(tmp_path / "prior"), pickle.loads(pickle.dumps(prior))):
        np.testing.assert_array_equal(jm.fit(X, y, copy).coef, jm.fit(X, y, prior).coef)


def test_what_makes_no_sense_is_refused():
    X, y = data(1, 21, 7, np.float32)
    with pytest.raises(TypeError, match="wraps a Gaussian"):
        jm.fit(X, y, jm.Bounded(SIMPLEX))
    with pytest.raises(TypeError, match="Gaussian"):
        jm.posterior(X, y, SIMPLEX)
    with pytest.raises(ValueError, match="lower must be a scalar"):
        jm.fit(X, y, jm.Bounded(FLAT, np.zeros(3)))
