"""How each dataset's fit ended, and how failures are reported."""

import enum
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxmap._model.arrays import is_concrete

# The status of a dataset that a quick solver hands on to a more careful one.
UNFINISHED = -1
# Python's own warning filters are shared between threads.
_QUIET = ContextVar("quiet", default=False)


class Status(enum.IntEnum):
    """How one dataset's fit ended. `Fit.status` holds these as int32."""

    CONVERGED = 0
    MAX_STEPS = 1
    ILL_CONDITIONED = 2
    INVALID_INPUT = 3

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The answer meets the accuracy promise, or the `tol` that was given.",
    Status.MAX_STEPS: (
        "The steps ran out, and the answer is the best point so far. Raise `max_steps`, or pass "
        "that point as `init`."
    ),
    Status.ILL_CONDITIONED: (
        "Rounding hides the answer in this precision. Try float64 (`jax_enable_x64`), a tighter "
        "prior, removing columns that nearly repeat others, or a looser `tol` if you set one. "
        "Under a `likelihood` there may be no maximum, as with separable classes or all-zero "
        "counts: give every coefficient a proper prior, and the intercept too, as a column of ones."
    ),
    Status.INVALID_INPUT: (
        "Look for NaN or inf in `X`, `y` or `offset` (give such rows `sample_weight` 0) or in "
        "`loc`, a `y` that the likelihood rules out, a negative weight, scale, `dispersion` or "
        "`dof`, `noise_scale <= 0`, an `autocorrelation` outside (-1, 1), bounds and a `total` "
        "that nothing satisfies, or a `cov` or `precision` that is not symmetric positive "
        "semidefinite."
    ),
}


class ConvergenceWarning(UserWarning):
    """Some datasets of a batch did not converge."""


class FitError(RuntimeError):
    """Raised by `Fit.raise_for_status` when some datasets did not converge."""


def gather_status(status: Array | np.ndarray) -> np.ndarray:
    """The statuses on the host. If they span several hosts, all of those must ask together."""
    if isinstance(status, Array) and not status.is_fully_addressable:
        return multihost_utils.process_allgather(status, tiled=True)
    return np.asarray(status)


class Failures:
    """The count and the first index of each kind of failure, in constant memory."""

    def __init__(self) -> None:
        self.datasets = 0
        self.counts: dict[Status, int] = {}
        self.first: dict[Status, list[int]] = {}

    def add(self, status: np.ndarray, start: int = 0) -> Self:
        """Count a batch that begins at this index of the leading axis."""
        self.datasets += status.size
        for kind in map(Status, np.unique(status[status != Status.CONVERGED])):
            where = np.argwhere(status == kind)
            where[:, :1] += start
            self.counts[kind] = self.counts.get(kind, 0) + len(where)
            self.first.setdefault(kind, where[0].tolist())
        return self

    def describe(self) -> str:
        """The counts, each with its remedy."""
        lines = [f"{sum(self.counts.values())} of {self.datasets} datasets did not converge."]
        for kind, count in sorted(self.counts.items()):
            first = f" (the first at index {self.first[kind]})" if self.first[kind] else ""
            lines.append(f"{count} {kind.name}{first}: {kind.message}")
        return "\n".join(lines)


@contextmanager
def quietly() -> Iterator[None]:
    """For a caller that reports on the failures itself."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def warn_of_failures(status: Array | np.ndarray, stacklevel: int = 1) -> None:
    """Outside `jit`, give one warning for all the failures of a batch."""
    if not _QUIET.get() and is_concrete(status) and (codes := gather_status(status)).any():
        warnings.warn(
            Failures().add(codes).describe(), ConvergenceWarning, stacklevel=stacklevel + 2
        )


def warn_of_unexpected(status: Any, num_rows: Any, min_rows: int, stacklevel: int = 1) -> None:
    """The same, where too few rows are no surprise."""
    if is_concrete(status) and (codes := gather_status(status)).any():
        warn_of_failures(codes * (gather_status(num_rows) >= min_rows), stacklevel + 1)


def worst(status: Array) -> Array:
    """One status for many along the first axis. Only invalid input outranks unfinished work."""
    highest = status.max(0)
    waiting = (status == UNFINISHED).any(0) & (highest != Status.INVALID_INPUT.value)
    return jnp.where(waiting, UNFINISHED, highest)


def status_of(
    trusted: Array, valid: Array | bool = True, otherwise: Array | int = Status.ILL_CONDITIONED
) -> Array:
    """One dataset's status. A solver that hands on what it cannot trust says `UNFINISHED`."""
    status = jnp.where(trusted, Status.CONVERGED.value, jnp.asarray(otherwise, jnp.int32))
    return jnp.where(valid, status, Status.INVALID_INPUT.value)


def is_valid(status: Array) -> Array:
    """Whether each dataset's input was valid."""
    return status != Status.INVALID_INPUT.value


def blanked(values: Array, valid: Array) -> Array:
    """NaN for the datasets that are not valid, whose axes come first."""
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, values.ndim)), values, jnp.nan)
