"""Judge float32 answers against the accuracy promise, in float64 and without using jaxmap."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from benchmarks.harness.checks import Check, Verdict, spread, unanswered
from benchmarks.workloads import Problem

# (largest condition number, relative error allowed), while the residual is small.
GAUSSIAN_BANDS = ((1e3, 1e-4), (1e4, 2e-3))
GAUSSIAN_OUTER_LIMIT = 1e-2
LAPLACE_LIMIT = 1e-6
# The residual is small while κ‖r‖ / (‖X‖‖w‖) is about 1. A wide problem's is never below 1.
ABOUT_ONE = 2
# An answer this much smaller than y is near zero, and is judged against y.
NEAR_ZERO = 1e-3
# A zero whose gradient is this close to the penalty is a tie, which either side may win.
TIE_MARGIN = 1e-2
# The duality gap that certifies a reference minimum: far below the limit that it is used to judge.
CERTIFIED_GAP = 1e-10
SCORED_DATASETS, SUSPECTS = 128, 8


@dataclass(frozen=True)
class Score:
    """Each dataset's error, what the promise allows it, and its count of missed zeros."""

    error: np.ndarray
    limit: Any
    missed_zeros: Any = 0

    @property
    def right(self) -> np.ndarray:
        return (self.error <= self.limit) & (self.missed_zeros == 0)  # NaN compares false

    @property
    def passed(self) -> bool:
        return bool(self.right.all())


class GaussianReference:
    """The QR answer of the column-scaled system, with the prior stacked under X as rows."""

    def __init__(self, problem: Problem) -> None:
        X, y, scale, weight = problem.convert(_float64).arrays
        if weight is not None:
            X, y = X * np.sqrt(weight)[..., None], y * np.sqrt(weight)
        n, p = X.shape[-2:]
        prior_rows = np.eye(p) / scale[..., None]
        batch = np.broadcast_shapes(X.shape[:-2], prior_rows.shape[:-2])
        blocks = np.broadcast_to(X, (*batch, n, p)), np.broadcast_to(prior_rows, (*batch, p, p))
        system = np.concatenate(blocks, axis=-2)
        self.column_norms = np.linalg.norm(system, axis=-2)
        system /= self.column_norms[..., None, :]

        q, r = np.linalg.qr(system)
        scaled_coef = np.linalg.solve(r, q[..., :n, :].mT @ y[..., None])
        residual = (system @ scaled_coef)[..., 0]
        residual[..., :n] -= y
        singular = np.linalg.svd(r, compute_uv=False)
        self.coef = scaled_coef[..., 0] / self.column_norms
        self.condition = singular[..., 0] / singular[..., -1]

        size, y_size = _norm(scaled_coef[..., 0]), _norm(y)
        self.size = np.where(size < NEAR_ZERO * y_size, y_size, size)
        small_residual = self.condition * _norm(residual) <= ABOUT_ONE * singular[..., 0] * size
        self.limit = np.select(
            [small_residual & (self.condition <= top) for top, _ in GAUSSIAN_BANDS],
            [limit for _, limit in GAUSSIAN_BANDS],
            GAUSSIAN_OUTER_LIMIT,
        )

    def score(self, coef: Any) -> Score:
        difference = _float64(coef).reshape(self.coef.shape) - self.coef
        return Score(_norm(difference * self.column_norms) / self.size, self.limit)


class LaplaceReference:
    """Each dataset's exact minimum, certified by its duality gap."""

    def __init__(self, problem: Problem) -> None:
        self.datasets = [
            (X, y, 1 / scale) if w is None else (X * np.sqrt(w)[:, None], y * np.sqrt(w), 1 / scale)
            for X, y, scale, w in problem.convert(_float64).each()
        ]
        self.coef = np.stack([lasso_minimiser(*dataset) for dataset in self.datasets])
        self.minimum = self._objectives(self.coef)
        self.at_zero = self._objectives(np.zeros_like(self.coef))
        self.clear_zeros = np.stack(
            [
                np.abs((y - X @ coef) @ X) < (1 - TIE_MARGIN) * penalty
                for (X, y, penalty), coef in zip(self.datasets, self.coef, strict=True)
            ]
        )

    def score(self, coef: Any) -> Score:
        coef = _float64(coef).reshape(self.coef.shape)
        excess = (self._objectives(coef) - self.minimum) / self.at_zero
        return Score(excess, LAPLACE_LIMIT, (self.clear_zeros & (coef != 0)).sum(-1))

    def _objectives(self, coef: np.ndarray) -> np.ndarray:
        pairs = zip(self.datasets, coef, strict=True)
        return np.array([_lasso_objective(X, y, penalty, w) for (X, y, penalty), w in pairs])


