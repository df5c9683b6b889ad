"""Time jaxmap beside its peers on every workload, scoring each answer in float64."""

import math
import os
import time

import jax

from benchmarks import chart
from benchmarks.contest import Contest
from benchmarks.contestants import PEERS
from benchmarks.records import command_line, save
from benchmarks.speed_tables import detail_table, skipped_list, summary_table
from benchmarks.workloads import WORKLOADS

# Accelerators are rented by the minute. This leaves the last workload time to finish within eight.
ACCELERATOR_SECONDS = 400
# When time runs short, these peers are the ones to keep.
FIRST_PEERS = ("numpy", "spams", "jax", "torch")
METHOD = (
    "Times are the shortest of repeated warm calls, scaled from the datasets timed to the "
    "workload's size. Answers are scored in float64 on a seeded random sample, and for the "
    "lasso also on the timed datasets that are furthest from the optimality conditions. "
    "A ratio is the peer's time over ours."
)


def main() -> None:
    # JAX would otherwise claim most of the card, leaving PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    names = sorted({entry.peer for entry in PEERS})
    parser = command_line(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=names, default=names)
    limit = math.inf if jax.default_backend() == "cpu" else ACCELERATOR_SECONDS
    parser.add_argument("--seconds", type=float, default=limit, help="start no work after this")
    options = parser.parse_args()
    peers = [entry for entry in PEERS if entry.peer in options.peers]
    peers.sort(key=lambda entry: entry.peer not in FIRST_PEERS)

    end = time.monotonic() + options.seconds
    results = {}
    for done, name in enumerate(options.workloads):
        start = time.monotonic()
        if start > end:
            print(f"{name}: skipped, out of time")
            continue
        deadline = start + (end - start) / (len(options.workloads) - done)
        workload = WORKLOADS[name].tiny() if options.tiny else WORKLOADS[name]
        jax.clear_caches()  # or a workload shaped like an earlier one would seem not to compile
        results[name] = Contest(workload).run(peers, deadline)
        print(f"{name}: measured in {time.monotonic() - start:.0f} s", flush=True)

    stem = options.output / "speed"
    sections = METHOD, detail_table(results), skipped_list(results), summary_table(results)
    save(stem, {"tiny": options.tiny, "workloads": results}, *sections)
    print("Chart:", chart.draw(stem.with_suffix(".json")))
    if wrong := [name for name, result in results.items() if not result["results"][0]["passed"]]:
        raise SystemExit(f"jaxmap missed the accuracy promise on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
