"""A tuned prior holds its noise as a leaf, wherever it goes."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

import jaxmap as jm

rng = np.random.default_rng(0)
X = rng.standard_normal((60, 10), "f4")
Y = np.float32([[100], [5]] * (X[:, :3].sum(1) + rng.normal(size=(2, 60))))


def saved(prior, path):
    jm.save(path, prior)
    return jm.load(path)


REFITS = {
    "jit": lambda prior, _: jax.jit(jm.fit)(X, Y, prior),
    "vmap": lambda prior, _: jax.vmap(lambda y, prior: jm.fit(X, y, prior))(Y, each(prior)),
    "pickle": lambda prior, _: jm.fit(X, Y, pickle.loads(pickle.dumps(prior))),
    "file": lambda prior, path: jm.fit(X, Y, saved(prior, path)),
    "bounded": lambda prior, path: jm.fit(X, Y, saved(jm.Bounded(prior), path)),
    "stream": lambda prior, _: next(iter(jm.fit_stream(X, Y, prior)))[1],
    "summary": lambda prior, _: jm.summarize(X, Y).fit(jax.device_get(prior)),
}


def each(prior):
    return jax.tree.map(lambda x: x if np.ndim(x) else np.full((2, 1), x, "f4"), prior)


@pytest.fixture(scope="module")
def tuned():
    return jm.tune(X, Y, jm.Laplace())


@pytest.mark.parametrize("way", REFITS)
def test_it_gives_the_tuned_fit(way, tuned, tmp_path):
    alphas = np.square(tuned.noise_scale) / np.ravel(tuned.prior.scale) / len(X)
    lassos = (Lasso(alpha, fit_intercept=False, tol=1e-8) for alpha in alphas)
    wanted = [lasso.fit(np.float64(X), y).coef_ for lasso, y in zip(lassos, Y, strict=True)]
    assert_allclose(REFITS[way](tuned.prior, tmp_path / "prior").coef, wanted, 1e-3, 1e-3)


def test_the_objective_uses_it_and_a_given_noise_outranks_it():
    ridge = jm.tune(X, Y[0], jm.Gaussian())
    coef, variance = np.float64(ridge.fit.coef), float(ridge.prior.scale[0]) ** 2
    for given, noise in (None, float(ridge.noise_scale)), (1.0, 1.0):
        wanted = X.T @ (X @ coef - Y[0]) / noise**2 + coef / variance
        found = jm.neg_log_posterior_grad(coef, X, Y[0], ridge.prior, noise_scale=given)
        assert_allclose(found, wanted, 1e-2, 1e-6)
