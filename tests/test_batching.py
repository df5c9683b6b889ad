"""Broadcasting, `vmap`, chunks, and the memory that a batch takes."""

from functools import partial

import jax
import numpy as np
import pytest
from calls import fit_arrays, fit_case
from cases import P, broadcast_case, random_batch, random_case
from reference import assert_right

import jaxmap as jm

PATTERNS = [
    ("gaussian", {"y": (5,)}),
    ("gaussian", {"y": (5,), "sample_weight": (5,)}),
    ("gaussian", {"scale": (3, 1), "y": (5,)}),
    ("gaussian", {"X": (2, 1, 1), "y": (3, 1), "loc": (4,), "noise_scale": (2, 1, 4)}),
    ("cov", {"matrix": (3, 1), "y": (5,)}),
    ("precision", {"X": (5,)}),
    ("laplace", {"y": (5,)}),
    ("laplace", {"y": (5,), "sample_weight": (5,)}),
    ("positive", {"X": (3, 1), "scale": (5,)}),
    ("elastic", {"gaussian_scale": (3, 1), "noise_scale": (5,), "loc": (1, 1)}),
]


def axes_of(case, names):
    return ({name: 0 if name in names else None for name in case.arrays},)


@pytest.mark.parametrize(("kind", "batches"), PATTERNS, ids=str)
@pytest.mark.usefixtures("route")
def test_arguments_broadcast(kind, batches):
    case = broadcast_case(kind, batches)
    assert_right(case, fit_case(case, np.float32))


def test_where_sizes_coincide_the_last_axis_of_a_scale_is_features():
    case = broadcast_case("gaussian", {"y": (P,), "noise_scale": (P,)}, n=P)
    for scale in (np.geomspace(0.1, 3, P), np.geomspace(0.1, 3, P)[:, None]):
        assert_right(case.but(scale=scale), fit_case(case.but(scale=scale), np.float32))


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
@pytest.mark.usefixtures("route")
def test_a_shared_design_may_hold_nan_in_rows_that_some_datasets_leave_out(kind):
    case = broadcast_case(kind, {"y": (5,), "sample_weight": (5,)})
    case = case.with_entry("X", 7, np.nan).with_entry("sample_weight", np.s_[:4, 7], 0)
    with pytest.warns(jm.ConvergenceWarning, match="1 INVALID_INPUT"):
        fit = fit_case(case, np.float32)
    valid = case.but(y=case.y[:4], sample_weight=case.sample_weight[:4])
    assert_right(valid, jax.tree.map(lambda leaf: leaf[:4], fit))


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_nested_vmap_gives_the_answers_of_broadcasting(kind):
    case = broadcast_case(kind, {"X": (3, 1), "y": (3, 5), "scale": (5,)})
    inner = jax.vmap(partial(fit_arrays, kind), axes_of(case, ["y", "scale"]))
    arrays = case.but(X=case.X[:, 0]).astype(np.float32).arrays
    assert_right(case, jax.vmap(inner, axes_of(case, ["X", "y"]))(arrays))


def test_vmap_over_a_trailing_axis_of_a_batched_fit():
    case = broadcast_case("elastic", {"y": (3, 5), "noise_scale": (5,)})
    arrays = case.astype(np.float32).arrays
    fits = jax.vmap(lambda y: fit_arrays("elastic", arrays | {"y": y}), in_axes=2)
    assert_right(case, fits(np.moveaxis(arrays["y"], 0, 2)))


@pytest.mark.parametrize(
    ("kind", "chunk_size"), [("gaussian", 1), ("gaussian", 7), ("laplace", 7), ("laplace", 1000)]
)
@pytest.mark.usefixtures("route")
def test_chunks_need_not_divide_the_batch(kind, chunk_size):
    case = random_batch(kind)
    assert_right(case, fit_case(case, np.float32, chunk_size=chunk_size))


@pytest.mark.usefixtures("route")
def test_chunks_cross_several_batch_axes():
    case = broadcast_case("gaussian", {"X": (3, 1), "y": (3, 5), "scale": (5,)})
    assert_right(case, fit_case(case, np.float32, chunk_size=4))


@pytest.mark.parametrize(
    ("kind", "batched", "use_vmap"),
    [
        ("gaussian", ["y"], True),
        ("gaussian", ["y", "sample_weight"], False),
        ("gaussian", ["y", "scale"], False),
        ("laplace", ["y"], False),
        ("laplace", ["y", "sample_weight"], True),
    ],
    ids=str,
)
@pytest.mark.usefixtures("route")
def test_a_large_batch_is_chunked_and_never_copies_a_shared_design(kind, batched, use_vmap):
    datasets, case = 200_000, random_case(kind, n=64, p=32)
    shapes = {
        name: jax.ShapeDtypeStruct((datasets,) * (name in batched) + array.shape, np.float32)
        for name, array in case.arrays.items()
    }
    fit = partial(fit_arrays, kind)
    fit = jax.vmap(fit, axes_of(case, batched)) if use_vmap else fit
    scratch = jax.jit(fit).lower(shapes).compile().memory_analysis().temp_size_in_bytes
    # A Gram matrix for every dataset at once would take half as much as the copies.
    copies = datasets * case.X.size * 4
    assert scratch < copies / 4


@pytest.mark.parametrize(("differentiate", "results_kept"), [(False, 0.25), (True, 4)])
def test_a_million_masked_fits_need_little_scratch(differentiate, results_kept):
    """Their Gram matrices alone would be 15 GiB. A gradient keeps the result and its cotangent."""

    def coef(X, y, weights):
        return jm.fit(X, y, jm.Gaussian(), sample_weight=weights).coef

    program = jax.grad(lambda *data: (coef(*data) ** 2).sum(), (0, 1, 2)) if differentiate else coef
    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(100, 64), (10**6, 100), (10**6, 100)]]
    scratch = jax.jit(program).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < results_kept * 10**6 * 64 * 4


def test_a_result_too_large_for_memory_is_refused_with_its_size():
    case, many = random_case("gaussian", n=4), 20_000
    shapes = {"y": (many, 1, 1), "noise_scale": (many, 1), "scale": (many,)}
    grown = {k: np.ones(s + case.arrays[k].shape) for k, s in shapes.items()}
    with pytest.raises(MemoryError, match=r"\d ?([GT]i?B|bytes)"):
        fit_case(case.but(**grown), np.float32)
