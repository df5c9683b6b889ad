"""The CUDA route with no card: compiled by NVRTC, and run through an emulated driver."""

import ctypes
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from calls import SOLVER_SHAPES, assert_every_rung_right, fit_arrays, fit_case
from cases import broadcast_case, random_case
from differences import direction, readout, slope
from reference import assert_right
from test_bounded import SIMPLEX, assert_fractions_right
from test_posterior_reference import expected, posterior_of

import jaxmap as jm
from jaxmap._solvers.kernels import cuda, library, table

EMULATOR = Path(__file__).with_name("emulator")

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or sys.platform != "linux" or not library.library(),
    reason="the emulator takes the place of a Linux driver, beside the built kernels",
)


@pytest.fixture(scope="module")
def emulated_image(tmp_path_factory):
    """What stands in for NVRTC: a build of the CUDA source for this processor."""
    folder = tmp_path_factory.mktemp("emulator")

    @cache
    def build(source, *flags):
        target = folder / f"{abs(hash(flags))}.so"
        common = ["c++", "-std=c++17", "-ffp-contract=off", "-w", "-fPIC", "-shared"]
        subprocess.run([*common, *flags, EMULATOR / source, "-o", target], check=True)
        return str(target)

    def image(preamble, _architecture):
        fixed = re.findall(r"#define (JAXMAP_(?!CONSTANT_SHAPE|THREADS|SHARED)\w+) (.*)", preamble)
        flags = (f"-D{name}={value}" for name, value in fixed)
        return build("kernel.cc", f"-I{cuda.SOURCE.parent}", "-Wl,-Bsymbolic", *flags).encode()

    ctypes.CDLL(build("driver.cc", "-Wl,-soname,libcuda.so.1"))
    handler = jax.ffi.pycapsule(library.built().jaxmap_emulated_cuda)
    jax.ffi.register_ffi_target("jaxmap_emulated_cuda", handler, "cpu")
    return image


@pytest.fixture
def card(emulated_image, pretend_backend, monkeypatch):
    pretend_backend("gpu")
    monkeypatch.setattr(cuda, "TARGET", "jaxmap_emulated_cuda")
    monkeypatch.setattr(cuda, "card", lambda: jax.devices()[0])
    monkeypatch.setattr(cuda, "architecture", lambda: "sm_90")
    monkeypatch.setattr(cuda, "compiled", emulated_image)
    monkeypatch.setattr(cuda, "team_size", lambda shape: 4)
    cuda.obstacle.cache_clear()  # another test may have found that there is no card
    yield
    cuda.obstacle.cache_clear()
    cuda._loaded.cache_clear()


@pytest.mark.parametrize(("kind", "n", "p"), SOLVER_SHAPES)
def test_every_rung_is_right_under_the_emulator(kind, n, p, dtype, card):
    assert_every_rung_right(kind, n, p, dtype)


@pytest.mark.parametrize(
    ("kind", "batched", "n", "p"),
    [
        ("gaussian", {"y": (9,)}, 20, 3),
        ("gaussian", {"y": (2,), "sample_weight": (2,)}, 300, 4),
        ("elastic", {"y": (5,)}, 6, 35),
        ("positive", {"X": (2, 1), "scale": (3,)}, 12, 5),
    ],
    ids=["panels", "slabs", "scratch in global memory", "two axes"],
)
def test_shared_and_large_designs_under_the_emulator(kind, batched, n, p, card):
    case = broadcast_case(kind, batched, n=n, p=p)
    assert_right(case, fit_case(case, np.float32, method="kernel"))


def test_a_team_may_be_a_whole_warp(card, monkeypatch):
    monkeypatch.setattr(cuda, "obstacle", cache(lambda _: None))
    monkeypatch.setattr(cuda, "team_size", lambda shape: 32)
    case = random_case("laplace", n=40, p=35)
    assert_right(case, fit_case(case, np.float32, method="kernel"))


def test_a_gradient_under_the_emulator(card):
    case = random_case("gaussian", n=12, p=4).astype(np.float32)

    def loss(X):
        fit = fit_arrays("gaussian", case.arrays | {"X": X}, method="kernel")
        return readout(fit.coef, fit.intercept)

    change = direction(case, "X")
    found = np.sum(jax.jit(jax.grad(loss))(case.X) * change)
    np.testing.assert_allclose(found, slope(case.astype(np.float64), {"X": change}), rtol=1e-3)


