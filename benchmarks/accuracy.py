"""Count right, flagged and silently wrong float32 fits, at condition numbers from 1 to 1e7."""

import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

import jaxmap as jm
from benchmarks import nist
from benchmarks.contestants import jax_programs, ours
from benchmarks.records import Record, command_line, markdown_table, save
from benchmarks.scoring import GAUSSIAN_BANDS, GAUSSIAN_OUTER_LIMIT, GaussianReference
from benchmarks.workloads import Problem

SHAPES = ((32, 4), (128, 16), (200, 48), (8, 24), (40, 64))
TINY_SHAPES = ((32, 4), (8, 24))
PROBLEMS_A_SHAPE = 2400
TINY_PROBLEMS_A_SHAPE = 100
DECADES = 7
LIMITS = (*(limit for _, limit in GAUSSIAN_BANDS), GAUSSIAN_OUTER_LIMIT)
BAND_NAMES = (*(f"κ ≤ {top:,.0f}" for top, _ in GAUSSIAN_BANDS), "the rest")

Answer = tuple[np.ndarray, np.ndarray]  # coefficients, and whether each dataset was flagged
Outcomes = dict[str, np.ndarray]  # condition, limit, error and flagged, one entry a problem


def generate(count: int, n: int, p: int, rng: np.random.Generator) -> Problem:
    """Ridge problems whose singular values fall evenly, on a log scale, from 1 to 1/κ."""
    rank = min(n, p)
    condition = 10 ** rng.uniform(0, DECADES, (count, 1))
    left, right = (np.linalg.qr(rng.standard_normal((count, size, rank))).Q for size in (n, p))
    X = (left * condition[..., None] ** -np.linspace(0, 1, rank)) @ right.mT
    signal = (X @ rng.standard_normal((count, p, 1)))[..., 0]
    # Half have a residual small enough for the tight promise; in half it rivals the signal.
    noise = np.where(rng.random((count, 1)) < 0.5, 0.1 / condition, 0.5)
    y = signal + noise * signal.std(-1, keepdims=True) * rng.standard_normal((count, n))
    # A wide problem has only its prior to set κ; a tall one's prior must not hide X's.
    scale = condition * (1 if p > n else 10)
    return Problem("gaussian", "separate", X, y, scale).convert(lambda a: a.astype(np.float32))


def with_jaxmap(problem: Problem) -> Answer:
    fit: jm.Fit = ours.prepare(problem)()
    return np.asarray(fit.coef), ~np.asarray(fit.converged)


def with_solve(problem: Problem) -> Answer:
    coef = jax.device_get(jax_programs.batched(jax_programs.solve)(problem, None)())
    return coef, np.asarray(~jnp.isfinite(coef).all(-1))  # NaN is at least not silent


def with_sklearn(problem: Problem) -> Answer:
    coef, flagged = [], []
    with threadpool_limits(1):
        for X, y, scale, _ in problem.each():
            with warnings.catch_warnings(record=True, action="always") as caught:
                coef.append(Ridge(scale**-2, fit_intercept=False).fit(X, y).coef_)
            flagged.append(bool(caught))
    return np.array(coef), np.array(flagged)


SOLVERS: dict[str, Callable[[Problem], Answer]] = {
    "jaxmap": with_jaxmap,
    "jnp.linalg.solve": with_solve,
    "scikit-learn Ridge": with_sklearn,
}


def measure(problems: list[Problem]) -> dict[str, Outcomes]:
    parts: dict[str, list[Outcomes]] = {name: [] for name in SOLVERS}
    for problem in problems:
        truth = GaussianReference(problem)
        for name, solve in SOLVERS.items():
            coef, flagged = solve(problem)
            outcome = {"error": truth.score(coef).error, "flagged": flagged}
            parts[name].append(outcome | {"condition": truth.condition, "limit": truth.limit})
    return {name: jax.tree.map(lambda *a: np.concatenate(a), *part) for name, part in parts.items()}


