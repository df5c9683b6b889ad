"""Time `tune` beside scikit-learn, and check that both choose the same model."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import BayesianRidge, LassoCV, RidgeCV

import jaxmap as jm
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import Call, best_times
from benchmarks.workloads import WORKLOADS, Workload

SHARED = WORKLOADS["gauss-shared"]
SEPARATE = Workload("laplace", "separate", 1000, 100, 20, correlation=0.5)
RIDGE_SCALES = np.geomspace(0.01, 10, 20)
LASSO_POINTS, FOLDS = 30, 5
# Loops over a peer are timed on this many datasets, and answers are checked on as many.
SAMPLE = 8
# RidgeCV's time grows in step with its targets, and all of them would take most of the minute.
RIDGE_SAMPLE = 2500
ACCEPTED_ERROR = 1e-3
METHOD = (
    "Times are the shortest of repeated warm calls; a peer's is scaled up from the datasets that "
    "it was timed on. The error is the largest relative distance, over a sample, from "
    "scikit-learn's float64 answer at a tight tolerance: in the best held-out error, or for the "
    "evidence in the scale, the noise and the coefficients."
)


class Race(NamedTuple):
    ours: Call
    peer: Call
    peer_datasets: int
    error: Callable[[Any], float]


@dataclass(frozen=True)
class Figure:
    name: str
    shape: str
    peer: str
    peer_datasets: int
    seconds: float
    peer_seconds: float
    error: float
    converged: bool

    @property
    def right(self) -> bool:
        return self.converged and self.error <= ACCEPTED_ERROR


def distance(ours: Any, expected: Any) -> float:
    return float(np.max(np.abs(np.asarray(ours) / expected - 1)))


def leave_one_out(X: np.ndarray, y: np.ndarray) -> Race:
    model = RidgeCV(RIDGE_SCALES**-2, fit_intercept=False, alpha_per_target=True)
    targets = np.ascontiguousarray(y[:RIDGE_SAMPLE].T)

    def error(tuned: Any) -> float:
        model.fit(X.astype(np.float64), y[:SAMPLE].T.astype(np.float64))
        return distance(tuned.score[:SAMPLE], -model.best_score_)

    data = jnp.asarray(X), jnp.asarray(y), jm.Gaussian()
    ours = partial(jm.tune, *data, criterion="loo", scales=RIDGE_SCALES, noise_scale=1.0)
    return Race(ours, partial(model.fit, X, targets), targets.shape[1], error)


def evidence(X: np.ndarray, y: np.ndarray) -> Race:
    def error(tuned: Any) -> float:
        errors = []
        for k, target in enumerate(y[:SAMPLE].astype(np.float64)):
            model = BayesianRidge(tol=1e-10, fit_intercept=False).fit(X.astype(np.float64), target)
            errors += [
                distance(tuned.prior.scale[k], model.lambda_**-0.5),
                distance(tuned.noise_scale[k], model.alpha_**-0.5),
                float(
                    np.linalg.norm(tuned.fit.coef[k] - model.coef_) / np.linalg.norm(model.coef_)
                ),
            ]
        return max(errors)

    def peer() -> None:
        for target in y[:SAMPLE]:
            BayesianRidge(fit_intercept=False).fit(X, target)

    return Race(
        partial(jm.tune, jnp.asarray(X), jnp.asarray(y), jm.Gaussian()), peer, SAMPLE, error
    )


def cross_validation(X: np.ndarray, y: np.ndarray) -> Race:
    n = y.shape[-1]
    largest = np.abs(np.einsum("bn,bnp->bp", y, X)).max(-1, keepdims=True) / n
    alphas = largest * np.geomspace(1, 1e-3, LASSO_POINTS)
    # scikit-learn's penalty is alpha times the rows that it is fitting.
    scales = jnp.asarray(1 / (alphas * (n - n // FOLDS)))

    def models(dtype: type, tol: float) -> list[LassoCV]:
        return [
            LassoCV(alphas=alphas[k], cv=FOLDS, fit_intercept=False, tol=tol, max_iter=10**5).fit(
                X[k].astype(dtype), y[k].astype(dtype)
            )
            for k in range(SAMPLE)
        ]

    def error(tuned: Any) -> float:
        best = [model.mse_path_.mean(1).min() for model in models(np.float64, 1e-10)]
        return distance(tuned.score[:SAMPLE], np.array(best))

    data = jnp.asarray(X), jnp.asarray(y), jm.Laplace()
    ours = partial(jm.tune, *data, scales=scales, folds=FOLDS, noise_scale=1.0)
    return Race(ours, partial(models, np.float32, LassoCV().tol), SAMPLE, error)


RACES = {
    "tune-loo": (leave_one_out, SHARED, "RidgeCV(alpha_per_target=True)"),
    "tune-evidence": (evidence, SHARED, "BayesianRidge in a loop"),
    "tune-cv": (cross_validation, SEPARATE, "LassoCV in a loop"),
}


def measure(name: str, tiny: bool) -> Figure:
    prepare, workload, peer = RACES[name]
    if tiny:
        workload = replace(workload.tiny(), n=100, p=20)
    problem = workload.generate()
    race = prepare(problem.X, problem.y)
    seconds, peer_seconds = best_times(race.ours, race.peer, rounds=2)
    tuned = race.ours()
    return Figure(
        name,
        f"{workload.datasets} × {workload.n} × {workload.p}",
        peer,
        race.peer_datasets,
        seconds,
        peer_seconds * workload.datasets / race.peer_datasets,
        race.error(tuned),
        bool(tuned.converged.all()),
    )


def table_row(figure: Figure) -> list[str]:
    ratio = figure.peer_seconds / figure.seconds
    return [
        figure.name,
        figure.shape,
        f"{figure.seconds:.3g} s",
        f"{figure.peer}, on {figure.peer_datasets}",
        f"{figure.peer_seconds:.3g} s",
        f"{ratio:,.1f}×",
        f"{figure.error:.0e}" + ("" if figure.right else ", wrong"),
    ]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=RACES, default=list(RACES))
    options = parser.parse_args()
    figures = [measure(name, options.tiny) for name in options.workloads]
    header = ["workload", "datasets × n × p", "jaxmap", "peer", "its time", "ratio", "error"]
    results = {"tiny": options.tiny, "figures": [asdict(figure) for figure in figures]}
    save(
        options.output / "tuning", results, markdown_table(header, map(table_row, figures)), METHOD
    )
    if not all(figure.right for figure in figures):
        raise SystemExit("Some answers were wrong.")


if __name__ == "__main__":
    main()
