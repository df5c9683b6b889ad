"""Outside `jit`: host arrays are read as they are and at once, and nothing waits for a compiler."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm
from jaxmap._kernels import host
from jaxmap._runtime import program as programs
from jaxmap._runtime.program import program
from jaxmap._solvers import pieces

rng = np.random.default_rng(0)
FLAT, LEVEL = jm.Gaussian(scale=np.inf), {"fit_intercept": True}
A, INDEX = np.float32(rng.normal(size=(5, 4, 3))), np.int32([[3, -9], [0, 7], [1, 1]])


@pytest.fixture
def compilations():
    seen = []

    def note(event, seconds, **details):
        seen.extend([details.get("fun_name")] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def looped(x):
    def grow(row):
        return lax.while_loop(lambda v: abs(v).sum() < 9, lambda v: 2 * v, row)

    return jax.vmap(grow)(x), lax.scan(lambda c, row: (c + row, c * row), x[0], x, reverse=True)


def filled(x):
    """The first two carries may be written in place. The third is still read after its update."""

    def step(carry, k):
        new = [lax.dynamic_update_slice(old, x[None, 0] + k, (k, 0, 0)) for old in carry[:3]]
        return (*new, carry[2]), carry[2].sum()

    start = 2 * x
    return lax.scan(step, (x, start, start, start), jnp.arange(4, dtype=np.int32)), start


def factorised(x):
    gram = (x.mT @ x + jnp.eye(3)).at[1, 0, 0].set(jnp.nan)
    (left, values, right), (q, r) = lax.linalg.svd(x, full_matrices=False), lax.linalg.qr(x)
    roots, vectors = jnp.linalg.eigh(gram)
    solved = [
        lax.linalg.triangular_solve(gram[2:], gram[2:], left_side=a, lower=b, transpose_a=c)
        for a, b, c in itertools.product([False, True], repeat=3)
    ]
    lower = jnp.linalg.cholesky(gram.at[2].set(-gram[2]))
    return values, left @ right, q, r, roots[2:], vectors[2:] ** 2, solved, lower[:, 2]


EXPRESSIONS = {
    "gathers": lambda x, k: (x[k], x[:, k[2], 1:], x.at[k].get(mode="fill", fill_value=2)),
    "batched gathers": lambda x, k: jax.vmap(lambda a, i: a[i], (2, 0))(x, k),
    "scatters": lambda x, k: (x.at[k].add(x[0]), x.at[:, k[0]].set(1), x.at[k].add(1, mode="clip")),
    "maxima": lambda x, k: x.at[k].max(x[0]),
    "random bits": lambda x, _: threefry2x32_p.bind(*x.view(np.uint32)[:4]),
    "windows": lambda x, k: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, k[:, 1], (2, 2, 1)), k[:, 0]
    ),
    "products": lambda x, _: (
        jnp.einsum("abc,adc->cdab", x, x),
        x[:, 0].T @ x[:, 1],
        x.ravel() @ x.ravel(),
    ),
    "reductions": lambda x, _: (
        x.sum((0, 2)),
        x.max(1),
        (x > 0).all(-1),
        x.argmin(1),
        x[:0].sum(0),
    ),
    "orders": lambda x, _: (
        jnp.argsort(x, 1),
        lax.cumsum(x, 1, reverse=True),
        lax.top_k(abs(x.round()), 2),
    ),
    "gammas": lambda x, _: (lax.lgamma(abs(x) ** 5), lax.lgamma(x)),
    "no rule": lambda x, _: jnp.arctan(x),
    "factorisations": lambda x, _: factorised(x),
    "integers": lambda _, k: (lax.div(k, 2), lax.rem(k, 4), k // 2, k % 4, ~k & 5, k**2, k >> 1),
    "shapes": lambda x, _: (jnp.pad(x, 1), jnp.split(x, [2]), x[::-2].T, jnp.stack([x, x], 2)),
    "roundings": lambda x, _: (lax.reduce_precision(x, 8, 7), jnp.round(x), x.view(np.int32)),
    "loops": lambda x, _: looped(x),
    "filled carries": lambda x, _: filled(x),
    "branches": lambda x, k: lax.switch(k[0, 0], [jnp.sin, jnp.exp], x),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_the_interpreter_agrees_with_xla(name, compilations):
    ours = jax.tree.leaves(program()(EXPRESSIONS[name])(A, INDEX))
    assert len(compilations) == (name == "no rule")
    theirs = jax.tree.leaves(jax.jit(EXPRESSIONS[name])(A, INDEX))
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected, 1e-5, 1e-5, strict=True)


def test_a_large_program_is_compiled_at_once(compilations):
    program()(lambda x: jnp.exp(x) * x + x)(jax.device_put(np.ones(10**7, "f4")))
    assert len(compilations) == 1


@pytest.mark.parametrize("uncounted_calls", [None])
def test_no_call_of_a_loop_compiles(monkeypatch):
    """The program is compiled on another thread, and takes over at a call that never varies."""
    threads, interpret = [], Mock(wraps=programs._for_xla)
    monkeypatch.setattr(programs, "_for_xla", interpret)

    def note(event, *_, **__):
        threads.extend([threading.current_thread()] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    counts = []
    for shift in (1.0, 2.0):
        chain = program()(lambda x, shift=shift: jnp.exp(x) * x + shift)
        for _ in range(400):
            assert_allclose(chain(np.ones(9, "f4")), np.e + shift, 1e-6)
        counts.append(interpret.call_count)
    jax.monitoring.unregister_event_duration_listener(note)
    assert 10 < counts[0] < 400 and counts[1] == 2 * counts[0]
    assert len(threads) == 2 and threading.current_thread() not in threads


UNKNOWN = {
    "a wider product": lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32),
    "a wider sum": lambda x: lax.dot(x.view(np.int8), x.view(np.int8), preferred_element_type="i4"),
    "a reference": lambda x: jax.new_ref(x)[...] + 1,
    "complex numbers": lambda x: jnp.linalg.cholesky(jnp.array([[2, 1j], [-1j, 2]]) * x[0]),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_the_interpreter_does_not_fully_know_is_compiled(name):
    x = np.full(40, 100, np.float16)
    assert_array_equal(program()(UNKNOWN[name])(x), jax.jit(UNKNOWN[name])(x), strict=True)


def test_calls_work_with_the_next_scan():
    script = """if True:
        import jaxmap as jm, numpy as np
        X, y = np.random.default_rng(0).normal(size=(2, 3, 30, 4))
        for prior in (jm.Gaussian(), jm.Laplace()):
            fits = [jm.fit(X, y[..., 0], prior, method=x).coef for x in ("auto", "jax")]
            np.testing.assert_allclose(*fits, atol=1e-9)
        jm.posterior(X, y[..., 0], jm.Gaussian()).update(X, y[..., 1]).raise_for_status()
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"JAX_SCAN3": "1"}, check=True)


