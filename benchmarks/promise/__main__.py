"""Count right, flagged and silently wrong answers for every output of the accuracy promise."""

import itertools
import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import numpy as np

from benchmarks.platforms import always_compiling, posing_as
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
# These checks build their own prior from that of the setting.
_WRAPPERS = {"bounds": "bounded", "total": "bounded", "groups": "group lasso"}
MODES: dict[str, Callable[[], AbstractContextManager]] = {
    "eager": nullcontext,
    "compiled": always_compiling,
    "no-float64": partial(posing_as, "tpu"),
}


def verdicts(name: str, setting: Setting, method: str, groups: int, seed: int) -> list[Verdict]:
    """One check of one batch."""
    batch = generate(setting, groups, np.random.default_rng([seed, *setting[1:3]]))
    jax.clear_caches()  # or a full run keeps more programs than a process may map
    with warnings.catch_warnings(action="ignore"):  # flagged datasets are counted instead
        return list(CHECKS[name][0](batch, method))


def outcome(verdict: Verdict) -> str:
    return "flagged" if verdict.flagged else "right" if verdict.excess <= 1 else "silently wrong"


def _batches(options: Namespace) -> Iterator[tuple[str, Setting, str, int]]:
    """The check, the setting, the method and the number of groups of each batch of a run."""
    layouts, groups = (LAYOUTS[:1], 2) if options.tiny else (LAYOUTS, options.groups)
    for name in options.checks:
        _, priors, methods, share = CHECKS[name]
        priors = tuple(prior for prior in priors if prior in options.priors)
        for prior, layout, method in itertools.product(priors, layouts, methods):
            # With no kernels, "auto" has taken the JAX route.
            if method == "auto" or options.mode != "no-float64":
                yield name, Setting(prior, *layout), method, max(round(groups * share), 1)


def _table(heading: str, counts: Mapping[str, Counter]) -> str:
    rows = (
        [name, f"{c['right']:,}", f"{c['flagged'] / c.total():.2%}", c["silently wrong"]]
        for name, c in {**counts, "all": sum(counts.values(), Counter())}.items()
    )
    return markdown_table([heading, "right", "flagged", "silently wrong"], rows)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--groups", type=int, default=24, help="of 32 datasets, in each batch")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--priors", nargs="+", default=GAUSSIAN + SPARSE)
    parser.add_argument(
        "--mode", choices=MODES, default="eager", help="as on a CPU, under jit, or on a TPU"
    )
    options = parser.parse_args()
    by_output: dict[str, Counter] = defaultdict(Counter)
    by_prior: dict[str, Counter] = defaultdict(Counter)
    for name, setting, method, groups in _batches(options):
        with MODES[options.mode]():
            found = verdicts(name, setting, method, groups, options.seed)
        for verdict in found:
            by_output[verdict.output][outcome(verdict)] += 1
            by_prior[_WRAPPERS.get(name, setting.prior)][outcome(verdict)] += 1
        wrong = [verdict for verdict in found if outcome(verdict) == "silently wrong"]
        worst = max(wrong, key=lambda verdict: verdict.excess, default="")
        print(name, *setting, method, dict(Counter(map(outcome, found))), worst, flush=True)
    results = {"seed": options.seed, "mode": options.mode, "counts": by_output, "priors": by_prior}
    tables = _table("output", by_output), _table("prior", by_prior)
    save(options.output / "promise", results, *tables)
    if wrong_count := sum(counts["silently wrong"] for counts in by_output.values()):
        raise SystemExit(f"jaxmap was silently wrong {wrong_count} times")


if __name__ == "__main__":
    main()
