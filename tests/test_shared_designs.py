"""One design with many responses or many prior strengths, for which there are special solvers."""

import numpy as np
import pytest
from calls import fit_case
from cases import conditioned_case, random_case, rescaled
from reference import assert_right, assert_right_where_promised

import jaxmap as jm

pytestmark = pytest.mark.usefixtures("route")
RESPONSES = 50
SHAPES = {"tall": (20, 10), "wide": (10, 24)}
# What varies besides y. Each entry reaches a solver of its own.
SHARINGS = [
    ("gaussian", "tall", None),
    ("gaussian", "tall", "noise_scale"),
    ("gaussian", "wide", "noise_scale"),
    ("laplace", "tall", "noise_scale"),
    ("positive", "tall", None),
    ("elastic", "tall", "noise_scale"),
]


def shared(case, varied):
    rng = np.random.default_rng(0)
    y = case.y * rng.uniform(0.5, 2, (RESPONSES, 1))
    y += 0.1 * case.y.std() * rng.normal(size=y.shape) * np.linspace(0, 1, RESPONSES)[:, None] ** 4
    noise = case.noise_scale * (np.geomspace(0.3, 3, RESPONSES) if varied else 1)
    return case.but(y=y, noise_scale=noise, fit_intercept=True)


@pytest.mark.parametrize(("kind", "shape", "varied"), SHARINGS)
@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_shared_designs_keep_the_promise(kind, shape, varied):
    n, p = SHAPES[shape]
    ordinary = random_case(kind, n=n, p=p, correlation=0.0)
    awkward = [
        ordinary,
        rescaled(ordinary, np.geomspace(1e-4, 1e4, p), 1e5),
        ordinary.with_entry("X", np.s_[:, 0], 738000 + np.arange(n)).with_entry("loc", 0, 0),
        ordinary.with_entry("sample_weight", 0, 0).with_entry("X", 0, np.nan),
        ordinary.with_entry("scale", np.s_[:2], [0, np.inf]),
    ]
    graded = [conditioned_case(kind, condition, n=n, p=p) for condition in np.geomspace(2, 1e5, 8)]
    for case in (shared(case, varied) for case in awkward + graded):
        assert_right_where_promised(case, fit_case(case, np.float32))

    constant = shared(ordinary.with_entry("X", np.s_[:, 2], 0.3), varied)
    fit = fit_case(constant, np.float32)
    assert_right(constant, fit)
    assert (fit.coef[:, 2] == np.float32(constant.loc[2])).all()

    spoilt = fit_case(constant.with_entry("y", (7, 3), np.nan), np.float32)
    assert np.flatnonzero(spoilt.status).tolist() == [7]
    assert spoilt.status[7] == jm.Status.INVALID_INPUT
    np.testing.assert_array_equal(np.delete(spoilt.coef, 7, 0), np.delete(fit.coef, 7, 0))


def test_a_support_that_outlasts_the_list_of_pivots_is_still_found():
    """Nearly least squares on correlated columns, where many coefficients change sign."""
    case = random_case("laplace", n=60, p=48, correlation=0.9).with_scales(1e4)
    case = case.but(y=np.random.default_rng(1).normal(size=(8, 60)))
    assert_right(case, fit_case(case, np.float32, init=np.ones(48, np.float32)))