JOBS = {
    "tests": lambda X, y: jm.posterior(X, y, FLAT, **LEVEL).f_test(np.eye(3)[:2]).p_value,
    "predictions": lambda X, y: jm.fit(X, y, jm.Laplace()).predict(X),
    "counts": lambda X, y: jm.posterior(X, y > 0, FLAT, likelihood=jm.Poisson()).interval()[0],
    "search": lambda X, y: jm.tune(X, y, jm.Laplace()).fit.score(X, y),
    "matrices": lambda X, y: jm.posterior(X, y, jm.Gaussian(cov=np.eye(3) + 1)).std,
    "evidence": lambda X, y: jm.tune(X, y, jm.Gaussian()).score,
    "correlation": lambda X, y: jm.posterior(X, y, FLAT, autocorrelation="estimate").t_test().dof,
    "subjects": lambda X, y: jm.fit(X, y, FLAT, random_effect=jm.RandomEffect(groups=y > 0)).coef,
    "dispersions": lambda X, y: (
        jm.ratio_test(X, y * y, FLAT, [1, 0, 0], likelihood=jm.pool_dispersion(X, y * y)).p_value
    ),
    "windows": lambda X, y: jm.rolling(X, y, FLAT, 9).converged,
}


@pytest.mark.parametrize("job", JOBS)
def test_a_new_shape_compiles_nothing(job, compilations):
    for datasets, n in [(7, 41), (9, 43)]:
        compilations.clear()
        X, y = rng.normal(size=(n, 3)), rng.normal(size=(datasets, n))
        assert len(JOBS[job](X, y)) == datasets
    assert not compilations


@pytest.mark.parametrize("method", ["auto", "jax"])
def test_the_tests_of_the_jax_route_are_compiled(method, compilations):
    jm.fit(A[0, :, :2], A[1, :, 0], jm.Gaussian(), method=method)
    assert bool(compilations) == (method == "jax")


