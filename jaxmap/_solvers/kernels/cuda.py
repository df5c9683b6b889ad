"""Compile the kernels with NVRTC for the shape at hand, and size their launches."""

import ctypes
import hashlib
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap._solvers.kernels import library, table
from jaxmap._solvers.kernels.plan import Plan, Shape

TARGET = "jaxmap_cuda"
SOURCE = library.SOURCES / "gpu.cu"
_WARP = 32
_LARGEST_BLOCK = 128
# What any card gives a block without being asked for more.
_SHARED_BYTES = 48 * 2**10
# Scratch that does not fit shared memory limits the number of teams, which then take turns.
_SCRATCH_BYTES = 2**29
# Several times what the largest card runs at once.
_MOST_BLOCKS = 2**13


class Launch(NamedTuple):
    """One rung's launch, as in `native/launch.h`."""

    key: int
    blocks: int
    threads: int
    shared_bytes: int
    scratch_bytes: int  # of each team


def card() -> Any:
    """The device that the kernels are compiled for and tried on."""
    return jax.local_devices(backend="cuda")[0]


def architecture() -> str:
    """The card's, as NVRTC names it."""
    return "sm_" + card().compute_capability.replace(".", "")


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


def team_size(shape: Shape) -> int:
    """The threads that share a dataset: one for each column, up to a warp."""
    return min(max(1 << (shape.p - 1).bit_length(), 4), _WARP)


def compiled(preamble: str, architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`. This needs no card."""
    from cuda.bindings import nvrtc

    def checked(answer: tuple) -> Any:
        if answer[0]:
            raise RuntimeError(f"NVRTC gave {answer[0]!r}")
        return answer[-1]

    def fetched(kind: str) -> bytes:
        buffer = b" " * checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
        return buffer

    text = preamble.encode() + SOURCE.read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(text, b"gpu.cu", 0, [], []))
    flags = [f"-I{SOURCE.parent}", f"-arch={architecture}", "-std=c++17", "-default-device"]
    flags.append("--fmad=false")  # twofold numbers need each product rounded as it is written
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            raise RuntimeError(fetched("ProgramLog").decode())
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _loaded(preamble: str) -> tuple[int, bytes]:
    """The key under which the launcher knows this kernel, and the code, which must outlive it."""
    code = compiled(preamble, architecture())
    key = int.from_bytes(hashlib.sha256(code).digest()[:8], signed=True)
    if error := library.built().jaxmap_load_cuda(ctypes.c_int64(key), code):
        raise RuntimeError(error.decode())
    return key, code


def rungs(job: Plan) -> list[tuple[str, Launch]]:
    """The macros that specialise `gpu.cu` for each rung, and its launch, still with no key."""
    shape, team = job.shape, team_size(job.shape)
    fields = (ctypes.c_int64 * len(shape))(*shape)
    constants = ", ".join(f"{name} = {value}" for name, value in shape._asdict().items())
    kernel, found = table.SOLVERS[shape.kernel].name, []
    for rung, (solver, arithmetic) in enumerate(table.rungs(kernel, bool(shape.doubles), "cuda")):
        place = table.index(solver.name), list(table.ARITHMETICS).index(arithmetic)
        size = library.built().jaxmap_scratch_bytes(fields, *place, team)
        warps = min(_SHARED_BYTES // (size * _WARP // team), _LARGEST_BLOCK // _WARP)
        threads = _WARP * max(warps, 1)
        teams = threads // team
        blocks = min(math.ceil(job.datasets / job.grain / teams), _MOST_BLOCKS)
        if not warps:
            blocks = min(blocks, max(_SCRATCH_BYTES // (size * teams), 1))
        launch = Launch(0, blocks, threads, size * teams if warps else 0, size)
        macros = {
            "BUILD": "cuda",
            "HEADER": f'"{solver.header}"',
            "RUNG": f"{solver.name}Rung",
            "INPUT": "double" if shape.doubles else "float",
            "REAL": table.ARITHMETICS[arithmetic],
            "FIRST": int(rung == 0),
            "TEAM": team,
            "THREADS": threads,
            "SHARED": int(warps > 0),
            "CONSTANT_SHAPE": constants,
        }
        preamble = "".join(f"#define JAXMAP_{name} {value}\n" for name, value in macros.items())
        found.append((preamble, launch))
    return found


def launches(job: Plan) -> tuple[np.ndarray, jax.ShapeDtypeStruct]:
    """The launches of a job as the handler reads them, and the scratch memory that they share."""
    preambles, planned = zip(*rungs(job), strict=True)
    with ThreadPoolExecutor() as threads:
        keys = [key for key, _ in threads.map(_loaded, preambles)]
    team = team_size(job.shape)
    sizes = (x.blocks * x.threads // team * x.scratch_bytes for x in planned if not x.shared_bytes)
    keyed = [launch._replace(key=key) for key, launch in zip(keys, planned, strict=True)]
    scratch = jax.ShapeDtypeStruct((max(sizes, default=64) // 64, 64), np.uint8)
    return np.array(keyed, np.int64).ravel(), scratch
