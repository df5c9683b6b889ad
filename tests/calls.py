"""Hand cases to jaxmap, in ways that share compilations between tests."""

from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import BATCH, conditioned_case, random_case, stack
from reference import assert_right, assert_right_where_promised

import jaxmap as jm
from jaxmap._fit import Fitting
from jaxmap._solvers import cascade
from jaxmap._solvers.call import Call
from jaxmap._solvers.routes import SOLVE
from jaxmap._tuning.grids import spread_out

method = "auto"  # the `route` fixture changes this
# A prior and a shape for each of the kernels' solvers.
SOLVER_SHAPES = [("gaussian", 13, 5), ("gaussian", 5, 11), ("laplace", 13, 6)]


@contextmanager
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@contextmanager
def one_warning(category, match):
    """Exactly one, which points at the caller. Other kinds can come from anywhere, at any time."""
    with pytest.warns(category, match=match) as caught:
        yield
    places = [Path(warning.filename).parent for warning in caught if warning.category is category]
    assert places == [Path(__file__).parent]


def prior_of(kind, arrays):
    if kind == "gaussian":
        return jm.Gaussian(arrays["loc"], arrays["scale"])
    if kind in ("cov", "precision"):
        return jm.Gaussian(arrays["loc"], **{kind: arrays["matrix"]})
    if kind == "elastic":
        return jm.ElasticNet(arrays["loc"], arrays["scale"], arrays["gaussian_scale"])
    return jm.Laplace(arrays["loc"], arrays["scale"], positive=kind == "positive")


def fit_arrays(kind, arrays, fit_intercept=True, **options):
    """`jm.fit` as a function of a dict of arrays. Every such fit runs under strict promotion."""
    with strict_promotion():
        return jm.fit(
            arrays["X"],
            arrays["y"],
            prior_of(kind, arrays),
            noise_scale=arrays["noise_scale"],
            sample_weight=arrays.get("sample_weight"),
            fit_intercept=fit_intercept,
            **{"method": method} | options,
        )


def fit_case(case, dtype, **options):
    """The fit of a case rounded to `dtype`, with NumPy leaves."""
    fit = fit_arrays(case.kind, case.astype(dtype).arrays, case.fit_intercept, **options)
    assert fit.coef.dtype == fit.intercept.dtype == dtype
    return jax.tree.map(np.asarray, fit)


def first_turn(case, dtype, factors=None, solver=None, **options):
    """What the first solver of the cascade makes of a case, with no other to finish for it."""
    arrays = case.astype(dtype).arrays
    given = {name: arrays.get(name) for name in ("X", "y", "noise_scale", "sample_weight")}
    prior = prior_of(case.kind, arrays)
    call = Call.of(
        Fitting, prior=prior, fit_intercept=case.fit_intercept, **given, **options
    ).read()

    def run(call):
        task = SOLVE._replace(solvers=lambda *_: [solver]) if solver else SOLVE
        return cascade.run(task, call.options, spread_out(call.problem(), factors), turn=0)

    return jax.tree.map(np.asarray, jax.jit(run)(call))


def standard_batch(cases):
    """Repeat the cases to fill a batch of the standard size."""
    assert len(cases) <= BATCH
    return stack([cases[i % len(cases)] for i in range(BATCH)])


def fit_each(cases, dtype, **options):
    fit = fit_case(standard_batch(cases), dtype, **options)
    return jax.tree.map(lambda leaf: leaf[: len(cases)], fit)


def assert_fits_right(cases, dtype, **options):
    """Fit datasets of one shape, hold them to the accuracy promise, and return their fits."""
    fit = fit_each(cases, dtype, **options)
    assert_right(stack(cases), fit)
    return fit


def assert_every_rung_right(kind, n, p, dtype):
    """Give a kernel datasets of rising difficulty, one with absent rows, and an invalid one."""
    easy = random_case(kind, n=n, p=p)
    hard = [conditioned_case(kind, k, n=n, p=p).but(fit_intercept=True) for k in (1e3, 1e7)]
    cases = [easy, easy.with_entry("sample_weight", 1, 0).with_entry("X", 1, np.nan), *hard]
    with pytest.warns(jm.ConvergenceWarning, match="1 INVALID_INPUT"):
        fit = fit_case(stack([*cases, easy.with_entry("y", 0, np.nan)]), dtype, method="kernel")
    assert fit.status.tolist() == [0, 0, 0, 0, jm.Status.INVALID_INPUT]
    assert_right_where_promised(stack(cases), jax.tree.map(lambda leaf: leaf[:-1], fit))


def by_dtype(dtype, float32, float64):
    return float32 if dtype == np.float32 else float64
