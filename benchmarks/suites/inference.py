"""P-values for counts, repeated measures and permutations, beside edgeR, lmerTest and nilearn."""

from functools import partial
from typing import Any

import jax
import numpy as np
import statsmodels.api as sm
from jax import Array

import jaxmap as jm
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Solver, Verdict, matches, ours, r_solver
from benchmarks.reml import with_effect

EDGER = """
    d <- estimateDisp(DGEList(y, lib.size = exp(offset) * 1e6), X)
    glmQLFTest(glmQLFit(d, X), coef = 1)$table$PValue
"""
LMER = """
    apply(y, 1, function(v) coef(summary(suppressMessages(lmer(v ~ 0 + X + (1 | groups)))))[1, ])
"""


def counts(tiny: bool) -> Job:
    """A tenth of the genes respond. An answer is right if it finds them, and few others."""
    count, rng = 500 if tiny else 20_000, np.random.default_rng(0)
    X = np.c_[np.arange(12) % 2, rng.normal(size=12), np.ones(12)]
    coef, responds = rng.normal([0, 0, 5], [0, 0.2, 1.2], (count, 3)), np.arange(count) % 10 == 0
    coef[responds, 0] = rng.choice([-1.5, 1.5], responds.sum())
    offset, alpha = rng.normal(0, 0.3, 12), 0.1 * np.exp(rng.normal(0, 0.6, (count, 1)))
    y = rng.poisson(rng.gamma(1 / alpha, alpha * np.exp(coef @ X.T + offset)))

    def with_jaxmap(X: Array, y: Array, offset: Array) -> Array:
        likelihood = jm.pool_dispersion(X, y, offset)
        return jm.ratio_test(X, y, FLAT, [1, 0, 0], likelihood=likelihood, offset=offset).p_value

    def check(p: np.ndarray) -> Verdict:
        false, found = np.mean(p[~responds] < 0.05), np.mean(p[responds] < 0.05)
        right = 0.02 < false < 0.08 and found > 0.9
        return Verdict(bool(right), f"{false:.1%} of nulls and {found:.1%} of effects below 0.05")

    return Job(
        f"dispersions and tests, {count:,} × 12 × 3",
        each={"y": np.float32(y)},
        shared={"X": np.float32(X), "offset": np.float32(offset)},
        ours=ours(with_jaxmap, np.asarray),
        peers=[r_solver("edgeR", EDGER, "glmQLFTest")],
        check=check,
    )


def subjects(tiny: bool) -> Job:
    """Twelve subjects have four rows each, and the effect is between them."""
    count, rng, groups = 16 if tiny else 20_000, np.random.default_rng(0), np.arange(48) // 4
    X = np.asarray(np.c_[groups % 2, rng.normal(size=48), np.ones(48)], "f4")
    y = np.asarray(rng.normal(size=(count, 12))[:, groups] + rng.normal(size=(count, 48)), "f4")

    def with_jaxmap(X: Array, y: Array, groups: Array) -> tuple[Array, Array]:
        effect = jm.RandomEffect(groups=groups)
        test = jm.posterior(X, y, FLAT, random_effect=effect).t_test([1, 0, 0])
        return test.statistic, test.p_value

    def statistic(k: int) -> float:
        found = with_effect(X, y[k], np.ones(48), np.equal.outer(groups, groups))
        return found.coef[0] / found.cov[0, 0] ** 0.5

    return Job(
        f"a random intercept, {count:,} × 48 × 3",
        each={"y": y},
        shared={"X": X, "groups": np.int32(groups)},
        ours=ours(with_jaxmap, lambda found: np.asarray(found[0])),
        peers=[r_solver("lmerTest", f"({LMER})[4, ]", "lmer", sample=16)],
        check=matches(statistic, floor=1, sample=16),
    )


