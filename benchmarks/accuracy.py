"""Count right, flagged and silently wrong float32 fits, at condition numbers from 1 to 1e7."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from benchmarks import nist
from benchmarks.fits import fit
from benchmarks.peers import jax_programs
from benchmarks.records import Record, command_line, markdown_table, save
from benchmarks.scoring import GAUSSIAN_BANDS, GAUSSIAN_OUTER_LIMIT, GaussianReference
from benchmarks.workloads import Problem

SHAPES = ((32, 4), (128, 16), (200, 48), (8, 24), (40, 64))
DECADES = 7
COLOURS = {"right": "tab:blue", "flagged": "darkgray", "silently wrong": "tab:red"}

Answer = tuple[np.ndarray, np.ndarray]  # coefficients, and whether each dataset was flagged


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
    result = fit(problem.prior, *problem.arrays)
    return np.asarray(result.coef), ~np.asarray(result.converged)


def with_solve(problem: Problem) -> Answer:
    coef = np.asarray(jax_programs.batched(jax_programs.solve, *problem.arrays))
    return coef, ~np.isfinite(coef).all(-1)  # NaN is at least not silent


def with_sklearn(problem: Problem) -> Answer:
    coef, flagged = [], []
    with threadpool_limits(1):
        for X, y, scale, _ in problem.each():
            with warnings.catch_warnings(record=True, action="always") as caught:
                coef.append(Ridge(scale**-2, fit_intercept=False).fit(X, y).coef_)
            flagged.append(bool(caught))
    return np.array(coef), np.array(flagged)


SOLVERS = {"jaxmap": with_jaxmap, "jnp.linalg.solve": with_solve, "scikit-learn": with_sklearn}


def judge(solve: Callable[[Problem], Answer], problem: Problem, truth: GaussianReference) -> tuple:
    """Each dataset's condition number, error and outcome."""
    coef, flagged = solve(problem)
    score = truth.score(coef)
    outcome = np.select([flagged, score.right], ["flagged", "right"], "silently wrong")
    return truth.condition, np.nan_to_num(score.error, nan=np.inf), outcome


def tally(error: np.ndarray, outcome: np.ndarray) -> Record:
    unflagged = error[outcome != "flagged"]
    return {name: int(np.sum(outcome == name)) for name in COLOURS} | {
        "of those, off by over 1%": int(np.sum(unflagged > GAUSSIAN_OUTER_LIMIT)),
        "worst unflagged error": f"{unflagged.max(initial=0):.0e}",
    }


def plot(results: dict[str, list[np.ndarray]], picture: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    tops, limits = zip(*GAUSSIAN_BANDS, (10**DECADES, GAUSSIAN_OUTER_LIMIT), strict=True)
    for axes, (name, (condition, error, outcome)) in zip(panels, results.items(), strict=True):
        for label, colour in COLOURS.items():
            points = condition[outcome == label], np.clip(error[outcome == label], 1e-9, 1e2)
            axes.scatter(*points, s=2, color=colour, label=f"{label}: {len(points[0]):,}")
        axes.stairs(limits, [1, *tops], baseline=None, color="k", label="promise, small residual")
        axes.set(title=name, xscale="log", yscale="log", xlabel="condition number κ")
        axes.legend(loc="upper left", markerscale=4, fontsize="small")
    panels[0].set_ylabel("relative error in float32")
    figure.savefig(picture, dpi=130)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--nist", type=Path, help="a file as benchmarks/nist.py describes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # flagged fits are counted instead

    rng = np.random.default_rng(0)
    count, shapes = (100, SHAPES[::3]) if options.tiny else (2400, SHAPES)
    problems = [generate(count, n, p, rng) for n, p in shapes]
    truths, results = [GaussianReference(problem) for problem in problems], {}
    for name, solve in SOLVERS.items():
        parts = (judge(solve, *pair) for pair in zip(problems, truths, strict=True))
        results[name] = [np.concatenate(column) for column in zip(*parts, strict=True)]
    tallies = {name: tally(error, outcome) for name, (_, error, outcome) in results.items()}
    digits = nist.measure(options.nist) if options.nist else {}
    save(
        options.output / "accuracy",
        {"shapes": shapes, "problems_a_shape": count, "solvers": tallies, "nist": digits},
        f"{count:,} float32 ridge problems of each shape n × p in {shapes}, against float64 QR. "
        "Flagged is a failed status, a NaN or a warning. Right is unflagged and as promised.",
        _table("solver", tallies),
        _table("NIST set, digits in float64", digits) if digits else "",
    )
    plot(results, options.output / "accuracy.png")
    if wrong := tallies["jaxmap"]["silently wrong"]:
        raise SystemExit(f"jaxmap was silently wrong on {wrong} problems")


def _table(title: str, records: dict[str, Record]) -> str:
    rows = ([name, *record.values()] for name, record in records.items())
    return markdown_table([title, *next(iter(records.values()))], rows)


if __name__ == "__main__":
    main()
