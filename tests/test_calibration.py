"""A small seeded part of the calibration benchmark: p-values mean what they say."""

import numpy as np
import pytest

import jaxmap as jm
from benchmarks.calibration import cases, effects_for, rates

CASES, NULLS = {case.name: case for case in cases(0)}, 2000
CHOSEN = [
    "ρ = 0.9: trend, 30 rows",
    "ρ = 0.9: trend, every other row absent, 120 rows",
    "τ = 1: between groups, 6 × 2 rows",
    "counts near 4, 6 rows: `ratio_test`",
    "Huber, 12 × 4",
    pytest.param("Huber, ratings, 30 rows", marks=pytest.mark.slow),
    "HC3: noise grows with x, 120 rows",
    "40 clusters of 5 rows",
]


@pytest.mark.parametrize("name", CHOSEN)
def test_nulls_are_rejected_at_the_stated_rate(name):
    case, effects = CASES[name], effects_for(NULLS)
    at_5_percent, at_a_thousandth, power = rates(case.ours, case.X, case.draw(effects), effects)
    assert 0.02 < at_5_percent < 0.08 and at_a_thousandth < 0.007 and power > 0.25


def test_huber_converges_on_ties_wherever_they_lie_and_finds_nothing_in_them():
    rng, X = np.random.default_rng(0), np.arange(20.0)[:, None]
    rain = rng.exponential(size=(100, 20)).round(1) * (rng.random((100, 20)) < 0.2)
    model = {"likelihood": jm.Huber(), "fit_intercept": True}
    belief = jm.posterior(X, np.stack([rain, rain + 1000]), jm.Gaussian(scale=np.inf), **model)
    assert belief.converged.all() and not (belief.t_test().p_value < 1e-3).any()
    assert np.allclose(*belief.mean, atol=1e-4)
