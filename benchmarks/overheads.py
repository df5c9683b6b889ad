"""What transformations, bad datasets, an intercept and size cost."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import Lasso, Ridge

from benchmarks.contestants.ours import fit, prepare
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import Call, best_times
from benchmarks.workloads import WORKLOADS, Prior, Workload

BASES: dict[Prior, Workload] = {
    "gaussian": replace(WORKLOADS["gauss-small"], datasets=10_000),
    "laplace": replace(WORKLOADS["lasso-small"], datasets=10_000),
}
INVALID_EVERY = 1000
UNCENTRED = 100.0
# Nearly parallel columns: ridge needs its careful route, and a weak lasso many more steps.
STRAGGLER_CORRELATION = 0.9999
STRAGGLER_GAIN = 100  # larger data is a weaker prior


@dataclass(frozen=True)
class Figure:
    name: str
    value: float


def ratio(call: Call, baseline: Call) -> float:
    seconds, baseline_seconds = best_times(call, baseline, rounds=2)
    return seconds / baseline_seconds


def transformations(base: Workload) -> Iterator[Figure]:
    problem = base.generate().convert(jnp.asarray)
    data, broadcast = (problem.X, problem.y, problem.scale), prepare(problem)
    mapped = jax.jit(jax.vmap(partial(fit, base.prior), in_axes=(0, 0, None)))
    yield Figure("jit(vmap(single fit)) / broadcast", ratio(partial(mapped, *data), broadcast))

    def loss(X: jax.Array, y: jax.Array, scale: jax.Array) -> jax.Array:
        return jnp.sum(fit(base.prior, X, y, scale).coef ** 2)

    for name, argnums in {"y and the scale": (1, 2), "X, y and the scale": (0, 1, 2)}.items():
        gradient = partial(jax.jit(jax.grad(loss, argnums)), *data)
        yield Figure(f"gradient in {name} / fit", ratio(gradient, broadcast))


def bad_datasets(base: Workload) -> Iterator[Figure]:
    problem = base.generate()
    hard = replace(base, datasets=1, correlation=STRAGGLER_CORRELATION).generate()
    X, y, middle = problem.X.copy(), problem.y.copy(), base.datasets // 2
    X[middle], y[middle] = STRAGGLER_GAIN * hard.X[0], STRAGGLER_GAIN * hard.y[0]
    clean, straggling = prepare(problem), prepare(replace(problem, X=X, y=y))
    yield Figure(f"one straggler in {base.datasets:,} / none", ratio(straggling, clean))

    y = problem.y.copy()
    y[::INVALID_EVERY, 0] = np.nan
    invalid = prepare(replace(problem, y=y))
    yield Figure(f"one invalid dataset in {INVALID_EVERY:,} / none", ratio(invalid, clean))


def intercept(base: Workload) -> Iterator[Figure]:
    problem = base.generate().convert(jnp.asarray)
    data = (problem.X + UNCENTRED, problem.y + UNCENTRED, problem.scale)
    centring = partial(fit, base.prior, *data, fit_intercept=True)
    yield Figure("uncentred, with an intercept / neither", ratio(centring, prepare(problem)))


def jax_route(base: Workload) -> Iterator[Figure]:
    problem = base.generate().convert(jnp.asarray)
    in_jax = partial(fit, base.prior, problem.X, problem.y, problem.scale, method="jax")
    yield Figure('method="jax" / the default', ratio(in_jax, prepare(problem)))


def one_dataset(base: Workload) -> Iterator[Figure]:
    X, y, scale, _ = next(replace(base, datasets=1).generate().each())
    model = Ridge(scale**-2, fit_intercept=False)
    if base.prior == "laplace":
        model = Lasso(1 / (scale * base.n), fit_intercept=False)
    ours = partial(fit, base.prior, jnp.asarray(X), jnp.asarray(y), scale)
    yield Figure("one small dataset / scikit-learn", ratio(ours, partial(model.fit, X, y)))


def sizes(base: Workload) -> Iterator[Figure]:
    def relative_time(**changes: Any) -> float:
        return ratio(prepare(replace(base, **changes).generate()), baseline)

    baseline = prepare(base.generate())
    yield Figure("ten times the datasets", relative_time(datasets=10 * base.datasets))
    yield Figure("ten times the rows", relative_time(n=10 * base.n))
    for step in (-1, 1):
        datasets, n, p = base.datasets + 7 * step, base.n + step, base.p + step
        name = f"{datasets} × {n} × {p} / {base.datasets} × {base.n} × {base.p}"
        yield Figure(name, relative_time(datasets=datasets, n=n, p=p))


MEASURES = {
    measure.__name__: measure
    for measure in (transformations, bad_datasets, intercept, jax_route, one_dataset, sizes)
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--priors", nargs="+", choices=BASES, default=list(BASES))
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the invalid datasets are meant, and would warn on every call

    records, rows = [], []
    for prior in options.priors:
        base = BASES[prior].tiny() if options.tiny else BASES[prior]
        for figure in (f for name in options.measures for f in MEASURES[name](base)):
            records.append({"prior": prior, **asdict(figure)})
            rows.append([prior, figure.name, f"{figure.value:.2f}×"])
            print(*rows[-1], sep="; ", flush=True)
    table = markdown_table(["prior", "measure", "measured"], rows)
    save(options.output / "overheads", {"tiny": options.tiny, "figures": records}, table)


if __name__ == "__main__":
    main()
