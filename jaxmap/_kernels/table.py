"""Read the tables of kernels and of their operands, which the C++ and CMake read too."""

import re
from typing import NamedTuple

from jaxmap._kernels.library import SOURCES

# The words of `kernels.def`, with the fewest digits first, and their types in C++.
ARITHMETICS = {"kFloat": "float", "kDouble": "double", "kTwofold": "Twofold<double>"}


class Solver(NamedTuple):
    """A row of `kernels.def`. Its last three fields are words joined by `|`."""

    name: str
    kernel: str
    header: str
    for_float32: str
    for_float64: str
    platforms: str

    @property
    def is_tiled(self) -> bool:
        """Whether it is built on `tile_rows.h`."""
        return self.header.startswith("tile_")

    def arithmetics(self, doubles: bool) -> list[str]:
        """The arithmetics of this solver for one type of input, in their order."""
        return [x for x in ARITHMETICS if x in (self.for_float64 if doubles else self.for_float32)]


def _rows(file: str, macro: str) -> list[list[str]]:
    calls = re.findall(rf"^{macro}\((.*)\)", (SOURCES / file).read_text("utf-8"), re.MULTILINE)
    return [[field.strip(' "') for field in call.split(",")] for call in calls]


SOLVERS = [Solver(*row) for row in _rows("kernels.def", "SOLVER")]
INPUTS = [name for _, name in _rows("operands.def", "INPUT")]
RESULTS = [name for _, name in _rows("operands.def", "RESULT")]
OPERANDS = INPUTS + RESULTS


def index(name: str) -> int:
    """The number by which the C++ knows a solver, or the kernel that is named after it."""
    return [solver.name for solver in SOLVERS].index(name)


def rungs(kernel: str, doubles: bool, platform: str) -> list[tuple[Solver, str]]:
    """The solver and arithmetic of each of a kernel's rungs on a platform, in their order."""
    return [
        (solver, arithmetic)
        for solver in SOLVERS
        if solver.kernel == kernel and f"k{platform.title()}" in solver.platforms
        for arithmetic in solver.arithmetics(doubles)
    ]
