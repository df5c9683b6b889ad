"""The worst null rates of every test, and its power, over designs that are drawn from a seed."""

import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.designs import FAMILIES, Case
from benchmarks.records import command_line, markdown_table, save

# Each level, and the effect whose power is measured there, in true standard errors.
EFFECTS = {0.05: 3.0, 1e-6: 8.0}
# The promised limits on the shares below 0.05 and 0.001, from 30 units up and from 12.
LIMITS, LOOSER_LIMITS = (0.07, 0.003), (0.08, 0.007)
LEAST_WITH_PLENTY = 0.02


class Rates(NamedTuple):
    """One design's shares. NaN is no discovery."""

    at_5_percent: float
    at_a_thousandth: float
    power: float
    far_power: float
    untested: float


def rates(case: Case, nulls: int) -> Rates:
    """Test this many null datasets, in one batch with a twentieth as many of each effect."""
    near, far = EFFECTS.values()
    some = np.resize([1, -1], nulls // 20)
    effects = np.r_[np.zeros(nulls), near * some, far * some]
    with warnings.catch_warnings(action="ignore"):
        p = np.asarray(case.test(case.draw(effects).astype("f4")))
    null, *others = np.split(p, [nulls, nulls + len(some)])
    powers = (np.mean(x < level) for x, level in zip(others, EFFECTS, strict=True))
    return Rates._make([np.mean(null < 0.05), np.mean(null < 1e-3), *powers, np.isnan(null).mean()])


def keeps_the_promise(case: Case, found: Rates, nulls: int) -> bool:
    """Whether the rates are within three standard errors of their limits."""
    limits = np.array(LIMITS if case.rows >= 30 else LOOSER_LIMITS)
    least = LEAST_WITH_PLENTY - 3 * np.sqrt(LEAST_WITH_PLENTY / nulls) if case.is_plenty else 0
    return bool(all(found[:2] <= limits + 3 * np.sqrt(limits / nulls)) and found[0] >= least)


def cases(family: str, seed: int, count: int) -> Iterator[Case]:
    """Some designs of a family. Every fourth has plenty of rows, events and clusters."""
    for k in range(count):
        rng = np.random.default_rng([seed, list(FAMILIES).index(family), k])
        yield FAMILIES[family](rng, k % 4 == 3)


def _row(family: str, designs: list[Case], found: np.ndarray) -> list[str]:
    is_plenty = np.array([case.is_plenty for case in designs])
    is_short = np.array([case.rows < 30 for case in designs])

    def worst(chosen: np.ndarray) -> str:
        return "{:.1f}, {:.2f}".format(*100 * found[chosen, :2].max(0)) if chosen.any() else ""

    plenty = found[is_plenty] if is_plenty.any() else found
    powers = (f"{100 * np.median(x[:, k]):.0f}" for x in (found, plenty) for k in (2, 3))
    least = f"{100 * plenty[:, 0].min():.1f}" * int(is_plenty.any())
    return [family, worst(~is_short), worst(is_short), least, "{}, {}; {}, {}".format(*powers)]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--designs", type=int, default=24, help="in each family")
    parser.add_argument("--families", default="*", help="only those whose names match")
    options = parser.parse_args()
    (nulls, count), rows, broken = (200, 1) if options.tiny else (20_000, options.designs), [], []
    for family in (name for name in FAMILIES if fnmatchcase(name, options.families)):
        jax.clear_caches()  # or a full run keeps more programs than a process may map
        designs, found = list(cases(family, options.seed, count)), []
        for case in designs:
            found.append(rates(case, nulls))
            is_kept = keeps_the_promise(case, found[-1], nulls)
            broken += [f"{family}: {case.name}"] * (not is_kept)
            shares = " ".join(f"{100 * x:.2f}" for x in found[-1])
            print(family, case.name, shares + " BROKEN" * (not is_kept), sep=" | ", flush=True)
        rows.append(_row(family, designs, np.array(found)))
    heading = ["test", "worst, 30 rows up", "worst, 12 to 29", "least with plenty", "power"]
    legend = (
        "In percent. The worst are the nulls below 0.05 and 0.001, and the least those below 0.05. "
        "The power is the median at 0.05 and 1e-6: of all designs; and of those with plenty."
    )
    results = {"seed": options.seed, "rows": rows, "broken": broken}
    save(options.output / "calibration", results, markdown_table(heading, rows), legend)
    if broken:
        raise SystemExit("The promise is broken for " + "; ".join(broken))


if __name__ == "__main__":
    main()
