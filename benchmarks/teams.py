"""Time the CUDA kernels with each size of team, to choose `team_size` by. This needs a card."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import jax
import jax.numpy as jnp

from benchmarks.contestants.ours import fit
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import best_times
from benchmarks.workloads import WORKLOADS
from jaxmap._solvers.kernels import cuda

TEAMS = (4, 8, 16, 32)
SWEPT = ("gauss-tiny", "gauss-small", "gauss-masked", "lasso-small", "lasso-shared")
COPIES = 16


def sweep(name: str, tiny: bool) -> list[float]:
    """The seconds that each size of team takes over the workload."""
    workload = WORKLOADS[name].tiny() if tiny else WORKLOADS[name]
    copies = 1 if jax.default_backend() == "cpu" else COPIES
    arrays = workload.generate().convert(jnp.asarray).repeat(copies).arrays
    programs = []
    for team in TEAMS:
        jax.clear_caches()
        with patch.object(cuda, "team_size", lambda _, team=team: team):
            programs.append(jax.jit(fit, static_argnums=0).lower(workload.prior, *arrays))
    with ThreadPoolExecutor() as threads:
        ready = list(threads.map(lambda program: program.compile(), programs))
    calls = [lambda program=program: program(*arrays) for program in ready]
    return [seconds / copies for seconds in best_times(*calls, rounds=1)]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=SWEPT)
    options = parser.parse_args()
    times = {}
    for name in options.workloads:
        times[name] = sweep(name, options.tiny)
        print(name, dict(zip(TEAMS, times[name], strict=True)), flush=True)
    rows = [[name, *(f"{1e3 * s:.3f} ms" for s in seconds)] for name, seconds in times.items()]
    table = markdown_table(["workload", *(f"team of {team}" for team in TEAMS)], rows)
    save(options.output / "teams", {"tiny": options.tiny, "seconds": times}, table)


if __name__ == "__main__":
    main()
