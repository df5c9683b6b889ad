"""Count right, flagged and silently wrong answers for every output of the accuracy promise."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

from benchmarks.promise import constraints, likelihoods, outputs
from benchmarks.promise.outputs import Verdict
from benchmarks.promise.problems import GAUSSIAN, SPARSE, Batch, Setting, generate
from benchmarks.records import command_line, markdown_table, save

# Rows, columns, what a group of datasets shares, and whether there is an intercept.
LAYOUTS = (
    (40, 7, "nothing", True),
    (64, 12, "X", True),
    (48, 10, "X and weights", False),
    (12, 30, "nothing", False),
    (16, 24, "X and weights", True),
)
Check = Callable[[Batch, str], Iterator[Verdict]]
# Each check, its priors, its methods, and its share of the groups. Some references are slow.
CHECKS: dict[str, tuple[Check, tuple[str, ...], tuple[str, ...], float]] = {
    "coefficients": (outputs.coefficients, GAUSSIAN + SPARSE, ("auto", "jax"), 1),
    "posterior": (outputs.posterior, GAUSSIAN, ("auto",), 1),
    "gradients": (outputs.gradients, (*GAUSSIAN, "lasso"), ("auto", "jax"), 0.5),
    "evidence": (outputs.evidence_search, GAUSSIAN, ("auto",), 0.5),
    "loo": (partial(outputs.grid_search, "loo"), GAUSSIAN, ("auto",), 0.5),
    "cv": (partial(outputs.grid_search, "cv"), (*GAUSSIAN, "elastic net"), ("auto",), 0.125),
    "bic": (partial(outputs.grid_search, "bic"), ("lasso",), ("auto",), 0.25),
    "bounds": (partial(constraints.bounded, False), ("scale",), ("auto", "jax"), 0.5),
    "total": (partial(constraints.bounded, True), ("scale",), ("auto", "jax"), 0.5),
    "groups": (constraints.group_lasso, ("lasso",), ("auto", "jax"), 0.5),
}
CHECKS |= {
    name: (partial(likelihoods.fits, name), ("scale", "precision", "lasso"), ("auto", "jax"), 0.25)
    for name in ("Huber", "Bernoulli", "counts")
}


def verdicts(name: str, setting: Setting, method: str, groups: int, seed: int) -> list[Verdict]:
    """One check of one batch."""
    batch = generate(setting, groups, np.random.default_rng([seed, *setting[1:3]]))
    jax.clear_caches()  # or a full run keeps more programs than a process may map
    with warnings.catch_warnings(action="ignore"):  # flagged datasets are counted instead
        return list(CHECKS[name][0](batch, method))


def outcome(verdict: Verdict) -> str:
    return "flagged" if verdict.flagged else "right" if verdict.excess <= 1 else "silently wrong"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--groups", type=int, default=24, help="of 32 datasets, in each batch")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--priors", nargs="+", default=GAUSSIAN + SPARSE)
    options = parser.parse_args()
    layouts, groups = (LAYOUTS[:1], 2) if options.tiny else (LAYOUTS, options.groups)
    counts: dict[str, Counter] = defaultdict(Counter)
    for name in options.checks:
        _, priors, methods, share = CHECKS[name]
        priors = tuple(prior for prior in priors if prior in options.priors)
        for prior, layout, method in itertools.product(priors, layouts, methods):
            if method == "jax" and prior in ("cov", "precision"):
                continue  # "auto" has taken that route
            setting, size = Setting(prior, *layout), max(round(groups * share), 1)
            found = verdicts(name, setting, method, size, options.seed)
            for verdict in found:
                counts[verdict.output][outcome(verdict)] += 1
            wrong = [verdict for verdict in found if outcome(verdict) == "silently wrong"]
            worst = max(wrong, key=lambda verdict: verdict.excess, default="")
            print(name, *setting, method, dict(Counter(map(outcome, found))), worst, flush=True)
    counts["all"] = sum(counts.values(), Counter())
    rows = (
        [name, f"{c['right']:,}", f"{c['flagged'] / c.total():.2%}", c["silently wrong"]]
        for name, c in counts.items()
    )
    table = markdown_table(["output", "right", "flagged", "silently wrong"], rows)
    save(options.output / "promise", {"seed": options.seed, "counts": counts}, table)
    if wrong_count := counts["all"]["silently wrong"]:
        raise SystemExit(f"jaxmap was silently wrong {wrong_count} times")


if __name__ == "__main__":
    main()
