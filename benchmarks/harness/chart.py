"""Draw each peer's warm time over jaxmap's."""

from collections import defaultdict
from itertools import cycle
from pathlib import Path

from benchmarks.harness.measure import Measurement
from benchmarks.records import environment

MARKERS = "osD^vP<X"


def draw(measurements: dict[str, Measurement], picture: Path) -> None:
    """A library with several methods is shown by its fastest. With no peers, nothing is drawn."""
    ratios: dict[str, dict[int, float]] = defaultdict(dict)
    for row, measurement in enumerate(measurements.values()):
        own, *peers = measurement.results
        for peer in peers:
            if peer.warm_seconds and own.warm_seconds and not peer.baseline:
                ratio = peer.warm_seconds / own.warm_seconds
                ratios[peer.solver][row] = min(ratio, ratios[peer.solver].get(row, ratio))
    if not ratios:
        picture.unlink(missing_ok=True)  # an earlier run's would pass for this one's
        return

    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.8 + 0.35 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label="jaxmap")
    for (name, points), marker in zip(sorted(ratios.items()), cycle(MARKERS)):
        axes.scatter(list(points.values()), list(points), marker=marker, label=name, zorder=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("time over jaxmap's at the same accuracy (right of the line: jaxmap is faster)")
    axes.set_yticks(range(len(measurements)), list(measurements))
    axes.set_ylim(len(measurements) - 0.5, -0.5)
    axes.set_title("{cpu}, {cores} cores; JAX on {device}".format(**environment()))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=130)
