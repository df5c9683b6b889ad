"""Compile the kernels with NVRTC, keep their code, and try them on the card."""

import ctypes
import hashlib
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmap._kernels import launches, library
from jaxmap._kernels.plan import Plan

TARGET = "jaxmap_cuda"
SOURCE = library.SOURCES / "gpu.cu"
# Twofold numbers need each product rounded as it is written.
_FLAGS = ("-std=c++17", "-default-device", "--fmad=false")


def card() -> Any:
    """The device that the kernels are compiled for and tried on."""
    return jax.local_devices(backend="cuda")[0]


def capability() -> int:
    """The card's compute capability, such as 90."""
    return int(card().compute_capability.replace(".", ""))


@cache
def obstacle(known_answer: Callable[[], tuple[Any, Any]]) -> str | None:
    """Why the kernels cannot run on this machine's cards, from one trial on a known answer."""
    try:
        card()
    except RuntimeError:
        return "this process has no CUDA device to compile them for"
    try:
        # This runs while another program is being lowered, whose state a new thread does not see.
        with ThreadPoolExecutor(1) as thread:
            found, expected = thread.submit(known_answer).result()
        if not np.allclose(found, expected):
            raise RuntimeError(f"a trial gave {found} for {expected}")
    except Exception as error:  # whatever failed, the JAX route can still give the answer
        reason = f"they failed on this CUDA device: {error}"
        warnings.warn(
            f"jaxmap takes its slower JAX route, not its kernels, because {reason}. They need "
            "the cuda or cuda13 extra.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reason
    return None


def source_of(rung: launches.Rung) -> str:
    """The program that NVRTC compiles for a rung."""
    macros = "".join(f"#define JAXMAP_{name} {value}\n" for name, value in rung.macros.items())
    return macros + SOURCE.read_text("utf-8")


def compiled(source: str, capability: int, *flags: str) -> tuple[bytes, str]:
    """The machine code and the compiler's log. This needs no card."""
    from cuda.bindings import nvrtc

    def checked(answer: tuple) -> Any:
        if answer[0]:
            raise RuntimeError(f"NVRTC gave {answer[0]!r}")
        return answer[-1]

    def fetched(kind: str) -> bytes:
        buffer = b" " * checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
        return buffer

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"gpu.cu", 0, [], []))
    # Loops of unknown length take several times as long to optimise fully.
    flags += ("--Ofast-compile=min",) * ("#define JAXMAP_CONSTANT_SHAPE" not in source)
    flags = (f"-I{SOURCE.parent}", f"-arch=sm_{capability}", *_FLAGS, *flags)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])[0]
        log = fetched("ProgramLog").decode()
        if failed:
            raise RuntimeError(log)
        return fetched("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _kept(source: str) -> bytes:
    """The machine code, from the folder of JAX's own cache if that is on this machine."""
    folder = jax.config.jax_compilation_cache_dir
    if not folder or "://" in str(folder) or not jax.config.jax_enable_compilation_cache:
        return compiled(source, capability())[0]
    # Code for one version of CUDA may not load with the driver of another.
    made_by = library.sources_digest(), capability(), _FLAGS, card().client.platform_version
    name = hashlib.sha256(repr((source, made_by)).encode()).hexdigest()
    path = Path(folder).expanduser() / "jaxmap" / f"{name}.cubin"
    with suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(code := kept[:-32]).digest() == kept[-32:]:
            return code
    code = compiled(source, capability())[0]
    with suppress(OSError):  # the checksum tells a file that is not whole
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code + hashlib.sha256(code).digest())
    return code


@cache
def _loaded(source: str) -> tuple[int, bytes]:
    """The key under which the launcher knows this kernel, and the code, which must outlive it."""
    code = _kept(source)
    key = int.from_bytes(hashlib.sha256(code).digest()[:8], signed=True)
    if error := library.built().jaxmap_load_cuda(ctypes.c_int64(key), code):
        raise RuntimeError(error.decode())
    return key, code


def loaded(job: Plan) -> tuple[np.ndarray, jax.ShapeDtypeStruct]:
    """The launches of a job as the handler reads them, and the scratch memory that they share."""
    rungs = launches.rungs(job, capability())
    rungs = rungs[: job.shape.most_rungs] or rungs[:1]
    with ThreadPoolExecutor() as threads:
        keys = [key for key, _ in threads.map(_loaded, map(source_of, rungs))]
    keyed = [x._replace(key=k) for k, rung in zip(keys, rungs, strict=True) for x in rung.launches]
    lines = math.ceil(max(1, *(rung.scratch_bytes for rung in rungs)) / 64)
    return np.array(keyed, np.int64).ravel(), jax.ShapeDtypeStruct((lines, 64), np.uint8)
