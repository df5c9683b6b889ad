"""Derivatives of a posterior against differences of the reference, and what they cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import strict_promotion
from cases import P, broadcast_case, random_case, stack
from differences import direction
from numpy.testing import assert_allclose, assert_array_equal
from test_posterior import MIXED_SCALES, with_rows
from test_posterior_reference import expected, low_rank_matrix, posterior_of, smoothness_matrix

import jaxmap as jm

STEP = 1e-3


def score(mean, intercept, log_evidence, predicted_std):
    """One number for each dataset, to which the mean, the evidence and the spread all matter."""
    return mean[..., 0] - mean[..., 1] + intercept + log_evidence / 10 + predicted_std.sum(-1)


def score_of(result, X_new):
    with strict_promotion():
        std = result.predictive(X_new)[1]
    return score(result.mean, result.intercept, result.log_evidence, std)


def differences(case, changes, X_new):
    """The reference score's slope and curvature along these changes."""

    def at(step):
        moved = case.but(**{k: case.arrays[k] + step * change for k, change in changes.items()})
        found = expected(moved, X_new)
        return score(found.mean, found.intercept, found.log_evidence, found.predicted_std)

    f = {k: at(k * STEP) for k in (-2, -1, 0, 1, 2)}
    slope = (8 * (f[1] - f[-1]) - (f[2] - f[-2])) / (12 * STEP)
    return slope, (16 * (f[1] + f[-1]) - (f[2] + f[-2]) - 30 * f[0]) / (12 * STEP**2)


def awkward_cases(kind, **shape):
    """Where a root or an eigenvector has no derivative, though the posterior has."""
    case = random_case(kind, **shape)
    n, p = case.X.shape
    absent = with_rows(case, n - 2).with_entry("X", -1, np.nan).with_entry("y", -2, np.nan)
    cases = [case, absent, with_rows(case, 3), case.with_entry("X", (..., 2), 0)]
    if kind == "gaussian":
        return [*cases, case.with_entry("scale", slice(P), MIXED_SCALES)]
    singular = low_rank_matrix(p, 2) if kind == "cov" else smoothness_matrix(p)
    return [*cases, case.but(matrix=np.eye(p)), case.but(matrix=singular)]


def changes_of(case):
    changes = {name: direction(case, name) for name in case.arrays}
    if case.kind == "precision":
        # A pseudo-determinant is smooth only while the rank stays.
        changes["matrix"] = case.matrix @ changes["matrix"] @ case.matrix / 100
    elif case.kind == "cov":
        changes["matrix"] /= 10
    return changes


def in_blocks(kind, arrays):
    """The first two rows at once, and the rest two at a time inside `scan`."""
    names = ("X", "y", "sample_weight")
    start = posterior_of(kind, arrays | {name: arrays[name][:, :2] for name in names})
    rest = [
        arrays[name].reshape(len(start.mean), -1, 2, *arrays[name].shape[2:]).swapaxes(0, 1)[1:]
        for name in names
    ]

    def step(state, rows):
        with strict_promotion():
            return state.update(*rows[:2], sample_weight=rows[2]), None

    return jax.lax.scan(step, start.online(), rest)[0]


