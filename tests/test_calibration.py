"""A small seeded part of the calibration benchmark: p-values mean what they say."""

import numpy as np
import pytest

import jaxmap as jm
from benchmarks.calibration import cases, keeps_the_promise, rates
from benchmarks.designs import FAMILIES, wald

NULLS = 2000


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("k", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_nulls_are_rejected_at_the_stated_rate(family, k):
    case = list(cases(family, 0, k + 1))[k]
    found = rates(case, NULLS)
    assert keeps_the_promise(case, found, NULLS), case.name
    assert found.power > 0.2 or not case.is_plenty


def test_the_benchmark_notices_a_test_that_ignores_the_clusters():
    shared = next(
        case for case in cases("clusters", 0, 40) if "between" in case.name and "τ = 3" in case.name
    )
    naive = shared._replace(test=lambda y: wald(shared.test.args[0], y))
    assert not keeps_the_promise(naive, rates(naive, NULLS), NULLS)


def test_huber_converges_on_ties_wherever_they_lie_and_finds_nothing_in_them():
    rng, X = np.random.default_rng(0), np.arange(20.0)[:, None]
    rain = rng.exponential(size=(100, 20)).round(1) * (rng.random((100, 20)) < 0.2)
    model = {"likelihood": jm.Huber(), "fit_intercept": True}
    belief = jm.posterior(X, np.stack([rain, rain + 1000]), jm.Gaussian(scale=np.inf), **model)
    assert belief.converged.all() and not (belief.t_test().p_value < 1e-3).any()
    assert np.allclose(*belief.mean, atol=1e-4)