def test_a_posterior_under_the_emulator(card):
    case = random_case("gaussian", n=13, p=5).with_entry("scale", [0, 1], [np.inf, 0])
    case = case.with_entry("sample_weight", 2, 0).astype(np.float32)
    belief, wanted = posterior_of("gaussian", case.arrays), expected(case, case.X)
    assert cuda._loaded.cache_info().currsize == 4  # the trial's three rungs, and this kernel
    for name in ("mean", "std", "log_evidence"):
        np.testing.assert_allclose(getattr(belief, name), getattr(wanted, name), rtol=1e-5)


def test_fractions_under_the_emulator(card, dtype):
    assert_fractions_right(21, 7, 5, dtype)


def test_the_table_alone_decides_which_kernels_serve_a_card(card, monkeypatch):
    rows = [row._replace(platforms="kCpu") if row.name == "Dual" else row for row in table.SOLVERS]
    monkeypatch.setattr(table, "SOLVERS", rows)
    monkeypatch.setattr(cuda, "obstacle", cache(lambda _: None))
    X, y = np.eye(2, 3, dtype="f4"), np.ones(2, "f4")
    with pytest.raises(ValueError, match="the Dual kernel runs only on CPUs"):
        jm.fit(X, y, jm.Gaussian(), method="kernel")
    with pytest.raises(ValueError, match="the Windows kernel runs only on CPUs"):
        jm.rolling(X, y, jm.Gaussian(), 2, method="kernel")


def no_compiler(*_):
    raise ImportError("No module named 'cuda'")


@pytest.mark.parametrize("fault", ["no NVRTC", "wrong answer"])
def test_a_failed_trial_gives_one_warning_and_the_jax_route(fault, card, monkeypatch):
    if fault == "no NVRTC":
        monkeypatch.setattr(cuda, "compiled", no_compiler)
    else:
        monkeypatch.setattr("jaxmap._solvers.kernels.call._known_answer", lambda: ([1.0], [2.0]))
    cases = [random_case(kind) for kind in ("gaussian", "laplace")]
    with pytest.warns(RuntimeWarning, match="JAX route") as caught:
        for case in cases:
            assert_right(case, fit_case(case, np.float32))
    assert sum("JAX route" in str(warning.message) for warning in caught) == 1
    with pytest.raises(ValueError, match="failed on this CUDA device"):
        fit_case(cases[0], np.float32, method="kernel")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("kind", "n", "p"), [("gaussian", 128, 16), ("gaussian", 25, 64), ("laplace", 64, 6)]
)
def test_nvrtc_compiles_every_rung(kind, n, p, architecture, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="this needs the nvrtc extra")
    images = []

    def loaded(preamble):
        images.append(cuda.compiled(preamble, architecture))
        return 0, b""

    monkeypatch.setattr(cuda, "obstacle", lambda _: None)
    monkeypatch.setattr(cuda, "_loaded", loaded)
    jax.clear_caches()
    # Between them, the two architectures cover both kinds of input.
    dtype = np.float32 if architecture == "sm_90" else np.float64
    with jax.enable_x64(dtype == np.float64):
        arrays = broadcast_case(kind, {"X": (8,)}, n=n, p=p).astype(dtype).arrays
        traced = jax.jit(lambda arrays: fit_arrays(kind, arrays)).trace(arrays)
        assert "jaxmap_cuda" in traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert [image[:4] for image in images] == [b"\x7fELF"] * (3 if dtype == np.float32 else 2)


@pytest.mark.parametrize("kernel", ["posterior", "bounds"])
def test_nvrtc_compiles_the_other_kernels(kernel, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="this needs the nvrtc extra")
    images = []
    monkeypatch.setattr(cuda, "obstacle", lambda _: None)
    monkeypatch.setattr(
        cuda, "_loaded", lambda text: (images.append(cuda.compiled(text, "sm_90")) or 0, b"")
    )
    arrays = broadcast_case("gaussian", {"X": (8,)}, n=128, p=16).astype(np.float32).arrays
    calls = {
        "posterior": lambda arrays: posterior_of("gaussian", arrays).std,
        "bounds": lambda arrays: jm.fit(arrays["X"], arrays["y"], SIMPLEX).coef,
    }
    traced = jax.jit(calls[kernel]).trace(arrays)
    assert "jaxmap_cuda" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {image[:4] for image in images} == {b"\x7fELF"}
