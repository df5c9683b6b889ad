"""Independent batched LAPACK calls in one `jit` can hang jax 0.10 on two cores. Fits must not."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmap as jm

# Far beyond the time to compile, and short of the limit that would end the whole test process.
SECONDS_ALLOWED = 270


def four_fits_and_their_gradient(p, method):
    rng = np.random.default_rng(0)
    designs = list(rng.normal(size=(4, 256, 2 * p, p)).astype(np.float32))
    y = rng.normal(size=(256, 2 * p)).astype(np.float32)
    # Repeating a column almost exactly sends some chunks down the route for hard data.
    designs[1][::64, :, 0] = designs[1][::64, :, 1] + 1e-3 * designs[1][::64, :, 0]

    def loss(designs):
        fits = [
            jm.fit(designs[0], y, jm.Gaussian(), method=method),
            jm.fit(designs[1], y, jm.Gaussian(scale=100.0), method=method),
            jm.fit(designs[2], y, jm.Gaussian(), method="solve"),
            jm.fit(designs[3], y, jm.Laplace(scale=0.1), method=method),
        ]
        return sum((fit.coef**2).sum() for fit in fits)

    step = jax.jit(jax.value_and_grad(loss))
    for _ in range(3):  # the hang is a race
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step(designs)))


@pytest.mark.parametrize(("p", "method"), [(16, "auto"), (16, "jax"), (72, "jax")])
@pytest.mark.slow
def test_four_fits_and_their_gradient_in_one_jit_finish(p, method):
    # No signal interrupts a hung native call, but a child process can be ended.
    child = subprocess.run(
        [sys.executable, __file__, str(p), method],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        timeout=SECONDS_ALLOWED,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # more cores would hide the hang
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    four_fits_and_their_gradient(int(sys.argv[1]), sys.argv[2])
