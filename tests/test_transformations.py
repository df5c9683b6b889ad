"""Fits under `jit`, `vmap`, `scan`, `jvp` and `hessian`, nested."""

import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import fit_arrays, fit_case, prior_of, strict_promotion
from cases import P, broadcast_case, random_batch, random_case
from differences import curvature, direction, readout, slope
from numpy.testing import assert_allclose
from reference import assert_right

import jaxmap as jm


def summed_readout(kind, arrays):
    fit = fit_arrays(kind, arrays)
    return readout(fit.coef, fit.intercept).sum()


def along(case, changes):
    """The summed readout as a function of how far each argument moves in its own direction."""

    def moved(steps):
        arrays = {k: a + steps[i] * changes[k] for i, (k, a) in enumerate(case.arrays.items())}
        return summed_readout(case.kind, arrays)

    return moved


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_jit_takes_a_prior_as_an_argument_and_traces_once(kind):
    traces = []

    @jax.jit
    def fit(X, y, prior, noise_scale):
        traces.append(None)
        return jm.fit(X, y, prior, noise_scale=noise_scale)

    for seed in range(3):
        case = random_case(kind, seed, fit_intercept=False).but(sample_weight=None)
        arrays = case.astype(np.float32).arrays
        assert_right(case, fit(case.X, case.y, prior_of(kind, arrays), arrays["noise_scale"]))
    assert len(traces) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", jm.ConvergenceWarning)  # under jit, only the status tells
        failed = fit(case.X, case.y, prior_of(kind, arrays), -arrays["noise_scale"])
    assert failed.status == jm.Status.INVALID_INPUT


def test_new_values_trace_nothing_outside_jit(caplog):
    case = random_case("laplace", n=11, p=2)

    def traces(value):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING, logger="jax"):
            jm.fit(case.X * value, case.y, jm.Laplace(value, value), noise_scale=value, tol=value)
        return [message for message in caplog.messages if "tracing" in message]

    assert traces(0.5)
    assert traces(0.25) == []


def test_scan_carries_a_warm_start():
    case = random_case("laplace")
    case = case.but(scale=np.geomspace(0.01, 10, 6)[:, None] * case.scale)
    arrays = case.astype(np.float32).arrays

    def step(init, scale):
        fit = fit_arrays("laplace", arrays | {"scale": scale}, init=init)
        return fit.coef, fit

    assert_right(case, jax.lax.scan(step, jnp.zeros(P, np.float32), arrays["scale"])[1])


@pytest.mark.parametrize("kind", ["cov", "positive"])
def test_forward_mode_in_every_argument(kind, x64):
    case = random_case(kind)
    changes = {name: direction(case, name) for name in case.arrays}
    with strict_promotion():
        found = jax.jit(jax.jacfwd(along(case, changes)))(jnp.zeros(len(changes)))
    expected = [slope(case, {name: change}) for name, change in changes.items()]
    assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "second_derivative"),
    [("gaussian", lambda f: jax.jacrev(jax.grad(f))), ("elastic", jax.hessian)],
    ids=["gaussian, reverse over reverse", "elastic, forward over reverse"],
)
def test_second_derivatives_in_every_pair_of_arguments(kind, second_derivative, x64):
    case = broadcast_case(kind, {"y": (2,)})
    changes = {name: direction(case, name) for name in case.arrays}
    with strict_promotion():
        hessian = jax.jit(second_derivative(along(case, changes)))(jnp.zeros(len(changes)))
    assert_allclose(hessian, hessian.T, atol=1e-9)
    units = np.eye(len(changes))
    for i, j in zip(*np.triu_indices(len(changes)), strict=True):
        mix = units[i] + units[j]
        mixed = {k: share * change for share, (k, change) in zip(mix, changes.items(), strict=True)}
        assert_allclose(mix @ hessian @ mix, curvature(case, mixed), rtol=1e-4, atol=1e-5)


def vmap_of_grad(function, ys):
    return jax.vmap(jax.grad(function))(ys)


def grad_of_vmap(function, ys):
    return jax.grad(lambda ys: jax.vmap(function)(ys).sum())(ys)


def grad_of_scan_of_jit(function, ys):
    def step(total, y):
        return total + jax.jit(function)(y), None

    return jax.grad(lambda ys: jax.lax.scan(step, jnp.zeros(()), ys)[0])(ys)


@pytest.mark.parametrize(
    ("kind", "nesting"),
    [("gaussian", vmap_of_grad), ("laplace", grad_of_vmap), ("laplace", grad_of_scan_of_jit)],
)
def test_transformations_nest(kind, nesting, x64):
    case = broadcast_case(kind, {"y": (3,)})
    with strict_promotion():
        found = nesting(lambda y: summed_readout(kind, case.arrays | {"y": y}), case.y)
    change = direction(case, "y")
    assert_allclose(np.sum(found * change), slope(case, {"y": change}), rtol=1e-7)


def test_a_fit_sets_no_global_option():
    before = dict(jax.config.values)
    fit_case(random_batch("gaussian"), np.float32)
    assert dict(jax.config.values) == before


@pytest.mark.parametrize(
    ("platform", "kind", "batched", "shape"),
    [
        ("cuda", "gaussian", ("X", "y"), (40, 6)),
        ("cuda", "cov", ("y",), (10, 40)),
        ("cuda", "laplace", ("y",), (40, 24)),
        ("tpu", "gaussian", ("y", "sample_weight"), (100, 40)),
        ("tpu", "precision", ("X", "y"), (40, 6)),
        ("tpu", "elastic", ("X", "y"), (10, 40)),
    ],
    ids=str,
)
def test_every_product_is_at_full_precision(platform, kind, batched, shape, pretend_backend):
    pretend_backend({"cuda": "gpu"}.get(platform, platform))
    case = broadcast_case(kind, dict.fromkeys(batched, (8,)), n=shape[0], p=shape[1])

    def score(arrays):
        fit, prior = fit_arrays(kind, arrays), prior_of(kind, arrays)
        value = jm.neg_log_posterior(fit.coef, arrays["X"], arrays["y"], prior)
        return fit.predict(arrays["X"]).sum() + value.sum()

    traced = jax.jit(jax.value_and_grad(score)).trace(case.astype(np.float32).arrays)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_second_derivatives_pass_through_scan():
    rng = np.random.default_rng(0)
    X, responses = (rng.normal(size=shape).astype(np.float32) for shape in [(8, 2), (3, 8)])

    def curvature(coef):
        def total(scale):
            return jax.lax.map(lambda y: coef(scale, y).sum() ** 2, responses).sum()

        return jax.jit(jax.hessian(total))(0.5)

    ours = curvature(lambda scale, y: jm.fit(X, y, jm.Gaussian(scale=scale)).coef)
    plain = curvature(lambda scale, y: jnp.linalg.solve(X.T @ X + jnp.eye(2) / scale**2, X.T @ y))
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


@pytest.mark.parametrize(
    "pair", [(jm.Poisson(), jm.Bernoulli()), (jm.Huber(1.0), jm.NegativeBinomial(1.0))]
)
def test_jit_cannot_mistake_one_likelihood_for_another(pair):
    """Its cache compares the structures of arguments whose hashes collide."""
    first, second = map(jax.tree.structure, pair)
    assert first != second