@pytest.mark.parametrize(
    ("kind", "shape", "build"),
    [
        ("gaussian", {"n": 10}, in_blocks),
        ("gaussian", {"n": 6, "p": 16}, posterior_of),
        ("cov", {"n": 10}, posterior_of),
        ("precision", {"n": 10}, posterior_of),
    ],
    ids=["updates in scan", "wide", "cov", "precision"],
)
@pytest.mark.slow
def test_first_and_second_derivatives(kind, shape, build, x64):
    cases = awkward_cases(kind, **shape)
    X_new = np.random.default_rng(1).normal(size=(2, cases[0].X.shape[1]))
    changes = [changes_of(case) for case in cases]
    # An invalid dataset rides along, and must get zeros.
    batch = stack([*cases, cases[0].with_entry("X", (4, 0), np.nan)])
    tangents = {k: np.stack([c[k] for c in [*changes, changes[0]]]) for k in batch.arrays}

    def loss(arrays):
        result = build(kind, arrays)
        return jnp.where(result.converged, score_of(result, X_new), 0).sum()

    derivatives = jax.jit(lambda x, t: jax.jvp(jax.grad(loss), (x,), (t,)))
    gradient, bend = derivatives(batch.arrays, tangents)
    for index, (case, change) in enumerate(zip(cases, changes, strict=True)):
        for name in change:
            slope = differences(case, {name: change[name]}, X_new)[0]
            found = np.sum(np.asarray(gradient[name])[index] * change[name])
            assert_allclose(found, slope, rtol=1e-6, atol=1e-7, err_msg=f"{name} of {index}")
        found = sum(np.sum(np.asarray(bend[name])[index] * change[name]) for name in change)
        assert_allclose(found, differences(case, change, X_new)[1], rtol=1e-4, err_msg=str(index))
    for leaf in jax.tree.leaves((gradient, bend)):
        assert_array_equal(np.asarray(leaf)[-1], 0)


def test_draws_and_spreads_move_smoothly_with_a_covariance(x64):
    case = random_case("cov", n=10).but(matrix=np.eye(P))  # every eigenvalue is repeated
    changes = changes_of(case)

    def read(step):
        result = posterior_of("cov", {k: a + step * changes[k] for k, a in case.arrays.items()})
        return jnp.concatenate([result.sample(jax.random.key(0)), result.std, result.cov[0]])

    with_slope = jax.jit(lambda step: jax.jvp(read, (step,), (1.0,)))
    ahead, behind = with_slope(1e-5)[0], with_slope(-1e-5)[0]
    assert_allclose(with_slope(0.0)[1], (ahead - behind) / 2e-5, atol=1e-7)


def test_scratch_memory_does_not_grow_with_the_batch():
    """A million 64 × 64 matrices would take 15 GiB."""

    def evidence(X, y, weights):
        return jm.posterior(X, y, jm.Gaussian(), sample_weight=weights).log_evidence.sum()

    X, rows = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((100, 64), (10**6, 100)))
    compiled = jax.jit(jax.value_and_grad(evidence)).lower(X, rows, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 2**30


def test_every_product_is_at_full_precision(pretend_backend):
    pretend_backend("gpu")
    case = broadcast_case("cov", {"y": (2,)}).astype(np.float32)

    def loss(arrays):
        result = posterior_of("cov", arrays)
        return score_of(result, arrays["X"]).sum() + result.sample(jax.random.key(0)).sum()

    text = jax.jit(jax.grad(loss)).trace(case.arrays).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def kernel_evidence(X, y, weights):
    """In the n × n form, which is well conditioned for a wide X however small the noise."""
    kernel = X @ X.T + jnp.diag(2e-3**2 / weights)
    return -(jnp.linalg.slogdet(kernel)[1] + y @ jnp.linalg.solve(kernel, y)) / 2


@pytest.mark.parametrize("first", [10, 6], ids=["at once", "updated"])
def test_float32_evidence_keeps_its_derivatives_when_the_fit_is_nearly_exact(first):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10, 30))
    given = tuple(map(np.float32, (X, X @ rng.normal(size=30), rng.lognormal(size=10))))
    change = tuple(np.float32(x * rng.normal(size=x.shape)) for x in given)

    def evidence(X, y, weights):
        options = {"noise_scale": 2e-3, "sample_weight": weights[:first]}
        belief = jm.posterior(X[:first], y[:first], jm.Gaussian(), **options)
        if first < len(X):
            belief = belief.update(X[first:], y[first:], sample_weight=weights[first:])
        return belief.log_evidence

    def derivatives(function, *point):
        found = jax.jit(lambda *x: jax.jvp(jax.grad(function, (0, 1, 2)), *x))(*point)
        second = found[1][:2] if first == len(X) else ()  # an update rounds those to float32
        return [np.asarray(x) for x in (*found[0], *second)]

    found = derivatives(evidence, given, change)
    with jax.enable_x64(True):
        exact = derivatives(kernel_evidence, *jax.tree.map(np.float64, (given, change)))
    for ours, theirs in zip(found, exact, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)
