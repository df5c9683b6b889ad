"""From counts or repeated measures to p-values, beside edgeR and lmerTest."""

import numpy as np
from jax import Array

import jaxmap as jm
from benchmarks.calibration import EDGER, LMER
from benchmarks.fits import FLAT
from benchmarks.harness import Job, Verdict, matches, ours, r_solver
from benchmarks.reml import with_effect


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
    X = np.float32(np.c_[groups % 2, rng.normal(size=48), np.ones(48)])
    y = np.float32(rng.normal(size=(count, 12))[:, groups] + rng.normal(size=(count, 48)))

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


JOBS = {"counts": counts, "subjects": subjects}