def aligned_room(*shape):
    room = np.empty(np.prod(shape) + 16, "f4")
    return room[-room.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


BORROWERS = {
    "summary": lambda X, y, _: jm.summarize(X, y),
    "gradient": lambda X, y, unit: jm.neg_log_posterior_grad(unit.coef, X, y, FLAT),
    "prediction": lambda X, _, unit: unit.predict(X),
}


@pytest.mark.compiled  # the interpreter has always finished, while XLA runs behind the caller
@pytest.mark.parametrize("name", BORROWERS)
def test_a_buffer_may_be_refilled_as_soon_as_a_call_returns(name):
    X, y = aligned_room(400_000, 4), aligned_room(400_000)
    unit = jm.Fit(np.ones(4, "f4"), np.float32(0), np.int32(0), None, None)
    rows = rng.standard_normal((400_000, 5), "f4")
    expected = jax.block_until_ready(BORROWERS[name](rows[:, :4].copy(), rows[:, 4].copy(), unit))
    for _ in range(3):
        X[:], y[:] = rows[:, :4], rows[:, 4]
        found = BORROWERS[name](X, y, unit)
        is_ready = all(leaf.is_ready() for leaf in jax.tree.leaves(found))
        X[-9:] = y[-9:] = 0
        assert is_ready
        jax.tree.map(assert_array_equal, found, expected)


def test_arrays_are_read_where_they_lie_whatever_their_layout(tmp_path, compilations):
    X, y = rng.standard_normal((2, 3000, 60, 3), "f4"), rng.integers(0, 99, (2, 3000, 60), "i2")
    expected = jm.fit(X, np.float32(y), FLAT).coef
    np.save(tmp_path / "y.npy", y.T)
    shifted = np.frombuffer(b"0" + X.tobytes(), "f4", offset=1).reshape(X.shape)
    layouts = [
        (np.asfortranarray(X), np.load(tmp_path / "y.npy", mmap_mode="r").T),
        (shifted, y),
        (X[:, ::-1].copy()[:, ::-1], np.float32(y).repeat(2, -1)[..., ::2]),
    ]
    for arrays in layouts:
        assert_allclose(jm.fit(*arrays, FLAT).coef, expected, 1e-4, 1e-4)
    assert not compilations


@pytest.mark.parametrize("step", [1, -2])
def test_responses_that_are_stored_time_first(step, dtype):
    X, cube = rng.normal(size=(123, 3)).astype(dtype), rng.normal(size=(123, 3, 2999)).astype(dtype)
    X, y = X[::step].copy(), np.moveaxis(cube[::step], 0, -1)
    assert_allclose(jm.fit(X, y, FLAT).coef, y @ np.linalg.pinv(X).T, atol=1e-5)


def test_no_copy_of_the_batch_is_made():
    X, y = rng.normal(size=(200, 2)), rng.standard_normal((200, 50_000), "f4").T
    tracemalloc.start()
    result, peak = jm.fit(X, y, FLAT), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(result.coef[-1], np.linalg.lstsq(X, y[-1])[0], 1e-5)
    assert peak < y.nbytes / 3 + os.cpu_count() * 2**21


MATRIX = jm.Gaussian(cov=np.eye(3) + 1)
LARGE = {
    "correlation": lambda X, y: jm.posterior(X, y, FLAT, autocorrelation="estimate", **LEVEL).std,
    "search": lambda X, y: jm.tune(X, y, jm.Gaussian()).fit.coef,
    "matrix": lambda X, y: jm.fit(X, y, MATRIX, sample_weight=y > -1, method="jax").coef,
    "path": lambda X, y: jm.path(X, y, MATRIX, [0.1, 1.0], autocorrelation=0.2).fit.coef,
    "folds": lambda X, y: jm.tune(X, y, jm.Laplace(), scales=[0.1, 1.0]).score,
}


@pytest.mark.parametrize("job", LARGE)
def test_pieces_give_the_answers_of_a_whole_batch(job, monkeypatch):
    X, y = rng.standard_normal((2, 1, 30, 3), "f4"), rng.standard_normal((30, 2, 53), "f4")
    y = np.moveaxis(y, 0, -1) + X[..., 0]
    y[1, 52, 0], X[0, ..., 1] = np.inf, X[0, ..., 2] + 1e-4 * X[0, ..., 1]
    with pytest.warns(jm.ConvergenceWarning):
        whole = LARGE[job](X, y)
        monkeypatch.setattr(pieces, "_PIECE_BYTES", 2000)
        monkeypatch.setattr(pieces, "_DATASETS_PER_COLUMN", 1)
        monkeypatch.setattr(pieces, "_part", mock := Mock(wraps=pieces._part))
        assert_allclose(LARGE[job](X, y[:, 1:]), whole[:, 1:], 1e-3, 1e-5)
    assert mock.called


@pytest.mark.parametrize("uncounted_calls", [None])
def test_another_large_batch_reuses_the_program_of_its_pieces(compilations):
    X, y = rng.standard_normal((2000, 2), "f4"), rng.standard_normal((4000, 2000), "f4")
    for _ in range(5):
        jm.fit(X, y, FLAT, autocorrelation=np.linspace(0, 0.5, 4000))
    assert compilations
    compilations.clear()
    jm.fit(X, y[:3000], FLAT, autocorrelation=np.linspace(0, 0.5, 3000)).raise_for_status()
    assert not compilations


def test_ctrl_c_stops_a_kernel_and_spoils_no_later_call(monkeypatch):
    jobs, take_part = [], host._Job.take_part

    def interrupted(job):
        if not jobs:
            jobs.append(job)
            signal.raise_signal(signal.SIGUSR1)
        while not job._handed_out[0]:  # which only stopping the job can change
            time.sleep(0.01)
        take_part(job)

    # A shell makes its background jobs ignore SIGINT, so another signal stands for it.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    y = np.ones((10_000, 60), "f4")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host._Job, "take_part", interrupted)
        jm.fit(y[:60, :1], y, FLAT)
    assert_allclose(jm.fit(y[:60, :1], y, FLAT).coef, 1, 1e-6)


def test_a_search_within_classes_does_not_compile_its_program(compilations):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 47, 3)).astype("f4"), rng.random((3, 47)) > 0.5
    tuned = jm.tune(X, y, jm.Laplace(), likelihood=jm.Bernoulli())
    assert tuned.fit.converged.all() and not any("_attempt" in name for name in compilations)
