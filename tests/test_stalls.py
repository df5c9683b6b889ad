"""Every call ends, in steps that are counted, and can be stopped."""

import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm
from benchmarks.promise.__main__ import LAYOUTS, outcome, verdicts
from benchmarks.promise.problems import Setting
from jaxmap._solvers import pieces
from jaxmap._solvers.reweighting import newton
from jaxmap._statistics import permutation_test

ROBUST = {"likelihood": jm.Huber(), "fit_intercept": True}


def crowded(n, p):
    """Three columns matter, and the noise has heavy tails and a scale of about 1."""
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, p))
    return X, X[:, :3].sum(1) + rng.standard_t(3, n)


@pytest.mark.parametrize("shape", [(50, 45), (60, 200)])
def test_a_robust_lasso_that_can_interpolate_keeps_a_sound_noise(shape):
    X, y = crowded(*shape)
    tuned, path = (entry(X, y, jm.Laplace(), **ROBUST) for entry in (jm.tune, jm.path))
    assert tuned.converged and path.converged.all()
    assert 0.5 < tuned.noise_scale < 2 and path.fit.noise_scale.min() > 0.25
    # At that σ, the last fit of the path meets the lasso's conditions.
    last = jax.tree.map(lambda leaf: leaf[-1], path.fit)
    pull = np.clip((y - last.predict(X)) / last.noise_scale, -1.345, 1.345)
    slopes, active = path.scales[-1] * (X.T @ pull), last.coef != 0
    assert active.sum() > len(y) / 2 and abs(slopes).max() < 1 + 1e-6
    assert_allclose(slopes[active], np.sign(last.coef[active]), 1e-6)


def test_absent_rows_count_as_they_would_if_dropped():
    X, y = crowded(120, 45)
    present = np.arange(120) < np.array([[50], [120]])
    found = jm.fit(X, y, jm.Laplace(), sample_weight=present, **ROBUST)
    for k, rows in enumerate(present):
        alone = jm.fit(X[rows], y[rows], jm.Laplace(), **ROBUST)
        assert_allclose(found.noise_scale[k], alone.noise_scale, 1e-5)
        assert_allclose(found.coef[k], alone.coef, atol=1e-5)


@pytest.mark.slow
def test_a_noise_on_its_floor_has_the_derivative_of_finite_differences(x64):
    X, y = crowded(14, 30)
    direction = np.random.default_rng(0).normal(size=14)

    def readout(t):
        fit = jm.fit(X, y + t * direction, jm.Gaussian(), **ROBUST)
        return fit.noise_scale + jnp.sin(fit.coef).sum()

    difference = (readout(1e-4) - readout(-1e-4)) / 2e-4
    assert_allclose(jax.grad(readout)(0.0), difference, 1e-4)


def test_the_weighted_fits_share_one_budget(monkeypatch):
    X, y = crowded(33, 40)
    whole = jm.fit(X, y, jm.Laplace(), noise_scale=0.1, method="jax", **ROBUST)
    monkeypatch.setattr(newton._Newton, "budget", 1.0)
    with pytest.warns(jm.ConvergenceWarning, match="MAX_STEPS"):
        cut = jm.fit(X, y[None], jm.Laplace(), noise_scale=0.1, method="jax", **ROBUST)
    assert whole.converged and cut.num_steps < whole.num_steps


@pytest.mark.slow
def test_awkward_wide_robust_lassos_end_on_the_jax_route():
    found = list(map(outcome, verdicts("Huber", Setting("lasso", *LAYOUTS[4]), "jax", 3, 7373)))
    assert "silently wrong" not in found and found.count("right") > 4 * found.count("flagged")


AFTER_A_FIT = """
import multiprocessing, threading, numpy as np, jaxmap as jm
def fit():
    y = np.ones((20_000, 50))
    print(jm.fit(y[:50, :1], y, jm.Gaussian(scale=np.inf)).coef.mean().round(6), flush=True)
fit()
"""
LATER = {
    "fork": "(child := multiprocessing.get_context('fork').Process(target=fit, daemon=True))"
    ".start(); child.join(30)",
    "outliving": "threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()",
}


@pytest.mark.parametrize("way", LATER)
def test_a_fork_and_a_late_thread_can_fit(way):
    printed = subprocess.check_output([sys.executable, "-c", AFTER_A_FIT + LATER[way]], text=True)
    assert printed.split() == ["1.0", "1.0"]


def interrupting(function, calls):
    def wrapped(*arguments):
        calls.append(None)
        os.kill(os.getpid(), signal.SIGUSR1)
        return function(*arguments)

    # A shell makes its background jobs ignore SIGINT, so another signal stands for it.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    return wrapped


def test_a_long_search_comes_in_pieces_that_ctrl_c_can_stop(monkeypatch):
    X, y, calls = np.ones((200, 100), "f4"), np.ones((2000, 200), "f4"), []
    monkeypatch.setattr(pieces, "_part", interrupting(pieces._part, calls))
    with pytest.raises(KeyboardInterrupt):
        jm.tune(X, y, jm.Laplace())
    assert len(calls) == 1


def test_draws_come_in_rounds_that_change_no_p_value(monkeypatch):
    (X, y), key, calls = crowded(30, 4), jax.random.key(0), []
    whole = jm.permutation_test(key, X, y, [0, 0, 0, 1], draws=999)
    monkeypatch.setattr(permutation_test, "PIECE_WORK", 2**22)
    tally = permutation_test._tally
    monkeypatch.setattr(permutation_test, "_tally", lambda *x: calls.append(None) or tally(*x))
    in_rounds = jm.permutation_test(key, X, y, [0, 0, 0, 1], draws=999)
    assert len(calls) > 3
    jax.tree.map(assert_array_equal, in_rounds, whole)
