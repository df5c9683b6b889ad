"""Hand cases to jaxmap, in ways that share compilations between tests."""

from contextlib import contextmanager

import jax
import numpy as np
from cases import BATCH, stack
from reference import assert_right

import jaxmap as jm


@contextmanager
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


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
            **options,
        )


def fit_case(case, dtype, **options):
    """The fit of a case rounded to `dtype`, with NumPy leaves."""
    fit = fit_arrays(case.kind, case.astype(dtype).arrays, case.fit_intercept, **options)
    assert fit.coef.dtype == fit.intercept.dtype == dtype
    return jax.tree.map(np.asarray, fit)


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


def by_dtype(dtype, float32, float64):
    return float32 if dtype == np.float32 else float64
