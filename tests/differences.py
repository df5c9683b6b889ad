"""Finite differences of the reference answer, to hold derivatives against."""

import numpy as np
import reference

# Truncation error falls as the fourth power of the step, so a long step keeps rounding small too.
STEP = 1e-4


def readout(coef, intercept):
    """One number for each dataset, to which every coefficient and the intercept matter."""
    return sum(coef[..., j] * float(np.cos(j)) for j in range(coef.shape[-1])) + intercept / 2


def direction(case, name, seed=0):
    """A random change to one argument, which keeps absent rows, pins and symmetry as they are."""
    array = case.arrays[name]
    change = np.random.default_rng(seed).normal(size=array.shape)
    if name == "matrix":
        sizes = np.sqrt(np.diag(array))
        return np.outer(sizes, sizes) * (change + change.T) / 2
    if name in ("X", "y", "loc"):
        return change
    return change * np.where(np.isfinite(array), array, 0)


def _readout_at(case, changes, step):
    moved = case.but(**{k: case.arrays[k] + step * change for k, change in changes.items()})
    members = map(moved.member, np.ndindex(moved.batch_shape))
    return sum(readout(*reference.solve(member)) for member in members)


def slope(case, changes):
    """The derivative of the summed readout along these changes to the arguments."""
    f = {k: _readout_at(case, changes, k * STEP) for k in (-2, -1, 1, 2)}
    return (8 * (f[1] - f[-1]) - (f[2] - f[-2])) / (12 * STEP)


def curvature(case, changes):
    f = {k: _readout_at(case, changes, k * STEP) for k in (-2, -1, 0, 1, 2)}
    return (16 * (f[1] + f[-1]) - (f[2] + f[-2]) - 30 * f[0]) / (12 * STEP**2)
