"""A kernel library that is missing, broken or stale is said once, and the JAX route answers."""

import shutil
import warnings
from importlib.machinery import ModuleSpec

import jax
import numpy as np
import pytest

import jaxmap as jm
from jaxmap._kernels import library

needs_kernels = pytest.mark.skipif(not library.library(), reason="the kernels are not built")
LARGE, TINY = 4096, 3


@pytest.fixture
def install(monkeypatch):
    """Start as a new process would whose kernel library is at this path, or nowhere."""

    def forget():
        library._loaded.cache_clear()
        library._warn_once.cache_clear()

    def at(path):
        forget()
        monkeypatch.setattr(
            library, "find_spec", lambda name: path and ModuleSpec(name, None, origin=str(path))
        )

    jax.clear_caches()  # a program that was lowered before would keep its route
    yield at
    forget()
    jax.clear_caches()


def ridge(X, y, **options):
    return jm.fit(X, y, jm.Gaussian(), **options).coef


def said(function, datasets, platform="cpu"):
    """The warnings of a call's lowering, which is when its route is chosen."""
    X, y = (jax.ShapeDtypeStruct(s, "f4") for s in ((datasets, 32, 4), (datasets, 32)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.jit(function).trace(X, y).lower(lowering_platforms=(platform,))
    return [str(warning.message) for warning in caught]


def test_a_missing_library_is_said_once_and_only_where_it_costs_time(install):
    install(None)
    assert not said(ridge, TINY)
    assert not said(lambda X, y: ridge(X, y, method="jax"), LARGE)
    assert not said(ridge, LARGE, "tpu")
    (message,) = said(ridge, LARGE)
    assert "without its kernels" in message and "C++17" in message and "pip install -v" in message
    assert not said(ridge, LARGE + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jm.fit(X, y, jm.Gaussian(), likelihood=jm.Bernoulli()).coef,
        lambda X, y: jm.rolling(X, y, jm.Gaussian(), 8).coef,
        lambda X, y: jm.posterior(X, y, jm.Gaussian()).std,
    ],
    ids=["likelihood", "rolling", "posterior"],
)
def test_other_calls_say_it_too(function, install):
    install(None)
    assert ["without its kernels" in message for message in said(function, LARGE)] == [True]


def assert_said_at_the_first_fit(fault):
    X, y = np.eye(2, dtype="f4"), np.float32([4, 1])
    with pytest.warns(RuntimeWarning, match=fault):
        np.testing.assert_allclose(ridge(X, y), [2, 0.5], rtol=1e-6)
    with pytest.raises(ValueError, match=fault):
        ridge(X, y, method="kernel")


def test_a_library_that_does_not_load_is_said(install, tmp_path):
    (tmp_path / "damaged.so").write_bytes(b"not a library")
    install(tmp_path / "damaged.so")
    assert_said_at_the_first_fit(r"does not load \(.*damaged\.so")


@needs_kernels
def test_a_library_older_than_its_sources_is_said(install, tmp_path, monkeypatch):
    install(library.built()._name)
    sources = shutil.copytree(library.SOURCES, tmp_path / "native")
    (sources / "lasso.h").write_text("// Another version.")
    monkeypatch.setattr(library, "SOURCES", sources)
    assert_said_at_the_first_fit("another version")
