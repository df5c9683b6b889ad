"""Fractions, group lassos and banded ridge, beside SciPy, skglm and himalaya."""

from functools import partial

import numpy as np
from scipy.optimize import lsq_linear, nnls
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

import jaxmap as jm
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, Verdict, matches, ours

TOLERANCE = 1e-2
# SciPy has no equality constraint for least squares, so a row of ones gets this weight.
HEAVY = 1e4


def fractions(tiny: bool) -> Job:
    count, rng, bands = 16 if tiny else 100_000, np.random.default_rng(0), np.linspace(0, 1, 200)
    bumps = np.exp(-(((bands[:, None] - np.linspace(0, 1, 12)) / 0.15) ** 2))
    X = bumps @ rng.uniform(0, 0.3, (12, 6))
    y = rng.dirichlet(np.full(6, 0.4), count) @ X.T + rng.normal(0, 0.02, (count, 200))
    heavy = {"X": lambda X: np.r_[X, np.full((1, 6), HEAVY)], "y": lambda y: np.append(y, HEAVY)}
    scipy = partial(Solver, "scipy", convert=heavy, loop=True)
    return Job(
        f"{count:,} × 200 × 6",
        each={"y": np.float32(y)},
        shared={"X": np.float32(X)},
        ours=ours(lambda X, y: jm.fit(X, y, jm.Bounded(FLAT, lower=0.0, total=1.0))),
        peers=[
            scipy(lambda X, y: lsq_linear(X, y, bounds=(0, 1), method="bvls").x, "lsq_linear"),
            scipy(lambda X, y: nnls(X, y)[0], "nnls"),
        ],
        check=matches(lambda k: nnls(heavy["X"](X), heavy["y"](y[k]))[0], TOLERANCE),
    )


def group_lassos(tiny: bool) -> Job:
    count, rng, strength = 4 if tiny else 4096, np.random.default_rng(0), 40.0
    X, groups = rng.standard_normal((count, 128, 64), np.float32), np.arange(64) // 4
    coef = rng.normal(size=(count, 64, 1)) * (groups < 3)[:, None]
    y = ((X @ coef)[..., 0] + rng.normal(size=(count, 128))).astype(np.float32)

    def skglm(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from skglm import GroupLasso

        return GroupLasso(4, strength / 128, fit_intercept=False).fit(X, y).coef_

    def proximal_gradient(k: int) -> np.ndarray:
        design, coef = X[k].astype(np.float64), np.zeros(64)
        step = np.linalg.norm(design, 2) ** -2
        for _ in range(1000):  # the Hessian's condition number is near 30, so this is plenty
            moved = (coef + step * (y[k] - design @ coef) @ design).reshape(-1, 4)
            sizes = np.linalg.norm(moved, axis=1, keepdims=True)
            coef = np.ravel(moved * np.maximum(1 - step * strength / sizes, 0))
        return coef

    return Job(
        f"{count:,} × 128 × 64",
        each={"X": X, "y": y},
        ours=ours(lambda X, y: jm.fit(X, y, jm.GroupLaplace(groups, scale=1 / strength))),
        peers=[Solver("skglm", skglm, needs="skglm", loop=True)],
        check=matches(proximal_gradient, TOLERANCE),
    )


def banded_ridge(tiny: bool) -> Job:
    count, n, p = (20, 400, 12) if tiny else (10_000, 1000, 300)
    rng, groups = np.random.default_rng(0), np.arange(p) * 3 // p
    Z = rng.normal(size=(2 * n, p)) + rng.normal(size=(2 * n, 10)) @ rng.normal(0, 0.3, (10, p))
    spreads = 10 ** rng.uniform(-2, -0.7, (count, 3)) * (rng.random((count, 3)) < 0.7)
    z = (rng.normal(size=(count, p)) * spreads[:, groups]) @ Z.T + rng.normal(size=(count, 2 * n))
    X, X_new, y, y_new = (a.astype(np.float32) for a in (Z[:n], Z[n:], z[:, :n], z[:, n:]))
    # With its default of one strength, himalaya would not tune that at all.
    alphas = np.geomspace(0.1, 1e6, 15)

    def himalaya(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from himalaya.ridge import GroupRidgeCV

        search = {"alphas": alphas, "n_targets_batch": 2000, "progress_bar": False}
        model = GroupRidgeCV(groups, solver_params=search, cv=KFold(5), random_state=0)
        return model.fit(X, y.T).coef_.T

    def held_out(coef: np.ndarray) -> float:
        return np.mean(1 - (y_new - coef @ X_new.T).var(1) / y_new.var(1))

    plain = held_out(RidgeCV(alphas, fit_intercept=False, alpha_per_target=True).fit(X, y.T).coef_)

    def check(coef: np.ndarray) -> Verdict:
        """The searches differ, so each need only predict about as well as ridge with one band."""
        score = held_out(coef)
        return Verdict(score > plain - 0.01, f"held-out R² {score:.4f}; one band gives {plain:.4f}")

    return Job(
        f"{count:,} × {n:,} × {p} in three groups",
        each={"y": y},
        shared={"X": X},
        ours=ours(lambda X, y: jm.tune(X, y, jm.Gaussian(), criterion="cv", groups=groups).fit),
        peers=[Solver("himalaya", himalaya, "GroupRidgeCV", needs="himalaya.ridge")],
        check=check,
    )


JOBS = {"fractions": fractions, "group-lasso": group_lassos, "banded-ridge": banded_ridge}
