"""Searches for a prior's scale and a lasso path, beside glmnet, scikit-learn and NumPy."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from sklearn.linear_model import BayesianRidge, LassoCV, RidgeCV, lasso_path

import jaxmap as jm
from benchmarks.harness import Job, Solver, Verdict, coefficients, matches, ours, r_solver
from benchmarks.peers import glm
from benchmarks.peers.lasso import MOST_EPOCHS, by_columns
from benchmarks.scoring import meets_promise
from benchmarks.workloads import WORKLOADS, Problem, Workload

SHARED = WORKLOADS["gauss-shared"]
SEPARATE = Workload("laplace", "separate", 1000, 100, 20, correlation=0.5)
TRIALS = Workload("laplace", "separate", 64, 200, 50, correlation=0.5)
RIDGE_SCALES = np.geomspace(0.01, 10, 20)
LASSO_POINTS, FOLDS, PATH_POINTS = 30, 5, 50
# The references are searches too, in float64 at a tight tolerance, and so are slow.
SAMPLE = 8
CV_GLMNET = f"""
    folds <- rep(1:{FOLDS}, each = ncol(y) / {FOLDS})
    sapply(seq_len(nrow(y)), function(k) min(
        cv.glmnet(X[k, , ], y[k, ], lambda = alphas[k, ], foldid = folds, thresh = 1e-10,
                  family = "%s", intercept = FALSE, standardize = FALSE)$cvm))
"""


def _draw(workload: Workload, tiny: bool) -> tuple[str, np.ndarray, np.ndarray]:
    if tiny:
        workload = replace(workload, datasets=min(workload.datasets, 4), n=100, p=20)
    problem = workload.generate()
    return str(workload), problem.X, problem.y


def _score(tuned: jm.Tuned) -> np.ndarray:
    return np.where(tuned.converged, tuned.score, np.nan)


def leave_one_out(tiny: bool) -> Job:
    title, X, y = _draw(SHARED, tiny)

    def with_jaxmap(X: Array, y: Array) -> jm.Tuned:
        return jm.tune(X, y, jm.Gaussian(), criterion="loo", scales=RIDGE_SCALES, noise_scale=1.0)

    def sklearn(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        model = RidgeCV(RIDGE_SCALES**-2, fit_intercept=False, alpha_per_target=True)
        return -model.fit(X, y.T).best_score_

    return Job(
        title,
        each={"y": y},
        shared={"X": X},
        ours=ours(with_jaxmap, _score),
        peers=[
            Solver("sklearn", sklearn, "RidgeCV", convert={"y": np.asfortranarray}, sample=2500)
        ],
        check=matches(lambda k: sklearn(X.astype(float), y[k].astype(float)), sample=SAMPLE),
    )


def evidence(tiny: bool) -> Job:
    """An answer is the prior's scale, the noise and the coefficients."""
    title, X, y = _draw(SHARED, tiny)

    def read(tuned: Any) -> np.ndarray:
        return np.c_[tuned.prior.scale, tuned.noise_scale, coefficients(tuned.fit)]

    def sklearn(X: np.ndarray, y: np.ndarray, **options: float) -> np.ndarray:
        model = BayesianRidge(fit_intercept=False, **options).fit(X, y)
        return np.r_[model.lambda_**-0.5, model.alpha_**-0.5, model.coef_]

    def numpy(X: np.ndarray, y: np.ndarray, setting: int) -> np.ndarray:
        """MacKay's updates for all the datasets at once, after one decomposition of X."""
        left, values, right = np.linalg.svd(X, full_matrices=False)
        along, ridge = y @ left, np.ones((len(y), 1), X.dtype)
        outside = np.sum((y - along @ left.T) ** 2, 1, keepdims=True)
        for _ in range(setting):
            kept = values**2 / (values**2 + ridge)
            dof, coef = kept.sum(1, keepdims=True), kept * along / values
            misfit = outside + np.sum(((1 - kept) * along) ** 2, 1, keepdims=True)
            noise, prior = misfit / (len(X) - dof), np.sum(coef**2, 1, keepdims=True) / dof
            ridge = noise / prior
        return np.c_[prior**0.5, noise**0.5, coef @ right]

    return Job(
        title,
        each={"y": y},
        shared={"X": X},
        ours=ours(lambda X, y: jm.tune(X, y, jm.Gaussian()), read),
        peers=[Solver("numpy", numpy, "{} updates", settings=(2, 3, 4, 6, 10, 20))],
        check=matches(lambda k: sklearn(X.astype(float), y[k], tol=1e-10), 1e-4, sample=SAMPLE),
    )


