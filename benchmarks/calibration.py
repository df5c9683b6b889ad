"""The null rates and the power of every test, beside the peers', on data drawn from its model."""

import warnings
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

import jaxmap as jm
from benchmarks.harness import r_solver
from benchmarks.records import command_line, markdown_table, save

FLAT = jm.Gaussian(scale=np.inf)
# The power is that at an effect of this many true standard errors, in a tenth as many datasets.
EFFECT = 3.0
# Peers that fit one dataset at a time get this share of them.
LOOPED = 40
FAMILY = 10

EDGER = """
    d <- estimateDisp(DGEList(y, lib.size = exp(offset) * 1e6), X)
    glmQLFTest(glmQLFit(d, X), coef = 1)$table$PValue
"""
LIMMA = "eBayes(lmFit(y, X), trend = TRUE)$p.value[, 1]"
LMER = """
    apply(y, 1, function(v) coef(summary(suppressMessages(lmer(v ~ 0 + X + (1 | groups)))))[1, ])
"""


class Case(NamedTuple):
    """A test of the first column of X. `draw` takes each dataset's effect, and returns y."""

    name: str
    X: np.ndarray
    draw: Callable[[np.ndarray], np.ndarray]
    ours: Callable[[np.ndarray, np.ndarray], Any]
    peer: tuple[str, Callable[[np.ndarray, np.ndarray], Any], bool] | None = None  # and if it loops


