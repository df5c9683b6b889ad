"""A sharded batch is fitted where it lies, on four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmap as jm

COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("
)
DATASETS = 24


def make_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(DATASETS, 20, 4)).astype(np.float32)
    X[5, :, 1] = X[5, :, 0] + 1e-3 * X[5, :, 1]  # one device alone needs the careful solver
    y = X[..., 0] + rng.normal(size=(DATASETS, 20)).astype(np.float32)
    return X, y, np.float32(30)


def fitter(family):
    return lambda X, y, scale: jm.fit(X, y, family(scale=scale), chunk_size=4)


def coef_and_gradients(fit):
    def loss(*data):
        coef = fit(*data).coef
        return jnp.sum(jnp.tanh(coef)), coef

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def collectives(compiled):
    return COLLECTIVE.findall(compiled.as_text())


@pytest.fixture(scope="module")
def on_one_device():
    return {f: coef_and_gradients(fitter(f))(*make_data()) for f in (jm.Gaussian, jm.Laplace)}


@pytest.mark.parametrize(
    ("mode", "family"),
    [
        ("automatic", jm.Laplace),
        ("explicit", jm.Gaussian),
        ("shard_map", jm.Gaussian),
        ("shard_map", jm.Laplace),
    ],
)
def test_only_the_gradient_of_a_shared_argument_is_exchanged(mode, family, on_one_device):
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
    sharding = NamedSharding(mesh, P("batch"))
    X, y, scale = make_data()
    data = (*jax.device_put((X, y), sharding), scale)
    fit = fitter(family)
    if mode == "shard_map":
        fit = jax.shard_map(
            fit, mesh=mesh, in_specs=(P("batch"), P("batch"), P()), out_specs=P("batch")
        )
    with jax.set_mesh(mesh):
        compiled = coef_and_gradients(fit).lower(*data).compile()
        gradients, coef = compiled(*data)
    assert collectives(compiled) == ["all-reduce"]
    assert re.search(r"f32\[[1,]*\]\S* all-reduce", compiled.as_text())
    for array in (coef, *gradients[:2]):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
    for got, wanted in zip(
        jax.tree.leaves((gradients, coef)), jax.tree.leaves(on_one_device[family]), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_plain_call_follows_one_axis_of_a_larger_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("model", "batch"), (axis_type,) * 2)
    sharding = NamedSharding(mesh, P("batch"))
    X, y, _ = make_data()
    y[3, 0] = np.nan
    with pytest.warns(jm.ConvergenceWarning, match="1 of 24"):
        fit = jm.fit(X[0], jax.device_put(y, sharding), jm.Gaussian(precision=2 * np.eye(4)))
    wanted = np.linalg.solve(X[0].T @ X[0] + 2 * np.eye(4), X[0].T @ y.T).T
    np.testing.assert_allclose(fit.coef, wanted, atol=1e-5)
    for array in (fit.coef, fit.status, fit.predict(X[0])):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)


@pytest.mark.parametrize(
    ("make_prior", "shape"),
    [
        (lambda scale: jm.Gaussian(scale=scale), (12, 40)),
        (lambda scale: jm.Gaussian(scale=scale), (60, 40)),
        (lambda scale: jm.Gaussian(cov=scale[..., None] * jnp.eye(5)), (12, 5)),
        (lambda scale: jm.ElasticNet(laplace_scale=scale), (12, 2)),
        (lambda scale: jm.Laplace(scale=scale), (4, 40)),
    ],
)
def test_every_solver_lowers_inside_shard_map_with_no_collective(make_prior, shape):
    def fit(X, y, scale):
        return jm.fit(X, y, make_prior(scale), fit_intercept=True, method="jax").coef

    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,))
    sharded = jax.shard_map(
        fit, mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P("batch")
    )
    gradient = jax.jit(jax.value_and_grad(lambda *data: sharded(*data).sum(), (1, 2)))
    text = gradient.lower(jnp.ones(shape), jnp.ones((64, shape[0])), jnp.ones((64, 1))).as_text()
    assert "manual_computation" in text
    assert not re.search(r"stablehlo\.(all_|collective)", text)


@pytest.mark.parametrize(
    "answer",
    [
        lambda X, y: jm.posterior(X, y, jm.Gaussian()).std,
        lambda X, y: jm.path(X, y, jm.Laplace(), [0.1, 1.0]).fit.coef,
        lambda X, y: jm.tune(X, y, jm.Gaussian()).fit.coef,
    ],
    ids=["posterior", "path", "tune"],
)
def test_the_other_entry_points_stay_on_their_devices_too(answer):
    sharding = NamedSharding(jax.make_mesh((4,), ("batch",), (AxisType.Auto,)), P("batch"))
    X, y, _ = make_data()
    data = jax.device_put((X[8:], y[8:]), sharding)
    compiled = jax.jit(answer).lower(*data).compile()
    result = compiled(*data)
    assert collectives(compiled) == []
    assert result.sharding.is_equivalent_to(sharding, result.ndim)
    np.testing.assert_allclose(result, answer(X[8:], y[8:]), rtol=1e-3, atol=1e-5)


def test_a_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("batch",), devices=jax.devices()[:1])
    sharding, X = jax.NamedSharding(mesh, jax.P("batch")), np.eye(3, dtype=np.float32)
    y = jax.device_put(np.ones((8, 3), np.float32), sharding)
    for coef in (jm.fit(X, y, jm.Gaussian()).coef, jm.posterior(X, y, jm.Gaussian()).mean):
        assert coef.sharding.is_equivalent_to(sharding, 2)
        np.testing.assert_allclose(coef, 0.5, rtol=1e-6)


def test_statistics_of_a_sharded_batch():
    rng, mesh = np.random.default_rng(0), jax.make_mesh((4,), ("batch",))
    X, y = (rng.standard_normal(shape, np.float32) for shape in ((12, 2), (8, 12)))
    sharding = jax.NamedSharding(mesh, jax.P("batch"))

    def read(y):
        belief = jm.posterior(X, y, jm.Gaussian(), noise_scale=jm.UnknownNoise())
        return belief.t_test([1, -1]).p_value, belief.sample(jax.random.key(0))

    for found, expected in zip(read(jax.device_put(y, sharding)), read(y), strict=True):
        assert found.sharding.is_equivalent_to(sharding, found.ndim)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


MAPPED = {
    "fit": lambda X, y: jm.fit(X, y, jm.Gaussian(scale=np.inf)).coef,
    "JAX route": lambda X, y: jm.fit(X, y, jm.Laplace(), method="jax", fit_intercept=True).coef,
    "gradient": jax.grad(lambda X, y: jm.fit(X, y, jm.Gaussian()).coef.sum(), 1),
    "posterior": lambda X, y: jm.posterior(X, y, jm.Gaussian()).predictive(X)[1],
}


@pytest.mark.parametrize(("name", "devices"), [*((name, 4) for name in MAPPED), ("fit", 1)])
def test_vmap_over_an_explicit_mesh(name, devices):
    mesh = jax.make_mesh(
        (devices,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:devices]
    )
    sharding, (X, y, _) = NamedSharding(mesh, P("batch")), make_data()
    mapped, spread = jax.vmap(MAPPED[name], (None, 0)), jax.device_put(y, sharding)
    compiled = jax.jit(mapped).lower(X[0], spread).compile()
    assert collectives(compiled) == []
    # Outside `jit`, JAX's own `grad` needs the mesh to be set.
    for found in (compiled(X[0], spread), *([] if name == "gradient" else [mapped(X[0], spread)])):
        assert found.sharding.is_equivalent_to(sharding, found.ndim)
        np.testing.assert_allclose(found, mapped(X[0], y), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("axis_type", "method"), [(AxisType.Explicit, "auto"), (AxisType.Auto, "jax")]
)
@pytest.mark.parametrize("prior", [jm.Gaussian(scale=np.inf), jm.Gaussian(precision=np.eye(5))])
def test_sharded_rows_are_summed_and_never_gathered(axis_type, method, prior):
    rng, n = np.random.default_rng(0), 5200
    X, y, weights = (rng.random(shape, np.float32) for shape in ((n, 5), n, n))
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]  # which needs the careful solver

    def coef_and_gradient(X, y, weights):
        def fit(X):
            return jm.fit(
                X, y, prior, sample_weight=weights, fit_intercept=True, method=method
            ).coef

        return fit(X), jax.grad(lambda X: fit(X).sum())(X)

    mesh = jax.make_mesh((4,), ("rows",), (axis_type,))
    data = jax.device_put((X, y, weights), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(coef_and_gradient).lower(*data).compile()
        found = compiled(*data)
    assert "all-reduce" in collectives(compiled)
    assert not re.search(
        rf"\[[\d,]*({n}|{n // 4})[\d,]*\]\S* {COLLECTIVE.pattern[1:]}", compiled.as_text()
    )
    for got, wanted in zip(found, coef_and_gradient(X, y, weights), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max())
