"""The native kernels by themselves. `make sanitize` runs this file under the sanitizers too."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import SOLVER_SHAPES, assert_every_rung_right, by_dtype, first_turn, fit_arrays, fit_case
from cases import Case, broadcast_case, conditioned_case, random_case, rescaled, stack
from differences import direction, readout, slope
from reference import assert_right, assert_right_where_promised, coefficient_error, objective_excess
from scipy import optimize
from test_posterior_reference import posterior_of
from test_rolling import assert_windows_right

import jaxmap as jm
from jaxmap._batching.platform import Platform
from jaxmap._model.status import UNFINISHED
from jaxmap._posterior import tasks
from jaxmap._solvers import routes
from jaxmap._solvers.kernels import call, library
from jaxmap._solvers.reweighting import newton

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


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    index = library.INSTRUCTION_SETS.index(request.param)
    if index > library.instruction_set() or (index and jax.default_backend() != "cpu"):
        pytest.skip(f"this device has no {request.param}")
    monkeypatch.setattr(call, "_instruction_set", lambda shape: index)
    jax.clear_caches()
    yield
    jax.clear_caches()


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


@on_cpu
@pytest.mark.parametrize(("n", "p"), [(1, 1), (9, 9), (37, 5), (151, 35), (4099, 3)])
def test_triangles_match_householder_qr(n, p, instruction_set, x64):
    designs = [conditioned_case("gaussian", k, n=n, p=p).X for k in (1, 1e2, 1e8)]
    units = np.geomspace(1e-25, 1e25, p)
    rows = np.stack(designs) * units
    upper, inverse = jax.jit(lambda rows: call.triangles(rows, True, Platform("cpu")))(rows)
    expected = np.linalg.qr(rows, "r")
    expected *= np.sign(np.diagonal(expected, 0, 1, 2))[..., None]
    np.testing.assert_allclose(upper / units, expected / units, atol=1e-13)
    for found, exact in zip(inverse, np.linalg.inv(expected / units), strict=True):
        assert np.linalg.norm(found * units[:, None] - exact) < 1e-6 * np.linalg.norm(exact)


@on_cpu
def test_the_triangle_of_singular_rows_has_their_gram_matrix(x64):
    rows = np.random.default_rng(0).normal(size=(50, 20, 3)) @ np.ones((3, 12)).cumsum(1)
    rows = rows * (np.arange(12) != 4)
    (upper,) = jax.jit(lambda rows: call.triangles(rows, False, Platform("cpu")))(rows)
    np.testing.assert_allclose(upper.mT @ upper, rows.mT @ rows, rtol=1e-13)
    assert not np.tril(upper, -1).any()


@pytest.mark.parametrize("way", ["interleaved, masks", "primal, in slabs", "primal, panels"])
def test_the_posterior_kernel_needs_no_other_solver(way, dtype, monkeypatch):
    monkeypatch.setattr(tasks, "_stages", None)
    case = case_of(way).with_entry("scale", (..., slice(2)), [np.inf, 0]).astype(dtype)
    belief, last = posterior_of("gaussian", case.arrays), (-1,) * len(case.batch_shape)
    member = case.member(last)
    rows = (member.X - np.average(member.X, 0, member.sample_weight)) * member.sample_weight[
        :, None
    ] ** 0.5
    free = member.scale > 0
    precision = rows[:, free].T @ rows[:, free] / member.noise_scale**2 + np.diag(
        member.scale[free] ** -2
    )
    np.testing.assert_allclose(
        belief.std[last][free] ** 2, np.diag(np.linalg.inv(precision)), rtol=1e-5
    )
    assert belief.converged.all() and belief.std[last][1] == 0


@pytest.mark.parametrize("way", ["interleaved", "interleaved, masks", "primal", "dual", "lasso"])
def test_newtons_method_finishes_ordinary_data_by_itself(way, dtype, instruction_set, monkeypatch):
    assert_likelihoods_right(case_of(way), dtype, monkeypatch)


def assert_likelihoods_right(case, dtype, monkeypatch):
    monkeypatch.setattr(newton, "solve", lambda *_: pytest.fail("the kernel left a dataset"))
    case = case.astype(dtype)
    X, weights = case.X / 4, case.arrays["sample_weight"]
    rng, shape = np.random.default_rng(0), case.y.shape
    prior = (jm.Laplace if case.kind == "laplace" else jm.Gaussian)(0.125, 0.5)
    models = {
        jm.Huber(2.0): (
            rng.standard_t(4, shape),
            lambda y, mean: np.clip(y - mean, -2 / weights**0.5, 2 / weights**0.5),
        ),
        jm.Bernoulli(): (rng.random(shape), lambda y, mean: y - mean),
        jm.NegativeBinomial(0.5): (
            rng.poisson(3, shape),
            lambda y, mean: (y - mean) / (1 + mean / 2),
        ),
    }
    for likelihood, (y, force) in models.items():
        model = {"sample_weight": weights, "fit_intercept": True, "offset": X[..., 0]}
        fit = jm.fit(X, dtype(y), prior, likelihood=likelihood, noise_scale=1.0, **model)
        forces = weights * force(y, np.float64(fit.predict(X, offset=X[..., 0])))
        descent, offset = np.einsum("...n,...np->...p", forces, X), fit.coef - 0.125
        wanted = np.where(offset == 0, np.clip(descent, -2, 2), 2 * np.sign(offset))
        bound = by_dtype(dtype, 1e-3, 1e-8)
        np.testing.assert_allclose(
            descent, wanted if case.kind == "laplace" else 4 * offset, 0, bound
        )
        assert fit.converged.all() and (np.abs(forces.sum(-1)) < bound).all()


ODD_SHAPES = pytest.mark.parametrize(("n", "p", "designs"), [(21, 7, 5), (4099, 3, 5), (9, 19, 1)])


@ODD_SHAPES
def test_bounds_need_no_other_solver(n, p, designs, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(routes, "_jax_solvers", lambda *_: [None])
    assert_fractions_right(n, p, designs, dtype)


def assert_fractions_right(n, p, designs, dtype):
    rng = np.random.default_rng(0)
    X, y = dtype(rng.normal(size=(designs, n, p))), dtype(rng.normal(size=(5, n)))
    y += 0.7 * X[..., 0] + 0.3 * X[..., 1]
    fit = jm.fit(X, y, jm.Bounded(jm.Gaussian(scale=2.0), 0.0, 0.6, 1.0), method="kernel")
    assert fit.converged.all()
    for k in range(5):
        rows = np.float64(X[k % designs])
        hessian, side = (rows.T @ rows + np.eye(p) / 4) / n, rows.T @ y[k] / n
        wanted = optimize.minimize(
            lambda w, a=hessian, b=side: (w @ a @ w / 2 - w @ b, a @ w - b),
            np.full(p, 1 / p),
            jac=True,
            method="SLSQP",
            bounds=[(0, 0.6)] * p,
            constraints=optimize.LinearConstraint(np.ones(p), 1, 1),
            tol=1e-15,
        )
        np.testing.assert_allclose(fit.coef[k], wanted.x, atol=1e-5)


@ODD_SHAPES
def test_groups_need_no_other_solver(n, p, designs, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(routes, "_jax_solvers", lambda *_: [None])
    assert_groups_right(n, p, designs, dtype)


def assert_groups_right(n, p, designs, dtype):
    rng, groups = np.random.default_rng(0), np.arange(p) % (p // 2 + 1)
    X, y = dtype(rng.normal(size=(designs, n, p))), dtype(rng.normal(size=(5, n)))
    coef = np.float64(jm.fit(X, y, jm.GroupLaplace(groups, scale=n**-0.5), method="kernel").coef)
    descent = ((y - (X @ coef[..., None])[..., 0])[:, None] @ X)[:, 0] * n**-0.5
    together = groups[:, None] == groups
    lengths, pulls = (np.sqrt(x**2 @ together) for x in (coef, descent))
    assert 0 < np.mean(lengths == 0) < 1 and (pulls[lengths == 0] <= 1).all()
    np.testing.assert_allclose(descent * lengths, coef, atol=by_dtype(dtype, 1e-5, 1e-11))


@on_cpu
@pytest.mark.parametrize(("q", "p"), [(1, 1), (2, 7), (9, 9), (5, 35)])
def test_contrasts_of_shared_and_of_masked_designs(q, p, dtype, instruction_set):
    rng = np.random.default_rng(0)
    X, y, rows = (dtype(rng.normal(size=shape)) for shape in [(83, p), (2, 3, 83), (3, q, p)])
    present, rows[2, -1] = (
        rng.random((2, 1, 83)) > 0.2,
        rows[2, 0],
    )  # the last has a dependent contrast
    test = jm.posterior(X, y, jm.Gaussian(), noise_scale=1.0, sample_weight=present).f_test(rows)
    cov = np.linalg.inv(np.float64(X.T * present[..., None, :]) @ X + np.eye(p))
    effect, joint = rows @ cov @ X.T @ (present * y)[..., None], rows @ cov @ rows.mT
    wald = (effect.mT @ np.linalg.pinv(joint, 1e-10) @ effect)[..., 0, 0]
    rtol = by_dtype(dtype, 1e-5, 1e-9)
    np.testing.assert_allclose(test.statistic, wald / [q, q, max(q - 1, 1)], rtol)
    np.testing.assert_allclose(test.std, np.sqrt(np.diagonal(joint, 0, -2, -1)), rtol)


@pytest.mark.parametrize(("n", "p", "window"), [(1, 1, 1), (61, 3, 9), (333, 9, 150), (17, 2, 99)])
def test_windows(n, p, window, dtype, instruction_set):
    assert_windows_right(n, p, window, dtype, "kernel")


@pytest.mark.parametrize("name", ["lasso", "elastic net", "positive", "logistic", "counts"])
def test_a_working_set_finishes_large_paths_alone(name, dtype, monkeypatch):
    monkeypatch.setattr(call, "MOST_RUNGS", 1)
    monkeypatch.setattr("jaxmap._solvers.routes._jax_solvers", lambda *_: [])
    rng, n, p = np.random.default_rng(0), 101, 403
    X = dtype(rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + 50 * (np.arange(p) % 2))
    X[:, 5], X[:, 6] = X[:, 4], 1  # a tie, and a constant
    signal, weights = X[:, :6:2] @ [0.5, -0.4, 0.3], rng.integers(0, 3, n)
    y = {"logistic": signal > rng.logistic(size=n), "counts": rng.poisson(np.exp(signal))}
    y = dtype(y.get(name, signal + rng.normal(size=n)))
    likelihood = {"logistic": jm.Bernoulli(), "counts": jm.Poisson()}.get(name)
    scale, factors = np.where(np.arange(p) == 0, np.inf, 1), np.geomspace(0.02, 3, 9)
    prior = jm.Laplace(scale=scale, positive=name == "positive")
    prior = jm.ElasticNet(0, scale, 2.0) if name == "elastic net" else prior
    model = {"sample_weight": weights, "fit_intercept": True, "likelihood": likelihood}
    holed = np.where(weights[:, None] > 0, X, np.nan)
    fit = jm.path(holed, y, prior, factors, **model).fit
    coef, centred = np.float64(fit.coef), X - np.average(X, 0, weights)
    pulls = weights * (y - np.float64(fit.predict(X)))
    slopes = (pulls @ centred - (name == "elastic net") * coef / 4) * factors[:, None]
    away = slopes - np.sign(coef) * np.isfinite(scale)
    excess = (slopes if name == "positive" else np.abs(slopes)) - np.isfinite(scale)
    assert fit.converged.all() and (coef[-1] != 0).sum() > 10
    assert np.where(coef == 0, excess, np.abs(away)).max() < (0.03 if dtype == np.float32 else 1e-7)
    assert np.abs(pulls.mean(1)).max() < 1e-3
