"""The kernels beyond plain fits: posteriors, likelihoods, bounds, groups, windows and paths."""

import numpy as np
import pytest
from calls import by_dtype
from scipy import optimize
from test_kernels import case_of, on_cpu
from test_posterior_reference import posterior_of
from test_rolling import assert_windows_right

import jaxmap as jm
from jaxmap._kernels import call, library
from jaxmap._posterior import tasks
from jaxmap._solvers import routes
from jaxmap._solvers.reweighting import newton

pytestmark = pytest.mark.skipif(not library.library(), reason="the kernels are not built")


@pytest.mark.parametrize("way", ["interleaved, masks", "primal, in slabs", "primal, panels"])
def test_the_posterior_kernel_needs_no_other_solver(way, dtype, monkeypatch):
    monkeypatch.setattr(tasks, "_stages", None)
    case = case_of(way).with_entry("scale", (..., slice(2)), [np.inf, 0]).astype(dtype)
    belief, last = posterior_of("gaussian", case.arrays), (-1,) * len(case.batch_shape)
    member = case.member(last)
    rows = (member.X - np.average(member.X, 0, member.sample_weight)) * member.sample_weight[
        :, None
    ] ** 0.5
    free = member.scale > 0
    precision = rows[:, free].T @ rows[:, free] / member.noise_scale**2 + np.diag(
        member.scale[free] ** -2
    )
    np.testing.assert_allclose(
        belief.std[last][free] ** 2, np.diag(np.linalg.inv(precision)), rtol=1e-5
    )
    assert belief.converged.all() and belief.std[last][1] == 0


@pytest.mark.parametrize("way", ["interleaved", "interleaved, masks", "primal", "dual", "lasso"])
def test_newtons_method_finishes_ordinary_data_by_itself(way, dtype, instruction_set, monkeypatch):
    assert_likelihoods_right(case_of(way), dtype, monkeypatch)


def assert_likelihoods_right(case, dtype, monkeypatch):
    monkeypatch.setattr(newton, "solve", lambda *_: pytest.fail("the kernel left a dataset"))
    case = case.astype(dtype)
    X, weights = case.X / 4, case.arrays["sample_weight"]
    rng, shape = np.random.default_rng(0), case.y.shape
    prior = (jm.Laplace if case.kind == "laplace" else jm.Gaussian)(0.125, 0.5)
    models = {
        jm.Huber(2.0): (
            rng.standard_t(4, shape),
            lambda y, mean: np.clip(y - mean, -2 / weights**0.5, 2 / weights**0.5),
        ),
        jm.Bernoulli(): (rng.random(shape), lambda y, mean: y - mean),
        jm.NegativeBinomial(0.5): (
            rng.poisson(3, shape),
            lambda y, mean: (y - mean) / (1 + mean / 2),
        ),
    }
    for likelihood, (y, force) in models.items():
        model = {"sample_weight": weights, "fit_intercept": True, "offset": X[..., 0]}
        fit = jm.fit(X, dtype(y), prior, likelihood=likelihood, noise_scale=1.0, **model)
        forces = weights * force(y, np.float64(fit.predict(X, offset=X[..., 0])))
        descent, offset = np.einsum("...n,...np->...p", forces, X), fit.coef - 0.125
        wanted = np.where(offset == 0, np.clip(descent, -2, 2), 2 * np.sign(offset))
        bound = by_dtype(dtype, 1e-3, 1e-8)
        np.testing.assert_allclose(
            descent, wanted if case.kind == "laplace" else 4 * offset, 0, bound
        )
        assert fit.converged.all() and (np.abs(forces.sum(-1)) < bound).all()


ODD_SHAPES = pytest.mark.parametrize(("n", "p", "designs"), [(21, 7, 5), (4099, 3, 5), (9, 19, 1)])


