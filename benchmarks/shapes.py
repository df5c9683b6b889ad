"""Fits of random shapes, priors, likelihoods and sharing: the worst ratios to the best peer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

import jaxmap as jm
from benchmarks.fits import fit, fit_job
from benchmarks.harness import Job, Options, matches, measure, ours
from benchmarks.peers import glm
from benchmarks.peers.lasso import lasso_peers
from benchmarks.peers.ridge import ridge_peers
from benchmarks.records import command_line, markdown_table, save
from benchmarks.workloads import Problem, Workload

LIKELIHOODS = {"binomial": jm.Bernoulli(), "poisson": jm.Poisson()}
# A draw is made again if its inputs, or its Gram matrices' products, are more than these.
MOST_ENTRIES, MOST_PRODUCTS = 2e7, 5e9
PEERS = "numpy", "spams", "sklearn", "glmnet"
HEADER = "job", "jaxmap, ms", "best peer", "its ms", "jaxmap over it"


def draw(rng: np.random.Generator, share: float) -> tuple[Workload, str]:
    """Sizes are uniform in their logarithms. `share` scales the limits on them."""
    family = str(rng.choice(["gaussian", "gaussian", *LIKELIHOODS]))
    prior: Any = rng.choice(["gaussian", "laplace"]).item()
    layout: Any = rng.choice(["separate", "shared", "masked"]).item()
    while True:
        count, n, p = np.exp(rng.uniform(np.log([1, 12, 2]), np.log([1e5, 1e4, 5e3]))).astype(int)
        designs = 1 if layout == "shared" and family == "gaussian" else count
        entries = count * (n + p) + (count if layout == "separate" else 1) * n * p
        products = designs * n * p * min(n, p) + count * n * p
        if entries < share * MOST_ENTRIES and products < share * MOST_PRODUCTS:
            rho = float(rng.choice([0, 0.5, 0.9]))
            penalty = np.exp(rng.uniform(np.log(0.02), np.log(0.7)))
            return Workload(prior, layout, int(count), int(n), int(p), rho, penalty), family


def with_outcomes(problem: Problem, family: str, share: float, rng: np.random.Generator) -> Problem:
    linear = problem.y / problem.y.std()
    y = rng.binomial(1, expit(2 * linear)) if family == "binomial" else rng.poisson(np.exp(linear))
    scale = problem.scale
    if problem.prior == "laplace":
        at_zero = y - (0.5 if family == "binomial" else 1)
        scale = 1 / (share * np.median(np.abs(at_zero[:, None] @ problem.X).max(-1)))
    return replace(problem, y=y.astype("f4"), scale=np.asarray(scale, "f4"))


def job_of(seed: list[int], tiny: bool) -> Job:
    rng = np.random.default_rng(seed)
    workload, family = draw(rng, 1e-4 if tiny else 1)
    problem, lasso = workload.generate(seed[-1]), workload.prior == "laplace"
    title = f"{seed[-1]}: {family} {'lasso' if lasso else 'ridge'}, {workload}, {workload.layout}"
    if family != "gaussian":
        problem = with_outcomes(problem, family, workload.penalty_share, rng)
        peers = glm.glm_peers(family, problem)
    elif lasso:
        peers = [*lasso_peers(problem) * (problem.weight is None), glm.glmnet(family, problem)]
    else:
        peers = ridge_peers(problem)

    def exact(k: int) -> np.ndarray:
        return glm.minimiser(family, problem.prior, *next(problem.take(np.array([k])).each()))

    solver = ours(partial(fit, problem.prior, likelihood=LIKELIHOODS.get(family)))
    check = matches(exact, glm.TOLERANCE, floor=0.1, sample=3)
    return fit_job(title, problem, ours=solver, peers=peers, check=check)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=40, help="how many")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of some of them")
    parser.add_argument("--peers", nargs="*", default=PEERS)
    given = parser.parse_args()
    options, found = Options(given.tiny, fresh=False, peers=given.peers), []
    for number in given.only or range(4 if given.tiny else given.draws):
        measured = measure(job_of([given.seed, number], given.tiny), options)
        own, *peers = measured.results
        if not own.warm_seconds:
            raise SystemExit(f"jaxmap was wrong on {measured.title}: {own.note}")
        timed = [(peer.warm_seconds, peer.solver) for peer in peers if peer.warm_seconds]
        seconds, name = min(timed, default=(np.inf, "none was right"))
        found.append((own.warm_seconds / seconds, measured.title, own.warm_seconds, name, seconds))
        print(*_row(*found[-1]), sep=" | ", flush=True)
    rows = [_row(*one) for one in sorted(found, reverse=True)]
    ratios = [one[0] for one in found if one[0]]
    legend = f"Warm times, the worst first. The median ratio is {np.median(ratios or [0]):.2g}."
    save(
        given.output / "shapes",
        {"seed": given.seed, "rows": rows},
        markdown_table(HEADER, rows),
        legend,
    )


def _row(ratio: float, title: str, own: float, peer: str, theirs: float) -> list[str]:
    return [title, f"{1e3 * own:,.2f}", peer, f"{1e3 * theirs:,.2f}", f"{ratio:.2g}"]


if __name__ == "__main__":
    main()
