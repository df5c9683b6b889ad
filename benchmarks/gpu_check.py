"""Build the kernels offline, then test, sanitize, tune and time them, within nine minutes.

With no GPU it rehearses on the CPU. Each step has its own limit, so that none costs the others
their turn, and its own log in the output folder.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

BUILD = Path("build", "gpu-check").resolve()
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
# One dataset on every rung of each solver, in three small programs.
SANITIZED = [*PYTEST, "tests/test_kernels.py", "-k", "every_rung and float32"]
LAST_LINES = 25


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: int


def stages(on_gpu: bool, output: Path, tiny: list[str]) -> list[list[Step]]:
    """The steps of one stage run side by side. Their limits come to 525 seconds."""
    workers = str(max((os.cpu_count() or 1) * 3 // 4, 2))
    configure = ["cmake", "-S", ".", "-B", str(BUILD), "-DCMAKE_BUILD_TYPE=Release"]
    tests = [f"tests/test_{name}.py" for name in ("kernels", "hard_values", "awkward_designs")]
    chosen = "not jax and not nan_spoils and not extreme_units and not matrix"
    chosen += " and not cov and not precision and not float64"
    accuracy = [*PYTEST, "-n", workers, "--dist", "load", "-k", chosen, *tests]
    sanitizers = [
        Step(tool, ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *SANITIZED], 150)
        for tool in ("memcheck", "racecheck", "synccheck")
    ]

    def benchmark(suite: str, *options: str) -> list[str]:
        common = ["--no-fresh", "--output", str(output), *tiny]
        return [PYTHON, "-m", "benchmarks", suite, *common, *options]

    peers = ["--peers", "numpy", "spams", "jax", "torch"]
    return [
        [Step("configure", [*configure, f"-DPython_EXECUTABLE={PYTHON}"], 10)],
        [Step("build", ["cmake", "--build", str(BUILD), "-j", workers], 35 if on_gpu else 150)],
        [Step("accuracy", accuracy, 150), *(sanitizers if on_gpu else [])],
        [Step("teams", benchmark("teams", "--jobs", "gauss-small", "lasso-small"), 90)],
        [Step("speed", benchmark("speed", *peers, "--seconds", "190"), 240)],
    ]


def run(stage: list[Step], output: Path) -> dict[str, str]:
    """Run steps side by side, print the ends of their logs, and return how each ended."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BUILD), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # The JAX route must not stand in for kernels that failed their trial.
        "PYTHONWARNINGS": "error:jaxmap takes its slower",
    }
    start, running, endings = time.monotonic(), [], {}
    for step in stage:
        with (output / f"{step.name}.log").open("w") as log:
            running.append(
                subprocess.Popen(
                    step.command, stdout=log, stderr=log, env=environment, process_group=0
                )
            )
    for step, process in zip(stage, running, strict=True):
        try:
            code = process.wait(max(start + step.seconds - time.monotonic(), 0))
            endings[step.name] = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            endings[step.name] = "ran out of time"
        lines = (output / f"{step.name}.log").read_text().splitlines()[-LAST_LINES:]
        print(f"== {step.name} {endings[step.name]}, {time.monotonic() - start:.0f} s")
        quiet = endings[step.name] == "passed" and step.name in ("configure", "build")
        print(*([] if quiet else lines), sep="\n", flush=True)
    return endings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, not a measurement")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for results")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    # Asked of a child, so that this process holds none of the card.
    backend = [PYTHON, "-c", "import jax; print(jax.default_backend())"]
    on_gpu = subprocess.check_output(backend, text=True).strip() == "gpu"
    print(
        "On a GPU." if on_gpu else "No GPU: compute-sanitizer is left out, and teams mean nothing."
    )
    endings: dict[str, str] = {}
    for stage in stages(on_gpu, options.output, ["--tiny"] * options.tiny):
        endings |= run(stage, options.output)
        if endings.get("build", endings["configure"]) != "passed":
            break
    print(*(f"{name}: {ending}" for name, ending in endings.items()), sep="\n")
    sys.exit(any(ending != "passed" for ending in endings.values()))


if __name__ == "__main__":
    main()
