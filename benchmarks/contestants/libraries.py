"""The CPU libraries: SPAMS, scikit-learn, celer, skglm and himalaya.

Coordinate descent runs in float64, since in float32 its duality gap stalls above the tolerance.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.contestants.entry import TOLERANCES, Entry
from benchmarks.timing import Call
from benchmarks.workloads import Problem

MOST_EPOCHS = 100_000
# With a penalty for each target, himalaya builds a p × n matrix for each target in a batch.
HIMALAYA_TARGETS = 256


def _spams(problem: Problem, dtype: str, *, cholesky: bool) -> Call:
    import spams

    lasso = partial(spams.lasso, lambda1=1 / problem.scale.item(), cholesky=cholesky)
    if problem.layout == "shared":
        X, y = np.asfortranarray(problem.X, dtype), np.asfortranarray(problem.y.T, dtype)
        return lambda: [lasso(y, X)]
    datasets = _fortran_datasets(problem, dtype)
    return lambda: [lasso(y[:, None], X, numThreads=1) for X, y in datasets]


def _densify(codes: list[Any]) -> np.ndarray:
    return np.concatenate([code.toarray().T for code in codes])


def _sklearn_ridge(problem: Problem, _: None) -> Call:
    from sklearn.linear_model import ridge_regression

    ridge = partial(ridge_regression, check_input=False)
    X, y, scale, _weight = problem.arrays
    match problem.layout:
        case "shared":
            return lambda: ridge(X, y.T, scale.item() ** -2, solver="cholesky")
        case "scaled":
            return lambda: ridge(X, y.T, scale[:, 0] ** -2, solver="svd")
        case "grouped":
            tasks = list(zip(X[:, 0], y.mT, strict=True))
            return lambda: [ridge(*task, scale.item() ** -2, solver="cholesky") for task in tasks]
    datasets = list(problem.each())
    return lambda: [
        ridge(X, y, s**-2, sample_weight=w, solver="cholesky") for X, y, s, w in datasets
    ]


def _sklearn_lasso(problem: Problem, tol: float) -> Call:
    """`lasso_path` at one penalty is `Lasso.fit` without the estimator's checks."""
    from sklearn.linear_model import lasso_path

    n, p = problem.X.shape[-2:]
    options = {"alphas": [_alpha(problem)], "tol": tol, "max_iter": MOST_EPOCHS}
    datasets = _fortran_datasets(problem, "float64")

    def call() -> list[np.ndarray]:
        codes, design = [], None
        gram: np.ndarray | bool = False
        for X, y in datasets:
            if X is not design and p <= n:
                design, gram = X, np.ascontiguousarray(X.T @ X)
            path = lasso_path(X, y, precompute=gram, Xy=y @ X, check_input=False, **options)
            codes.append(path[1][:, 0])
        return codes

    return call


def _lasso_estimator(module: str) -> Callable[[Problem, float], Call]:
    def prepare(problem: Problem, tol: float) -> Call:
        model = import_module(module).Lasso(alpha=_alpha(problem), tol=tol, fit_intercept=False)
        datasets = _fortran_datasets(problem, "float64")
        return lambda: [model.fit(X, y).coef_.copy() for X, y in datasets]

    return prepare


def _himalaya_ridge(problem: Problem, _: None) -> Call:
    from himalaya.ridge import solve_ridge_svd

    X, targets = problem.X, problem.y.T
    if problem.scale.ndim == 0:
        return lambda: solve_ridge_svd(X, targets, alpha=problem.scale.item() ** -2).T
    alpha = problem.scale[:, 0] ** -2
    return lambda: solve_ridge_svd(X, targets, alpha=alpha, n_targets_batch=HIMALAYA_TARGETS).T


def _himalaya_lasso(problem: Problem, tol: float) -> Call:
    from himalaya.lasso import solve_sparse_group_lasso

    options = {"l21_reg": 0.0, "l1_reg": _alpha(problem), "max_iter": 5000, "progress_bar": False}
    return lambda: solve_sparse_group_lasso(problem.X, problem.y.T, tol=tol, **options).T


def _alpha(problem: Problem) -> float:
    """The lasso penalty for libraries that average the squared error over the rows."""
    return 1 / (problem.scale.item() * problem.X.shape[-2])


def _fortran_datasets(problem: Problem, dtype: str) -> list[tuple[np.ndarray, np.ndarray]]:
    shared = np.array(problem.X, dtype, order="F") if problem.X.ndim == 2 else None
    return [
        (np.array(X, dtype, order="F") if shared is None else shared, np.array(y, dtype))
        for X, y, *_ in problem.each()
    ]


def _spams_entry(cholesky: bool, looped: bool) -> Entry:
    return Entry(
        "spams",
        "spams",
        "laplace",
        f"LARS {'in a loop' if looped else 'on all cores'}, cholesky={cholesky}, {{}}",
        partial(_spams, cholesky=cholesky),
        settings=("float32", "float64"),
        layouts=("separate",) if looped else ("shared",),
        collect=_densify,
        looped=looped,
    )


_descent = partial(Entry, prior="laplace", settings=TOLERANCES, looped=True, small_sample=True)
_sklearn = partial(Entry, "sklearn", "sklearn", "gaussian", prepare=_sklearn_ridge)
_himalaya = partial(Entry, "himalaya", "himalaya")

ENTRIES = (
    *(_spams_entry(cholesky, looped) for cholesky in (False, True) for looped in (False, True)),
    _sklearn(method="ridge, all targets at once", layouts=("shared", "scaled")),
    _sklearn(
        method="ridge in a loop", layouts=("separate", "masked", "one-y", "grouped"), looped=True
    ),
    _descent("sklearn", "sklearn", method="lasso in a loop, tol {}", prepare=_sklearn_lasso),
    *(
        _descent(name, name, method="Lasso in a loop, tol {}", prepare=_lasso_estimator(name))
        for name in ("celer", "skglm")
    ),
    _himalaya("gaussian", "SVD ridge", _himalaya_ridge, layouts=("shared", "scaled")),
    _himalaya(
        "laplace",
        "FISTA, tol {}",
        _himalaya_lasso,
        TOLERANCES[:14],
        layouts=("shared",),
        small_sample=True,
    ),
)
