"""Time fractions, group lassos and banded ridge beside SciPy, skglm and himalaya."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.optimize import lsq_linear, nnls

import jaxmap as jm
from benchmarks.races import Race, Rival, loop, main

# SciPy has no equality constraint for least squares, so a row of ones gets this weight.
HEAVY = 1e4


def fractions(tiny: bool) -> Race:
    count, rng, bands = 50 if tiny else 100_000, np.random.default_rng(0), np.linspace(0, 1, 200)
    bumps = np.exp(-(((bands[:, None] - np.linspace(0, 1, 12)) / 0.15) ** 2))
    X = bumps @ rng.uniform(0, 0.3, (12, 6))
    y = rng.dirichlet(np.full(6, 0.4), count) @ X.T + rng.normal(0, 0.02, (count, 200))
    X_, y_ = jnp.asarray(X, jnp.float32), jnp.asarray(y, jnp.float32)
    prior = jm.Bounded(jm.Gaussian(scale=np.inf), lower=0.0, total=1.0)
    rows, sides = np.r_[X, np.full((1, 6), HEAVY)], np.c_[y, np.full(count, HEAVY)]
    bounded = partial(lsq_linear, rows, bounds=(0, 1), method="bvls")
    return Race(
        f"fractions, {count:,} × 200 × 6",
        lambda: jm.fit(X_, y_, prior).coef,
        [
            loop("SciPy lsq_linear", lambda k: bounded(sides[k]).x, 1000, count),
            loop("SciPy nnls", lambda k: nnls(rows, sides[k])[0], 5000, count),
        ],
    )


def group_lassos(tiny: bool) -> Race:
    from skglm import GroupLasso

    count, rng, strength = 8 if tiny else 4096, np.random.default_rng(0), 40.0
    X, groups = rng.standard_normal((count, 128, 64), np.float32), np.arange(64) // 4
    coef = rng.normal(size=(count, 64, 1)) * (groups < 3)[:, None]
    y = ((X @ coef)[..., 0] + rng.normal(size=(count, 128))).astype(np.float32)
    X_, y_, prior = jnp.asarray(X), jnp.asarray(y), jm.GroupLaplace(groups, scale=1 / strength)
    model = GroupLasso(4, strength / 128, fit_intercept=False)
    return Race(
        f"group lasso, {count:,} × 128 × 64",
        lambda: jm.fit(X_, y_, prior).coef,
        [loop("skglm", lambda k: model.fit(X[k], y[k]).coef_, 256, count)],
    )


def banded_ridge(tiny: bool) -> Race:
    from himalaya.ridge import GroupRidgeCV
    from sklearn.model_selection import KFold

    count, n, p = (20, 100, 12) if tiny else (10_000, 1000, 300)
    rng, groups = np.random.default_rng(0), np.arange(p) * 3 // p
    Z = rng.normal(size=(2 * n, p)) + rng.normal(size=(2 * n, 10)) @ rng.normal(0, 0.3, (10, p))
    spreads = 10 ** rng.uniform(-2, -0.7, (count, 3)) * (rng.random((count, 3)) < 0.7)
    z = (rng.normal(size=(count, p)) * spreads[:, groups]) @ Z.T + rng.normal(size=(count, 2 * n))
    X, X_new, y, y_new = (a.astype(np.float32) for a in (Z[:n], Z[n:], z[:, :n], z[:, n:]))
    X_, y_ = jnp.asarray(X), jnp.asarray(y)
    # With its default of one strength, himalaya would not tune that at all.
    search = {"alphas": np.geomspace(0.1, 1e6, 15), "n_targets_batch": 2000, "progress_bar": False}
    model = GroupRidgeCV(groups, solver_params=search, cv=KFold(5), random_state=0)
    return Race(
        f"banded ridge, {count:,} × {n:,} × {p}",
        lambda: jm.tune(X_, y_, jm.Gaussian(), criterion="cv", groups=groups).fit.coef,
        [Rival("himalaya", lambda: model.fit(X, y.T).coef_.T)],
        merit=(
            "held-out R²",
            lambda coef: np.mean(1 - (y_new - coef @ X_new.T).var(1) / y_new.var(1)),
        ),
    )


if __name__ == "__main__":
    main("constraints", __doc__, fractions, group_lassos, banded_ridge)
