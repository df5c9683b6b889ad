"""Streams give the answers of one fit, read each slice once, and survive interruptions."""

import io
import re
import sys
import threading
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import zarr
from calls import one_warning, prior_of, strict_promotion
from cases import BATCH, N, P, broadcast_case
from reference import assert_right

import jaxmap as jm
from jaxmap._streaming import stream
from jaxmap._streaming.sources import fit_batches, fit_stream

# Two whole batches and a short one. X and `loc` are shared, and all tests share one program.
TOTAL = 2 * BATCH + 5
VARYING = ("y", "sample_weight", "noise_scale", "scale")
CASE = broadcast_case("gaussian", dict.fromkeys(VARYING, (TOTAL,))).astype(np.float32)


class Stored:
    """An array that can only be sliced, and that notes or fails its reads."""

    def __init__(self, array, fails_at=None, error=OSError):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads, self.fails_at, self.error = [], fails_at, error

    def __getitem__(self, where):
        if where.start == self.fails_at:
            raise self.error
        self.reads.append((where.start, where.stop))
        return self.array[where]

    def __array__(self, dtype=None, copy=None):
        self.reads.append("whole")
        return self.array


def stream_of(changes=(), **options):
    arrays = CASE.arrays | dict(changes)
    keywords = {name: arrays[name] for name in ("noise_scale", "sample_weight")}
    options = {"fit_intercept": True, "batch_size": BATCH} | keywords | options
    return fit_stream(arrays["X"], arrays["y"], prior_of("gaussian", arrays), **options)


def batches_of(lengths):
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        batch = {name: CASE.arrays[name][end - length : end] for name in VARYING}
        yield {"prior": jm.Gaussian(CASE.loc, batch.pop("scale")), **batch}


def joined(results):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *(fit for _, fit in results))


def blank_outputs():
    coef, intercept = np.zeros((TOTAL, P), np.float32), np.zeros(TOTAL, np.float32)
    return {"coef": coef, "status": np.full(TOTAL, -1), "intercept": intercept}


def assert_written_right(outputs):
    written = {name: array[:] for name, array in outputs.items()}
    assert_right(CASE, jm.Fit(**written, num_steps=None, optimality=None))


