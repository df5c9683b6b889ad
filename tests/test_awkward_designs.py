"""Seeded designs with several faults at once: ties, offsets, near copies, wild weights."""

import numpy as np
import pytest
from calls import fit_case
from cases import Case, random_case, stack
from numpy.linalg import norm
from reference import assert_honest, is_promised, least_squares_form

pytestmark = pytest.mark.usefixtures("route")
FAMILIES = 8


def awkward_design(family, rng, n, p):
    X = rng.normal(size=(n, p))
    match family:
        case 1:  # smooth spectra
            return np.cumsum(X, 1) + 10 ** rng.uniform(0, 2) * rng.normal(size=(n, 1))
        case 2:  # indicators, with many exact ties
            return (rng.random((n, p)) < rng.uniform(0.1, 0.6)).astype(float)
        case 3:  # near copies
            X[:, 1:3] = X[:, :1] + 10 ** rng.uniform(-7, -1) * X[:, 1:3]
        case 4:  # far from the origin
            return np.abs(X) + 10 ** rng.uniform(-1, 3)
        case 5:  # overlapping bumps
            distance = np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, p)
            return np.exp(-(distance**2) / 10 ** rng.uniform(-3, 0))
        case 6:  # one column the exact sum of two others
            X = rng.integers(-1, 2, (n, p)).astype(float)
            X[:, 2] = X[:, 0] + X[:, 1]
        case 7:  # mixed units
            return X * 10 ** rng.uniform(-3, 3, p)
    return X


def awkward_case(kind, seed, n, p):
    rng = np.random.default_rng(seed)
    X = awkward_design(seed % FAMILIES, rng, n, p)
    unit = 1 / (norm(X, axis=0) + 1e-9)
    truth = unit * rng.normal(size=p) * (rng.random(p) < rng.uniform(0.1, 1))
    y = X @ truth + rng.choice([0, 1e-4, 0.1, 10]) * rng.normal(size=n) / np.sqrt(n)
    masked = np.append(1.0, rng.random(n - 1) < 0.6)
    weights = rng.choice([np.ones(n), 10 ** rng.uniform(0, 6, n), masked])
    loc = rng.choice([0, 0, 1, 100]) * unit * rng.normal(size=p)
    case = Case(kind, X, y + rng.choice([0, 100]), weights, 1.0, loc)
    design, response = least_squares_form(case)
    if kind == "gaussian":
        return case.but(scale=10 ** rng.uniform(-1, 5) / (norm(design, axis=0) + 1e-3))
    largest = np.abs(design.T @ response).max() + 1e-9
    return case.but(scale=np.full(p, 10 ** rng.uniform(0, 5) / largest))


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
@pytest.mark.parametrize(("n", "p"), [(30, 12), (12, 40)])
@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_none_is_silently_wrong_and_hardly_any_is_flagged_needlessly(kind, n, p):
    cases = [awkward_case(kind, seed, n, p).astype(np.float32) for seed in range(160)]
    fit = fit_case(stack(cases), np.float32)
    assert_honest(stack(cases), fit)
    assert np.count_nonzero(fit.status) <= 2
    promised = np.array([is_promised(case) for case in cases])
    assert np.mean(fit.converged[promised]) > 0.99


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_a_near_copy_under_almost_no_penalty_is_not_left_out_in_silence():
    """The signal lies in the difference of two columns, which the Gram matrix cannot see."""
    cases, gaps = [], np.geomspace(1e-8, 1e-3, 160)
    for seed, gap in enumerate(gaps):
        case = random_case("laplace", seed, n=30, p=12).with_scales(1e9)
        cases.append(case.with_entry("X", np.s_[:, 1], case.X[:, 0] + gap * case.X[:, 1]))
    fit = fit_case(stack(cases), np.float32)
    assert_honest(stack(cases), fit)
    # Across a narrower gap, float32 cannot hold the coefficients that must cancel.
    assert fit.converged[gaps > 1e-4].all()