def cross_validation(tiny: bool) -> Job:
    title, X, y = _draw(SEPARATE, tiny)
    n = y.shape[-1]
    largest = np.abs(np.einsum("bn,bnp->bp", y, X)).max(-1, keepdims=True) / n
    alphas = largest * np.geomspace(1, 1e-3, LASSO_POINTS, dtype=np.float32)

    def with_jaxmap(X: Array, y: Array, alphas: Array) -> jm.Tuned:
        scales = 1 / (alphas * (n - n // FOLDS))  # the penalty is alpha times the rows being fitted
        return jm.tune(X, y, jm.Laplace(), scales=scales, folds=FOLDS, noise_scale=1.0)

    def sklearn(X: np.ndarray, y: np.ndarray, alphas: np.ndarray, **options: float) -> float:
        model = LassoCV(
            alphas=alphas, cv=FOLDS, fit_intercept=False, max_iter=MOST_EPOCHS, **options
        )
        return model.fit(X, y).mse_path_.mean(1).min()

    def exact(k: int) -> float:
        return sklearn(X[k].astype(float), y[k].astype(float), alphas[k], tol=1e-10)

    return Job(
        title,
        each={"X": X, "y": y, "alphas": alphas},
        ours=ours(with_jaxmap, _score),
        peers=[
            Solver("sklearn", sklearn, "LassoCV", loop=True, sample=SAMPLE),
            r_solver("glmnet", CV_GLMNET % "gaussian", "cv.glmnet", sample=SAMPLE),
        ],
        check=matches(exact, sample=SAMPLE),
    )


def _outcomes(y: np.ndarray) -> np.ndarray:
    return np.asarray(np.random.default_rng(0).logistic(size=y.shape) < 2 * y / y.std(), "f4")


def logistic_cross_validation(tiny: bool) -> Job:
    title, X, y = _draw(TRIALS, tiny)
    y, n = _outcomes(y), y.shape[-1]
    largest = np.abs(np.einsum("bn,bnp->bp", y - 0.5, X)).max(-1, keepdims=True) / n
    alphas = largest * np.geomspace(1, 1e-2, LASSO_POINTS, dtype=np.float32)
    folds, fitted = np.arange(n) * FOLDS // n, n - n // FOLDS

    def with_jaxmap(X: Array, y: Array, alphas: Array) -> jm.Tuned:
        search: dict[str, Any] = {"scales": 1 / (alphas * fitted), "folds": folds}
        return jm.tune(X, y, jm.Laplace(), likelihood=jm.Bernoulli(), **search)

    def deviance(k: int, alpha: float, held: np.ndarray) -> float:
        coef = glm.minimiser("binomial", "laplace", X[k], y[k], 1 / (alpha * fitted), ~held)
        return 2 * np.mean(np.logaddexp(0, (1 - 2 * y[k, held]) * (X[k, held] @ coef)))

    def exact(k: int) -> float:
        return np.mean(
            [[deviance(k, a, folds == f) for a in alphas[k]] for f in range(FOLDS)], 0
        ).min()

    return Job(
        title,
        each={"X": X, "y": y, "alphas": alphas},
        ours=ours(with_jaxmap, _score),
        peers=[r_solver("glmnet", CV_GLMNET % "binomial", "cv.glmnet", sample=SAMPLE)],
        check=matches(exact, sample=2),
    )


def path(family: str, n: int, p: int, tiny: bool) -> Job:
    """The penalties fall to a hundredth of the least that keeps every coefficient at 0."""
    title, (X,), (y,) = _draw(Workload("laplace", "separate", 1, n, p, correlation=0.5), tiny)
    y, likelihood = (_outcomes(y), jm.Bernoulli()) if family == "binomial" else (y, None)
    largest = np.abs((y - 0.5 if likelihood else y) @ X).max()
    scales = np.geomspace(1, 100, PATH_POINTS, dtype=np.float32) / largest
    scored = [PATH_POINTS // 4, PATH_POINTS // 2, -1]
    if likelihood:
        right = matches(
            lambda k: glm.minimiser(family, "laplace", X, y, scales[scored[k]]), glm.TOLERANCE
        )
    else:
        right = meets_promise(
            Problem("laplace", "scaled", X, np.array([y] * 3), scales[scored, None])
        )

    def check(coef: np.ndarray) -> Verdict:
        whole = len(coef) == PATH_POINTS and np.isfinite(coef).all()
        return right(coef[scored]) if whole else Verdict(False, "some points have no answer")

    def sklearn(X: np.ndarray, y: np.ndarray, scales: np.ndarray, setting: float) -> np.ndarray:
        alphas = 1 / (len(y) * scales)
        return lasso_path(X, y, alphas=alphas, tol=setting, max_iter=MOST_EPOCHS)[1].T

    glmnet = f"""
        fit <- glmnet(X, y, "{family}", lambda = 1 / (length(y) * scales), thresh = setting,
                      maxit = 1e7, intercept = FALSE, standardize = FALSE)
        t(as.matrix(fit$beta))
    """
    tolerances = [float(f"1e-{exponent}") for exponent in range(2, 15)]
    descent = Solver(
        "sklearn", sklearn, "tol {}", convert=by_columns("float64"), settings=tolerances
    )
    in_r = r_solver("glmnet", glmnet, "thresh {}", settings=glm.THRESHOLDS)
    with_jaxmap = partial(jm.path, prior=jm.Laplace(), likelihood=likelihood)
    return Job(
        f"{PATH_POINTS} points, {title}",
        shared={"X": X, "y": y, "scales": scales},
        ours=ours(with_jaxmap, lambda path: coefficients(path.fit)),
        peers=[in_r] if likelihood else [in_r, descent],
        check=check,
    )


JOBS = {
    "tune-loo": leave_one_out,
    "tune-evidence": evidence,
    "tune-cv": cross_validation,
    "tune-logistic": logistic_cross_validation,
    "lasso-path": partial(path, "gaussian", 300, 3000),
    "lasso-path-square": partial(path, "gaussian", 1000, 1000),
    "logistic-path": partial(path, "binomial", 300, 3000),
    "logistic-path-small": partial(path, "binomial", 100, 1000),
    "logistic-path-square": partial(path, "binomial", 1000, 1000),
    "logistic-path-tall": partial(path, "binomial", 5000, 200),
}
