"""Load the library that the install built, and register its handlers with XLA."""

import ctypes
from functools import cache
from importlib.util import find_spec

import jax

INSTRUCTION_SETS = ("baseline", "AVX2", "AVX-512")
BASELINE, AVX2, AVX512 = range(len(INSTRUCTION_SETS))


@cache
def library() -> ctypes.CDLL | None:
    """The kernels, or None if jaxmap was installed with no compiler."""
    # It lies beside the package, so that Python started inside a checkout finds it too.
    spec = find_spec("_jaxmap_kernels")
    if spec is None:
        return None
    native = ctypes.CDLL(spec.origin)
    native.jaxmap_scratch_bytes.restype = ctypes.c_int64
    native.jaxmap_load_cuda.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target("jaxmap_cpu", jax.ffi.pycapsule(native.jaxmap_cpu), "cpu")
    jax.ffi.register_ffi_target("jaxmap_cuda", jax.ffi.pycapsule(native.jaxmap_cuda), "CUDA")
    return native


def built() -> ctypes.CDLL:
    """The kernels, for a caller that has made sure of them."""
    native = library()
    assert native is not None
    return native


def instruction_set() -> int:
    """The index of the best of `INSTRUCTION_SETS` that this processor has."""
    return built().jaxmap_instruction_set()
