"""For each kind of test, awkward designs at random, with data from the test's own model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit

import jaxmap as jm

FLAT = jm.Gaussian(scale=np.inf)
Draw = Callable[[np.ndarray], np.ndarray]


class Case(NamedTuple):
    """One design. `draw` takes each dataset's effect and returns y; `test` gives y's p-values."""

    name: str
    rows: int
    is_plenty: bool
    draw: Draw
    test: Callable[[np.ndarray], Any]


class Design(NamedTuple):
    """X has the tested columns first, and ones last."""

    name: str
    X: np.ndarray
    tested: int

    def case(self, details: str, is_plenty: bool, draw: Draw, test: Callable) -> Case:
        name = f"{self.name}, {len(self.X)} rows" + f", {details}" * bool(details)
        return Case(name, len(self.X), is_plenty, draw, partial(test, self))

    def signal(self, cov: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The first column, times so many of the errors that this covariance gives its estimate."""
        error = np.linalg.inv(self.X.T @ np.linalg.solve(cov, self.X))[0, 0] ** 0.5
        return np.outer(effects * error, self.X[:, 0] - self.X[:, 0].mean())

    def gaussian(self, cov: np.ndarray, rng: Generator) -> Draw:
        root = np.linalg.cholesky(cov)
        return lambda x: self.signal(cov, x) + rng.normal(size=(len(x), len(cov))) @ root.T


