"""The kernels of ridge and lasso fits. `make sanitize` runs this file under the sanitizers too."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import SOLVER_SHAPES, assert_every_rung_right, by_dtype, first_turn, fit_arrays, fit_case
from cases import Case, broadcast_case, conditioned_case, random_case, rescaled, stack
from differences import direction, readout, slope
from reference import assert_right, assert_right_where_promised, coefficient_error, objective_excess

import jaxmap as jm
from jaxmap._kernels import call, library
from jaxmap._model.status import UNFINISHED

pytestmark = pytest.mark.skipif(not library.library(), reason="the kernels are not built")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is about a CPU's rungs")


def own(size):
    return {"X": (size,), "y": (size,)}


# One of each way through the kernels, in sizes that divide by nothing.
WAYS = {
    "interleaved": ("gaussian", own(19), 37, 5),
    "interleaved, masks": ("gaussian", {"y": (11,), "sample_weight": (11,), "scale": (11,)}, 71, 7),
    "primal": ("gaussian", own(3), 151, 35),
    "primal, in slabs": ("gaussian", own(2), 4099, 3),
    "primal, panels": ("gaussian", {"X": (2, 1), "y": (2, 53)}, 83, 17),
    "primal, projected": ("gaussian", {"y": (131,)}, 61, 13),
    "spectral": ("gaussian", {"y": (35,), "noise_scale": (35,)}, 131, 11),
    "dual": ("gaussian", {"X": (2, 1), "y": (2, 3)}, 9, 67),
    "lasso": ("laplace", own(5), 37, 9),
    "lasso, rows on demand": ("elastic", own(3), 101, 35),
    "lasso, in slabs": ("laplace", own(2), 4099, 3),
    "lasso, wide panels": ("positive", {"y": (51,)}, 23, 67),
}


def case_of(way, **options):
    kind, batches, n, p = WAYS[way]
    return broadcast_case(kind, batches, n=n, p=p, correlation=0.05, **options)


@on_cpu
@pytest.mark.parametrize("way", WAYS)
def test_the_first_rung_finishes_ordinary_data(way, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(call, "MOST_RUNGS", 1)
    for fit_intercept in (True, False):
        case = case_of(way, fit_intercept=fit_intercept)
        case = case if fit_intercept else case.but(sample_weight=None, X=case.X - 0.5, loc=0.0)
        assert_right(case, first_turn(case, dtype))


@on_cpu
@pytest.mark.parametrize(
    ("kind", "size", "n", "p", "conditions"),
    [
        ("gaussian", 1, 40, 6, {1: 2, 2: 1e4, 3: 1e9}),
        ("gaussian", 5, 40, 6, {1: 2, 2: 1e4, 4: 1e9}),
        ("gaussian", 1, 6, 15, {1: 2, 2: 1e4}),
        ("laplace", 1, 40, 6, {1: 2, 2: 1e4}),
    ],
)
def test_each_rung_finishes_what_the_one_below_cannot(kind, size, n, p, conditions, monkeypatch):
    for rungs, condition in conditions.items():
        case = conditioned_case(kind, condition, n=n, p=p)
        if condition > 1e7:  # floats cannot hold such a design, but they can hold a repeated column
            case = conditioned_case(kind, 2).with_scales(condition)
            case = case.with_entry("X", np.s_[:, 1], case.X[:, 0])
        case = stack([case.with_scales(1e9) if kind == "laplace" else case] * size)
        monkeypatch.setattr(call, "MOST_RUNGS", rungs)
        fit = first_turn(case, np.float32)
        assert not fit.status.any()
        if condition > 1e7:
            np.testing.assert_allclose(fit.coef[:, 0], fit.coef[:, 1], rtol=1e-3)
        else:
            assert_right_where_promised(case, fit)
        if rungs > 1:
            monkeypatch.setattr(call, "MOST_RUNGS", rungs - 1)
            assert (first_turn(case, np.float32).status == UNFINISHED).all()


@pytest.mark.parametrize(("kind", "n", "p"), SOLVER_SHAPES)
def test_every_rung_is_right_on_this_device(kind, n, p, dtype):
    assert_every_rung_right(kind, n, p, dtype)


@pytest.mark.parametrize("way", WAYS)
def test_extreme_units_take_the_later_rungs_to_the_same_answer(way, dtype, instruction_set):
    case = case_of(way)
    columns, response = by_dtype(dtype, (2.0**-50, 2.0**45), (2.0**-530, 2.0**-490))
    expected = fit_case(case, dtype, method="kernel")
    fit = fit_case(rescaled(case, columns, response), dtype, method="kernel")
    assert fit.converged.all()
    bound = by_dtype(dtype, 1e-4, 1e-11)
    np.testing.assert_allclose(fit.coef * (columns / response), expected.coef, atol=bound)
    np.testing.assert_allclose(fit.intercept / response, expected.intercept, atol=10 * bound)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
@pytest.mark.parametrize("way", WAYS)
def test_nan_spoils_only_the_datasets_that_read_it(way, dtype):
    case = case_of(way)
    batch, clean = case.batch_shape, fit_case(case, dtype, method="kernel")
    for name, array in case.arrays.items():
        for value in (np.nan, -np.inf):
            spoiled = case.with_entry(name, (-1,) * array.ndim, value)
            fit = fit_case(spoiled, dtype, method="kernel")
            reads = [
                not np.isfinite(spoiled.member(at).arrays[name]).all() for at in np.ndindex(batch)
            ]
            reads = np.reshape(reads, batch)
            np.testing.assert_array_equal(fit.status, reads * jm.Status.INVALID_INPUT, name)
            np.testing.assert_array_equal(fit.coef, np.where(reads[..., None], np.nan, clean.coef))


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_every_small_size(kind):
    sizes = [(n, p) for n in (1, 2, 7, 33) for p in (1, 2, 3, 8, 9, 17)]
    for n, p in sizes[:: 1 if jax.default_backend() == "cpu" else 7]:
        for size in (0, 1, 9):
            case = broadcast_case(kind, own(size), n=n, p=p, fit_intercept=n > 1)
            assert_right(case, fit_case(case, np.float32, method="kernel"))


@pytest.mark.parametrize("flat", [np.inf, 1e7])
def test_a_wide_design_with_some_flat_coefficients(flat, dtype):
    case = random_case("gaussian", n=9, p=31).with_entry("scale", [0, 7, 30], flat)
    case = case.with_entry("scale", 3, 0)
    assert_right(case, fit_case(case, dtype, method="kernel"))
    with pytest.warns(jm.ConvergenceWarning, match="ILL_CONDITIONED"):
        assert np.isfinite(fit_case(case.with_scales(np.inf), dtype, method="kernel").coef).all()


@pytest.mark.parametrize("way", ["interleaved", "primal, in slabs", "dual", "lasso, wide panels"])
def test_derivatives(way, x64, monkeypatch):
    monkeypatch.setattr("differences.STEP", 1e-5)  # a longer one crosses a kink
    case = case_of(way)

    def loss(arrays):
        fit = fit_arrays(case.kind, arrays, method="kernel")
        return readout(fit.coef, fit.intercept).sum()

    changes = {name: direction(case, name) for name in case.arrays}
    gradients = jax.jit(jax.grad(loss))(case.arrays)
    found = sum(np.sum(gradients[name] * change) for name, change in changes.items())
    np.testing.assert_allclose(found, slope(case, changes), rtol=1e-6)


def zeros_ending_in(values, shape):
    """A huge array that takes no memory but for its end: untouched pages all read as one."""
    pages = mmap.mmap(-1, 4 * np.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(pages, np.float32).reshape(shape)
    array[-len(values) :] = values
    return jnp.from_dlpack(array)


@on_cpu
@pytest.mark.parametrize(("kind", "datasets"), [("gaussian", 2**16), ("laplace", 0)])
@pytest.mark.slow
def test_more_than_two_to_the_31_entries(kind, datasets):
    case = random_case(kind, n=4097, p=8, fit_intercept=False).but(sample_weight=None)
    case = case.but(loc=np.zeros(8)).astype(np.float32)
    if datasets:
        X, y = zeros_ending_in(case.X[None], (datasets, 4097, 8)), case.y
    else:
        X, y = zeros_ending_in(case.X, (2**28 + 5, 8)), zeros_ending_in(case.y, (2**28 + 5,))
    assert X.size > 2**31
    fit = fit_arrays(kind, case.arrays | {"X": X, "y": y}, False, method="kernel")
    coef = np.asarray(fit.coef).reshape(-1, 8)
    assert fit.converged.all() and not coef[:-1].any()
    assert coefficient_error(case, coef[-1]) < 1e-4


@pytest.mark.parametrize("likeness", [0, 3, 10, 30, 1000])
def test_many_responses_of_one_design_at_any_conditioning(likeness):
    rng = np.random.default_rng(likeness)
    X = np.float32(rng.normal(size=(90, 50)) + likeness * rng.normal(size=(90, 1)))
    y = rng.standard_normal((300, 90), np.float32)
    y[7, 3] = np.nan
    with pytest.warns(jm.ConvergenceWarning, match="1 of 300"):
        found = jm.fit(X, y, jm.Gaussian(scale=np.inf))
    exact = np.linalg.lstsq(np.float64(X), np.delete(y, 7, 0).T)[0].T
    errors = np.linalg.norm(np.delete(found.coef, 7, 0) - exact, axis=1)
    assert found.status[7] == jm.Status.INVALID_INPUT
    assert (errors < 1e-4 * np.linalg.norm(exact, axis=1)).all()


def test_smooth_bumps_under_a_weak_prior_keep_their_digits():
    """Here a product with the inverse loses far more than the condition number alone would."""
    points, rng = np.linspace(0, 1, 33), np.random.default_rng(0)
    sharpness = np.geomspace(3, 300, 60)[:, None, None]
    X = np.exp(-sharpness * (points[:, None] - points) ** 2)
    y = X @ rng.normal(size=33)
    case = Case("gaussian", X, y, scale=10 ** rng.uniform(3, 5.5, (60, 1))).astype(np.float32)
    case = case.but(loc=np.float32(0))
    fit = fit_case(case, np.float32, method="kernel")
    assert fit.converged.all()
    assert max(coefficient_error(case.member(k), fit.coef[k]) for k in range(60)) < 2e-4


def test_exact_non_negative_fits_over_a_wide_design(dtype):
    """Every gradient is rounding alone, and must not lead the answer along a null direction."""
    cases = [
        conditioned_case("positive", condition, seed, n=12, p=41).with_scales(np.inf)
        for seed, condition in enumerate(np.geomspace(1, 1e5, 100))
    ]
    case = stack(cases).astype(dtype)
    fit = fit_case(case, dtype, method="kernel")
    assert fit.converged.all() and (fit.coef >= 0).all()
    excess = [objective_excess(case.member(k), fit.coef[k]) for k in range(len(cases))]
    assert max(excess) < by_dtype(dtype, 1e-6, 1e-12)
