"""The check of a prox against its density, on constraints as people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmap.core.proximal import is_its_prox

rng = np.random.default_rng(0)
NORMAL = np.array([1, -2, 3, 0, 1, -1, 2, 5])
# From a point of the simplex, by lengths from a rounding to far outside every set.
STARTS = rng.dirichlet(np.ones(8), 400)
STARTS += np.geomspace(1e-6, 10, 400)[:, None] * rng.normal(size=(400, 8))


def threshold(z, total):
    return ((jnp.cumsum(jnp.sort(z)[::-1]) - total) / jnp.arange(1, 9)).max()


def onto_diamond(z, size):
    cut = jnp.maximum(threshold(abs(z), size * 1e-3), 0)
    return z - jnp.clip(z, -cut, cut)


# Whether a point is in each set, and the projection onto that set at `size` 1.
SETS = {
    "simplex": (
        lambda w: (w >= 0).all() & jnp.isclose(w.sum(), 1),
        lambda z, size: jnp.maximum(z - threshold(z, size), 0),
    ),
    "half space": (
        lambda w: w @ NORMAL >= 1000,
        lambda z, size: z + jnp.maximum(1000 * size - z @ NORMAL, 0) * NORMAL / (NORMAL @ NORMAL),
    ),
    "ball that is not about 0": (
        lambda w: jnp.linalg.norm(w - 3) <= 1,
        lambda z, size: 3 + (z - 3) * jnp.minimum(1, size / jnp.linalg.norm(z - 3)),
    ),
    "tiny diamond": (lambda w: abs(w).sum() <= 1e-3, onto_diamond),
}


@pytest.mark.parametrize("name", SETS)
def test_a_projection_passes_and_one_onto_another_set_does_not(name, dtype):
    contains, project = SETS[name]

    def passes(z, size):
        energy, prox = lambda w: jnp.where(contains(w), 0, jnp.inf), lambda z, _: project(z, size)
        return is_its_prox(energy, prox, z, jnp.ones((), z.dtype))

    check = jax.jit(jax.vmap(passes, (0, None)))
    assert check(dtype(STARTS), 1.0).all()
    for size in 0.5, 2.0:
        assert not check(dtype(STARTS), size).any()
