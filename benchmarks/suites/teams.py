"""The tiled CUDA rungs with each size of team, to choose `tile_team` by. This needs a card."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import jax

from benchmarks.fits import fit, fit_job
from benchmarks.harness import Job, ours
from benchmarks.workloads import WORKLOADS, Workload
from jaxmap._kernels import launches

TEAMS = (4, 8, 16, 32)
SWEPT = ("gauss-tiny", "gauss-small", "gauss-masked", "gauss-32", "lasso-small")
COPIES = 16


def sweep(workload: Workload, tiny: bool) -> Job:
    workload, copies = workload.sized(tiny), 1 if jax.default_backend() == "cpu" else COPIES
    problem = workload.generate()
    # The programs are compiled ahead, side by side, so the batch must have its final size now.
    problem = replace(problem, **{k: a.repeat(copies, 0) for k, a in problem.split()[0].items()})
    job = fit_job(f"{copies} × {workload}", problem, fresh=False)
    lowered = []
    for team in TEAMS:
        jax.clear_caches()
        with patch.object(launches, "tile_team", lambda _, team=team: team):
            lowered.append(jax.jit(partial(fit, workload.prior)).lower(**job.each, **job.shared))
    jax.clear_caches()  # or the default would take the last size of team
    with ThreadPoolExecutor() as threads:
        programs = threads.map(lambda program: program.compile(), lowered)
    pairs = zip(programs, TEAMS, strict=True)
    return replace(job, peers=[replace(ours(p), method=f"teams of {team}") for p, team in pairs])


JOBS = {name: partial(sweep, WORKLOADS[name]) for name in SWEPT}
