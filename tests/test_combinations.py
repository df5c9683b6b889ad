"""Every prior with every likelihood and noise: a posterior's members agree, and match NumPy's.

The other options are drawn from a seed, so that each meets several of those pairs.
"""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxmap as jm

DATASETS, N, P = 3, 40, 4
PRIORS = ["scale", "cov", "precision"]
MODELS = {
    "known": {"noise_scale": 0.7},
    "learnt": {},
    "expected": {"noise_scale": jm.UnknownNoise(0.7, 5.0)},
    "correlated": {"autocorrelation": 0.6},
    "huber": {"likelihood": jm.Huber()},
    "known huber": {"likelihood": jm.Huber(), "noise_scale": 0.7},
    "bernoulli": {"likelihood": jm.Bernoulli()},
    "poisson": {"likelihood": jm.Poisson()},
    "negative binomial": {"likelihood": jm.NegativeBinomial(0.3)},
}
CASES = list(itertools.product(PRIORS, MODELS))


def drawn_prior(form, rng):
    """One that is tight enough to matter, and its precision."""
    loc, root = rng.normal(0, 0.3, P), rng.normal(0, 0.2, (P, 2 * P))
    if form == "scale":
        scale = np.array([0.2, 0.5, np.inf, 0.3])
        return jm.Gaussian(loc, scale), np.diag(scale**-2.0)
    cov = root @ root.T
    precision = np.linalg.inv(cov)
    return jm.Gaussian(loc, **{form: cov if form == "cov" else precision}), precision


def drawn_rows(name, rng):
    shared, weighted, shifted, fit_intercept = rng.random(4) < 0.5
    X = rng.normal(0.5, 1, (N, P) if shared else (DATASETS, N, P))
    offset = rng.normal(0, 0.3, N) * shifted
    predictor = X @ [0.8, -0.5, 0.3, 0] + offset + np.zeros((DATASETS, 1))
    y = predictor + rng.standard_t(3, predictor.shape)
    if name == "bernoulli":
        y = 1.0 * (y > 0)
    elif name in ("poisson", "negative binomial"):
        y = 1.0 * rng.poisson(np.exp(predictor))
    weights = rng.integers(0, 4, y.shape) * 1.0 if weighted else None
    options = {"sample_weight": weights, "offset": offset if shifted else None}
    return X, y, options, bool(fit_intercept)


def gradient_and_curvature(name, y, predictor, weights, sigma):
    """Those of minus the log likelihood in the predictor; the second is a matrix."""
    if "huber" in name:
        r = np.sqrt(weights) * (predictor - y) / sigma
        held = np.clip(r, -1.345, 1.345)
        return np.sqrt(weights) * held / sigma, np.diag(weights * (r == held) / sigma**2)
    if name == "bernoulli":
        mean = special.expit(predictor)
        return weights * (mean - y), np.diag(weights * mean * (1 - mean))
    if name in ("poisson", "negative binomial"):
        mean, alpha = np.exp(predictor), 0.3 * (name != "poisson")
        curvature = mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
        return weights * (mean - y) / (1 + alpha * mean), np.diag(weights * curvature)
    rows, roots = np.flatnonzero(weights), np.sqrt(weights[weights > 0])
    correlation = (0.6 * (name == "correlated")) ** np.abs(rows[:, None] - rows)
    curvature = np.zeros((N, N))
    curvature[np.ix_(rows, rows)] = np.linalg.inv(correlation) * np.outer(roots, roots) / sigma**2
    return curvature @ (predictor - y), curvature


