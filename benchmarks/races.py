"""Race jaxmap against rivals on one job, after checking that they reach the same answer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import best_times, timed

# If every contestant takes longer than this, each runs once, and its compilation counts.
LONG_SECONDS = 10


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
    # Where the answers may rightly differ: the name of a figure for each, and how to find it.
    merit: tuple[str, Callable[[np.ndarray], float]] | None = None


def loop(name: str, one: Callable[[int], Any], count: int, total: int) -> Rival:
    """The rival that calls `one` for each of the first datasets."""
    count = min(count, total)
    return Rival(name, lambda: np.array([one(k) for k in range(count)]), count / total)


def _require_agreement(race: Race, rival: Rival, ours: np.ndarray, theirs: np.ndarray) -> None:
    # The first rolling windows have no answer.
    ours, theirs = np.nan_to_num(ours), np.nan_to_num(theirs).reshape(len(theirs), -1)
    errors = np.abs(ours[: len(theirs)].reshape(theirs.shape) - theirs).max(1)
    error = np.quantile(errors / np.maximum(np.abs(theirs).max(1), 1e-30), 0.99)
    if not error <= race.tolerance:
        raise SystemExit(f"In {race.name}, {rival.name} differs from jaxmap by {error:.2g}.")


def _rows(race: Race) -> Iterable[list[str]]:
    runs = [race.ours, *(rival.run for rival in race.rivals)]
    firsts, answers = zip(*map(timed, runs), strict=True)
    ours, *theirs = map(np.asarray, answers)
    names = [race.name, *(rival.name for rival in race.rivals)]
    if race.merit:
        figures = map(race.merit[1], (ours, *theirs))
        names = [f"{a} ({race.merit[0]} {b:.4f})" for a, b in zip(names, figures, strict=True)]
    else:
        for rival, answer in zip(race.rivals, theirs, strict=True):
            _require_agreement(race, rival, ours, answer)
    own, *others = firsts if min(firsts) > LONG_SECONDS else best_times(*runs, rounds=2)
    for k, (rival, seconds) in enumerate(zip(race.rivals, others, strict=True)):
        first, whole = [names[0], f"{own:.3f}"] if k == 0 else ["", ""], seconds / rival.share
        yield [*first, names[k + 1], f"{whole:.3g}", f"{whole / own:,.1f}×"]


def main(name: str, description: str | None, *races: Callable[[bool], Race]) -> None:
    """Run the races that the command line asks for. Each is made for a tiny run or a real one."""
    parser, known = command_line(description), {race.__name__: race for race in races}
    parser.add_argument("--races", nargs="+", choices=known, default=list(known))
    options = parser.parse_args()
    rows = [row for race in options.races for row in _rows(known[race](options.tiny))]
    table = markdown_table(["job", "jaxmap, s", "rival", "rival, s", "ratio"], rows)
    save(options.output / name, {"rows": rows}, table)
