"""`fista` as an optax transformation in a user's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from calls import prior_of
from cases import ALL_KINDS, random_case
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap as jm


def iterates(optimiser, loss, params, steps):
    """The answer after each step."""

    def step(carry, _):
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), jm.fista_params(state)

    return jax.lax.scan(step, (params, optimiser.init(params)), length=steps)[1]


def regression_iterates(case, steps, dtype=np.float64, wrap=lambda optimiser: optimiser):
    case = case.astype(dtype)
    X, b = (x.astype(dtype) for x in reference.least_squares_form(case.member()))
    prior = prior_of(case.kind, case.arrays)
    optimiser = wrap(jm.fista(prior.prox, 1 / float(np.linalg.norm(X, 2)) ** 2))

    def loss(w):
        return jnp.sum((b - jnp.matmul(X, w - case.loc, precision="highest")) ** 2) / 2

    return np.asarray(iterates(optimiser, loss, jnp.asarray(case.loc), steps))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_reaches_the_map_estimate_with_exact_zeros(kind, x64):
    case = random_case(kind)
    coef, expected = regression_iterates(case, 300)[-1], reference.solve(case).coef
    assert_allclose(coef, expected, atol=1e-11)
    assert_array_equal(coef == case.loc, expected == case.loc)


def test_works_on_a_pytree():
    target = {"weights": jnp.array([[3.0, 0.5], [-2.0, 0.0]]), "bias": (jnp.array(0.25),)}

    def loss(params):
        squares = jax.tree.map(lambda a, b: jnp.sum((a - b) ** 2), params, target)
        return sum(jax.tree.leaves(squares)) / 2

    def prox(params, step_size):
        return params | {"weights": jm.Laplace().prox(params["weights"], step_size)}

    path = iterates(jm.fista(prox, 0.5), loss, jax.tree.map(jnp.zeros_like, target), 100)
    assert_allclose(path["weights"][-1], [[2, 0], [-1, 0]], rtol=1e-5)
    assert_allclose(path["bias"][0][-1], 0.25, rtol=1e-5)


def test_sees_the_gradients_of_earlier_links_in_a_chain(x64):
    case = random_case("laplace")
    path = regression_iterates(case, 400, wrap=lambda last: optax.chain(optax.scale(0.5), last))
    # Half the data's pull is the same problem as twice the penalty.
    assert_allclose(path[-1], reference.solve(case.but(scale=case.scale / 2)).coef, atol=1e-11)


def test_restarts_give_linear_convergence(x64):
    # At this curvature, 3,000 steps leave 5e-2 without momentum, and 1e-4 without restarts.
    curvature = jnp.array([1.0, 1e-3])
    optimiser = jm.fista(lambda params, step_size: params, 1.0)
    path = iterates(optimiser, lambda w: jnp.sum(curvature * w**2) / 2, jnp.ones(2), 3000)
    assert np.abs(path[-100:]).max() < 1e-12


@pytest.mark.parametrize("kind", ["laplace", "elastic"])
def test_stays_at_the_solution_of_a_wide_problem(kind, dtype):
    case = random_case(kind, n=10, p=100)
    for coef in regression_iterates(case, 20000, dtype)[1999::2000]:
        excess = reference.objective_excess(case.astype(dtype), coef)
        assert excess <= reference.OBJECTIVE_EXCESS[coef.dtype.name]


def test_update_needs_the_parameters():
    optimiser = jm.fista(jm.Laplace().prox, 1.0)
    with pytest.raises(ValueError, match="params"):
        optimiser.update(jnp.ones(2), optimiser.init(jnp.ones(2)))


def test_a_dict_of_donated_parameters_under_a_schedule():
    targets = {"weights": jnp.array([3.0, 0.5]), "bias": jnp.array(-2.0)}
    optimiser = jm.fista(jm.Laplace().prox, optax.linear_schedule(0.0, 1.0, 4))

    def step(params, state):
        updates, state = optimiser.update(
            jax.tree.map(jnp.subtract, params, targets), state, params
        )
        return optax.apply_updates(params, updates), state

    step, params = jax.jit(step, donate_argnums=(0, 1)), jax.tree.map(jnp.ones_like, targets)
    params, state = step(params, optimiser.init(params))
    assert jm.fista_params(state)["bias"] == 1  # the first step has size 0
    for _ in range(8):
        params, state = step(params, state)
    np.testing.assert_allclose(
        np.hstack(jax.tree.leaves(jm.fista_params(state))), [-1, 2, 0], atol=1e-6
    )


@pytest.mark.parametrize("prior", [jm.Laplace(scale=0.5), jm.GroupLaplace([0, 1, 2], scale=0.5)])
def test_complex_values_shrink_by_their_modulus(prior):
    target, solver = np.complex64([3 + 4j, 1j, -6]), jm.fista(prior.prox, 0.5)
    assert_allclose(prior.prox(target, 1.0), [1.8 + 2.4j, 0, -4], 1e-6)
    params = jnp.zeros(3, np.complex64)
    state = solver.init(params)
    for _ in range(40):
        gradient = jax.grad(lambda w: jnp.sum(jnp.abs(w - target) ** 2) / 2)(params)
        updates, state = solver.update(gradient.conj(), state, params)
        params = optax.apply_updates(params, updates)
    assert_allclose(params, [1.8 + 2.4j, 0, -4], atol=1e-4)


@pytest.mark.parametrize("prior", [jm.Laplace(positive=True), jm.Bounded(jm.Laplace(), lower=0)])
def test_complex_values_have_no_order(prior):
    with pytest.raises(TypeError, match="complex"):
        prior.prox(np.complex64([3 + 4j]), 1.0)
