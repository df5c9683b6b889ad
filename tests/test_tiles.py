"""A GPU's first rungs by themselves. With no card, `test_cuda.py` runs these under its emulator."""

import jax
import numpy as np
import pytest
from calls import by_dtype, first_turn
from cases import broadcast_case
from reference import assert_right
from test_posterior_reference import assert_matches, expected, posterior_of, summarise

import jaxmap as jm
from jaxmap._fit import Fitting
from jaxmap._posterior import tasks
from jaxmap._solvers import cascade
from jaxmap._solvers.call import Call
from jaxmap._solvers.routes import SOLVE

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="this needs a card")


def own(size, *more):
    return dict.fromkeys(("X", "y", *more), (size,))


# Each size of team and way of copying. A bare case has no weights, intercept or `loc`.
FITS = {
    "thread, bare": ("gaussian", own(35), 32, 4, "bare"),
    "thread, masks on one X": ("gaussian", {"y": (7,), "sample_weight": (7,)}, 141, 7, "gaps"),
    "part of a warp": ("gaussian", own(5, "sample_weight", "scale"), 150, 15, "gaps"),
    "part of a warp, doubles": ("gaussian", own(3), 48, 6, "doubles"),
    "block, over 48 KiB": ("gaussian", own(2), 400, 100, "bare"),
    "lasso, thread": ("positive", own(33), 21, 5, ""),
    "lasso, part of a warp": ("elastic", own(7, "scale"), 48, 16, "unweighted"),
    "lasso, two shared X": ("laplace", {"X": (2, 1), "y": (2, 9)}, 70, 34, ""),
    "lasso, one X": ("laplace", {"y": (9,)}, 37, 10, "unweighted"),
}
POSTERIORS = {
    "thread": ("gaussian", own(3), 13, 5, ""),
    "part of a warp": ("gaussian", own(5, "sample_weight"), 150, 11, "gaps"),
    "one X": ("gaussian", {"y": (9,)}, 48, 12, "unweighted"),
    "doubles": ("gaussian", own(2), 32, 3, "doubles"),
}


def case_of(kind, batches, n, p, variant):
    case = broadcast_case(kind, batches, n=n, p=p, correlation=0.05)
    if variant == "bare":
        return case.but(
            sample_weight=None, X=case.X - 0.5, loc=0.0, fit_intercept=False
        ), np.float32
    if variant == "gaps":  # the last dataset's first slabs are empty
        case = case.with_entry("sample_weight", np.s_[:, 3::7], 0).with_entry(
            "y", np.s_[:, 3], np.nan
        )
        case = case.with_entry("sample_weight", np.s_[-1, :35], 0)
        case = case.but(X=case.X + 100).with_entry("X", np.s_[..., 10, :], np.nan)
    if variant == "unweighted":
        case = case.but(sample_weight=None)
    case = case.with_entry("scale", (..., slice(-2, None)), [np.inf, 0])
    return case, np.float64 if variant == "doubles" else np.float32


def assert_first_rung_right(way):
    case, dtype = case_of(*FITS[way])
    with jax.enable_x64(dtype == np.float64):
        fit = first_turn(case, dtype, method="kernel")
        assert_right(case, fit)
        spoilt = first_turn(
            case.with_entry("y", (0,) * case.y.ndim, np.nan), dtype, method="kernel"
        )
    assert spoilt.status.flat[0] == jm.Status.INVALID_INPUT and not spoilt.status.flat[1:].any()
    before, after = (x.coef.reshape(x.status.size, -1) for x in (fit, spoilt))
    assert np.isnan(after[0]).all() and (after[1:] == before[1:]).all()


def assert_first_posterior_right(way, monkeypatch, rungs=1, faint=False):
    solvers = tasks._solvers
    first = tasks._TASK._replace(solvers=lambda *given: solvers(*given)[:rungs])
    monkeypatch.setattr(tasks, "_TASK", first)
    case, dtype = case_of(*POSTERIORS[way])
    if faint:  # a residual that the rounding of floats would hide
        case = case.but(y=case.X[..., :3].sum(-1), noise_scale=1e-4)
    case, X_new = (
        case.astype(dtype),
        dtype(np.random.default_rng(0).normal(size=(3, case.X.shape[-1]))),
    )
    with jax.enable_x64(dtype == np.float64):
        belief = posterior_of("gaussian", case.arrays)
        found = summarise(belief, X_new)
    assert belief.converged.all()
    for k in 0, -1:
        own = jax.tree.map(lambda x, k=k: x[k], found)
        assert_matches(own, expected(case.member(k), X_new), by_dtype(dtype, 1e-4, 1e-10))


@pytest.mark.parametrize("way", FITS)
def test_the_first_rung_finishes_ordinary_fits(way):
    assert_first_rung_right(way)


@pytest.mark.parametrize("way", POSTERIORS)
def test_the_first_rung_finishes_ordinary_posteriors(way, monkeypatch):
    assert_first_posterior_right(way, monkeypatch)


def assert_first_root_right():
    rng, ridge = np.random.default_rng(0), np.diag(np.arange(1.0, 13))
    X, y = np.float32(rng.normal(size=(5, 70, 12))), np.float32(rng.normal(size=(5, 70)))
    prior = jm.Gaussian(scale=np.diag(ridge) ** -0.5)
    call = Call.of(Fitting, X, y, prior, method="kernel").read()
    options = call.options._replace(keeps_root=True)
    found = jax.jit(lambda call: cascade.run(SOLVE, options, call.problem(), turn=0))(call)
    directions, inverse = np.asarray(found.directions), np.linalg.inv(X.mT @ X + ridge)
    assert not np.any(found.status) and np.all((found.gain > 1) & (found.gain < 100))
    np.testing.assert_allclose(directions.mT @ directions, inverse, atol=1e-7, rtol=1e-5)


def test_the_first_rung_keeps_its_root_for_derivatives():
    assert_first_root_right()