def _design(rng: Generator, units: np.ndarray, is_plenty: bool, *more: str) -> Design:
    """Columns that are constant within each unit, such as a row or a cluster, and nuisances."""
    n, count = len(units), units.max() + 1
    few, many, t = rng.integers(2, 6), rng.integers(2, count // 4 + 1), np.linspace(-1, 1, count)
    many, share = min(many, 12), np.clip(rng.beta(1, 3), 2 / count, 0.5)
    kinds: dict[str, Any] = {
        "normal": rng.normal(size=count),
        "two arms": rng.permutation(count) % 2,
        "3 normal": rng.normal(size=(count, 3)),
    }
    if not is_plenty:
        levels = rng.permutation(
            np.r_[np.arange(2 * many + 2) // 2, rng.geometric(0.4, count) - 1][:count]
        )
        kinds = {
            f"{few} treated": rng.permutation(count) < few,
            f"{share:.0%} treated": rng.permutation(count) < share * count,
            "skewed": rng.lognormal(size=count),
            f"{many} normal": rng.normal(size=(count, many)),
            f"{many + 1} uneven arms": np.eye(many + 1)[np.minimum(levels, many), 1:],
        }
        in_time = {
            f"an event of {few}": np.roll(np.arange(count) < few, rng.integers(count - few)),
            "trend": t,
            "cubic": np.vander(t, 4)[:, 2::-1],
            "step": t > rng.uniform(-0.5, 0.5),
        }
        kinds |= in_time if "time" in more else {}
    name = str(rng.choice(list(kinds)))
    tested = np.c_[kinds[name]][units] * 1.0
    others = rng.normal(size=(n, rng.integers(3))) + rng.uniform(0, 1) * tested[:, :1]
    return Design(name, np.c_[tested, others, np.ones(n)].astype("f4"), tested.shape[1])


def _rows(rng: Generator, is_plenty: bool, *more: str) -> Design:
    n = 200 if is_plenty else rng.choice([12, 20, 30, 60, 200])
    return _design(rng, np.arange(n), is_plenty, *more)


def _clusters(rng: Generator, is_plenty: bool) -> tuple[Design, np.ndarray]:
    count, spread = (80, 0.3) if is_plenty else (rng.choice([12, 20, 40]), rng.choice([0, 0.5, 1]))
    shares = rng.lognormal(0, spread, count)
    labels = np.repeat(np.arange(count), 1 + rng.multinomial(4 * count, shares / shares.sum()))
    labels = labels if spread else np.arange(5 * count) // 5
    is_between = rng.random() < 0.75
    design = _design(rng, labels if is_between else np.arange(len(labels)), is_plenty)
    where, largest = "between" if is_between else "within", np.bincount(labels).max()
    return design._replace(name=f"{design.name} {where} {count} clusters of ≤ {largest}"), labels


def _noise_sizes(rng: Generator, design: Design, units: np.ndarray) -> tuple[str, np.ndarray]:
    """Noise that is twice as large in the units with the most say, in one of them, or in none."""
    say = np.bincount(units, np.linalg.pinv(design.X)[0] ** 2)
    kinds = {
        "equal noise": np.inf,
        "noisy leaders": say.mean() * 1.001,
        "a noisy leader": say.max(),
    }
    name = str(rng.choice(list(kinds)))
    return name, 1.0 + (say >= kinds[name])[units]


def wald(design: Design, y: np.ndarray, **model: Any) -> Any:
    belief = jm.posterior(design.X, y, FLAT, **model)
    return belief.f_test(np.eye(design.tested, design.X.shape[1])).p_value


def ratio(design: Design, y: np.ndarray, **model: Any) -> Any:
    contrasts = np.eye(design.tested, design.X.shape[1])
    return jm.ratio_test(design.X, y, FLAT, contrasts, **model).p_value


def plain(test: Callable, rng: Generator, is_plenty: bool) -> Case:
    design = _rows(rng, is_plenty)
    return design.case("", is_plenty, design.gaussian(np.eye(len(design.X)), rng), test)


def pooled_noise(rng: Generator, is_plenty: bool) -> Case:
    design = _rows(rng, is_plenty)

    def draw(effects: np.ndarray) -> np.ndarray:
        noise = np.sqrt(6 / rng.chisquare(6, (len(effects), 1)))
        return noise * design.gaussian(np.eye(len(design.X)), rng)(effects)

    def moderated(design: Design, y: np.ndarray) -> Any:
        return wald(design, y, noise_scale=jm.pool_noise(jm.posterior(design.X, y, FLAT)))

    return design.case("", is_plenty, draw, moderated)


def sandwich(in_time: bool, rng: Generator, is_plenty: bool) -> Case:
    design = _rows(rng, is_plenty, *["time"] * in_time)
    lags = int(rng.integers(1, 2 + len(design.X) ** 0.4)) * in_time
    name, sizes = _noise_sizes(rng, design, np.arange(len(design.X)))
    draw, test = (
        design.gaussian(np.diag(sizes**2), rng),
        partial(wald, errors=jm.Sandwich(lags=lags)),
    )
    return design.case(name + f", {lags} lags" * in_time, is_plenty, draw, test)


def clustered(rng: Generator, is_plenty: bool) -> Case:
    (design, labels), tau = _clusters(rng, is_plenty), rng.choice([0, 0.5, 1, 3])
    name, sizes = _noise_sizes(rng, design, labels)
    cov = (np.eye(len(labels)) + tau**2 * np.equal.outer(labels, labels)) * np.outer(sizes, sizes)
    test = partial(wald, errors=jm.Sandwich(labels))
    return design.case(f"τ = {tau}, {name}", is_plenty, design.gaussian(cov, rng), test)


def autocorrelated(rng: Generator, is_plenty: bool) -> Case:
    design, rho = _rows(rng, is_plenty, "time"), rng.choice([-0.5, 0, 0.3, 0.6, 0.9])
    times = np.arange(len(design.X))
    draw = design.gaussian(rho ** abs(times[:, None] - times), rng)
    return design.case(f"ρ = {rho}", is_plenty, draw, partial(wald, autocorrelation="estimate"))


def random_effect(is_kinship: bool, rng: Generator, is_plenty: bool) -> Case:
    (design, labels), tau = (
        _clusters(rng, is_plenty),
        rng.choice([0, 0.5, 1, 3, 3000 ** (not is_kinship)]),
    )
    cov, effect = np.equal.outer(labels, labels), jm.RandomEffect(groups=labels)
    if is_kinship:
        markers = rng.normal(size=(len(labels), 500)) + rng.normal(size=(len(labels), 500))[labels]
        effect = jm.RandomEffect(cov=(cov := markers @ markers.T / 1000))
    draw = design.gaussian(np.eye(len(labels)) + tau**2 * cov, rng)
    return design.case(f"τ = {tau}", is_plenty, draw, partial(wald, random_effect=effect))


def outcomes(rng: Generator, is_plenty: bool) -> Case:
    design, share = _rows(rng, is_plenty), 0.4 if is_plenty else rng.choice([0.03, 0.15, 0.5])
    cov = np.eye(len(design.X)) / (share * (1 - share))

    def draw(effects: np.ndarray) -> np.ndarray:
        return rng.binomial(1, expit(logit(share) + design.signal(cov, effects)))

    return design.case(
        f"{share:.0%} events", is_plenty, draw, partial(ratio, likelihood=jm.Bernoulli())
    )


def counts(kind: str, rng: Generator, is_plenty: bool) -> Case:
    design, mean = _rows(rng, is_plenty), 20 if is_plenty else rng.choice([0.1, 0.5, 3, 100])
    if kind == "pooled" and not is_plenty and rng.random() < 0.5:
        design = Design("two arms", np.c_[np.arange(6) % 2, np.ones(6)].astype("f4"), 1)
    n, unit = len(design.X), 3 if kind == "quasi" else 1
    offset, dispersion = rng.normal(0, 0.3, n).astype("f4"), 0.1 * (kind == "pooled")

    def draw(effects: np.ndarray) -> np.ndarray:
        signal = design.signal(np.eye(n) * (1 / mean + dispersion), effects)
        means = mean * np.exp(offset + signal.clip(-8, 8))
        if kind == "pooled":
            own = dispersion * rng.lognormal(0, 0.6, (len(effects), 1))
            means = rng.gamma(1 / own, own * means * rng.lognormal(0, 0.5, own.shape))
        return unit * rng.poisson(means)

    def test(design: Design, y: np.ndarray) -> Any:
        model: dict[str, Any] = {"likelihood": jm.Poisson(), "offset": offset}
        if kind == "pooled":
            model["likelihood"] = jm.pool_dispersion(design.X, y, offset)
        return ratio(design, y, noise_scale=jm.UnknownNoise() if kind == "quasi" else None, **model)

    return design.case(f"mean {mean}", is_plenty, draw, test)


def permuted(rng: Generator, is_plenty: bool) -> Case:
    design, kind = (
        _rows(rng, is_plenty),
        str(rng.choice(["plain", "blocks", "weighted blocks", "level"])),
    )
    (n, p), key = design.X.shape, jax.random.key(rng.integers(2**31))
    model: dict[str, Any] = {}
    cov, contrast = np.eye(n), np.eye(p)[0]
    if "blocks" in kind:
        labels, weights = np.arange(n) // 4, rng.lognormal(0, "weighted" in kind, n)
        X = design.X + np.c_[rng.normal(size=(n, p - 1))[labels], np.zeros(n)]
        design, cov = (
            design._replace(X=X.astype("f4")),
            np.diag(1 / weights) + 9 * np.equal.outer(labels, labels),
        )
        model = {"blocks": labels} | ({"sample_weight": weights} if "weighted" in kind else {})
    draw = design.gaussian(cov, rng)
    if kind == "level":
        contrast, slopes = design.X.mean(0), design.gaussian(cov, rng)
        draw = lambda x: slopes(np.full(len(x), 5.0)) + x[:, None] / n**0.5  # noqa: E731

    def test(design: Design, y: np.ndarray) -> Any:
        return jm.permutation_test(key, design.X, y, contrast, draws=3000, **model).p_value

    return design.case(kind, is_plenty, draw, test)


def decaying(rng: Generator, is_plenty: bool) -> Case:
    design = _rows(rng, is_plenty, "time")
    n, p = design.X.shape
    halflife = max(n * rng.choice([0.1, 0.3, 1]), 2.0 * p)

    def test(design: Design, y: np.ndarray) -> Any:
        import pandas as pd

        from jaxmap import tables

        table = pd.DataFrame(np.tile(design.X, (len(y), 1))).add_prefix("x")
        table = table.assign(y=y.ravel(), series=np.arange(y.size) // n)
        found = tables.posterior(table, "y", list(table)[:p], FLAT, by="series", halflife=halflife)
        return found["x0_p_value"][n - 1 :: n]

    return design.case(f"half-life {halflife:g}", is_plenty, design.gaussian(np.eye(n), rng), test)


FAMILIES: dict[str, Callable[[Generator, bool], Case]] = {
    "least squares": partial(plain, wald),
    "pooled noise": pooled_noise,
    "Huber": partial(plain, partial(wald, likelihood=jm.Huber())),
    "HC3": partial(sandwich, False),
    "clusters": clustered,
    "Newey–West": partial(sandwich, True),
    "estimated ρ": autocorrelated,
    "random intercept": partial(random_effect, False),
    "kinship": partial(random_effect, True),
    "logistic": outcomes,
    "Poisson": partial(counts, "Poisson"),
    "quasi-Poisson": partial(counts, "quasi"),
    "pooled counts": partial(counts, "pooled"),
    "permutations": permuted,
    "half-life": decaying,
}
