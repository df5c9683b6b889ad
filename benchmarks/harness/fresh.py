"""Time the whole wait in a new process: a first call from NumPy arrays, then another size."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax

from benchmarks.harness.job import Arrays, Resize, Solver
from benchmarks.harness.timing import timed


class FirstCall(NamedTuple):
    answer: Any
    seconds: float
    peak_bytes: int | None
    next_seconds: float | None


def first_call(
    solver: Solver, each: Arrays, shared: Arrays, setting: Any, resize: Resize | None
) -> FirstCall:
    """Imports are left out of the time. Converting, starting JAX and compiling are counted."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_ENABLE_X64": str(jax.enable_x64.value),
    }
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        with message.open("wb") as file:
            cloudpickle.dump((solver, each, shared, setting, resize), file)
        command = [sys.executable, "-c", f"import {__name__} as m; m.reply({str(message)!r})"]
        run_to_end(command, environment)
        return pickle.loads(message.read_bytes())


def reply(message: str) -> None:
    """In the new process, replace the message with the first call that it asks for."""
    with open(message, "rb") as file:
        solver, each, shared, setting, resize = pickle.load(file)
    with solver.at_its_best():
        call = timed(lambda: solver.bind(each, shared, setting)())
        # A solver that reports its own first call ran elsewhere, and its memory is not seen here.
        peak = peak_bytes() if call.first_seconds is None else None
        answer, later = solver.answer(call.result), None
        if resize:
            resized = resize(each, shared)
            later = timed(lambda: solver.bind(*resized, setting)()).seconds
    found = FirstCall(answer, call.first_seconds or call.seconds, peak, later)
    Path(message).write_bytes(cloudpickle.dumps(found))


def run_to_end(command: list[str], environment: dict[str, str] | None = None) -> None:
    """Run a program, and raise with what it said if it fails."""
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr.strip() or f"it ended with status {ended.returncode}")


def peak_bytes() -> int | None:
    """This process's most resident memory, on Linux. `getrusage` would count the parent's too."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text() if status.exists() else "")
    return 1024 * int(peak[1]) if peak else None
