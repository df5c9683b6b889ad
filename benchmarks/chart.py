"""Draw the speed results: `python -m benchmarks.chart output/speed.json`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed_tables import fastest_peers

MARKERS = "osD^vP<X"


def draw(results_file: Path) -> Path:
    """Save the chart beside the JSON file that it shows."""
    results = json.loads(results_file.read_text())
    workloads = results["workloads"]
    points: dict[str, list[tuple[float, int]]] = {}
    for row, workload in enumerate(workloads.values()):
        ours = workload["results"][0]["seconds"]
        for peer, result in fastest_peers(workload).items():
            points.setdefault(peer, []).append((result["seconds"] / ours, row))

    figure = Figure(figsize=(9, 1.8 + 0.35 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label="jaxmap")
    for peer, marker in zip(sorted(points), MARKERS, strict=False):
        ratios, rows = zip(*points[peer], strict=True)
        axes.scatter(ratios, rows, marker=marker, label=peer, zorder=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("time over jaxmap's at the same accuracy (right of the line: jaxmap is faster)")
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.set_title("{cpu}, {cores} cores; JAX on {device}".format(**results["environment"]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    picture = results_file.with_suffix(".png")
    figure.savefig(picture, dpi=130)
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_file", type=Path)
    print(draw(parser.parse_args().results_file))