@ODD_SHAPES
def test_bounds_need_no_other_solver(n, p, designs, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(routes, "_jax_solvers", lambda *_: [None])
    assert_fractions_right(n, p, designs, dtype)


def assert_fractions_right(n, p, designs, dtype):
    rng = np.random.default_rng(0)
    X, y = dtype(rng.normal(size=(designs, n, p))), dtype(rng.normal(size=(5, n)))
    y += 0.7 * X[..., 0] + 0.3 * X[..., 1]
    fit = jm.fit(X, y, jm.Bounded(jm.Gaussian(scale=2.0), 0.0, 0.6, 1.0), method="kernel")
    assert fit.converged.all()
    for k in range(5):
        rows = np.float64(X[k % designs])
        hessian, side = (rows.T @ rows + np.eye(p) / 4) / n, rows.T @ y[k] / n
        wanted = optimize.minimize(
            lambda w, a=hessian, b=side: (w @ a @ w / 2 - w @ b, a @ w - b),
            np.full(p, 1 / p),
            jac=True,
            method="SLSQP",
            bounds=[(0, 0.6)] * p,
            constraints=optimize.LinearConstraint(np.ones(p), 1, 1),
            tol=1e-15,
        )
        np.testing.assert_allclose(fit.coef[k], wanted.x, atol=1e-5)


@ODD_SHAPES
def test_groups_need_no_other_solver(n, p, designs, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(routes, "_jax_solvers", lambda *_: [None])
    assert_groups_right(n, p, designs, dtype)


def assert_groups_right(n, p, designs, dtype):
    rng, groups = np.random.default_rng(0), np.arange(p) % (p // 2 + 1)
    X, y = dtype(rng.normal(size=(designs, n, p))), dtype(rng.normal(size=(5, n)))
    coef = np.float64(jm.fit(X, y, jm.GroupLaplace(groups, scale=n**-0.5), method="kernel").coef)
    descent = ((y - (X @ coef[..., None])[..., 0])[:, None] @ X)[:, 0] * n**-0.5
    together = groups[:, None] == groups
    lengths, pulls = (np.sqrt(x**2 @ together) for x in (coef, descent))
    assert 0 < np.mean(lengths == 0) < 1 and (pulls[lengths == 0] <= 1).all()
    np.testing.assert_allclose(descent * lengths, coef, atol=by_dtype(dtype, 1e-5, 1e-11))


@on_cpu
@pytest.mark.parametrize(("q", "p"), [(1, 1), (2, 7), (9, 9), (5, 35)])
def test_contrasts_of_shared_and_of_masked_designs(q, p, dtype, instruction_set):
    rng = np.random.default_rng(0)
    X, y, rows = (dtype(rng.normal(size=shape)) for shape in [(83, p), (2, 3, 83), (3, q, p)])
    present, rows[2, -1] = (
        rng.random((2, 1, 83)) > 0.2,
        rows[2, 0],
    )  # the last has a dependent contrast
    test = jm.posterior(X, y, jm.Gaussian(), noise_scale=1.0, sample_weight=present).f_test(rows)
    cov = np.linalg.inv(np.float64(X.T * present[..., None, :]) @ X + np.eye(p))
    effect, joint = rows @ cov @ X.T @ (present * y)[..., None], rows @ cov @ rows.mT
    wald = (effect.mT @ np.linalg.pinv(joint, 1e-10) @ effect)[..., 0, 0]
    rtol = by_dtype(dtype, 1e-5, 1e-9)
    np.testing.assert_allclose(test.statistic, wald / [q, q, max(q - 1, 1)], rtol)
    np.testing.assert_allclose(test.std, np.sqrt(np.diagonal(joint, 0, -2, -1)), rtol)


@pytest.mark.parametrize(("n", "p", "window"), [(1, 1, 1), (61, 3, 9), (333, 9, 150), (17, 2, 99)])
def test_windows(n, p, window, dtype, instruction_set):
    assert_windows_right(n, p, window, dtype, "kernel")


@pytest.mark.parametrize("name", ["lasso", "elastic net", "positive", "logistic", "counts"])
def test_a_working_set_finishes_large_paths_alone(name, dtype, monkeypatch):
    monkeypatch.setattr(call, "MOST_RUNGS", 1)
    monkeypatch.setattr("jaxmap._solvers.routes._jax_solvers", lambda *_: [])
    rng, n, p = np.random.default_rng(0), 101, 403
    X = dtype(rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + 50 * (np.arange(p) % 2))
    X[:, 5], X[:, 6] = X[:, 4], 1  # a tie, and a constant
    signal, weights = X[:, :6:2] @ [0.5, -0.4, 0.3], rng.integers(0, 3, n)
    y = {"logistic": signal > rng.logistic(size=n), "counts": rng.poisson(np.exp(signal))}
    y = dtype(y.get(name, signal + rng.normal(size=n)))
    likelihood = {"logistic": jm.Bernoulli(), "counts": jm.Poisson()}.get(name)
    scale, factors = np.where(np.arange(p) == 0, np.inf, 1), np.geomspace(0.02, 3, 9)
    prior = jm.Laplace(scale=scale, positive=name == "positive")
    prior = jm.ElasticNet(0, scale, 2.0) if name == "elastic net" else prior
    model = {"sample_weight": weights, "fit_intercept": True, "likelihood": likelihood}
    holed = np.where(weights[:, None] > 0, X, np.nan)
    fit = jm.path(holed, y, prior, factors, **model).fit
    coef, centred = np.float64(fit.coef), X - np.average(X, 0, weights)
    pulls = weights * (y - np.float64(fit.predict(X)))
    slopes = (pulls @ centred - (name == "elastic net") * coef / 4) * factors[:, None]
    away = slopes - np.sign(coef) * np.isfinite(scale)
    excess = (slopes if name == "positive" else np.abs(slopes)) - np.isfinite(scale)
    assert fit.converged.all() and (coef[-1] != 0).sum() > 10
    assert np.where(coef == 0, excess, np.abs(away)).max() < (0.03 if dtype == np.float32 else 1e-7)
    assert np.abs(pulls.mean(1)).max() < 1e-3