@pytest.fixture
def compilations():
    events = []

    def note(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


def test_varying_arrays_are_read_in_slices_and_shared_ones_once():
    stored = {name: Stored(CASE.arrays[name]) for name in ("X", "loc", *VARYING)}
    results = list(stream_of(stored))
    assert_right(CASE, joined(results))
    slices = [(0, BATCH), (BATCH, 2 * BATCH), (2 * BATCH, TOTAL)]
    assert [(where.start, where.stop) for where, _ in results] == slices
    for name, array in stored.items():
        assert array.reads == (slices if name in VARYING else ["whole"])


def test_short_batches_compile_nothing(compilations):
    next(iter(stream_of({name: CASE.arrays[name][:BATCH] for name in VARYING})))
    compilations.clear()
    list(stream_of())
    list(fit_batches(batches_of([BATCH, 1, 7]), X=CASE.X, fit_intercept=True))
    assert not compilations
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations


def test_the_next_batch_is_read_while_one_is_solved(monkeypatch):
    second_read, solve = threading.Event(), stream._solve

    class Signalling(Stored):
        def __getitem__(self, where):
            if where.start:
                second_read.set()
            return super().__getitem__(where)

    def waiting_solve(*arguments):
        assert second_read.wait(30)
        return solve(*arguments)

    monkeypatch.setattr(stream, "_solve", waiting_solve)
    assert_right(CASE, joined(stream_of({"y": Signalling(CASE.y)})))


@pytest.mark.parametrize("store", ["memmap", "zarr", "hdf5"])
def test_files_are_read_and_written(store, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def save(name, array):
            if store == "zarr":
                return zarr.create_array(tmp_path / name, data=array)
            if store == "hdf5":
                return file.create_dataset(name, data=array)
            np.save(tmp_path / name, array)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r+")

        inputs = {name: save(name, CASE.arrays[name]) for name in ("X", *VARYING)}
        outputs = {name: save(name, array) for name, array in blank_outputs().items()}
        stream_of(inputs).write_into(**outputs)
        assert_written_right(outputs)


def test_changes_to_a_copy_on_write_memmap_are_kept(tmp_path):
    np.save(tmp_path / "y", np.zeros_like(CASE.y))
    y = np.load(tmp_path / "y.npy", mmap_mode="c")
    y[:] = CASE.y
    assert_right(CASE, joined(stream_of({"y": y})))
    np.testing.assert_array_equal(y, CASE.y)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_a_memmap_do_not_stay_resident(tmp_path):
    def resident_kib(name):
        maps = Path("/proc/self/smaps").read_text()
        return int(re.search(rf"{tmp_path / name}.*?Rss: +(\d+)", maps, re.DOTALL)[1])

    y = np.lib.format.open_memmap(tmp_path / "y", "w+", np.float32, (TOTAL, N))
    coef = np.lib.format.open_memmap(tmp_path / "coef", "w+", np.float32, (TOTAL, P))
    y[:] = CASE.y
    assert resident_kib("y") > 0
    outputs = blank_outputs() | {"coef": coef}
    stream_of({"y": y}).write_into(**outputs)
    assert resident_kib("y") == resident_kib("coef") == 0
    assert_written_right(outputs)


@pytest.mark.parametrize(("error", "finished"), [(OSError, 2 * BATCH), (KeyboardInterrupt, BATCH)])
def test_an_interruption_says_where_to_resume(error, finished):
    outputs, broken = blank_outputs(), stream_of({"y": Stored(CASE.y, 2 * BATCH, error)})
    with pytest.raises(error, match=f"start={finished}"):
        broken.write_into(**outputs)
    assert broken.position == finished == (outputs["status"] >= 0).sum()
    with pytest.raises(RuntimeError, match=f"runs once.*start={finished}"):
        list(broken)
    y = Stored(CASE.y)
    stream_of({"y": y}, start=broken.position).write_into(**outputs)
    assert y.reads[0][0] == finished
    assert_written_right(outputs)


def test_the_batch_in_hand_is_not_finished():
    results = stream_of()
    for where, _ in results:
        if where.start == BATCH:
            break
    assert results.position == BATCH


def test_failures_keep_their_status_and_give_one_warning():
    y, bad = CASE.y.copy(), [BATCH + 1, TOTAL - 1]
    y[bad, 0] = np.nan
    with one_warning(jm.ConvergenceWarning, rf"(?s)2 of {TOTAL} datasets.*index \[{BATCH + 1}\]"):
        status = joined(list(stream_of({"y": y}))).status
    assert np.flatnonzero(status == jm.Status.INVALID_INPUT).tolist() == bad


def test_an_iterable_gives_one_fit_for_each_batch_and_resumes():
    lengths, outputs = [BATCH, 1, BATCH, 4], blank_outputs()
    results = list(fit_batches(batches_of(lengths), X=CASE.X, fit_intercept=True))
    assert [len(fit.coef) for _, fit in results] == lengths
    assert_right(CASE, joined(results))
    start = BATCH + 3
    resumed = fit_batches(batches_of(lengths), X=CASE.X, fit_intercept=True, start=start)
    resumed.write_into(**outputs)
    assert (outputs["status"][:start] == -1).all()
    np.testing.assert_allclose(outputs["coef"][start:], joined(results).coef[start:], atol=1e-5)


def test_a_loader_may_reuse_its_buffer(monkeypatch):
    refilled, solve = threading.Event(), stream._solve
    # JAX borrows host memory only if it is aligned.
    memory = np.zeros(BATCH * N + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][: BATCH * N].reshape(BATCH, N)

    def loader():
        for batch in batches_of([BATCH, BATCH]):
            buffer[:] = batch["y"]
            yield batch | {"y": buffer}
            buffer[:] = np.nan
            refilled.set()

    monkeypatch.setattr(stream, "_solve", lambda *args: refilled.wait(30) and solve(*args))
    coef = joined(fit_batches(loader(), X=CASE.X, fit_intercept=True)).coef
    np.testing.assert_allclose(coef, joined(stream_of()).coef[: 2 * BATCH], atol=1e-5)


def test_tuples_further_batch_axes_and_float64(x64):
    case = broadcast_case("gaussian", {"X": (3, 1), "y": (3, 2)})
    pairs = [(case.X[:2], case.y[:2]), (case.X[2:], case.y[2:])]
    shared = {"noise_scale": case.noise_scale, "sample_weight": case.sample_weight}
    prior = prior_of(case.kind, case.arrays)
    with strict_promotion():
        for results in (
            fit_batches(pairs, prior, fit_intercept=True, **shared),
            fit_stream(case.X, case.y, prior, fit_intercept=True, batch_size=2, **shared),
        ):
            result = joined(results)
            assert result.coef.dtype == np.float64
            assert_right(case, result)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    list(stream_of())
    assert ("100%" in screen.getvalue()) == terminal


def test_nothing_to_do_is_no_error():
    assert list(stream_of(start=TOTAL)) == list(fit_batches([], jm.Gaussian())) == []
    assert list(fit_stream(CASE.X, CASE.y[:0], jm.Gaussian())) == []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"coef": np.zeros((TOTAL + 1, P))}, ValueError, rf"shape \({TOTAL}, {P}\)"),
        ({"coef": np.zeros((TOTAL, P), int)}, TypeError, "float dtype"),
        ({"status": np.zeros(TOTAL, bool)}, TypeError, "integer dtype"),
        ({"intercept": [0.0] * TOTAL}, TypeError, "can be assigned to"),
    ],
)
def test_wrong_outputs_are_refused_before_any_read(changes, error, message):
    y = Stored(CASE.y)
    with pytest.raises(error, match=message):
        stream_of({"y": y}).write_into(**blank_outputs() | changes)
    assert not y.reads


