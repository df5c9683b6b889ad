"""What transformations, bad datasets, an intercept and size cost, over a plain fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import Lasso, Ridge

from benchmarks.fits import fit, fit_job, flags_one_in, gradient_job
from benchmarks.harness import Job, Solver, ours
from benchmarks.scoring import meets_promise
from benchmarks.workloads import WORKLOADS, Workload

BASES = {
    "gaussian": replace(WORKLOADS["gauss-small"], datasets=10_000),
    "laplace": replace(WORKLOADS["lasso-small"], datasets=10_000),
}
INVALID_EVERY = 1000
UNCENTRED = 100.0
# Nearly parallel columns: ridge needs its careful route, and a weak lasso many more steps.
STRAGGLER_CORRELATION = 0.9999
STRAGGLER_GAIN = 100  # larger data is a weaker prior


def vmapped(base: Workload) -> Job:
    single = jax.vmap(partial(fit, base.prior), in_axes=(0, 0, None))
    program = jax.jit(lambda X, y, scale: single(X, y, scale))
    return fit_job("jit(vmap(single fit))", base.generate(), ours=ours(program))


def gradient(in_X: bool, base: Workload) -> Job:
    return gradient_job(f"in {'X, ' * in_X}y and the scale", base.generate(), in_X)


def straggler(base: Workload) -> Job:
    problem, middle = base.generate(), base.datasets // 2
    hard = replace(base, datasets=1, correlation=STRAGGLER_CORRELATION).generate()
    problem.X[middle], problem.y[middle] = STRAGGLER_GAIN * hard.X[0], STRAGGLER_GAIN * hard.y[0]
    return fit_job(f"one in {base.datasets:,}", problem)


def invalid(base: Workload) -> Job:
    problem = base.generate()
    problem.y[::INVALID_EVERY, 0] = np.nan
    return fit_job(f"one in {INVALID_EVERY:,}", problem, check=flags_one_in(INVALID_EVERY, problem))


def intercept(base: Workload) -> Job:
    problem = base.generate()
    problem = replace(problem, X=problem.X + UNCENTRED, y=problem.y + UNCENTRED)
    X, y = (array - array.mean(1, np.float64, keepdims=True) for array in problem.arrays[:2])
    solver = ours(partial(fit, base.prior, fit_intercept=True))
    check = meets_promise(replace(problem, X=X, y=y))
    return fit_job("on uncentred data", problem, ours=solver, check=check)


def jax_route(base: Workload) -> Job:
    solver = ours(partial(fit, base.prior, method="jax"))
    return fit_job('method="jax"', base.generate(), ours=solver)


def one_dataset(base: Workload) -> Job:
    problem = replace(base, datasets=1).generate()
    model = Ridge(problem.scale.item() ** -2, fit_intercept=False)
    if base.prior == "laplace":
        model = Lasso(1 / (problem.scale.item() * base.n), fit_intercept=False)
    sklearn = Solver("sklearn", lambda X, y, scale: model.fit(X, y).coef_, loop=True)
    return fit_job(f"{base.n} × {base.p}", problem, peers=[sklearn])


def resized(change: Callable[[int, int, int], tuple[int, int, int]], base: Workload) -> Job:
    datasets, n, p = change(base.datasets, base.n, base.p)
    workload = replace(base, datasets=datasets, n=n, p=p)
    return fit_job(str(workload), workload.generate())


def over_a_plain_fit(variant: Callable[[Workload], Job], base: Workload, tiny: bool) -> Job:
    base = base.sized(tiny)
    job, arrays = variant(base), base.generate().convert(jnp.asarray).arrays
    plain = Solver("jaxmap", lambda **_: fit(base.prior, *arrays), f"{base}", baseline=True)
    return replace(job, peers=job.peers or [plain])


VARIANTS: dict[str, Callable[[Workload], Job]] = {
    "vmap": vmapped,
    "gradient": partial(gradient, False),
    "gradient-in-X": partial(gradient, True),
    "straggler": straggler,
    "invalid": invalid,
    "intercept": intercept,
    "jax-route": jax_route,
    "one-dataset": one_dataset,
    "more-datasets": partial(resized, lambda datasets, n, p: (10 * datasets, n, p)),
    "more-rows": partial(resized, lambda datasets, n, p: (datasets, 10 * n, p)),
    "just-smaller": partial(resized, lambda datasets, n, p: (datasets - 7, n - 1, p - 1)),
    "just-larger": partial(resized, lambda datasets, n, p: (datasets + 7, n + 1, p + 1)),
}
JOBS = {
    f"{prior}-{name}": partial(over_a_plain_fit, variant, base)
    for prior, base in BASES.items()
    for name, variant in VARIANTS.items()
}
