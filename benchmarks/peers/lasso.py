"""The lasso in SPAMS, JAX, jaxopt, scikit-learn, celer, skglm and himalaya.

Coordinate descent runs in float64, since in float32 its duality gap stalls above the tolerance.
"""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.linear_model import lasso_path

from benchmarks.harness import Solver
from benchmarks.peers.jax_programs import batched, jaxopt_lasso, textbook_fista
from benchmarks.peers.ridge import TOLERANCES
from benchmarks.workloads import Problem

STEP_COUNTS = tuple(round(10 * 1.4**rung) for rung in range(22))
MOST_EPOCHS = 100_000


def by_columns(dtype: str) -> dict[str, Any]:
    """The conversions that put X, and y's transpose, in Fortran's order."""
    return {
        "X": partial(np.array, dtype=dtype, order="F"),
        "y": partial(np.array, dtype=dtype, order="C"),
    }


def _alpha(X: np.ndarray, scale: np.ndarray) -> float:
    """The penalty for libraries that average the squared error over the rows."""
    return 1 / (scale.item() * len(X))


def _spams(dtype: str, cholesky: bool, loop: bool) -> Solver:
    def solve(X: np.ndarray, y: np.ndarray, scale: np.ndarray) -> Any:
        import spams

        targets, threads = (y[:, None], 1) if loop else (y.T, -1)
        return spams.lasso(
            targets, X, lambda1=1 / scale.item(), cholesky=cholesky, numThreads=threads
        )

    return Solver(
        "spams",
        solve,
        f"LARS {'in a loop' if loop else 'on all cores'}, cholesky={cholesky}, {dtype}",
        needs="spams",
        convert=by_columns(dtype),
        read=lambda codes: codes.toarray()[:, 0] if loop else codes.toarray().T,
        loop=loop,
        sample=256,
    )


def _sklearn(gram: Any, X: np.ndarray, y: np.ndarray, scale: np.ndarray, setting: float) -> Any:
    """`lasso_path` at one penalty is `Lasso.fit` without the estimator's checks."""
    if gram is None:
        gram = np.ascontiguousarray(X.T @ X) if X.shape[1] <= len(X) else False
    options = {"alphas": [_alpha(X, scale)], "tol": setting, "max_iter": MOST_EPOCHS}
    return lasso_path(X, y, precompute=gram, Xy=y @ X, check_input=False, **options)[1][:, 0]


def _estimator(name: str, X: np.ndarray, y: np.ndarray, scale: np.ndarray, setting: float) -> Any:
    model = import_module(name).Lasso(alpha=_alpha(X, scale), tol=setting, fit_intercept=False)
    return model.fit(X, y).coef_


def _himalaya(X: np.ndarray, y: np.ndarray, scale: np.ndarray, setting: float) -> np.ndarray:
    from himalaya.lasso import solve_sparse_group_lasso

    options = {"l21_reg": 0.0, "l1_reg": _alpha(X, scale), "max_iter": 5000, "progress_bar": False}
    return solve_sparse_group_lasso(X, y.T, tol=setting, **options).T


def lasso_peers(problem: Problem) -> list[Solver]:
    """The peers that matter most come first, in case time runs out."""
    one_X, (n, p) = problem.layout == "shared", problem.X.shape[-2:]
    # A shared Gram matrix costs nothing beside the loop, so it is made here.
    gram = np.matmul(problem.X.T, problem.X, dtype=np.float64) if one_X and p <= n else None
    descent = partial(
        Solver,
        method="in a loop, tol {}",
        convert=by_columns("float64"),
        settings=TOLERANCES,
        loop=True,
    )
    himalaya = Solver(
        "himalaya",
        _himalaya,
        "FISTA, tol {}",
        needs="himalaya.lasso",
        settings=TOLERANCES[:14],
        sample=32,
    )
    return [
        *(_spams(d, c, not one_X) for d in ("float32", "float64") for c in (False, True)),
        Solver(
            "jax",
            partial(batched, textbook_fista),
            "vmapped FISTA, {} steps",
            settings=STEP_COUNTS,
            sample=256,
            on_device=True,
        ),
        descent("sklearn", partial(_sklearn, gram)),
        *(descent(name, partial(_estimator, name), needs=name) for name in ("celer", "skglm")),
        Solver(
            "jaxopt",
            partial(batched, jaxopt_lasso),
            "vmapped ProximalGradient, tol {}",
            needs="jaxopt",
            settings=(10.0, 3.0, 1.0, *TOLERANCES[:10]),  # it has the units of the gradient
            sample=32,
            on_device=True,
        ),
        *([himalaya] if one_X else []),
    ]