def kinship(tiny: bool) -> Job:
    """One trait and one kinship matrix, with a model for each marker."""
    (count, n), rng = (16, 60) if tiny else (10_000, 1400), np.random.default_rng(0)
    markers = rng.binomial(2, rng.uniform(0.1, 0.9, (count, 40))[:, np.arange(n) % 40]).astype("f4")
    centred = markers - markers.mean(1, float, keepdims=True)
    cov = centred.T @ centred / count
    y = (rng.normal(size=count) @ centred / count**0.5 + rng.normal(size=n)).astype("f4")

    def with_jaxmap(X: Array, y: Array, cov: Array) -> tuple[Array, Array]:
        effect = jm.RandomEffect(cov=cov)
        test = jm.posterior(X, y, FLAT, fit_intercept=True, random_effect=effect).t_test([1])
        return test.statistic, test.p_value

    def statistic(k: int) -> float:
        found = with_effect(np.c_[markers[k], np.ones(n)], y, np.ones(n), cov)
        return found.coef[0] / found.cov[0, 0] ** 0.5

    return Job(
        f"a kinship scan, {count:,} × {n:,} × 2",
        each={"X": markers[..., None]},
        shared={"y": y, "cov": cov.astype("f4")},
        ours=ours(with_jaxmap, lambda found: np.asarray(found[0])),
        peers=[],
        check=matches(statistic, floor=1, sample=2),
    )


def permutations(tiny: bool) -> Job:
    """An answer is right if NumPy's own draws give the same family-wise p-values, nearly."""
    count, draws, rng = 64 if tiny else 20_000, 1000, np.random.default_rng(0)
    X, y = rng.standard_normal((100, 5), np.float32), rng.standard_normal((count, 100), np.float32)
    y += (
        np.linspace(0, 0.6, count, dtype="f4")[:, None]
        * (np.arange(count) % 7 == 0)[:, None]
        * X[:, 0]
    )

    def with_jaxmap(X: Array, y: Array) -> Array:
        key, contrast = jax.random.key(0), np.eye(5)[0]
        return jm.permutation_test(
            key, X, y, contrast, draws=draws, fit_intercept=True
        ).family_p_value

    def nilearn(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from nilearn.mass_univariate import permuted_ols

        found = permuted_ols(X[:, :1], y.T, X[:, 1:], n_perm=draws, random_state=0, verbose=0)
        return 10 ** -found["logp_max_t"][0]

    basis = np.linalg.qr(np.c_[np.ones(100), X[:, ::-1]])[0]
    rest = y - y @ basis[:, :-1] @ basis[:, :-1].T

    def squares(order: np.ndarray) -> np.ndarray:
        parts = (rest @ basis[order]) ** 2
        return parts[:, -1] / (np.einsum("bn,bn->b", rest, rest) - parts.sum(1))

    largest = np.sort([squares(rng.permutation(100)).max() for _ in range(draws)])
    expected: Any = 1 - np.searchsorted(largest, squares(np.arange(100))) / draws

    def check(p: np.ndarray) -> Verdict:
        distance = np.abs(p - expected[: len(p)]).max()
        # Two samples of one distribution are further apart once in a thousand (Smirnov).
        return Verdict(bool(distance < 1.95 * np.sqrt(2 / draws)), f"within {distance:.3f}")

    return Job(
        f"{draws:,} permutations of {count:,} × 100 × 6",
        each={"y": y},
        shared={"X": X},
        ours=ours(with_jaxmap, np.asarray),
        peers=[Solver("nilearn", nilearn, "permuted_ols", needs="nilearn.mass_univariate")],
        check=check,
    )


def sandwich(lags: int, tiny: bool) -> Job:
    count, rng = 16 if tiny else 20_000, np.random.default_rng(0)
    X, y = rng.standard_normal((250, 4), np.float32), rng.standard_normal((count, 250), np.float32)
    kind: dict[str, Any] = {"cov_type": "HC3"}
    if lags:
        kind = {"cov_type": "HAC", "cov_kwds": {"maxlags": lags, "use_correction": True}}

    def errors(kind: jm.Sandwich | None, X: Array, y: Array) -> Array:
        return jm.posterior(X, y, FLAT, fit_intercept=True, errors=kind).t_test().std

    def exact(k: int) -> np.ndarray:
        return sm.OLS(y[k].astype(float), np.c_[X, np.ones(250)]).fit(**kind).bse[:-1]

    plain = Solver("jaxmap", partial(errors, None), "plain errors", on_device=True, baseline=True)
    return Job(
        f"{kind['cov_type']} errors, {count:,} × 250 × 5",
        each={"y": y},
        shared={"X": X},
        ours=ours(partial(errors, jm.Sandwich(lags=lags)), np.asarray),
        peers=[plain],
        check=matches(exact),
    )


JOBS = {
    "counts": counts,
    "subjects": subjects,
    "kinship": kinship,
    "permutations": permutations,
    "sandwich": partial(sandwich, 0),
    "newey-west": partial(sandwich, 5),
}
