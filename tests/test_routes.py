"""Which route a call takes: by its method, by the platform being lowered for, and on export."""

from functools import partial

import jax
import numpy as np
import pytest
from calls import first_turn, fit_arrays, fit_case
from cases import broadcast_case, random_batch, random_case
from reference import assert_honest, assert_right

import jaxmap as jm
from jaxmap._kernels import library
from jaxmap._model.status import UNFINISHED

needs_kernels = pytest.mark.skipif(not library.library(), reason="the kernels are not built")
ARRAYS = random_batch("laplace").astype(np.float32).arrays


def lowered(function, platform="cpu"):
    return jax.jit(function).trace(ARRAYS).lower(lowering_platforms=(platform,)).as_text()


def path_of(arrays):
    return jm.path(arrays["X"], arrays["y"], jm.Laplace(), [0.1, 1.0]).fit.coef


def summed(kind, arrays):
    return fit_arrays(kind, arrays).coef.sum()


@needs_kernels
@pytest.mark.parametrize(
    "function",
    [
        partial(fit_arrays, "gaussian"),
        partial(fit_arrays, "laplace"),
        jax.vmap(partial(fit_arrays, "positive")),
        jax.grad(partial(summed, "gaussian")),
        path_of,
        jax.grad(lambda arrays: path_of(arrays).sum()),
    ],
    ids=["ridge", "lasso", "vmap", "grad", "path", "grad of a path"],
)
def test_a_cpu_compiles_the_kernels_and_no_fallback(function):
    text = lowered(function)
    assert "jaxmap_cpu" in text
    assert "lapack" not in text and "stablehlo.rsqrt" not in text  # JAX factorises nothing


@pytest.mark.parametrize(("platform", "method"), [("cpu", "jax"), ("tpu", "auto")])
def test_the_jax_route_calls_no_kernel(platform, method):
    assert "@jaxmap" not in lowered(partial(fit_arrays, "laplace", method=method), platform)


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_an_export_at_default_settings_takes_the_jax_route(kind):
    case = random_batch(kind).astype(np.float32)
    function = jax.jit(lambda arrays: tuple(vars(fit_arrays(kind, arrays)).values()))
    function(case.arrays)  # what this leaves in JAX's caches must not reach the export
    exported = jax.export.export(function, platforms=("cpu", "tpu"))(case.arrays)
    assert "@jaxmap" not in exported.mlir_module()
    assert_right(case, jm.Fit(*exported.call(case.arrays)))


@pytest.mark.slow
def test_a_gradient_can_be_exported():
    gradient = jax.jit(jax.grad(partial(summed, "laplace")))
    exported = jax.export.export(gradient)(ARRAYS)
    for name, found in exported.call(ARRAYS).items():
        np.testing.assert_allclose(found, gradient(ARRAYS)[name], rtol=1e-3, atol=1e-4)


@needs_kernels
def test_asking_for_kernels_that_cannot_serve_says_why():
    insisting = partial(fit_arrays, "laplace", method="kernel")
    with pytest.raises(ValueError, match="for groups they take no tol"):
        jm.fit(
            ARRAYS["X"], ARRAYS["y"], jm.GroupLaplace([0, 0, 1, 1, 2, 2]), method="kernel", tol=1
        )
    with pytest.raises(ValueError, match="only on CPUs and with CUDA"):
        lowered(insisting, "tpu")
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(jax.jit(lambda arrays: insisting(arrays).coef))(ARRAYS)


@needs_kernels
@pytest.mark.parametrize("kind", ["cov", "precision"])
@pytest.mark.parametrize("shape", [{"n": 40, "p": 6}, {"n": 9, "p": 50}, {"n": 300, "p": 70}])
def test_the_kernels_alone_fit_a_matrix_prior(kind, shape, dtype):
    case = broadcast_case(kind, {"X": (5,), "y": (5,)}, **shape)
    assert_right(case, first_turn(case, dtype, method="kernel"))


@needs_kernels
@pytest.mark.parametrize("name", ["cov", "precision"])
def test_the_kernels_alone_fit_a_bounded_matrix_prior(name, monkeypatch):
    case = broadcast_case(name, {"y": (5,)}).astype(np.float32)
    prior = jm.Bounded(jm.Gaussian(case.loc, **{name: case.matrix}), lower=0.0, total=1.0)
    fit = partial(
        jm.fit, case.X, case.y, prior, sample_weight=case.sample_weight, fit_intercept=True
    )
    wanted = fit(method="jax")
    monkeypatch.setattr("jaxmap._solvers.bounded.stages", None)
    found = fit(method="kernel")
    assert found.converged.all() and (found.coef == 0).any()
    np.testing.assert_allclose(found.coef, wanted.coef, atol=1e-6)
    np.testing.assert_allclose(found.intercept, wanted.intercept, atol=1e-5)


def test_a_fit_works_with_jit_disabled():
    case = random_batch("laplace")
    with jax.disable_jit():
        assert_right(case, fit_case(case, np.float32))


@needs_kernels
def test_what_xla_leaves_of_a_shared_wide_design_is_finished():
    case = broadcast_case("gaussian", {"y": (16,)}, n=40, p=420)
    case = case.with_entry("X", 1, case.X[0]).but(sample_weight=None).with_scales(30.0)
    assert (first_turn(case, np.float32).status == UNFINISHED).all()
    fit = fit_case(case, np.float32)
    assert fit.converged.all()
    assert_honest(case, fit)


def test_an_elastic_net_whose_support_outgrows_the_kernel_is_finished(monkeypatch):
    monkeypatch.setattr("jaxmap._kernels.plan._SPARE_ENTRIES", 0)
    case = random_case("elastic", n=5, p=61).but(scale=np.full(61, 1e3))
    fit = fit_case(case, np.float32)
    assert np.count_nonzero(fit.coef != np.float32(case.loc)) > 50
    assert_right(case, fit)
