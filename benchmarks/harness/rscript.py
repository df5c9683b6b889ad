"""A peer in R reads the job's arrays from files, and times itself."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.harness.fresh import run_to_end
from benchmarks.harness.job import Solver
from benchmarks.harness.timing import BURST_SECONDS, Timed

DRIVER = Path(__file__).with_suffix(".R")


def r_solver(package: str, code: str, method: str = "", **fields: Any) -> Solver:
    """The solver that evaluates R `code`, with `package` attached and the arrays as variables.

    The arrays keep their axes, and become doubles. The code's value is the answer.
    """
    return Solver(package, partial(_evaluate, package, code), method, **fields)


def _evaluate(package: str, code: str, /, **arrays: ArrayLike) -> Timed:
    if not (rscript := shutil.which("Rscript")):
        raise ModuleNotFoundError(name="R")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "code.R").write_text(code, encoding="utf-8")
        for key, values in arrays.items():
            array = np.asarray(values, np.float64)
            np.r_[array.ndim, array.shape, array.ravel("F")].tofile(folder / f"{key}.in")
        run_to_end([rscript, str(DRIVER), name, package, str(BURST_SECONDS)])
        if (folder / "absent").exists():
            raise ModuleNotFoundError(name=f"R's {package}")
        first, *later = _read(folder / "seconds.out").tolist()
        return Timed(_read(folder / "answer.out"), min(later), first)


def _read(file: Path) -> np.ndarray:
    numbers = np.fromfile(file)
    shape, values = np.split(numbers[1:], [int(numbers[0])])
    return values.reshape(tuple(map(int, shape)), order="F")
