"""Fixtures for precision and platform, and settings that shorten the suite."""

import gc
import os
from contextlib import ExitStack

import jax
import numpy as np
import pytest

from benchmarks.platforms import always_compiling, posing_as
from jaxmap._kernels import call, library
from jaxmap._runtime import program

# Compiling is nearly all of the suite's time, so by default LLVM does not optimise. Set XLA_FLAGS,
# even to nothing, to test the optimised code.
_QUICK_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILE)
# Idle BLAS threads spin, and take the cores of the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stacks slow the lowering
gc.set_threshold(50_000, 20, 20)  # tracing makes objects quickly, and JAX's caches keep them alive

pytest.register_assert_rewrite("calls", "reference")


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="compile every call, as off a CPU")


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The JAX route is slow to compile, so by default its float32 tests stand for both dtypes."""
    for item in items:
        given = _parameters(item)
        if given.get("route") == "jax" and given.get("dtype") is np.float64:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def compiled_jax_route(request):
    """Run a test of the JAX route through XLA, as users of `jit` and of accelerators do."""
    given = _parameters(request.node)
    in_jax = given.get("route", given.get("method")) in ("jax", "solve", "qr", "fista")
    with ExitStack() as stack:
        if in_jax or request.node.get_closest_marker("compiled") or request.config.option.compiled:
            stack.enter_context(always_compiling())
        yield


@pytest.fixture(autouse=True)
def uncounted_calls(monkeypatch):
    """Keep a shape from being compiled for being called often, which changes its last digits.

    Otherwise a test that compares two calls bit for bit would depend on the tests before it.
    """
    monkeypatch.setattr(program, "_BEGINS", np.inf)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture(params=["auto", "jax"])
def route(request, monkeypatch):
    """Run a test's fits on the kernels, where they serve, and again in JAX operations alone."""
    monkeypatch.setattr("calls.method", request.param)


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    index = library.INSTRUCTION_SETS.index(request.param)
    if index > library.instruction_set() or (index and jax.default_backend() != "cpu"):
        pytest.skip(f"this device has no {request.param}")
    monkeypatch.setattr(call, "_instruction_set", lambda shape: index)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def pretend_backend():
    """Make the library choose the methods and chunks of another platform, and run them here."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(posing_as(name))