def assert_is_the_mode(name, rows, prior, precision, found):
    """Check one dataset's optimality conditions and noise, and return the covariance there."""
    Z, y, weights, offset = rows
    extra = Z.shape[1] - P
    point, sigma = np.append(found["mean"], found["intercept"])[: P + extra], found["noise_scale"]
    learnt = name in ("learnt", "expected", "correlated", "huber")
    precision = np.pad(precision, (0, extra)) / (sigma**2 if learnt else 1)
    distance, predictor = point - np.pad(prior.loc, (0, extra)), Z @ point + offset
    gradient, curvature = gradient_and_curvature(name, y, predictor, weights, sigma)
    cov = np.linalg.inv(Z.T @ curvature @ Z + precision)
    assert_allclose(cov @ (Z.T @ gradient + precision @ distance), 0, atol=1e-7)
    if name == "huber":
        # Every row has the same share of its weight, which the calibration tests judge.
        def covariance(share):
            return np.linalg.inv(share / sigma**2 * Z.T * weights @ Z + precision)

        share = optimize.brentq(lambda x: covariance(x)[2, 2] - found["cov"][2, 2], 0.2, 2)
        cov = covariance(share)
        sizes = (np.sqrt(weights) * np.abs(y - predictor))[weights > 0]
        assert_allclose(sigma, np.median(sizes) / stats.norm.ppf(0.75), 1e-6)
    elif learnt:
        earlier = 5.0 * (name == "expected")
        dof = earlier + np.count_nonzero(weights) - np.sum(np.diag(precision) == 0)
        energy = gradient @ (predictor - y) + distance @ precision @ distance
        assert_allclose([found["dof"], energy + earlier * (0.7 / sigma) ** 2], dof, 1e-8)
    return point, cov


@pytest.mark.parametrize(("form", "name"), CASES)
def test_the_members_of_a_posterior_agree(form, name, x64):
    rng = np.random.default_rng(CASES.index((form, name)))
    (prior, precision), (X, y, options, fit_intercept) = (
        drawn_prior(form, rng),
        drawn_rows(name, rng),
    )
    contrasts, X_new = rng.normal(size=(2, P)), rng.normal(size=(3, P))
    belief = jm.posterior(X, y, prior, fit_intercept=fit_intercept, **options, **MODELS[name])
    assert belief.converged.all()

    @jax.jit
    def members(belief):
        names = ("mean", "intercept", "std", "cov", "noise_scale", "dof")
        tests = {"t": belief.t_test(contrasts), "f": belief.f_test(contrasts)}
        predicted = {"predicted": belief.predictive(X_new, noise=False)}
        return {name: getattr(belief, name) for name in names} | tests | predicted

    batch = jax.device_get(members(belief))
    for k in range(DATASETS):
        found = jax.tree.map(lambda leaf, k=k: leaf[k], batch)
        Z, new = (
            np.pad(rows, ((0, 0), (0, fit_intercept * 1)), constant_values=1)
            for rows in (X if X.ndim == 2 else X[k], X_new)
        )
        weights = np.ones(N) if options["sample_weight"] is None else options["sample_weight"][k]
        offset = 0 if options["offset"] is None else options["offset"]
        point, joint = assert_is_the_mode(name, (Z, y[k], weights, offset), prior, precision, found)
        assert_allclose(found["cov"], joint[:P, :P], 1e-6, 1e-10)
        assert_allclose(found["std"], np.sqrt(np.diag(joint)[:P]), 1e-6)

        effect, cov = contrasts @ found["mean"], contrasts @ found["cov"] @ contrasts.T
        t, wald = effect / np.sqrt(np.diag(cov)), effect @ np.linalg.solve(cov, effect)
        dof = min(found["dof"], 1e12)
        assert_allclose([found["t"].effect, found["f"].effect], [effect] * 2, 1e-8, 1e-10)
        assert_allclose(found["t"].statistic, t, 1e-7)
        assert_allclose(np.exp(found["t"].log_p_value), 2 * stats.t.sf(np.abs(t), dof), 1e-5)
        assert_allclose(found["f"].statistic, wald / 2, 1e-7)
        assert_allclose(np.exp(found["f"].log_p_value), stats.f.sf(wald / 2, 2, dof), 1e-3)

        mean, std = new @ point, np.sqrt(np.sum(new @ joint * new, 1))
        if name == "bernoulli":
            mean, std = special.expit(mean), std * special.expit(mean) * special.expit(-mean)
        elif name in ("poisson", "negative binomial"):
            mean, std = np.exp(mean), std * np.exp(mean)
        assert_allclose(found["predicted"], [mean, std], 1e-6, 1e-9)
