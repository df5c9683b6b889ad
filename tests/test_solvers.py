"""Each solver in JAX operations finishes, by itself, the problems that it is meant for."""

import numpy as np
import pytest
from calls import first_turn
from cases import broadcast_case
from reference import assert_right

from jaxmap._solvers import active_set, dual, refined, spectral
from jaxmap._solvers.cascade import staged
from jaxmap.core import closed_form, lasso

OWN = {"X": (5,), "y": (5,)}
MEANT_FOR = {
    "normal equations, inverted": (staged(closed_form.stages), "gaussian", OWN, 40, 6),
    "normal equations, by Cholesky": (staged(closed_form.stages), "gaussian", OWN, 120, 35),
    "normal equations, precision": (staged(closed_form.stages), "precision", OWN, 40, 6),
    "dual": (staged(dual.stages), "gaussian", OWN, 5, 40),
    "spectral": (staged(spectral.stages), "gaussian", {"noise_scale": (9,)}, 40, 6),
    "refined": (staged(refined.stages, wide=True), "cov", OWN, 40, 6),
    "proximal loop": (staged(lasso.stages), "elastic", OWN, 40, 6),
    "proximal loop, wide": (staged(lasso.stages), "laplace", OWN, 20, 90),
    "active set": (staged(active_set.stages), "laplace", OWN, 40, 6),
}


@pytest.mark.parametrize("name", MEANT_FOR)
def test_a_solver_needs_no_other(name):
    solver, kind, batches, n, p = MEANT_FOR[name]
    case = broadcast_case(kind, batches, n=n, p=p, correlation=0.1)
    case = case.but(scale=case.scale / 3) if p > n else case  # a support well short of the rows
    assert_right(case, first_turn(case, np.float32, solver=solver))


@pytest.mark.parametrize("order", [1, -1])
def test_the_proximal_loop_follows_a_path_alone(order):
    case = broadcast_case("laplace", {})
    factors = np.geomspace(0.1, 30, 7, dtype=np.float32)[::order]
    along = case.but(scale=factors[:, None] * np.float32(case.scale))
    assert_right(along, first_turn(case, np.float32, factors, staged(lasso.stages)))


def test_the_proximal_loop_sheds_a_crowded_support_in_few_rounds():
    case = broadcast_case("laplace", OWN, n=40, p=120, correlation=0.9)
    case = case.but(scale=case.scale * 30)
    found = first_turn(case, np.float32, solver=staged(lasso.stages), tol=1e-6)
    support = (found.coef != np.float32(case.loc)).sum(-1)
    assert support.min() > 30 and support.max() <= 40 and found.num_steps.max() < 600
