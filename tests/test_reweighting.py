"""Newton's method under a likelihood: hard inputs, each solver alone, and derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
FLAT, OK = jm.Gaussian(scale=np.inf), jm.Status.CONVERGED
rng = np.random.default_rng(0)
X = np.c_[np.arange(24) % 2, rng.normal(size=(24, 2))].astype(np.float32)
SIGNAL = X @ [0.5, -0.7, 0.3]
COUNTS, CLASSES = rng.poisson(np.exp(SIGNAL + 2)), rng.random(24) < expit(SIGNAL)
NOISY = SIGNAL + 0.3 * rng.standard_t(2, 24)


def newton_distance(fit, y, offset=0.0, alpha=0.0):
    """How far one exact Newton step moves a count fit under a flat prior."""
    design = np.c_[X, np.ones(24)]
    mean = np.exp(design @ np.r_[fit.coef, fit.intercept] + offset)
    curvature = mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
    gradient = design.T @ ((mean - y) / (1 + alpha * mean))
    return np.abs(np.linalg.solve(design.T @ (curvature[:, None] * design), gradient)).max()


@pytest.mark.parametrize("options", [{}, {"init": [400, -300, 500]}, {"init": [np.nan] * 3}])
def test_huge_counts_and_offsets_and_far_starts(options):
    huge, wild = np.float32(rng.poisson(np.exp(SIGNAL + 15))), np.linspace(-30, 30, 24)
    cases = [
        (huge, 0, 0),
        (huge, 30, 0.1),
        (COUNTS, -30, 0),
        (COUNTS, 30, 5),
        (COUNTS + 1, wild / 4, 0),
        (COUNTS + 1, wild, 0.5),
    ]
    y, offset, alpha = (np.float32([np.broadcast_to(c[k], 24) for c in cases]) for k in range(3))
    model = {"likelihood": jm.NegativeBinomial(alpha[:, 0]), "offset": offset}
    fit = jm.fit(X, y, FLAT, fit_intercept=True, **model, **options)
    assert fit.converged.all()
    for k in range(len(cases)):
        one = jax.tree.map(lambda leaf, k=k: np.float64(leaf[k]), fit)
        assert newton_distance(one, y[k], offset[k], alpha[k]) < 2e-5


def test_no_maximum_is_flagged_promptly_and_costs_no_other(dtype):
    y = dtype([CLASSES, X[:, 1] > 0, np.where(X[:, 0] == 1, 1, CLASSES), np.zeros(24)])
    fit = partial(jm.fit, dtype(X), y, fit_intercept=True)
    with pytest.warns(jm.ConvergenceWarning, match="classes are separated by column 1"):
        flat = fit(FLAT, likelihood=jm.Bernoulli())
    assert flat.status.tolist() == [OK, *[jm.Status.ILL_CONDITIONED] * 3]
    assert flat.num_steps[0] < 8 and flat.num_steps.max() <= 32 and np.isfinite(flat.coef).all()
    weak = fit(jm.Gaussian(scale=1e4), likelihood=jm.Bernoulli())
    assert weak.converged.tolist() == [True, True, True, False]  # the intercept is still flat
    forces = (y - np.float64(weak.predict(X)))[2, 1::2].sum()
    assert dtype == np.float32 or np.isclose(forces, weak.coef[2, 0] / 1e8, 1e-4, 0)


def test_a_group_with_no_counts_has_no_maximum_either():
    y = np.float32([COUNTS, COUNTS * (1 - X[:, 0]), 0 * COUNTS])
    for prior in (FLAT, jm.Gaussian(precision=np.diag([0.0, 1, 1]))):
        fit = jm.fit(X, y, prior, likelihood=jm.NegativeBinomial(0.2), fit_intercept=True)
        assert fit.converged.tolist() == [True, False, False] and fit.num_steps.max() <= 32


def test_fill_values_among_the_outliers_change_nothing():
    y = np.float32([np.where(np.arange(24) % 8 == 3, size, NOISY) for size in (1e3, 1e12, 9.97e36)])
    for prior, noise in ((FLAT, jm.UnknownNoise()), (jm.Laplace(scale=0.3), 0.4)):
        fit = jm.fit(X, y, prior, likelihood=jm.Huber(), noise_scale=noise, fit_intercept=True)
        assert fit.converged.all()
        assert_allclose(fit.coef[1:], fit.coef[np.zeros(2, int)], atol=1e-4)


def test_robust_fits_of_exact_constant_and_absent_rows():
    line = np.round(4 * X) @ [1, 2, -1]
    y = np.float32([line, line + 50 * (np.arange(24) % 8 == 0), np.full(24, 3), 0 * line, line])
    model = {
        "noise_scale": jm.UnknownNoise(),
        "sample_weight": np.ones((5, 24)) * (np.arange(5) < 4)[:, None],
    }
    with pytest.warns(jm.ConvergenceWarning, match="1 of 5"):
        fit = jm.fit(np.round(4 * X), y, FLAT, likelihood=jm.Huber(), fit_intercept=True, **model)
    assert fit.converged[:4].all()  # no row settles the last
    assert_allclose(fit.coef, [[1, 2, -1]] * 2 + [[0, 0, 0]] * 3, atol=1e-5)
    assert (fit.noise_scale[:4] < 2e-5).all()


def test_a_tiny_noise_gives_the_median():
    y = np.float32(1e3 * NOISY[:23])
    fit = jm.fit(np.ones((23, 1)), y, FLAT, likelihood=jm.Huber(), noise_scale=1e-3)
    assert fit.converged and np.isclose(fit.coef[0], np.median(y), 1e-6)


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_bad_values_spoil_their_own_dataset_and_no_gradient(method):
    y, offset, alpha = np.tile(np.float32(COUNTS), (6, 1)), np.zeros((6, 24)), np.full(6, 0.1)
    weights = np.tile(np.arange(24) > 0, (6, 1)) * 1.0
    y[0, 0], offset[0, 0] = -1, np.nan
    y[1, 1], offset[2, 1], alpha[3], weights[4, 1], y[5, 1] = -1, np.inf, -0.1, -1, np.nan

    def first(X, alpha):
        model = {"likelihood": jm.NegativeBinomial(alpha), "offset": offset, "method": method}
        fit = jm.fit(X, y, jm.Gaussian(), sample_weight=weights, fit_intercept=True, **model)
        return fit.coef[0].sum(), fit

    gradients, fit = jax.jit(jax.grad(first, (0, 1), has_aux=True))(X, alpha)
    assert fit.status.tolist() == [OK, *[jm.Status.INVALID_INPUT] * 5]
    assert np.isnan(fit.coef[1:]).all() and all(np.isfinite(g).all() and g.any() for g in gradients)


def test_steps_can_be_rationed_and_resumed():
    fit = partial(jm.fit, X, COUNTS, FLAT, likelihood=jm.Poisson(), fit_intercept=True)
    short, whole = fit(max_steps=1), fit()
    assert short.status == jm.Status.MAX_STEPS and short.num_steps == 1
    resumed = fit(init=whole.coef)
    assert resumed.converged and resumed.num_steps < whole.num_steps
    assert_allclose(resumed.coef, whole.coef, atol=1e-5)


def test_without_float64_fits_are_right_or_flagged(pretend_backend):
    pretend_backend("tpu")
    fit = jm.fit(X, [COUNTS, 0 * COUNTS], FLAT, likelihood=jm.Poisson(), fit_intercept=True)
    assert fit.converged.tolist() == [True, False]
    assert newton_distance(jax.tree.map(lambda leaf: leaf[0], fit), COUNTS) < 2e-5


def test_vmap_and_sharding():
    y = np.float32(rng.poisson(3, (8, 24)))
    fit = jax.jit(
        lambda y: jm.fit(np.ones((24, 1)), y, jm.Gaussian(), likelihood=jm.Poisson(), tol=1e-4).coef
    )
    exact = [brentq(lambda w, row=row: 24 * np.exp(w) - row.sum() + w, -9, 9) for row in y]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    spread = fit(jax.device_put(y, jax.NamedSharding(mesh, jax.P("batch"))))
    assert len(spread.sharding.device_set) == len(jax.devices())
    assert_allclose(np.c_[spread, jax.vmap(fit)(y)], np.c_[exact, exact], 1e-5)


MODELS = {
    "counts, lasso": (COUNTS, jm.NegativeBinomial, jm.Laplace, 1.0),
    "Huber, unknown noise": (NOISY, jm.Huber, jm.Gaussian, jm.UnknownNoise()),
}


@pytest.mark.parametrize("name", MODELS)
def test_first_and_second_derivatives_match_differences(name, x64):
    y, likelihood, prior, noise = MODELS[name]
    point = [np.float64(X), y + 0.5, 1 + rng.random(24), SIGNAL / 3, np.array(0.9), np.array(0.5)]
    change = [x * np.random.default_rng(1).normal(size=x.shape) for x in point]

    def loss(t):
        X, y, weights, offset, parameter, scale = (
            x + t * d for x, d in zip(point, change, strict=True)
        )
        model = {"sample_weight": weights, "offset": offset, "noise_scale": noise}
        fit = jm.fit(
            X, y, prior(0.1, scale), likelihood=likelihood(parameter), fit_intercept=True, **model
        )
        return jnp.sin(fit.coef).sum() + fit.intercept**2 + fit.noise_scale

    both, step = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,))), 1e-4
    differences = (np.array(both(step)[0]) - np.array(both(-step)[0])) / (2 * step)
    (_, gradient), (_, second) = both(0.0)
    assert_allclose([gradient, second], differences, rtol=1e-4)


def test_the_evidence_and_the_spreads_have_derivatives_in_the_dispersion(x64):
    def readout(alpha):
        belief = jm.posterior(
            np.float64(X), COUNTS, jm.Gaussian(), likelihood=jm.NegativeBinomial(alpha)
        )
        return belief.log_evidence + 100 * belief.std.sum()

    both = jax.jit(jax.value_and_grad(readout))
    assert_allclose(both(0.3)[1], (both(0.3001)[0] - both(0.2999)[0]) / 2e-4, 1e-5)
    assert_allclose(both(0.0)[1], (both(1e-8)[0] - both(0.0)[0]) / 1e-8, 1e-3)