def tally(outcomes: Outcomes) -> Record:
    error, flagged, limit = outcomes["error"], outcomes["flagged"], outcomes["limit"]
    return {
        "counts": {
            "right": int(np.sum(~flagged & (error <= limit))),
            "flagged": int(flagged.sum()),
            "silently wrong": int(np.sum(~flagged & ~(error <= limit))),
            "of those, off by over 1%": int(np.sum(~flagged & ~(error <= GAUSSIAN_OUTER_LIMIT))),
        },
        "bands": {
            name: {
                "limit": allowed,
                "problems": int(np.sum(limit == allowed)),
                "flagged": int(flagged[limit == allowed].sum()),
                "worst_unflagged_error": float(error[~flagged & (limit == allowed)].max(initial=0)),
            }
            for name, allowed in zip(BAND_NAMES, LIMITS, strict=True)
        },
    }


def tables(tallies: dict[str, Record]) -> list[str]:
    counts = ([name, *result["counts"].values()] for name, result in tallies.items())
    cell = "{worst_unflagged_error:.1e}, {flagged} flagged"
    bands = (
        [name, band["problems"], f"{band['limit']:.0e}"]
        + [cell.format(**result["bands"][name]) for result in tallies.values()]
        for name, band in tallies["jaxmap"]["bands"].items()
    )
    return [
        markdown_table(["solver", *tallies["jaxmap"]["counts"]], counts),
        "The worst unflagged error in each band. The first two hold only small residuals.",
        markdown_table(["band", "problems", "promise", *tallies], bands),
    ]


def plot(results: dict[str, Outcomes], picture: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (name, outcomes) in zip(panels, results.items(), strict=True):
        error = np.clip(np.nan_to_num(outcomes["error"], nan=np.inf), 1e-9, 1e2)
        flagged, within = outcomes["flagged"], error <= outcomes["limit"]
        for label, chosen, colour in (
            ("right", ~flagged & within, "tab:blue"),
            ("flagged", flagged, "darkgray"),
            ("silently wrong", ~flagged & ~within, "tab:red"),
        ):
            points = outcomes["condition"][chosen], error[chosen]
            axes.scatter(*points, s=2, color=colour, label=f"{label}: {chosen.sum():,}")
        edges = [1, *(top for top, _ in GAUSSIAN_BANDS), 10**DECADES]
        axes.stairs(LIMITS, edges, baseline=None, color="black", label="promise, small residual")
        axes.set(title=name, xscale="log", yscale="log", xlabel="condition number κ")
        axes.legend(loc="upper left", markerscale=4, fontsize="small")
    panels[0].set_ylabel("relative error in float32")
    figure.savefig(picture, dpi=130)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--nist", type=Path, default=Path("../shared/data/nist.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # flagged fits are counted instead

    rng = np.random.default_rng(0)
    count = TINY_PROBLEMS_A_SHAPE if options.tiny else PROBLEMS_A_SHAPE
    shapes = TINY_SHAPES if options.tiny else SHAPES
    results = measure([generate(count, n, p, rng) for n, p in shapes])
    tallies = {name: tally(outcomes) for name, outcomes in results.items()}
    digits = nist.measure(options.nist) if options.nist.exists() and not options.tiny else {}

    stem = options.output / "accuracy"
    save(
        stem,
        {"shapes": shapes, "problems_a_shape": count, "solvers": tallies, "nist": digits},
        f"{count:,} float32 ridge problems of each shape n × p in {shapes}, against float64 QR. "
        "Flagged is a failed status, a NaN or a warning. Right is unflagged and as promised.",
        *tables(tallies),
        nist.table(digits) if digits else "The NIST sets were not run.",
    )
    plot(results, stem.with_suffix(".png"))
    if wrong := tallies["jaxmap"]["counts"]["silently wrong"]:
        raise SystemExit(f"jaxmap was silently wrong on {wrong} problems")


if __name__ == "__main__":
    main()
