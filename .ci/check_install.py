"""Fit with an installed jaxmap, and check that it takes the route named on the command line."""

import sys
import warnings
from importlib.resources import files

import jax
import numpy as np

import jaxmap as jm

assert "site-packages" in jm.__file__
assert (files(jm) / "py.typed").is_file()
assert (files(jm) / "_kernels/native/gpu.cu").is_file()  # NVRTC reads it at run time

X, y = np.eye(2, dtype=np.float32), np.array([4.0, 0.5], np.float32)
np.testing.assert_allclose(jm.fit(X, y, jm.Gaussian()).coef, [2.0, 0.25], rtol=1e-4)
np.testing.assert_allclose(jm.fit(X, y, jm.Laplace()).coef, [3.0, 0.0], rtol=1e-4)
with warnings.catch_warnings(record=True, action="always") as caught:
    program = jax.jit(jm.fit).lower(X, np.tile(y, (10**5, 1)), jm.Gaussian()).as_text()
route = "kernel" if "@jaxmap_cpu" in program else "jax"
assert route == sys.argv[1], f"the install takes the route {route!r}"
assert any("without its kernels" in str(warning.message) for warning in caught) == (route == "jax")
print(f"fitted by the route {route!r} with {jm.__file__}")
