"""Run, on this machine's CPU, the code that users of `jit` or of another platform get."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import jax

from jaxmap._runtime.platform import Platform


def always_compiling() -> AbstractContextManager:
    """Hand every call to XLA, as `jit` and accelerators do, and none to the interpreter."""
    return patch("jaxmap._runtime.program.is_eager", lambda: False)


@contextmanager
def posing_as(backend: str) -> Iterator[None]:
    """Make the choices of a `"gpu"`, or of a `"tpu"`, which has no kernels and no float64."""
    platform = Platform("cuda" if backend == "gpu" else "other")
    jax.clear_caches()  # a cached trace would keep the choices made for the real platform
    try:
        with (
            patch("jax.default_backend", lambda: backend),
            patch("jaxmap._runtime.platform.Platform", lambda *_: platform),
        ):
            yield
    finally:
        jax.clear_caches()
