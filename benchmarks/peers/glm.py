"""Penalised logistic and Poisson fits: a float64 reference, glmnet and scikit-learn."""

from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from benchmarks.harness import Solver, r_solver
from benchmarks.scoring import lasso_minimiser
from benchmarks.workloads import Prior, Problem

# The promise on coefficients under a likelihood.
TOLERANCE = 1e-2
THRESHOLDS = tuple(float(f"1e-{exponent}") for exponent in range(7, 15))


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

    coef = np.zeros(X.shape[1])
    for _ in range(100):
        mean = expit(X @ coef) if family == "binomial" else np.exp(X @ coef)
        root = np.sqrt(np.maximum(mean * (1 - mean) if family == "binomial" else mean, 1e-12))
        rows, target = X * root[:, None], X @ coef * root + (y - mean) / root
        if prior == "laplace":
            step = lasso_minimiser(rows, target, 1 / scale) - coef
        else:
            step = (
                np.linalg.solve(rows.T @ rows + np.eye(len(coef)) / scale**2, target @ rows) - coef
            )
        if np.abs(X @ step).max() < 1e-5:
            return coef + step
        coef = min((coef + step / 2**k for k in range(12)), key=objective)
    raise RuntimeError("the reference did not converge")


def glmnet(family: str, problem: Problem) -> Solver:
    """A loop in R. Its penalty is on the mean loss."""
    X, lasso = "X[k, , ]" if problem.X.ndim > 2 else "X", problem.prior == "laplace"
    weight = "rep(1, ncol(y))" if problem.weight is None else "weight[k, ]"
    code = f"""
        t(sapply(seq_len(nrow(y)), function(k) as.vector(glmnet(
            {X}, {"cbind(1 - y[k, ], y[k, ])" if family == "binomial" else "y[k, ]"}, "{family}",
            weights = {weight}, alpha = {lasso:d}, lambda = scale^-{2 - lasso} / sum({weight}),
            thresh = setting, maxit = 1e7, intercept = FALSE, standardize = FALSE)$beta)))
    """
    return r_solver("glmnet", code, "thresh {}", settings=THRESHOLDS, sample=16)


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
    solvers = ["lbfgs", "newton-cholesky"]
    if problem.prior == "laplace":
        solvers = ["liblinear"] if family == "binomial" else []
    looped = partial(Solver, "sklearn", settings=(1e-3, 1e-4, 1e-5, 1e-6), loop=True, sample=8)
    return [
        glmnet(family, problem),
        *(looped(partial(_sklearn, family, name), f"{name}, tol {{}}") for name in solvers),
    ]
