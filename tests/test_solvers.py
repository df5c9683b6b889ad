"""Each solver in JAX operations finishes, by itself, the problems that it is meant for."""

import numpy as np
import pytest
from calls import first_turn
from cases import broadcast_case
from reference import assert_right

from jaxmap._solvers import cascade
from jaxmap._solvers.gaussian import dual, normal_equations, refined_qr, spectral
from jaxmap._solvers.sparse import homotopy, pivoting, splitting, support_newton

OWN = {"X": (5,), "y": (5,)}
MEANT_FOR = {
    "normal equations, swept": (normal_equations, "gaussian", OWN, 40, 6),
    "normal equations, by Cholesky": (normal_equations, "gaussian", OWN, 120, 35),
    "normal equations, projected": (normal_equations, "gaussian", {"y": (30,)}, 12, 3),
    "normal equations, precision": (normal_equations, "precision", OWN, 40, 6),
    "dual": (dual, "gaussian", OWN, 5, 40),
    "spectral": (spectral, "gaussian", {"noise_scale": (9,)}, 40, 6),
    "refined QR": (refined_qr, "cov", OWN, 40, 6),
    "splitting": (splitting, "laplace", {"y": (30,)}, 40, 6),
    "pivoting": (pivoting, "elastic", OWN, 40, 6),
    "pivoting, wide": (pivoting, "laplace", OWN, 20, 90),
    "support Newton": (support_newton, "laplace", OWN, 40, 6),
}


@pytest.mark.parametrize("name", MEANT_FOR)
def test_a_solver_needs_no_other(name, monkeypatch):
    module, kind, batches, n, p = MEANT_FOR[name]
    monkeypatch.setattr(cascade, "solvers", lambda *_: [cascade.staged(module.stages)])
    case = broadcast_case(kind, batches, n=n, p=p, correlation=0.1)
    assert_right(case, first_turn(case, np.float32))


def test_homotopy_needs_no_other(monkeypatch):
    monkeypatch.setattr(cascade, "solvers", lambda *_: [homotopy.solve])
    case, factors = broadcast_case("laplace", {}), np.geomspace(0.1, 30, 7, dtype=np.float32)
    along = case.but(scale=factors[:, None] * np.float32(case.scale))
    assert_right(along, first_turn(case, np.float32, factors))
