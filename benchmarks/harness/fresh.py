"""Time the whole wait: a solver's first call, from the job's own arrays, in a new process."""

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

from benchmarks.harness.job import Arrays, Solver
from benchmarks.harness.timing import timed


class FirstCall(NamedTuple):
    answer: Any
    seconds: float
    peak_bytes: int | None


def first_call(solver: Solver, each: Arrays, shared: Arrays, setting: Any) -> FirstCall:
    """Imports are left out of the time. Converting, starting JAX and compiling are counted."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_ENABLE_X64": str(jax.enable_x64.value),
    }
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        with message.open("wb") as file:
            cloudpickle.dump((solver, each, shared, setting), file)
        command = [sys.executable, "-c", f"import {__name__} as m; m.reply({str(message)!r})"]
        run_to_end(command, environment)
        return pickle.loads(message.read_bytes())


def reply(message: str) -> None:
    """In the new process, replace the message with the first call that it asks for."""
    with open(message, "rb") as file:
        solver, *arguments = pickle.load(file)
    with solver.at_its_best():
        call = timed(lambda: solver.bind(*arguments)())
    # A solver that reports its own first call ran elsewhere, and its memory is not seen here.
    peak = peak_bytes() if call.first_seconds is None else None
    found = FirstCall(solver.answer(call.result), call.first_seconds or call.seconds, peak)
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
