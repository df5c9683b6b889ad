"""Race jaxmap against rivals on one job, after checking that they reach the same answer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import best_times


class Rival(NamedTuple):
    """A loop is timed on the first few datasets, and its time is scaled up to all of them."""

    name: str
    run: Callable[[], Any]
    share: float = 1.0  # of the datasets that it fits


class Race(NamedTuple):
    """Each `run` returns an array whose first axis is datasets."""

    name: str
    ours: Callable[[], Any]
    rivals: Sequence[Rival]
    tolerance: float = 1e-2  # of each dataset's largest value, for 99% of the datasets


def loop(name: str, one: Callable[[int], Any], count: int, total: int) -> Rival:
    """The rival that calls `one` for each of the first datasets."""
    count = min(count, total)
    return Rival(name, lambda: np.array([one(k) for k in range(count)]), count / total)


def _rows(race: Race) -> Iterable[list[str]]:
    ours = np.asarray(race.ours())
    for rival in race.rivals:
        theirs = np.asarray(rival.run())
        theirs = theirs.reshape(len(theirs), -1)
        errors = np.abs(ours[: len(theirs)].reshape(theirs.shape) - theirs).max(1)
        error = np.quantile(errors / np.maximum(np.abs(theirs).max(1), 1e-30), 0.99)
        if not error <= race.tolerance:
            raise SystemExit(f"In {race.name}, {rival.name} differs from jaxmap by {error:.2g}.")
    own, *others = best_times(race.ours, *(rival.run for rival in race.rivals), rounds=2)
    for k, (rival, seconds) in enumerate(zip(race.rivals, others, strict=True)):
        first, whole = [race.name, f"{own:.3f}"] if k == 0 else ["", ""], seconds / rival.share
        yield [*first, rival.name, f"{whole:.3g}", f"{whole / own:,.1f}×"]


def main(name: str, description: str | None, *races: Callable[[bool], Race]) -> None:
    """Run the races that the command line asks for. Each is made for a tiny run or a real one."""
    parser, known = command_line(description), {race.__name__: race for race in races}
    parser.add_argument("--races", nargs="+", choices=known, default=list(known))
    options = parser.parse_args()
    rows = [row for race in options.races for row in _rows(known[race](options.tiny))]
    table = markdown_table(["job", "jaxmap, s", "rival", "rival, s", "ratio"], rows)
    save(options.output / name, {"rows": rows}, table)