def design(kind: str, n: int, rng: np.random.Generator, others: int = 0) -> np.ndarray:
    """The column to test, some others, and ones."""
    t = np.arange(n)
    columns = {"trend": t / n, "blocks": t // max(n // 6, 3) % 2, "two groups": t % 2}
    first = rng.normal(size=n) if kind == "random" else columns[kind]
    return np.c_[first, rng.normal(size=(n, others)), np.ones(n)]


def gaussian(X: np.ndarray, cov: np.ndarray, rng: np.random.Generator) -> Callable:
    error, root = np.linalg.inv(X.T @ np.linalg.solve(cov, X))[0, 0] ** 0.5, np.linalg.cholesky(cov)
    return lambda effects: (
        np.outer(effects * error, X[:, 0]) + rng.normal(size=(len(effects), len(X))) @ root.T
    )


def wald(tested: int = 1, **model: Any) -> Callable:
    def test(X: np.ndarray, y: np.ndarray) -> Any:
        belief = jm.posterior(
            X, y, FLAT, sample_weight=~np.isnan(y) if np.isnan(y).any() else None, **model
        )
        return belief.f_test(np.eye(tested, X.shape[1])).p_value

    return test


def ratio(**model: Any) -> Callable:
    return lambda X, y: jm.ratio_test(X, y, FLAT, np.eye(1, X.shape[1]), **model).p_value


def in_r(package: str, code: str, **more: Any) -> Callable:
    return lambda X, y: r_solver(package, code).solve(X=X, y=y, **more).result


def nilearn(tested: int, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    from nilearn.glm import compute_contrast
    from nilearn.glm.first_level import run_glm

    fitted = run_glm(y.T, X, noise_model="ar1")
    return compute_contrast(*fitted, np.eye(tested, X.shape[1]), stat_type="F").p_value()


def rlm(X: np.ndarray, y: np.ndarray) -> list[float]:
    from statsmodels.api import RLM

    return [RLM(one, X).fit().pvalues[0] for one in y]


def with_gaps(draw: Callable, present: Callable) -> Callable:
    return lambda effects: np.where(present((y := draw(effects)).shape), y, np.nan)


def correlated_rows(rng: np.random.Generator) -> Iterator[Case]:
    def case(name: str, X: np.ndarray, rho: float, tested: int = 1, present: Any = None) -> Case:
        lags = np.abs(np.subtract.outer(*[np.arange(len(X))] * 2))
        draw, ours = gaussian(X, rho**lags, rng), wald(tested, autocorrelation="estimate")
        name = f"ρ = {rho}: {name}, {len(X)} rows"
        if present is None:
            return Case(name, X, draw, ours, ("nilearn", partial(nilearn, tested), False))
        return Case(name, X, with_gaps(draw, present), ours)

    for kind, n, rhos in [
        ("trend", 12, [0.6]),
        ("blocks", 12, [0.6]),
        ("trend", 30, [0, 0.6, 0.9]),
        ("blocks", 30, [0.6]),
        ("random", 30, [0, 0.9]),
        ("trend", 120, [0.9]),
    ]:
        yield from (case(kind, design(kind, n, rng), rho) for rho in rhos)
    t = np.arange(121)
    X = np.c_[
        np.eye(12)[t // 9 % 12][:, :8], np.cos(np.pi * np.outer(t + 0.5, np.arange(13)) / 121)
    ]
    yield case("F test of 8 blocks among 21 columns", X, 0.3, 8)
    X = design("trend", 120, rng)
    yield case("trend, every other row absent", X, 0.9, present=lambda _: np.arange(120) % 2 == 0)
    yield case("trend, 30% absent at random", X, 0.6, present=lambda shape: rng.random(shape) > 0.3)


def random_effects(rng: np.random.Generator) -> Iterator[Case]:
    layouts = {"12 × 4": np.arange(48) // 4, "6 × 2": np.arange(12) // 2}
    layouts["10 of 1 to 10"] = np.repeat(np.arange(10), np.arange(1, 11))
    for layout, kind, tau in [
        ("12 × 4", "between", 0),
        ("12 × 4", "between", 1),
        ("12 × 4", "within", 1),
        ("6 × 2", "between", 1),
        ("10 of 1 to 10", "between", 0.5),
    ]:
        groups, n = layouts[layout], len(layouts[layout])
        X = np.c_[(groups if kind == "between" else np.arange(n)) % 2, np.ones(n)]
        draw = gaussian(X, np.eye(n) + tau**2 * np.equal.outer(groups, groups), rng)
        ours, peer = (
            wald(random_effect=jm.RandomEffect(groups=groups)),
            in_r("lmerTest", f"({LMER})[5, ]", groups=groups),
        )
        yield Case(
            f"τ = {tau}: {kind} groups, {layout} rows", X, draw, ours, ("lmerTest", peer, True)
        )
        if (layout, kind, tau) == ("12 × 4", "between", 1):
            gappy = with_gaps(draw, lambda shape: rng.random(shape) > 0.3)
            yield Case("τ = 1: between groups, 12 × 4 rows, 30% absent", X, gappy, ours)
    markers = rng.normal(size=(60, 300)) + rng.normal(size=(4, 300)).repeat(15, 0) / 2
    kinship, X = markers @ markers.T / 300, np.c_[markers[:, 0], np.ones(60)]
    ours = wald(random_effect=jm.RandomEffect(cov=kinship))
    yield Case("τ = 1: kinship, 60 rows", X, gaussian(X, np.eye(60) + kinship, rng), ours)


def counts(rng: np.random.Generator) -> Iterator[Case]:
    def draw(X: np.ndarray, offset: np.ndarray, level: float, effects: np.ndarray) -> np.ndarray:
        base = np.exp(rng.normal(level, 1.2, len(effects)))
        alpha = (0.05 + 1 / base) * np.exp(rng.normal(0, 0.6, len(effects)))
        errors = np.sqrt((alpha + 1 / base) * np.linalg.inv(X.T @ X)[0, 0])
        means = base[:, None] * np.exp(np.outer(effects * errors, X[:, 0] - 0.5) + offset)
        return rng.poisson(rng.gamma(1 / alpha[:, None], alpha[:, None] * means)).astype(float)

    def pooled(test: Callable, offset: np.ndarray, X: np.ndarray, y: np.ndarray) -> Any:
        return test(likelihood=jm.pool_dispersion(X, y, offset), offset=offset)(X, y)

    for n, others, level in (6, 0, 4.5), (6, 0, 1.5), (12, 1, 4.5), (40, 1, 4.5):
        X, offset = design("two groups", n, rng, others), rng.normal(0, 0.3, n)
        name, drawn = f"counts near {np.exp(level):.0f}, {n} rows", partial(draw, X, offset, level)
        peer = "edgeR", in_r("edgeR", EDGER, offset=offset), False
        yield Case(f"{name}: `ratio_test`", X, drawn, partial(pooled, ratio, offset), peer)
        if n == 6:
            yield Case(f"{name}: Wald", X, drawn, partial(pooled, wald, offset))


def others(rng: np.random.Generator) -> Iterator[Case]:
    X = design("random", 12, rng, 2)
    yield Case("least squares, 12 rows", X, gaussian(X, np.eye(12), rng), wald())
    for n, more in (12, 2), (12, 4), (30, 2):
        X, peer = design("random", n, rng, more), ("RLM", rlm, True)
        name, draw = f"Huber, {n} × {more + 2}", gaussian(X, np.eye(n), rng)
        yield Case(name, X, draw, wald(likelihood=jm.Huber()), peer)
    yield Case(f"{name}: `ratio_test`", X, draw, ratio(likelihood=jm.Huber()))

    def linear(X: np.ndarray, variance: float, effects: np.ndarray) -> np.ndarray:
        return np.outer(effects * np.sqrt(variance * np.linalg.inv(X.T @ X)[0, 0]), X[:, 0])

    def ratings(X: np.ndarray, effects: np.ndarray) -> np.ndarray:
        return np.round((shift := linear(X, 0.5, effects)) + rng.normal(0.2, 0.6, shift.shape))

    def outcomes(X: np.ndarray, effects: np.ndarray) -> np.ndarray:
        return rng.binomial(1, expit(linear(X, 4, effects))).astype(float)

    def events(X: np.ndarray, cluster: int, effects: np.ndarray) -> np.ndarray:
        return cluster * rng.poisson(5 * np.exp(linear(X, 0.2, effects))).astype(float)

    def variances(X: np.ndarray, effects: np.ndarray) -> np.ndarray:
        level = rng.uniform(4, 12, (len(effects), 1))
        noise = np.exp(-level / 4) * np.sqrt(6 / rng.chisquare(6, level.shape))
        return level + noise * gaussian(X, np.eye(len(X)), rng)(effects)

    def moderated(X: np.ndarray, y: np.ndarray) -> Any:
        return wald(noise_scale=jm.pool_noise(jm.posterior(X, y, FLAT), y.mean(1)))(X, y)

    X = design("two groups", 30, rng)
    yield Case("Huber, ratings, 30 rows", X, partial(ratings, X), wald(likelihood=jm.Huber()))
    X = design("random", 30, rng)
    for name, test in ("Wald", wald), ("`ratio_test`", ratio):
        yield Case(
            f"logistic, 30 rows: {name}", X, partial(outcomes, X), test(likelihood=jm.Bernoulli())
        )
        yield Case(
            f"Poisson, 30 rows: {name}", X, partial(events, X, 1), test(likelihood=jm.Poisson())
        )
        quasi = test(likelihood=jm.Poisson(), noise_scale=jm.UnknownNoise())
        yield Case(f"quasi-Poisson, 30 rows: {name}", X, partial(events, X, 3), quasi)
    X, peer = design("two groups", 6, rng), ("limma", in_r("limma", LIMMA), False)
    yield Case("pooled noise with a trend, 6 rows", X, partial(variances, X), moderated, peer)


def sandwiches(rng: np.random.Generator) -> Iterator[Case]:
    for n in 12, 30, 120:
        X = design("random", n, rng, 1)
        draw = gaussian(X, np.diag(0.2 + X[:, 0] ** 2), rng)
        name, plain = f"HC3: noise grows with x, {n} rows", ("plain errors", wald(), False)
        yield Case(name, X, draw, wald(errors=jm.Sandwich()), plain)
    for count in 10, 40:
        groups = np.arange(5 * count) // 5
        X = np.c_[groups % 2, np.ones(len(groups))]
        draw = gaussian(X, np.eye(len(X)) + np.equal.outer(groups, groups), rng)
        yield Case(f"{count} clusters of 5 rows", X, draw, wald(errors=jm.Sandwich(groups)), plain)
    for n, lags in (60, 4), (500, 10):
        cov = 0.5 ** np.abs(np.subtract.outer(*[np.arange(n)] * 2))
        X = np.c_[np.linalg.cholesky(cov) @ rng.normal(size=n), np.ones(n)]
        name = f"Newey–West with {lags} lags: ρ = 0.5 in x and y, {n} rows"
        yield Case(name, X, gaussian(X, cov, rng), wald(errors=jm.Sandwich(lags=lags)), plain)


def permutations(rng: np.random.Generator) -> Iterator[Case]:
    def permuted(X: np.ndarray, y: np.ndarray) -> Any:
        key = jax.random.key(rng.integers(2**31))
        return jm.permutation_test(key, X, y, np.eye(X.shape[1])[0], draws=2000)

    def families(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each dataset's least p-value, in a family with null ones that are correlated."""
        others = rng.normal(size=(len(y), FAMILY - 1, len(X))) + rng.normal(
            size=(len(y), 1, len(X))
        )
        members = np.concatenate([y[:, None], np.float32(others + 3 * X[:, 1])], 1)
        tests, parts = jax.vmap(partial(permuted, X)), np.array_split(members, 20)
        return np.concatenate([tests(part).family_p_value.min(1) for part in parts])

    for n in 12, 30:
        X = design("random", n, rng, 2)
        X[:, 1] += 2 * X[:, 0]
        draw, name = gaussian(X, np.eye(n), rng), f"permutations: a confounded x, {n} rows"
        yield Case(name, X, draw, lambda X, y: permuted(X, y).p_value)
    yield Case(f"{name}, any in a family of {FAMILY}", X, draw, families)
    X = np.ones((20, 1))
    yield Case(
        "sign flips, 20 rows", X, gaussian(X, np.eye(20), rng), lambda X, y: permuted(X, y).p_value
    )


def cases(seed: int) -> Iterator[Case]:
    for family in correlated_rows, random_effects, counts, others, sandwiches, permutations:
        yield from family(np.random.default_rng(seed))


def rates(test: Callable, X: np.ndarray, y: np.ndarray, effects: np.ndarray) -> list[float]:
    """The null shares below 0.05 and 0.001, and the power at 0.05. NaN is no discovery."""
    with warnings.catch_warnings(action="ignore"):
        p = np.asarray(test(np.float32(X), np.float32(y)))
    return [
        np.mean(p[effects == 0] < 0.05),
        np.mean(p[effects == 0] < 1e-3),
        np.mean(p[effects != 0] < 0.05),
    ]


def effects_for(nulls: int) -> np.ndarray:
    return EFFECT * np.resize([0] * 10 + [1] + [0] * 10 + [-1], nulls * 11 // 10)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", default="*", help="only those whose names match")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    effects, rows = effects_for(200 if options.tiny else 20_000), []
    for case in (x for x in cases(options.seed) if fnmatchcase(x.name, options.cases)):
        y, peer, theirs = case.draw(effects), "", []
        ours = rates(case.ours, case.X, y, effects)
        if case.peer and not options.no_peers:
            some = slice(len(y) // (LOOPED if case.peer[2] else 1))
            try:
                peer, theirs = case.peer[0], rates(case.peer[1], case.X, y[some], effects[some])
            except ModuleNotFoundError as error:
                print(f"{error.name} is not installed")
        shown = (
            ", ".join(f"{100 * x:.{k}f}" for x, k in zip(found, (1, 2, 0), strict=False))
            for found in (ours, theirs)
        )
        rows.append([case.name, next(shown), peer, next(shown)])
        print(*rows[-1], sep=" | ", flush=True)
    table = markdown_table(["test", "jaxmap", "peer", "its rates"], rows)
    legend = "In percent: the nulls below 0.05, those below 0.001, and the power at 0.05."
    save(options.output / "calibration", {"seed": options.seed, "rows": rows}, table, legend)


if __name__ == "__main__":
    main()