def test_outputs_too_short_for_an_iterable_are_an_error():
    results = fit_batches(batches_of([BATCH, 1]), X=CASE.X, fit_intercept=True)
    with pytest.raises(ValueError, match=rf"shape \({BATCH + 1}, {P}\)"):
        results.write_into(np.zeros((BATCH, P)), np.zeros(BATCH, int))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: stream_of({"y": CASE.y.T}), ValueError, rf"\({N}, {TOTAL}\).*transpose"),
        (lambda: stream_of({"y": CASE.y[:3]}), ValueError, "do not broadcast"),
        (lambda: stream_of(start=TOTAL + 1), ValueError, f"length {TOTAL}"),
        (lambda: stream_of(batch_size=0), ValueError, "at least 1"),
        (lambda: fit_stream(CASE.X, CASE.y[0], jm.Gaussian()), ValueError, "summarize"),
        (lambda: fit_stream(CASE.X, CASE.y, "ridge"), TypeError, "prior must be"),
        (lambda: fit_batches([(CASE.X, CASE.y)]), TypeError, "prior must be"),
        (lambda: fit_batches([CASE.y], jm.Gaussian()), TypeError, "A batch must be"),
        (lambda: fit_batches([{"Y": CASE.y}], jm.Gaussian()), TypeError, r"keys \['Y'\]"),
        (lambda: fit_batches([{"y": CASE.y}], jm.Gaussian()), TypeError, "no X"),
        (lambda: fit_batches(batches_of([3]), X=CASE.X, start=4), ValueError, "only 3"),
        (
            lambda: fit_batches([(CASE.X, CASE.y)], jm.Gaussian(scale=CASE.scale)),
            ValueError,
            "vary along it: scale",
        ),
    ],
)
def test_wrong_calls_name_the_mend(make, error, message):
    with pytest.raises(error, match=message):
        list(make())
