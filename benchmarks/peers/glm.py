"""Penalised linear, logistic and Poisson fits: a float64 reference, glmnet and scikit-learn."""

from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from benchmarks.harness import Solver, r_solver
from benchmarks.scoring import lasso_minimiser
from benchmarks.workloads import Prior, Problem

# The promise on coefficients under a likelihood.
TOLERANCE = 1e-2
THRESHOLDS = tuple(float(f"1e-{exponent}") for exponent in range(7, 15, 2))


def minimiser(
    family: str, prior: Prior, X: np.ndarray, y: np.ndarray, scale: float, weight: object = None
) -> np.ndarray:
    """Newton steps in float64, each an exact ridge or lasso fit, halved until the loss falls."""
    X, y = (np.asarray(a, np.float64)[... if weight is None else weight != 0] for a in (X, y))

    def objective(coef: np.ndarray) -> float:
        linear = X @ coef
        loss = np.logaddexp(0, linear) if family == "binomial" else np.exp(linear)
        penalty = np.abs(coef) / scale if prior == "laplace" else (coef / scale) ** 2 / 2
        return loss.sum() - y @ linear + penalty.sum()

    def solve(rows: np.ndarray, target: np.ndarray) -> np.ndarray:
        if prior == "laplace":
            return lasso_minimiser(rows, target, 1 / scale)
        return Ridge(scale**-2, fit_intercept=False).fit(rows, target).coef_

    if family == "gaussian":
        return solve(X, y)
    coef = np.zeros(X.shape[1])
    for _ in range(100):
        mean = expit(X @ coef) if family == "binomial" else np.exp(X @ coef)
        root = np.sqrt(np.maximum(mean * (1 - mean) if family == "binomial" else mean, 1e-12))
        step = solve(X * root[:, None], X @ coef * root + (y - mean) / root) - coef
        if np.abs(X @ step).max() < 1e-5:
            return coef + step
        coef = min((coef + step / 2**k for k in range(12)), key=objective)
    raise RuntimeError("the reference did not converge")


def glmnet(family: str, problem: Problem) -> Solver:
    """A loop of lassos in R, each at the end of a short path, as its manual advises."""
    X = "X[k, seen, ]" if problem.X.ndim > 2 else "X[seen, ]"
    y = "cbind(1 - y[k, seen], y[k, seen])" if family == "binomial" else "y[k, seen]"
    code = f"""
        t(sapply(seq_len(nrow(y)), function(k) {{
            seen <- {"seq_len(ncol(y))" if problem.weight is None else "which(weight[k, ] > 0)"}
            glmnet({X}, {y}, "{family}", lambda = 2^(3:0) / scale / length(seen),
                   thresh = setting, intercept = FALSE, standardize = FALSE)$beta[, 4]
        }}))
    """
    return r_solver("glmnet", code, "thresh {}", settings=THRESHOLDS, sample=4)


def _sklearn(
    family: str,
    solver: str,
    X: np.ndarray,
    y: np.ndarray,
    scale: np.ndarray,
    setting: float,
    weight: np.ndarray | None = None,
) -> np.ndarray:
    options = {"solver": solver, "tol": setting, "fit_intercept": False, "max_iter": 10_000}
    if family == "poisson":
        rows = len(y) if weight is None else weight.sum()
        model = PoissonRegressor(alpha=scale.item() ** -2 / rows, **options)
    elif solver == "liblinear":
        model = LogisticRegression(C=scale.item(), l1_ratio=1, **options)
    else:
        model = LogisticRegression(C=scale.item() ** 2, **options)
    return model.fit(X, y, weight).coef_.ravel()


def glm_peers(family: str, problem: Problem) -> list[Solver]:
    n, p = problem.X.shape[-2:]
    solvers = ["lbfgs", "newton-cholesky"][: 1 + (p < n)]
    if problem.prior == "laplace":
        solvers = ["liblinear"] if family == "binomial" else []
    looped = partial(Solver, "sklearn", settings=(1e-3, 1e-4, 1e-6, 1e-8), loop=True, sample=4)
    peers = [looped(partial(_sklearn, family, name), f"{name}, tol {{}}") for name in solvers]
    # At one weak ridge, with no path to start from, glmnet can take minutes.
    return peers + [glmnet(family, problem)] * (problem.prior == "laplace")