Reference = GaussianReference | LaplaceReference


def reference(problem: Problem) -> Reference:
    """The float64 truth on the problem's own rounded inputs; call `.score(coef)` on it."""
    return GaussianReference(problem) if problem.prior == "gaussian" else LaplaceReference(problem)


def meets_promise(problem: Problem) -> Check:
    """Score evenly spaced datasets, and for a lasso also the suspects among them all."""
    truth = cache(lambda count: reference(problem.take(spread(count, SCORED_DATASETS))))

    def check(coef: np.ndarray) -> Verdict:
        scores = [truth(len(coef)).score(coef[spread(len(coef), SCORED_DATASETS)])]
        if problem.prior == "laplace" and len(coef) > SCORED_DATASETS:
            worst = lasso_suspects(problem.take(slice(len(coef))), coef, SUSPECTS)
            scores.append(reference(problem.take(worst)).score(coef[worst]))
        note = f"error {np.max([score.error.max() for score in scores]):.0e}{unanswered(coef)}"
        if missed := sum(np.sum(score.missed_zeros) for score in scores):
            note += f", {missed} zeros missed"
        return Verdict(all(score.passed for score in scores), note)

    return check


def lasso_suspects(problem: Problem, coef: np.ndarray, count: int) -> np.ndarray:
    """The datasets furthest from the optimality conditions, which a random sample would miss."""
    residual = problem.y - (problem.X @ coef[..., None])[..., 0]
    pull = (residual[..., None, :] @ problem.X)[..., 0, :] * problem.scale
    violation = np.where(coef == 0, np.abs(pull) - 1, np.abs(pull - np.sign(coef)))
    return np.argsort(violation.max(-1))[-count:]  # NaN sorts last


def lasso_minimiser(X: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """Minimise ½‖y − Xw‖² + penalty·‖w‖₁ by an active-set method, which ends at the minimum."""
    coef, signs = np.zeros((2, X.shape[1]))
    for _ in range(50 * min(X.shape)):  # a column rarely enters more than twice
        residual = y - X @ coef
        pull = residual @ X
        dual = residual * penalty / max(penalty, np.abs(pull).max())
        gap = _lasso_objective(X, y, penalty, coef) - (dual @ y - dual @ dual / 2)
        if gap <= CERTIFIED_GAP * (y @ y) / 2:
            return coef
        entering = np.argmax(np.abs(pull) * (signs == 0))
        signs[entering] = np.sign(pull[entering])
        while True:  # walk toward the support's own minimum, dropping what crosses zero
            support = np.flatnonzero(signs)
            columns, now = X[:, support], coef[support]
            # With more columns than rows, the goal lies far along the direction that costs nothing.
            gram = (
                columns.T @ columns * (1 + 1e-12 * (len(support) > len(y)) * np.eye(len(support)))
            )
            goal = np.linalg.solve(gram, y @ columns - penalty * signs[support])
            crossing = np.flatnonzero(goal * signs[support] < 0)
            if not crossing.size:
                coef[support] = goal
                break
            steps = now[crossing] / (now - goal)[crossing]
            coef[support] = now + steps.min() * (goal - now)
            leaving = support[crossing[steps.argmin()]]
            coef[leaving] = signs[leaving] = 0
    raise RuntimeError("the reference lasso solver could not certify its minimum")


def _lasso_objective(X: np.ndarray, y: np.ndarray, penalty: float, coef: np.ndarray) -> float:
    return np.sum((y - X @ coef) ** 2) / 2 + penalty * np.abs(coef).sum()


def _float64(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64)


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1)
