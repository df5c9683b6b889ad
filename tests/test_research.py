"""Searches can be differentiated, and every public pytree can be checkpointed and exported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LassoCV

import jaxmap as jm

rng = np.random.default_rng(0)
X = rng.normal(size=(20, 4))
Y = X @ [1, 0.5, 0, -0.7] + rng.normal(size=20)
WEIGHTS, GRID = rng.uniform(0.5, 2, 20) * (np.arange(20) != 3), np.geomspace(0.03, 3, 7)
WIDE = X @ rng.normal(size=(4, 45)) + 0.1 * rng.normal(size=(20, 45))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SEARCHES = {
    "evidence": (jm.Gaussian, {}),
    "evidence on a grid": (jm.Gaussian, {"scales": GRID}),
    "per feature": (jm.Gaussian, {"per_feature": True}),
    "wide loo": (jm.Gaussian, {"criterion": "loo", "scales": GRID}),
    "lasso": (jm.Laplace, {"scales": GRID, "folds": np.arange(20) % 3}),
}


@pytest.mark.parametrize("name", ["evidence", *map(slow, list(SEARCHES)[1:])])
def test_a_search_has_the_derivatives_of_finite_differences(name, x64):
    (family, options), design = SEARCHES[name], WIDE if "wide" in name else X
    point = design, Y, WEIGHTS, np.linspace(1, 2, design.shape[1])
    change = [x * np.random.default_rng(1).normal(size=x.shape) for x in point]

    def loss(t):
        X, y, weights, scale = (x + t * d for x, d in zip(point, change, strict=True))
        y = jnp.stack([jnp.where(WEIGHTS > 0, y, jnp.nan), y + jnp.nan])
        model = {"sample_weight": weights, "fit_intercept": True} | options
        tuned = jm.tune(X, y, family(0.1, scale), **model)
        curve = 0 if tuned.scores is None else tuned.scores[0, 1]
        values = tuned.score, tuned.noise_scale, tuned.fit.coef[:, 1], tuned.prior.scale[:, 1]
        return sum(k * x[0] for k, x in enumerate(values, 1)) + curve

    with pytest.warns(jm.ConvergenceWarning):
        expected = (loss(1e-4) - loss(-1e-4)) / 2e-4
    assert_allclose(jax.jit(jax.grad(loss))(0.0), expected, 2e-3 if "per" in name else 1e-5)


def test_a_search_shows_its_curve_and_finds_the_tightest_prior_within_one_error():
    tuned = jm.tune(X, Y, jm.Laplace(), scales=GRID[::-1], criterion="cv_1se", noise_scale=1.0)
    errors = LassoCV(alphas=1 / 16 / GRID, fit_intercept=False, tol=1e-10).fit(X, Y).mse_path_
    means, best = errors.mean(1), errors.mean(1).argmin()
    tightest = np.argmax(means <= means[best] + errors[best].std(ddof=1) / 5**0.5)
    assert tightest < best
    assert_allclose([tuned.scales[::-1], tuned.scores[::-1]], [GRID, means], 1e-5)
    assert_allclose([tuned.prior.scale[0], tuned.score], [GRID[tightest], means[tightest]], 1e-5)
    assert jm.tune(X, Y, jm.Gaussian()).scores is None


def test_a_tuned_prior_brings_its_noise():
    tuned = jax.tree.map(np.asarray, jm.tune(X, 10 * Y, jm.Laplace()))
    assert_allclose(jm.fit(X, 10 * Y, tuned.prior).coef, tuned.fit.coef, 1e-4)
    assert not np.allclose(jm.fit(X, 10 * Y, tuned.prior, noise_scale=1).coef, tuned.fit.coef, 1e-2)


def objects():
    flat, rows = jm.Gaussian(scale=np.inf), (np.float32(X), np.float32(Y))
    effect = jm.RandomEffect(groups=np.arange(20) // 4)
    belief = jm.posterior(*rows, flat, random_effect=effect)
    yield from (jm.Gaussian(cov=np.eye(2)), jm.Laplace(positive=True), jm.ElasticNet(), effect)
    yield from (jm.GroupLaplace([0, 0, 1]), jm.Bounded(flat, 0.0), jm.UnknownNoise(), jm.Huber())
    yield from (jm.NegativeBinomial(0.1), jm.fit(rows[0], Y > 0, flat, likelihood=jm.Bernoulli()))
    yield from (belief, belief.t_test(), jm.posterior(*rows, flat), jm.summarize(*rows))
    yield from (jm.path(*rows, jm.Laplace()), jm.tune(*rows, jm.Laplace()))


def test_every_pytree_takes_placeholders_and_can_be_exported():
    for value in objects():
        leaves, structure = jax.tree.flatten(value, lambda leaf: leaf is None)
        assert type(structure.unflatten([object()] * len(leaves))) is type(value)
        value = jax.tree.map(jnp.asarray, value)
        program = jax.export.export(jax.jit(lambda x: x))(value).serialize()
        assert jax.export.deserialize(program).in_tree == jax.tree.structure(((value,), {}))


@pytest.mark.parametrize("name", ["ridge", slow("lasso"), slow("tests")])
def test_an_exported_program_takes_any_batch(name):
    def call(y):
        if name == "tests":
            return jm.posterior(X, y, jm.Gaussian()).t_test().statistic
        return jm.fit(X, y, jm.Gaussian() if name == "ridge" else jm.Laplace()).coef

    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 20"), np.float32)
    program = jax.export.deserialize(jax.export.export(jax.jit(call))(types).serialize())
    y = np.float32(Y + np.random.default_rng(0).normal(size=(3, 20)))
    assert_allclose(program.call(y), call(y), 1e-4, 1e-5)
    assert_array_equal(program.call(y[:1]).shape, (1, 4))
