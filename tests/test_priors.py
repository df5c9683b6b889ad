"""Priors as pytrees, densities and proximal operators."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from calls import prior_of
from cases import ALL_KINDS, P, random_case
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import jaxmap as jm


@pytest.mark.parametrize("step_size", [0.01, 3.0])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_prox_is_the_map_estimate_under_an_identity_design(kind, step_size, x64):
    point = np.linspace(-2, 2, P)
    case = random_case(kind, fit_intercept=False).but(
        X=np.eye(P), y=point, sample_weight=None, noise_scale=np.sqrt(step_size)
    )
    result = prior_of(kind, case.arrays).prox(point, step_size)
    assert_allclose(result, reference.solve(case).coef, atol=1e-12)


@pytest.mark.parametrize("family", [jm.Gaussian, jm.Laplace])
def test_prox_leaves_flat_coefficients_and_resets_pinned_ones(family):
    prior = family(0.25, np.array([np.inf, 0.0]))
    assert_array_equal(prior.prox(np.float32([3, 3]), 0.5), [3, 0.25])


def test_prox_lands_on_loc_bit_for_bit():
    loc = np.float32([0.1, -1 / 3, 1e-3])
    assert_array_equal(jm.Laplace(loc).prox(loc + np.float32([0.7, -0.9, 0.3]), 1.0), loc)


@pytest.mark.parametrize(
    "prior",
    [
        jm.Gaussian(0.5, 0.7),
        jm.Laplace(0.5, 0.7),
        jm.Laplace(0.5, 0.7, positive=True),
        jm.ElasticNet(0.5, 0.7, 1.3),
        jm.ElasticNet(0.5, 0.7, 1.3, positive=True),
    ],
    ids=["gaussian", "laplace", "positive", "elastic", "positive elastic"],
)
def test_densities_integrate_to_one(prior, x64):
    offsets = np.linspace(1e-12, 20, 20001)
    points = 0.5 + np.stack([offsets, -offsets])
    density = np.exp(-prior.neg_log_density(points[..., None]))
    assert_allclose(integrate.simpson(density, x=offsets).sum(), 1, rtol=1e-8)


def test_default_priors_are_standard():
    coef = np.float32([0.5, -2])
    assert_allclose(jm.Gaussian().neg_log_density(coef), -stats.norm.logpdf(coef).sum(), 1e-6)
    assert_allclose(jm.Laplace().neg_log_density(coef), -stats.laplace.logpdf(coef).sum(), 1e-6)


@pytest.mark.parametrize("names", [("scale", "cov"), ("scale", "precision"), ("cov", "precision")])
def test_a_gaussian_takes_one_description_of_its_spread(names):
    with pytest.raises(ValueError, match=names[1]):
        jm.Gaussian(**dict.fromkeys(names, np.eye(2)))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_priors_are_immutable_pytrees_of_their_arrays(kind):
    prior = prior_of(kind, random_case(kind).arrays)
    leaves, structure = jax.tree.flatten(prior)
    assert len(leaves) == (3 if kind == "elastic" else 2)
    placeholders = jax.tree.unflatten(structure, [object() for _ in leaves])
    assert jax.tree.structure(placeholders) == structure
    assert type(prior).__name__ in repr(prior)
    with pytest.raises(dataclasses.FrozenInstanceError):
        prior.loc = 1.0
