"""What a benchmark is made of. docs/benchmarks.md shows how to use it."""

from benchmarks.harness.checks import Verdict, matches
from benchmarks.harness.job import Job, Solver, coefficients, ours
from benchmarks.harness.measure import Options, measure
from benchmarks.harness.report import table
from benchmarks.harness.rscript import r_solver
from benchmarks.harness.timing import Timed, timed

__all__ = [
    "Job",
    "Options",
    "Solver",
    "Timed",
    "Verdict",
    "coefficients",
    "matches",
    "measure",
    "ours",
    "r_solver",
    "table",
    "timed",
]
